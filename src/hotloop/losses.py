"""The maths that agents share, as functions of tensors that keep no state.

Each checks the shapes that it is given, since a silent broadcast would give a plausible but wrong loss.
A loss is returned for each row, so that the caller can weight it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from hotloop.errors import FieldError

__all__ = [
    "clipped_surrogate",
    "clipped_value_loss",
    "conservative_penalty",
    "expectile_loss",
    "generalized_advantages",
    "project_distribution",
    "quantile_loss",
    "squashed_gaussian_log_prob",
    "td_loss",
    "td_target",
]


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """The temporal-difference target, `reward + discount * next_value` (Sutton, 1988).

    Args:
        reward: The rewards `[rows]`. For an n-step target, they are already discounted and summed.
        discount: The factor on the next value, `[rows]`. Where it is 0, `next_value` is not read, so a terminal
            observation may hold anything.
        next_value: The value to bootstrap from: `[rows]`, or `[rows, samples]` for a distribution of returns.

    Returns:
        The targets, in the shape of `next_value`.
    """
    _require_shapes("td_target", 1, reward=reward, discount=discount)
    if next_value.dim() not in (1, 2) or next_value.shape[0] != reward.shape[0]:
        raise _misshapen("td_target", "next_value", next_value, f"[{reward.shape[0]}] or [{reward.shape[0]}, samples]")
    if next_value.dim() == 2:
        reward, discount = reward[:, None], discount[:, None]
    return torch.where(discount > 0, torch.addcmul(reward, discount, next_value), reward)


def td_loss(predicted: Tensor, target: Tensor, huber_delta: float | None = None) -> Tensor:
    """The squared error of each prediction, or Huber's loss as in DQN (Mnih et al., 2015).

    Args:
        predicted: The predicted values: `[rows]`, or `[members, rows]` for an ensemble.
        target: The values to regress on, `[rows]`.
        huber_delta: The error at which Huber's loss turns from `error ** 2 / 2` to linear. None gives `error ** 2`.

    Returns:
        The losses, in the shape of `predicted`.
    """
    _require_shapes("td_loss", 1, target=target)
    if predicted.dim() not in (1, 2) or predicted.shape[-1] != target.shape[0]:
        raise _misshapen("td_loss", "predicted", predicted, f"[{target.shape[0]}] or [members, {target.shape[0]}]")
    return _penalty(predicted - target, huber_delta)


def quantile_loss(predicted: Tensor, target: Tensor, huber_delta: float = 1.0) -> Tensor:
    """The quantile regression loss (Dabney et al., 2018, equations 9 and 10), divided by `huber_delta`.

    Args:
        predicted: The predicted quantiles `[rows, quantiles]`, at the middles of equal steps of probability.
        target: Samples of the return, `[rows, samples]`.
        huber_delta: The error at which the loss turns from squared to linear.

    Returns:
        Each row's loss, `[rows]`: the sum over the quantiles of the mean over the samples.
    """
    _require_shapes("quantile_loss", 2, predicted=predicted)
    rows, count = predicted.shape
    if target.dim() != 2 or target.shape[0] != rows:
        raise _misshapen("quantile_loss", "target", target, f"[{rows}, samples]")
    levels = (torch.arange(count, device=predicted.device)[:, None] + 0.5) / count
    errors = target[:, None, :] - predicted[:, :, None]
    slopes = torch.where(errors < 0, 1 - levels, levels)
    return (slopes * _penalty(errors, huber_delta)).mean((1, 2)) * (count / huber_delta)


def expectile_loss(predicted: Tensor, target: Tensor, expectile: float) -> Tensor:
    """Each row's squared error, weighted so that it is least at an expectile (Kostrikov et al., 2022, equation 5).

    Args:
        predicted: The predicted values, `[rows]`.
        target: Samples of the quantity whose expectile is wanted, `[rows]`.
        expectile: The weight where the target is above the prediction. Below it, the weight is `1 - expectile`.
    """
    _require_shapes("expectile_loss", 1, predicted=predicted, target=target)
    errors = target - predicted
    return torch.where(errors < 0, 1 - expectile, expectile) * errors.square()


def conservative_penalty(q: Tensor, action: Tensor, legal: Tensor | None = None) -> Tensor:
    """Each row's penalty in conservative Q-learning: `logsumexp(q) - q[action]` (Kumar et al., 2020, equation 4).

    Args:
        q: The Q-values of every action, `[rows, actions]`.
        action: The action that was taken, int64 `[rows]`.
        legal: Which actions were legal, bool `[rows, actions]`, or None if all were. The others stay out of the
            logsumexp, unless they were taken.
    """
    _require_shapes("conservative_penalty", 2, q=q, **({} if legal is None else {"legal": legal}))
    if action.shape != q.shape[:1]:
        raise _misshapen("conservative_penalty", "action", action, f"[{q.shape[0]}]")
    taken = action[:, None]
    counted = q if legal is None else torch.where(legal.scatter(1, taken, True), q, -math.inf)
    return counted.logsumexp(1) - q.gather(1, taken).squeeze(1)


def project_distribution(values: Tensor, masses: Tensor, low: float, high: float) -> Tensor:
    """Share each mass out between the two atoms nearest to its value (Bellemare et al., 2017, equation 7).

    Args:
        values: Where the masses lie, `[rows, atoms]`. A value outside the support goes to its nearer end.
        masses: The probability of each of those values, `[rows, atoms]`.
        low: The value of the first of the evenly spaced atoms.
        high: The value of the last atom.

    Returns:
        The probability of each atom, `[rows, atoms]`.
    """
    _require_shapes("project_distribution", 2, values=values, masses=masses)
    last = values.shape[1] - 1
    position = ((values - low) * (last / (high - low))).clamp(0, last)
    # A NaN must not become an index, which would end a CUDA context. It still reaches the result by its share.
    below = position.nan_to_num(0).floor().clamp(max=last - 1)
    share_above = position - below
    index = below.long()
    projected = torch.zeros_like(masses).scatter_add(1, index, masses * (1 - share_above))
    return projected.scatter_add(1, index + 1, masses * share_above)


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """PPO's objective for each row, to be maximised (Schulman et al., 2017, equation 7).

    Args:
        ratio: The action's probability now, divided by its probability when it was taken, `[rows]`.
        advantage: The action's estimated advantage, `[rows]`.
        clip: How far from 1 the ratio is rewarded for moving.
    """
    _require_shapes("clipped_surrogate", 1, ratio=ratio, advantage=advantage)
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return torch.minimum(ratio * advantage, clipped * advantage)


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """Each row's squared error, which gains nothing from a value that moves further than `clip` from the old one.

    This is PPO's value clipping (Engstrom et al., 2020, section 3).

    Args:
        value: The critic's value now, `[rows]`.
        old_value: The critic's value when the step was taken, `[rows]`.
        target: The value to regress on, `[rows]`.
        clip: How far the value is rewarded for moving, in the units of the values.
    """
    _require_shapes("clipped_value_loss", 1, value=value, old_value=old_value, target=target)
    clipped = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (clipped - target).square())


def generalized_advantages(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, ended: Tensor, *, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016, equation 16). Every tensor is `[time, ...]`.

    Args:
        reward: The reward of each step.
        value: The value of each step's observation.
        next_value: The value of the observation that the step led to. At a time limit, that is the final observation.
        terminated: Booleans that mark the steps after which nothing is bootstrapped.
        ended: Booleans that mark the last step of each episode, whether it terminated or was truncated.
        gamma: The discount per step.
        lam: How far the estimate looks ahead: 0 is one step, and 1 is to the end.

    Returns:
        The advantages, `[time, ...]`. Add `value` to get the critic's targets.
    """
    steps = {"reward": reward, "value": value, "next_value": next_value, "terminated": terminated, "ended": ended}
    _require_shapes("generalized_advantages", max(1, reward.dim()), **steps)
    advantage = reward + gamma * torch.where(terminated, 0, next_value) - value
    carried = torch.where(ended, 0, gamma * lam).to(advantage.dtype)
    # Each round doubles the number of steps summed, so 128 steps take 7 rounds instead of 128.
    shift = 1
    while shift < reward.shape[0]:
        advantage[:-shift] += torch.where(carried[:-shift] > 0, carried[:-shift] * advantage[shift:], 0)
        carried[:-shift] = carried[:-shift] * carried[shift:]
        shift *= 2
    return advantage


