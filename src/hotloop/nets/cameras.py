"""Encoders for a robot's cameras: a small ResNet with spatial softmax for each, or one pretrained backbone for all."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.nn import functional

from hotloop.errors import SettingError
from hotloop.nets.convnet import scale_pixels
from hotloop.nets.encoders import Encoder
from hotloop.nets.framing import is_camera
from hotloop.nets.precision import Network, reduced_precision
from hotloop.spaces.structure import space_tree
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

BackboneFactory: TypeAlias = Callable[[], nn.Module]

KEYPOINTS = 32
CHANNELS_PER_GROUP = 16
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def spatial_softmax(maps: Tensor) -> Tensor:
    """Where each map of [rows, maps, height, width] is bright: [rows, 2 x maps], as x, y pairs from -1 to 1.

    It is the mean position under the map's softmax (Levine et al., 2016).
    """
    height, width = maps.shape[2:]
    weights = maps.flatten(2).float().softmax(2).unflatten(2, (height, width))
    x = (weights.sum(2) * torch.linspace(-1, 1, width, device=maps.device)).sum(2)
    y = (weights.sum(3) * torch.linspace(-1, 1, height, device=maps.device)).sum(2)
    return torch.stack([x, y], 2).flatten(1)


class KeypointResNet(nn.Module):
    """Images to the positions of 32 keypoints. It has GroupNorm, since BatchNorm suits weight averaging badly.

    Args:
        channels: How many channels the images have.
        widths: The channels of each stage, which is one residual block. The first stage works at a quarter of the
            image's sides, and each later one halves them again.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        stages = [_stage(nn.Conv2d(channels, widths[0], 4, stride=4))]
        stages += [_stage(nn.Conv2d(before, after, 3, stride=2, padding=1)) for before, after in pairwise(widths)]
        self.maps = nn.Sequential(*stages, nn.Conv2d(widths[-1], KEYPOINTS, 1))
        self.norm = nn.LayerNorm(2 * KEYPOINTS)
        self.maps.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        centered = 2 * scale_pixels(images.contiguous(memory_format=torch.channels_last)) - 1
        return self.norm(spatial_softmax(self.maps(centered)))


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm = _group_norm(width)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.second(functional.relu(self.norm(self.first(x)))))


def _stage(entry: nn.Conv2d) -> nn.Module:
    return nn.Sequential(entry, _group_norm(entry.out_channels), nn.ReLU(), _ResidualBlock(entry.out_channels))


def _group_norm(width: int) -> nn.Module:
    return nn.GroupNorm(math.gcd(width, max(1, width // CHANNELS_PER_GROUP)), width)


class Backbone(nn.Module):
    """A pretrained network, which is given colour images in the units that it was trained on.

    Those are timm's `pretrained_cfg`, or else ImageNet's. If it gives feature maps, their spatial softmax is taken.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, factory: BackboneFactory) -> None:
        super().__init__()
        module = None if isinstance(factory, nn.Module) else factory()
        if not isinstance(module, nn.Module):
            raise SettingError("backbone must be a function without arguments that makes a torch.nn.Module.")
        self.module = module.cpu()
        units = IMAGENET | getattr(module, "pretrained_cfg", {})
        for name in IMAGENET:
            self.register_buffer(name, torch.tensor(units[name]).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        output = self.module((scale_pixels(images) - self.mean) / self.std)  # a grey image spreads over the colours
        if not isinstance(output, Tensor) or output.dim() not in (2, 4):
            got = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise SettingError(
                f"backbone must give [rows, features] or [rows, maps, height, width], not {got}. "
                "Wrap it in a module that picks one of its outputs."
            )
        return output if output.dim() == 2 else spatial_softmax(output)

    @torch.no_grad()
    def features_of(self, shape: tuple[int, ...]) -> int:
        return self.eval()(torch.zeros(2, *shape)).shape[1]


class CameraEncoder(Network):
    """Gives [rows, `features`]: those of each camera, and then the rest of the observation as `Encoder` gives it.

    Args:
        space: The observation space, in training units. It has at least one camera.
        resnet: The widths of a `KeypointResNet`, of which each camera gets its own.
        backbone: Makes one network that all the cameras share, in the place of those.
    """

    def __init__(self, space: gym.Space, resnet: Sequence[int], backbone: BackboneFactory | None) -> None:
        super().__init__()
        self.spaces = space_tree(space)
        cameras = {path: leaf.shape for path, leaf in tree_items(self.spaces, "obs") if is_camera(leaf)}
        others = [leaf for leaf in tree_leaves(self.spaces) if not is_camera(leaf)]
        for path, (channels, _, _) in cameras.items() if backbone else ():
            if channels not in (1, 3):
                raise SettingError(
                    f"A backbone reads grey or colour images, but {path} has {channels} channels. For several "
                    "frames, use history= instead of stacking them. For other channels, leave backbone out."
                )
        self.backbone = backbone and Backbone(backbone)
        self.resnets = nn.ModuleList(KeypointResNet(shape[0], resnet) for shape in cameras.values() if not backbone)
        self.others = Encoder(gym.spaces.Tuple(others)) if others else None
        each = (self.backbone.features_of(shape) if self.backbone else 2 * KEYPOINTS for shape in cameras.values())
        self.features = sum(each) + (self.others.features if self.others else 0)

    @reduced_precision
    def forward(self, obs: Tree) -> Tensor:
        pairs = list(
            zip(tree_leaves(self.spaces), tree_leaves(tree_map(lambda _, x: x, self.spaces, obs)), strict=True)
        )
        images = [x for leaf, x in pairs if is_camera(leaf)]
        networks = [self.backbone] * len(images) if self.backbone else self.resnets
        features = [network(x) for network, x in zip(networks, images, strict=True)]
        if self.others is not None:
            features.append(self.others(tuple(x for leaf, x in pairs if not is_camera(leaf))))
        return torch.cat(features, 1)
