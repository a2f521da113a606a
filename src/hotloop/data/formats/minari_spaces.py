"""Spaces in Minari's JSON."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from hotloop.errors import DatasetError
from hotloop.spaces.structure import tree_space
from hotloop.trees import Tree

SMALLEST_JPEG = 32


def to_minari(space: gym.Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {key: to_minari(part) for key, part in space.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [to_minari(part) for part in space]}
    dtype = str(space.dtype)
    if isinstance(space, Box):
        bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
        return {"type": "Box", "dtype": dtype, "shape": space.shape, **bounds}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "dtype": dtype, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "dtype": dtype, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    assert isinstance(space, MultiBinary)
    return {"type": "MultiBinary", "n": space.n}


def from_minari(record: dict[str, Any]) -> gym.Space:
    match record["type"]:
        case "Dict":
            return tree_space({key: from_minari(part) for key, part in record["subspaces"].items()})
        case "Tuple":
            return Tuple([from_minari(part) for part in record["subspaces"]])
        case "Box":
            dtype = np.dtype(record["dtype"]).type
            return Box(np.array(record["low"], dtype), np.array(record["high"], dtype), record["shape"], dtype)
        case "Discrete":
            return Discrete(record["n"], start=record["start"])
        case "MultiDiscrete":
            return MultiDiscrete(record["nvec"], dtype=record["dtype"], start=record["start"])
        case "MultiBinary":
            return MultiBinary(record["n"])
    raise DatasetError(
        f"It has a {record['type']} space, which is not supported. If that is one key of a Dict observation, "
        "leave it out with obs_keys."
    )


def is_jpeg(leaf: Tree) -> bool:
    """Whether Minari compresses this space's values, when it compresses at all."""
    if not isinstance(leaf, Box) or leaf.dtype != np.uint8 or len(leaf.shape) not in (2, 3):
        return False
    return min(leaf.shape[:2]) >= SMALLEST_JPEG and bool((leaf.low == 0).all() and (leaf.high == 255).all())
