"""Stacks of observations, and random shifts of images."""

import torch
from torch import Tensor

from hotloop.spaces.images import SMALLEST_IMAGE, SMALLEST_PIXELS
from hotloop.trees import Tree, tree_map


def empty_stacks(example: Tree, rows: int, frames: int, device: torch.device) -> Tree:
    """The carry of a controller that sees `frames` observations at once: [rows, frames, ...], or None for one."""
    if frames == 1:
        return None
    return tree_map(lambda x: torch.zeros(rows, frames, *x.shape, dtype=x.dtype, device=device), example)


def push_frame(stacks: Tree, obs: Tree, first: Tensor) -> Tree:
    """The stacks with `obs` as their newest frame. Where `first` is set, it stands in for all the earlier ones."""

    def push(stack: Tensor, frame: Tensor) -> Tensor:
        moved = torch.cat([stack[:, 1:], frame[:, None]], 1)
        return torch.where(first.view(-1, *[1] * frame.dim()), frame[:, None], moved)

    return tree_map(push, stacks, obs)


def join_frames(stacks: Tree) -> Tree:
    """[rows, frames, channels, ...] to [rows, frames x channels, ...], which is what `stacked_space` describes."""
    return tree_map(lambda x: x.flatten(1, 2) if x.dim() > 2 else x, stacks)


def shift_images(obs: Tree, pixels: int, generator: torch.Generator) -> Tree:
    """The batch of observations with each of its images shifted at random. A grid's cells stay where they are."""

    def shift(x: Tensor) -> Tensor:
        is_image = x.dim() == 4 and min(x.shape[2:]) >= (SMALLEST_PIXELS if x.dtype == torch.uint8 else SMALLEST_IMAGE)
        return random_shift(x, pixels, generator) if pixels and is_image else x

    return tree_map(shift, obs)


def random_shift(images: Tensor, pixels: int, generator: torch.Generator) -> Tensor:
    """Shift each image by up to `pixels` along each axis, repeating its edge (Yarats et al., 2022, DrQ-v2).

    `images` is [rows, channels, height, width], of any dtype. All the channels of a row move together.
    """
    rows, _, height, width = images.shape
    down, right = torch.randint(-pixels, pixels + 1, (2, rows, 1), device=images.device, generator=generator)
    ys = (torch.arange(height, device=images.device) + down).clamp(0, height - 1)
    xs = (torch.arange(width, device=images.device) + right).clamp(0, width - 1)
    return images.gather(2, ys[:, None, :, None].expand_as(images)).gather(3, xs[:, None, None, :].expand_as(images))
