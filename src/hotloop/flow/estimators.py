"""The value of a noisy point, V = log E[exp(reward(z) / temperature)], over the actions z that it may become."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop import settings as check
from hotloop.errors import FieldError, SettingError
from hotloop.flow.actor import Flow
from hotloop.flow.particles import Particles, Reward, differentiating, gradient, warn_of_collapse
from hotloop.trees import Tree
from hotloop.values import LogSumExpGrad

# With 32 particles, 4 overshoots a tilted Gaussian's mean by a fifth of the shift, and infinity undershoots it.
NOISE_RATIO = 20.0


class Estimate(NamedTuple):
    """An estimate of the value of noisy points.

    Args:
        value: The estimate of `log E[exp(reward / temperature)]`, `[states]`.
        grad: Its gradient with respect to the point, `[states, size]`.
        effective_sample_size: How many particles the estimate really rests on, `[states]`. Near 1, it is biased.
    """

    value: Tensor
    grad: Tensor
    effective_sample_size: Tensor


def weighted_value(
    flow: Flow, reward: Reward, obs: Tree, x: Tensor, t: float, *, noise_ratio: float = NOISE_RATIO, **options: Any
) -> Estimate:
    """Estimate the value of noisy points by importance sampling (Holderrieth et al., 2026).

    The value is `log E[exp(reward / temperature)]`, over the actions that a point may become. Each particle adds noise
    to the point, jumps to an action from there, and is weighted by how well that explains the point.

    Args:
        flow: A function or module that gives the average velocity `[rows, size]` from `(obs, x, r, t)`.
        reward: A differentiable function from `(obs, action)` to one value for each row.
        obs: The observations, with one row for each state.
        x: The noisy points, `[states, size]`.
        t: The time of those points, strictly between 0 and 1.
        noise_ratio: How many times the noise-to-signal variance ratio is raised before the jump. It must be above 1.
        **options: `particles` (32) is the number of samples, and `group` (all) how many are held in memory at once.
            `temperature` (1.0) divides the reward. `generator` (torch's global one) gives the noise. `clip` (True)
            limits actions to the range from -1 to 1 before the reward sees them.
    """
    require_noise_ratio(noise_ratio)
    bound, groups = _bind(flow, reward, obs, x, t, **options)
    return _checked(weighted_estimate(bound, x[:, None], t, groups, noise_ratio), sum(groups))


def glass_value(
    flow: Flow, reward: Reward, obs: Tree, x: Tensor, t: float, *, steps: int = 16, **options: Any
) -> Estimate:
    """Estimate the value of noisy points from posterior samples, drawn by a GLASS flow.

    The value is `log E[exp(reward / temperature)]`, over the actions that a point may become. GLASS is an inner flow
    from fresh noise to such an action. It needs only the instantaneous velocity, and no jumps.

    Args:
        flow: A function or module that gives the average velocity `[rows, size]` from `(obs, x, r, t)`.
        reward: A differentiable function from `(obs, action)` to one value for each row.
        obs: The observations, with one row for each state.
        x: The noisy points, `[states, size]`.
        t: The time of those points, strictly between 0 and 1.
        steps: The steps of the inner flow, each of which is one pass of the network.
        **options: `particles` (32) is the number of samples, and `group` (all) how many are held in memory at once.
            `temperature` (1.0) divides the reward. `generator` (torch's global one) gives the noise. `clip` (True)
            limits actions to the range from -1 to 1 before the reward sees them.
    """
    check.require_count(1, steps=steps)
    bound, groups = _bind(flow, reward, obs, x, t, **options)
    return _checked(glass_estimate(bound, x[:, None], t, groups, steps), sum(groups))


def weighted_estimate(particles: Particles, x: Tensor, t: float, groups: list[int], noise_ratio: float) -> Estimate:
    """The posterior's own estimate is subtracted from the tilted one's, so that their shared noise cancels.

    A constant reward thus has a gradient of exactly 0, however poor the weights are.
    """
    tilted, plain = LogSumExpGrad(), LogSumExpGrad()
    for count in groups:
        with differentiating(x.expand(-1, count, -1)) as point:
            z, fit, log_weight, slope = renoised(particles, point, t, noise_ratio)
            logits = particles.logits(z)
            reward_slope, slope = gradient(logits, point, keep_graph=True), slope + gradient(fit, point)
        plain.accumulate_many(log_weight, slope)
        tilted.accumulate_many(log_weight + logits.detach(), slope + reward_slope)
    return Estimate(tilted.log_sum_exp - plain.log_sum_exp, tilted.grad - plain.grad, tilted.effective_sample_size)


def glass_estimate(particles: Particles, x: Tensor, t: float, groups: list[int], steps: int) -> Estimate:
    stream = LogSumExpGrad()
    for count in groups:
        with differentiating(x.expand(-1, count, -1)) as point:
            logits = particles.logits(posterior_sample(particles, point, t, steps))
            stream.accumulate_many(logits.detach(), gradient(logits, point))
    return Estimate(stream.log_mean_exp, stream.grad, stream.effective_sample_size)


def renoised(particles: Particles, x: Tensor, t: float, noise_ratio: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each point: an action, how well it explains the point, its log importance weight, and the score's slope."""
    earlier = t / (t + math.sqrt(noise_ratio) * (1 - t))
    kept = earlier / t
    noise = particles.noise(x.shape[1])
    added = math.sqrt((1 - earlier) ** 2 - (kept * (1 - t)) ** 2) * noise
    y = kept * x + added
    z = particles.finish(y, earlier)
    fit = -(x - t * z).square().sum(2) / (2 * (1 - t) ** 2)
    with torch.no_grad():
        score = particles.score(y, earlier)
        # The change of log-density from kept * x to y, by the trapezoid rule.
        climb = ((particles.score(kept * x, earlier) + score) * added).sum(2) / 2
        return z, fit, fit + climb + noise.square().sum(2) / 2, kept * score


def posterior_sample(particles: Particles, x: Tensor, t: float, steps: int, second_order: bool = True) -> Tensor:
    """GLASS: an inner flow from fresh noise to an action that `x` may have come from.

    Euler steps leave the samples too narrow: 9% at 16 steps. Reusing the last velocity corrects that at no cost.
    """
    inner, last = particles.noise(x.shape[1]), None
    for s in (step / steps for step in range(steps)):
        # The outer and the inner point are two noisy views of one action, and fuse into a single one.
        signal = math.hypot(t * (1 - s), s * (1 - t))
        total = signal + (1 - t) * (1 - s)
        fused = (t * (1 - s) ** 2 * x + s * (1 - t) ** 2 * inner) / (signal * total) if signal else inner
        velocity = (particles.finish(fused, signal / total, denoise=True) - inner) / (1 - s)
        inner = inner.add(velocity if last is None else last.lerp(velocity, 1.5), alpha=1 / steps)
        last = velocity if second_order else None
    return inner


def transition(particles: Particles, x: Tensor, t: float, later: float, steps: int) -> Tensor:
    """A draw of the point at a later time, given `x` at time t."""
    z = posterior_sample(particles, x, t, steps)
    if later == 1:
        return z
    correlation = t * (1 - later) / (later * (1 - t))
    noise = correlation * (x - t * z) / (1 - t) + math.sqrt(1 - correlation**2) * particles.noise(x.shape[1])
    return noise.lerp(z, later)


def group_sizes(particles: int, group: int | None) -> list[int]:
    check.require_count(1, particles=particles, **check.given(group=group))
    size = group or particles
    return [min(size, particles - start) for start in range(0, particles, size)]


def require_noise_ratio(noise_ratio: float) -> None:
    if not noise_ratio > 1:
        raise SettingError(f"noise_ratio must be above 1, not {noise_ratio!r}. Below 2 the weights are very noisy.")


def _bind(
    flow: Flow,
    reward: Reward,
    obs: Tree,
    x: Tensor,
    t: float,
    *,
    particles: int = 32,
    group: int | None = None,
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
    clip: bool = True,
) -> tuple[Particles, list[int]]:
    check.require_positive(temperature=temperature)
    if not 0 < t < 1:
        raise SettingError(f"t must lie between 0 and 1, not {t!r}. At 1 the value is the reward itself.")
    if x.dim() != 2:
        raise FieldError(f"x must be [states, size], not {tuple(x.shape)}.")
    return Particles(flow, reward, obs, obs, x.shape[1], generator, clip, temperature), group_sizes(particles, group)


def _checked(estimate: Estimate, particles: int) -> Estimate:
    warn_of_collapse(estimate.effective_sample_size, particles, "Raise temperature or particles.")
    return estimate
