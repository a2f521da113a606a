"""Turning a function over device tensors into one CUDA graph launch."""

import functools
from collections.abc import Callable, Iterable
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from hotloop.errors import CaptureError, HotloopError
from hotloop.graphs.cuda import CudaGraph, background_workers, on_capture_stream
from hotloop.graphs.frozen import FrozenValues
from hotloop.graphs.guard import Guard, generator_id, guarded
from hotloop.trees import Tree, tree_copy, tree_items, tree_leaves, tree_map

WARM_UP_CALLS = 3
CALLS_PER_GRAPH = 16  # in `repeat`; a longer graph takes longer to capture, and is hardly quicker


def capture(fn: Callable[..., Tree], generators: Iterable[torch.Generator] = ()) -> Callable[..., Tree]:
    """Run `fn` as one CUDA graph launch from its fourth call on. On the CPU it runs as it is.

    Every call does the work exactly once. Arguments are tensors of fixed shapes, and results are copies.
    The first calls raise `CaptureError` for an operation that a graph cannot repeat. Python values are frozen.

    Args:
        fn: A function from tensors to tensors, which may be nested in tuples, lists and dicts.
        generators: Random generators that only an extension draws from. Those that `fn` passes to torch are found.
    """
    return Captured(fn, generators)


class Graph(Protocol):
    outputs: Tree  # the tensors that each replay writes

    def replay(self) -> None: ...

    def reset(self) -> None: ...


