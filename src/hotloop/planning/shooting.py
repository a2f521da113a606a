"""Random shooting, for a choice among discrete actions."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor

from hotloop.errors import PlanningError, SettingError
from hotloop.graphs.guard import inside_graph
from hotloop.planning.rollouts import Model, Planner, Score, action_dtype, checked_flags, checked_states
from hotloop.settings import require_count

Rule: TypeAlias = Literal["mean", "max"]


def one_hot(action: Tensor, actions: int) -> Tensor:
    """As booleans. Torch's own reads its input on the host."""
    return action[..., None] == torch.arange(actions, device=action.device)


@dataclass(frozen=True)
class ShootingSearch:
    """The search itself. It keeps nothing between calls."""

    horizon: int
    population: int
    rule: Rule

    def __post_init__(self) -> None:
        require_count(1, horizon=self.horizon, population=self.population)
        if self.rule not in get_args(Rule):
            raise SettingError(f"rule must be one of {get_args(Rule)}, not {self.rule!r}.")

    def __call__(self, score: Score, legal: Tensor, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        """The value of each first action, [states, actions] as `legal` is. One that was not tried has -inf."""
        plans = one_hot(self._draw(legal, generator), legal.shape[1])
        scores, begins = _nan_last(score(plans.to(dtype)))[:, :, None], plans[0]
        if self.rule == "max":
            values = torch.where(begins, scores, -math.inf).amax(0)
        else:
            values = torch.where(begins, scores, 0).sum(0) / begins.sum(0)
        return torch.where(begins.any(0), values.nan_to_num(torch.finfo(dtype).min), -math.inf)

    def _draw(self, legal: Tensor, generator: torch.Generator) -> Tensor:
        """Uniform plans, [horizon, population, states].

        The legal first actions take turns, and each round of turns shares its later actions. So all are
        tried, and luck in the continuation cancels out of their comparison.
        """
        (states, actions), device = legal.shape, legal.device
        order = torch.where(legal, torch.rand(states, actions, device=device, generator=generator), 1).argsort(1)
        number, choices = torch.arange(self.population, device=device)[:, None], legal.sum(1).clamp_(min=1)
        later = torch.randint(actions, (self.horizon - 1, self.population, states), device=device, generator=generator)
        first = order.T.gather(0, number % choices)
        return torch.cat([first[None], later.gather(1, (number // choices).expand_as(later))])


class RandomShooting(Planner):
    """Plans discrete actions for a batch of states, by scoring one round of random plans in a model.

    Args:
        model: A function of `(state, action)`, which are `[rows, ...]` and `[rows, action]`. It gives the next state,
            the reward `[rows]`, and the probability of continuing `[rows]`, which may be None if episodes never end.
            The actions are one-hot.
        actions: The number of actions to choose from.
        horizon: The number of steps in a plan.
        population: How many plans are tried for each state.
        rule: How a first action is valued: by the `"mean"` score of its plans, or by the `"max"`.
        gamma: The discount per step of a plan.
        rollouts: How many rollouts are averaged to score a plan. Use more than 1 for a model that is random.
        seed: The seed of the planner's random numbers. None takes a fresh one.
    """

    def __init__(
        self,
        model: Model,
        actions: int,
        horizon: int,
        *,
        population: int = 100,
        rule: Rule = "mean",
        gamma: float = 1.0,
        rollouts: int = 1,
        seed: int | None = None,
    ) -> None:
        require_count(1, actions=actions)
        super().__init__(model, int(actions), horizon, gamma, rollouts, seed)
        self.search = ShootingSearch(horizon, population, rule)

    def plan(self, states: Any, legal: Any = None) -> Tensor:
        """Choose the best first action for each state.

        Args:
            states: A batch of states, `[states, ...]`, as a tensor or an array.
            legal: Which first actions are allowed, bool `[states, actions]`. None allows all.

        Returns:
            The indices of the actions, int64 `[states]`.
        """
        return self.values(states, legal).argmax(1)

    @torch.no_grad()
    def values(self, states: Any, legal: Any = None) -> Tensor:
        """What each first action is worth, [states, actions]. One that is illegal or was not tried has -inf."""
        states = checked_states(states)
        shape, device = (len(states), self.action_size), states.device
        if legal is None:
            legal = torch.ones(shape, dtype=torch.bool, device=device)
        else:
            legal = checked_flags(legal, "legal", shape, device)
            if legal.is_cpu and not inside_graph() and not legal.any(1).all():
                raise PlanningError("A state has no legal action. Do not ask for a plan there.")
        return self.search(self._scorer(states), legal, self._generator(device), action_dtype(states))


def _nan_last(scores: Tensor) -> Tensor:
    """A NaN falls below its state's worst score, but stays finite so that it does not swamp a mean."""
    worst = scores.nan_to_num(math.inf).amin(0)
    return torch.where(scores.isnan(), worst - worst.abs() - 1, scores)
