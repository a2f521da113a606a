"""Running statistics, which change only when `update` is called."""

import gymnasium as gym
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from hotloop.nets.convnet import scale_pixels
from hotloop.spaces.structure import is_image, space_tree
from hotloop.system.ranks import Ranks, SharedByRanks
from hotloop.trees import Tree, tree_leaves, tree_map

_VALUES_AT_ONCE = 2**24  # bounds the float copy of a rollout's frames


class RunningMoments(nn.Module, SharedByRanks):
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
        self.shift.copy_(self.mean.copy_(mean))
        self.scale.copy_((self.variance.copy_(variance).clamp_(min=0) + self.eps).sqrt())


class ObservationNormalizer(nn.Module):
    """Standardises the vectors of an observation, its images pixel by pixel, both or neither.

    Args:
        pooled: Keys of a Dict that are each measured on the values of them all.
    """

    def __init__(self, space: gym.Space, *, vectors: bool, pixels: bool, pooled: tuple[str, ...] = ()) -> None:
        super().__init__()

        def part(leaf: gym.Space) -> nn.Module:
            if not isinstance(leaf, Box) or not (pixels if is_image(leaf) else vectors):
                return nn.Identity()
            return RunningMoments(leaf.shape, *((1e-5, 5.0) if is_image(leaf) else (1e-8, 10.0)))

        tree = tree_map(part, space_tree(space))
        self.parts = nn.ModuleList(tree_leaves(tree))
        self._tree = [tree]  # in a list, or a lone module would be registered twice
        self.pooled = pooled

    def forward(self, obs: Tree) -> Tree:
        return tree_map(lambda x, part: part(x), obs, self._tree[0])

    def update(self, obs: Tree, valid: Tensor) -> None:
        pool = {self._tree[0][key]: [obs[other] for other in self.pooled] for key in self.pooled}
        for part, x in zip(self.parts, tree_leaves(obs), strict=True):
            if isinstance(part, RunningMoments):
                for source in pool.get(part, [x]):
                    part.update(source, valid)


def masked_moments(x: Tensor, valid: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the valid entries, over all ranks."""
    total, count = ranks.all_reduce(torch.stack([torch.where(valid, x, 0).sum(), valid.sum()]))
    mean = total / count
    return mean, ranks.all_reduce(torch.where(valid, x - mean, 0).square().sum()) / count
