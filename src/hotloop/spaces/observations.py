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
    """Converts batches of observations to training units, without waiting for the device.

    In training units categories count from 0 and are int64, and images are channel-first. uint8 pixels stay uint8, for
    the networks to divide by 255. Pixels of other dtypes are scaled to run from 0 to 1, and all other values become
    float32 as they are.

    Args:
        space: The observation space of one environment.
        device: Where the batches will be.
        image_layout: Where the environment's images have their channels: `"channels_first"`, `"channels_last"`, or
            `"auto"` to tell from the shape.
        input_rules: Which network the result is for. With `"own-encoder"`, every Box of three or more axes comes as
            `[batch, channels, height, width]`. With `"default-encoder"`, those that are not images are flattened, and
            small images are padded to 36 x 36. `"format-1"` keeps the rules of policies that were saved in the first
            file format.

    Attributes:
        space: The observation space in training units.
    """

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
        """Convert a batch to training units.

        Args:
            obs: Tensors of shape `[batch, ...]` in the environment's units, nested as the space is. A dict may leave
                out keys.

        Returns:
            The converted tensors, with keys in the order of the space. They may share memory with `obs`.
        """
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
