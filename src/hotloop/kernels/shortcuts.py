"""Forms of three plain operations that are quicker on a CPU. In each function, the first `return` is the reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from hotloop.graphs.guard import guarded
from hotloop.graphs.shortcuts import takes_eager_shortcuts, takes_shortcuts

_CACHED_VALUES = 2**18
_MANY_VALUES = 2**14
_GELU_SLOPE, _GELU_CUBE = math.sqrt(8 / math.pi), 0.044715


def in_pieces(layers: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
    """`layers(x)`, which hold `width` values for each row. A large batch is quicker a cacheful at a time."""
    if torch.is_grad_enabled() or x.dim() < 2 or not takes_eager_shortcuts(x.device):
        return layers(x)
    if x.shape[-2] * width < 4 * _CACHED_VALUES:
        return layers(x)
    return torch.cat([layers(piece) for piece in x.split(max(512, _CACHED_VALUES // width), -2)], -2)


def gelu(x: Tensor) -> Tensor:
    """The tanh form. Since (1 + tanh z) / 2 is sigmoid 2z, a sigmoid gives the same values, in half the time."""
    if x.requires_grad or x.dtype != torch.float32 or not takes_shortcuts(x.device) or x.numel() < _MANY_VALUES:
        return functional.gelu(x, approximate="tanh")
    slope = torch.addcmul(x.new_full((), _GELU_SLOPE), x, x, value=_GELU_CUBE * _GELU_SLOPE)
    return slope.mul_(x).sigmoid_().mul_(x)


def where_wanted(wanted: Tensor, values: Callable[[], Tensor]) -> Tensor:
    """`values()` in the rows that are `wanted`, and 0 elsewhere. An eager CPU can see for free that none is."""
    if guarded() or not takes_shortcuts(wanted.device) or wanted.any():
        return torch.where(wanted, values(), 0)
    return torch.zeros(wanted.shape, device=wanted.device)
