"""How many kernels a recorded call would launch on a card. Triton's are counted where they would be launched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor, fx

from hotloop.graphs.capture import Captured
from hotloop.graphs.cuda_codegen import generate_for_cuda
from hotloop.graphs.guard import guarded
from hotloop.graphs.inductor import FusedProgram
from hotloop.graphs.private import is_torch_operation
from hotloop.graphs.shortcuts import with_a_cards_kernels
from hotloop.graphs.tape import Operation, Tracer, storages
from hotloop.trees import Tree, tree_leaves


@contextmanager
def launching_nothing() -> Iterator[None]:
    """A CPU takes a card's branches and its Triton kernels, which only write zeros. So all values are meaningless."""

    @torch.inference_mode()
    def write_zeros(kernel: Any, *args: Any, **options: Any) -> None:
        for leaf in tree_leaves(args):
            if isinstance(leaf, Tensor):
                leaf.data.zero_()  # which at least is an index within range

    with with_a_cards_kernels(), patch.object(triton.JITFunction, "run", write_zeros):
        yield


class Counted(Captured):
    """Takes the place of a graph within `launching_nothing`, and keeps the tape of its latest call."""

    recorded_on = ()
    tape: list[Operation] | None = None

    def __call__(self, *args: Tree) -> Tree:
        if guarded():
            return self.fn(*args)
        tracer = Tracer(self.name)
        with tracer.watching():
            self.outputs = self.fn(*args)
        self.tape = tracer.tape
        return self.outputs

    def launches(self, compiled: bool) -> int:
        """Each of torch's operations counts as one, though a few, such as a sort, launch more."""
        assert self.tape is not None
        if compiled:
            return _CountedProgram(self.name, self.tape, storages(self.outputs), deterministic=False).launches
        return sum(_launches_of(operation) for operation in self.tape if not operation.is_view)


class _CountedProgram(FusedProgram):
    """Counts its parts instead of building them."""

    launches = 0

    def fuse(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
        generated = generate_for_cuda(graph, inputs, self.options)
        self.launches += generated.triton_launches + generated.library_calls

    def leave_unfused(self, operation: Operation) -> Any:
        self.launches += _launches_of(operation) + operation.copies_when_repeated


def _launches_of(operation: Operation) -> int:
    if is_torch_operation(operation.function):
        return 1
    with patch.object(triton.JITFunction, "run") as launch:
        operation.function(*operation.args, **operation.kwargs)
    return launch.call_count
