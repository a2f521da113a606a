"""The parts of two spaces, matched by name."""

from collections.abc import Iterator
from enum import IntEnum, StrEnum
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from hotloop.errors import SpaceError
from hotloop.spaces.structure import Leaf, space_to_json, space_tree
from hotloop.trees import Tree, tree_items


def matched_leaves(given: gym.Space, trained: gym.Space, name: str) -> Iterator[tuple[str, Leaf, Leaf]]:
    """Each part's name, and the part in both spaces. They must differ only in their keys' order and their bounds."""
    return _matched(space_tree(given, name), space_tree(trained, name), name)


def _matched(given: Tree, trained: Tree, name: str) -> Iterator[tuple[str, Leaf, Leaf]]:
    if _outline(given) != _outline(trained):
        raise mismatch(name, _described(given), _described(trained))
    if isinstance(trained, dict | tuple):
        for key in trained if isinstance(trained, dict) else range(len(trained)):
            yield from _matched(given[key], trained[key], f"{name}[{key!r}]")
    else:
        yield name, given, trained


def mismatch(name: str, given: object, trained: object) -> SpaceError:
    return SpaceError(
        f"The environment's {name} is {given}, but the policy has {trained}. "
        "Use the environment that it was trained on, or a wrapper that converts this one."
    )


def same_bounds(first: Leaf, second: Leaf) -> bool:
    if not isinstance(first, Box) or not isinstance(second, Box):
        return True
    return np.array_equal(first.low, second.low) and np.array_equal(first.high, second.high)


def bounds_within(inner: Leaf, outer: Leaf) -> bool:
    if not isinstance(inner, Box) or not isinstance(outer, Box):
        return True
    return bool((inner.low >= outer.low).all() and (inner.high <= outer.high).all())


def _outline(part: Tree) -> Any:
    if isinstance(part, dict | tuple):
        return set(part) if isinstance(part, dict) else len(part)
    return (part.shape, part.dtype) if isinstance(part, Box) else space_to_json(part) | {"dtype": None}


def _described(part: Tree) -> object:
    if isinstance(part, dict):
        return f"a Dict with the keys {list(part)}"
    return f"a Tuple of {len(part)} parts" if isinstance(part, tuple) else part


def require_distinct_names(space: gym.Space, name: str) -> None:
    """Files and exported policies name each part by its keys, joined with slashes."""
    tree = space_tree(space, name)
    for key in _keys(tree):
        if not _can_be_saved(key):
            raise SpaceError(
                f"{name} has the key {key!r}, which a saved policy cannot name. Rename it to a string with a wrapper."
            )
    paths = [path for path, _ in tree_items(tree, name)]
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise SpaceError(f"Two parts would both be saved as {repeated[0]!r}. Rename one of their keys with a wrapper.")


def _keys(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, dict):
        yield from tree
    if isinstance(tree, dict | tuple):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _keys(part)


def _can_be_saved(key: Any) -> bool:
    """Whether the key comes back from JSON with the same value and the same spelling."""
    if type(key) is tuple:
        return all(type(part) in (str, int) for part in key)
    return (
        key is None or type(key) in (str, int, bool, float) or isinstance(key, StrEnum | IntEnum | np.str_ | np.integer)
    )
