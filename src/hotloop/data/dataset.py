"""Recorded episodes, in memory."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from hotloop.contract import Offline
from hotloop.data.checks import as_arrays, blaming
from hotloop.data.fit import conformed, inferred_action_space, inferred_observation_space, require_in_range
from hotloop.data.formats.minari_writer import write_minari
from hotloop.data.replays import Replay, slots_from_replay, slots_from_transitions
from hotloop.data.request import Contents
from hotloop.data.slots import Episode, Slots, slots_from_episodes
from hotloop.data.target import plain_id
from hotloop.errors import DatasetError, SettingError, SlotError
from hotloop.replay.store import FrozenStore, Store
from hotloop.replay.windows import Chunks, action_chunk
from hotloop.settings import require_count, require_number
from hotloop.spaces import ActionCodec, ImageLayout, ObservationCodec
from hotloop.trees import Tree, tree_map

_CPU = torch.device("cpu")
_EPISODE_KEYS = (("observations", "obs"), ("actions", "action"), ("rewards", "reward"))
_ENDING_KEYS = ("terminations", "terminated", "terminals")


class TransitionTable(NamedTuple):
    """Every transition in order, in the file's units."""

    obs: Tree
    action: Tree
    reward: Tensor | None
    next_obs: Tree
    terminated: Tensor  # nothing is bootstrapped after this step
    truncated: Tensor  # the episode ends here without terminating


