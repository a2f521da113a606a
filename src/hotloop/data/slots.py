"""The one layout that every format is brought into, from flat rows or from episodes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hotloop.data.checks import column, count_rows, flags
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import DiskRows, concatenated
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

EMPTY = "There is not one whole transition. An episode needs a step and the observation after it."
_BLOCK_BYTES = 2**22


class Slots(NamedTuple):
    """`hotloop.contract.Offline` as NumPy arrays in the file's units: each episode ends in one slot that is not live.

    That slot repeats the last action. Its reward is 0, unless it is a row whose successor the file did not keep.
    An image may be `DiskRows` in place of an array.
    """

    obs: Tree
    action: Tree
    reward: np.ndarray | None
    live: np.ndarray
    terminal: np.ndarray


class Episode(NamedTuple):
    name: str
    obs: Tree  # with or without the final observation
    action: Tree
    reward: np.ndarray | None
    terminal: np.ndarray  # a flag for each step, or a single one for the last
    final_obs: Tree = None  # one row, where it is kept apart from `obs`


def slots_from_rows(
    obs: Tree,
    action: Tree,
    reward: Tree,
    terminal: np.ndarray,
    ends: np.ndarray,
    next_obs: Tree = None,
    lost: np.ndarray | None = None,
) -> Slots:
    """Episodes laid end to end. Each stops where `ends` is set, or where the successor is not the next row.

    Without `next_obs`, a last row is a transition only if it is terminal. Otherwise it gives the final observation.
    The same holds for the last rows that are `lost`, whose `next_obs` belongs to another episode.
    """
    if not len(ends):
        raise DatasetError(EMPTY)
    ends = ends.copy() if next_obs is None else ends | jumps(obs, next_obs)
    ends[-1] = True
    lost = ends if next_obs is None else lost
    live = np.ones_like(ends) if lost is None else ~lost | terminal
    last = np.flatnonzero(ends & live)

    def extended(rows: np.ndarray, filler: np.ndarray | int = 0) -> np.ndarray:
        return np.insert(rows, last + 1, filler, axis=0)

    def with_finals(rows: np.ndarray, successors: np.ndarray) -> np.ndarray | DiskRows:
        if isinstance(rows, DiskRows):  # no format with such rows keeps successors
            return rows[extended(np.arange(len(rows)), last)]
        finals = successors[last]
        with np.errstate(all="ignore"):
            fits = rows.dtype in (np.float32, np.float64) or np.array_equal(finals.astype(rows.dtype), finals)
        return extended(rows if fits else rows.astype(np.result_type(rows, finals)), finals)

    slots = Slots(
        tree_map(with_finals, obs, obs if next_obs is None else next_obs),
        tree_map(extended, action),
        None if reward is None else extended(column("rewards", reward)),
        extended(live),
        extended(terminal),
    )
    return _tidied(slots)


def episode_lengths(ends: np.ndarray) -> np.ndarray:
    """How many rows each episode has, from a flag on every episode's last row."""
    return np.diff(np.flatnonzero(ends), prepend=-1)


def jumps(obs: Tree, next_obs: Tree) -> np.ndarray:
    """The rows whose successor is not the next row's observation."""
    require_same_outline("The next observations", next_obs, "the observations", obs)
    jumped = np.zeros(count_rows(obs), bool)

    def compare(now: np.ndarray, after: np.ndarray) -> None:
        block = max(1, _BLOCK_BYTES // now[0].size)
        # The same numbers may have been stored in two precisions.
        coarser = (
            min(now.dtype, after.dtype) if now.dtype.kind == after.dtype.kind == "f" else np.result_type(now, after)
        )
        for start in range(0, len(now) - 1, block):
            rows = slice(start, min(start + block, len(now) - 1))
            differs = now[1:][rows].astype(coarser, copy=False) != after[rows].astype(coarser, copy=False)
            jumped[rows] |= differs.reshape(len(differs), -1).any(1)

    tree_map(compare, obs, next_obs)
    return jumped


def slots_from_episodes(episodes: Iterable[Episode]) -> Slots:
    """An episode without its final observation loses its last step, unless that step is terminal."""
    pieces: list[Slots] = []
    first = None
    for episode in episodes:
        if not (parts := _pieces(episode)):
            continue
        first = first or episode
        require_same_outline(episode.name, _fields(episode), first.name, _fields(first))
        pieces += parts
    if not pieces:
        raise DatasetError(EMPTY)
    return _tidied(joined(pieces))


def joined(pieces: list[Slots]) -> Slots:
    return tree_map(lambda *arrays: concatenated(arrays), *pieces)


def _pieces(episode: Episode) -> list[Slots]:
    """The episode's steps, and the slot for its final observation where that is not the last of them."""
    name, obs, action, reward, terminal, final = episode
    per_step = {"actions": action, "rewards": reward, "terminations": terminal if np.ndim(terminal) else None}
    steps, seen = count_rows({name: per_step}), count_rows({name: {"observations": obs}})
    if seen != steps and (seen != steps + 1 or final is not None):
        raise DatasetError(
            f"{name} has {steps:,} actions and {seen:,} observations. It needs one for each action, and the final one."
        )
    if not steps:
        return []
    reward = None if reward is None else column(f"{name}/rewards", reward)
    terminal = flags(f"{name}/terminations", terminal)
    body = Slots(_rows(obs, slice(steps)), action, reward, np.ones(steps, bool), np.zeros(steps, bool))
    body.terminal[-len(terminal) :] = terminal
    if final is not None:
        require_same_outline(f"The final observation of {name}", final, "its others", obs)
    elif seen > steps or terminal[-1]:
        final = _rows(obs, slice(-1, None))
    else:
        body.live[-1] = False
        return [body]
    nothing = np.zeros(1, bool)  # joining casts it to each array's type
    return [body, Slots(final, _rows(action, slice(-1, None)), None if reward is None else nothing, nothing, nothing)]


def _tidied(slots: Slots) -> Slots:
    """Drop episodes of a single observation. A final slot repeats the last action, so as not to widen their range."""
    if not slots.live.any():
        raise DatasetError(EMPTY)
    used = slots.live.copy()
    used[1:] |= slots.live[:-1]
    if not used.all():
        slots = _rows(slots, used)
    finals = np.flatnonzero(~slots.live)
    for action in tree_leaves(slots.action):
        action[finals] = action[finals - 1]
    return slots


def _rows(tree: Tree, index: slice | np.ndarray) -> Tree:
    return tree_map(lambda x: x[index], tree)


def _fields(episode: Episode) -> Tree:
    return {"observations": episode.obs, "actions": episode.action, "rewards": episode.reward}


def require_same_outline(name: str, tree: Tree, other_name: str, other: Tree) -> None:
    mine, theirs = (dict(tree_items(arrays, "row")) for arrays in (tree, other))
    shapes = [{path: x.shape[1:] for path, x in arrays.items()} for arrays in (mine, theirs)]
    if shapes[0] != shapes[1]:
        raise DatasetError(
            f"{name} and {other_name} differ in shape: {shapes[0]} against {shapes[1]}. Make them alike."
        )
    for path, x in mine.items():
        types = x.dtype, theirs[path].dtype
        if x.ndim > 2 and np.uint8 in types and np.result_type(*types).kind == "f":
            raise DatasetError(
                f"{name} and {other_name} differ in type: '{path}' is {types[0]} against {types[1]}, so the images' "
                "scales may differ. Make them alike."
            )
