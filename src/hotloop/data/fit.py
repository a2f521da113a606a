"""Spaces inferred from arrays, and arrays checked against spaces."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from hotloop.errors import DatasetError
from hotloop.replay.on_disk import DiskRows
from hotloop.spaces.actions import UNBOUNDED
from hotloop.spaces.structure import Leaf, space_tree, tree_space
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

SLACK = 1e-3  # of an action's range: this far past a bound is rounding, even in half precision
MOST_CATEGORIES = 2**16  # whole numbers spread wider than this are quantities
CHECK_OR_CLIP = "Check the environment, rescale them, or load them with clip_actions=True."


def inferred_observation_space(obs: Tree) -> gym.Space:
    def infer(x: np.ndarray) -> Leaf:
        if x.dtype == np.uint8 and x.ndim > 1:
            return Box(0, 255, x.shape[1:], np.uint8)
        if x.ndim == 1 and _are_categories(x):
            return _categories(x)
        return Box(-np.inf, np.inf, x.shape[1:], np.float64 if x.dtype == np.float64 else np.float32)

    return tree_space(tree_map(infer, obs))


def inferred_action_space(action: Tree) -> gym.Space:
    """Whole numbers are categories. Others run over their own range, so that a policy never goes further."""

    def infer(x: np.ndarray) -> Leaf:
        if _are_categories(x):
            return _categories(x.reshape(len(x)) if x[0].size == 1 else x)
        low, high = x.min(0).astype(float), x.max(0).astype(float)
        # Values that pass a round number by no more than rounding, as 2.00001 does, were clipped to that number.
        step = 10 ** (np.floor(np.log10(np.maximum(np.maximum(-low, high), 1e-30))) - 1)
        slack = SLACK / 2 * (high - low)
        ends = np.floor((low + slack) / step) * step, np.ceil((high - slack) / step) * step
        low, high = (np.clip(end, low, high) for end in ends)
        least, most = np.asarray(low, np.float32), np.asarray(high, np.float32)
        inner = np.where(least < low, np.nextafter(least, most), least)  # float32 must not round a bound outward
        return Box(inner, np.where(most > high, np.nextafter(most, inner), most))

    return tree_space(tree_map(infer, action))


def _are_categories(x: np.ndarray) -> bool:
    return x.dtype.kind != "f" and int(x.min()) > -MOST_CATEGORIES and int(x.max()) < MOST_CATEGORIES


def _categories(x: np.ndarray) -> Leaf:
    start, top = np.minimum(x.min(0).astype(int), 0), x.max(0).astype(int)
    return (
        Discrete(int(top - start + 1), start=int(start)) if x.ndim == 1 else MultiDiscrete(top - start + 1, start=start)
    )


def conformed(name: str, arrays: Tree, space: gym.Space, live: np.ndarray | None = None) -> Tree:
    """The arrays with the space's keys and shapes, sharing their memory. Categories must belong to it."""

    def conform(path: str, x: Tree, part: Tree) -> Tree:
        if isinstance(part, dict) and isinstance(x, dict) and part.keys() <= x.keys():
            return {key: conform(f"{path}/{key}", x[key], part[key]) for key in part}
        if isinstance(part, tuple) and isinstance(x, tuple) and len(x) == len(part):
            return tuple(conform(f"{path}/{i}", x[i], part[i]) for i in range(len(x)))
        if isinstance(part, Leaf) and isinstance(x, DiskRows):
            is_alike = (x.shape[1:], x.dtype) == (part.shape, part.dtype)
            return x if is_alike else x.converted(lambda rows: conformed(path, rows, part))
        if (
            isinstance(part, Leaf)
            and isinstance(x, np.ndarray)
            and (shaped := _shaped(x, part.shape or ())) is not None
        ):
            return _typed(path, shaped, part, live)
        if isinstance(part, dict) and isinstance(x, dict):
            raise DatasetError(
                f"The {path} lack the keys {[key for key in part if key not in x]} of their space, and have "
                f"{list(x)}. Rename them, or use the environment that they came from."
            )
        advice = "choose obs_keys and give load_dataset the env, or " if isinstance(x, dict) else ""
        raise DatasetError(
            f"The {path} have shape {tree_map(lambda rows: rows.shape[1:], x)}, but their space has "
            f"{tree_map(lambda leaf: leaf.shape, part)}. To fit, {advice}use the environment that they came from."
        )

    return conform(name, arrays, space_tree(space, f"The space of the {name}"))