class OfflineDataset:
    """Get one from `load_dataset`, `record`, or a `from_` method. Spaces that are not given are inferred."""

    def __init__(self, contents: Contents, name: str, assumptions: Iterable[str] = ()) -> None:
        self.name, self.format, self.assumptions = name, contents.format, tuple(assumptions)
        obs, action, reward, live, terminal = contents.slots
        observation_space, action_space = contents.observation_space, contents.action_space
        with blaming(name):
            self.observation_space = inferred_observation_space(obs) if observation_space is None else observation_space
            self.action_space = inferred_action_space(action) if action_space is None else action_space
            obs = conformed("observations", obs, self.observation_space, live)
            action = conformed("actions", action, self.action_space, live)
        if reward is not None and reward.dtype.kind != "f":
            reward = reward.astype(np.float32)
        self.slots = Slots(obs, action, reward, live, terminal)
        self.env_spec, self._finals = contents.env_spec, np.flatnonzero(~live)

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Any],
        *,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> "OfflineDataset":
        """Each episode is a dict, or an object such as Minari's, with T + 1 `observations` and T `actions`.

        It may have T `rewards`, and `terminations`: T flags, or one for the last step. The names that
        `transitions()` uses work too. An episode that does not terminate is truncated.
        """
        with blaming("The episodes"):
            slots = slots_from_episodes(_episode(f"episode {i}", episode) for i, episode in enumerate(episodes))
        return cls(Contents("episodes", slots, observation_space, action_space), "The episodes")

    @classmethod
    def from_transitions(
        cls,
        obs: Any,
        action: Any,
        reward: Any = None,
        next_obs: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> "OfflineDataset":
        """A row for each step. An episode ends at either flag, and where `next_obs` is not the next row's `obs`."""
        with blaming("The transitions"):
            slots = slots_from_transitions(obs, action, reward, next_obs, terminated, truncated)
        return cls(Contents("transitions", slots, observation_space, action_space), "The transitions")

    @classmethod
    def from_replay(
        cls, replay: Replay, *, observation_space: gym.Space | None = None, action_space: gym.Space | None = None
    ) -> "OfflineDataset":
        """A copy of what a replay holds, oldest first.

        A `ChunkReplay` holds actions from -1 to 1. Give the environment's `action_space` to have its units back.
        """
        with blaming("The replay"):
            slots = slots_from_replay(replay, action_space)
        return cls(Contents("replay", slots, observation_space, action_space), "The replay")

    def __len__(self) -> int:
        return len(self.slots.live) - self.num_episodes

    def __repr__(self) -> str:
        return f"OfflineDataset({len(self):,} transitions, {self.num_episodes:,} episodes, from {self.format})"

    @property
    def num_episodes(self) -> int:
        return len(self._finals)

    @property
    def has_rewards(self) -> bool:
        return self.slots.reward is not None

    @property
    def env_id(self) -> str | None:
        return plain_id(self.env_spec)

    @property
    def episode_lengths(self) -> np.ndarray:
        return np.diff(self._finals, prepend=-1) - 1

    @property
    def episode_returns(self) -> np.ndarray | None:
        """Every recorded reward counts, also that of a last step whose successor the file did not keep."""
        if self.slots.reward is None:
            return None
        return np.add.reduceat(self.slots.reward, self._finals - self.episode_lengths, dtype=np.float64)

    def transitions(self) -> TransitionTable:
        obs, action, reward, live, terminal = self.slots
        now = np.flatnonzero(live)
        next_obs, truncated = tree_map(lambda x: x[now + 1], obs), ~live[now + 1] & ~terminal[now]
        obs, action, reward, terminal = tree_map(lambda x: x[now], (obs, action, reward, terminal))
        return tree_map(torch.from_numpy, TransitionTable(obs, action, reward, next_obs, terminal, truncated))

    def split(self, fraction: float, *, seed: int = 0) -> tuple["OfflineDataset", "OfflineDataset"]:
        """A random `fraction` of the episodes, and the rest. Each part has at least one, and keeps their order."""
        require_count(0, seed=seed)
        require_number(0, 1, fraction=fraction)
        if fraction in (0, 1) or self.num_episodes < 2:
            raise SettingError(
                f"A fraction of {fraction} of {self.num_episodes:,} episode(s) leaves one part empty. "
                "Use a fraction between 0 and 1, on two episodes or more."
            )
        count = min(max(round(fraction * self.num_episodes), 1), self.num_episodes - 1)
        chosen = np.random.default_rng(seed).permutation(self.num_episodes) < count

        def part(episodes: np.ndarray) -> OfflineDataset:
            kept = np.repeat(episodes, self.episode_lengths + 1)
            contents = self._contents._replace(slots=tree_map(lambda x: x[kept], self.slots))
            return OfflineDataset(contents, self.name, self.assumptions)

        return part(chosen), part(~chosen)

    def sample(
        self, n_or_indices: Any, *, chunk: int = 1, generator: torch.Generator | None = None, gamma: float = 0.99
    ) -> Chunks:
        """Windows of `chunk` steps in training units, on the CPU: n drawn with replacement, or those at `indices`.

        Indices count transitions, as the rows of `transitions()` do, and so do the result's.
        """
        require_count(1, chunk=chunk)
        require_number(0, 1, gamma=gamma)
        if isinstance(n_or_indices, Integral | float):
            require_count(1, n=n_or_indices)
            device = _CPU if generator is None else generator.device
            rows = torch.randint(len(self), (int(n_or_indices),), generator=generator, device=device).cpu()
        else:
            rows = self._checked_indices(n_or_indices)
        window = self._store.window(self._store.starts[rows], after=chunk)
        return action_chunk(window, gamma)._replace(indices=rows)

    def for_training(
        self, observation_space: gym.Space, action_space: gym.Space, image_layout: ImageLayout = "auto"
    ) -> Offline:
        """The dataset in the training units of an environment that it must fit. It may share this one's memory."""
        obs, action = tree_map(torch.from_numpy, self.fitted(observation_space, action_space)[:2])
        reward, live, terminal = tree_map(torch.from_numpy, self.slots[2:])
        return Offline(
            tree_map(Tensor.contiguous, ObservationCodec(observation_space, _CPU, image_layout).encode(obs)),
            ActionCodec(action_space, _CPU).encode(action),
            None if reward is None else torch.where(live, reward.float(), 0),
            live,
            terminal,
        )

    def fitted(self, observation_space: gym.Space, action_space: gym.Space) -> Slots:
        """The slots with these spaces' keys and shapes, or an error that says why they do not fit."""
        with blaming(self.name):
            obs = conformed("observations", self.slots.obs, observation_space, self.slots.live)
            action = conformed("actions", self.slots.action, action_space, self.slots.live)
            require_in_range(action, action_space, self.slots.live)
        return self.slots._replace(obs=obs, action=action)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder `path` as a Minari dataset, in HDF5 and with no lossy compression."""
        with blaming(str(path)):
            write_minari(Path(path).expanduser(), self._contents)

    @property
    def _contents(self) -> Contents:
        return Contents(self.format, self.slots, self.observation_space, self.action_space, self.env_spec)

    @cached_property
    def _store(self) -> FrozenStore:
        return Store.from_dataset(self.for_training(self.observation_space, self.action_space), _CPU, copy=False)

    def _checked_indices(self, indices: Any) -> Tensor:
        rows = indices.numpy(force=True) if isinstance(indices, Tensor) else np.asarray(indices)
        if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "iu":
            raise SlotError(f"Give a count, or a list of whole numbers, not {rows.dtype} of shape {rows.shape}.")
        if (outside := (rows < 0) | (rows >= len(self))).any():
            raise SlotError(f"There is no transition {rows[outside][0]}. Indices run from 0 to {len(self) - 1:,}.")
        return torch.from_numpy(rows.astype(np.int64))


def _episode(name: str, episode: Any) -> Episode:
    def first_of(keys: tuple[str, ...]) -> Tree:
        values = (episode.get(key) if isinstance(episode, Mapping) else getattr(episode, key, None) for key in keys)
        return next((as_arrays(f"{name}/{keys[0]}", value) for value in values if value is not None), None)

    obs, action, reward, terminal = map(first_of, (*_EPISODE_KEYS, _ENDING_KEYS))
    if obs is None or action is None:
        found = f"has the keys {list(episode)}" if isinstance(episode, Mapping) else f"is a {type(episode).__name__}"
        raise DatasetError(f"{name} {found}. Give a list of dicts, each with 'observations' and 'actions'.")
    return Episode(name, obs, action, reward, np.array(False) if terminal is None else terminal)
