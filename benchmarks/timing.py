"""Timing shared by the benchmarks. Contestants take turns, so that a slow spell of the machine hits them all."""

import platform
import statistics
import time

import torch


def microseconds_per_call(contestants, calls, rounds=15, device="cpu", clock=time.perf_counter):
    """For each named function, the median over `rounds` of its mean time in `calls` calls."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name, fn in contestants.items():
            wait()
            start = clock()
            for _ in range(calls):
                fn()
            wait()
            times[name].append((clock() - start) / calls * 1e6)
    return {name: statistics.median(found[1:]) for name, found in times.items()}  # the first round warms up


def machine(device="cpu"):
    where = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    return f"{where}, torch {torch.__version__}, {torch.get_num_threads()} thread(s)"
