"""Actions, from training units to an environment's units."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from hotloop.errors import SpaceError
from hotloop.spaces.structure import Leaf, space_tree, tree_space
from hotloop.trees import Tree, tree_items, tree_map

UNBOUNDED = 1e30  # environments write float32's extremes for "no bound"
ROUNDING = 1e-6  # of the range: how far past a bound a value may lie


def rescale(x: Any, low: Any, high: Any, new_low: Any = -1.0, new_high: Any = 1.0) -> Tensor:
    """Map each coordinate linearly from the range `low` to `high` onto the range `new_low` to `new_high`.

    A coordinate with `low == high` goes to the middle of the new range. A value out of range raises `SpaceError`. That
    check waits for the device, so inside a CUDA graph use `ActionCodec` instead.

    Args:
        x: A tensor, an array or a list of values, of any shape.
        low: The finite lower bound of `x`: a number, or an array that broadcasts against `x`, as the other bounds may
            be.
        high: The finite upper bound of `x`.
        new_low: What `low` is mapped to.
        new_high: What `high` is mapped to.

    Returns:
        A tensor on the device of `x`. It has the dtype of a floating-point `x`, and is otherwise float32.
    """
    x = torch.as_tensor(x)
    dtype = x.dtype if x.is_floating_point() else torch.float32
    low, high, new_low, new_high = (
        torch.as_tensor(bound, dtype=torch.float64, device=x.device) for bound in (low, high, new_low, new_high)
    )
    for least, most in ((low, high), (new_low, new_high)):
        if not ((least > -UNBOUNDED) & (most < UNBOUNDED) & (least <= most)).all():
            raise SpaceError(f"Bounds must be finite with low <= high, not {least.tolist()} to {most.tolist()}.")
    slack = ROUNDING * (high - low) + torch.finfo(dtype).eps * torch.maximum(low.abs(), high.abs())
    inside = (x >= low - slack) & (x <= high + slack)
    if not inside.all():
        raise SpaceError(
            f"The value {x.expand_as(inside)[~inside][0].item()} lies outside {low.tolist()} to {high.tolist()}. "
            "Clip it first, or give the true bounds."
        )
    unit = torch.where(high > low, (2 * x.double() - low - high) / torch.where(high > low, high - low, 1), 0)
    return _from_unit_range(new_low, new_high, dtype)(unit)


def extract_action(output: Any, space: gym.Space) -> Tree:
    """Turn a batch of a model's outputs into actions in the environment's units.

    Args:
        output: For `Discrete(n)`, scores or one-hot rows of shape `[batch, n]`, of which the largest is chosen. For a
            Box, `[batch, size]` values from -1 to 1, which are clipped. For MultiDiscrete and MultiBinary,
            `[batch, size]` values that count from 0. For a Dict or a Tuple, these are nested as the space is.
        space: The action space of one environment. A Box must have finite bounds.

    Returns:
        Tensors of shape `[batch, *space.shape]` in the space's dtype, nested as the space is.
    """

    def extract(leaf: Leaf, values: Any) -> Tensor:
        values = torch.as_tensor(values)
        codec = ActionCodec(leaf, values.device)
        row = (int(leaf.n),) if isinstance(leaf, Discrete) else codec.space.shape
        if values.shape[1:] != row:
            raise SpaceError(f"{leaf} needs a batch of outputs of shape {row}, not {tuple(values.shape)}.")
        if isinstance(leaf, Box) and not _bounded(leaf).all():
            raise SpaceError(
                f"Action dimension {np.argmin(_bounded(leaf))} is unbounded, so [-1, 1] cannot be mapped onto it. "
                "Give the action space finite bounds."
            )
        return codec.decode(values.argmax(1) if isinstance(leaf, Discrete) else values)

    return tree_map(extract, space_tree(space, "action_space"), output)


class ActionCodec:
    """Converts batches of actions between an environment's units and training units, without waiting for the device.

    In training units every action is flat, categories count from 0, and a Box runs from -1 to 1. A coordinate that
    lacks a lower or an upper bound is not scaled.

    Args:
        space: The action space of one environment. A Box must hold floats.
        device: Where the batches will be.

    Attributes:
        space: The action space in training units. A coordinate that is not scaled is unbounded here.
    """

    def __init__(self, space: gym.Space, device: torch.device) -> None:
        leaves = space_tree(space, "action_space")
        for path, leaf in tree_items(leaves, "action_space"):
            if isinstance(leaf, Box) and leaf.low.dtype.kind != "f":
                raise SpaceError(f"{path} is a Box of {leaf.dtype}. Use MultiDiscrete for whole-number actions.")
        self._decoders = tree_map(lambda leaf: _decoder(leaf, device), leaves)
        self._encoders = tree_map(lambda leaf: _encoder(leaf, device), leaves)
        self.space = tree_space(tree_map(_training_space, leaves))

    def encode(self, action: Tree) -> Tree:
        """Convert a batch to training units. A Box's values are clamped to their bounds, and nothing is checked.

        Args:
            action: Tensors of shape `[batch, ...]` in the environment's units, nested as the space is.
        """
        return tree_map(lambda x, encode: encode(x), action, self._encoders)

    def decode(self, action: Tree) -> Tree:
        """Convert a batch to the environment's units, shapes and dtypes. A Box's values are clamped to their bounds.

        Args:
            action: Tensors in training units, nested as the space is: `[batch]` for Discrete, and otherwise
                `[batch, size]`.
        """
        return tree_map(lambda x, decode: decode(x), action, self._decoders)


def _bounded(box: Box) -> np.ndarray:
    return ((box.low.astype(float) > -UNBOUNDED) & (box.high.astype(float) < UNBOUNDED)).ravel()


def _training_space(leaf: Leaf) -> Leaf:
    if isinstance(leaf, Discrete):
        return Discrete(int(leaf.n))
    if isinstance(leaf, MultiDiscrete):
        return MultiDiscrete(leaf.nvec.ravel())
    if isinstance(leaf, MultiBinary):
        return MultiBinary(int(np.prod(leaf.shape)))
    high = np.where(_bounded(leaf), 1, np.inf).astype(np.float32)
    return Box(-high, high)


def _encoder(leaf: Leaf, device: torch.device) -> Callable[[Tensor], Tensor]:
    if isinstance(leaf, MultiBinary):
        return lambda x: x.reshape(x.shape[0], -1).float()
    if not isinstance(leaf, Box):
        start = torch.tensor(np.array(leaf.start), device=device)
        return lambda x: (x.long() - start).reshape(x.shape[0], -1) if leaf.shape else x.long() - start
    low, high, bounded = leaf.low.astype(float).ravel(), leaf.high.astype(float).ravel(), _bounded(leaf)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    gain = np.divide(2, high - low, out=np.zeros_like(low), where=high > low)
    shift, scale, limit = (
        torch.tensor(x, device=device) for x in ((low + high) / 2, gain, np.where(bounded, 1, np.inf))
    )
    return lambda x: (x.reshape(x.shape[0], -1) - shift).mul_(scale).clamp_(-limit, limit).float()


def _decoder(leaf: Leaf, device: torch.device) -> Callable[[Tensor], Tensor]:
    dtype = torch.from_numpy(np.zeros((), leaf.dtype)).dtype
    if isinstance(leaf, Box):
        low, high = (torch.tensor(x.ravel(), dtype=torch.float64, device=device) for x in (leaf.low, leaf.high))
        stretch = _from_unit_range(low, high, dtype)
        return lambda x: stretch(x).view(-1, *leaf.shape)
    if isinstance(leaf, MultiBinary) or not np.any(leaf.start):
        shape = leaf.shape or ()
        return (lambda x: x.to(dtype).view(-1, *shape)) if shape else (lambda x: x.to(dtype))
    start = torch.tensor(np.array(leaf.start), device=device)
    return lambda x: (x.view(-1, *start.shape) + start).to(dtype)


def _from_unit_range(low: Tensor, high: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
    middle, half = torch.where(bounded, (low + high) / 2, 0), torch.where(bounded, (high - low) / 2, 1)
    middle, half, low, high = (x.to(dtype) for x in (middle, half, low, high))
    # The clamp is last because rounding can overshoot the upper end.
    return lambda x: torch.addcmul(middle, x.to(dtype), half).clamp(low, high)
