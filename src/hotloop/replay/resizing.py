"""Where a store's steps go when the number or the length of its lanes changes."""

import math

import torch
from torch import Tensor

_SHORTEST_PIECE = 64  # each cut costs a transition, so a few steps are not spread over every lane


def rearranged(heads: Tensor, flags: Tensor, lanes: int, length: int, room: int) -> tuple[Tensor, Tensor, Tensor]:
    """Join the latest slots of each old lane in the order of time, and cut the whole into a piece for each new lane.

    Args:
        heads: The old lanes' write positions.
        flags: The old slots' flags.
        lanes: How many new lanes there are.
        length: The slots in each.
        room: How many of those may be filled.

    Returns:
        The old slots, the new slot for each, and which of those end a piece. There only the observation is kept.
    """
    old_length = len(flags) // len(heads)
    kept = min(old_length, max(2, lanes * room // len(heads)))
    times = heads[:, None] + torch.arange(1 - kept, 1)
    slots = torch.arange(len(heads))[:, None] * old_length + times % old_length
    live = flags[slots] != 0
    holds_successor = live.roll(1, 1)  # the slot at a write position is never live, so nothing wraps around
    sources = slots[live | holds_successor][-lanes * room :]

    piece = min(room, max(_SHORTEST_PIECE, math.ceil(len(sources) / lanes)))
    order = torch.arange(len(sources))
    return sources, order // piece * length + order % piece, order % piece == piece - 1
