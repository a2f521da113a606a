"""The infos of a vector environment, which come as a dict of columns or as a list of dicts."""

from collections.abc import Mapping, Sequence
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
