"""Ends a rank that has stopped making progress.

NCCL's timeout does not cover a collective inside a CUDA graph. If one rank hangs, the others then wait on their
devices for ever, in a call that no exception can interrupt. So a thread watches the loop, and ends the process.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

_last_beat: float | None = None  # None while the loop is not expected to beat


def beat() -> None:
    global _last_beat
    if _last_beat is not None:
        _last_beat = time.monotonic()


@contextmanager
def watched(seconds: float, message: str) -> Iterator[None]:
    """Within this, `seconds` without a beat end the process, with `message` and the line at which it stood."""
    global _last_beat
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(min(1.0, seconds / 10)):
            last = _last_beat
            if last is not None and time.monotonic() - last > seconds:
                _end_process(message)

    _last_beat = time.monotonic()
    threading.Thread(target=watch, name="hotloop heartbeat", daemon=True).start()
    try:
        yield
    finally:
        _last_beat = None
        finished.set()


@contextmanager
def resting() -> Iterator[None]:
    """For long work on the host, such as compiling or saving. The device finishes first, while that is watched."""
    global _last_beat
    if _last_beat is None:
        yield
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    _last_beat = None
    try:
        yield
    finally:
        _last_beat = time.monotonic()


def _end_process(message: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # whatever has become of stderr, the process must end
        print(f"{message}\n", end="", file=sys.stderr, flush=True)  # in one write, since every rank may say it
        faulthandler.dump_traceback()
    os._exit(1)  # any orderly exit would wait for the device
