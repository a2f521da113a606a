"""Observations, from an environment's units to training units."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from hotloop.settings import require_valid
from hotloop.spaces.images import AS_FLOATS, ImageLayout, InputRules, box_conversion
from hotloop.spaces.structure import Leaf, space_tree, tree_space
from hotloop.trees import Tree, tree_items, tree_map


class ObservationCodec:
    """Categories count from 0, images are channel-first, uint8 pixels stay uint8, and all else is float32."""

    def __init__(
        self,
        space: gym.Space,
        device: torch.device,
        image_layout: ImageLayout = "auto",
        input_rules: InputRules = "own-encoder",
    ) -> None:
        require_valid("image_layout", image_layout, ImageLayout)
        require_valid("input_rules", input_rules, InputRules)
        leaves = space_tree(space, "observation_space")
        names = (f"The observation {path!r}" if path else "The observation" for path, _ in tree_items(leaves))
        self._encoders = tree_map(lambda leaf: _encoder(leaf, next(names), device, image_layout, input_rules), leaves)
        self.space = tree_space(tree_map(_training_space, leaves, self._encoders))

    def encode(self, obs: Tree) -> Tree:
        """Convert a batch, which may leave out keys. The result has the space's order of keys, and may share memory."""
        return _encoded(self._encoders, obs)


def _encoded(encoders: Tree, obs: Tree) -> Tree:
    if isinstance(encoders, dict):
        return {key: _encoded(part, obs[key]) for key, part in encoders.items() if key in obs}
    if isinstance(encoders, tuple):
        return tuple(_encoded(*pair) for pair in zip(encoders, obs, strict=True))
    return encoders(obs)


def _encoder(
    leaf: Leaf, name: str, device: torch.device, layout: ImageLayout, rules: InputRules
) -> Callable[[Tensor], Tensor]:
    if isinstance(leaf, Discrete | MultiDiscrete):
        start = torch.tensor(np.array(leaf.start, np.int64), device=device)
        return (lambda x: x.long() - start) if np.any(leaf.start) else _as_longs
    if isinstance(leaf, MultiBinary):
        return _as_floats if len(leaf.shape) < 3 else lambda x: x.float().flatten(1)
    conversion = box_conversion(leaf, name, layout, rules)
    return _as_floats if conversion == AS_FLOATS else conversion


# Export on torch 2.11 cannot trace `Tensor.float` or `Tensor.long` that is held as an attribute.
def _as_floats(x: Tensor) -> Tensor:
    return x.float()


def _as_longs(x: Tensor) -> Tensor:
    return x.long()


def _training_space(leaf: Leaf, encode: Callable[[Tensor], Tensor]) -> Leaf:
    if isinstance(leaf, Discrete):
        return Discrete(int(leaf.n))
    if isinstance(leaf, MultiDiscrete):
        return MultiDiscrete(leaf.nvec)
    bounds = (leaf.low, leaf.high) if isinstance(leaf, Box) else (np.zeros(leaf.shape), np.ones(leaf.shape))
    low, high = (encode(torch.tensor(np.array(bound))[None])[0].numpy() for bound in bounds)
    return Box(low, high, dtype=low.dtype.type)
