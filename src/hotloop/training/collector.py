"""One step of every environment: act, step, observe. Acting and observing are each one graph.

With an environment that can be captured too, the whole step is one graph, and so is a whole round of steps.
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hotloop.contract import Agent, Decision, Step
from hotloop.envs import Outcome, TensorEnv
from hotloop.envs.host import HostEnv
from hotloop.errors import EnvError
from hotloop.runtime import Fault, Rng
from hotloop.runtime.state import Buffers, Resident
from hotloop.spaces.structure import category_counts
from hotloop.training.episodes import EpisodeTally
from hotloop.training.records import Task
from hotloop.trees import Tree, tree_copy, tree_map

if TYPE_CHECKING:
    from hotloop.training.engine import Mode


class Collector(Resident):
    """Holds what the agent will act on next, in training units."""

    def __init__(
        self,
        env: TensorEnv,
        agent: Agent,
        task: Task,
        start: tuple[Tree, Tensor | None],
        seed: int,
        device: torch.device,
        mode: "Mode",
    ) -> None:
        super().__init__()
        self.env = env
        self._act, self._remember, self._interrupt = agent.controller.act, agent.observe, agent.interrupt
        self.observations, self.actions = task.codecs(device)
        self.rng = Rng(seed, device)
        # NumPy counts episodes sooner than eager torch, but a fused step counts them for nothing.
        self._host = env.host if isinstance(env, HostEnv) and not mode.compiled else None
        self.tally = EpisodeTally(env.num_envs, device if self._host is None else None)
        self.obs, self.legal = tree_map(torch.clone, (self.observations.encode(start[0]), start[1]))
        self.first = torch.ones(env.num_envs, dtype=torch.bool, device=device)
        self.carry = agent.controller.initial_carry(env.num_envs)
        self.now = Buffers({"obs": self.obs, "legal": self.legal, "first": self.first, "carry": self.carry})
        self.stuck = Fault(
            EnvError,
            "{count} step(s) had no legal action in a running episode. End the episode there, or make one legal.",
            device,
        )
        # A host environment refuses such a step itself, before its simulator is sent an illegal action.
        checks_masks = task.masked and not isinstance(env, HostEnv)
        self._mask_parts: list[int] = category_counts(task.action_space).tolist() if checks_masks else []
        self.captured_decide = mode.captured(mode.fused(self.decide))
        self.captured_observe = mode.captured(mode.fused(self.observe, env.reuses_outcome), env.reuses_outcome)
        self.round: Callable[[], None] | None = None
        if env.capturable:
            self._fused_step = mode.fused(self._step_on_device)
            self._captured_step = mode.captured(self._fused_step)
            self.round = functools.partial(self._repeat, self._captured_step, agent.round_steps)
            if agent.round_steps > 1 and mode.graph and device.type in mode.graph.recorded_on:
                self.round = mode.captured(functools.partial(self._repeat, self._fused_step, agent.round_steps))

    def step(self, meanwhile: Callable[[], None] | None = None) -> None:
        """`meanwhile` runs while the simulators do."""
        if self.round is not None:
            return self._captured_step()
        decision, action = self.captured_decide()
        self.env.send(action)
        try:
            if meanwhile is not None:
                meanwhile()
        finally:
            outcome = self.env.collect()  # a simulator cannot be reset while a step is pending
        self.captured_observe(decision, outcome)
        if self._host is not None:
            self.tally.add(self._host)

    def _step_on_device(self) -> None:
        decision, action = self.decide()
        with torch._C._InferenceMode(True):
            self.observe(decision, self.env.step(action))

    @staticmethod
    def _repeat(step: Callable[[], None], times: int) -> None:
        for _ in range(times):
            step()

    def decide(self) -> tuple[Decision, Tree]:
        with torch._C._InferenceMode(True):  # the public wrapper takes longer than an operation
            decision = self._act(self.obs, self.carry, self.first, self.rng.generator, True, self.legal)
            return decision, self.actions.decode(decision.action)

    def observe(self, decision: Decision, outcome: Outcome) -> None:
        encode = self.observations.encode
        obs, next_obs, reward, terminated, truncated, valid, _, legal, next_legal = outcome
        action, carry, extras = decision
        with torch._C._InferenceMode(True):
            self._remember(
                Step(self.obs, action, reward, encode(next_obs), terminated, truncated, valid, next_legal, extras)
            )
            if self._host is None:
                self.tally.add(outcome)
            if self._mask_parts and self.legal is not None:
                free = functools.reduce(operator.and_, (part.any(1) for part in self.legal.split(self._mask_parts, 1)))
                self.stuck.count.add_((valid & ~free).sum())
            torch.logical_or(terminated, truncated, out=self.first).ge_(valid)  # an end, or a filler row
            tree_copy(self.obs, encode(obs))
            tree_copy(self.legal, legal)
            tree_copy(self.carry, carry)

    @torch.no_grad()
    def restart(self, seed: int) -> None:
        """Begin new episodes, with nothing learned across the gap."""
        obs, legal = self.env.reset(seed)
        self._interrupt()
        self.tally.drop_running()
        self.first.fill_(True)
        tree_copy((self.obs, self.legal), (self.observations.encode(obs), legal))
