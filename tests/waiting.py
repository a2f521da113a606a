"""Waiting for other processes, by what they have done and not by the clock, so that a busy machine fails no test."""

import time

import psutil

PATIENCE_SECONDS = 120  # only so that a failure does not hang


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
