"""Gymnasium spaces as trees, as tensors and as JSON."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from hotloop.errors import SettingError, SpaceError
from hotloop.trees import Tree, tree_map

Leaf: TypeAlias = Box | Discrete | MultiDiscrete | MultiBinary

MAX_LEAF_VALUES = 2**27  # forty 1080p frames: a space read from a file is refused beyond this


def space_tree(space: gym.Space, path: str = "The space") -> Tree:
    """The leaf spaces, in the dicts and tuples that the space's values come in."""
    if isinstance(space, Dict) and len(space):
        return {key: space_tree(part, f"{path}[{key!r}]") for key, part in space.items()}
    if isinstance(space, Tuple) and len(space):
        return tuple(space_tree(part, f"{path}[{i}]") for i, part in enumerate(space))
    if isinstance(space, Leaf):
        return space
    raise SpaceError(
        f"{path} is {space}, which is not supported. Use a wrapper to turn it into Box, Discrete, "
        "MultiDiscrete or MultiBinary, or into a Dict or Tuple of these."
    )


def tree_space(tree: Tree) -> gym.Space:
    if isinstance(tree, dict):
        return Dict([(key, tree_space(part)) for key, part in tree.items()])  # pairs keep their order
    return Tuple([tree_space(part) for part in tree]) if isinstance(tree, tuple) else tree


def space_with_keys(space: gym.Space, keys: Sequence[str] | None, setting: str) -> gym.Space:
    """The part of a Dict space that `setting` names, or with None, any space whole."""
    if keys is None:
        return space
    if not isinstance(space, Dict):
        raise SettingError(f"{setting} needs a Dict observation space, not {space}. Leave it out.")
    if unknown := [key for key in keys if key not in space.spaces]:
        raise SettingError(f"{setting} names {unknown}, but the observation's keys are {list(space.spaces)}.")
    return Dict([(key, part) for key, part in space.items() if key in keys])


def storage_dtype(leaf: Leaf) -> torch.dtype:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return torch.int64
    return torch.uint8 if isinstance(leaf, Box) and leaf.dtype == np.uint8 else torch.float32


def example_of(space: gym.Space) -> Tree:
    """One value of zeros, in the dtypes that hotloop stores."""
    return tree_map(lambda leaf: torch.zeros(leaf.shape, dtype=storage_dtype(leaf)), space_tree(space))


def is_image(leaf: gym.Space) -> bool:
    """In training units, exactly the images have three axes."""
    return isinstance(leaf, Box) and len(leaf.shape) == 3


def stacked_space(space: gym.Space, count: int) -> gym.Space:
    """The space of `count` observations joined along their first axis."""

    def stack(leaf: Leaf) -> Leaf:
        def repeat(values: Any) -> np.ndarray:
            return np.concatenate([np.atleast_1d(values)] * count)

        if isinstance(leaf, Box):
            return Box(repeat(leaf.low), repeat(leaf.high), dtype=leaf.low.dtype.type)
        return MultiDiscrete(repeat(category_counts(leaf).reshape(leaf.shape or ())))

    return space if count == 1 else tree_space(tree_map(stack, space_tree(space)))


def category_counts(leaf: gym.Space) -> np.ndarray:
    """How many values each coordinate of a Discrete or MultiDiscrete space has, flat."""
    assert isinstance(leaf, Discrete | MultiDiscrete)
    return np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec)


def flat_mask(mask: Any) -> np.ndarray:
    """A legal-action mask as one row. Gymnasium gives a MultiDiscrete space's as a tuple of arrays."""
    parts = mask if isinstance(mask, tuple) else (mask,)
    flags = np.concatenate([flat_mask(p) if isinstance(p, tuple) else np.ravel(p) for p in parts])
    if flags.dtype.kind not in "bu" and (flags.dtype.kind not in "if" or not ((flags >= 0) & (flags < np.inf)).all()):
        raise SpaceError(
            f"The action mask is {mask!r:.100}. Give 1 or True for a legal action and 0 or False for the others, "
            "not values to add to the logits."
        )
    return flags != 0


def space_to_json(space: gym.Space) -> dict[str, Any]:
    """The space as JSON values."""
    if isinstance(space, Dict):
        return {"kind": "Dict", "parts": [[key, space_to_json(part)] for key, part in space.items()]}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "parts": [space_to_json(part) for part in space]}
    saved = {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    if isinstance(space, Box):
        bounds = {"low": space.low, "high": space.high}
        short = {name: (x.flat[0] if np.all(x == x.flat[0]) else x).tolist() for name, x in bounds.items()}
        return {"kind": "Box", **saved, **short}
    if isinstance(space, Discrete | MultiDiscrete):
        return {"kind": "Discrete", **saved, "n": category_counts(space).tolist(), "start": space.start.tolist()}
    return {"kind": "MultiBinary", **saved}


def space_from_json(saved: dict[str, Any]) -> gym.Space:
    kind = saved["kind"]
    if kind == "Dict":
        return Dict([(key, space_from_json(part)) for key, part in saved["parts"]])
    if kind == "Tuple":
        return Tuple([space_from_json(part) for part in saved["parts"]])
    shape, dtype = tuple(saved["shape"]), np.dtype(saved["dtype"]).type
    if math.prod(shape) > MAX_LEAF_VALUES:
        raise SpaceError(f"A space of shape {shape} is past the limit of {MAX_LEAF_VALUES:,} values.")
    if kind == "Box":
        return Box(np.full(shape, saved["low"], dtype), np.full(shape, saved["high"], dtype), dtype=dtype)
    if kind == "MultiBinary":
        return MultiBinary(shape)
    if not shape:
        return Discrete(saved["n"][0], start=saved["start"])
    return MultiDiscrete(np.reshape(saved["n"], shape), dtype=dtype, start=np.array(saved["start"]))
