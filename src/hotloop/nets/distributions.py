"""Action distributions for any action space, without the host reads of `torch.distributions`."""

import math
from abc import ABC, abstractmethod
from functools import reduce
from typing import Any, Literal, Self, TypeAlias

import gymnasium as gym
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn
from torch.nn import functional

from hotloop.errors import SpaceError
from hotloop.losses import squashed_gaussian_log_prob
from hotloop.spaces.structure import Leaf, category_counts, space_tree
from hotloop.trees import Tree, tree_leaves, tree_map

StdType: TypeAlias = Literal["log", "scalar"]

_SMALLEST_STD = 1e-6
_ILLEGAL = -1e30  # finite, so that its probability of 0 times its logarithm is 0
_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


class ActionDistribution(nn.Module):
    """The distribution of a stochastic policy over any action space. It never makes Python wait for the GPU.

    Each part of the space is independent of the others. A Box is Gaussian, with a learned standard deviation that does
    not depend on the observation. A Discrete or MultiDiscrete is a softmax, and a MultiBinary is Bernoulli.

    Args:
        space: The action space in training units, as an agent has it in `spec.action_space`.
        initial_std: The standard deviation that a Gaussian starts with.
        std_type: Whether the learned parameter is the standard deviation's "log", or the "scalar" itself.

    Attributes:
        size: How many outputs the policy's network must give: the means and logits of all the parts, side by side.
    """

    def __init__(self, space: gym.Space, initial_std: float = 1.0, std_type: StdType = "log") -> None:
        super().__init__()
        self.spaces = space_tree(space)
        self._parts = [_part(leaf, initial_std, std_type) for leaf in tree_leaves(self.spaces)]
        self.parts = nn.ModuleList(self._parts)
        self.sizes = [part.size for part in self._parts]
        self.size = sum(self.sizes)

    def choose(self, outputs: Tensor, generator: torch.Generator | None) -> Tree:
        """Choose an action for each row.

        Args:
            outputs: The network's outputs, `[rows, size]`.
            generator: The source of random numbers for a draw. None takes the most likely action.

        Returns:
            The actions, in the structure of the space and with a first axis of `rows`. A Gaussian's are not clipped.
        """
        actions = (part.choose(x, generator) for part, x in zip(self._parts, _split(outputs, self.sizes), strict=True))
        return tree_map(lambda _: next(actions), self.spaces)

    def score(self, outputs: Tensor, action: Tree) -> tuple[Tensor, Tensor]:
        """Compute the log-probability of given actions, and the entropy.

        Args:
            outputs: The network's outputs, `[rows, size]`.
            action: One action for each row, in the form that `choose` gives.

        Returns:
            The log-probabilities and the entropies, each `[rows]` and summed over the parts of the action.
        """
        rows = zip(self._parts, _split(outputs, self.sizes), tree_leaves(action), strict=True)
        return _summed([part.score(x, taken) for part, x, taken in rows])

    def probabilities(self, outputs: Tensor) -> Tree:
        """For each part of the action: [rows, categories], a tuple of those, or [rows, flags]."""
        chances = (part.probabilities(x) for part, x in zip(self._parts, _split(outputs, self.sizes), strict=True))
        return tree_map(lambda _: next(chances), self.spaces)

    def divergence(self, outputs: Tensor, other: Self, other_outputs: Tensor) -> Tensor:
        """Each row's exact KL divergence, KL(this || other)."""
        own, others = _split(outputs, self.sizes), _split(other_outputs, self.sizes)
        rows = zip(self._parts, own, other._parts, others, strict=True)
        return reduce(torch.add, [part.divergence(x, other_part, y) for part, x, other_part, y in rows])

    def deviations(self) -> list[Tensor]:
        """The standard deviations of each Gaussian part."""
        return [part.log_deviation().exp() for part in self._parts if isinstance(part, _Gaussian)]

    def imitation_loss(self, outputs: Tensor, action: Tree) -> Tensor:
        """Each row's cross-entropy for categories and flags, plus half its squared error for a Box."""
        rows = zip(self._parts, _split(outputs, self.sizes), tree_leaves(action), strict=True)
        return reduce(torch.add, [part.imitation_loss(x, taken) for part, x, taken in rows])


