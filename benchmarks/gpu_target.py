"""What the parts of gpu.py share: the card or its rehearsal, and the profile of a graph."""

import os
import platform
import time
from collections import Counter
from contextlib import contextmanager

import torch
from timing import machine, microseconds_per_call

import hotloop as hl
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.system.devices import resolve_device
from hotloop.testing.agreement import graphs_for

HEAVIEST_KERNELS = 4


class Target:
    """A card, or a CPU that takes a card's branches at small sizes, with the stand-in for its graphs."""

    def __init__(self, device):
        self.device, self.is_card = device, device == "cuda"
        self.graph_type = graphs_for(resolve_device(device))

    def __str__(self):
        where = f"{machine(self.device)}, Python {platform.python_version()}, {os.cpu_count()} cores"
        return where if self.is_card else f"A rehearsal at small sizes, whose figures say nothing of a card: {where}"

    def size(self, on_card, in_rehearsal):
        return on_card if self.is_card else in_rehearsal

    def trainer(self, env, algorithm, **options):
        if os.environ.get("HOTLOOP_NO_COMPILE") and not self.is_card:  # CI's tests compile each agent already
            options["compile"] = False
        return hl.Trainer(env, algorithm, device=self.device, capture=self.graph_type, progress=False, **options)

    def seconds(self, work):
        self.wait()
        start = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - start

    def microseconds(self, contestants, calls):
        """Even a rehearsal makes enough calls to get past the warm-up and the capture."""
        return microseconds_per_call(contestants, self.size(calls, 5), self.size(7, 1), self.device)

    def wait(self):
        if self.is_card:
            torch.cuda.synchronize()

    def profiles(self, functions):
        """A table of the graphs of these captured functions. Each is launched once more, so time nothing afterwards."""
        yield "\n| Graph | Launches | Device µs | The heaviest, with their launches |\n|---|---|---|---|"
        # PPO's minibatch reads the position that its shuffle rewinds, and the order is that of their first calls.
        for function in functions:
            for calls, graph in function.graphs.items():
                launches, weights = self._kernels(graph)
                heaviest = [name for name, _ in weights.most_common(HEAVIEST_KERNELS)]
                listed = ", ".join(f"`{name[:60]}` {launches[name]}" for name in heaviest)
                taken = f"{weights.total():.0f}" if self.is_card else ""
                yield f"| {function.name}{f' x {calls}' * (calls > 1)} | {launches.total()} | {taken} | {listed} |"

    def _kernels(self, graph):
        """Each kernel's launches and microseconds. A rehearsal counts recorded operations for both."""
        if not self.is_card:
            launches = Counter(operation.function.__name__ for operation in graph.operations)
            return launches, launches
        with torch.profiler.profile() as profile:
            graph.replay()
            self.wait()
        launches, microseconds = Counter(), Counter()
        for event in profile.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                launches[event.name] += 1
                microseconds[event.name] += event.time_range.elapsed_us()
        return launches, microseconds


@contextmanager
def target_on(device):
    torch.set_num_threads(1)
    with as_on_a_card():
        yield Target(device)
