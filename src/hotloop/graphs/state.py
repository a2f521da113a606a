"""Modules whose tensors keep their addresses, as captured graphs need."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hotloop.errors import CheckpointError, DeviceError
from hotloop.module import Module, upgraded_state
from hotloop.trees import Tree, tree_items, tree_map

EXTRA_STATE = "_extra_state"
_HUGE_BYTES, _CACHE_LINE = 2**22, 64


class DeviceModule(Module):
    """A module that stays on the device it was built on, and loads a state whole or not at all."""

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        self.__dict__[name] = tensor  # it is never replaced, so it can be a quick attribute too

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        state = upgraded_state(self, state_dict)
        require_same_layout(self.state_dict(), {name: value.shape for name, value in state.items()})
        return super().load_state_dict(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for buffer in self.buffers():
            probe = buffer.new_empty(0)
            if fn(probe) is not probe:
                raise DeviceError(
                    f"{type(self).__name__} cannot be moved or cast once built. "
                    "Build another on the new device, and use load_state_dict."
                )
        return self


class Buffers(DeviceModule):
    """A tree of tensors, registered so that `state_dict()` holds them."""

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        self.tensors = tree
        for path, tensor in tree_items(tree, "tree"):  # saved keys begin with that word
            self.register_buffer(path.replace("%", "%25").replace(".", "%2E"), tensor)

    def same_tree_in(self, state: Mapping[str, Tensor], prefix: str) -> Tree:
        """The tensors that a saved state has in the places of these. They may have another number of rows."""
        names = {tensor: prefix + name for name, tensor in self.named_buffers()}
        saved = {name: x.shape[1:] for name, x in state.items() if name.startswith(prefix)}
        require_same_layout({name: tensor[0] for tensor, name in names.items()}, saved)
        return tree_map(lambda tensor: state[names[tensor]], self.tensors)

    @classmethod
    def zeros(cls, example: Tree, rows: tuple[int, ...], device: torch.device) -> Self:
        """Room for `rows` of the example."""
        return cls(tree_map(lambda x: lasting_zeros(rows + x.shape, x.dtype, device), example))


def lasting_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a large array NumPy asks Linux for huge pages, as torch does not. Those make random reads quicker."""
    size = math.prod(shape) * dtype.itemsize
    if device.type == "cpu" and size >= _HUGE_BYTES:
        with suppress(MemoryError):  # callers know torch's error
            memory = np.empty(size + _CACHE_LINE, np.uint8)
            aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
            return torch.from_numpy(aligned).view(dtype).view(shape).zero_()
    return torch.zeros(shape, dtype=dtype, device=device)


def require_same_layout(own: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
    """Refuse saved tensors, given by their shapes, that do not match a module's own."""
    for name in sorted(own.keys() | saved.keys()):
        here = tuple(own[name].shape) if name in own else "absent"
        there = tuple(saved[name]) if name in saved else "absent"
        if here != there and ("absent" in (here, there) or not name.endswith(EXTRA_STATE)):
            raise CheckpointError(
                f"The saved state does not fit: {name!r} is {there} there and {here} here. "
                "Keep the settings that decide shapes as they were when it was saved."
            )
