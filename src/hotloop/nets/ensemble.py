"""Independent MLPs of one shape, run together as batched matrix products."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.runtime.precision import reduced_precision
from hotloop.runtime.rows import in_pieces


class EnsembleMLP(nn.Module):
    """From [rows, inputs] or [members, rows, inputs] to [members, rows, outputs].

    A hidden layer is linear, activation, then LayerNorm if asked for. Weights start Xavier-uniform.
    """

    def __init__(
        self,
        members: int,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        activation: Callable[[Tensor], Tensor] = torch.relu_,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.members, self.widths = members, [int(width) for width in (inputs, *hidden, outputs)]
        self.activation, self.layer_norm = activation, layer_norm
        for i, (before, after) in enumerate(pairwise(self.widths)):
            bound = (6 / (before + after)) ** 0.5
            layer = {"weight": torch.empty(members, before, after).uniform_(-bound, bound)}
            layer["bias"] = torch.zeros(members, 1, after)
            if layer_norm and i < len(hidden):
                layer |= {"norm_weight": torch.ones(members, 1, after), "norm_bias": torch.zeros(members, 1, after)}
            for name, values in layer.items():
                self.register_parameter(f"{name}{i}", nn.Parameter(values))

    @reduced_precision
    def forward(self, x: Tensor) -> Tensor:
        return in_pieces(self._layers, x, self.members * max(self.widths))

    def _layers(self, x: Tensor) -> Tensor:
        parameter: Any = iter(self._parameters.values()).__next__
        x, weight, bias = x.expand(self.members, -1, -1), parameter(), parameter()
        for width in self.widths[1:-1]:
            x = self.activation(torch.baddbmm(bias, x, weight))
            if self.layer_norm:
                x, gain, shift = torch.layer_norm(x, (width,), eps=1e-6), parameter(), parameter()
                x = torch.addcmul(shift, x, gain)
            weight, bias = parameter(), parameter()
        return torch.baddbmm(bias, x, weight)

    def extra_repr(self) -> str:
        return f"members={self.members}, widths={self.widths}, layer_norm={self.layer_norm}"
