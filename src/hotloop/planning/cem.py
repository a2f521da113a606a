"""The cross-entropy method, for actions in a box."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop import settings as check
from hotloop.errors import SettingError
from hotloop.graphs.guard import opaque
from hotloop.planning.rollouts import Model, Planner, Score, action_dtype, checked_flags, checked_states

LARGEST_BOUND = 1e18  # its square is still a float32
WARM_START_MARGIN = 0.1  # of the box's width
_JUST_UNDER_HALF = 0.5 - 1e-7  # so that rounding cannot carry two deviations past a bound
_WITHIN_TWO_DEVIATIONS = math.erf(math.sqrt(2))


def truncated_normal(out: Tensor, generator: torch.Generator) -> Tensor:
    """Fill `out` with standard normal draws, conditioned on lying between -2 and 2."""
    uniform = out.uniform_(-_WITHIN_TWO_DEVIATIONS, _WITHIN_TWO_DEVIATIONS, generator=generator)
    return uniform.erfinv_().mul_(math.sqrt(2)).clamp_(-2, 2)  # against rounding


def next_start(plan: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Where the next search starts: the rest of a plan [states, horizon, action], then the middle of the box.

    Draws narrow towards a bound, so without the margin a carried mean creeps up to one and sticks there.
    """
    margin = WARM_START_MARGIN * (high - low)
    return torch.cat([plan[:, 1:].clamp(low + margin, high - margin), ((low + high) / 2).expand_as(plan[:, :1])], 1)


def require_enough_plans(elites: int, population: int) -> None:
    if elites > population:
        raise SettingError(
            f"elites ({elites}) is more than population ({population}), from which they are chosen. "
            "Lower elites or raise population."
        )


@dataclass(frozen=True)
class CrossEntropySearch:
    """The search itself. It keeps nothing between calls."""

    population: int
    elites: int
    iterations: int
    smoothing: float
    tolerance: float

    def __post_init__(self) -> None:
        check.require_count(1, population=self.population, elites=self.elites, iterations=self.iterations)
        check.require_number(0, 1, smoothing=self.smoothing)
        check.require_number(0, tolerance=self.tolerance)
        require_enough_plans(self.elites, self.population)

    def __call__(self, score: Score, start: Tensor, low: Tensor, high: Tensor, generator: torch.Generator) -> Tensor:
        """The final mean, from the first. Both are [states, horizon, action]."""
        (states, horizon, size), mean = start.shape, start
        variance = ((high - low) / 4).square().expand_as(mean)
        has_converged = torch.zeros(states, 1, 1, dtype=torch.bool, device=start.device)
        plans = start.new_empty(horizon, self.population, states, size)
        for _ in range(self.iterations):
            deviation = torch.minimum(variance.sqrt(), torch.minimum(mean - low, high - mean) * _JUST_UNDER_HALF)
            # The states share their draws, which is cheaper, and keeps a plan independent of the rest of its batch.
            noise = truncated_normal(start.new_empty(self.population, 1, horizon, size), generator)
            torch.addcmul(mean, deviation, noise, out=plans.permute(1, 2, 0, 3))
            best = score(plans).nan_to_num(-math.inf).topk(self.elites, 0, sorted=False).indices
            elite_noise = noise.index_select(0, best.flatten()).view(self.elites, *mean.shape)
            offset = elite_noise.mean(0)
            spread = elite_noise.sub_(offset).square_().mean(0) * deviation.square()
            mean = torch.where(has_converged, mean, mean.addcmul(deviation, offset, value=1 - self.smoothing))
            variance = spread.lerp_(variance, self.smoothing)
            has_converged = has_converged | (variance.amax((1, 2), keepdim=True) <= self.tolerance)
        return mean


