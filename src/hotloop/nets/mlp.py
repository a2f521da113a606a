"""Multi-layer perceptrons."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hotloop.runtime.precision import reduced_precision
from hotloop.runtime.rows import in_pieces

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


class MLP(nn.Module):
    """Hidden layers, then a linear output. With `output_gain` the weights start orthogonal.

    The parameters are `weight0`, `bias0`, `weight1` and so on, with `norm_weight0` and `norm_bias0` for
    LayerNorm. They are not submodules, because at these sizes calling a module costs as much as its work.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        activation: Callable[[Tensor], Tensor] = torch.relu_,
        layer_norm: bool = False,
        output_gain: float | None = None,
    ) -> None:
        super().__init__()
        self.widths = [int(width) for width in (inputs, *hidden, outputs)]
        self.activation, self.layer_norm, self._widest = activation, layer_norm, max(self.widths)
        for i, (before, after) in enumerate(pairwise(self.widths)):
            layer, is_hidden = nn.Linear(before, after), i < len(hidden)
            if output_gain is not None:
                orthogonal(layer, math.sqrt(2) if is_hidden else output_gain)
            for name, parameter in layer.named_parameters():
                self.register_parameter(f"{name}{i}", parameter)
            if layer_norm and is_hidden:
                self.register_parameter(f"norm_weight{i}", nn.Parameter(torch.ones(after)))
                self.register_parameter(f"norm_bias{i}", nn.Parameter(torch.zeros(after)))

    @reduced_precision
    def forward(self, x: Tensor) -> Tensor:
        return in_pieces(self._layers, x, self._widest)

    def _layers(self, x: Tensor) -> Tensor:
        parameter: Any = iter(self._parameters.values()).__next__
        for width in self.widths[1:-1]:
            x = nn.functional.linear(x, parameter(), parameter())
            if self.layer_norm:
                x = torch.layer_norm(x, (width,), parameter(), parameter())
            x = self.activation(x)
        return nn.functional.linear(x, parameter(), parameter())

    def extra_repr(self) -> str:
        return f"widths={self.widths}, layer_norm={self.layer_norm}"


def orthogonal(layer: Layer, gain: float = 1.0) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
