"""An MLP in plain torch, which is the reference, and as one fused kernel for each pass, joined to autograd."""

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from hotloop.graphs.private import backward_pass_wants, is_ordinary
from hotloop.kernels.shortcuts import gelu

MOST_LAYERS = 8


class Activation(IntEnum):
    """Those that the kernels know."""

    RELU, TANH, ELU, SILU, GELU = range(5)


class Norm(IntEnum):
    """Where a hidden layer has its LayerNorm."""

    NONE, BEFORE_ACTIVATION, AFTER_ACTIVATION = range(3)


FUNCTIONS: dict[Activation, tuple[Callable[[Tensor], Tensor], ...]] = {
    Activation.RELU: (torch.relu, torch.relu_, functional.relu),
    Activation.TANH: (torch.tanh, torch.tanh_, functional.tanh),
    Activation.ELU: (functional.elu, functional.elu_),
    Activation.SILU: (functional.silu,),
    Activation.GELU: (gelu,),
}
_ACTIVATION_BY_ID = {id(function): kind for kind, functions in FUNCTIONS.items() for function in functions}


def known_activation(function: Callable[[Tensor], Tensor]) -> Activation | None:
    """None under `torch.compile`, which runs the network on plain torch, and in torch 2.11 cannot trace `id`."""
    return None if torch.compiler.is_dynamo_compiling() else _ACTIVATION_BY_ID.get(id(function))


class Architecture(NamedTuple):
    """Parameters come layer by layer: the weight, the bias, and LayerNorm's weight and bias if it has one.

    A single network's weights are [outputs, inputs]. An ensemble's are [members, inputs, outputs], and its other
    parameters are [members, 1, outputs].
    """

    widths: tuple[int, ...]  # from the inputs to the outputs
    activation: Activation | None  # None for one that the kernels lack
    norm: Norm = Norm.NONE
    members: int | None = None  # None for a single network

    @property
    def eps(self) -> float:
        return 1e-5 if self.members is None else 1e-6


@functools.cache
def parameter_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """By name, in order."""
    widths, _, norm, members = architecture
    shapes: dict[str, tuple[int, ...]] = {}
    for i, (inputs, outputs) in enumerate(pairwise(widths)):
        shapes[f"weight{i}"] = (outputs, inputs) if members is None else (members, inputs, outputs)
        for name in ("bias", "norm_weight", "norm_bias") if norm and i < len(widths) - 2 else ("bias",):
            shapes[f"{name}{i}"] = (outputs,) if members is None else (members, 1, outputs)
    return shapes


@functools.cache
def multiplications(architecture: Architecture) -> int:
    """For each row of a forward pass."""
    return (architecture.members or 1) * sum(inputs * outputs for inputs, outputs in pairwise(architecture.widths))


def plain_mlp(
    architecture: Architecture, activation: Callable[[Tensor], Tensor], parameters: Sequence[Tensor], x: Tensor
) -> Tensor:
    widths, _, norm, members = architecture
    remaining = iter(parameters)

    def linear(x: Tensor) -> Tensor:
        weight, bias = next(remaining), next(remaining)
        return functional.linear(x, weight, bias) if members is None else torch.baddbmm(bias, x, weight)

    def layer_norm(x: Tensor) -> Tensor:
        weight, bias = next(remaining), next(remaining)
        if members is None:
            return torch.layer_norm(x, x.shape[-1:], weight, bias, architecture.eps)
        return torch.addcmul(bias, torch.layer_norm(x, x.shape[-1:], eps=architecture.eps), weight)

    if members is not None:
        x = x.expand(members, -1, -1)
    for _ in widths[2:]:
        x = linear(x)
        x = activation(layer_norm(x) if norm == Norm.BEFORE_ACTIVATION else x)
        x = layer_norm(x) if norm == Norm.AFTER_ACTIVATION else x
    return linear(x)


class MLPKernels(Protocol):
    """Inputs, outputs and their gradients are [rows, width], or for an ensemble [members, rows, width]."""

    def suits_mlp(self, architecture: Architecture, rows: int) -> bool:
        """Whether the fused kernels are the quicker way."""

    def mlp_forward(
        self, architecture: Architecture, parameters: Sequence[Tensor], x: Tensor, saves: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs and, if it `saves`, all that the backward pass needs besides the parameters."""

    def mlp_backward(
        self,
        architecture: Architecture,
        parameters: Sequence[Tensor],
        saved: Tensor,
        gradient: Tensor,
        for_inputs: bool,
        for_parameters: bool,
    ) -> tuple[Tensor | None, Sequence[Tensor] | None]:
        """The gradients that were asked for."""


def fused_mlp(kernels: MLPKernels, architecture: Architecture, parameters: Sequence[Tensor], x: Tensor) -> Tensor:
    if architecture.members is not None:
        x = x.expand(architecture.members, -1, -1)
    elif x.dim() != 2:
        rows = fused_mlp(kernels, architecture, parameters, x.reshape(-1, x.shape[-1]))
        return rows.reshape(*x.shape[:-1], -1)
    if torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in parameters)):
        return _FusedMLP.apply((kernels, architecture), x, *parameters)
    return kernels.mlp_forward(architecture, parameters, x, False)[0]


class _FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[MLPKernels, Architecture], x: Tensor, *parameters: Tensor) -> Tensor:
        kernels, architecture = ctx.how = how
        outputs, saved = kernels.mlp_forward(architecture, parameters, x, True)
        ctx.save_for_backward(saved, x, *parameters)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, architecture), (saved, x, *parameters) = ctx.how, ctx.saved_tensors
        if torch.is_grad_enabled() or not is_ordinary(gradient):  # for second derivatives, or batches of gradients
            return None, *_plain_gradients(architecture, [x, *parameters], gradient)
        # The kernels trust the layout, which a hook on saved tensors may have changed.
        saved, parameters = saved.contiguous(), [each.contiguous() for each in parameters]
        # A critic that only passes an actor's gradient on has no need of its own.
        for_inputs = ctx.needs_input_grad[1]
        for_parameters = not for_inputs or any(backward_pass_wants(node) for node, _ in ctx.next_functions[1:])
        to_x, to_parameters = kernels.mlp_backward(
            architecture, parameters, saved, gradient, for_inputs, for_parameters
        )
        return None, to_x, *(to_parameters or [None] * len(parameters))


def _plain_gradients(architecture: Architecture, inputs: list[Tensor], gradient: Tensor) -> list[Tensor | None]:
    assert architecture.activation is not None
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # New views, or a parameter that x also depends on would get that part of its gradient twice.
        x, *parameters = inputs = [each.view_as(each) for each in inputs]
        outputs = plain_mlp(architecture, FUNCTIONS[architecture.activation][0], parameters, x)
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=differentiable))
    return [next(found) if each.requires_grad else None for each in inputs]
