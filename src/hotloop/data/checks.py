"""Refusing bad arrays, with messages that name the dataset and the key."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.errors import DatasetError, HotloopError, SpaceError
from hotloop.trees import Tree, tree_items

LARGEST = float(np.finfo(np.float32).max)
DAMAGED = "It is damaged or cut off: copy or download it again."


@contextmanager
def blaming(dataset: str) -> Iterator[None]:
    """Put the dataset's name in front of each error's message."""
    try:
        yield
    except (DatasetError, SpaceError) as error:
        raise DatasetError(f"{dataset}: {error}") from None


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """For calls into other people's parsers, which meet damage with exceptions of every kind."""
    try:
        yield
    except HotloopError:
        raise
    except PermissionError as error:
        raise DatasetError(f"{what} cannot be opened ({error.strerror}). Check its permissions.") from None
    except Exception as error:
        raise DatasetError(f"{what} cannot be read ({type(error).__name__}: {error}). {DAMAGED}") from None


def require_downloaded(what: str, start: bytes) -> None:
    """`start` is how the file begins."""
    if start.startswith(b"version https://git-lfs"):
        raise DatasetError(f"{what} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def expanded(path: str | os.PathLike[str]) -> Path:
    """The path with `~` as the home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise DatasetError("The path names a home folder that is not known. Write it out in full.") from None


def numbers(name: str, array: np.ndarray) -> np.ndarray:
    """The array in native byte order, if all its values are numbers that float32 can hold."""
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise DatasetError(f"'{name}' holds {array.dtype} values. Store it as an array of ordinary numbers.")
    if array.dtype.kind == "f" and array.size and not -LARGEST <= float(array.min()) <= float(array.max()) <= LARGEST:
        rows = np.atleast_1d(array)
        where = np.unravel_index(np.argmin(np.abs(rows) <= np.float64(LARGEST)), rows.shape)
        raise DatasetError(f"'{name}' holds {rows[where]} in row {where[0]}. Repair that row, or remove its episode.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_arrays(name: str, value: Any) -> Tree:
    """A user's rows as a tree of checked arrays. Dicts and tuples are structure, and a list holds rows."""
    if value is None:
        return None
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple):
        value = _by_part(name, value)
    if isinstance(value, Mapping) and any(part is not None for part in value.values()):
        return {key: as_arrays(f"{name}/{key}", part) for key, part in value.items() if part is not None}
    if isinstance(value, tuple) and value and all(part is not None for part in value):
        return tuple(as_arrays(f"{name}/{i}", part) for i, part in enumerate(value))
    if isinstance(value, Mapping | tuple):
        raise DatasetError(f"'{name}' is empty, or has a part that is None. Give rows of numbers for each part.")
    if np.ma.is_masked(value):
        raise DatasetError(f"'{name}' has masked values. Fill them in, or remove their episode.")
    if isinstance(value, Tensor) and value.dtype == torch.bfloat16:  # NumPy has no such type
        value = value.float()
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DatasetError(f"'{name}' is not an array ({error}). Give rows of numbers, all of one shape.") from None
    return numbers(name, array)


def _by_part(name: str, rows: list[Any]) -> Tree:
    """From a dict or a tuple in each row to one that holds lists of rows."""
    first = rows[0]
    for i, row in enumerate(rows):
        if isinstance(first, Mapping):
            is_alike = isinstance(row, Mapping) and row.keys() >= first.keys()
        else:
            is_alike = isinstance(row, tuple | list) and len(row) == len(first)
        if not is_alike:
            raise DatasetError(f"Rows 0 and {i} of '{name}' differ in structure. Give each the same parts.")
    if isinstance(first, Mapping):
        return {key: [row[key] for row in rows] for key in first}
    return tuple(map(list, zip(*rows, strict=True)))


def count_rows(arrays: Tree) -> int:
    """The length that all these arrays must share."""
    lengths = {}
    for name, array in tree_items(arrays):
        if array.ndim == 0 or 0 in array.shape[1:]:
            raise DatasetError(f"'{name}' has shape {array.shape}. It needs a row of values for each step.")
        lengths[name] = len(array)
    if len(set(lengths.values())) != 1:
        listed = ", ".join(f"'{name}' has {rows:,}" for name, rows in lengths.items())
        raise DatasetError(f"The arrays differ in length: {listed}. Each needs one row for each step.")
    return next(iter(lengths.values()))


def column(name: str, array: Tree) -> np.ndarray:
    """One number per row, from [rows] or [rows, 1]."""
    if not isinstance(array, np.ndarray) or array.shape[1:] not in ((), (1,)):
        found = f"has shape {array.shape}" if isinstance(array, np.ndarray) else "is not one array"
        raise DatasetError(f"'{name}' {found}. It needs one number in each row.")
    return array.reshape(-1)


def flags(name: str, array: Tree) -> np.ndarray:
    values = column(name, array)
    raised = values != 0
    if (wrong := raised & (values != 1)).any():
        raise DatasetError(f"'{name}' holds {values[wrong.argmax()]} in row {wrong.argmax()}. A flag is 0 or 1.")
    return raised


def listing(names: Any, most: int = 20) -> str:
    names = list(names)
    return str(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
