"""Resizing, cropping and augmenting the images of an observation, on the device."""

import gymnasium as gym
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from hotloop.nets.convnet import scale_pixels
from hotloop.nets.frames import random_shift
from hotloop.spaces.images import SMALLEST_IMAGE
from hotloop.spaces.structure import Leaf, is_image, space_tree, tree_space
from hotloop.trees import Tree, tree_leaves, tree_map

SHIFT = 1 / 24  # of the shorter side, for an image that is not cropped: DrQ's 4 pixels in 96
JITTER = 0.1  # the largest change of brightness and of contrast


def is_camera(leaf: gym.Space) -> bool:
    """A smaller image is more likely a grid, whose cells must stay where they are."""
    return isinstance(leaf, Box) and is_image(leaf) and min(leaf.shape[1:]) >= SMALLEST_IMAGE


def has_camera(space: gym.Space) -> bool:
    return any(map(is_camera, tree_leaves(space_tree(space))))


class Framing:
    """Brings each camera's images to the size that the encoder reads. The rest of an observation passes as it is.

    Args:
        space: The observation space, in training units.
        size: Images whose shorter side is longer than this shrink to it, and keep their proportions.
        crop: The share of each side that is then kept. No side gets shorter than the ConvNet needs.
    """

    def __init__(self, space: gym.Space, size: int | None, crop: float) -> None:
        self._leaves, self.size, self.crop = space_tree(space), size, crop
        self._has_camera = has_camera(space)
        self.space = tree_space(tree_map(self._framed_leaf, self._leaves))

    def __call__(self, obs: Tree, generator: torch.Generator | None = None) -> Tree:
        """With a `generator` the images are augmented: the crop lies anywhere, and the light changes a little."""
        if not self._has_camera:
            return obs
        return tree_map(lambda x, leaf: self._framed(x, leaf, generator) if is_camera(leaf) else x, obs, self._leaves)

    def _framed(self, images: Tensor, leaf: Box, generator: torch.Generator | None) -> Tensor:
        resized, cropped = self._sides(leaf)
        if resized != leaf.shape[1:]:
            images = functional.interpolate(scale_pixels(images), resized, mode="bilinear", antialias=True)
        if generator is None:
            return center_crop(images, *cropped)
        if cropped == resized:
            images = random_shift(images, round(SHIFT * min(resized)), generator)
        else:
            images = random_crop(images, cropped[0], cropped[1], generator)
        is_color = leaf.shape[0] == 3  # a depth map's values are distances, and must not change
        return random_light(scale_pixels(images), generator) if is_color else images

    def _sides(self, leaf: Box) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """After resizing, and after cropping."""
        sides = leaf.shape[1:]
        ratio = min(1.0, (self.size or min(sides)) / min(sides))
        resized = tuple(round(side * ratio) for side in sides)
        return resized, tuple(min(side, max(round(side * self.crop), SMALLEST_IMAGE)) for side in resized)

    def _framed_leaf(self, leaf: Leaf) -> Leaf:
        if not isinstance(leaf, Box) or not is_camera(leaf) or (sides := self._sides(leaf)[1]) == leaf.shape[1:]:
            return leaf
        return Box(leaf.low.min(), leaf.high.max(), (leaf.shape[0], *sides), leaf.low.dtype.type)


def center_crop(images: Tensor, height: int, width: int) -> Tensor:
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    return images[:, :, top : top + height, left : left + width]


def random_crop(images: Tensor, height: int, width: int, generator: torch.Generator) -> Tensor:
    """Each image of [rows, channels, height, width] is cut at a place of its own."""
    rows, device = images.shape[0], images.device
    windows = images.unfold(2, height, 1).unfold(3, width, 1)  # a view: [rows, channels, tops, lefts, height, width]
    top, left = (torch.randint(places, (rows,), device=device, generator=generator) for places in windows.shape[2:4])
    return windows[torch.arange(rows, device=device), :, top, left]


def random_light(images: Tensor, generator: torch.Generator) -> Tensor:
    """Scale each image's brightness, and its contrast about its mean, by up to `JITTER` either way."""
    draws = torch.rand(2, images.shape[0], 1, 1, 1, device=images.device, generator=generator)
    brightness, contrast = 1 + JITTER * (2 * draws - 1)
    return torch.addcmul(
        images.mean((1, 2, 3), keepdim=True) * brightness * (1 - contrast), images, brightness * contrast
    )
