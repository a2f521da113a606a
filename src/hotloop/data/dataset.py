"""Recorded episodes. Their images may stay on disk, and all else is in memory."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from hotloop.contract import Offline
from hotloop.data.arrays import Rows, checked_episodes
from hotloop.data.checks import blaming, expanded
from hotloop.data.editing import EpisodeFunction, chosen_episodes, mapped_observations, relabelled
from hotloop.data.fit import (
    CHECK_OR_CLIP,
    clipped,
    conformed,
    inferred_action_space,
    inferred_observation_space,
    require_in_range,
)
from hotloop.data.formats.minari_writer import write_minari
from hotloop.data.joining import joined_contents
from hotloop.data.origin import Origin, content_hash
from hotloop.data.plausibility import scale_warnings
from hotloop.data.replays import Replay, slots_from_replay
from hotloop.data.request import Contents
from hotloop.data.slots import Slots, slots_from_episodes
from hotloop.data.target import plain_id
from hotloop.errors import DatasetError, SettingError, SlotError, warn
from hotloop.replay.on_disk import DiskRows, Streaming, as_tensors, disk_bytes, in_memory, on_disk
from hotloop.replay.store import FrozenStore, Store
from hotloop.replay.windows import Chunks, action_chunk
from hotloop.settings import given, require_count, require_flag, require_number
from hotloop.spaces import ActionCodec, ImageLayout, ObservationCodec
from hotloop.spaces.images import InputRules
from hotloop.spaces.structure import space_tree
from hotloop.trees import Tree, tree_leaves, tree_map

_CPU = torch.device("cpu")


class TransitionTable(NamedTuple):
    """Every transition in order, in the file's units."""

    obs: Tree
    action: Tree
    reward: Tensor | None
    next_obs: Tree
    terminated: Tensor  # nothing is bootstrapped after this step
    truncated: Tensor  # the episode ends here without terminating


