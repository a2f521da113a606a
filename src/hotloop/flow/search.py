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
    """The base of the ways to choose a flow policy's action by a reward.

    Give a search to `policy.with_options(search=...)`, or call it with your own actor and reward.
    """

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
        """Choose an action for each observation.

        Args:
            actor: A flow map, such as a `FlowMapActor`: it is called with `(obs, x, r, t)`, and has an `action_dim`.
            reward: A function from observations and actions `[rows, action_dim]` to one value for each row.
            obs: The observations that the actor reads, with one row for each state.
            generator: The source of the random numbers. None uses torch's global generator.
            clip: Whether actions are limited to the range from -1 to 1.
            reward_obs: The observations that the reward reads. None gives it `obs`.

        Returns:
            The actions, `[states, action_dim]`.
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
    """Draws several actions, and plays the one with the highest reward."""

    n: Count = 32
    """How many actions are drawn. With 1, the actor's own action is played, and no reward is needed."""
    _: KW_ONLY
    steps: Count = 1
    """How many jumps make each action."""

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
    """Draws several actions, and plays one of them with a probability proportional to `exp(reward / temperature)`."""

    n: Count = 32
    """How many actions are drawn."""
    _: KW_ONLY
    temperature: Positive | None = None
    """Divides the reward, so a lower one is greedier. None takes the standard deviation of the rewards of each state's
    own actions."""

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
    """Q-guided beam search (Ziakas et al., 2026).

    Each round adds noise to every action of the beam and completes it again, several times over. The best results form
    the new beam, and take a step up the reward's gradient.
    """

    beam: Count = 4
    """How many actions are kept."""
    branches: Count = 4
    """How many noisy copies each action gets in a round."""
    rounds: WholeNumber = 1
    """How many rounds there are. With 0, the first actions only take the step up the gradient."""
    signal_to_noise: NonNegative = 1.5
    """The ratio of an action's weight to the noise's weight in a copy. A lower one explores further."""
    step: NonNegative = 0.3
    """The length of the step up the gradient, where actions run from -1 to 1. With 0, no gradient is needed."""
    completion: Literal["jump", "denoiser"] = "jump"
    """How a noisy copy becomes an action: by a jump to time 1, as in the paper, or by the denoiser's mean, as in its
    authors' code, which narrows the policy."""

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
