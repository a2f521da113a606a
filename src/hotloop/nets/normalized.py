"""FlashSAC's network: residual blocks with BatchNorm, whose weights are kept at a fixed length."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotloop.nets.precision import Network, reduced_precision
from hotloop.nets.sizes import require_room_for_layers

_EXPANSION, _MOMENTUM = 4, 0.01


class NormalizedResNet(Network):
    """`members` independent networks, from [rows, inputs] to [members, rows, outputs].

    BatchNorm, a linear map, residual blocks, RMSNorm, and a linear head. The caller says whether BatchNorm uses
    the batch's statistics, whatever the module's mode. Inside, tensors are [members, features, rows], so that one
    BatchNorm serves all the members without a copy.
    """

    def __init__(self, members: int, inputs: int, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        require_room_for_layers([inputs, width, *[_EXPANSION * width, width] * blocks, outputs], members)
        self.members = members
        self.input_norm, self.embedding = _BatchNorm(members, inputs), _Linear(members, inputs, width)
        self.blocks = nn.ModuleList(_Block(members, width) for _ in range(blocks))
        self.scale = nn.Parameter(torch.ones(members, width, 1))
        self.head, self.bias = _Linear(members, width, outputs), nn.Parameter(torch.zeros(members, outputs, 1))
        self.project()

    @reduced_precision
    def forward(self, x: Tensor, batch_statistics: bool) -> Tensor:
        x = self.embedding(self.input_norm(x.T.repeat(self.members, 1, 1), batch_statistics))
        for block in self.blocks:
            x = block(x, batch_statistics)
        x = self.scale * x * (x.float().square().mean(1, keepdim=True) + 1e-6).rsqrt()
        return (self.head(x) + self.bias).transpose(1, 2)

    @torch.no_grad()
    def project(self) -> None:
        """Give each unit's weights length 1, and each norm's parameters the length sqrt(width)."""
        for module in self.modules():
            if isinstance(module, _Linear):
                module.weight.div_(module.weight.norm(dim=2, keepdim=True).clamp_(min=1e-8))
            elif isinstance(module, _BatchNorm):
                _set_length(module.scale_and_bias, (0, 2), math.sqrt(module.scale_and_bias.shape[2]))
        _set_length(self.scale, (1,), math.sqrt(self.scale.shape[1]))


def _set_length(values: Tensor, axes: tuple[int, ...], length: float) -> None:
    values.mul_(length / torch.linalg.vector_norm(values, dim=axes, keepdim=True).clamp_(min=1e-8))


class _Linear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.stack([nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(members)])
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(self.weight, x)


class _BatchNorm(nn.Module):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.scale_and_bias = nn.Parameter(torch.stack([torch.ones(members, width), torch.zeros(members, width)]))
        self.register_buffer("running_mean", torch.zeros(members * width))
        self.register_buffer("running_var", torch.ones(members * width))

    def forward(self, x: Tensor, batch_statistics: bool) -> Tensor:
        scale, bias = self.scale_and_bias.flatten(1)
        channels = x.flatten(0, 1)[None]
        running = self.running_mean, self.running_var
        return functional.batch_norm(channels, *running, scale, bias, batch_statistics, _MOMENTUM).view(x.shape)


class _Block(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        inner = _EXPANSION * width
        self.up, self.up_norm = _Linear(members, width, inner), _BatchNorm(members, inner)
        self.down, self.down_norm = _Linear(members, inner, width), _BatchNorm(members, width)

    def forward(self, x: Tensor, batch_statistics: bool) -> Tensor:
        inner = self.up_norm(self.up(x), batch_statistics).relu()
        return x + self.down_norm(self.down(inner), batch_statistics).relu()
