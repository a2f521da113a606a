"""What the fused kernels of a device must do, and the check that they do it, made before they are first used."""

import math
from collections.abc import Sequence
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

# Odd sizes, both layouts of the weights, and both places for LayerNorm. Triton compiles each, so they are few.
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
    """The name of the first kind of result that differs from plain torch's on the CPU, or None."""
    found, expected = exercise(kernels, device), exercise(None, torch.device("cpu"))
    for name, tensors in expected.items():
        for got, want in zip(found[name], tensors, strict=True):
            if not torch.allclose(got.cpu(), want, rtol=1e-4, atol=1e-4):
                return name
    return None


def exercise(kernels: FusedKernels | None, device: torch.device) -> dict[str, list[Tensor]]:
    """Run each kernel, or with None its reference, on seeded input."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)

    results: dict[str, list[Tensor]] = {"outputs": [], "gradients": []}
    for network in _NETWORKS:
        x = normal(77, network.widths[0]).requires_grad_()
        parameters = [(normal(*shape) / 4).requires_grad_() for shape in parameter_shapes(network).values()]
        if kernels is None:
            outputs = plain_mlp(network, FUNCTIONS[Activation(network.activation or 0)][0], parameters, x)
        else:
            outputs = fused_mlp(kernels, network, parameters, x)
        results["outputs"].append(outputs.detach())
        results["gradients"] += torch.autograd.grad((outputs * normal(*outputs.shape)).sum(), [x, *parameters])

    lr, (steps, norm) = normal().abs(), (normal().zero_() for _ in range(2))
    groups = [AdamGroup(normal(n), normal(n), normal(n), normal(n).abs(), lr, 0.5, 0.1) for n in (2500, 7)]
    failures = torch.zeros((), dtype=torch.int64, device=device)
    step = plain_adam_step if kernels is None else kernels.adam_step
    step(groups, AdamRule(0.9, 0.99, 1e-8, 1.0, True), steps, failures, None, norm)
    results["Adam steps"] = [norm.clone(), steps, failures, *(x for group in groups for x in (group[0], *group[2:4]))]
    groups[1].gradient[3] = math.nan
    step(groups, AdamRule(0.9, 0.99, 1e-8, 1.0, True), steps, failures, None, norm)

    rollout = normal(9, 5), normal(9, 5), normal(9, 5), normal(9, 5) > 1, normal(9, 5) > 0.5
    if kernels is None:
        results["advantages"] = [generalized_advantages(*rollout, gamma=0.9, lam=0.8)]
    else:
        results["advantages"] = [torch.empty_like(rollout[0])]
        kernels.advantages(results["advantages"][0], rollout, 0.9, 0.8)
    return results