def _shaped(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Axes of length 1 may come and go, and an image's channels may move from first to last."""
    if [n for n in x.shape[1:] if n != 1] == [n for n in shape if n != 1]:
        return x.reshape(len(x), *shape)
    return np.moveaxis(x, 1, -1) if x.ndim == 4 and (*x.shape[2:], x.shape[1]) == shape else None


def _typed(name: str, x: np.ndarray, leaf: Leaf, live: np.ndarray | None) -> np.ndarray:
    if isinstance(leaf, Box):
        if x.dtype == leaf.dtype:
            return x
        are_pixels = x.dtype == np.uint8 and x.ndim > 3 and not ((leaf.low == 0).all() and (leaf.high == 255).all())
        if are_pixels or (x.dtype.kind == "f" and leaf.dtype == np.uint8):
            raise DatasetError(
                f"The {name} are {x.dtype}, but their space is {leaf.dtype}, so their scales may differ. "
                "Convert the one or the other."
            )
        if leaf.low.dtype.kind == "f":
            return x
        # Environments often pass their own bounds, so only values that the type cannot hold are refused.
        low, high = (leaf.low, leaf.high) if leaf.dtype == np.uint8 else _extremes(leaf.low.dtype)
    elif isinstance(leaf, MultiBinary):
        low, high = np.array(0), np.array(1)
    else:
        low = np.array(leaf.start)
        high = low + (leaf.n if isinstance(leaf, Discrete) else leaf.nvec) - 1
    wrong = (x < low) | (x > high)
    if x.dtype.kind == "f":
        wrong |= x % 1 != 0
    if wrong.any():
        raise DatasetError(f"{_first(name, x, wrong, live)}, which is not in {leaf}. Check the environment.")
    return x.astype(leaf.dtype, copy=False)


def _extremes(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(low), np.array(high)


def has_bounds(space: gym.Space) -> bool:
    return any(isinstance(leaf, Box) for leaf in tree_leaves(space_tree(space)))


def require_in_range(action: Tree, space: gym.Space, live: np.ndarray, remedy: str = CHECK_OR_CLIP) -> None:
    """Refuse conformed actions that pass a Box's bounds by more than rounding."""
    for (name, x), leaf in zip(tree_items(action, "actions"), tree_leaves(space_tree(space)), strict=True):
        if not isinstance(leaf, Box):
            continue
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        slack = SLACK * np.where((high - low < UNBOUNDED) & (high > low), high - low, 1)
        if (wrong := (x < low - slack) | (x > high + slack)).any():
            raise DatasetError(
                f"{_first(name, x, wrong, live)}, outside {leaf}; in all they run from {x.min():g} to "
                f"{x.max():g}. {remedy}"
            )


def clipped(action: Tree, space: gym.Space) -> Tree:
    return tree_map(
        lambda x, leaf: x.clip(leaf.low, leaf.high) if isinstance(leaf, Box) else x, action, space_tree(space)
    )


def _first(name: str, x: np.ndarray, wrong: np.ndarray, live: np.ndarray | None) -> str:
    where = np.unravel_index(wrong.argmax(), wrong.shape)
    if live is None:
        return f"The {name} hold {x[where]!s}"
    finals = np.flatnonzero(~live[: where[0]])
    step = where[0] - (finals[-1] + 1 if len(finals) else 0)
    return f"The {name} hold {x[where]!s} at step {step} of episode {len(finals)}"
