"""Multi-layer perceptrons, alone and as ensembles, and the heads that a user's factory makes in their place."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from hotloop.errors import SettingError
from hotloop.kernels.fused import mlp
from hotloop.kernels.mlp import Architecture, Norm, known_activation, parameter_shapes
from hotloop.nets.precision import Network, reduced_precision
from hotloop.nets.sizes import require_room_for_layers

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)
HeadFactory: TypeAlias = Callable[[int, int], nn.Module]  # from the numbers of inputs and of outputs


class Layers(Network):
    """A network whose layers `kernels/` runs: as one fused kernel where that is quicker, and otherwise by torch."""

    activation: Callable[[Tensor], Tensor]

    @property
    def architecture(self) -> Architecture:
        raise NotImplementedError

    @reduced_precision
    def forward(self, x: Tensor) -> Tensor:
        architecture, own = self.architecture, self._parameters
        # One that torch has parametrised or pruned is an attribute instead, which is slower to find.
        parameters: Any = [own[name] if name in own else getattr(self, name) for name in parameter_shapes(architecture)]
        return mlp(architecture, self.activation, parameters, x)


class MLP(Layers):
    """A multi-layer perceptron from `[..., inputs]` to `[..., outputs]`, which runs as a fused kernel where it can.

    The parameters are `weight0`, `bias0`, `weight1` and so on, with `norm_weight0` and `norm_bias0` for LayerNorm. The
    layers are not submodules, because at these sizes calling a module costs as much as its work.

    Args:
        inputs: The number of input features.
        hidden: The width of each hidden layer. With none, the network is linear.
        outputs: The number of outputs. The last layer has no activation.
        activation: A function of a tensor, applied in each hidden layer. It may work in place.
        layer_norm: Whether each hidden layer has a LayerNorm before its activation.
        output_gain: If given, the weights start orthogonal and the biases at 0, with this gain for the last layer and
            the square root of 2 for the others. None initialises them as `torch.nn.Linear` does.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        activation: Callable[[Tensor], Tensor] = torch.relu_,
        layer_norm: bool = False,
        output_gain: float | None = None,
    ) -> None:
        super().__init__()
        self.widths = [int(width) for width in (inputs, *hidden, outputs)]
        require_room_for_layers(self.widths)
        self.activation, self.layer_norm = activation, layer_norm
        for i, (before, after) in enumerate(pairwise(self.widths)):
            layer, is_hidden = nn.Linear(before, after), i < len(hidden)
            if output_gain is not None:
                orthogonal(layer, math.sqrt(2) if is_hidden else output_gain)
            for name, parameter in layer.named_parameters():
                self.register_parameter(f"{name}{i}", parameter)
            if layer_norm and is_hidden:
                self.register_parameter(f"norm_weight{i}", nn.Parameter(torch.ones(after)))
                self.register_parameter(f"norm_bias{i}", nn.Parameter(torch.zeros(after)))

    @property
    def architecture(self) -> Architecture:
        norm = Norm.BEFORE_ACTIVATION if self.layer_norm else Norm.NONE
        return Architecture(tuple(self.widths), known_activation(self.activation), norm)

    def extra_repr(self) -> str:
        return f"widths={self.widths}, layer_norm={self.layer_norm}"


class EnsembleMLP(Layers):
    """Several independent MLPs that run as one, such as SAC's critics. The weights start Xavier-uniform.

    It takes `[rows, inputs]`, which every member reads, or `[members, rows, inputs]`. It gives `[members, rows,
    outputs]`.

    Args:
        members: How many MLPs there are.
        inputs: The number of input features of each.
        hidden: The width of each hidden layer.
        outputs: The number of outputs of each.
        activation: A function of a tensor, applied in each hidden layer. It may work in place.
        layer_norm: Whether each hidden layer has a LayerNorm.
        norm_first: Whether that LayerNorm comes before the activation, as in `MLP`. Otherwise it comes after, as in the
            critics of flow Q-learning.
    """

    def __init__(
        self,
        members: int,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        activation: Callable[[Tensor], Tensor] = torch.relu_,
        layer_norm: bool = False,
        norm_first: bool = False,
    ) -> None:
        super().__init__()
        self.members, self.widths = members, [int(width) for width in (inputs, *hidden, outputs)]
        require_room_for_layers(self.widths, members)
        self.activation, self.layer_norm, self.norm_first = activation, layer_norm, norm_first
        for i, (before, after) in enumerate(pairwise(self.widths)):
            bound = (6 / (before + after)) ** 0.5
            layer = {"weight": torch.empty(members, before, after).uniform_(-bound, bound)}
            layer["bias"] = torch.zeros(members, 1, after)
            if layer_norm and i < len(hidden):
                layer |= {"norm_weight": torch.ones(members, 1, after), "norm_bias": torch.zeros(members, 1, after)}
            for name, values in layer.items():
                self.register_parameter(f"{name}{i}", nn.Parameter(values))

    @property
    def architecture(self) -> Architecture:
        place = Norm.BEFORE_ACTIVATION if self.norm_first else Norm.AFTER_ACTIVATION
        activation = known_activation(self.activation)
        return Architecture(tuple(self.widths), activation, place if self.layer_norm else Norm.NONE, self.members)

    def extra_repr(self) -> str:
        return f"members={self.members}, widths={self.widths}, layer_norm={self.layer_norm}"


class CustomHead(Network):
    """What a user's factory makes, in the place of an `MLP`. `setting` names the factory in an error."""

    def __init__(self, factory: HeadFactory, inputs: int, outputs: int, setting: str) -> None:
        super().__init__()
        module = None if isinstance(factory, nn.Module) else factory(inputs, outputs)
        if not isinstance(module, nn.Module):
            raise SettingError(f"{setting} must be a function from (inputs, outputs) to a torch.nn.Module.")
        self.module = module.cpu()
        with torch.no_grad():
            found = getattr(self.eval()(torch.zeros(2, inputs)), "shape", "no tensor")
        if found != (2, outputs):
            raise SettingError(f"{setting} must map [rows, {inputs}] to [rows, {outputs}], but 2 rows gave {found}.")

    @reduced_precision
    def forward(self, x: Tensor) -> Tensor:
        return self.module(x)


class CustomEnsemble(nn.ModuleList):
    """The same in the place of an `EnsembleMLP`: the factory is called once for each member."""

    def __init__(self, factory: HeadFactory, members: int, inputs: int, outputs: int, setting: str) -> None:
        super().__init__(CustomHead(factory, inputs, outputs, setting) for _ in range(members))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(rows) for member, rows in zip(self, x.expand(len(self), -1, -1), strict=True)])


def orthogonal(layer: Layer, gain: float = 1.0) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
