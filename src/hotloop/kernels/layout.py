"""The tensors that the kernels work on, and the interface that all three back ends share."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from hotloop.graphs.state import lasting_zeros
from hotloop.trees import Tree

FAN_OUT = 32  # one warp, or two cache lines of leaves

# What a slot of a lane holds. A slot that is not LIVE holds at most an observation.
LIVE = 1
TERMINAL = 2
MAX_AGE = 255

BLOCK = 128  # slots that share one count of their live ones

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
            lasting_zeros((leaves,), torch.float32, device),
            torch.zeros(sum(inner), dtype=torch.float64, device=device),
            torch.ones(1, dtype=torch.float32, device=device),
            tuple(sum(inner[:level]) for level in range(len(inner))),
        )

    @classmethod
    def of(cls, priorities: Tensor) -> "SumTree":
        tree = cls.zeros(len(priorities), priorities.device)
        tree.leaves[: len(priorities)] = priorities
        children = tree.leaves.double()
        for level in tree.sums.tensor_split(tree.starts[1:]):
            level[: len(children) // FAN_OUT] = children.view(-1, FAN_OUT).sum(1)
            children = level
        return tree


class Overwritten(NamedTuple):
    """The slots of a ring that were written between two readings of its row counter."""

    capacity: int
    then: Tensor | None = None  # int64 [1]; None if no slot was
    now: Tensor | None = None


class Lanes(NamedTuple):
    """One ring of `length` slots per environment. Lane e owns the slots from e * length on.

    A transition's successor observation is in the next slot, so an episode's final observation takes a
    slot of its own. After the last lane comes one spare slot per lane, where rows that must not be stored go.
    """

    heads: Tensor  # int64 [lanes]: slots used so far; the current observation belongs at heads % length
    rewards: Tensor  # float32 [slots]
    flags: Tensor  # uint8 [slots]
    ages: Tensor  # uint8 [slots]: steps since the episode began, up to MAX_AGE
    counts: Tensor  # int32 [blocks]: how many of each BLOCK consecutive slots are live
    length: int

    @classmethod
    def zeros(cls, lanes: int, length: int, device: torch.device) -> "Lanes":
        rewards, flags, ages = (
            torch.zeros(lanes * length, dtype=dtype, device=device)
            for dtype in (torch.float32, torch.uint8, torch.uint8)
        )
        counts = torch.zeros(math.ceil(lanes * length / BLOCK), dtype=torch.int32, device=device)
        return cls(torch.zeros(lanes, dtype=torch.int64, device=device), rewards, flags, ages, counts, length)

    def recount(self) -> None:
        """After the flags were written by anything but `append`."""
        padded = functional.pad(self.flags != 0, (0, len(self.counts) * BLOCK - len(self.flags)))
        self.counts.copy_(padded.view(-1, BLOCK).sum(1, dtype=torch.int32))


class Ending(NamedTuple):
    """How one step of each lane came out."""

    reward: Tensor  # float32
    terminated: Tensor  # bool, like the rest
    truncated: Tensor
    valid: Tensor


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
    """Every kernel takes contiguous tensors, and reads nothing on the host that a graph would need."""

    __name__: str

    def draw(self, tree: SumTree, uniforms: Tensor, beta: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
        """Stratified indices and their weights: row j finds the leaf at mass (j + uniforms[j]) * total / rows.

        A leaf of 0 is never found. Weights are (the batch's smallest leaf / leaf) ** beta. A tree with
        no mass gives index 0 and weight 0, and adds 1 to `empty`.
        """

    def draw_uniform(self, lanes: Lanes, uniforms: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
        """What `draw` would give if every live slot had a leaf of 1, found from the blocks' counts instead."""

    def write(
        self, tree: SumTree, indices: Tensor, values: Tensor, shaping: Tensor | None, stale: Overwritten, bad: Tensor
    ) -> None:
        """Set leaves, and recompute their parents from the children so that nothing drifts.

        With `shaping`, which is float64 (epsilon, alpha), a leaf is (|value| + epsilon) ** alpha. That is
        worked out in float64, so that every back end rounds it to the same float32.

        Of repeated indices the largest leaf wins. Stale slots and indices outside the ring are skipped.
        So are values that are not finite, which are counted in `bad`.
        """

    def append(
        self, lanes: Lanes, tree: SumTree | None, ending: Ending, stack: int, bad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Record one step of each lane, at the largest priority if there is a tree. Gives its slot and its successor's.

        The `stack` slots after it stop being live, because their frames are about to be overwritten. A
        reward that is not finite is counted in `bad`, and its episode ends before it.
        """

    def look_ahead(self, lanes: Lanes, indices: Tensor, n_step: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
        """Follow each slot for up to `n_step` live slots. Gives returns, discounts and the slots to bootstrap from."""

    def take(self, fields: Tree, slots: Tensor | None) -> Tree:
        """Copies of these rows, or of all rows, of each field."""

    def put(self, fields: Tree, slots: Tensor, rows: Tree) -> None:
        """Write rows into distinct slots of each field."""