class Captured:
    """See `capture`.

    Two copies can be waived. With `fixed_inputs` the caller passes the same tensors every time.
    With `borrow_outputs` the caller accepts that the next call overwrites the results.
    `device` is where the first warm-up runs. From then on it is the device that `fn` was seen to use.
    """

    guard_type = Guard
    recorded_on: tuple[str, ...] = ("cuda",)

    def __init__(
        self,
        fn: Callable[..., Tree],
        generators: Iterable[torch.Generator] = (),
        *,
        device: torch.device | None = None,
        fixed_inputs: bool = False,
        borrow_outputs: bool = False,
    ) -> None:
        self.fn, self.generators = fn, {generator_id(generator): generator for generator in generators}
        self.name = getattr(fn, "__qualname__", repr(fn))
        self.device, self.fixed_inputs, self.borrow_outputs = device, fixed_inputs, borrow_outputs
        self.parameters: set[Tensor] = set()
        self.warm_calls, self.frozen = 0, FrozenValues(self.name, Guard.way_out)
        self.graphs: dict[int, Graph] = {}  # by how many calls of `fn` each one holds
        self._launch: Callable[..., Tree] | None = None
        self._calls_with_new_generators = 0

    def __call__(self, *args: Tree) -> Tree:
        if guarded():
            return self.fn(*args)  # part of a larger graph
        if self._launch is not None:
            self.frozen.count_call()
            return self._launch(*args)
        if self.warm_calls < WARM_UP_CALLS:
            return self._warm_up(args)
        return self._capture(args) if self._is_recorded() else self._run_as_it_is(args)

    def repeat(self, times: int) -> None:
        """Call a function that has no arguments `times` times. Once it is warm, each launch holds several calls."""
        size = min(times, CALLS_PER_GRAPH)
        while times:
            if self._launch is self.fn and (repeat := getattr(self.fn, "repeat", None)):  # compiled, and not captured
                return repeat(times)
            if size == 1 or times < size or self.warm_calls < WARM_UP_CALLS or not self._is_recorded():
                self()
                times -= 1
                continue
            if size in self.graphs:
                self.graphs[size].replay()
            else:
                self.graphs[size] = self._record(lambda: [self.fn() for _ in range(size)])
            times -= size

    @property
    def runs_uncaptured(self) -> bool:
        return self._launch is not None and not self.graphs

    def release(self) -> None:
        """Free the graphs. Another call would capture them again."""
        for graph in self.graphs.values():
            graph.reset()
        self.graphs, self._launch = {}, None

    def _is_recorded(self) -> bool:
        return self.device is not None and self.device.type in self.recorded_on

    def _run_as_it_is(self, args: tuple[Tree, ...]) -> Tree:
        self._launch = self.fn if self.borrow_outputs else lambda *args: _copies(self.fn(*args))
        return self._launch(*args)

    def _warm_up(self, args: tuple[Tree, ...]) -> Tree:
        for path, leaf in tree_items(args):
            if not isinstance(leaf, Tensor):
                raise CaptureError(
                    f"Argument {path} of {self.name} is a {type(leaf).__name__}, which a graph would freeze. "
                    "Pass a tensor on the device."
                )
        expected = self.device or next((leaf.device for leaf in tree_leaves(args)), torch.device("cpu"))
        # A library may wait for the device once, while it sets itself up.
        guard = self.guard_type(self.name, detect_waits=self.warm_calls > 0 and not background_workers)
        with on_capture_stream(expected), guard.watching():
            outputs = self.fn(*args)
        if guard.ran_kernel and not guard.devices:
            raise CaptureError(
                f"{self.name} cannot be captured: nothing shows which device it works on. "
                "Pass its kernels their tensors as arguments, or run it uncaptured (capture=False)."
            )
        self._calls_with_new_generators += bool(guard.generators.keys() - self.generators.keys())
        if self._calls_with_new_generators >= WARM_UP_CALLS:
            guard.refuse_new_generator()
        self.device = next(iter(guard.devices), expected)
        self.generators |= guard.generators
        self.parameters |= guard.parameters
        self.warm_calls += 1
        return outputs if self.borrow_outputs else _copies(outputs)

    def _capture(self, args: tuple[Tree, ...]) -> Tree:
        inputs = args if self.fixed_inputs else _copies(args)
        graph = self.graphs[1] = self._record(functools.partial(self.fn, *inputs))
        # This must not refer to `self`, or a dropped graph would keep its memory until the next garbage collection.
        copied_inputs = () if self.fixed_inputs else inputs
        self._launch = functools.partial(_launch, self.name, graph, copied_inputs, self.borrow_outputs)
        return graph.outputs if self.borrow_outputs else _copies(graph.outputs)

    def _record(self, work: Callable[[], Tree]) -> Graph:
        """Do the work once, and return a way to repeat it."""
        assert self.device is not None
        try:
            watched = functools.partial(self._watch, Guard(self.name), work)
            graph = CudaGraph(watched, self.device, self.generators.values(), self.parameters)
        except HotloopError:
            raise
        except RuntimeError as error:
            raise CaptureError(
                f"CUDA could not capture {self.name}, and cannot recover in this process. "
                f"Run it uncaptured (capture=False). The cause: {error}"
            ) from error
        graph.replay()
        return graph

    def _watch(self, guard: Guard, work: Callable[[], Tree]) -> Tree:
        """Run the call that is being recorded."""
        with self.frozen.recording(), guard.watching():
            outputs = work()
        if guard.generators.keys() - self.generators.keys():
            guard.refuse_new_generator()
        return outputs


Capture: TypeAlias = bool | type[Captured]  # a class takes the place of CUDA's graphs, as the checks' stand-in does


def graph_type(capture: Capture) -> type[Captured] | None:
    return capture if isinstance(capture, type) else Captured if capture else None


def _launch(name: str, graph: Graph, inputs: tuple[Tree, ...], borrow_outputs: bool, *args: Tree) -> Tree:
    if inputs:
        if _layout(args) != _layout(inputs):
            raise CaptureError(
                f"{name} was captured for arguments {_layout(inputs)}, not {_layout(args)}. "
                "Keep shapes and dtypes fixed, or capture it once for each."
            )
        with torch.inference_mode():  # the capture may have made its inputs in this mode
            tree_copy(inputs, args)
    graph.replay()
    return graph.outputs if borrow_outputs else _copies(graph.outputs)


def _copies(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, tree)


def _layout(tree: Tree) -> Tree:
    return tree_map(lambda x: (tuple(x.shape), x.dtype) if isinstance(x, Tensor) else type(x), tree)
