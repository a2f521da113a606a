"""Turning a function over device tensors into one CUDA graph launch."""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hotloop.errors import CaptureError, HotloopError
from hotloop.runtime.guard import Guard, guarded, inside_graph
from hotloop.trees import Tree, tree_copy, tree_items, tree_map

WARM_UP_CALLS = 3


def capture(fn: Callable[..., Tree], generators: Iterable[torch.Generator] = ()) -> Callable[..., Tree]:
    """Run `fn` as one CUDA graph launch from its fourth call on. On the CPU it runs as it is.

    Every call does the work exactly once. Arguments are tensors of fixed shapes, and results are copies.
    The first calls raise `CaptureError` for anything that a graph cannot repeat. Generators that `fn`
    passes to torch are found by themselves; name in `generators` any that only an extension uses.
    """
    return Captured(fn, generators)


class Captured:
    """See `capture`.

    Two copies can be waived. With `fixed_inputs` the caller passes the same tensors every time.
    With `borrow_outputs` the caller accepts that the next call overwrites the results.
    """

    guard_type = Guard
    recorded_on: tuple[str, ...] = ("cuda",)

    def __init__(
        self,
        fn: Callable[..., Tree],
        generators: Iterable[torch.Generator] = (),
        *,
        fixed_inputs: bool = False,
        borrow_outputs: bool = False,
    ) -> None:
        self.fn, self.generators = fn, list(generators)
        self.name = getattr(fn, "__qualname__", repr(fn))
        self.fixed_inputs, self.borrow_outputs = fixed_inputs, borrow_outputs
        self.device = torch.device("cpu")
        self.parameters: set[Tensor] = set()
        self.warm_calls = 0
        self._launch: Callable[..., Tree] | None = None

    def __call__(self, *args: Tree) -> Tree:
        if guarded():
            return self.fn(*args)  # part of a larger graph
        if self._launch is not None:
            return self._launch(*args)
        if self.warm_calls < WARM_UP_CALLS:
            return self._warm_up(args)
        return self._capture(args) if self.device.type in self.recorded_on else self._run_as_it_is(args)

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
        guard = self.guard_type(self.name)
        # Libraries set themselves up per stream, so rehearse on the stream that will capture.
        with _on_capture_stream() if torch.cuda.is_initialized() else nullcontext(), guard.watching():
            outputs = self.fn(*args)
        self.device = next(iter(guard.devices), self.device)
        self.generators += guard.generators
        self.parameters |= guard.parameters
        self.warm_calls += 1
        return outputs if self.borrow_outputs else _copies(outputs)

    def _capture(self, args: tuple[Tree, ...]) -> Tree:
        inputs = args if self.fixed_inputs else _copies(args)
        layout = _layout(inputs)
        _forget_gradient_streams(self.parameters)
        replay, outputs = self._record(inputs)

        def launch(*args: Tree) -> Tree:
            if inputs and not self.fixed_inputs:
                if _layout(args) != layout:
                    raise CaptureError(
                        f"{self.name} was captured for arguments {layout}, not {_layout(args)}. "
                        "Keep shapes and dtypes fixed, or capture it once for each."
                    )
                with torch.no_grad():
                    tree_copy(inputs, args)
            replay()
            return outputs if self.borrow_outputs else _copies(outputs)

        self._launch = launch
        return outputs if self.borrow_outputs else _copies(outputs)

    def _record(self, inputs: tuple[Tree, ...]) -> tuple[Callable[[], None], Tree]:
        """Do the work once, and return a way to repeat it, with the tensors that it writes."""
        graph = torch.cuda.CUDAGraph()
        for generator in dict.fromkeys(self.generators):
            if generator.device.type == "cuda":
                graph.register_generator_state(generator)
        try:
            with (
                _collector_paused(),
                _own_workspaces(),
                torch.cuda.device(self.device),
                torch.cuda.graph(graph, stream=_stream(self.device.index, 0), capture_error_mode="thread_local"),
                Guard(self.name).watching(),
            ):
                outputs = self.fn(*inputs)
        except HotloopError:
            raise
        except RuntimeError as error:
            raise CaptureError(
                f"CUDA could not capture {self.name}, and cannot recover in this process. "
                f"Run it uncaptured (capture=False). The cause: {error}"
            ) from error
        graph.replay()
        return graph.replay, outputs


def concurrently(device: torch.device, *branches: Callable[[], Any]) -> list[Any]:
    """The results of independent functions. In a CUDA graph they become parallel branches.

    A small network fills a fraction of a GPU, so several take hardly longer than one. Only the first
    branch may record gradients.
    """
    if device.type != "cuda" or not inside_graph():
        return [branch() for branch in branches]
    main = torch.cuda.current_stream(device)
    sides = [_stream(device.index, number) for number in range(1, len(branches))]
    results = []
    for side, branch in zip(sides, branches[1:], strict=True):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            results.append(branch())
    results.insert(0, branches[0]())
    for side in sides:
        main.wait_stream(side)
    return results


def _forget_gradient_streams(parameters: Iterable[Tensor]) -> None:
    """Anything as innocent as a kept `weight.clone()` ties that weight's gradient to the stream it was made on,
    which breaks a capture. Torch drops the tie when a parameter's dtype changes, if only for a moment.
    """
    for parameter in parameters:
        if parameter.requires_grad:
            data = parameter.data
            parameter.data = data.new_empty(0, dtype=torch.half if data.dtype == torch.double else torch.double)
            parameter.data = data


def _copies(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, tree)


def _layout(tree: Tree) -> Tree:
    return tree_map(lambda x: (tuple(x.shape), x.dtype) if isinstance(x, Tensor) else type(x), tree)


@functools.cache
def _stream(device_index: int, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@contextmanager
def _on_capture_stream() -> Iterator[None]:
    main, side = torch.cuda.current_stream(), _stream(torch.cuda.current_device(), 0)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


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
def _collector_paused() -> Iterator[None]:
    """Freeing another graph in the middle of a capture would break it."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
