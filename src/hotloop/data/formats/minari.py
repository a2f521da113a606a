"""Minari: metadata in JSON, and episodes with their final observations in HDF5, Arrow or Parquet.

Before its release 0.5, the metadata is in the HDF5 file's attributes.
"""

import io
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict

from hotloop.data.checks import DAMAGED, column, count_rows, listing, numbers, parsing
from hotloop.data.formats.minari_arrow import COLUMNS, arrow_episodes
from hotloop.data.formats.minari_spaces import from_minari, is_jpeg
from hotloop.data.hdf5 import Hdf5Source
from hotloop.data.request import Contents, Request
from hotloop.data.slots import Episode, slots_from_episodes
from hotloop.data.sources import Budget, Source, numbered
from hotloop.data.target import plain_id
from hotloop.errors import DatasetError
from hotloop.spaces.structure import space_tree
from hotloop.system.extras import import_extra
from hotloop.trees import Tree, tree_leaves

METADATA = "metadata.json"
MAIN_FILE = "main_data.hdf5"
OWN_KEY = "hotloop"  # in the metadata: what Minari has no place for
JPEG_START = b"\xff\xd8\xff\xe0"
MAX_METADATA_BYTES = 256 * 2**20


class Metadata(NamedTuple):
    storage: str = "hdf5"
    observation_space: gym.Space | None = None
    action_space: gym.Space | None = None
    env_spec: str | None = None
    total_episodes: int | None = None
    has_rewards: bool = True
    final_rewards: np.ndarray | None = None  # of last steps whose successor the original file did not keep
    infers_bounds: bool = False


def root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def main_file(path: Path) -> Path | None:
    """The metadata, or else the HDF5 file, from a dataset's folder, its `data` folder, a file in that, or its id."""
    if path.is_file():
        folders = [path.parent] if path.name in (METADATA, MAIN_FILE) else []
    else:
        folders = [path / "data", path, root() / path / "data"]
    candidates = (folder / name for folder in folders for name in (METADATA, MAIN_FILE))
    return next((file for file in candidates if file.is_file()), None)


def recognises(source: Source) -> bool:
    return bool(numbered(source.keys, "episode_"))


def read(source: Source, request: Request) -> Contents:
    """An HDF5 file with its metadata in its attributes, or parted from them."""
    with parsing("The metadata"):
        metadata = _metadata(source.attributes(), request)
    return _contents(_hdf5_episodes(source, request), metadata, request, source.budget)


def read_folder(folder: Path, request: Request) -> Contents:
    with parsing(METADATA):
        metadata = _metadata(_json(folder / METADATA), request)
        files = [*folder.glob(MAIN_FILE), *folder.glob("*/part-*")]
        budget = Budget(sum(file.stat().st_size for file in files), request.max_bytes)
    if metadata.storage != "hdf5":
        return _contents(arrow_episodes(folder, metadata.storage, request, budget), metadata, request, budget)
    if not (folder / MAIN_FILE).is_file():
        raise DatasetError(f"{MAIN_FILE} is missing. {DAMAGED}")
    with closing(Hdf5Source(folder / MAIN_FILE, budget)) as source:
        return _contents(_hdf5_episodes(source, request), metadata, request, budget)


