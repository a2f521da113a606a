"""What mjlab and Isaac Lab have in common: a batch of robots that is put together from managers, on one device."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from hotloop.envs.base import Outcome, TensorEnv, restart_rows
from hotloop.envs.origin import layers
from hotloop.system.devices import resolve_device
from hotloop.system.seeds import derive_seed
from hotloop.trees import Tree, tree_map


class ManagerBasedAdapter(TensorEnv):
    """Observations are the simulator's dict of groups. A subclass that can get final observations overrides `advance`.

    Only training moves the simulator's curriculum. Episodes that a `reset` cuts, and evaluation's, do not.
    """

    simulator_name: str  # for a warning
    _curriculum_steps_before: int | None = None  # while it is evaluated
    _closed = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs, self.device = self.simulator.num_envs, resolve_device(self.simulator.device)

    @property
    def simulator(self) -> Any:
        return self.env.unwrapped

    @cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        return _as_gymnasium(self.simulator.single_observation_space)

    @cached_property
    def action_space(self) -> gym.Space:  # type: ignore[override]
        return _as_gymnasium(self.simulator.single_action_space)

    @property
    def is_evaluated(self) -> bool:
        return self._curriculum_steps_before is not None

    @is_evaluated.setter
    def is_evaluated(self, begins: bool) -> None:
        """Curricula go by the simulator's count of steps, so that is put back afterwards."""
        if self._curriculum_steps_before is not None:
            self.simulator.common_step_counter = self._curriculum_steps_before
        self._curriculum_steps_before = self.simulator.common_step_counter if begins else None

    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        self._seed, self._calls, simulator = int(seed), 0, self.simulator
        is_new = simulator.common_step_counter == 0  # so its curriculum has yet to set the first stage
        with self._driving(moves_curriculum=is_new):
            self._obs = tree_map(torch.clone, self.env.reset()[0])
            if not (self.is_evaluated or simulator.cfg.is_finite_horizon):
                # As rsl_rl does. Robots that all met the time limit at once would fill a rollout with one phase.
                simulator.episode_length_buf.random_(max(1, simulator.max_episode_length))
        return self._obs, None

    def step(self, action: Tree) -> Outcome:
        with self._driving(moves_curriculum=not self.is_evaluated):
            outcome = self.advance(action.clone())  # the simulator may keep it, and the caller reuses it
        self._obs = outcome.obs
        if self.simulator.cfg.is_finite_horizon:  # the time limit is part of the task, so nothing follows it
            return outcome._replace(terminated=outcome.terminated | outcome.truncated)
        return outcome

    def advance(self, action: Tensor) -> Outcome:
        """One step of a simulator that restarts its own episodes, and keeps no final observations."""
        if not self.simulator.cfg.is_finite_horizon:
            self.warn_of_no_final_observation(self.simulator_name)
        return self.with_finals(self.step_simulator(action), self._obs)

    def step_simulator(self, action: Tensor) -> Outcome:
        """The simulator's own results, copied since it reuses its buffers. Its extras become `info`."""
        *results, self.info = self.env.step(action)
        obs, reward, terminated, truncated = tree_map(torch.clone, results)
        return Outcome(obs, obs, reward, terminated, truncated, valid=torch.ones_like(terminated))

    @staticmethod
    def with_finals(outcome: Outcome, finals: Tree) -> Outcome:
        """Only the rows of `finals` whose episodes have ended count."""
        return outcome._replace(next_obs=restart_rows(outcome.terminated | outcome.truncated, finals, outcome.obs))

    def call_targets(self) -> list[Any]:
        return [*layers(self.env), self.simulator]

    @property
    def curriculum_steps(self) -> int:
        """A checkpoint keeps this, though it cannot keep the episodes."""
        return int(self.simulator.common_step_counter)

    @curriculum_steps.setter
    def curriculum_steps(self, steps: int) -> None:
        self.simulator.common_step_counter = int(steps)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.env.close()

    @contextmanager
    def _driving(self, moves_curriculum: bool) -> Iterator[None]:
        self._calls += 1
        with (
            own_random_numbers(derive_seed(self._seed, self._calls), self.device),
            torch.inference_mode(False),  # a buffer that was made in that mode could not be changed outside it
            torch.no_grad(),
            nullcontext() if moves_curriculum else replaced(self.simulator, "curriculum_manager", _NoCurriculum()),
        ):
            yield


class _NoCurriculum:
    def compute(self, env_ids: Tensor | None = None) -> None:
        pass

    def reset(self, env_ids: Tensor | None = None) -> dict[str, float]:
        return {}


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Change an attribute for a while, so that the user's own object is as it was between two steps."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def own_random_numbers(seed: int, device: torch.device) -> Iterator[None]:
    """A task draws on the global generators of torch, NumPy and Python. Seed them, and put them back afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


def _as_gymnasium(space: Any) -> gym.Space:
    """mjlab's spaces are classes of its own, with the attributes of Gymnasium's."""
    if hasattr(space, "spaces"):
        return Dict([(name, _as_gymnasium(part)) for name, part in space.spaces.items()])  # pairs keep their order
    low, high = (np.broadcast_to(bound, space.shape).astype(space.dtype) for bound in (space.low, space.high))
    return Box(low, high, dtype=space.dtype)
