"""What the fused kernels of a device must do, and the check that they do it, made before they are first used."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from hotloop.kernels.adam import AdamGroup, AdamRule, plain_adam_step
from hotloop.kernels.mlp import (
    FUNCTIONS,
    Activation,
    Architecture,
    MLPKernels,
    Norm,
    fused_mlp,
    parameter_shapes,
    plain_mlp,
)
from hotloop.losses import generalized_advantages

_CPU = torch.device("cpu")
# Odd sizes, both layouts of the weights, and both places for LayerNorm.
_NETWORKS = (
    Architecture((5, 70, 33, 3), Activation.TANH, Norm.BEFORE_ACTIVATION),
    Architecture((19, 32, 1), Activation.GELU, Norm.AFTER_ACTIVATION, members=2),
)


class FusedKernels(MLPKernels, Protocol):
    NAME: str

    def suits_adam(self, size: int) -> bool:
        """Whether the fused step is the quicker way for this many parameters."""

    def adam_step(
        self,
        groups: Sequence[AdamGroup],
        rule: AdamRule,
        steps: Tensor,
        failures: Tensor,
        unless: Tensor | None,
        norm: Tensor,
    ) -> None:
        """As `plain_adam_step`."""

    def advantages(self, result: Tensor, steps: Sequence[Tensor], gamma: float, lam: float) -> None:
        """`steps` holds the tensors that `losses.generalized_advantages` takes, each a contiguous [time, lanes]."""


def disagreement(kernels: FusedKernels, device: torch.device) -> str | None:
    """The name of the first kind of result that differs from plain torch's, or None. A card's MLPs come later."""
    for network in _NETWORKS if device.type == "cpu" else ():
        if wrong := mlp_disagreement(kernels, network, device):
            return wrong
    if not _agree(adam_results(kernels.adam_step, device), adam_results(plain_adam_step, _CPU)):
        return "Adam steps"
    normal = _seeded_normal(0, device)
    result, *rollout = normal(9, 5), normal(9, 5), normal(9, 5), normal(9, 5), normal(9, 5) > 1, normal(9, 5) > 0.5
    kernels.advantages(result, rollout, 0.9, 0.8)
    return None if _agree([result], [generalized_advantages(*rollout, gamma=0.9, lam=0.8)]) else "advantages"


def mlp_disagreement(kernels: MLPKernels, network: Architecture, device: torch.device) -> str | None:
    """Rounding can put a ReLU on the other side of its kink, so a kernel is wrong only if it differs on every input."""
    assert network.activation is not None
    plain = partial(plain_mlp, network, FUNCTIONS[network.activation][0])
    for seed in range(3):
        found = mlp_results(partial(fused_mlp, kernels, network), network, seed, device, torch.float32)
        if _agree(found, mlp_results(plain, network, seed, _CPU, torch.float64)):
            return None
    return "networks' outputs or gradients"


def mlp_results(
    run: Callable[..., Tensor], network: Architecture, seed: int, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    normal = _seeded_normal(seed, device, dtype)
    x = normal(77, network.widths[0]).requires_grad_()
    parameters = [
        (normal(*shape) / math.sqrt(max(shape))).requires_grad_() for shape in parameter_shapes(network).values()
    ]
    outputs = run(parameters, x)
    return [outputs.detach(), *torch.autograd.grad((outputs * normal(*outputs.shape)).sum(), [x, *parameters])]


def adam_results(step: Callable[..., None], device: torch.device) -> list[Tensor]:
    """Of one step that is taken, and one that must be skipped."""
    normal, rule = _seeded_normal(0, device), AdamRule(0.9, 0.99, 1e-8, 1.0, True)
    lr, steps, norm, failures = normal().abs(), normal().zero_(), normal(), normal().zero_().long()
    groups = [AdamGroup(normal(n), normal(n), normal(n), normal(n).abs(), lr, 0.5, 0.1) for n in (2500, 7)]
    step(groups, rule, steps, failures, None, norm)
    groups[1].gradient[3] = math.nan
    step(groups, rule, steps, failures, None, normal())
    return [norm, steps, failures, *(x for group in groups for x in (group.weights, group.mean, group.square))]


def _seeded_normal(seed: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype)


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    pairs = [(got.cpu().double(), want.cpu().double()) for got, want in zip(found, expected, strict=True)]
    return all((got - want).abs().max() <= 2e-4 * want.abs().max() + 1e-5 for got, want in pairs)