def _json(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_METADATA_BYTES:
        raise DatasetError(f"{METADATA} is larger than the limit of {MAX_METADATA_BYTES:,} bytes. {DAMAGED}")
    return json.loads(file.read_bytes())


def _metadata(record: dict[str, Any], request: Request) -> Metadata:
    if (storage := record.get("data_format", "hdf5")) not in ("hdf5", "arrow", "parquet"):
        raise DatasetError(f"Its data_format is {storage!r}. Only hdf5, arrow and parquet can be read.")
    observations, actions = (json.loads(record.get(key) or "null") for key in ("observation_space", "action_space"))
    if observations and observations["type"] == "Dict":
        observations["subspaces"] = request.chosen(observations["subspaces"])
    plain_id(record.get("env_spec"))  # so that a broken spec is refused now
    own = record.get(OWN_KEY, {})
    return Metadata(
        storage,
        from_minari(observations) if observations else None,
        from_minari(actions) if actions else None,
        record.get("env_spec"),
        record.get("total_episodes"),
        bool(own.get("has_rewards", True)),
        numbers("final_rewards", np.array(own["final_rewards"], float)) if "final_rewards" in own else None,
        bool(own.get("infers_bounds")),
    )


def _hdf5_episodes(source: Source, request: Request) -> Iterable[tuple[str, dict[str, Tree]]]:
    episodes = numbered(source.keys, "episode_")
    names = {episode: {key: source.find(f"{episode}/{key}") for key in COLUMNS} for episode in episodes}
    for arrays in names.values():
        arrays["observations"] = request.chosen(arrays["observations"])
    encoded = tree_leaves([(arrays["observations"], arrays["actions"]) for arrays in names.values()])
    return source.load(names, opaque={name for name in encoded if source.declared[name].dtype.hasobject}).items()


def _contents(
    stored: Iterable[tuple[str, dict[str, Tree]]], metadata: Metadata, request: Request, budget: Budget
) -> Contents:
    def decoded(name: str, rows: Tree, space: Tree) -> Tree:
        if isinstance(rows, dict):
            if isinstance(space, tuple) or (space is None and "_index_0" in rows):
                keys = numbered(rows, "_index_") or numbered(rows, "")
                spaces = space if space and len(space) == len(keys) else (None,) * len(keys)
                return tuple(decoded(f"{name}/{k}", rows[k], part) for k, part in zip(keys, spaces, strict=True))
            parts = space if isinstance(space, dict) else {}
            return {key: decoded(f"{name}/{key}", part, parts.get(key)) for key, part in rows.items()}
        shape = (space.shape or ()) if isinstance(space, gym.Space) else None
        if rows.ndim and rows.shape[1:] != shape and _are_jpegs(rows):
            if shape is None or not is_jpeg(space):
                raise DatasetError(
                    f"'{name}' holds JPEG files, and no image space describes them. Give the dataset's folder with "
                    f"its {METADATA}, or env. Minari 0.5.3 also spoils small grids in this way: record those again."
                )
            return _frames(name, rows, shape, budget)
        is_flat = shape is not None and rows.shape[1:] == (math.prod(shape),)
        return numbers(name, rows.reshape(-1, *shape or ()) if is_flat else rows)

    def episodes() -> Iterator[Episode]:
        for name, rows in stored:
            found.append(name)
            obs = decoded(f"{name}/observations", rows["observations"], observation_leaves)
            action = decoded(f"{name}/actions", rows["actions"], action_leaves)
            if count_rows({f"{name}/observations": obs}) == count_rows({f"{name}/actions": action}):
                short.append(name)
            else:
                yield Episode(
                    name, obs, action, rows["rewards"] if metadata.has_rewards else None, rows["terminations"]
                )
        if metadata.total_episodes not in (None, len(found)):
            raise DatasetError(f"The metadata counts {metadata.total_episodes!r} episodes, not {len(found)}. {DAMAGED}")
        if short:
            problem = f"{listing(short, 5)} have as many observations as actions, and need one more"
            if len(short) == len(found):
                raise DatasetError(f"{problem}. Add the final observations.")
            request.assumptions.append(f"{problem}, so they were left out. Add their final observations to keep them.")

    found: list[str] = []
    short: list[str] = []
    target = request.target
    env_fits = request.obs_keys is None or isinstance(target.observation_space, Dict)
    observation_leaves = _leaves(metadata.observation_space, target.observation_space if env_fits else None)
    action_leaves = _leaves(metadata.action_space, target.action_space)
    slots = slots_from_episodes(episodes())
    if slots.reward is not None and metadata.final_rewards is not None:
        if len(finals := column("final_rewards", metadata.final_rewards)) != (~slots.live).sum():
            raise DatasetError(f"{METADATA} has final_rewards for {len(finals)} episodes, not for each. {DAMAGED}")
        slots.reward[~slots.live] = finals
    spaces = metadata.observation_space, metadata.action_space
    return Contents(f"Minari ({metadata.storage})", slots, *spaces, metadata.env_spec, metadata.infers_bounds)


def _leaves(*spaces: gym.Space | None) -> Tree:
    return next((space_tree(space) for space in spaces if space is not None), None)


def _are_jpegs(rows: np.ndarray) -> bool:
    """The metadata cannot tell: from before Minari compressed images, it holds no word on the matter."""
    holds_bytes = rows.dtype.hasobject or (rows.dtype == np.uint8 and rows.ndim == 2)
    return holds_bytes and len(rows) > 0 and bytes(rows[0][: len(JPEG_START)]) == JPEG_START


def _frames(name: str, encoded: Any, shape: tuple[int, ...], budget: Budget) -> np.ndarray:
    image = import_extra("PIL.Image", "datasets", "A Minari dataset with JPEG images")
    budget.spend(len(encoded) * math.prod(shape), name)
    frames = np.empty((len(encoded), *shape), np.uint8)
    for i, data in enumerate(encoded):
        with parsing(f"Frame {i} of '{name}'"), image.open(io.BytesIO(data), formats=["JPEG"]) as frame:
            if frame.size != (shape[1], shape[0]):
                raise ValueError(f"it is {frame.size} pixels, and its space is {shape}")
            frames[i] = np.asarray(frame).reshape(shape)
    return frames
