"""Two samplers of the tilted policy, whose density is the flow's times exp(reward / temperature)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from hotloop.docstrings import explaining_fields
from hotloop.flow import estimators
from hotloop.flow.particles import Particles, pick, warn_of_collapse
from hotloop.flow.search import Search, draw
from hotloop.settings import Checked, Count, Fraction, Positive, Range, suggesting_names
from hotloop.values import LogSumExpGrad, effective_sample_size, log_mean_exp, softmax_weights

PROBES = 64  # the actions whose rewards set an automatic temperature


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class Guided(Search, Checked):
    """Samples the policy tilted by `exp(reward / temperature)`, by guiding one action as it forms.

    The flow takes short jumps, each with a pull up the gradient of the noisy point's value. The reward must be
    differentiable.
    """

    temperature: Positive | None = None
    """Divides the reward, so a lower one is greedier. None takes the standard deviation of the rewards of each state's
    own actions."""
    steps: Annotated[int, Range(2)] = 16
    """How many jumps lead from the noise to the action."""
    particles: Count = 32
    """How many samples estimate each gradient."""
    group: Count | None = None
    """How many of those samples are held in memory at once. None holds all."""
    estimator: Literal["weighted", "glass"] = "weighted"
    """How the gradient is estimated: as `weighted_value` does, or as `glass_value` does."""
    noise_ratio: float = estimators.NOISE_RATIO
    """For the weighted estimator, how many times the noise-to-signal variance ratio is raised. It is above 1."""
    inner_steps: Count = 16
    """For the GLASS estimator, the steps of its inner flow."""
    euler: bool = False
    """Take Euler steps of the instantaneous velocity instead of jumps. That narrows the samples, by about a tenth at 16
    steps."""

    needs_diagonal: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        estimators.require_noise_ratio(self.noise_ratio)

    def choose(self, particles: Particles) -> Tensor:
        particles = particles.at_temperature(self.temperature, PROBES)
        groups = estimators.group_sizes(self.particles, self.group)
        x, sizes = particles.noise(1), []
        for step in range(self.steps):
            t, later = step / self.steps, (step + 1) / self.steps
            pull, size = self._pull(particles, x, t, groups) if step else self._first_pull(particles, groups)
            pulled = x.add(pull.nan_to_num(0, 0, 0)[:, None], alpha=later - t)
            velocity = particles.velocity(x, t, t) if self.euler else particles.velocity(pulled, t, later)
            x = pulled.add(velocity, alpha=later - t)
            sizes.append(size)
        warn_of_collapse(torch.stack(sizes), self.particles, "Raise temperature or particles.")
        return particles.clipped(x)

    def _pull(self, particles: Particles, x: Tensor, t: float, groups: list[int]) -> tuple[Tensor, Tensor]:
        """What the tilt adds to the velocity, and the effective sample size behind it."""
        if self.estimator == "glass":
            estimate = estimators.glass_estimate(particles, x, t, groups, self.inner_steps)
        else:
            estimate = estimators.weighted_estimate(particles, x, t, groups, self.noise_ratio)
        return (1 - t) / t * estimate.grad, estimate.effective_sample_size

    def _first_pull(self, particles: Particles, groups: list[int]) -> tuple[Tensor, Tensor]:
        """At time 0 the gradient's factor is infinite, and the pull is how far the tilt moves the mean action."""
        tilted, plain = LogSumExpGrad(), LogSumExpGrad()
        for count in groups:
            z = particles.finish(particles.noise(count), 0.0)
            tilted.accumulate_many(particles.logits(z), z)
            plain.accumulate_many(torch.zeros_like(z[:, :, 0]), z)
        return tilted.grad - plain.grad, tilted.effective_sample_size


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class SMC(Search, Checked):
    """Samples the policy tilted by `exp(reward / temperature)`, by sequential Monte Carlo.

    Particles move at random from noise towards actions, and are resampled by how much their value rose. The reward
    needs no gradient.
    """

    temperature: Positive | None = None
    """Divides the reward, so a lower one is greedier. None takes the standard deviation of the rewards of each state's
    own actions."""
    steps: Count = 4
    """How many moves lead from the noise to the action."""
    particles: Count = 64
    """How many particles each state has."""
    inner_steps: Count = 16
    """How many passes of the network make one move."""
    value_particles: Count = 8
    """How many jumps estimate each particle's value after a move."""
    threshold: Fraction = 1.0
    """The particles are resampled when their effective sample size is below this share of their number."""

    needs_diagonal: ClassVar[bool] = True

    def choose(self, particles: Particles) -> Tensor:
        particles = particles.at_temperature(self.temperature, PROBES)
        x = particles.noise(self.particles)
        log_weight = value = torch.zeros_like(x[:, :, 0])
        sizes = []
        for step in range(1, self.steps + 1):
            t, last = step / self.steps, step == self.steps
            x = estimators.transition(particles, x, (step - 1) / self.steps, t, self.inner_steps)
            # The stored value is reused, never estimated again, so its errors cancel along the way.
            before, value = value, particles.logits(x) if last else self._value(particles, x, t)
            log_weight = log_weight + value - before
            sizes.append(effective_sample_size(log_weight))
            if not last:
                due = (sizes[-1] < self.threshold * self.particles)[:, None]
                own = torch.arange(self.particles, device=x.device)
                parents = torch.where(due, systematic_resample(log_weight, particles.uniforms(value[:, :1])), own)
                x, value, log_weight = pick(x, parents), value.gather(1, parents), torch.where(due, 0, log_weight)
        warn_of_collapse(torch.stack(sizes).amin(0), self.particles, "Raise temperature, particles or steps.")
        return particles.clipped(draw(particles, x, log_weight))

    def _value(self, particles: Particles, x: Tensor, t: float) -> Tensor:
        copies = x.repeat_interleave(self.value_particles, 1)
        z, _, log_weight, _ = estimators.renoised(particles, copies, t, estimators.NOISE_RATIO)
        log_weight, logits = (part.unflatten(1, (self.particles, -1)) for part in (log_weight, particles.logits(z)))
        value = log_mean_exp(log_weight + logits) - log_mean_exp(log_weight)
        # A particle whose few samples were all forbidden may yet recover, so it takes the worst finite value.
        worst = torch.where(value.isfinite(), value, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        return torch.where(value.isfinite(), value, worst)


def systematic_resample(log_weight: Tensor, offset: Tensor) -> Tensor:
    """The parents of evenly spaced points, shifted by one uniform `offset` for each row."""
    count = log_weight.shape[1]
    points = (offset + torch.arange(count, device=offset.device)) / count
    return torch.searchsorted(softmax_weights(log_weight).cumsum(1), points, right=True).clamp_(max=count - 1)