class SquashedGaussian(nn.Module):
    """SAC's policy distribution: the tanh of a Gaussian, which gives actions from -1 to 1.

    Args:
        space: The action space in training units. It must be a flat, bounded Box.
        log_std_range: The lowest and the highest logarithm of a standard deviation. A tanh maps the network's raw
            output into this range.

    Attributes:
        size: How many outputs the policy's network must give: first a mean for each action dimension, and then a raw
            output for each standard deviation.
    """

    def __init__(self, space: gym.Space, log_std_range: tuple[float, float] = (-5.0, 2.0)) -> None:
        super().__init__()
        self.actions = bounded_action_size(space, "A squashed Gaussian policy")
        self.size, self.log_std_range = 2 * self.actions, log_std_range

    def mode(self, outputs: Tensor) -> Tensor:
        """The deterministic actions, which are the tanh of the means.

        Args:
            outputs: The network's outputs, `[rows, size]`.

        Returns:
            The actions, `[rows, actions]`.
        """
        return outputs[:, : self.actions].tanh()

    def sample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Draw actions by the reparameterisation trick, so that gradients flow through them.

        Args:
            outputs: The network's outputs, `[rows, size]`.
            noise: Standard normal noise, `[rows, actions]`.

        Returns:
            The actions, `[rows, actions]`, and their log-densities, `[rows]`.
        """
        mean, raw = outputs.chunk(2, 1)
        least, most = self.log_std_range
        log_std = least + (most - least) / 2 * (1 + raw.tanh())
        draw = torch.addcmul(mean, noise, log_std.exp())
        return draw.tanh(), squashed_gaussian_log_prob(draw, noise, log_std)


def bounded_action_size(space: gym.Space, policy: str) -> int:
    """The size of a Box in training units. Any other space is refused in the name of `policy`."""
    if not isinstance(space, Box):
        raise SpaceError(
            f"{policy} needs Box actions, but these are {type(space).__name__}. "
            "Choose an algorithm that takes them, or turn them into a Box with a wrapper."
        )
    if not space.is_bounded():
        dimension = (space.bounded_below & space.bounded_above).argmin()
        raise SpaceError(
            f"Action dimension {dimension} is unbounded. {policy} acts within bounds, "
            "so give the action space finite ones."
        )
    return space.shape[0]


def only_legal(logits: Tensor, legal: Tensor | None) -> Tensor:
    return logits if legal is None else torch.where(legal, logits, _ILLEGAL)


class _Part(nn.Module, ABC):
    size: int

    @abstractmethod
    def choose(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor: ...

    @abstractmethod
    def score(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def probabilities(self, outputs: Tensor) -> Tree: ...

    @abstractmethod
    def divergence(self, outputs: Tensor, other: Any, other_outputs: Tensor) -> Tensor: ...

    def imitation_loss(self, outputs: Tensor, action: Tensor) -> Tensor:
        return -self.score(outputs, action)[0]


class _Categorical(_Part):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.counts: list[int] = category_counts(leaf).tolist()
        self.size, self.is_scalar = sum(self.counts), not leaf.shape

    def choose(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is not None:  # Gumbel-argmax, since `multinomial` ends the CUDA context on a NaN
            outputs = outputs - torch.empty_like(outputs).uniform_(1e-20, 1, generator=generator).log_().neg_().log_()
        choices = [logits.argmax(1) for logits in _split(outputs, self.counts)]
        return choices[0] if self.is_scalar else torch.stack(choices, 1)

    def score(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        taken = [action[:, None]] if self.is_scalar else action.split(1, 1)
        logs = [logits.log_softmax(1) for logits in _split(outputs, self.counts)]
        return _summed([(x.gather(1, a).squeeze(1), -(x.exp() * x).sum(1)) for x, a in zip(logs, taken, strict=True)])

    def probabilities(self, outputs: Tensor) -> Tree:
        chances = tuple(logits.softmax(1) for logits in _split(outputs, self.counts))
        return chances[0] if self.is_scalar else chances

    def divergence(self, outputs: Tensor, other: Any, other_outputs: Tensor) -> Tensor:
        own, others = self._log_probabilities(outputs), self._log_probabilities(other_outputs)
        return (own.exp() * (own - others)).sum(1)

    def _log_probabilities(self, outputs: Tensor) -> Tensor:
        return torch.cat([logits.log_softmax(1) for logits in _split(outputs, self.counts)], 1)


class _Bernoulli(_Part):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def choose(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        threshold = 0.5 if generator is None else torch.empty_like(outputs).uniform_(generator=generator)
        return (outputs.sigmoid() > threshold).float()

    def score(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_total = functional.softplus(outputs)
        return (action * outputs - log_total).sum(1), (log_total - outputs.sigmoid() * outputs).sum(1)

    def probabilities(self, outputs: Tensor) -> Tree:
        return outputs.sigmoid()

    def divergence(self, outputs: Tensor, other: Any, other_outputs: Tensor) -> Tensor:
        log_totals = functional.softplus(other_outputs) - functional.softplus(outputs)
        return (outputs.sigmoid() * (outputs - other_outputs) + log_totals).sum(1)


class _Gaussian(_Part):
    """The standard deviation is learned, and does not depend on the observation."""

    def __init__(self, size: int, initial_std: float, std_type: StdType) -> None:
        super().__init__()
        self.size, self.std_type = size, std_type
        if std_type == "log":
            self.log_std = nn.Parameter(torch.full((size,), math.log(initial_std)))
        else:
            self.std = nn.Parameter(torch.full((size,), float(initial_std)))

    def log_deviation(self) -> Tensor:
        return self.log_std if self.std_type == "log" else self.std.clamp(min=_SMALLEST_STD).log()

    def choose(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is None:
            return outputs
        noise = torch.empty_like(outputs).normal_(generator=generator)
        return torch.addcmul(outputs, noise, self.log_deviation().exp())

    def score(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_std = self.log_deviation()
        log_scale = log_std.sum() + self.size * _LOG_SQRT_TAU
        distance = ((action - outputs) / log_std.exp()).square().sum(1)
        return -0.5 * distance - log_scale, (log_scale + 0.5 * self.size).expand(outputs.shape[0])

    def probabilities(self, outputs: Tensor) -> Tree:
        raise SpaceError(
            "Continuous actions have no probabilities that could be listed. "
            "To see how they vary, draw actions from with_options(deterministic=False)."
        )

    def divergence(self, outputs: Tensor, other: Any, other_outputs: Tensor) -> Tensor:
        log_ratio = self.log_deviation() - other.log_deviation()
        distance = (outputs - other_outputs) / other.log_deviation().exp()
        return 0.5 * ((2 * log_ratio).expm1() - 2 * log_ratio + distance.square()).sum(1)

    def imitation_loss(self, outputs: Tensor, action: Tensor) -> Tensor:
        return 0.5 * (action - outputs).square().sum(1)


def _part(leaf: Leaf, initial_std: float, std_type: StdType) -> _Part:
    if isinstance(leaf, Box):
        return _Gaussian(leaf.shape[0], initial_std, std_type)
    return _Bernoulli(leaf.shape[0]) if isinstance(leaf, MultiBinary) else _Categorical(leaf)


def _split(outputs: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return (outputs,) if len(sizes) == 1 else outputs.split(sizes, 1)  # even one part costs a copy going backward


def _summed(scores: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    log_probs, entropies = zip(*scores, strict=True)
    return reduce(torch.add, log_probs), reduce(torch.add, entropies)
