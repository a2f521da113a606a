"""One real call of a function, as the operations that it ran."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop.graphs.guard import Guard
from hotloop.graphs.private import FUSED_OPTIMIZER_STEPS, aten, is_torch_operation
from hotloop.trees import Tree, tree_leaves, tree_map

ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FILLS = {aten.rand: Tensor.uniform_, aten.randn: Tensor.normal_}  # the same draws, without a copy
_NEVER_FUSED = {
    *FUSED_OPTIMIZER_STEPS,  # one kernel already
    *(aten.mkldnn_rnn_layer, aten.mkldnn_rnn_layer_backward),  # these read whether gradients are on
    *(aten._thnn_fused_gru_cell, aten._thnn_fused_gru_cell_backward),  # the compiler cannot infer their shapes
    *(aten._thnn_fused_lstm_cell, aten._thnn_fused_lstm_cell_backward_impl),
}


class Operation(NamedTuple):
    """Its tensors are pinned to the memory that the call used."""

    function: Any
    args: Tree
    kwargs: dict[str, Any]
    result: Tree

    @property
    def is_view(self) -> bool:
        """A view only renames memory, and launches nothing."""
        if not is_torch_operation(function := self.function):
            return False
        return function.is_view or torch.Tag.inplace_view in function.tags

    @property
    def is_fusable(self) -> bool:
        """Kernels are fused already, and draws must come from the very generator that is saved."""
        function = self.function
        if not is_torch_operation(function) or function.overloadpacket in _NEVER_FUSED:
            return False
        if isinstance(self.result, tuple) and any(isinstance(part, list) for part in self.result):
            return False  # as from cuDNN's recurrent backward pass; the compiler is given only flat results
        return torch.Tag.nondeterministic_seeded not in function.tags

    def memory(self) -> set[int]:
        return storages(self[1:])

    def made(self) -> set[int]:
        """The storages that it allocated."""
        return storages(self.result) - storages(self[1:3])

    @property
    def copies_when_repeated(self) -> int:
        """A result that the operation allocates must be copied to where the first one was."""
        is_fill = getattr(self.function, "overloadpacket", None) in _FILLS
        return 0 if is_fill else len(self.made())

    def repeater(self) -> Callable[[], object]:
        """A function that does it again, into the same memory."""
        function, args, kwargs, result = self
        if fill := _FILLS.get(getattr(function, "overloadpacket", None)):
            return partial(fill, result, generator=kwargs.get("generator"))
        call: Callable[[], Tree] = partial(function, *args, **kwargs)
        if function is aten.mkldnn_rnn_layer.default and result[-1] is not None:
            call = torch.inference_mode(False)(call)  # which turns gradients on
        return (lambda: tree_map(refill, result, call())) if self.copies_when_repeated else call


class Tracer(Guard):
    def __init__(self, name: str, *, detect_waits: bool = False) -> None:
        super().__init__(name, detect_waits=detect_waits)
        self.tape: list[Operation] = []
        self._within_kernel = False

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._within_kernel:
            return operation(*args, **kwargs)
        pinned_args, self._within_kernel = _pinned(args), True
        try:
            result = super().run(operation, args, kwargs)
        finally:
            self._within_kernel = False
        if getattr(operation, "overloadpacket", None) not in ALLOCATIONS:
            # Keyword arguments are pinned afterwards, since the operation may have resized its `out`.
            self.tape.append(Operation(operation, pinned_args, _pinned(kwargs), _pinned(result)))
        return result


def written_by(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """A kernel of ours does not say which of its arguments it writes to, and neither does torch's BatchNorm."""
    if not is_torch_operation(operation) or "batch_norm" in operation.__name__:
        written: Any = args, kwargs
    elif torch.Tag.inplace_view in operation.tags:
        written = None
    else:
        declared, given = operation._schema.arguments, named_arguments(operation, args, kwargs)
        written = [given[each.name] for each in declared if each.alias_info and each.alias_info.is_write]
    return (leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor) and leaf.numel())


def named_arguments(function: Any, args: Tree, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of one of torch's operations, with the defaults of those that were left out."""
    defaults = {each.name: each.default_value for each in function._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storages(tree: Tree) -> set[int]:
    return {storage(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}


def refill(pinned: Any, fresh: Any) -> None:
    if isinstance(pinned, Tensor) and pinned.data_ptr() != fresh.data_ptr():
        pinned.copy_(fresh)


def _pinned(tree: Tree) -> Tree:
    """Aliases keep pointing at today's memory, as a graph does, even if a tensor is later rebound."""
    return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)
