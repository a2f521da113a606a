"""A user's own arrays, as rows or as episodes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hotloop.data.checks import as_arrays, count_rows, flags
from hotloop.data.plausibility import next_obs_warnings
from hotloop.data.slots import Episode, Slots, slots_from_rows
from hotloop.errors import DatasetError
from hotloop.trees import Tree, tree_map

_OBS, _ACTION, _REWARD = ("observations", "obs"), ("actions", "action"), ("rewards", "reward")
_NEXT_OBS, _TERMINAL = ("next_observations", "next_obs"), ("terminations", "terminated", "terminals")
_AMBIGUOUS_ENDS = ("dones", "done", "terminal")


class Rows(NamedTuple):
    """A row for each step."""

    obs: Tree
    action: Tree
    reward: Tree
    next_obs: Tree
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def checked(cls, *columns: Any) -> "Rows":
        rows = {name: as_arrays(name, value) for name, value in zip(cls._fields, columns, strict=True)}
        if rows["obs"] is None or rows["action"] is None:
            raise DatasetError("obs and action cannot be None. Give a row of each for every step.")
        never = np.zeros(count_rows(rows), bool)
        ends = {name: never if rows[name] is None else flags(name, rows[name]) for name in ("terminated", "truncated")}
        return cls(**rows | ends)

    def slots(self) -> Slots:
        ends = self.terminated | self.truncated
        return slots_from_rows(self.obs, self.action, self.reward, self.terminated, ends, self.next_obs)

    def warnings(self) -> Iterator[str]:
        ends = self.terminated | self.truncated
        return next_obs_warnings(self.obs, self.next_obs, ends & ~self.terminated, ends)


def checked_episodes(episodes: Iterable[Any], assumptions: list[str]) -> Iterator[Episode]:
    """Each dict or object as an `Episode`. What had to be assumed is added to `assumptions`."""
    if isinstance(episodes, Mapping) or not (isinstance(episodes, Iterable) or hasattr(episodes, "__getitem__")):
        raise DatasetError(f"Expected a list of episodes, not a {type(episodes).__name__}. Give a dict for each.")
    for i, episode in enumerate(episodes):
        if not assumptions and _part(episode, _TERMINAL) is None and _part(episode, _AMBIGUOUS_ENDS) is not None:
            assumptions.append(
                f"A flag named one of {_AMBIGUOUS_ENDS} may mark a time-out too, so it was not read, and no step "
                "terminates. Give the true ends as 'terminations'."
            )
        yield _episode(f"episode {i}", episode)


def _part(episode: Any, keys: tuple[str, ...]) -> Any:
    values = (episode.get(key) if isinstance(episode, Mapping) else getattr(episode, key, None) for key in keys)
    return next((value for value in values if value is not None), None)


def _episode(name: str, episode: Any) -> Episode:
    obs, action, reward, next_obs, terminal = (
        as_arrays(f"{name}/{keys[0]}", _part(episode, keys)) for keys in (_OBS, _ACTION, _REWARD, _NEXT_OBS, _TERMINAL)
    )
    if obs is None or action is None:
        found = f"has the keys {list(episode)}" if isinstance(episode, Mapping) else f"is a {type(episode).__name__}"
        raise DatasetError(f"{name} {found}. Give a list of dicts, each with 'observations' and 'actions'.")
    lacks_final = count_rows({name: {"observations": obs}}) == count_rows({name: {"actions": action}})
    final = tree_map(lambda x: np.atleast_1d(x)[-1:], next_obs) if lacks_final else None
    return Episode(name, obs, action, reward, np.array(False) if terminal is None else terminal, final)
