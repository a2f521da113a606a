"""Warnings about arrays that fit their spaces, but were probably recorded wrongly. Each function yields their texts."""

from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from hotloop.spaces.structure import space_tree
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

WHOLE_IN_FLOAT32 = 2**24


def scale_warnings(obs: Tree, space: gym.Space) -> Iterator[str]:
    """Of images on another scale than their space's, and of whole numbers that float32 would round."""
    leaves = tree_leaves(space_tree(space))
    for (name, x), leaf in zip(tree_items(obs, "observations"), leaves, strict=True):
        if not isinstance(leaf, Box) or x.dtype == np.uint8 or not isinstance(x, np.ndarray):
            continue
        if x.ndim > 3 and (top := leaf.high.max()) in (1, 255):
            most = x.max()
            if most > 2 * float(top) or (top == 255 and 0 < most <= 1 and (x % 1).any()):
                yield f"The {name} reach {most:g}, but their space reaches {top:g}. Scale them as the environment does."
        if x.dtype.kind in "iu" and max(-int(x.min()), int(x.max())) > WHOLE_IN_FLOAT32:
            rounded = x[x.astype(np.float32) != x]
            if len(rounded):
                yield (
                    f"The {name} hold whole numbers such as {rounded[0]}, which training rounds to float32. If their "
                    "last digits matter, subtract an offset here and in the environment."
                )


def next_obs_warnings(obs: Tree, next_obs: Tree, cuts: np.ndarray, ends: np.ndarray) -> Iterator[str]:
    """Of time-outs whose `next_obs` is the next episode's start: it equals the next row, and is unusually far away."""
    rows = np.flatnonzero(cuts[:-1])
    if next_obs is None or len(rows) < 2 or ends.all():
        return

    def leads_to_a_reset(now: np.ndarray, after: np.ndarray) -> bool:
        if now.ndim > 2 or now.dtype.kind != "f" or not np.array_equal(after[rows], now[rows + 1]):
            return False
        distance = np.abs(after - now).reshape(len(now), -1).max(1)
        return bool(np.median(distance[rows]) > 1.5 * distance[~ends].max())

    if any(tree_leaves(tree_map(leads_to_a_reset, obs, next_obs))):
        yield (
            "The next observation of each truncated step is the first of the next episode, as an environment that "
            "resets itself returns it. Give the true final observations, or leave the next observations out."
        )
