"""Multi-layer perceptrons."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    *,
    activation: Callable[[], nn.Module] = nn.ReLU,
    layer_norm: bool = False,
    output_gain: float | None = None,
) -> nn.Sequential:
    """Hidden layers, then a linear output. With `output_gain` the weights start orthogonal."""

    def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
        layer = nn.Linear(inputs, outputs)
        return layer if output_gain is None else orthogonal(layer, gain)

    widths, layers = [inputs, *hidden], nn.Sequential()
    for before, after in pairwise(widths):
        layers.append(linear(before, after, math.sqrt(2)))
        if layer_norm:
            layers.append(nn.LayerNorm(after))
        layers.append(activation())
    return layers.append(linear(widths[-1], outputs, output_gain or 0.0))


def orthogonal(layer: Layer, gain: float = 1.0) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
