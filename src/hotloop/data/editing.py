"""The slots of a dataset that is filtered, relabelled, mapped or joined with others."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hotloop.data.checks import as_arrays, column, count_rows, flags
from hotloop.data.keys import require_present
from hotloop.data.slots import Slots
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import DiskRows, blocks, in_memory, mapped, on_disk
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

_ROWS_AT_ONCE = 256


class EpisodeView:
    """One episode, with the fields of `transitions()` and its `index`. Images are read only if they are looked at."""

    def __init__(self, slots: Slots, index: int, start: int, final: int) -> None:
        self.index, self._slots, self._steps = index, slots, slice(start, final)

    def __len__(self) -> int:
        return self._steps.stop - self._steps.start

    @property
    def obs(self) -> Tree:
        return _looked_up(self._slots.obs, self._steps)

    @property
    def next_obs(self) -> Tree:
        return _looked_up(self._slots.obs, slice(self._steps.start + 1, self._steps.stop + 1))

    @property
    def action(self) -> Tree:
        return _copied(self._slots.action, self._steps)

    @property
    def reward(self) -> Tensor | None:
        return _copied(self._slots.reward, self._steps)

    @property
    def terminated(self) -> Tensor:
        return _copied(self._slots.terminal, self._steps)

    @property
    def truncated(self) -> Tensor:
        return (torch.arange(len(self)) == len(self) - 1) & ~self.terminated


EpisodeFunction: TypeAlias = Callable[[EpisodeView], Any]


class _Observations(Mapping[str, Tree]):
    def __init__(self, obs: dict[str, Tree], rows: slice) -> None:
        self._obs, self._rows = obs, rows

    def __getitem__(self, key: str) -> Tree:
        return _looked_up(self._obs[key], self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._obs)

    def __len__(self) -> int:
        return len(self._obs)


def _looked_up(obs: Tree, rows: slice) -> Tree:
    return _Observations(obs, rows) if isinstance(obs, dict) else _copied(obs, rows)


def _copied(tree: Tree, rows: slice) -> Tree:
    """So that a user's function cannot change the dataset."""
    return tree_map(torch.from_numpy, in_memory(tree_map(lambda x: x[rows] if on_disk(x) else x[rows].copy(), tree)))


def episode_views(slots: Slots) -> Iterator[EpisodeView]:
    finals = np.flatnonzero(~slots.live).tolist()
    for index, (start, final) in enumerate(zip([0, *(x + 1 for x in finals)], finals, strict=False)):
        yield EpisodeView(slots, index, start, final)


def chosen_episodes(slots: Slots, keep: EpisodeFunction | Iterable[int]) -> np.ndarray:
    """A flag for each episode."""
    count = int((~slots.live).sum())
    if callable(keep):
        answers = [as_arrays("keep", keep(episode)) for episode in episode_views(slots)]
        if not all(isinstance(x, np.ndarray) and x.size == 1 and x.dtype == bool for x in answers):
            raise DatasetError("keep must give one True or False for an episode. Reduce its steps, as with any().")
        return np.array([x.item() for x in answers])
    given = as_arrays("keep", list(keep) if isinstance(keep, Iterable) and not isinstance(keep, Tensor) else keep)
    if isinstance(given, np.ndarray) and given.dtype == bool and given.shape == (count,):
        return given
    if not isinstance(given, np.ndarray) or given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise DatasetError(
            f"keep must be a function, a list of episodes' indices, or {count:,} flags, not {keep!r:.80}."
        )
    if (outside := (given < 0) | (given >= count)).any():
        raise DatasetError(f"There is no episode {given[outside][0]}. Indices run from 0 to {count - 1:,}.")
    return np.isin(np.arange(count), given)


def relabelled(slots: Slots, reward: EpisodeFunction | None, terminated: EpisodeFunction | None) -> Slots:
    rewards = slots.reward if reward is None else np.zeros(len(slots.live), np.float32)
    terminal, start = slots.terminal.copy(), 0
    for episode in episode_views(slots):
        steps = slice(start, start + len(episode))
        if reward is not None and rewards is not None:
            rewards[steps] = column(*_for_each_step("reward", reward, episode))
        if terminated is not None:
            terminal[steps] = flags(*_for_each_step("terminated", terminated, episode))
        start = steps.stop + 1
    return slots._replace(reward=rewards, terminal=terminal)


def _for_each_step(name: str, function: EpisodeFunction, episode: EpisodeView) -> tuple[str, np.ndarray]:
    values = as_arrays(name := f"{name}(episode {episode.index})", function(episode))
    if not isinstance(values, np.ndarray) or values.shape[:1] != (len(episode),):
        found = f"has shape {values.shape}" if isinstance(values, np.ndarray) else "is not an array"
        raise DatasetError(f"'{name}' {found}. It needs one value for each of the episode's {len(episode):,} steps.")
    return name, values


def mapped_observations(obs: Tree, function: Callable[[Tree], Any] | Mapping[str, Any]) -> Tree:
    """Images that were on disk stay there. Any other result is worked out now."""
    if isinstance(function, Mapping):
        require_present(list(function), obs if isinstance(obs, dict) else [])
        return {key: mapped_observations(x, function[key]) if key in function else x for key, x in obs.items()}
    outline: dict[str, tuple[tuple[int, ...], np.dtype]] = {}

    @torch.no_grad()
    def apply(rows: Tree) -> Tree:
        result = as_arrays("The function's result", function(tree_map(lambda x: torch.from_numpy(x.copy()), rows)))
        if result is None or count_rows({"The function's result": result}) != count_rows(rows):
            raise DatasetError("The function must give a row for each row of observations that it is given.")
        found = {path: (x.shape[1:], x.dtype) for path, x in tree_items(result, "result")}
        outline.update(outline or found)
        if list(found.items()) != list(outline.items()):
            raise DatasetError(f"The function gave {outline} for some rows and {found} for others. Make them alike.")
        return result

    if not on_disk(obs):
        starts = range(0, count_rows(obs), _ROWS_AT_ONCE)
        parts = [apply(tree_map(lambda x: x[start : start + _ROWS_AT_ONCE], obs)) for start in starts]  # noqa: B023
        return tree_map(lambda *arrays: np.concatenate(arrays), *parts)
    lazy = mapped(apply, obs, apply(in_memory(tree_map(lambda x: x[:2], obs))))
    vectors = {x: np.empty(x.shape, x.dtype) for x in tree_leaves(lazy) if not is_image(x)}
    for rows, block in blocks(list(vectors)) if vectors else ():
        for array, values in zip(vectors.values(), block, strict=True):
            array[rows] = values
    return tree_map(lambda x: vectors.get(x, x), lazy)


def is_image(rows: np.ndarray | DiskRows) -> bool:
    return rows.ndim > 3 or (rows.ndim == 3 and rows.dtype == np.uint8)
