"""Observations, from an environment's units to training units."""

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from hotloop.errors import SettingError, SpaceError
from hotloop.spaces.structure import Leaf, space_tree, storage_dtype, tree_space
from hotloop.trees import Tree, tree_items, tree_map

ImageLayout: TypeAlias = Literal["auto", "channels_first", "channels_last"]

MOST_CHANNELS = 16  # an axis longer than this is taken for a height or a width
SMALLEST_IMAGE = 36  # the ConvNet's receptive field


class ObservationCodec:
    """Categories count from 0, images are channel-first and stay uint8, and all else is float32."""

    def __init__(self, space: gym.Space, device: torch.device, image_layout: ImageLayout = "auto") -> None:
        if image_layout not in get_args(ImageLayout):
            raise SettingError(f"image_layout must be one of {get_args(ImageLayout)}, not {image_layout!r}.")
        leaves = space_tree(space, "observation_space")
        names = (f"The observation {path!r}" if path else "The observation" for path, _ in tree_items(leaves))
        self._encoders = tree_map(lambda leaf: _encoder(leaf, next(names), device, image_layout), leaves)
        self.space = tree_space(tree_map(_training_space, leaves, self._encoders))

    def encode(self, obs: Tree) -> Tree:
        """Convert a batch, which may leave out keys. The result may share memory with it."""
        return tree_map(lambda x, encode: encode(x), obs, self._encoders)


def _encoder(leaf: Leaf, name: str, device: torch.device, layout: ImageLayout) -> Callable[[Tensor], Tensor]:
    if isinstance(leaf, Discrete | MultiDiscrete):
        start = torch.tensor(np.array(leaf.start), device=device)
        return (lambda x: x.long() - start) if np.any(leaf.start) else Tensor.long
    dtype = storage_dtype(leaf)
    if len(leaf.shape) == 2 and dtype == torch.uint8 and min(leaf.shape) >= SMALLEST_IMAGE:
        return lambda x: x.to(dtype).unsqueeze(1)
    if len(leaf.shape) < 3:
        return Tensor.float
    if isinstance(leaf, MultiBinary):
        return lambda x: x.float().flatten(1)
    # Axes before the last three, as in a stack of colour frames, become more channels.
    if _channels_come_last(leaf.shape[-3:], name, layout):
        return lambda x: x.to(dtype).movedim(-1, -3).flatten(1, -3)
    return lambda x: x.to(dtype).flatten(1, -3)


def _channels_come_last(shape: tuple[int, ...], name: str, layout: ImageLayout) -> bool:
    if layout != "auto":
        return layout == "channels_last"
    first, middle, last = shape
    if (first <= MOST_CHANNELS) != (last <= MOST_CHANNELS):
        return last <= MOST_CHANNELS
    if (first == middle) != (middle == last):
        return first == middle
    raise SpaceError(
        f"{name} has shape {shape}, whose channels could come first or last. "
        "Say which with image_layout='channels_first' or 'channels_last'."
    )


def _training_space(leaf: Leaf, encode: Callable[[Tensor], Tensor]) -> Leaf:
    if isinstance(leaf, Discrete):
        return Discrete(int(leaf.n))
    if isinstance(leaf, MultiDiscrete):
        return MultiDiscrete(leaf.nvec)
    bounds = (leaf.low, leaf.high) if isinstance(leaf, Box) else (np.zeros(leaf.shape), np.ones(leaf.shape))
    low, high = (encode(torch.tensor(np.array(bound))[None])[0].numpy() for bound in bounds)
    return Box(low, high, dtype=low.dtype.type)
