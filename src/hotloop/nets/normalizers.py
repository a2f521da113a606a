"""Running statistics, which change only when `update` is called."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import gymnasium as gym
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from hotloop.graphs.guard import guarded
from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.module import Module
from hotloop.nets.convnet import scale_pixels
from hotloop.spaces.structure import is_image, space_tree
from hotloop.system.ranks import Ranks, SharedByRanks
from hotloop.trees import Tree, tree_leaves, tree_map

_VALUES_AT_ONCE = 2**24  # bounds the float copy of a rollout's frames
_CLIP = 10.0  # standard deviations
# A feature has not moved if it varies by no more than float32's rounding, or than float64's in a sum that should be 0.
_ROUNDING, _TINY = 2.0**-22, 1e-13
_SETTLED_AFTER = 10  # a feature that was constant for n rows gets its measured scale after this many times n
# A network copes with a feature whose size is at most the first, and at most the second times its spread.
_LARGEST_USUAL, _FINEST_USUAL = 8.0, 32.0
_WHOLLY_UNUSUAL = 4.0  # a feature that exceeds either limit by this factor is fully standardised


class RunningMoments(Module, SharedByRanks):
    """Standardises each coordinate by the mean and variance of all the rows seen so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], eps: float, clip: float | None = None) -> None:
        super().__init__()
        self.eps, self.clip = eps, clip
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        standard = (scale_pixels(x) - self.shift) / self.scale
        return standard if self.clip is None else standard.clamp_(-self.clip, self.clip)

    def restore(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.shift, standard, self.scale)

    def update(self, rows: Tensor, valid: Tensor) -> None:
        """Take in the rows that are valid and finite, from every rank."""
        size = max(1, _VALUES_AT_ONCE // self.mean.numel())
        sums = self.mean.new_zeros(3, *self.mean.shape)
        for part, wanted in zip(rows.split(size), valid.split(size), strict=True):
            x = scale_pixels(part).double()
            used = (wanted & x.reshape(len(x), -1).isfinite().all(1)).view(-1, *[1] * self.mean.dim())
            offsets = torch.where(used, x - self.mean, 0)
            sums = sums + torch.stack([used.sum().expand_as(self.mean), offsets.sum(0), offsets.square().sum(0)])
        counts, total, squares = self.ranks.all_reduce(sums)
        added = counts.flatten()[0]
        count = (self.count + added).clamp(min=1)
        move = total / count
        variance = (self.variance * self.count + squares) / count - move.square()
        self.assign(self.mean + move, torch.where(added > 0, variance, self.variance), self.count + added)

    def assign(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        self.count.copy_(count)
        self.mean.copy_(mean)
        self.variance.copy_(variance).clamp_(min=0)
        self._set_units()

    def _set_units(self) -> None:
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + self.eps).sqrt())


