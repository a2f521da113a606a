"""A stand-in for a CUDA graph on the CPU: it repeats recorded operations, and never the Python round them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotloop.runtime.graphs import Captured
from hotloop.runtime.guard import Guard
from hotloop.trees import Tree, tree_map


class Recorded(Captured):
    def _needs_graph(self) -> bool:
        return True

    def _record(self, inputs: tuple[Tree, ...]) -> tuple[Callable[[], None], Tree]:
        recorder = _Recorder(self.name)
        with recorder.watching():
            outputs = self.fn(*inputs)
        return recorder.replay, outputs


class _Recorder(Guard):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tape: list[tuple[Any, Tree, Tree, Tree]] = []

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pinned_args, pinned_kwargs = _pinned((args, kwargs))
        result = super().run(operation, args, kwargs)
        # A view only renames memory, and launches nothing.
        if not (getattr(operation, "is_view", False) or torch.Tag.inplace_view in getattr(operation, "tags", ())):
            self.tape.append((operation, pinned_args, pinned_kwargs, _pinned(result)))
        return result

    @torch.inference_mode()
    def replay(self) -> None:
        for operation, args, kwargs, result in self.tape:
            tree_map(_refill, result, operation(*args, **kwargs))


def _pinned(tree: Tree) -> Tree:
    """Aliases keep pointing at today's memory, as a graph does, even if a tensor is later rebound."""
    return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)


def _refill(recorded: Any, fresh: Any) -> None:
    if isinstance(recorded, Tensor) and recorded.data_ptr() != fresh.data_ptr():
        recorded.copy_(fresh)
