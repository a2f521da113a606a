"""The ConvNet's layers in the forms that are quickest on a CPU. `ConvEncoder.forward` holds the reference."""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotloop.graphs.guard import opaque, runs_plainly
from hotloop.graphs.private import aten, has_hooks, onednn_linear
from hotloop.graphs.products import blas_lacks_wide_vectors
from hotloop.graphs.shortcuts import takes_eager_shortcuts
from hotloop.kernels import kernels_for, reference

_FEWEST_VALUES = 2**16  # in a batch of frames; with fewer, the extra calls cost more than they save
_FRAMES_FOR_A_THREAD, _VALUES_FOR_A_THREAD = 32, 2**20  # the larger makes a piece, whose layers stay in the cache
_MOST_CHANNELS = 16  # of frames that Numba converts
_MOST_THREADS = 4  # Numba's ELU has one thread, and does the work of about five of torch's
_FEWEST_ROWS, _FEWEST_INPUTS = 4, 1024  # of a linear layer, for oneDNN's product to beat MKL's


def covers(frames: Tensor, convs: Sequence[Any], linear: Any) -> bool:
    """Whether `encode` may stand in for these layers. Whatever traces, casts or hooks them needs the plain ones."""
    if not runs_plainly() or type(frames) is not Tensor or not takes_eager_shortcuts(frames.device):
        return False
    if frames.numel() < _FEWEST_VALUES or frames.dim() != 4:
        return False
    are_plain = type(linear) is nn.Linear and all(type(conv) is nn.Conv2d for conv in convs)
    if not are_plain or any(map(has_hooks, (*convs, linear))):
        return False
    return linear.weight.dtype == torch.float32 and _loops() is not None


def encode(frames: Tensor, convs: Sequence[nn.Conv2d], linear: nn.Linear) -> Tensor:
    """Unpadded convolutions and a linear layer, each with ELU, of frames that are uint8 or floats in 0..1."""
    height, width = _pixels_in_use(frames, convs)

    def convolved(piece: Tensor) -> Tensor:
        x = _as_input(piece, height, width)
        for conv in convs:
            x = _elu(conv(x))
        return x.flatten(1)

    rows = max(_FRAMES_FOR_A_THREAD, _VALUES_FOR_A_THREAD // math.prod(frames.shape[1:])) * torch.get_num_threads()
    x = convolved(frames) if len(frames) <= rows else torch.cat([convolved(piece) for piece in frames.split(rows)])
    by_onednn = len(x) >= _FEWEST_ROWS and x.shape[1] >= _FEWEST_INPUTS and blas_lacks_wide_vectors()
    return _elu(_linear(x, linear.weight, linear.bias) if by_onednn else linear(x))


def _pixels_in_use(frames: Tensor, convs: Sequence[nn.Conv2d]) -> tuple[int, int]:
    """A stride that does not divide a side leaves its end unread, so the layers before need not compute that."""
    sides = []
    for axis, side in enumerate(frames.shape[2:]):
        for conv in convs:
            side = (side - conv.kernel_size[axis]) // conv.stride[axis] + 1
        for conv in reversed(convs):
            side = (side - 1) * conv.stride[axis] + conv.kernel_size[axis]
        sides.append(side)
    return sides[0], sides[1]


def _elu(x: Tensor) -> Tensor:
    """In place, on a layer's fresh output."""
    if torch.get_num_threads() > _MOST_THREADS:
        return functional.elu_(x)
    if x.requires_grad:
        return _Elu.apply(x)
    _elu_kernel(x)
    return x


class _Elu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _elu_kernel(x.detach())
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return aten.elu_backward(gradient, 1, 1, 1, True, *ctx.saved_tensors)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias)
    # oneDNN repacks its second operand on every call, so that had better be the small one.
    return onednn_linear(weight, x).T.contiguous().add_(bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _linear(x, weight, bias)  # gradients are off in here

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        product = functional.linear if torch.is_grad_enabled() else onednn_linear  # which has no derivative
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if wants_x else None,
            product(gradient.T, x.T) if wants_weight else None,
            gradient.sum(0) if wants_bias else None,
        )


def _as_input(frames: Tensor, height: int, width: int) -> Tensor:
    """The top left of the frames, in 0..1, with the channels last in memory."""
    if frames.dtype != torch.uint8 or frames.shape[1] > _MOST_CHANNELS or not frames.is_contiguous():
        x = frames[:, :, :height, :width].contiguous(memory_format=torch.channels_last)
        return x.float().div_(255) if x.dtype == torch.uint8 else x
    out = torch.empty(len(frames), height, width, frames.shape[1], dtype=torch.float32, device=frames.device)
    _scale_kernel(frames, out)
    return out.permute(0, 3, 1, 2)


@opaque
def _scale_kernel(frames: Tensor, out: Tensor) -> None:
    _loops().interleave_and_scale(frames.numpy(), out.numpy().reshape(*out.shape[:2], -1), (0,) * frames.shape[1])


@opaque
def _elu_kernel(x: Tensor) -> None:
    _loops().elu_in_place(x.numpy().ravel("K"))  # a view, since a fresh output has no gaps


@functools.cache
def _loops() -> Any:
    """Numba is slow to import, so it waits for the first image. None if it does not work, which has been reported."""
    has_numba = kernels_for(torch.device("cpu")) is not reference
    return importlib.import_module("hotloop.kernels.image_loops") if has_numba else None
