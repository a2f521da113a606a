"""Recognising a dataset by its content, and handing it to the right reader."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from gymnasium.spaces import Dict

from hotloop.data.arrow import is_parquet
from hotloop.data.checks import blaming, expanded, listing, parsing, require_downloaded
from hotloop.data.dataset import OfflineDataset
from hotloop.data.files import PARTIAL
from hotloop.data.fit import clipped
from hotloop.data.formats import (
    d3rlpy,
    d4rl,
    diffusion_policy,
    imitation,
    lerobot,
    minari,
    ogbench,
    robomimic,
    stable_baselines,
)
from hotloop.data.formats.unread import refuse_known_format
from hotloop.data.hdf5 import Hdf5Source
from hotloop.data.keys import KeyChoice, ObsKeys
from hotloop.data.origin import Origin
from hotloop.data.request import Contents, EpisodeEnds, Request
from hotloop.data.sources import Budget, MemorySource, NpzSource, Source
from hotloop.data.target import Target, opened
from hotloop.data.zarr import ZarrSource, is_zarr
from hotloop.envs import EnvLike
from hotloop.errors import DatasetError, SettingError, warn
from hotloop.replay.on_disk import Streaming
from hotloop.settings import given, require_choice, require_count, require_flag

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
    memory: int = Streaming().memory,
    refresh: int = Streaming().refresh,
) -> OfflineDataset:
    """Read recorded episodes. The format is recognised by its content, and nothing is downloaded.

    The formats are those of Minari, D4RL, OGBench, robomimic, LIBERO, d3rlpy, Stable-Baselines, imitation, LeRobot and
    Diffusion Policy. Whatever has to be guessed gives a warning, which is kept in the dataset's `assumptions`.

    Args:
        path: A file, a folder, the id of a local Minari dataset, or a dict of arrays under one of the formats' keys.
        env: An id, a factory or an environment that the data must fit. It supplies what the file lacks: the spaces, the
            time limit of a Gymnasium id, and OGBench's rewards. With None, missing spaces are inferred.
        obs_keys: The parts of a Dict observation to read. A list of vectors is joined into one, in that order, unless
            `env` has a Dict too. A dict renames the parts, as in `{"pixels": "img", "agent_pos": "state[:2]"}`. None
            reads the keys of `env`'s Dict, or else all.
        subset: The episodes to read. For robomimic it names a mask, such as `"train"`. For LeRobot it is a split, a
            task's text, or episode numbers such as `"0:10,12"`. None reads all.
        time_limit: The number of steps at which episodes were cut, for a file that does not say. Where an end could be
            of either kind, shorter episodes then count as terminated.
        episode_ends: How to take an end that could be a termination or a time-out: `"terminated"`, `"truncated"`, or
            `"auto"` for the format's own rule.
        split_at_terminals: Whether D4RL's `terminals` end an episode, or only stop the bootstrapping. With None they
            end it, unless they come in runs, as AntMaze's do.
        shifted: Whether observations (LIBERO's) or rewards (d3rlpy's before 1.1) are one row off their actions, and
            must be moved back. None tells from the file.
        clip_actions: Whether to clip actions that lie outside their space. Otherwise they are an error.
        max_bytes: The most bytes of arrays that may be unpacked. None allows 2,000 times the size on disk, or 64 MiB if
            that is more. Half the free memory is the limit in either case.
        memory: The most bytes of images that a run may hold, of a LeRobot, zarr or robomimic dataset. If there are
            more, they are streamed from the disk through a buffer of this size.
        refresh: How many new steps of a streamed dataset enter that buffer for each update.
    """
    if not isinstance(path, str | os.PathLike | Mapping):
        raise DatasetError(f"Expected a path or a dict of arrays, not a {type(path).__name__}. {_OTHERWISE}")
    options = _Options(
        obs_keys,
        subset,
        time_limit,
        episode_ends,
        split_at_terminals,
        shifted,
        clip_actions,
        max_bytes,
        memory,
        refresh,
    ).checked()
    with opened(env) as target:
        dataset = _load(path, target, options)
    for assumption in dataset.assumptions:
        warn(f"{dataset.name}: {assumption}")
    return dataset


def load_again(origin: Origin) -> OfflineDataset:
    """The dataset that has this origin, as its files are now. The warnings of its first loading are not repeated."""
    if "path" in origin:
        return _load(origin["path"], Target.from_json(origin["env"]), _Options(**origin["options"]).checked())
    if "joined" in origin:
        return OfflineDataset.join(map(load_again, origin["joined"]), rewards=origin["rewards"])
    whole = load_again(origin["of"])
    return whole.with_clipped_actions() if "clipped" in origin else whole.filter(origin["episodes"])


def place_of(path: str | os.PathLike[str]) -> str:
    """The absolute path of a dataset, which may be given by its Minari id."""
    place, by_id = expanded(path), minari.root() / path
    return str((by_id if by_id.exists() and not place.exists() else place).absolute())


class _Options(NamedTuple):
    obs_keys: ObsKeys | None
    subset: str | None
    time_limit: int | None
    episode_ends: EpisodeEnds
    split_at_terminals: bool | None
    shifted: bool | None
    clip_actions: bool
    max_bytes: int | None
    memory: int
    refresh: int

    def checked(self) -> "_Options":
        """The result shares no list with the user."""
        counts = given(time_limit=self.time_limit, max_bytes=self.max_bytes)
        require_count(1, memory=self.memory, refresh=self.refresh, **counts)
        flags = given(split_at_terminals=self.split_at_terminals, shifted=self.shifted)
        require_flag(clip_actions=self.clip_actions, **flags)
        require_choice(get_args(EpisodeEnds), episode_ends=self.episode_ends)
        if not isinstance(self.subset, str | None):
            raise SettingError(f"subset must be a text, such as 'train' or '0:10,12', not {self.subset!r:.80}.")
        if self.obs_keys is None:
            return self
        keys = KeyChoice.of(self.obs_keys)
        return self._replace(obs_keys=keys.entries if keys.is_renaming else tuple(keys.entries))

    def request(self, target: Target) -> Request:
        keys = None if self.obs_keys is None else KeyChoice.of(self.obs_keys)
        ends = self.time_limit, self.episode_ends, self.split_at_terminals
        return Request(target, keys, *ends, self.shifted, self.subset, self.max_bytes, self.memory)


def _load(path: str | os.PathLike[str] | Mapping[str, Any], target: Target, options: _Options) -> OfflineDataset:
    name, request = "The arrays" if isinstance(path, Mapping) else str(path), options.request(target)
    with blaming(name):
        contents = _read(path, request)
        if options.subset is not None and not contents.format.startswith(("robomimic", "LeRobot")):
            raise DatasetError(
                f"Only robomimic files and LeRobot datasets have subsets, and this is {contents.format}. "
                "Leave subset out, and use the dataset's filter()."
            )
        if options.shifted and contents.format not in ("robomimic", "d3rlpy"):
            raise DatasetError(f"The rows of {contents.format} files are never shifted. Leave shifted out.")
        contents = _completed(contents, request)
    if options.clip_actions and target.action_space is not None:  # its bounds may be tighter than the file's
        contents = contents._replace(action_space=target.action_space)
    dataset = OfflineDataset(contents, name, request.assumptions)
    dataset.streaming = Streaming(int(options.memory), int(options.refresh))
    if options.clip_actions:
        dataset.slots = dataset.slots._replace(action=clipped(dataset.slots.action, dataset.action_space))
        dataset.clips_actions = dataset.infers_bounds  # the true bounds are still to come
    if target.observation_space is not None and target.action_space is not None:
        dataset.fitted(target.observation_space, target.action_space)
    needs_the_env = contents.format == "OGBench" and target.env is not None  # for its rewards
    if not isinstance(path, Mapping) and not needs_the_env:
        dataset.origin = {"path": place_of(path), "options": options._asdict(), "env": target.to_json()}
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
    if lerobot.recognises(folder):
        return lerobot.read(folder, request)
    if files := imitation.table_files(folder):
        return imitation.read_files(files, request)
    with parsing("The folder"):
        names = sorted(file.name for file in folder.iterdir())
        if {"data", "videos"} <= set(names) or any(folder.glob("data/chunk-*")):
            raise DatasetError(f"This is a LeRobot dataset, but 'meta/info.json' is missing. {PARTIAL}.")
        if inner := min(folder.glob("snapshots/*"), default=None):
            raise DatasetError(f"This is a folder of Hugging Face's cache. Give one of its snapshots, such as {inner}.")
        refuse_known_format([*names, *(file.relative_to(folder).as_posix() for file in folder.glob("meta*/*"))])
    raise DatasetError(
        f"This folder is not a Minari dataset, nor LeRobot's, zarr's or the imitation library's: it holds "
        f"{listing(names)}. Give a dataset's own folder or file."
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
        contents.infers_bounds,
    )
