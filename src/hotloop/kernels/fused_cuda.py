"""The fused kernels in Triton: Adam's step and advantages here, and the MLP in a file of its own."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.graphs.guard import opaque
from hotloop.kernels import mlp_cuda
from hotloop.kernels.adam import AdamGroup, AdamRule

NAME = "Triton"
INFINITY = tl.constexpr(float("inf"))
VALUES = tl.constexpr(1024)  # that a program takes at a time
PARTS = tl.constexpr(128)  # programs that share a group's sum of squares
LANES = tl.constexpr(128)  # environments of one program

suits_mlp, mlp_forward, mlp_backward = mlp_cuda.suits_mlp, mlp_cuda.mlp_forward, mlp_cuda.mlp_backward


def suits_adam(size: int) -> bool:
    return size < 2**31


def adam_step(
    groups: Sequence[AdamGroup], rule: AdamRule, steps: Tensor, failures: Tensor, unless: Tensor | None, norm: Tensor
) -> None:
    """Two launches, since no weight can move before the whole gradient has been seen."""
    sums = steps.new_empty(len(groups) * PARTS.value + 1)
    _launch_squares([group.gradient for group in groups], steps, sums)
    _launch_step(groups, rule, steps, failures, unless, norm, sums)


@opaque
def _launch_squares(gradients: Sequence[Tensor], steps: Tensor, sums: Tensor) -> None:
    with torch.cuda.device_of(steps):
        _squares[(PARTS.value,)](tuple(gradients), steps, sums, tuple(map(len, gradients)))


@opaque
def _launch_step(
    groups: Sequence[AdamGroup],
    rule: AdamRule,
    steps: Tensor,
    failures: Tensor,
    unless: Tensor | None,
    norm: Tensor,
    sums: Tensor,
) -> None:
    tensors = tuple((*group[:4], steps if group.lr is None else group.lr) for group in groups)
    numbers = tuple((float(group.lr_factor), float(group.weight_decay)) for group in groups)
    sizes = tuple(0 if group.lr is None else len(group.weights) for group in groups)
    # The rates go in as they are used, since 1 - beta2 would lose digits in float32.
    rates = 1.0 - rule.beta1, 1.0 - rule.beta2, float(rule.eps), 1.0 / rule.max_norm
    with torch.cuda.device_of(steps):
        grid = (max(1, triton.cdiv(max(sizes), VALUES.value)),)
        _step[grid](tensors, numbers, steps, failures, unless, norm, sums, *rates, rule.clips_each_group, sizes)


@opaque
def advantages(result: Tensor, steps: Sequence[Tensor], gamma: float, lam: float) -> None:
    length, lanes = result.shape
    with torch.cuda.device_of(result):
        _advantages[(triton.cdiv(lanes, LANES.value),)](result, *steps, float(gamma), float(gamma * lam), lanes, length)


@triton.jit
def _squares(gradients: tl.tuple, steps: tl.tensor, sums: tl.tensor, SIZES: tl.constexpr) -> None:
    """The count of steps goes last in `sums`, so that the next launch can read it there while it writes the new one."""
    part = tl.program_id(0)
    for g in tl.static_range(len(SIZES)):
        total = tl.zeros((VALUES,), tl.float32)
        for start in range(0, SIZES[g], PARTS * VALUES):
            at = start + part.to(tl.int64) * VALUES + tl.arange(0, VALUES)
            gradient = tl.load(gradients[g] + at, at < SIZES[g], 0.0)
            total += gradient * gradient
        tl.store(sums + g * PARTS + part, tl.sum(total))
    tl.store(sums + len(SIZES) * PARTS, tl.load(steps), part == 0)


@triton.jit
def _correction(rate: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """1 - beta ** steps, where the rate is 1 - beta."""
    return (1 - tl.exp(steps.to(tl.float64) * tl.log(1 - tl.cast(rate, tl.float64)))).to(tl.float32)


@triton.jit
def _step(
    tensors: tl.tuple,
    numbers: tl.tuple,
    steps: tl.tensor,
    failures: tl.tensor,
    unless: tl.tensor,
    norm: tl.tensor,
    sums: tl.tensor,
    mean_rate: tl.float32,
    square_rate: tl.float32,
    eps: tl.float32,
    inverse_max_norm: tl.float32,
    CLIPS_EACH_GROUP: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """Every program works the norm out for itself, and takes the same stretch of each group."""
    squares = tl.zeros((PARTS,), tl.float32)
    for g in tl.static_range(len(SIZES)):
        squares += tl.load(sums + g * PARTS + tl.arange(0, PARTS))
    whole_norm, count = tl.sqrt(tl.sum(squares)), tl.load(sums + len(SIZES) * PARTS) + 1
    is_finite = whole_norm < INFINITY
    is_taken = is_finite
    if unless is not None:
        is_taken &= tl.load(unless) == 0
    is_first = tl.program_id(0) == 0
    tl.store(norm, whole_norm, is_first)
    tl.store(steps, count, is_first & is_taken)
    tl.atomic_add(failures, 1, is_first & (is_finite == 0))

    mean_correction, square_correction = _correction(mean_rate, count), _correction(square_rate, count)
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    for g in tl.static_range(len(SIZES)):
        weights, gradients, means, squared, rate = tensors[g]
        lr_factor, weight_decay = numbers[g]
        moves, lr, own_norm = at < tl.where(is_taken, SIZES[g], 0), tl.load(rate) * lr_factor, whole_norm
        if CLIPS_EACH_GROUP:
            own_norm = tl.sqrt(tl.sum(tl.load(sums + g * PARTS + tl.arange(0, PARTS))))
        gradient = tl.load(gradients + at, moves, 0.0) / tl.maximum(own_norm * inverse_max_norm, 1.0)
        mean, square = tl.load(means + at, moves, 0.0), tl.load(squared + at, moves, 0.0)
        mean += mean_rate * (gradient - mean)
        square += square_rate * (gradient * gradient - square)
        direction = mean / mean_correction / (tl.sqrt(square / square_correction) + eps)
        tl.store(weights + at, tl.load(weights + at, moves, 0.0) * (1 - lr * weight_decay) - lr * direction, moves)
        tl.store(means + at, mean, moves)
        tl.store(squared + at, square, moves)


@triton.jit
def _advantages(
    result: tl.tensor,
    reward: tl.tensor,
    value: tl.tensor,
    next_value: tl.tensor,
    terminated: tl.tensor,
    ended: tl.tensor,
    gamma: tl.float32,
    carried: tl.float32,
    lanes: tl.int32,
    LENGTH: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    is_lane, advantage = lane < lanes, tl.zeros((LANES,), tl.float32)
    for step in range(LENGTH):
        at = tl.cast(LENGTH - 1 - step, tl.int64) * lanes + lane
        future = tl.where(tl.load(terminated + at, is_lane, 0) != 0, 0.0, tl.load(next_value + at, is_lane, 0.0))
        error = tl.load(reward + at, is_lane, 0.0) + gamma * future - tl.load(value + at, is_lane, 0.0)
        weight = tl.where(tl.load(ended + at, is_lane, 0) != 0, 0.0, carried)
        advantage = error + tl.where(weight > 0, weight * advantage, 0.0)
        tl.store(result + at, advantage, is_lane)
