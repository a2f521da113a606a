"""Recognising a dataset by its content, and handing it to the right reader."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

import numpy as np
from gymnasium.spaces import Dict

from hotloop.data.arrow import is_parquet
from hotloop.data.checks import blaming, expanded, listing, parsing, require_downloaded
from hotloop.data.dataset import OfflineDataset
from hotloop.data.fit import clipped
from hotloop.data.formats import d3rlpy, d4rl, diffusion_policy, imitation, minari, ogbench, robomimic, stable_baselines
from hotloop.data.formats.unread import refuse_known_format
from hotloop.data.hdf5 import Hdf5Source
from hotloop.data.keys import KeyChoice, ObsKeys
from hotloop.data.request import Contents, EpisodeEnds, Request
from hotloop.data.sources import Budget, MemorySource, NpzSource, Source
from hotloop.data.target import opened
from hotloop.data.zarr import ZarrSource, is_zarr
from hotloop.envs import EnvLike
from hotloop.errors import DatasetError, SettingError, warn
from hotloop.settings import given, require_count, require_flag

# The order matters: d3rlpy's and OGBench's files have D4RL's keys too.
_READERS = (minari, robomimic, d3rlpy, stable_baselines, imitation, ogbench, d4rl)
_FORMATS = "Minari, D4RL, OGBench, robomimic, d3rlpy, Stable-Baselines and imitation"
_OTHERWISE = "For anything else, give the arrays to OfflineDataset.from_episodes or from_transitions."
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def load_dataset(
    path: str | os.PathLike[str] | Mapping[str, Any],
    env: EnvLike | None = None,
    *,
    obs_keys: ObsKeys | None = None,
    subset: str | None = None,
    time_limit: int | None = None,
    episode_ends: EpisodeEnds = "auto",
    split_at_terminals: bool | None = None,
    shifted: bool | None = None,
    clip_actions: bool = False,
    max_bytes: int | None = None,
) -> OfflineDataset:
    """Read a file, a folder, a local Minari id, or a dict of arrays under one of the formats' keys.

    `env` is checked against the data, and supplies what the file lacks: spaces, the time limit, and OGBench's
    rewards. `obs_keys` picks parts of a Dict observation; vectors are joined in that order, unless `env` has a
    Dict too. A dict renames them, as in `{"pixels": "img", "agent_pos": "state[:2]"}`.
    `subset` names one of robomimic's masks. `time_limit`, `episode_ends` and `split_at_terminals`
    settle what a file leaves open about its episodes' ends; a warning says when they would matter.
    `shifted` says whether observations (LIBERO's) or rewards (d3rlpy's before 1.1) are a row off their actions.
    `max_bytes` replaces the limit on the unpacked size.
    """
    keys = None if obs_keys is None else KeyChoice.of(obs_keys)
    require_count(1, **given(time_limit=time_limit, max_bytes=max_bytes))
    require_flag(clip_actions=clip_actions, **given(split_at_terminals=split_at_terminals, shifted=shifted))
    if episode_ends not in get_args(EpisodeEnds):
        raise SettingError(f"episode_ends must be one of {get_args(EpisodeEnds)}, not {episode_ends!r}.")
    if not isinstance(path, str | os.PathLike | Mapping):
        raise DatasetError(f"Expected a path or a dict of arrays, not a {type(path).__name__}. {_OTHERWISE}")
    name = "The arrays" if isinstance(path, Mapping) else str(path)
    with opened(env) as target, blaming(name):
        request = Request(target, keys, time_limit, episode_ends, split_at_terminals, shifted, subset, max_bytes)
        contents = _read(path, request)
        if subset is not None and contents.format != "robomimic":
            raise DatasetError(f"Only robomimic files have subsets, and this is {contents.format}. Leave subset out.")
        if shifted and contents.format not in ("robomimic", "d3rlpy"):
            raise DatasetError(f"The rows of {contents.format} files are never shifted. Leave shifted out.")
        contents = _completed(contents, request)
    if clip_actions and target.action_space is not None:  # its bounds may be tighter than the file's
        contents = contents._replace(action_space=target.action_space)
    dataset = OfflineDataset(contents, name, request.assumptions)
    if clip_actions:
        dataset.slots = dataset.slots._replace(action=clipped(dataset.slots.action, dataset.action_space))
    if target.observation_space is not None and target.action_space is not None:
        dataset.fitted(target.observation_space, target.action_space)
    for assumption in dataset.assumptions:
        warn(f"{name}: {assumption}")
    return dataset


def _read(given_path: str | os.PathLike[str] | Mapping[str, Any], request: Request) -> Contents:
    if isinstance(given_path, np.lib.npyio.NpzFile) and given_path.zip and given_path.zip.filename:
        given_path = given_path.zip.filename  # listing an open archive's values would read its pickles
    if isinstance(given_path, Mapping):
        return _recognised(MemorySource(given_path), request)
    with parsing("The path"):
        path = expanded(given_path)
        path = minari.main_file(path) or path
        is_zarr_store = path.exists() and is_zarr(path)
    if is_zarr_store:
        return diffusion_policy.read(ZarrSource(path, request.max_bytes), request)
    if path.name == minari.METADATA and path.is_file():
        return minari.read_folder(path.parent, request)
    if path.is_dir():
        return _read_folder(path, request)
    if not path.is_file():
        raise DatasetError(
            f"There is no such file, nor such a Minari dataset in {minari.root()}. Nothing is downloaded: check "
            "the path, or run `minari download` first."
        )
    with parsing("The file"):
        is_table = is_parquet(path) or path.suffix == ".arrow"
    if is_table:
        return imitation.read_files([path], request)
    with closing(_open(path, Budget(path.stat().st_size, request.max_bytes))) as source:
        return _recognised(source, request)


def _read_folder(folder: Path, request: Request) -> Contents:
    if files := imitation.table_files(folder):
        return imitation.read_files(files, request)
    with parsing("The folder"):
        names = sorted(file.name for file in folder.iterdir())
        refuse_known_format([*names, *(file.relative_to(folder).as_posix() for file in folder.glob("meta*/*"))])
    raise DatasetError(
        f"This folder is not a Minari dataset, nor a table of the imitation library: it holds {listing(names)}. "
        "Give a dataset's own folder or file."
    )


def _open(path: Path, budget: Budget) -> Source:
    with parsing("The file"), path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(b"PK"):
        return NpzSource(path, budget)
    if any(start.startswith(_HDF5_SIGNATURE, offset) for offset in (0, 512, 1024, 2048)):
        return Hdf5Source(path, budget)
    require_downloaded("This", start)
    found = "is a pickle, which is never read" if start.startswith(b"\x80") else f"begins with {start[:16]!r}"
    raise DatasetError(f"This is neither HDF5 nor npz: it {found if start else 'is empty'}. {_OTHERWISE}")


def _recognised(source: Source, request: Request) -> Contents:
    for reader in _READERS:
        if reader.recognises(source):
            return reader.read(source, request)
    raise DatasetError(f"Its keys are {listing(source.keys)}, which match none of {_FORMATS}. {_OTHERWISE}")


def _completed(contents: Contents, request: Request) -> Contents:
    """The chosen observation keys joined, and what the file does not say taken from the environment."""
    target, obs, space = request.target, contents.slots.obs, contents.observation_space
    keys, env_has_keys = request.obs_keys, isinstance(target.observation_space, Dict)
    if keys and not keys.is_plain(obs):
        obs, space = keys.arranged(obs), None
    if keys and not env_has_keys and not (keys.is_renaming and target.observation_space is None):
        parts = list(obs.values())
        if all(isinstance(part, np.ndarray) and part.ndim <= 2 for part in parts):
            obs, space = np.column_stack(parts), None
        elif len(parts) == 1:
            obs, space = parts[0], None
    return Contents(
        contents.format,
        contents.slots._replace(obs=obs),
        target.observation_space if space is None else space,
        target.action_space if contents.action_space is None else contents.action_space,
        contents.env_spec or target.spec_json,
    )
