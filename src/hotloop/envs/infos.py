"""The infos of a vector environment, which come as a dict of columns or as a list of dicts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hotloop.envs.endings import as_figure, as_success

_NESTED = {"final_info", "episode"}
_READ = {"action_mask", "success", "is_success", "lives", "final_obs", "r", "l", *_NESTED}


def as_columns(infos: Any) -> Mapping[str, Any]:
    """As Gymnasium has it: each key has a value for every environment, and `_key` says which are given."""
    if infos is None or isinstance(infos, Mapping):
        return infos or {}
    rows: Sequence[Mapping[str, Any]] = [info if isinstance(info, Mapping) else {} for info in infos]
    columns: dict[str, Any] = {}
    for key in _READ & set().union(*rows):
        values = [info.get(key) for info in rows]
        columns[key] = as_columns(values) if key in _NESTED else values
        columns[f"_{key}"] = np.array([key in info for info in rows])
    return columns


def read_column(info: Any, key: str, target: np.ndarray, rows: np.ndarray) -> bool:
    """Copy the figures, or into flags the successes, of those `rows` that have one. Says whether there are any."""
    if not isinstance(info, Mapping) or key not in info:
        return False
    values, rows, are_flags = info[key], rows & info.get(f"_{key}", True), target.dtype == bool
    if isinstance(values, np.ndarray) and values.shape == target.shape and values.dtype.kind in "biuf":
        target[rows] = values[rows] >= 1 if are_flags else values[rows]
        return True
    has_one_for_each = isinstance(values, list) or getattr(values, "shape", ())[:1] == target.shape
    each = {i: values[i] if has_one_for_each else values for i in np.flatnonzero(rows).tolist()}
    found = {i: x for i, value in each.items() if (x := (as_success if are_flags else as_figure)(value)) is not None}
    target[list(found)] = list(found.values())
    return bool(found)


def entries_under(info: Any, key: str, rows: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name and the values of each entry that `key` stands for, with those of the `rows` that have it.

    A slash in the key goes into a nested dict, and a key that names a dict stands for all that it holds.
    """
    names = names_in(info)
    if key in names:
        yield from _entries(key, *column(info, key, rows))
        return
    for name in (name for name in names if key.startswith(f"{name}/")):
        inner, inner_rows = column(info, name, rows)
        for path, values, given in entries_under(inner, key.removeprefix(f"{name}/"), inner_rows):
            yield f"{name}/{path}", values, given


def names_in(info: Any) -> list[str]:
    """The keys of a dict of columns, without its masks, or of a list of dicts. Anything else has none."""
    if isinstance(info, Mapping):
        return [key for key in info if isinstance(key, str) and not (key.startswith("_") and key[1:] in info)]
    dicts = [each for each in info if isinstance(each, Mapping)] if isinstance(info, list | tuple) else []
    return list(dict.fromkeys(key for each in dicts for key in each if isinstance(key, str)))


def column(info: Any, name: str, rows: Any) -> tuple[Any, Any]:
    """The values under one of `names_in(info)`, and those of the `rows` that have one."""
    if isinstance(info, Mapping):
        return info[name], rows & info[f"_{name}"] if f"_{name}" in info else rows
    given = [isinstance(each, Mapping) and name in each for each in info]
    return [each[name] if is_given else None for each, is_given in zip(info, given, strict=True)], rows & given


def _entries(name: str, values: Any, rows: Any) -> Iterator[tuple[str, Any, Any]]:
    if not isinstance(values, Mapping) and not names_in(values):
        yield name, values, rows
    for inner in names_in(values):
        yield from _entries(f"{name}/{inner}", *column(values, inner, rows))