class FeatureMoments(RunningMoments):
    """Standardises features that may have any scale, and may have been constant so far.

    A feature that varies is divided by its standard deviation, however small. A constant one has taught a network
    nothing, so it must not be magnified: it is divided by `still_scale`, times its size if that is above 1. Once it
    starts to vary, its scale goes from the one to the other slowly enough for the network to follow.
    """

    still: Tensor  # the rows that were seen before each feature moved
    in_format_1: Tensor  # a run that was saved in format 1 goes on with plain standardisation

    def __init__(
        self, shape: tuple[int, ...], eps: float = 1e-8, clip: float | None = _CLIP, still_scale: float = 1.0
    ) -> None:
        super().__init__(shape, eps, clip)
        self.still_scale = still_scale
        self.register_buffer("still", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("in_format_1", torch.tensor(False))

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        if f"{prefix}count" in state and f"{prefix}still" not in state:
            state |= {f"{prefix}still": torch.zeros_like(self.still), f"{prefix}in_format_1": torch.tensor(True)}

    def _set_units(self) -> None:
        self.shift.copy_(self.mean)
        self.scale.copy_(torch.where(self.in_format_1, (self.variance + self.eps).sqrt(), self._spread()))

    def _spread(self) -> Tensor:
        count, variance, size = self.count, self.variance, self.mean.abs()
        is_still = variance.sqrt() <= (_ROUNDING * size).clamp(min=_TINY)
        still = self.still.copy_(torch.where(is_still, count, self.still))
        caution = ((_SETTLED_AFTER - count / still.clamp(min=_TINY)) / (_SETTLED_AFTER - 1)).clamp(0, 1)
        measured = (variance + variance.clamp(max=self.eps)).sqrt().clamp(min=_TINY)
        return measured * (self.still_scale * size.clamp(min=1) / measured).clamp(min=1) ** caution


class SparingMoments(FeatureMoments):
    """Leaves each feature of a usual scale exactly as it is, and standardises the others.

    The change from the one to the other is smooth, so statistics that drift give a network no jolt.
    """

    limit: Tensor
    is_needed: Tensor

    def __init__(self, shape: tuple[int, ...], still_scale: float = 1.0) -> None:
        super().__init__(shape, clip=None, still_scale=still_scale)
        self.register_buffer("limit", torch.full(shape, math.inf))
        self.register_buffer("is_needed", torch.tensor(False))

    def forward(self, x: Tensor) -> Tensor:
        is_eager_cpu = takes_shortcuts(x.device) and not guarded() and not torch.compiler.is_compiling()
        if is_eager_cpu and not self._buffers["is_needed"]:
            return x
        return super().forward(x).clamp(-self.limit, self.limit)

    def _set_units(self) -> None:
        spread, size = self._spread(), self.mean.abs()
        too_large, too_fine = size.hypot(spread) / _LARGEST_USUAL, size.clamp(min=1) / spread / _FINEST_USUAL
        share = (torch.maximum(too_large, too_fine).log() / math.log(_WHOLLY_UNUSUAL)).clamp(min=0, max=1)
        share = torch.where(self.count > 0, share, 0)
        self.shift.copy_(share * self.mean)
        self.scale.copy_(spread**share)
        self.limit.copy_(_CLIP / share)
        self.is_needed.copy_(share.any())


MomentsFactory: TypeAlias = Callable[[tuple[int, ...]], FeatureMoments]  # from a shape


class ObservationNormalizer(nn.Module):
    """Standardises the vectors of an observation, its images pixel by pixel, both or neither.

    Args:
        moments: Makes the statistics of each vector.
        pooled: Keys of a Dict that are each measured on the values of them all.
    """

    def __init__(
        self,
        space: gym.Space,
        *,
        vectors: bool,
        pixels: bool = False,
        moments: MomentsFactory = FeatureMoments,
        pooled: tuple[str, ...] = (),
    ) -> None:
        super().__init__()

        def part(leaf: gym.Space) -> nn.Module:
            if not isinstance(leaf, Box) or not (pixels if is_image(leaf) else vectors):
                return nn.Identity()
            return RunningMoments(leaf.shape, eps=1e-5, clip=5.0) if is_image(leaf) else moments(leaf.shape)

        tree = tree_map(part, space_tree(space))
        self.parts = nn.ModuleList(tree_leaves(tree))
        self._tree = [tree]  # in a list, or a lone module would be registered twice
        self.pooled, self.is_used = pooled, any(isinstance(part, RunningMoments) for part in self.parts)

    def forward(self, obs: Tree) -> Tree:
        return tree_map(_standardized, obs, self._tree[0])

    def update(self, obs: Tree, valid: Tensor) -> None:
        for part, sources in self._sources(obs):
            part.update(_joined(sources), _joined([valid] * len(sources)))

    def follow(self, stored: Tree, slots: Tensor, valid: Tensor) -> None:
        """`update` with some slots of a replay. Format 1 never did this, so a run of that format still does not."""
        for part, sources in self._sources(stored):
            wanted = valid & ~part.in_format_1 if isinstance(part, FeatureMoments) else valid
            part.update(_joined([x[slots] for x in sources]), _joined([wanted] * len(sources)))

    def is_blank(self) -> bool:
        """Whether it has seen no row yet. This reads the device."""
        return not any(part.count for part in self.parts if isinstance(part, RunningMoments))

    def _sources(self, obs: Tree) -> Iterator[tuple[RunningMoments, list[Tensor]]]:
        """Each part that keeps statistics, with the tensors that it measures."""
        tree = self._tree[0]
        pool = {tree[key]: [obs[other] for other in self.pooled] for key in self.pooled}
        for part, x in zip(self.parts, tree_leaves(tree_map(lambda _, x: x, tree, obs)), strict=True):
            if isinstance(part, RunningMoments):
                yield part, pool.get(part, [x])


def _standardized(x: Tensor, part: nn.Module) -> Tensor:
    return part.forward(x)  # calling the module would cost more than a part that has nothing to do


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def masked_moments(x: Tensor, valid: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the valid entries, over all ranks."""
    total, count = ranks.all_reduce(torch.stack([torch.where(valid, x, 0).sum(), valid.sum()]))
    mean = total / count
    return mean, ranks.all_reduce(torch.where(valid, x - mean, 0).square().sum()) / count
