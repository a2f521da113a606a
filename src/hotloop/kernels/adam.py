"""Adam's step and the gradient's norm, on torch's fused kernels. The reference is `torch.optim.AdamW`."""

import math

import torch
from torch import Tensor

from hotloop.graphs.private import fused_adam_, fused_adamw_
from hotloop.graphs.shortcuts import takes_shortcuts

ALIGNMENT = 16  # values
# The CUDA kernel gives each 65,536 values of a tensor one block, and takes 36 tensors in a launch.
# Pieces spread a small network over that many blocks.
_CUDA_PIECES = 36


def split_for_adam(flat: Tensor) -> list[Tensor]:
    pieces = 1 if takes_shortcuts(flat.device) else _CUDA_PIECES
    return list(flat.split(ALIGNMENT * math.ceil(len(flat) / (pieces * ALIGNMENT))))


def gradient_norm(flat: Tensor) -> Tensor:
    return flat.dot(flat).sqrt_() if takes_shortcuts(flat.device) else torch.linalg.vector_norm(flat)


def adam_step(
    pieces: list[list[Tensor]],
    steps: Tensor,
    lr: Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    divisor: Tensor | None,
    skip: Tensor,
) -> None:
    """`pieces` holds the weights, the gradient, the mean and the square, each as `split_for_adam` gave it."""
    weights, gradient, mean, square = pieces
    (fused_adamw_ if weight_decay else fused_adam_)(
        weights,
        gradient,
        mean,
        square,
        [],
        [steps] * len(weights),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
        found_inf=skip.float(),
    )
