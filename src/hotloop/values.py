"""Log-mean-exp estimators. All are batched, differentiable and capturable, and work in float32 or wider.

A logit of -inf has weight 0 and still counts as a particle. If all are -inf, the value is -inf and the
weights are 0. NaN propagates.
"""

import math
from typing import Any, Self

import torch
from torch import Tensor

from hotloop.errors import PlanningError, SettingError

__all__ = [
    "LogSumExpGrad",
    "effective_sample_size",
    "log_mean_exp",
    "soft_value",
    "softmax_grad_aggregate",
    "softmax_weights",
]


def log_mean_exp(x: Any, dim: int = -1) -> Tensor:
    """Compute `log(mean(exp(x)))` without overflow.

    Args:
        x: The logits, as a tensor or anything that converts to one.
        dim: The axis along which the particles lie.

    Returns:
        A tensor without the axis `dim`.
    """
    x = _particles(x, dim)
    return (_normalized(x, dim)[0] - math.log(x.shape[dim])).to(x.dtype)


def softmax_weights(x: Any, dim: int = -1) -> Tensor:
    """Compute the softmax of `x`, which is the gradient of `log_mean_exp`.

    Args:
        x: The logits, as a tensor or anything that converts to one.
        dim: The axis along which the particles lie.

    Returns:
        Weights in the shape of `x`. They are all 0 where every logit is minus infinity.
    """
    x = _particles(x, dim)
    return _normalized(x, dim)[1].to(x.dtype)


def softmax_grad_aggregate(rewards: Any, grads: Any) -> Tensor:
    """Average the particles' gradients, weighted by the softmax of their rewards.

    Args:
        rewards: The logits of K particles, `[..., K]`.
        grads: The gradient of each of those logits, `[..., K, D]`.

    Returns:
        The gradient of `log_mean_exp(rewards)`, `[..., D]`.
    """
    rewards, grads = _matching(_particles(rewards, -1), grads)
    return _average(_normalized(rewards, -1)[1], grads).to(grads.dtype)


def effective_sample_size(x: Any, dim: int = -1) -> Tensor:
    """Compute `1 / sum(weights ** 2)`, where the weights are the softmax of `x`.

    Args:
        x: The logits, as a tensor or anything that converts to one.
        dim: The axis along which the particles lie.

    Returns:
        A tensor without the axis `dim`. It runs from 1, when one particle has all the weight, to the number of
        particles. It is 0 if every logit is minus infinity.
    """
    return _inverse(_normalized(_particles(x, dim), dim)[1].square().sum(dim))


def soft_value(q: Any, temperature: float | Tensor, dim: int = -1) -> Tensor:
    """Compute `temperature * log_mean_exp(q / temperature)`, which lies between the mean and the maximum of `q`.

    Args:
        q: The values of the candidates, such as the Q-values of sampled actions.
        temperature: In the units of `q`. 0 gives the maximum, and infinity the mean. A tensor of temperatures must be
            finite and positive, and broadcast against the result.
        dim: The axis along which the candidates lie.

    Returns:
        A tensor without the axis `dim`.
    """
    q = _particles(q, dim)
    if isinstance(temperature, Tensor):
        temperature = temperature.expand(q.select(dim, 0).shape).unsqueeze(dim)
    elif not temperature >= 0:
        raise SettingError(f"temperature must be 0 or more, not {temperature!r}.")
    elif temperature in (0, math.inf):
        return q.mean(dim) if temperature else q.amax(dim)
    top, gaps = _gaps(q, dim)
    # expm1 and log1p keep the digits that a high temperature would round away.
    change = torch.where(top == -math.inf, 0, (gaps / temperature).expm1().mean(dim, keepdim=True))
    return (top + temperature * change.log1p()).squeeze(dim).to(q.dtype)


