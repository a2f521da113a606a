"""The check that a network fits in memory, which comes before any of it is allocated."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from hotloop.errors import CapacityError
from hotloop.system.devices import free_bytes

_BYTES_PER_WEIGHT = 16  # in float32: itself, its gradient and Adam's two moments
_ALWAYS_FITS = 2**22  # weights


def require_room_for_layers(widths: Sequence[int], copies: int = 1, setting: str = "hidden") -> None:
    """For `copies` of the linear layers between consecutive `widths`. Networks are built on the CPU."""
    weights = int(copies) * sum((int(before) + 1) * int(after) for before, after in pairwise(widths))
    if weights > _ALWAYS_FITS and weights * _BYTES_PER_WEIGHT > (free := free_bytes(torch.device("cpu"))):
        many = f"{copies:,} copies of " if copies > 1 else ""
        raise CapacityError(
            f"The networks do not fit in memory: {many}layers of widths {list(widths)} have {weights:,} weights, which "
            f"need {weights * _BYTES_PER_WEIGHT:,} bytes to train, and {free:,} are free. Make {setting} smaller, or "
            "whichever setting gives the largest of these numbers."
        )
