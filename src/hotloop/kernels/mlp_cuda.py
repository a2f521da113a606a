"""An MLP's whole forward pass, and its whole backward pass, each as one Triton kernel.

A program takes a few rows of one member through all the layers, so programs never wait for each other. A layer's
outputs are in registers, where its LayerNorm and activation are applied. The next layer reads them back through the
cache a slice at a time, since a whole matrix of weights would not fit in shared memory. Each program writes its own
part of the parameters' gradients, and torch adds those up, so the order of the sum is the same on every run.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.graphs.guard import opaque
from hotloop.kernels.mlp import Activation, Architecture, Norm, multiplications, parameter_shapes

WIDEST = 256  # of a layer whose outputs fit in a program's registers
MOST_MULTIPLICATIONS = 2**27  # beyond this, products take longer than launches, and cuBLAS does them best

RELU, TANH, ELU, SILU, GELU = (tl.constexpr(int(kind)) for kind in Activation)
NO_NORM, BEFORE_ACTIVATION, AFTER_ACTIVATION = (tl.constexpr(int(place)) for place in Norm)
SLICE = tl.constexpr(16)  # the least that `tl.dot` takes
GELU_SLOPE, GELU_CUBE = tl.constexpr(math.sqrt(8 / math.pi)), tl.constexpr(0.044715 * math.sqrt(8 / math.pi))


def suits_mlp(architecture: Architecture, rows: int) -> bool:
    return max(architecture.widths) <= WIDEST and rows * multiplications(architecture) <= MOST_MULTIPLICATIONS


def mlp_forward(
    architecture: Architecture, parameters: Sequence[Tensor], x: Tensor, saves: bool
) -> tuple[Tensor, Tensor | None]:
    outputs = x.new_empty((*x.shape[:-1], architecture.widths[-1]))
    saved = x.new_empty((*x.shape[:-1], _starts_in_saved(architecture)[-1]))
    _forward_pass(architecture, parameters, x, outputs, saved, saves)
    return outputs, saved if saves else None


def mlp_backward(
    architecture: Architecture,
    parameters: Sequence[Tensor],
    saved: Tensor,
    gradient: Tensor,
    for_inputs: bool,
    for_parameters: bool,
) -> tuple[Tensor | None, Sequence[Tensor] | None]:
    *leading, rows, _ = gradient.shape
    sizes, programs = [each.numel() for each in parameters], triton.cdiv(rows, _rows_of_a_program(architecture, rows))
    to_x = gradient.new_empty((*leading, rows, architecture.widths[0])) if for_inputs else None
    parts = gradient.new_empty(programs, sum(sizes)) if for_parameters else None
    scratch = gradient.new_empty((*leading, rows, max(architecture.widths)))
    _backward_pass(architecture, parameters, gradient, to_x, saved, parts, scratch)
    if parts is None:
        return to_x, None
    return to_x, [total.view_as(each) for total, each in zip(parts.sum(0).split(sizes), parameters, strict=True)]


@opaque
def _forward_pass(
    architecture: Architecture, parameters: Sequence[Tensor], x: Tensor, outputs: Tensor, saved: Tensor, saves: bool
) -> None:
    _launch(_forward, architecture, parameters, x, outputs, saved, saves, architecture.eps)


@opaque
def _backward_pass(
    architecture: Architecture,
    parameters: Sequence[Tensor],
    gradient: Tensor,
    to_x: Tensor | None,
    saved: Tensor,
    parts: Tensor | None,
    scratch: Tensor,
) -> None:
    starts = (0, *itertools.accumulate(map(math.prod, parameter_shapes(architecture).values())))
    _launch(_backward, architecture, parameters, gradient, to_x, saved, parts, scratch, scratch.shape[-1], starts)


def _launch(kernel: Any, architecture: Architecture, parameters: Sequence[Tensor], given: Tensor, *args: Any) -> None:
    widths, activation, norm, members = architecture
    rows, rows_of_a_program = given.shape[-2], _rows_of_a_program(architecture, given.shape[-2])
    with torch.cuda.device_of(given):
        kernel[(triton.cdiv(rows, rows_of_a_program), members or 1)](
            tuple(parameters),
            given,
            *(0, *given.stride())[-3:],
            rows,
            *args,
            WIDTHS=widths,
            PADDED=tuple(max(16, triton.next_power_of_2(width)) for width in widths),
            SAVED=_starts_in_saved(architecture),
            ACTIVATION=int(activation or 0),
            NORM=int(norm),
            INPUTS_FIRST=members is not None,
            PRECISION="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
            ROWS=rows_of_a_program,
            num_warps=8 if max(widths) > 128 else 4,
        )


def _rows_of_a_program(architecture: Architecture, rows: int) -> int:
    """Few, so that a small batch spreads over the card, until there are rows enough for every part of it."""
    return 64 if rows >= 8192 and max(architecture.widths) <= 64 else 16


@functools.cache
def _starts_in_saved(architecture: Architecture) -> tuple[int, ...]:
    """A row of `saved` holds the inputs, and then for each hidden layer its outputs and its activation's slopes, and
    with LayerNorm the normalised values and one inverse deviation. The last entry is the row's length.
    """
    inputs, *hidden, _ = architecture.widths
    return 0, *itertools.accumulate([inputs, *(3 * x + 1 if architecture.norm else 2 * x for x in hidden)])


@triton.jit
def _activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    """The value and the slope. A NaN stays NaN."""
    if ACTIVATION == RELU:
        value, slope = tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    elif ACTIVATION == TANH:
        value = tl.where(tl.abs(z) < 0.0625, z - z * z * z * (1 / 3 - z * z * (2 / 15)), 2 * tl.sigmoid(2 * z) - 1)
        slope = 1 - value * value
    elif ACTIVATION == ELU:
        value, slope = tl.where(z <= 0, tl.exp(z) - 1, z), tl.where(z <= 0, tl.exp(z), 1.0)
    elif ACTIVATION == SILU:
        gate = tl.sigmoid(z)
        value, slope = z * gate, gate * (1 + z * (1 - gate))
    else:
        gate = tl.sigmoid(z * (GELU_SLOPE + GELU_CUBE * z * z))
        value, slope = z * gate, gate + z * gate * (1 - gate) * (GELU_SLOPE + 3 * GELU_CUBE * z * z)
    return value, slope


@triton.jit
def _product(
    left: tl.tensor,
    is_row: tl.tensor,
    weight: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    DEPTH_FIRST: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """`left` points at rows of DEPTH values, and `weight` at [DEPTH, WIDTH] if DEPTH_FIRST, or else its transpose."""
    total, column = tl.zeros((ROWS, PADDED), tl.float32), tl.arange(0, PADDED)[None, :]
    for start in range(0, DEPTH, SLICE):
        k = start + tl.arange(0, SLICE)
        at = k[:, None] * WIDTH + column if DEPTH_FIRST else k[:, None] + column * DEPTH
        values = tl.load(left + k[None, :], is_row & (k[None, :] < DEPTH), 0.0)
        weights = tl.load(weight + at, (k[:, None] < DEPTH) & (column < WIDTH), 0.0)
        total = tl.dot(values, weights, total, input_precision=PRECISION)
    return total


@triton.jit
def _forward(
    parameters: tl.tuple,
    x: tl.tensor,
    member_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    rows: tl.int32,
    outputs: tl.tensor,
    saved: tl.tensor,
    SAVES: tl.constexpr,
    EPS: tl.constexpr,
    WIDTHS: tl.constexpr,
    PADDED: tl.constexpr,
    SAVED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NORM: tl.constexpr,
    INPUTS_FIRST: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(WIDTHS) - 2
    EACH: tl.constexpr = 2 if NORM == NO_NORM else 4  # parameters of a hidden layer
    member, row = tl.program_id(1).to(tl.int64), (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    is_row, own = row < rows, saved + (member * rows + row) * SAVED[LAST + 1]
    column = tl.arange(0, PADDED[0])[None, :]
    is_there = is_row & (column < WIDTHS[0])
    tl.store(
        own + column,
        tl.load(x + member * member_stride + row * row_stride + column * column_stride, is_there),
        is_there,
    )
    for i in tl.static_range(LAST + 1):
        tl.debug_barrier()  # other threads of this program wrote the layer's inputs
        weight = parameters[EACH * i] + member * WIDTHS[i] * WIDTHS[i + 1]
        y = _product(
            own + SAVED[i], is_row, weight, WIDTHS[i], WIDTHS[i + 1], PADDED[i + 1], INPUTS_FIRST, PRECISION, ROWS
        )
        column, width = tl.arange(0, PADDED[i + 1])[None, :], WIDTHS[i + 1]
        is_column, entry = column < width, member * width + column
        y += tl.load(parameters[EACH * i + 1] + entry, is_column, 0.0)
        is_there = is_row & is_column
        if i == LAST:
            tl.store(outputs + (member * rows + row) * width + column, y, is_there)
        else:
            kept = own + SAVED[i + 1]
            if NORM != BEFORE_ACTIVATION:
                y, slope = _activate(y, ACTIVATION)
            if NORM != NO_NORM:
                centered = tl.where(is_column, y - tl.sum(tl.where(is_column, y, 0.0), 1)[:, None] / width, 0.0)
                scale = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / width + EPS)
                if SAVES:
                    tl.store(kept + 2 * width + column, centered * scale, is_there)
                    tl.store(kept + 3 * width, scale, is_row)
                y = centered * scale * tl.load(parameters[EACH * i + 2] + entry, is_column, 0.0)
                y += tl.load(parameters[EACH * i + 3] + entry, is_column, 0.0)
            if NORM == BEFORE_ACTIVATION:
                y, slope = _activate(y, ACTIVATION)
            if SAVES:
                tl.store(kept + width + column, slope, is_there)
            tl.store(kept + column, y, is_there)


@triton.jit
def _through_activation(gradient: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """ReLU selects instead of multiplying, as torch's does, so that it stops an infinite gradient too."""
    return tl.where(slope == 0, 0.0, gradient) if ACTIVATION == RELU else gradient * slope


