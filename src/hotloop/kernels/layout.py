"""The tensors that the kernels work on, and the interface that all three back ends share."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

FAN_OUT = 32  # one warp, or two cache lines of leaves

# What a slot of a lane holds. A slot that is not LIVE holds at most an observation.
LIVE = 1
TERMINAL = 2
MAX_AGE = 255

SMALLEST_WEIGHT = 1e-37


class SumTree(NamedTuple):
    """Each parent is the sum of FAN_OUT children. Levels are padded with zeros."""

    leaves: Tensor  # float32
    sums: Tensor  # float64: the inner levels end to end, lowest first, the root last
    largest: Tensor  # float32 [1]: the largest leaf ever written
    starts: tuple[int, ...]  # where each inner level begins in `sums`

    @classmethod
    def zeros(cls, slots: int, device: torch.device) -> "SumTree":
        leaves, *inner = level_sizes(slots)
        return cls(
            torch.zeros(leaves, dtype=torch.float32, device=device),
            torch.zeros(sum(inner), dtype=torch.float64, device=device),
            torch.ones(1, dtype=torch.float32, device=device),
            tuple(sum(inner[:level]) for level in range(len(inner))),
        )


class Overwritten(NamedTuple):
    """The slots of a ring that were written between two readings of its row counter."""

    then: Tensor  # int64 [1]
    now: Tensor  # int64 [1]
    capacity: int


class Lanes(NamedTuple):
    """One ring of `length` slots per environment. Lane e owns the slots from e * length on.

    A transition's successor observation is in the next slot, so an episode's final observation takes a
    slot of its own. After the last lane comes one spare slot per lane, where rows that must not be stored go.
    """

    heads: Tensor  # int64 [lanes]: slots used so far; the current observation belongs at heads % length
    rewards: Tensor  # float32 [slots]
    flags: Tensor  # uint8 [slots]
    ages: Tensor  # uint8 [slots]: steps since the episode began, up to MAX_AGE
    length: int

    @classmethod
    def zeros(cls, lanes: int, length: int, device: torch.device) -> "Lanes":
        rewards, flags, ages = (
            torch.zeros(lanes * length, dtype=dtype, device=device)
            for dtype in (torch.float32, torch.uint8, torch.uint8)
        )
        return cls(torch.zeros(lanes, dtype=torch.int64, device=device), rewards, flags, ages, length)


def level_sizes(slots: int) -> list[int]:
    """The padded size of each level, from the leaves to the root."""
    sizes: list[int] = []
    while not sizes or slots > 1:
        slots = -(-slots // FAN_OUT)
        sizes.append(slots * FAN_OUT)
    return [*sizes, 1]


def tree_bytes(slots: int) -> int:
    leaves, *inner = level_sizes(slots)
    return 4 * leaves + 8 * sum(inner) + 4


class Kernels(Protocol):
    """Every kernel takes contiguous tensors, writes its results in place, and reads nothing on the host."""

    __name__: str

    def draw(
        self, tree: SumTree, uniforms: Tensor, beta: Tensor, indices: Tensor, weights: Tensor, empty: Tensor
    ) -> None:
        """Stratified sampling: row j finds the leaf at mass (j + uniforms[j]) * total / rows.

        A leaf of 0 is never found. Weights are (the batch's smallest leaf / leaf) ** beta. A tree with
        no mass gives index 0 and weight 0, and adds 1 to `empty`.
        """

    def write(self, tree: SumTree, indices: Tensor, values: Tensor, stale: Overwritten, non_finite: Tensor) -> None:
        """Set leaves, and recompute their parents from the children so that nothing drifts.

        Of repeated indices the largest value wins. Stale slots and indices outside the ring are skipped.
        So are values that are not finite, which are counted.
        """

    def append(
        self,
        lanes: Lanes,
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        valid: Tensor,
        largest: Tensor,
        slots: Tensor,
        leaves: Tensor,
        non_finite: Tensor,
    ) -> None:
        """Record one step of each lane, and give the tree's new `leaves` for `slots`, both [1 + stack, lanes].

        Row 0 is the transition's slot and row 1 its successor's. From row 1 on, slots stop being live,
        because their frames are about to be overwritten. A reward that is not finite is counted, and
        its episode ends before it.
        """

    def look_ahead(
        self, lanes: Lanes, indices: Tensor, n_step: int, gamma: float, returns: Tensor, discounts: Tensor, ends: Tensor
    ) -> None:
        """Follow each slot for up to `n_step` live slots; `ends` is where the bootstrap observation is."""
