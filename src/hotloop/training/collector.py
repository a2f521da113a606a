"""One step of every environment: act, step, observe. Acting and observing are each one graph."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotloop.contract import Agent, Decision, Step
from hotloop.envs import Outcome, TensorEnv
from hotloop.envs.host import HostEnv
from hotloop.errors import EnvError
from hotloop.runtime import Buffers, Fault, Rng
from hotloop.runtime.state import Resident
from hotloop.spaces.structure import category_counts
from hotloop.training.records import Task
from hotloop.trees import Tree, tree_copy, tree_map


class EpisodeTally(Resident):
    """Returns and lengths of finished episodes, in few operations: each lane notes its totals at every end."""

    table: Tensor

    def __init__(self, num_envs: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(6, num_envs, dtype=torch.float64, device=device))
        self.so_far, self.finished = self.table[0:2], self.table[2:4]
        self.rewards, self.steps, _, _, self.episodes, self.successes = self.table

    def add(self, outcome: Outcome, ended: Tensor) -> None:
        self.rewards.add_(outcome.reward)
        self.steps.add_(outcome.valid)
        torch.where(ended, self.so_far, self.finished, out=self.finished)
        self.episodes.add_(ended)
        if outcome.success is not None:
            self.successes.add_(outcome.success & ended)

    def drop_running(self) -> None:
        self.so_far.copy_(self.finished)

    def drain(self, with_success: bool) -> dict[str, float]:
        """Means over the episodes that have finished since the last call."""
        rewards, steps, episodes, successes = self.table[2:].sum(1).tolist()
        self.so_far.sub_(self.finished).nan_to_num_(0, 0, 0)
        self.table[2:].zero_()
        totals = {"episode_return": rewards, "episode_length": steps} | (
            {"success_rate": successes} if with_success else {}
        )
        return {"episodes": episodes} | {name: total / episodes for name, total in totals.items() if episodes}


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
        capture: Callable[..., Any],
    ) -> None:
        super().__init__()
        self.env = env
        self._act, self._remember, self._interrupt = agent.controller.act, agent.observe, agent.interrupt
        self.observations, self.actions = task.codecs(device)
        self.rng = Rng(seed, device)
        self.tally = EpisodeTally(env.num_envs, device)
        self.obs, self.legal = tree_map(torch.clone, (self.observations.encode(start[0]), start[1]))
        self.first = torch.ones(env.num_envs, dtype=torch.bool, device=device)
        self.carry = agent.controller.initial_carry(env.num_envs)
        self.now = Buffers({"obs": self.obs, "legal": self.legal, "first": self.first, "carry": self.carry})
        self.stuck = Fault(
            EnvError,
            "{count} step(s) had no legal action in a running episode. End the episode there, or make one action legal.",
            device,
        )
        # A host environment refuses such a step itself, before its simulator is sent an illegal action.
        checks_masks = task.masked and not isinstance(env, HostEnv)
        self._mask_parts: list[int] = category_counts(task.action_space).tolist() if checks_masks else []
        self._captured_decide = capture(self.decide)
        self._captured_observe = capture(self.observe, fixed_inputs=env.reuses_outcome)

    def step(self) -> None:
        decision, action = self._captured_decide()
        self.env.send(action)
        self._captured_observe(decision, self.env.collect())

    @torch.no_grad()
    def decide(self) -> tuple[Decision, Tree]:
        decision = self._act(self.obs, self.carry, self.first, self.rng.generator, True, self.legal)
        return decision, self.actions.decode(decision.action)

    @torch.no_grad()
    def observe(self, decision: Decision, outcome: Outcome) -> None:
        next_obs = self.observations.encode(outcome.next_obs)
        ending = outcome.terminated, outcome.truncated, outcome.valid
        self._remember(
            Step(self.obs, decision.action, outcome.reward, next_obs, *ending, outcome.next_legal, decision.extras)
        )
        ended = outcome.terminated | outcome.truncated
        self.tally.add(outcome, ended)
        if self._mask_parts and self.legal is not None:
            free = functools.reduce(operator.and_, (part.any(1) for part in self.legal.split(self._mask_parts, 1)))
            self.stuck.count.add_((outcome.valid & ~free).sum())
        torch.ge(ended, outcome.valid, out=self.first)  # ended, or a filler row
        tree_copy(self.obs, self.observations.encode(outcome.obs))
        tree_copy(self.legal, outcome.legal)
        tree_copy(self.carry, decision.carry)

    @torch.no_grad()
    def restart(self, seed: int) -> None:
        """Begin new episodes, with nothing learned across the gap."""
        obs, legal = self.env.reset(seed)
        self._interrupt()
        self.tally.drop_running()
        self.first.fill_(True)
        tree_copy((self.obs, self.legal), (self.observations.encode(obs), legal))
