"""Which Boxes are images, which are grids, and how a network gets each.

An image has two long sides. Pixels are values that run up to a full byte or two, on sides that are not tiny.
Any other Box of three or more axes is a grid, such as a board of codes or a history of points.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from hotloop.errors import SpaceError
from hotloop.spaces.structure import storage_dtype

ImageLayout: TypeAlias = Literal["auto", "channels_first", "channels_last"]
# The default encoder takes a grid as a vector, and one's own takes it with its axes.
# In files of format 1, every Box of three axes is an image, and exactly the uint8 ones are scaled.
InputRules: TypeAlias = Literal["default-encoder", "own-encoder", "format-1"]

MOST_CHANNELS = 16  # an axis longer than this is taken for a height or a width
SMALLEST_IMAGE = 36  # the ConvNet's receptive field
SMALLEST_PIXELS = 16  # smaller grids hold codes, even if they declare a whole byte as MiniGrid's do
MOST_CODES = 32  # a large uint8 grid whose bound is above this holds pixels, which never get as bright as 255
WHITES = (255, 65535)  # the upper bounds of pixels


@dataclass(frozen=True)
class ToImage:
    """Gives [rows, channels, height, width]. Axes before the last three, as in a stack of frames, become channels."""

    channels_last: bool
    dtype: torch.dtype  # the networks divide uint8 by 255, so that a replay holds a byte for each pixel
    white: int = 1
    padding: tuple[int, int] = (0, 0)  # rows below, and columns to the right

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype) if self.white == 1 else x.to(self.dtype) / self.white
        if x.dim() == 3:
            x = x.unsqueeze(1)
        x = (x.movedim(-1, -3) if self.channels_last else x).flatten(1, -3)
        return functional.pad(x, (0, self.padding[1], 0, self.padding[0])) if any(self.padding) else x


@dataclass(frozen=True)
class ToValues:
    """Gives floats that are no image to the networks."""

    flat: bool = False
    white: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float() if self.white == 1 else x.float() / self.white
        return x.flatten(1) if self.flat else x


AS_FLOATS = ToValues()


def box_conversion(box: Box, name: str, layout: ImageLayout, rules: InputRules) -> ToImage | ToValues:
    if len(box.shape) < 2:
        return AS_FLOATS
    if len(box.shape) == 2:
        return _plane_conversion(box, rules)
    shape = box.shape[-3:]
    channels_last = _channels_come_last(shape) if layout == "auto" else layout == "channels_last"
    if channels_last is None:
        may_be_pixels = box.dtype == np.uint8 and white_of(box) and max(shape) >= SMALLEST_IMAGE
        if rules == "format-1" or may_be_pixels or _is_image(box, shape[:2]) or _is_image(box, shape[1:]):
            raise SpaceError(
                f"{name} has shape {shape}, whose channels could come first or last. "
                "Say which with image_layout='channels_first' or 'channels_last'."
            )
        channels_last = False  # a grid's axes stay as they are
    sides = shape[:2] if channels_last else shape[1:]
    if rules == "default-encoder" and not _is_image(box, sides):
        return ToValues(flat=True)
    return _image_conversion(box, sides, channels_last, rules)


def white_of(box: Box) -> int | None:
    """The upper bound, if the bounds are those of pixels."""
    top = float(box.high.max())
    return int(top) if top in WHITES and box.low.min() >= 0 else None


def _plane_conversion(box: Box, rules: InputRules) -> ToImage | ToValues:
    """Two axes are an image only if they are long, and hold bytes or pixels."""
    if min(box.shape) < SMALLEST_IMAGE:
        return AS_FLOATS
    if box.dtype == np.uint8 or (rules == "default-encoder" and white_of(box)):
        return _image_conversion(box, box.shape, False, rules)
    return ToValues(white=white_of(box) or 1) if rules == "own-encoder" else AS_FLOATS


def _image_conversion(box: Box, sides: tuple[int, ...], channels_last: bool, rules: InputRules) -> ToImage:
    if rules == "format-1":
        return ToImage(channels_last, storage_dtype(box))
    below, right = (max(0, SMALLEST_IMAGE - side) if rules == "default-encoder" else 0 for side in sides)
    white = white_of(box) if min(sides) >= SMALLEST_PIXELS else None
    are_bytes_of_an_image = min(sides) >= SMALLEST_IMAGE and box.high.max() > MOST_CODES
    if box.dtype == np.uint8 and (white or are_bytes_of_an_image):
        return ToImage(channels_last, torch.uint8, padding=(below, right))
    return ToImage(channels_last, torch.float32, white or 1, (below, right))


def _is_image(box: Box, sides: tuple[int, ...]) -> bool:
    return min(sides) >= (SMALLEST_PIXELS if white_of(box) else SMALLEST_IMAGE)


def _channels_come_last(shape: tuple[int, ...]) -> bool | None:
    """None if the shape does not tell."""
    first, middle, last = shape
    if (first <= MOST_CHANNELS) != (last <= MOST_CHANNELS):
        return last <= MOST_CHANNELS
    return first == middle if (first == middle) != (middle == last) else None