class LogSumExpGrad:
    """`log_mean_exp` and `softmax_grad_aggregate` over a stream of particles, in constant memory.

    Particles and merges may come in any order and grouping. Each method that adds some returns this object.

    Attributes:
        count: The number of particles so far.
    """

    def __init__(self) -> None:
        self.count = 0
        self._dtype = torch.float32
        self._state: tuple[Tensor, ...] = ()  # in float64: log-sum-exp, sum of squared weights, gradient

    def accumulate(self, reward: Any, grad: Any) -> Self:
        """Add one particle.

        Args:
            reward: Its logit, of any shape `[...]`.
            grad: The gradient of that logit, `[..., D]`.
        """
        reward, grad = _matching(_floats(reward), grad)
        return self.accumulate_many(reward[..., None], grad[..., None, :])

    def accumulate_many(self, rewards: Any, grads: Any) -> Self:
        """Add K particles.

        Args:
            rewards: The logits of K particles, `[..., K]`.
            grads: The gradient of each of those logits, `[..., K, D]`.
        """
        rewards, grads = _matching(_particles(rewards, -1), grads)
        total, weights = _normalized(rewards.double(), -1)
        state = total, weights.square().sum(-1), _average(weights, grads)
        return self._add(state, rewards.shape[-1], torch.promote_types(rewards.dtype, grads.dtype))

    def merge(self, other: "LogSumExpGrad") -> Self:
        """Add the particles of another stream.

        Args:
            other: The stream to take them from, which stays as it is.
        """
        return self._add(other._state, other.count, other._dtype) if other.count else self

    @property
    def log_sum_exp(self) -> Tensor:
        """`log(sum(exp(rewards)))` over the particles so far, `[...]`."""
        return self._part(0)

    @property
    def log_mean_exp(self) -> Tensor:
        """`log(mean(exp(rewards)))` over the particles so far, `[...]`."""
        return self._part(0) - math.log(self.count)

    @property
    def effective_sample_size(self) -> Tensor:
        """`1 / sum(weights ** 2)` for the softmax weights of the particles so far, `[...]`."""
        return _inverse(self._part(1))

    @property
    def grad(self) -> Tensor:
        """The particles' gradients, averaged with their softmax weights, `[..., D]`."""
        return self._part(2)

    def _part(self, index: int) -> Tensor:
        if not self.count:
            raise PlanningError("There are no particles yet. Accumulate at least one first.")
        return self._state[index].to(self._dtype)

    def _add(self, state: tuple[Tensor, ...], count: int, dtype: torch.dtype) -> Self:
        if self.count:
            if state[2].shape != self._state[2].shape:
                raise PlanningError(
                    f"These gradients have shape {tuple(state[2].shape)}, but the earlier ones had "
                    f"{tuple(self._state[2].shape)}. Keep one shape in one stream."
                )
            totals, squares, grads = (
                torch.stack(pair, axis) for *pair, axis in zip(self._state, state, (-1, -1, -2), strict=True)
            )
            total, shares = _normalized(totals, -1)
            state = total, (shares.square() * squares).sum(-1), _average(shares, grads)
        self._state, self.count, self._dtype = state, self.count + count, torch.promote_types(self._dtype, dtype)
        return self


def _floats(x: Any) -> Tensor:
    x = torch.as_tensor(x)
    return x if x.is_floating_point() else x.float()


def _particles(x: Any, dim: int) -> Tensor:
    x = _floats(x)
    if not -x.dim() <= dim < x.dim() or x.shape[dim] == 0:
        raise PlanningError(f"There are no particles along axis {dim} of shape {tuple(x.shape)}. Give at least one.")
    return x


def _matching(rewards: Tensor, grads: Any) -> tuple[Tensor, Tensor]:
    grads = _floats(grads)
    if grads.dim() == 0 or grads.shape[:-1] != rewards.shape:
        raise PlanningError(
            f"The gradients have shape {tuple(grads.shape)}, which does not match rewards of shape "
            f"{tuple(rewards.shape)}. Give one vector for each reward."
        )
    return rewards, grads


def _gaps(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The largest value, and each value less that one, with no inf - inf."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    top = x.detach().amax(dim, keepdim=True)
    return top, torch.where(x == math.inf, 0, x - top.clamp(min=torch.finfo(x.dtype).min))


def _normalized(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the softmax."""
    top, gaps = _gaps(x, dim)
    terms = gaps.exp()
    total = torch.where(top == -math.inf, 1, terms.sum(dim, keepdim=True))
    return (top + total.log()).squeeze(dim), terms / total


def _average(weights: Tensor, grads: Tensor) -> Tensor:
    weights = weights[..., None]
    return (weights * torch.where(weights == 0, 0, grads)).sum(-2)


def _inverse(x: Tensor) -> Tensor:
    return torch.where(x == 0, math.inf, x).reciprocal()
