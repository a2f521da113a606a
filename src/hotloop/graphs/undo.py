"""Taking a call back: every tensor that it wrote and every generator that it drew from return to where they were.

The compiler must see real calls before it has any code to run. Taking those back lets compiled code do all the work
from the very first call, so a resumed run rounds exactly as the unbroken one does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotloop.graphs.guard import generator_id
from hotloop.graphs.private import aten
from hotloop.graphs.tape import ALLOCATIONS, storage, storages, written_by
from hotloop.trees import tree_leaves

Restore = Callable[[], object]

_INDEXED_ALONG_AN_AXIS = {aten.index_copy_, aten.index_fill_, aten.index_add_}


class Journal:
    """Notes what each operation is about to overwrite. Of a replay, that is only the rows that a step goes into."""

    def __init__(self) -> None:
        self._restores: list[Restore] = [partial(torch.set_rng_state, torch.get_rng_state())]
        self._noted: set[Any] = set()
        self._made: set[int] = set()  # storages, like the next three
        self._unfilled: set[int] = set()
        self.written: set[int] = set()
        self.first_values: dict[int, Restore] = {}  # of tensors that the call made, and then wrote to

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], launch: Callable[[], Any]) -> Any:
        """`launch()` does the operation."""
        for leaf in tree_leaves((args, kwargs)):
            self._note_generator(leaf)
        for tensor in written_by(operation, args, kwargs):
            self._note_write(tensor, operation, args)
        result = launch()
        made = storages(result) - storages((args, kwargs))
        self._made |= made
        is_unfilled = getattr(operation, "overloadpacket", None) in ALLOCATIONS
        self._unfilled = self._unfilled | made if is_unfilled else self._unfilled - made
        return result

    def undo(self) -> None:
        """Tensors that the call made stay as they are. This may be done more than once."""
        for restore in reversed(self._restores):
            restore()

    def _note_generator(self, leaf: Any) -> None:
        device = leaf.device if isinstance(leaf, Tensor) else leaf
        if isinstance(device, torch.device) and device.type == "cuda":  # dropout names no generator
            leaf = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
        if isinstance(leaf, torch.Generator) and self._is_new(generator_id(leaf)):
            self._restores.append(partial(leaf.set_state, leaf.get_state()))

    def _note_write(self, tensor: Tensor, operation: Any, args: tuple[Any, ...]) -> None:
        address, kind = storage(tensor), getattr(operation, "overloadpacket", None)
        if address in self._unfilled:
            self._unfilled.discard(address)
        elif address in self._made:
            if address not in self.first_values:
                self.first_values[address] = _keep(_all_bytes(tensor))
        else:
            self.written.add(address)
            if kind in _INDEXED_ALONG_AN_AXIS and tensor.dim():
                self._restores.append(_keep_rows(tensor.detach(), [slice(None)] * (args[1] % tensor.dim()) + [args[2]]))
            elif kind in (aten.index_put_, aten._index_put_impl_):
                self._restores.append(_keep_rows(tensor.detach(), [slice(None) if x is None else x for x in args[1]]))
            elif self._is_new(span := (address, *_span(tensor))):
                self._restores.append(_keep(_all_bytes(tensor)[span[1] : span[2]]))

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._noted
        self._noted.add(key)
        return is_new


def _all_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _span(tensor: Tensor) -> tuple[int, int]:
    """Its first byte in its storage, and the one after its last."""
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (last + 1) * tensor.itemsize


def _keep(memory: Tensor) -> Restore:
    return torch.inference_mode()(partial(memory.copy_, memory.clone()))


def _keep_rows(tensor: Tensor, index: list[Any]) -> Restore:
    rows = tuple(x.clone() if isinstance(x, Tensor) else x for x in index)
    return torch.inference_mode()(partial(tensor.__setitem__, rows, tensor[rows].clone()))