@triton.jit
def _backward(
    parameters: tl.tuple,
    gradient: tl.tensor,
    member_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    rows: tl.int32,
    to_x: tl.tensor,
    saved: tl.tensor,
    parts: tl.tensor,
    scratch: tl.tensor,
    SCRATCH: tl.constexpr,
    STARTS: tl.constexpr,
    WIDTHS: tl.constexpr,
    PADDED: tl.constexpr,
    SAVED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NORM: tl.constexpr,
    INPUTS_FIRST: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row of `parts` is one program's share of every parameter's gradient, and STARTS says where each begins."""
    LAST: tl.constexpr = len(WIDTHS) - 2
    EACH: tl.constexpr = 2 if NORM == NO_NORM else 4
    member, row = tl.program_id(1).to(tl.int64), (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    is_row, own = row < rows, saved + (member * rows + row) * SAVED[LAST + 1]
    own_scratch = scratch + (member * rows + row) * SCRATCH
    if parts is not None:
        part = parts + tl.program_id(0).to(tl.int64) * STARTS[len(STARTS) - 1]
    column = tl.arange(0, PADDED[LAST + 1])[None, :]
    given = gradient + member * member_stride + row * row_stride + column * column_stride
    g = tl.load(given, is_row & (column < WIDTHS[LAST + 1]), 0.0)
    for i in tl.static_range(LAST, -1, -1):
        column, width, inputs = tl.arange(0, PADDED[i + 1])[None, :], WIDTHS[i + 1], WIDTHS[i]
        is_column, entry = column < width, member * width + column
        is_there = is_row & is_column
        g = tl.where(is_there, g, 0.0)  # an infinite weight leaves NaN in the padding
        if i < LAST:
            kept = own + SAVED[i + 1]
            slope = tl.load(kept + width + column, is_there, 0.0)
            if NORM != AFTER_ACTIVATION:
                g = _through_activation(g, slope, ACTIVATION)
            if NORM != NO_NORM:
                normalized = tl.load(kept + 2 * width + column, is_there, 0.0)
                if parts is not None:
                    tl.store(part + STARTS[EACH * i + 2] + entry, tl.sum(g * normalized, 0)[None, :], is_column)
                    tl.store(part + STARTS[EACH * i + 3] + entry, tl.sum(g, 0)[None, :], is_column)
                g = tl.where(is_there, g * tl.load(parameters[EACH * i + 2] + entry, is_column, 0.0), 0.0)
                g -= (tl.sum(g, 1)[:, None] + normalized * tl.sum(g * normalized, 1)[:, None]) / width
                g = tl.where(is_there, g * tl.load(kept + 3 * width, is_row, 0.0), 0.0)
            if NORM == AFTER_ACTIVATION:
                g = _through_activation(g, slope, ACTIVATION)
        if parts is not None:
            tl.store(part + STARTS[EACH * i + 1] + entry, tl.sum(g, 0)[None, :], is_column)
            to_weight = part + STARTS[EACH * i] + member * inputs * width
            for start in range(0, WIDTHS[i], SLICE):
                k = start + tl.arange(0, SLICE)
                values = tl.load(own + SAVED[i] + k[None, :], is_row & (k[None, :] < inputs), 0.0)
                at = k[:, None] * width + column if INPUTS_FIRST else k[:, None] + column * inputs
                product = tl.dot(tl.trans(values), g, input_precision=PRECISION)
                tl.store(to_weight + at, product, (k[:, None] < inputs) & is_column)
        if i > 0 or to_x is not None:
            tl.debug_barrier()  # the last layer's gradient has been read
            tl.store(own_scratch + column, g, is_there)
            tl.debug_barrier()
            weight = parameters[EACH * i] + member * inputs * width
            g = _product(
                own_scratch, is_row, weight, WIDTHS[i + 1], WIDTHS[i], PADDED[i], not INPUTS_FIRST, PRECISION, ROWS
            )
    if to_x is not None:
        column = tl.arange(0, PADDED[0])[None, :]
        tl.store(to_x + (member * rows + row) * WIDTHS[0] + column, g, is_row & (column < WIDTHS[0]))
