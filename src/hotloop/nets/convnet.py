"""The ConvNet for ViZDoom, which is also the default encoder of any image."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotloop.errors import SpaceError
from hotloop.kernels import convnet
from hotloop.nets.mlp import orthogonal
from hotloop.settings import require_count
from hotloop.spaces.images import SMALLEST_IMAGE

DOOM_FRAME = (3, 72, 128)
CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (128, 3, 2))  # channels, kernel size, stride
FEATURES = 512


class LayerSpec(NamedTuple):
    """One layer of a `ConvNetPolicy` as plain data, from which another framework can rebuild it.

    Args:
        name: One of "conv1", "conv2", "conv3", "features" and "logits".
        kind: Whether the layer is a convolution or linear. A linear layer reads its input flattened by channel, then
            row, then column.
        input_shape: The shape of one input, without a batch axis.
        output_shape: The shape of one output, without a batch axis.
        weight: A copy of the weights: `[out_channels, in_channels, kernel_size, kernel_size]` for a convolution, and
            `[outputs, inputs]` for a linear layer.
        bias: A copy of the bias, with one value for each output channel or output.
        activation: The activation after the layer. None means that there is none.
        kernel_size: The side of a convolution's square kernel. None for a linear layer.
        stride: The stride of a convolution. None for a linear layer.
        padding: The padding of a convolution, which is always 0.
    """

    name: str
    kind: Literal["conv", "linear"]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    weight: Tensor
    bias: Tensor
    activation: Literal["elu"] | None
    kernel_size: int | None = None
    stride: int | None = None
    padding: int = 0


def scale_pixels(frames: Tensor) -> Tensor:
    """uint8 to 0..1. Floats pass unchanged."""
    return frames.float().div_(255) if frames.dtype == torch.uint8 else frames


class ConvEncoder(nn.Module):
    """The default encoder of images: three unpadded convolutions and a linear layer, each followed by an ELU.

    It maps `[batch, channels, height, width]`, as uint8 or as floats from 0 to 1, to `[batch, 512]`.

    Args:
        shape: The shape of one image, `(channels, height, width)`. Each side needs at least 36 pixels.
        name: What to call the image in the error that says that it is too small.
    """

    def __init__(self, shape: tuple[int, ...] = DOOM_FRAME, name: str = "The image") -> None:
        super().__init__()
        if min(shape[1:]) < SMALLEST_IMAGE:
            raise SpaceError(
                f"{name} is {shape[1]} x {shape[2]}, too small for the ConvNet, which needs {SMALLEST_IMAGE} x "
                f"{SMALLEST_IMAGE}. Enlarge or flatten it with a wrapper, or pass your own encoder=."
            )
        self.shapes = [tuple(shape)]
        self.convs = nn.ModuleList()
        for channels, kernel, stride in CONVOLUTIONS:
            before, *sides = self.shapes[-1]
            self.convs.append(orthogonal(nn.Conv2d(before, channels, kernel, stride)))
            self.shapes.append((channels, *((side - kernel) // stride + 1 for side in sides)))
        self.linear = orthogonal(nn.Linear(math.prod(self.shapes[-1]), FEATURES))
        # oneDNN and cuDNN both work with channels last in memory, and convert anything else on every call.
        self.convs.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        convs: list[Any] = list(self.convs)
        if convnet.covers(frames, convs, self.linear):
            return convnet.encode(frames, convs, self.linear)
        x = scale_pixels(frames.contiguous(memory_format=torch.channels_last))
        for conv in convs:
            x = functional.elu(conv(x), inplace=True)
        return functional.elu(self.linear(x.flatten(1)), inplace=True)


class ConvNetPolicy(nn.Module):
    """A `ConvEncoder` with two linear heads, one for the logits of the actions and one for the value.

    Args:
        num_actions: How many discrete actions there are.
        frame_shape: The shape of one frame, `(channels, height, width)`. The default is that of the Doom tasks.
    """

    def __init__(self, num_actions: int, *, frame_shape: tuple[int, int, int] = DOOM_FRAME) -> None:
        super().__init__()
        require_count(1, num_actions=num_actions)
        self.frame_shape = tuple(frame_shape)
        self.encoder = ConvEncoder(frame_shape)
        self.logits = orthogonal(nn.Linear(FEATURES, num_actions))
        self.critic = orthogonal(nn.Linear(FEATURES, 1))

    def forward(self, frames: Tensor) -> Tensor:
        """Compute the logits of the actions.

        Args:
            frames: `[..., channels, height, width]`, or flattened in that order to `[..., channels * height * width]`.
                They are uint8, or floats from 0 to 1.

        Returns:
            The logits, `[..., num_actions]`.
        """
        return self.logits(self.features(frames))

    def value(self, frames: Tensor) -> Tensor:
        return self.critic(self.features(frames))[..., 0]

    def features(self, frames: Tensor) -> Tensor:
        shape = self.frame_shape
        if frames.shape[-3:] == shape:
            batch = frames.shape[:-3]
        elif frames.shape[-1:] == (math.prod(shape),):
            batch = frames.shape[:-1]
        else:
            raise SpaceError(
                f"Frames must end in {shape} or ({math.prod(shape)},), not {tuple(frames.shape)}. "
                "If their channels come last, use frames.movedim(-1, -3), never reshape."
            )
        if frames.dtype != torch.uint8 and not frames.is_floating_point():
            raise SpaceError(f"Frames must be uint8, or floats in 0..1, not {frames.dtype}.")
        pixels = frames if frames.dtype == torch.uint8 else frames.to(self.logits.weight.dtype)
        return self.encoder(pixels.reshape(-1, *shape)).reshape(*batch, FEATURES)

    def layer_specs(self) -> list[LayerSpec]:
        """Copies of the layers from frames to logits, in order. The value head, `critic`, is not on that path."""

        def tensors(layer: nn.Module) -> tuple[Tensor, Tensor]:
            weight, bias = (p.detach().clone(memory_format=torch.contiguous_format) for p in layer.parameters())
            return weight, bias

        encoder, shapes = self.encoder, self.encoder.shapes
        convs = [
            LayerSpec(f"conv{i + 1}", "conv", shapes[i], shapes[i + 1], *tensors(conv), "elu", *CONVOLUTIONS[i][1:])
            for i, conv in enumerate(encoder.convs)
        ]
        return [
            *convs,
            LayerSpec("features", "linear", (math.prod(shapes[-1]),), (FEATURES,), *tensors(encoder.linear), "elu"),
            LayerSpec("logits", "linear", (FEATURES,), (self.logits.out_features,), *tensors(self.logits), None),
        ]
