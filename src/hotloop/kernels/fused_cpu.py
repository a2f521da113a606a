"""The fused kernels on a CPU. Each call is packed into the struct that its C++ file declares."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hotloop.errors import CompileError
from hotloop.graphs.native import compiler
from hotloop.graphs.native.compiler import Call, native_kernel
from hotloop.graphs.native.lowering import MULTIPLICATIONS_FOR_ONE_CORE
from hotloop.kernels.adam import AdamGroup, AdamRule
from hotloop.kernels.mlp import MOST_LAYERS, Activation, Architecture, Norm, multiplications

NAME = "C++"
WIDEST = 512  # of a layer whose weights and block of activations stay in a core's cache
_BLOCK = 64  # rows, as in mlp.cpp
# The kernels use one core. For an optimiser beyond this size, torch is quicker if it has several.
_VALUES_FOR_ONE_CORE = 2**19

if compiler.vector_instructions() is None:
    raise CompileError("The processor has neither AVX2 nor NEON, or ATEN_CPU_CAPABILITY has turned them off.")
_library = compiler.load("".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.cpp"))))


def suits_mlp(architecture: Architecture, rows: int) -> bool:
    is_small = rows * multiplications(architecture) <= MULTIPLICATIONS_FOR_ONE_CORE
    return max(architecture.widths) <= WIDEST and (is_small or torch.get_num_threads() == 1)


def suits_adam(size: int) -> bool:
    return size <= _VALUES_FOR_ONE_CORE or torch.get_num_threads() == 1


def mlp_forward(
    architecture: Architecture, parameters: Sequence[Tensor], x: Tensor, saves: bool
) -> tuple[Tensor, Tensor | None]:
    *members, rows, _ = x.shape
    outputs = x.new_empty((*members, rows, architecture.widths[-1]))
    saved = x.new_empty((*members, rows + -rows % _BLOCK, _saved_width(architecture))) if saves else None
    _mlp_forward(architecture, parameters, x, outputs, saved)
    return outputs, saved


def mlp_backward(
    architecture: Architecture,
    parameters: Sequence[Tensor],
    saved: Tensor,
    gradient: Tensor,
    for_inputs: bool,
    for_parameters: bool,
) -> tuple[Tensor | None, Sequence[Tensor] | None]:
    to_x = gradient.new_empty((*gradient.shape[:-1], architecture.widths[0])) if for_inputs else None
    to_parameters = [torch.empty_like(each) for each in parameters] if for_parameters else None
    _mlp_backward(architecture, parameters, gradient, to_x, saved, to_parameters or ())
    return to_x, to_parameters


@native_kernel
def _mlp_forward(
    architecture: Architecture, parameters: Sequence[Tensor], x: Tensor, outputs: Tensor, saved: Tensor | None
) -> Call:
    return Call(_library.mlp_forward, _pass(architecture, parameters, x, outputs, saved, ()))


@native_kernel
def _mlp_backward(
    architecture: Architecture,
    parameters: Sequence[Tensor],
    gradient: Tensor,
    to_x: Tensor | None,
    saved: Tensor,
    to_parameters: Sequence[Tensor],
) -> Call:
    return Call(_library.mlp_backward, _pass(architecture, parameters, gradient, to_x, saved, to_parameters))


def _pass(
    architecture: Architecture,
    parameters: Sequence[Tensor],
    given: Tensor,
    result: Tensor | None,
    saved: Tensor | None,
    gradients: Sequence[Tensor],
) -> bytes:
    member_stride, row_stride, column_stride = (0, *given.stride())[-3:]
    words = [given.shape[-2], given.data_ptr(), row_stride, column_stride, member_stride]
    words += _address(result), _address(saved), bool(gradients)
    words += map(Tensor.data_ptr, (*parameters, *gradients))
    return _packed_architecture(architecture) + struct.pack(f"{len(words)}q", *words)


@functools.cache
def _packed_architecture(architecture: Architecture) -> bytes:
    widths, activation, norm, members = architecture
    kind = struct.pack("4qd", members or 1, len(widths) - 1, activation, norm, architecture.eps)
    unused = [0] * (MOST_LAYERS + 1 - len(widths))
    return kind + struct.pack(f"{MOST_LAYERS + 3}q", members is not None, _saved_width(architecture), *widths, *unused)


@functools.cache
def _saved_width(architecture: Architecture) -> int:
    """The floats for each row that `saved_of` in mlp.cpp hands out."""
    (inputs, *hidden, _), activation, norm, _ = architecture
    keeps_slope = norm == Norm.AFTER_ACTIVATION or activation not in (Activation.RELU, Activation.TANH)
    return inputs + sum(width + (width if keeps_slope else 0) + (width + 1 if norm else 0) for width in hidden)


@native_kernel
def adam_step(
    groups: Sequence[AdamGroup], rule: AdamRule, steps: Tensor, failures: Tensor, unless: Tensor | None, norm: Tensor
) -> Call:
    packed = struct.pack("4q4d2q", *map(_address, (steps, norm, failures, unless)), *rule, len(groups))
    for group in groups:
        packed += struct.pack("6q2d", *map(_address, group[:5]), group.weights.numel(), *group[5:])
    return Call(_library.adam_step, packed)


@native_kernel
def advantages(result: Tensor, steps: Sequence[Tensor], gamma: float, lam: float) -> Call:
    return Call(_library.advantages, struct.pack("8q2d", *map(_address, (result, *steps)), *result.shape, gamma, lam))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
