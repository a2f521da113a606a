"""The reward and the ending of a goal-conditioned environment, as Gymnasium-Robotics' `GoalEnv` defines them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.contract import GoalFunction, GoalTask
from hotloop.envs.base import TensorEnv, random_actions
from hotloop.envs.host import HostEnv
from hotloop.errors import EnvError
from hotloop.spaces import ImageLayout, ObservationCodec
from hotloop.spaces.images import InputRules

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"
_STEPS, _ROWS = 20, 32  # that are played, and kept of each step


def goal_task_of(env: TensorEnv, seed: int, image_layout: ImageLayout, rules: InputRules) -> GoalTask:
    """This plays a few random steps, so reset the environment afterwards."""
    achieved, desired, reward, terminated = _play(env, seed, image_layout, rules)
    functions: list[GoalFunction | None] = []
    space: Any = env.observation_space
    # In training units categories count from 0.
    starts = [torch.as_tensor(getattr(space[key], "start", 0), device=env.device) for key in (_ACHIEVED, _DESIRED)]
    for name in ("compute_reward", "compute_terminated"):
        function: GoalFunction | None
        if isinstance(env, HostEnv):
            method, goals = env.simulator_method(name), (achieved + starts[0], desired + starts[1])
            function = method and _OnHost(method, name, space[_DESIRED].dtype, *goals)
        else:
            function = _without_info(getattr(env, name, None))
        functions.append(_counting_from(starts, function) if function and any(map(torch.any, starts)) else function)
    return GoalTask(functions[0], functions[1], isinstance(env, HostEnv), achieved, desired, reward, terminated)


def _counting_from(starts: list[Tensor], function: GoalFunction) -> GoalFunction:
    return lambda achieved, desired: function(achieved + starts[0], desired + starts[1])


def _without_info(method: Callable[..., Tensor] | None) -> GoalFunction | None:
    return method and (lambda achieved, desired: method(achieved, desired, {}))


@torch.no_grad()
def _play(env: TensorEnv, seed: int, image_layout: ImageLayout, rules: InputRules) -> tuple[Tensor, ...]:
    encode = ObservationCodec(env.observation_space, env.device, image_layout, rules).encode
    choose = random_actions(env, seed)
    (obs, legal), steps = env.reset(seed), []
    for _ in range(_STEPS):
        desired = encode(obs)[_DESIRED].clone()
        outcome = env.step(choose(legal))
        row = encode(outcome.next_obs)[_ACHIEVED], desired, outcome.reward, outcome.terminated
        steps.append([x[outcome.valid][:_ROWS] for x in row])
        obs, legal = outcome.obs, outcome.legal
    return tuple(map(torch.cat, zip(*steps, strict=True)))


class _OnHost:
    """A simulator's own function, called with the whole batch where that gives what it gives row by row.

    Some take one norm over all that they are given, and so answer a batch with a single value.
    """

    def __init__(self, method: Callable[..., Any], name: str, dtype: Any, achieved: Tensor, desired: Tensor) -> None:
        self.method, self.dtype, self.takes_batches = method, dtype, False
        # With goals that have been reached too, so that the two ways have something to disagree on.
        goals = self._arrays(torch.cat([achieved, desired]), torch.cat([desired, desired]))
        try:
            by_row = self._row_by_row(*goals)
        except Exception as error:  # it is the user's code
            raise EnvError(
                f"The environment's {name}(achieved_goal, desired_goal, {{}}) failed with {error!r}. For hindsight it "
                "must work from the two goals alone. Otherwise give a function of your own to hl.Hindsight."
            ) from error
        with suppress(Exception):
            together = np.asarray(method(*goals, {}))
            self.takes_batches = together.shape == by_row.shape and np.allclose(together, by_row)

    def __call__(self, achieved: Tensor, desired: Tensor) -> Tensor:
        goals = self._arrays(achieved, desired)
        results = self.method(*goals, {}) if self.takes_batches else self._row_by_row(*goals)
        return torch.from_numpy(np.array(results, dtype=np.float32)).to(achieved.device)

    def _arrays(self, *goals: Tensor) -> list[np.ndarray]:
        return [goal.cpu().numpy().astype(self.dtype) for goal in goals]

    def _row_by_row(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        results = [self.method(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        return np.array(results, dtype=np.float32).reshape(len(achieved))