def squashed_gaussian_log_prob(draw: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """Each row's log-density of the action `tanh(draw)` (Haarnoja et al., 2018, appendix C).

    Args:
        draw: The Gaussian sample before the tanh, `mean + noise * exp(log_std)`, as `[rows, actions]`.
        noise: The standard normal noise that gave it, `[rows, actions]`.
        log_std: The logarithm of the Gaussian's standard deviation, `[rows, actions]`.
    """
    _require_shapes("squashed_gaussian_log_prob", 2, draw=draw, noise=noise, log_std=log_std)
    gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(math.tau)
    log_slope = 2 * (math.log(2) - draw - functional.softplus(-2 * draw))  # log(1 - tanh²), which would round to log 0
    return (gaussian - log_slope).sum(1)


def _penalty(errors: Tensor, huber_delta: float | None) -> Tensor:
    if huber_delta is None:
        return errors * errors
    return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=huber_delta)


def _require_shapes(function: str, rank: int, **tensors: Tensor) -> None:
    """All have the first one's shape, which has `rank` axes."""
    first_name, first = next(iter(tensors.items()))
    if first.dim() != rank:
        raise _misshapen(function, first_name, first, "one axis" if rank == 1 else f"{rank} axes")
    for name, tensor in tensors.items():
        if tensor.shape != first.shape:
            raise _misshapen(function, name, tensor, f"{list(first.shape)}, as {first_name} has")


def _misshapen(function: str, name: str, tensor: Tensor, wanted: str) -> FieldError:
    return FieldError(f"In {function}, {name} has shape {list(tensor.shape)}, but needs {wanted}. Reshape it.")
