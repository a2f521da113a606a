"""Searches among a flow's one-step actions."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from hotloop.docstrings import explaining_fields
from hotloop.flow.particles import Particles, Reward, differentiating, gradient, pick, spread, warn_of_collapse
from hotloop.settings import Checked, Count, NonNegative, Positive, WholeNumber, suggesting_names
from hotloop.trees import Tree
from hotloop.values import effective_sample_size


class Search(ABC):
    """Give one to `policy.with_options(search=...)`, or call it with your own actor and reward."""

    needs_diagonal: ClassVar[bool] = False  # whether it relies on a velocity field that agrees with the jumps
    pessimistic: ClassVar[bool] = False  # whether a policy scores by its lowest critic, even offline

    @torch.no_grad()
    def __call__(
        self,
        actor: Any,
        reward: Reward,
        obs: Tree,
        *,
        generator: torch.Generator | None = None,
        clip: bool = True,
        reward_obs: Tree = None,
    ) -> Tensor:
        """An action for each row of `obs`. `reward(obs, action)` gives one value for each row.

        `actor` is a flow with an `action_dim`. The reward reads `reward_obs` instead, if that is given.
        """
        reward_obs = obs if reward_obs is None else reward_obs
        return self.choose(Particles(actor, reward, obs, reward_obs, actor.action_dim, generator, clip))[:, 0]

    @property
    def label(self) -> str:
        """Its name beside a score."""
        return type(self).__name__.lower().removesuffix("search")

    @abstractmethod
    def choose(self, particles: Particles) -> Tensor:
        """One particle for each state."""


@explaining_fields
@suggesting_names
@dataclass(frozen=True)
class BestOfN(Search, Checked):
    """The best of `n` actions, each made in `steps` jumps. With n = 1 no reward is needed."""

    n: Count = 32
    _: KW_ONLY
    steps: Count = 1

    @property
    def label(self) -> str:
        return f"best-of-{self.n} in {self.steps} jumps" if self.steps > 1 else f"best-of-{self.n}"

    def choose(self, particles: Particles) -> Tensor:
        actions = particles.sample(self.n, self.steps)
        return actions if self.n == 1 else _best(particles, actions, 1)


@explaining_fields
@suggesting_names
@dataclass(frozen=True)
class Softmax(Search, Checked):
    """One of `n` actions, drawn in proportion to exp(reward / temperature).

    Without a temperature, each state takes the deviation of its candidates' rewards.
    """

    n: Count = 32
    _: KW_ONLY
    temperature: Positive | None = None

    def choose(self, particles: Particles) -> Tensor:
        actions = particles.sample(self.n)
        rewards = particles.rewards(actions)
        logits = rewards / (self.temperature or spread(rewards))
        warn_of_collapse(effective_sample_size(logits), self.n, "Raise temperature or n, or use BestOfN.")
        return draw(particles, actions, logits)


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class BeamSearch(Search, Checked):
    """Q-guided beam search. Each round renoises every member into `branches`, keeps the best, and moves them uphill.

    `completion="denoiser"` finishes a renoised action as the method's authors' code does, and narrows the policy.
    """

    beam: Count = 4
    branches: Count = 4
    rounds: WholeNumber = 1
    signal_to_noise: NonNegative = 1.5
    step: NonNegative = 0.3
    completion: Literal["jump", "denoiser"] = "jump"

    pessimistic: ClassVar[bool] = True

    def choose(self, particles: Particles) -> Tensor:
        time, beam = self.signal_to_noise / (1 + self.signal_to_noise), particles.sample(self.beam)
        for _ in range(self.rounds):
            parents = beam.repeat_interleave(self.branches, 1)
            noisy = particles.noise(parents.shape[1]).lerp(parents, time)
            children = particles.clipped(particles.finish(noisy, time, self.completion == "denoiser"))
            beam = self._uphill(particles, _best(particles, children, self.beam))
        return _best(particles, beam if self.rounds else self._uphill(particles, beam), 1)

    def _uphill(self, particles: Particles, beam: Tensor) -> Tensor:
        if not self.step:
            return beam
        with differentiating(beam) as point:
            slope = gradient(particles.rewards(point), point).nan_to_num(0, 0, 0)
        return particles.clipped(beam + self.step * slope / (slope.norm(dim=2, keepdim=True) + 1e-8))


@dataclass(frozen=True)
class FromNoise(Search):
    """For exporting: a search that starts from `noise` instead of a draw, and that leaves gradients on."""

    search: Search
    noise: Tensor

    def __call__(self, actor: Any, reward: Reward, obs: Tree, *, reward_obs: Tree = None, **_: Any) -> Tensor:
        particles = Particles(actor, reward, obs, reward_obs, actor.action_dim, None, True)
        vars(particles)["noise"] = lambda count: self.noise
        return self.choose(particles)[:, 0]

    def choose(self, particles: Particles) -> Tensor:
        return self.search.choose(particles)


def draw(particles: Particles, x: Tensor, logits: Tensor) -> Tensor:
    """One particle of each state, by the softmax of its logits."""
    gumbel = -particles.uniforms(logits).clamp_(min=1e-20).log_().neg_().log_()
    return pick(x, (logits - logits.amax(1, keepdim=True) + gumbel).argmax(1, keepdim=True))


def _best(particles: Particles, actions: Tensor, count: int) -> Tensor:
    rewards = particles.rewards(actions)
    return pick(actions, rewards.argmax(1, keepdim=True) if count == 1 else rewards.topk(count).indices)