class CEM(Planner):
    """The cross-entropy method: plans continuous actions for a batch of states, through a model that you give.

    It runs on the device of the states, and reads no tensor on the host, so `plan` can be captured.

    Args:
        model: A function of `(state, action)`, which are `[rows, ...]` and `[rows, action]`. It gives the next state,
            the reward `[rows]`, and the probability of continuing `[rows]`, which may be None if episodes never end.
        low: The lower bound of each action dimension: finite numbers, or one that stands for all.
        high: The upper bound of each action dimension. If both bounds are single numbers, there is one dimension.
        horizon: The number of steps in a plan.
        population: How many plans each iteration draws.
        elites: How many of the best plans the Gaussian is refitted to.
        iterations: The rounds of drawing and refitting. All of them run, whether or not the states have converged.
        gamma: The discount per step of a plan.
        rollouts: How many rollouts are averaged to score a plan. Use more than 1 for a model that is random.
        smoothing: The share of the old mean and variance that a refit keeps.
        tolerance: A state's plan is final once all its variances are at most this, in squared action units.
        warm_start: Whether a search begins from the rest of the previous plan, instead of the middle of the box.
        seed: The seed of the planner's random numbers. None takes a fresh one.
    """

    def __init__(
        self,
        model: Model,
        low: Any,
        high: Any,
        horizon: int,
        *,
        population: int = 100,
        elites: int = 15,
        iterations: int = 10,
        gamma: float = 1.0,
        rollouts: int = 1,
        smoothing: float = 0.25,
        tolerance: float = 1e-3,
        warm_start: bool = False,
        seed: int | None = None,
    ) -> None:
        self.low, self.high = _checked_bounds(low, high)
        super().__init__(model, len(self.low), horizon, gamma, rollouts, seed)
        check.require_flag(warm_start=warm_start)
        self.search = CrossEntropySearch(population, elites, iterations, smoothing, tolerance)
        self.warm_start = warm_start
        self._kept: dict[tuple[int, torch.device, torch.dtype], tuple[Tensor, Tensor, Tensor]] = {}

    def plan(self, states: Any, first: Any = None) -> Tensor:
        """Plan for each state, and give the first action of each plan.

        Args:
            states: A batch of states, `[states, ...]`, as a tensor or an array.
            first: Which states begin an episode, bool `[states]`. Those get no warm start. None means that none do.

        Returns:
            The actions `[states, action]`, in the units of `low` and `high`.
        """
        return self.plan_sequence(states, first)[:, 0]

    @torch.no_grad()
    def plan_sequence(self, states: Any, first: Any = None) -> Tensor:
        """As `plan`, but give the whole plans, `[states, horizon, action]`."""
        states = checked_states(states)
        low, high, kept = self._bounds_and_start(len(states), states.device, action_dtype(states))
        start = kept
        if first is not None:
            first = checked_flags(first, "first", (len(states),), states.device)
            start = torch.where(first[:, None, None], (low + high) / 2, kept)
        plan = self.search(self._scorer(states), start, low, high, self._generator(states.device))
        if self.warm_start:
            kept.copy_(next_start(plan, low, high))
        return plan

    def reset(self) -> None:
        """Forget the last plans. This reaches a captured `plan` too."""
        for low, high, kept in self._kept.values():
            kept.copy_((low + high) / 2)

    @opaque  # the copy from the host happens once, in a call that comes before any capture
    def _bounds_and_start(self, states: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        key = (states if self.warm_start else 0, device, dtype)
        if key not in self._kept:
            with torch.inference_mode(False):
                low, high = (torch.tensor(bound, dtype=dtype, device=device) for bound in (self.low, self.high))
                self._kept[key] = low, high, ((low + high) / 2).repeat(key[0] or 1, self.horizon, 1)
        low, high, start = self._kept[key]
        return low, high, start.expand(states, -1, -1)


def _checked_bounds(*bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = (np.array(x.tolist() if isinstance(x, Tensor) else x, dtype=float, ndmin=1) for x in bounds)
    if max(low.ndim, high.ndim) > 1 or not low.size * high.size or len({low.size, high.size} - {1}) > 1:
        raise SettingError(f"low and high have shapes {low.shape} and {high.shape}. Give one number per dimension.")
    low, high = np.broadcast_arrays(low, high)
    for dimension, (least, most) in enumerate(zip(low, high, strict=True)):
        if not -LARGEST_BOUND < least <= most < LARGEST_BOUND:
            raise SettingError(
                f"Action dimension {dimension} runs from {least} to {most}. Give finite bounds with low <= high."
            )
    return low, high
