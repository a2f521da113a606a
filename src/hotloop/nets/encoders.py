"""From any observation in training units to a row of features."""

import math
from collections.abc import Callable
from typing import TypeAlias

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from hotloop.errors import SettingError
from hotloop.nets.convnet import FEATURES, ConvEncoder, scale_pixels
from hotloop.nets.mlp import orthogonal
from hotloop.nets.precision import Network, reduced_precision
from hotloop.spaces.images import SMALLEST_PIXELS
from hotloop.spaces.structure import Leaf, category_counts, example_of, is_image, space_tree, tree_space
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

EncoderFactory: TypeAlias = Callable[[gym.Space], nn.Module]


def has_image(space: gym.Space) -> bool:
    return any(is_image(leaf) for leaf in tree_leaves(space_tree(space)))


class Encoder(Network):
    """Turns a batch of observations into features, `[batch, features]`.

    By default vectors pass unchanged, categories become one-hot, and each image goes through a `ConvEncoder`. The parts
    of a Dict or a Tuple are concatenated. Keys that are not in `space` are never read.

    Args:
        space: The observation space in training units, as an agent has it in `spec.observation_space`.
        custom: A function from the observation space to a module that gives `[batch, features]`, in the place of the
            default. That module gets images channel-first, as floats from 0 to 1. None takes the default.

    Attributes:
        features: How many features it gives for each observation.
    """

    def __init__(self, space: gym.Space, custom: EncoderFactory | None = None) -> None:
        super().__init__()
        self.spaces = space_tree(space)
        self.is_custom = custom is not None
        if custom is None:
            parts = [_default_part(leaf, path) for path, leaf in tree_items(self.spaces)]
            self.parts = nn.ModuleList(part for part, _ in parts)
            self.features = sum(features for _, features in parts)
        else:
            is_factory = callable(custom) and not isinstance(custom, nn.Module)
            module = custom(tree_space(tree_map(_as_floats, self.spaces))) if is_factory else None
            if not isinstance(module, nn.Module):
                raise SettingError("encoder must be a function from the observation space to a torch.nn.Module.")
            self.parts = nn.ModuleList([module])
            self.eval()
            self.features = self._measure(space)
        self._is_plain_vector = custom is None and isinstance(space, Box) and len(space.shape) == 1

    def forward(self, obs: Tree) -> Tensor:
        return obs if self._is_plain_vector else self._encode(obs)

    @reduced_precision
    def _encode(self, obs: Tree) -> Tensor:
        if self.is_custom:
            return self.parts[0](tree_map(lambda _, x: scale_pixels(x), self.spaces, obs))
        inputs = tree_leaves(tree_map(lambda _, x: x, self.spaces, obs))
        features = [part(x) for part, x in zip(self.parts, inputs, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)

    @torch.no_grad()
    def _measure(self, space: gym.Space) -> int:
        self.parts.cpu()
        output = self.parts[0](tree_map(lambda x: scale_pixels(torch.stack([x, x])), example_of(space)))
        if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != 2:
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise SettingError(f"The encoder must give [batch, features], but gave {got} for a batch of 2.")
        return output.shape[1]


class _Flat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1)


class _GridEncoder(nn.Module):
    """A grid that has kept its axes gives as many features as an image, whose defaults then suit it."""

    def __init__(self, values: int) -> None:
        super().__init__()
        self.linear = orthogonal(nn.Linear(values, FEATURES))

    def forward(self, x: Tensor) -> Tensor:
        return functional.elu(self.linear(scale_pixels(x).flatten(1)))


class _OneHot(nn.Module):
    """By comparison, since `one_hot` reads its input on the host."""

    coordinate: Tensor
    category: Tensor

    def __init__(self, counts: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("coordinate", torch.tensor(np.repeat(np.arange(len(counts)), counts)), persistent=False)
        self.register_buffer("category", torch.cat([torch.arange(n) for n in counts]), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(x.shape[0], -1).index_select(1, self.coordinate) == self.category).float()


def _default_part(leaf: Leaf, path: str) -> tuple[nn.Module, int]:
    if not isinstance(leaf, Box):
        return _OneHot(category_counts(leaf)), int(category_counts(leaf).sum())
    if is_image(leaf) and min(leaf.shape[1:]) < SMALLEST_PIXELS:
        return _GridEncoder(math.prod(leaf.shape)), FEATURES
    if is_image(leaf):
        return ConvEncoder(leaf.shape, f"The image {path!r}" if path else "The image"), FEATURES
    return _Flat(), math.prod(leaf.shape)


def _as_floats(leaf: Leaf) -> Leaf:
    return Box(0.0, 1.0, leaf.shape) if leaf.dtype == np.uint8 else leaf
