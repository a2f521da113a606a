"""Checking users' rows against a replay's fields, before anything is written."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.errors import FieldError
from hotloop.trees import Tree, tree_items


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise FieldError(f"{name} must be a tensor or an array of numbers: {error}") from None


def checked_rows(example: Tree, rows: Any, device: torch.device, count: int | None = None) -> tuple[Tree, int]:
    """`rows` in the example's structure and dtypes, on `device`, and how many there are."""
    tensors = _converted(example, rows, device, "")
    counts = {name: len(tensor) for name, tensor in tree_items(tensors)}
    expected = next(iter(counts.values())) if count is None else count
    if set(counts.values()) != {expected}:
        need = "the same number of rows" if count is None else f"one row for each of {count} environments"
        raise FieldError(f"Every field needs {need}, but they have {counts}.")
    return tensors, expected


def _converted(example: Tree, rows: Any, device: torch.device, path: str) -> Tree:
    prefix, name = (f"{path}/", f"Field {path!r}") if path else ("", "The batch")
    if isinstance(example, dict):
        if not isinstance(rows, Mapping):
            raise FieldError(f"{name} must be a dict with the keys {list(example)}, not a {type(rows).__name__}.")
        if rows.keys() != example.keys():
            missing, unknown = [k for k in example if k not in rows], [k for k in rows if k not in example]
            problems = [f"{what} {keys}" for what, keys in (("lacks", missing), ("has the unknown", unknown)) if keys]
            raise FieldError(f"{name} {' and '.join(problems)}. Give exactly the fields {list(example)}.")
        return {key: _converted(part, rows[key], device, f"{prefix}{key}") for key, part in example.items()}
    if isinstance(example, tuple):
        if not isinstance(rows, tuple | list) or len(rows) != len(example):
            raise FieldError(f"{name} must be a tuple of {len(example)} parts.")
        return tuple(_converted(part, rows[i], device, f"{prefix}{i}") for i, part in enumerate(example))
    tensor = as_tensor(rows, name)
    if tensor.dim() == 0 or tensor.shape[1:] != example.shape:
        raise FieldError(
            f"{name} has shape {tuple(tensor.shape)}, but needs {['rows', *example.shape]}. "
            "A single row needs a leading axis of 1 too."
        )
    if tensor.is_floating_point() and not (example.is_floating_point() or example.dtype == torch.bool):
        raise FieldError(f"{name} is stored as {example.dtype}, which would cut off its {tensor.dtype} values.")
    return tensor.to(device, example.dtype)
