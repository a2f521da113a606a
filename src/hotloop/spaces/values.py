"""Values as users and environments hand them in: converted without loss, or refused with the cause."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor

from hotloop.errors import HotloopError, NonFiniteError, SpaceError
from hotloop.spaces.structure import Leaf, storage_dtype
from hotloop.trees import Tree


def category_bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest value of each coordinate, for any space but a Box."""
    assert not isinstance(leaf, Box)
    if isinstance(leaf, MultiBinary):
        return np.zeros(leaf.shape, np.int64), np.ones(leaf.shape, np.int64)
    start = np.array(leaf.start, np.int64)
    return start, np.asarray(start + np.array(leaf.n if isinstance(leaf, Discrete) else leaf.nvec, np.int64) - 1)


def as_numbers(value: Any) -> np.ndarray:
    """Raises ValueError, with the cause, for anything that is not an array of real numbers."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"must hold real numbers, but is {value!r:.60}")
    return array


def without_loss(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may be rounded. Raises ValueError if a value does not survive the conversion to whole numbers."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if dtype.kind != "f" and converted is not array and (lost := converted != array).any():
        raise ValueError(f"holds {array[lost][0]}, but its space has whole numbers of {dtype}")
    return converted


def fault_in(values: Tensor, leaf: Leaf, name: str) -> HotloopError | None:
    """The error for a batch that has a value which no agent can take. This reads the device.

    A Box's bounds are not held against it, since many environments pass theirs and it does no harm.
    """
    if values.is_floating_point() and not (finite := values.isfinite()).all():
        where = (~finite).nonzero()[0].tolist()
        return NonFiniteError(
            f"The {name} holds {values[tuple(where)]}{f' at index {where[1:]}' * bool(leaf.shape)}. "
            "Correct it where it is made, or replace such values in a wrapper."
        )
    if not isinstance(leaf, Box):
        least, largest = (torch.from_numpy(bound).to(values.device) for bound in category_bounds(leaf))
        if (outside := (values < least) | (values > largest) | (values != values.long())).any():
            return SpaceError(
                f"The {name} holds {values[outside][0]}, which is not in its space, {leaf}. "
                "Correct the one or the other."
            )
    return None


def checked_arrays(spaces: Tree, value: Any, batched: bool, path: str = "observation", values: bool = True) -> Tree:
    """A user's value as a tree of tensors, refused unless it has the spaces' structure, shapes and `values`."""
    if isinstance(spaces, dict):
        missing = [key for key in spaces if not isinstance(value, Mapping) or key not in value]
        if missing:
            raise SpaceError(f"The {path} must be a dict, and lacks the keys {missing}.")
        return {key: checked_arrays(x, value[key], batched, f"{path}[{key!r}]", values) for key, x in spaces.items()}
    if isinstance(spaces, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(spaces):
            raise SpaceError(f"The {path} must be a tuple of {len(spaces)} parts.")
        return tuple(checked_arrays(x, value[i], batched, f"{path}[{i}]", values) for i, x in enumerate(spaces))
    tensor = _as_tensor(value, path)
    if tensor.dim() < batched or tensor.shape[batched:] != spaces.shape:
        expected = f"a batch of {spaces.shape}" if batched else f"one {spaces.shape}; act_batch takes a batch"
        raise SpaceError(f"The {path} has shape {tuple(tensor.shape)}. Expected {expected}.")
    rows, dtype = tensor if batched else tensor[None], storage_dtype(spaces)
    converted = rows.to(dtype)
    if dtype == torch.uint8 and rows.dtype != dtype:
        if rows.is_floating_point() or (values and (converted != rows).any()):
            kind = "floats" if rows.is_floating_point() else "values outside 0 to 255"
            raise SpaceError(f"The {path} holds {kind}, but its space is uint8. Pass it as the environment gives it.")
    elif values and (fault := fault_in(converted if isinstance(spaces, Box) else _wide(rows), spaces, path)):
        raise fault
    return converted


def _wide(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.long()  # torch cannot compare most unsigned types


def _as_tensor(value: Any, path: str) -> Tensor:
    if isinstance(value, Tensor) and not value.is_complex():
        return value.detach()
    try:
        array = as_numbers(value)
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))
    except (TypeError, ValueError):
        raise SpaceError(
            f"The {path} must be an array of numbers, not a {type(value).__name__}. "
            "Note that env.reset() returns (observation, info)."
        ) from None