class OfflineDataset:
    """Recorded episodes, in the units that they were recorded in. `len()` counts their transitions.

    Get one from `load_dataset`, from `record` or from a `from_` method, and not from this constructor. No method
    changes a dataset: those that filter or relabel it return a new one.

    Args:
        contents: The arrays and spaces, as one of hotloop's readers gives them.
        name: What errors and warnings call the dataset, such as its path.
        assumptions: What the reader had to guess, as texts.

    Attributes:
        observation_space: The space of one observation. It is inferred from the arrays if nothing else gives it.
        action_space: The space of one action, which is inferred in the same way.
        infers_bounds: Whether `action_space` was inferred from the actions, so that its bounds are only their range.
        assumptions: The text of each warning about something that had to be guessed, such as how episodes ended.
        format: The name of the format that it was read from.
    """

    origin: Origin | None = None  # how to read it again
    streaming = Streaming()
    clips_actions = False  # whether actions are clipped to the bounds that they are fitted to, or refused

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
        self.infers_bounds = action_space is None or contents.infers_bounds
        self.env_spec, self._finals = contents.env_spec, np.flatnonzero(~live)
        self._warned_of: set[str] = set()

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Any],
        *,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> "OfflineDataset":
        """Build a dataset from a list of episodes.

        Args:
            episodes: Dicts, or objects such as Minari's episodes, each with T + 1 `observations` and T `actions`. They
                may have T `rewards`, and `terminations`: T flags, or one for the last step. The field names of
                `transitions()` work too. An episode that does not terminate is truncated. If it also lacks its final
                observation, its last step is lost.
            observation_space: The space of one observation. None infers it from the arrays.
            action_space: The space of one action. None infers it: integers become categories, and floats are bounded by
                their own range.
        """
        assumptions: list[str] = []
        with blaming("The episodes"):
            slots = slots_from_episodes(checked_episodes(episodes, assumptions))
        dataset = cls(Contents("episodes", slots, observation_space, action_space), "The episodes", assumptions)
        dataset._warn_once(assumptions)
        return dataset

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
        """Build a dataset from arrays or tensors that have a row for each step, in the order of time.

        An episode ends where either flag is set, and where `next_obs` is not the next row's `obs`.

        Args:
            obs: `[steps, ...]`, or a dict or a tuple of such arrays.
            action: `[steps, ...]` in the environment's units, or a dict or a tuple of such arrays.
            reward: One number for each step. None makes a dataset without rewards, for imitation.
            next_obs: What each action led to, in the form of `obs`. With None it is the next row's `obs`, and the last
                row of a truncated episode serves only as its final observation.
            terminated: A flag for each step, which is set where the task ended. None sets none.
            truncated: A flag for each step, which is set where the episode was cut short. None sets none.
            observation_space: The space of one observation. None infers it from the arrays.
            action_space: The space of one action. None infers it: integers become categories, and floats are bounded by
                their own range.
        """
        with blaming("The transitions"):
            rows = Rows.checked(obs, action, reward, next_obs, terminated, truncated)
            slots = rows.slots()
        contents = Contents("transitions", slots, observation_space, action_space)
        dataset = cls(contents, "The transitions", rows.warnings())
        dataset._warn_once(dataset.assumptions)
        return dataset

    @classmethod
    def from_replay(
        cls, replay: Replay, *, observation_space: gym.Space | None = None, action_space: gym.Space | None = None
    ) -> "OfflineDataset":
        """Copy what a replay buffer holds, with each environment's steps oldest first.

        Args:
            replay: A `TransitionReplay`, a `ChunkReplay`, or a `PrioritizedReplay` with the fields `obs`, `action` and
                `next_obs`. That may also have `reward`, `terminated` (or `done`) and `truncated`.
            observation_space: The space of one observation, as the replay holds it. None infers it from the arrays.
            action_space: The space of one action. None infers it. A `ChunkReplay` holds actions from -1 to 1, and needs
                the environment's space to turn them back into the environment's units.
        """
        with blaming("The replay"):
            slots = slots_from_replay(replay, action_space)
        return cls(Contents("replay", slots, observation_space, action_space), "The replay")

    @classmethod
    def join(cls, datasets: Iterable["OfflineDataset"], *, rewards: bool = True) -> "OfflineDataset":
        """Put the episodes of several datasets into one, in their order.

        Action bounds that were only inferred give way to known ones, or else are inferred again from all the actions.

        Args:
            datasets: Datasets with the same keys and shapes, from any formats. Either all have rewards, or none has.
            rewards: False drops the rewards, so that datasets with and without them can be joined.
        """
        require_flag(rewards=rewards)
        parts = list(datasets) if isinstance(datasets, Iterable) else []
        if not parts or not all(isinstance(part, OfflineDataset) for part in parts):
            raise SettingError(f"join takes a list of datasets, not {datasets!r:.80}. Read files with load_dataset.")
        name = " + ".join(dict.fromkeys(part.name for part in parts))
        with blaming(name):
            contents = joined_contents([part._contents for part in parts], [x.clips_actions for x in parts], rewards)
        origins = [part.origin for part in parts]
        lead = next((part for part in parts if on_disk(part.slots.obs)), parts[0])
        dataset = lead._derived(contents, {"joined": origins, "rewards": rewards} if all(origins) else None)
        dataset.name, dataset.clips_actions = name, any(part.clips_actions for part in parts)
        dataset.assumptions = tuple(dict.fromkeys(text for part in parts for text in part.assumptions))
        return dataset

    def __len__(self) -> int:
        return len(self.slots.live) - self.num_episodes

    def __repr__(self) -> str:
        return f"OfflineDataset({len(self):,} transitions, {self.num_episodes:,} episodes, from {self.format})"

    @property
    def num_episodes(self) -> int:
        """How many episodes it holds."""
        return len(self._finals)

    @property
    def has_rewards(self) -> bool:
        """Whether it has rewards. Without them it serves only for imitation."""
        return self.slots.reward is not None

    @property
    def env_id(self) -> str | None:
        """The Gymnasium id of the environment that it was recorded in, or None if that is not known."""
        return plain_id(self.env_spec)

    @property
    def episode_lengths(self) -> np.ndarray:
        """The number of transitions in each episode, `[num_episodes]`."""
        return np.diff(self._finals, prepend=-1) - 1

    @property
    def episode_returns(self) -> np.ndarray | None:
        """The undiscounted return of each episode, `[num_episodes]`, or None without rewards.

        Every recorded reward counts, also that of a last step whose next observation the file did not keep.
        """
        if self.slots.reward is None:
            return None
        return np.add.reduceat(self.slots.reward, self._finals - self.episode_lengths, dtype=np.float64)

    @property
    def is_streamed(self) -> bool:
        """Whether its images exceed `load_dataset`'s `memory`, so that a run reads them from the disk as it goes."""
        return disk_bytes(self.slots.obs) > self.streaming.memory

    @cached_property
    def content_hash(self) -> str:
        """The SHA-256 of its arrays and image files, by which a checkpoint knows it. The first use reads them all."""
        return content_hash(self.slots)

    def transitions(self) -> TransitionTable:
        """Give every transition in order, in the units that it was recorded in. This reads all the images.

        Returns:
            A named tuple of CPU tensors, `[len(self), ...]`: `obs`, `action`, `reward` (None without rewards),
                `next_obs`, `terminated` and `truncated`. No step is both terminated and truncated.
        """
        obs, action, reward, live, terminal = in_memory(self.slots)
        now = np.flatnonzero(live)
        next_obs, truncated = tree_map(lambda x: x[now + 1], obs), ~live[now + 1] & ~terminal[now]
        obs, action, reward, terminal = tree_map(lambda x: x[now], (obs, action, reward, terminal))
        return tree_map(torch.from_numpy, TransitionTable(obs, action, reward, next_obs, terminal, truncated))

    def split(self, fraction: float, *, seed: int = 0) -> tuple["OfflineDataset", "OfflineDataset"]:
        """Divide the episodes at random into two datasets. Each gets at least one, and keeps their order.

        Args:
            fraction: The share of the episodes that goes into the first dataset, above 0 and below 1.
            seed: Decides which episodes those are.
        """
        require_count(0, seed=seed)
        require_number(0, 1, fraction=fraction)
        if fraction in (0, 1) or self.num_episodes < 2:
            raise SettingError(
                f"A fraction of {fraction} of {self.num_episodes:,} episode(s) leaves one part empty. "
                "Use a fraction between 0 and 1, on two episodes or more."
            )
        count = min(max(round(fraction * self.num_episodes), 1), self.num_episodes - 1)
        chosen = np.random.default_rng(seed).permutation(self.num_episodes) < count
        return self.filter(chosen), self.filter(~chosen)

    def filter(self, keep: EpisodeFunction | Iterable[int]) -> "OfflineDataset":
        """Give a dataset with some of the episodes, in their original order.

        Args:
            keep: The episodes' indices, a flag for each episode, or a function from an episode to whether it stays.
                That episode has the fields of `transitions()`, an `index` and a `len()`.
        """
        with blaming(self.name):
            if not (chosen := chosen_episodes(self.slots, keep)).any():
                raise DatasetError(f"The filter keeps none of its {self.num_episodes:,} episodes. Loosen it.")
        kept = np.repeat(chosen, self.episode_lengths + 1)
        origin = self.origin and {"episodes": np.flatnonzero(chosen).tolist(), "of": self.origin}
        return self._derived(self._contents._replace(slots=tree_map(lambda x: x[kept], self.slots)), origin)

    def relabel(
        self, *, reward: EpisodeFunction | None = None, terminated: EpisodeFunction | None = None
    ) -> "OfflineDataset":
        """Give a dataset with the same steps, and new rewards, new terminations or both.

        Args:
            reward: A function from an episode, as in `filter`, to a number for each of its steps. The dataset need not
                have had rewards. None keeps them as they are.
            terminated: A function from an episode to a flag for each of its steps. Nothing is bootstrapped after a
                flagged step, but the episode goes on. None keeps the flags as they are.
        """
        functions = given(reward=reward, terminated=terminated)
        if not functions or not all(map(callable, functions.values())):
            raise SettingError("relabel takes reward=, terminated= or both, each a function of an episode.")
        with blaming(self.name):
            return self._derived(self._contents._replace(slots=relabelled(self.slots, reward, terminated)), None)

    def map_observations(
        self, function: Callable[[Tree], Any] | Mapping[str, Any], *, observation_space: gym.Space | None = None
    ) -> "OfflineDataset":
        """Give a dataset with the same steps and other observations. Images on disk are mapped whenever they are read.

        Args:
            function: Takes a batch of observations, as tensors in their recorded units, and returns the new batch. It
                must treat each row alone, and give the same result every time. A dict gives a function for some keys,
                and keeps the others.
            observation_space: The space of the new observations. None infers it.
        """
        if not all(map(callable, tree_leaves(dict(function) if isinstance(function, Mapping) else function) or [None])):
            raise SettingError(f"map_observations takes a function, or a dict of them, not {function!r:.80}.")
        with blaming(self.name):
            slots = self.slots._replace(obs=mapped_observations(self.slots.obs, function))
        return self._derived(self._contents._replace(slots=slots, observation_space=observation_space), None)

    def with_clipped_actions(self) -> "OfflineDataset":
        """Give a copy whose actions are clipped, and not refused, if they pass the bounds of a run or of a `join`."""
        dataset = self._derived(self._contents, self.origin and {"clipped": True, "of": self.origin})
        dataset.clips_actions = True
        return dataset

    def sample(
        self, n_or_indices: Any, *, chunk: int = 1, generator: torch.Generator | None = None, gamma: float = 0.99
    ) -> Chunks:
        """Draw a batch of windows of consecutive steps, on the CPU. No window crosses the end of an episode.

        The batch is in training units: images are channel-first, bounded actions run from -1 to 1, and categories count
        from 0.

        Args:
            n_or_indices: How many windows to draw, with replacement. Or the index of each window's first step, counted
                as the rows of `transitions()` are.
            chunk: The number of steps in a window.
            generator: The source of the random draws. None uses torch's global generator.
            gamma: The discount per step, by which a window's rewards are summed.

        Returns:
            A `Chunks` with `obs`, `action`, `reward`, `next_obs` and `discount`. Its `valid` marks the steps that lie
                within the episode, and its `indices` count transitions.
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
        batch = action_chunk(window, gamma)._replace(indices=rows)
        if not self.is_streamed:
            return batch
        slots, places = torch.cat([batch.obs, batch.next_obs]).unique(return_inverse=True)  # in the files' order
        frames = as_tensors(in_memory(tree_map(lambda x: x[slots.numpy()], self._encoded.obs)))
        obs, next_obs = (tree_map(itemgetter(half), frames) for half in places.chunk(2))
        return batch._replace(obs=obs, next_obs=next_obs)

    def for_training(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        image_layout: ImageLayout = "auto",
        input_rules: InputRules = "own-encoder",
    ) -> Offline:
        """The dataset in the training units of an environment that it must fit. It may share this one's memory."""
        return as_tensors(in_memory(self.encoded(observation_space, action_space, image_layout, input_rules)))

    def encoded(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        image_layout: ImageLayout = "auto",
        input_rules: InputRules = "own-encoder",
    ) -> Offline:
        """As `for_training`, but images that are on disk stay there."""
        obs, action = self.fitted(observation_space, action_space)[:2]
        reward, live, terminal = as_tensors(self.slots[2:])

        def encode(x: np.ndarray | DiskRows, encoder: Callable[[Tensor], Tensor]) -> Tensor | DiskRows:
            if isinstance(x, DiskRows):
                return x.converted(lambda rows: encoder(torch.from_numpy(rows)).numpy())
            return encoder(torch.from_numpy(x)).contiguous()

        ObservationCodec(observation_space, _CPU, image_layout, input_rules)  # whose refusals name the key
        leaves = space_tree(observation_space)
        encoders = tree_map(lambda leaf: ObservationCodec(leaf, _CPU, image_layout, input_rules).encode, leaves)
        return Offline(
            tree_map(encode, obs, encoders),
            ActionCodec(action_space, _CPU).encode(as_tensors(action)),
            None if reward is None else torch.where(live, reward.float(), 0),
            live,
            terminal,
        )

    def fitted(self, observation_space: gym.Space, action_space: gym.Space, remedy: str = CHECK_OR_CLIP) -> Slots:
        """The slots with these spaces' keys and shapes, or an error that says why they do not fit."""
        with blaming(self.name):
            obs = conformed("observations", self.slots.obs, observation_space, self.slots.live)
            action = conformed("actions", self.slots.action, action_space, self.slots.live)
            if self.clips_actions:
                action = clipped(action, action_space)
            require_in_range(action, action_space, self.slots.live, remedy)
        self._warn_once(scale_warnings(obs, observation_space))
        return self.slots._replace(obs=obs, action=action)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Minari dataset in HDF5, with checksums and no lossy compression.

        Args:
            path: The folder to write. An earlier `save` there is replaced, and any other Minari dataset is refused.
        """
        with blaming(str(path)):
            write_minari(expanded(path), self._contents)

    def _warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned_of:
                self._warned_of.add(message)
                warn(f"{self.name}: {message}")

    def _derived(self, contents: Contents, origin: Origin | None) -> "OfflineDataset":
        dataset = OfflineDataset(contents, self.name, self.assumptions)
        dataset.origin, dataset.streaming, dataset.clips_actions = origin, self.streaming, self.clips_actions
        return dataset

    @property
    def _contents(self) -> Contents:
        spaces = self.observation_space, self.action_space
        return Contents(self.format, self.slots, *spaces, self.env_spec, self.infers_bounds)

    @cached_property
    def _encoded(self) -> Offline:
        return self.encoded(self.observation_space, self.action_space)

    @cached_property
    def _store(self) -> FrozenStore:
        """If the dataset is streamed, each observation here is the number of its slot."""
        numbers = {"obs": torch.arange(len(self.slots.live))} if self.is_streamed else {}
        return Store.from_dataset(as_tensors(in_memory(self._encoded._replace(**numbers))), _CPU, copy=False)

    def _checked_indices(self, indices: Any) -> Tensor:
        rows = indices.numpy(force=True) if isinstance(indices, Tensor) else np.asarray(indices)
        if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "iu":
            raise SlotError(f"Give a count, or a list of whole numbers, not {rows.dtype} of shape {rows.shape}.")
        if (outside := (rows < 0) | (rows >= len(self))).any():
            raise SlotError(f"There is no transition {rows[outside][0]}. Indices run from 0 to {len(self) - 1:,}.")
        return torch.from_numpy(rows.astype(np.int64))
