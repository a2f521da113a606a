"""Diffusion Policy's zarr stores: `data/<key>` holds the episodes end to end, and `meta/episode_ends` parts them."""

import math

import numpy as np

from hotloop.data.checks import column, count_rows, listing
from hotloop.data.request import Contents, Request
from hotloop.data.slots import EMPTY, episode_lengths, slots_from_rows
from hotloop.data.zarr import ZarrArray, ZarrImages, ZarrSource
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import DiskRows
from hotloop.trees import tree_leaves, tree_map

_ENDS, _ACTION = "meta/episode_ends", "data/action"
_REWARDS = ("reward", "rewards")


def read(source: ZarrSource, request: Request) -> Contents:
    if not isinstance(data := source.keys.get("data"), dict):
        raise DatasetError(
            f"This is a zarr store with the arrays {listing(source.arrays)}, and not in Diffusion Policy's layout of "
            f"'{_ACTION}' and '{_ENDS}'. Give its arrays to OfflineDataset.from_episodes."
        )
    reward = next((data[key] for key in _REWARDS if key in data), None)
    names = {
        "obs": request.chosen({key: name for key, name in data.items() if key not in ("action", *_REWARDS)}),
        "action": source.find(_ACTION),
        "reward": reward,
        "ends": source.find(_ENDS),
    }
    if not names["obs"]:
        raise DatasetError(f"'data' holds no observations, only {listing(data)}. The dataset is incomplete.")
    for name in tree_leaves(names):
        _require_every_chunk(source.arrays[name], request)
    rows = tree_map(lambda name: _rows(source, name), names)
    ends = _last_rows(rows.pop("ends"), count_rows(rows))
    terminal = np.zeros_like(ends)
    terminal[ends] = request.terminated_without_flags(episode_lengths(ends), reward is not None)
    return Contents("Diffusion Policy", slots_from_rows(rows["obs"], rows["action"], rows["reward"], terminal, ends))


def _require_every_chunk(array: ZarrArray, request: Request) -> None:
    if (missing := array.first_missing_chunk()) is None:
        return
    # A flag or a sparse reward may well be zero for a whole chunk.
    if array.name in (_ACTION, _ENDS) or math.prod(array.declared.shape[1:]) > 1:
        raise DatasetError(
            f"The chunk '{missing}' is missing, as after a partial download. Download it again. If the store was "
            "written without its chunks of zeros, write it again with write_empty_chunks=True."
        )
    request.assumptions.append(
        f"The chunk '{missing}' is missing, and was taken to hold the fill value, as zarr leaves such chunks out. "
        "If the download was cut short, download it again."
    )


def _rows(source: ZarrSource, name: str) -> np.ndarray | DiskRows:
    shape = source.declared[name].shape
    is_image = len(shape) == 4 and all(shape) and name != _ACTION
    return DiskRows.of(ZarrImages(source.arrays[name])) if is_image else source.load(name)


def _last_rows(ends: np.ndarray, rows: int) -> np.ndarray:
    ends = column(_ENDS, ends)
    if not rows or not len(ends):
        raise DatasetError(EMPTY)
    if ends.dtype.kind not in "iu" or (np.diff(ends.astype(np.int64), prepend=0) < 0).any() or ends[-1] != rows:
        raise DatasetError(
            f"'{_ENDS}' must rise to the {rows:,} rows of the arrays, but it is {listing(ends.tolist(), 5)}, and "
            f"ends at {ends[-1]}. If a recording broke off, cut the arrays to the last whole episode."
        )
    last = np.zeros(rows, bool)
    last[ends[ends > 0] - 1] = True
    return last
