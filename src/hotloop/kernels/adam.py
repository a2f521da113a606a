"""Adam's step in plain torch, and what the fused kernels for it are given. The reference is `torch.optim.AdamW`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.graphs.private import fused_adam_, fused_adamw_
from hotloop.graphs.shortcuts import takes_shortcuts

ALIGNMENT = 16  # values
# Torch's CUDA kernel gives each 65,536 values of a tensor one block, and takes 36 tensors in a launch.
# Pieces spread a small network over that many blocks.
_CUDA_PIECES = 36


class AdamGroup(NamedTuple):
    """Flat tensors for some of the parameters. Their rate is `lr` times `lr_factor`."""

    weights: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor
    lr: Tensor | None  # None leaves the group as it is
    lr_factor: float
    weight_decay: float


class AdamRule(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    max_norm: float  # infinite for no clipping
    clips_each_group: bool


def gradient_norm(flat: Tensor) -> Tensor:
    return flat.dot(flat).sqrt_() if takes_shortcuts(flat.device) else torch.linalg.vector_norm(flat)


def count_step(norm: Tensor, steps: Tensor, failures: Tensor, unless: Tensor | None) -> Tensor:
    """Whether the step is skipped: because the gradient is not finite, which is a failure, or by the flag."""
    failed = ~(norm < math.inf)  # true for NaN too
    is_skipped = failed if unless is None else failed | unless
    steps.add_(~is_skipped)
    failures.add_(failed)
    return is_skipped


def plain_adam_step(
    groups: Sequence[AdamGroup], rule: AdamRule, steps: Tensor, failures: Tensor, unless: Tensor | None, norm: Tensor
) -> None:
    """Write the whole gradient's norm into `norm`, count the step, and unless it is skipped, clip and take it."""
    norms = [gradient_norm(group.gradient) for group in groups]
    norm.copy_(norms[0] if len(norms) == 1 else gradient_norm(torch.stack(norms)))
    is_skipped = count_step(norm, steps, failures, unless).float()
    for group, own_norm in zip(groups, norms, strict=True):
        if group.lr is None:
            continue
        excess = ((own_norm if rule.clips_each_group else norm) / rule.max_norm).clamp_(min=1.0)
        weights, gradient, mean, square = map(_pieces, group[:4])
        (fused_adamw_ if group.weight_decay else fused_adam_)(
            weights,
            gradient,
            mean,
            square,
            [],
            [steps] * len(weights),
            lr=group.lr if group.lr_factor == 1 else group.lr * group.lr_factor,
            beta1=rule.beta1,
            beta2=rule.beta2,
            weight_decay=group.weight_decay,
            eps=rule.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=excess if rule.max_norm < math.inf else None,
            found_inf=is_skipped,
        )


def _pieces(flat: Tensor) -> list[Tensor]:
    if takes_shortcuts(flat.device):
        return [flat]
    return list(flat.split(ALIGNMENT * math.ceil(len(flat) / (_CUDA_PIECES * ALIGNMENT))))
