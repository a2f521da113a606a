"""CUDA's own graphs and streams, and the order of calls that torch and NCCL require of them."""

import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from hotloop.graphs.guard import inside_graph
from hotloop.trees import Tree

NO_TRITON_ON_WINDOWS = "Torch's builds for Windows have no Triton: run hotloop under WSL 2, where they do."

_alive: weakref.WeakSet["CudaGraph"] = weakref.WeakSet()
# Warm-ups and captures share their streams, and waiting for the whole device would break another thread's capture.
_one_capture = threading.RLock()
# Whatever works on a card from a second thread. CUDA's check for waits is the whole process's, and would fail there.
background_workers: weakref.WeakSet[object] = weakref.WeakSet()
_lanes: list["Lane"] = []  # those that are open


class CudaGraph:
    """The kernels that `work` launches on `device`. Capturing them does not run them."""

    def __init__(
        self,
        work: Callable[[], Tree],
        device: torch.device,
        generators: Iterable[torch.Generator],
        parameters: Iterable[Tensor],
    ) -> None:
        _forget_gradient_streams(parameters)
        # Registering a generator allocates its seed on the current device, so that must be the graph's.
        with _one_capture, torch.cuda.device(device), _garbage_collection_paused(), _own_workspaces():
            self._graph, self._device = torch.cuda.CUDAGraph(), device
            if torch.__version__ < "2.14":  # from there on, torch finds them by itself
                for generator in generators:
                    if generator.device.type == "cuda":
                        self._graph.register_generator_state(generator)
            with torch.cuda.graph(self._graph, stream=_stream(device.index, 0), capture_error_mode="thread_local"):
                self.outputs = work()
        _alive.add(self)

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        """Free the graph now, whoever still refers to it."""
        if self in _alive:
            _alive.discard(self)
            with _one_capture:
                torch.cuda.synchronize(self._device)
                self._graph.reset()


def reset_all_graphs() -> None:
    """NCCL cannot shut down while a graph that holds one of its collectives is alive: it waits for ever."""
    for graph in list(_alive):
        graph.reset()


class Lane:
    """A stream for one of several runs that share a card, so that their work overlaps.

    A fault that ends the CUDA context is not raised here. Each run meets it in its own next call, and so ends as usual.
    """

    def __init__(self, device: torch.device) -> None:
        taken = {lane.number for lane in _lanes if lane.device == device}
        # The same streams serve every call, since torch caches freed memory for each stream.
        self.number: int = next(number for number in itertools.count(-1, -1) if number not in taken)
        self.device: torch.device = device
        self.stream, self._last_turn = _stream(device.index, self.number), torch.cuda.Event()
        self.stream.wait_stream(torch.cuda.current_stream(device))
        _lanes.append(self)

    def is_busy(self) -> bool:
        """Whether the card is still at the work of the last turn. This never waits."""
        with suppress(RuntimeError):
            return not self._last_turn.query()
        return False

    @contextmanager
    def turn(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream):
            try:
                yield
            finally:
                with suppress(RuntimeError):
                    self._last_turn.record(self.stream)

    def close(self) -> None:
        """Afterwards any stream may use the run's tensors."""
        try:
            with suppress(RuntimeError):
                self.stream.synchronize()
        finally:
            _lanes.remove(self)


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Libraries set themselves up for each device and stream, so a warm-up runs where the capture will."""
    if device.type != "cuda":
        yield
        return
    with _one_capture, torch.cuda.device(device):
        main, side = torch.cuda.current_stream(device), _stream(device.index, 0)
        _begin_after(side, main, device)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)


@contextmanager
def on_own_stream(device: torch.device, urgent: bool = False) -> Iterator[None]:
    """Work in here is finished on leaving. `urgent` work has a stream of its own, and goes ahead of the other."""
    if device.type != "cuda":
        yield
        return
    stream = _lasting_stream(device.index, urgent)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


def concurrently(device: torch.device, first: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
    """The results of independent functions. In a CUDA graph they become parallel branches.

    A small network fills a fraction of a GPU, so several take hardly longer than one. Only the first
    branch may record gradients. It is called last, on every device.
    """
    if device.type != "cuda" or not inside_graph():
        results = [branch() for branch in others]
        return [first(), *results]
    main = torch.cuda.current_stream(device)
    sides = [_stream(device.index, 1 + number) for number in range(len(others))]
    results = []
    for side, branch in zip(sides, others, strict=True):
        _begin_after(side, main, device)
        with torch.cuda.stream(side):
            results.append(branch())
    results.insert(0, first())
    for side in sides:
        main.wait_stream(side)
    return results


def _begin_after(side: torch.cuda.Stream, main: torch.cuda.Stream, device: torch.device) -> None:
    """All runs share the side streams. Memory that one has freed there may still be in use in that run's lane."""
    side.wait_stream(main)
    if _lanes and not torch.cuda.is_current_stream_capturing():  # a graph has memory of its own
        for lane in _lanes:
            if lane.device == device:
                side.wait_stream(lane.stream)


def _forget_gradient_streams(parameters: Iterable[Tensor]) -> None:
    """Anything as innocent as a kept `weight.clone()` ties that weight's gradient to the stream it was made on,
    which breaks a capture. Torch drops the tie when a parameter's dtype changes, if only for a moment.
    """
    for parameter in parameters:
        if parameter.requires_grad:
            data = parameter.data
            parameter.data = data.new_empty(0, dtype=torch.half if data.dtype == torch.double else torch.double)
            parameter.data = data


@functools.cache
def _stream(device_index: int, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@functools.cache
def _lasting_stream(device_index: int, urgent: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index, priority=-1 if urgent else 0)


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Make cuBLAS take its workspaces from the new graph's memory pool, and from no other graph's.

    Torch frees a stream's workspace when any graph captured on that stream dies, though others may still use it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Freeing another graph in the middle of a capture would break it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
