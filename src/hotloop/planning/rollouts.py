"""Scoring plans in a model, which is what the planners have in common."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hotloop import settings as check
from hotloop.errors import PlanningError, SettingError
from hotloop.system.seeds import Rng

Model: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor | None]]
Score: TypeAlias = Callable[[Tensor], Tensor]  # from [horizon, plans, states, action] to [plans, states]


def score_plans(model: Model, states: Tensor, plans: Tensor, *, gamma: float, rollouts: int) -> Tensor:
    """The mean return of each plan: from [horizon, plans, states, action] to [plans, states].

    The model's rows are [rollouts, plans, states], flattened. So a block of rows serves every state alike.
    """
    count = plans.shape[1]
    state = states.repeat(rollouts * count, *[1] * (states.dim() - 1))
    rewards, continuing, always = [], [], plans.new_ones(len(state))
    for action in plans[:, None].expand(-1, rollouts, -1, -1, -1).flatten(1, 3):
        state, reward, probability = _checked(model(state, action), state)
        rewards.append(reward)
        continuing.append(always if probability is None else probability)
    returns = discounted_return(torch.stack(rewards).to(plans.dtype), torch.stack(continuing).to(plans.dtype) * gamma)
    return returns.view(rollouts, count, -1).mean(0)


def discounted_return(rewards: Tensor, discounts: Tensor) -> Tensor:
    """The sum over the first axis of each reward times all the discounts before it."""
    before = discounts[:-1]
    has_ended = (before == 0).cumsum(0) > 0  # the model may give anything from there on, and 0 times NaN is NaN
    return rewards[0] + torch.where(has_ended, 0, before.cumprod(0) * rewards[1:]).sum(0)


class Planner:
    """A model, the settings for scoring plans in it, and random numbers on whichever device the states are."""

    def __init__(
        self, model: Model, action_size: int, horizon: int, gamma: float, rollouts: int, seed: int | None
    ) -> None:
        if not callable(model):
            raise SettingError(f"model must be a function of a state and an action, not a {type(model).__name__}.")
        check.require_count(1, horizon=horizon, rollouts=rollouts)
        check.require_count(0, **check.given(seed=seed))
        check.require_number(0, 1, gamma=gamma)
        self.model, self.action_size, self.horizon = model, action_size, horizon
        self.gamma, self.rollouts, self.seed = gamma, rollouts, seed
        self._generators: dict[torch.device, torch.Generator] = {}

    @torch.no_grad()
    def score(self, states: Any, plans: Any) -> Tensor:
        """The expected returns [states, plans] of plans given as [states, plans, steps, action]."""
        states = checked_states(states)
        plans = torch.as_tensor(plans, dtype=action_dtype(states), device=states.device)
        if plans.dim() != 4 or not plans.numel() or (len(plans), plans.shape[3]) != (len(states), self.action_size):
            raise PlanningError(
                f"plans has shape {tuple(plans.shape)}, but needs [{len(states)}, plans, steps, {self.action_size}]."
            )
        return self._scorer(states)(plans.permute(2, 1, 0, 3)).T

    def _scorer(self, states: Tensor) -> Score:
        return lambda plans: score_plans(self.model, states, plans, gamma=self.gamma, rollouts=self.rollouts)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = Rng(self.seed, device).generator
        return self._generators[device]


def checked_states(states: Any) -> Tensor:
    if not isinstance(states, Tensor):
        states = torch.from_numpy(np.array(states))
        states = states.float() if states.is_floating_point() else states
    if states.dim() < 2 or not len(states):
        raise PlanningError(
            f"states has shape {tuple(states.shape)}, but needs [states, size]. For one state, pass state[None]."
        )
    return states


def checked_flags(flags: Any, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    flags = torch.as_tensor(flags, dtype=torch.bool, device=device)
    if flags.shape != shape:
        raise PlanningError(f"{name} has shape {tuple(flags.shape)}, but these states need {shape}.")
    return flags


def action_dtype(states: Tensor) -> torch.dtype:
    return torch.promote_types(states.dtype, torch.float32)


def _checked(outputs: Any, state: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """A wrong shape would broadcast, and give a plausible but meaningless plan."""
    rows = state.shape[:1]
    is_sequence = isinstance(outputs, tuple | list)
    found = [x.shape if isinstance(x, Tensor) else x for x in (outputs if is_sequence else [outputs])]
    if all(x is None or isinstance(x, torch.Size) for x in found) and found in (
        [state.shape, rows, rows],
        [state.shape, rows, None],
    ):
        return outputs
    shapes = ", ".join(str(tuple(x)) if isinstance(x, torch.Size) else type(x).__name__ for x in found)
    raise PlanningError(
        f"The model returned {shapes}. It must return three tensors: next_state {tuple(state.shape)}, "
        f"reward {tuple(rows)} and continue_probability {tuple(rows)}, which may be None if episodes never end."
    )
