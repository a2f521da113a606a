"""The acting half of a learner: it explores, and keeps its memory true to the steps that were really taken."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop.contract import Controller
from hotloop.errors import SettingError, warn
from hotloop.graphs.capture import WARM_UP_CALLS
from hotloop.graphs.cuda import on_own_stream
from hotloop.optim import frozen_copy
from hotloop.policies import Policy
from hotloop.training.fed import FedTrainer
from hotloop.training.reported import StepChecker, Transition, are_equal, own_copy
from hotloop.trees import Tree, tree_leaves, tree_map

_FEWEST_BREAKS_TO_JUDGE = 10


class ExploringPolicy(Policy):
    """Its caller keeps the carry."""

    def __init__(self, controller: Controller, like: Policy, generator: torch.Generator) -> None:
        super().__init__(controller, like.algorithm, like.task, like.device, like.graphs.graph_type or False)
        self.deterministic, self._generator = False, generator
        self.in_use = threading.Lock()
        self._first = {flag: torch.tensor([flag], device=self.device) for flag in (False, True)}

    def checked(self, obs: Any) -> Tree:
        """The parts that the actor reads."""
        return own_copy(self._actor_spaces, obs, "observation")

    def step(self, obs: Tree, legal: np.ndarray | None, carry: Tree, first: bool) -> tuple[Tree, Tree]:
        """The action, in arrays of one row, and the next carry."""
        self._carry = carry
        action = self._checked_action(*self._inputs(obs, legal), self._first[first])
        return tree_map(lambda x: x.numpy(force=True), action), self._carry

    @torch.no_grad()
    def without_plan(self, carry: Tree) -> Tree:
        """The carry as if its plan had been played to the end, so that the next step makes a new one."""
        for _ in range(self.controller.plan_steps - 1):
            if self.controller.needs_plan(carry, self._first[False]).all():
                break
            carry = self.controller.follow_plan(carry).carry
        return carry

    @torch.no_grad()
    def warm_up(self, obs: Tree, legal: np.ndarray | None) -> None:
        """Capture now what would otherwise hold up the first steps. It leaves the generator as it was."""
        state, (obs, mask) = self._generator.get_state(), self._inputs(obs, legal)
        encoded, memory = self._observations.encode(obs), (self.controller.initial_carry(1), self._first[True])
        if tree_leaves(self.controller.act(encoded, *memory, self._generator, True, mask).extras):
            raise SettingError(
                f"{type(self.controller).__name__}.act keeps extras for its agent, and an action that a person chose "
                "has none. Work them out in observe, from step.obs and step.action, or use hl.Trainer."
            )
        for _ in range((WARM_UP_CALLS + 2) * self.graphs.records):
            self.reset()
            for _ in range(min(2, self.controller.plan_steps)):  # following a plan has a graph of its own
                self.decide(obs, mask)
        self._generator.set_state(state)

    def _inputs(self, obs: Tree, legal: np.ndarray | None) -> tuple[Tree, Tensor | None]:
        read = tree_map(lambda _, x: x, self._actor_spaces, obs)
        return tree_map(lambda x: torch.from_numpy(x).to(self.device), (read, legal))


class _Proposal(NamedTuple):
    obs: Tree
    action: Tree
    carry: Tree


class Explorer:
    """Only a step that is committed moves its memory on, so an action may be asked for again, or not be played.

    With `copies`, it acts on one of two copies of the controller, while `publish` writes into the other.
    """

    def __init__(self, trainer: FedTrainer, checker: StepChecker, copies: bool) -> None:
        self._source, self._checker, collector = trainer.agent.controller, checker, trainer.collector
        controllers = [frozen_copy(self._source) for _ in range(2)] if copies else [self._source]
        self._policies = [ExploringPolicy(x, trainer.policy, collector.rng.generator) for x in controllers]
        self._all_legal = checker.mask(None, "legal", is_final=True)
        for policy in self._policies:
            policy.warm_up(tree_map(np.copy, trainer.env.host.obs), self._all_legal)
        self._latest_obs, self._carry = trainer.env.latest_obs, tree_map(torch.clone, collector.carry)
        self._proposal: _Proposal | None = None
        self._steps = self._breaks = 0
        self._has_warned = False

    def propose(self, obs: Any, legal: Any) -> Tree:
        """An action as the environment takes it."""
        obs, legal = self._policies[0].checked(obs), self._checker.mask(legal, "legal")
        self._proposal = self._decide(obs, legal, self._begins_episode(obs))
        return tree_map(lambda x: copy.copy(x[0]), self._proposal.action)

    def is_a_break(self, obs: Tree) -> bool:
        """Whether a step from `obs` cuts a running episode short."""
        return self._latest_obs is not None and not are_equal(obs, self._latest_obs)

    def commit(self, step: Transition, takeover: bool | None) -> tuple[Tree, bool]:
        """Gives the carry after a step, and whether its action was someone else's."""
        proposal = self._proposal if self._proposal and are_equal(self._proposal.obs, step.obs) else None
        is_own = proposal is not None and self._checker.are_same_action(step.action, proposal.action)
        takeover = not is_own if takeover is None else takeover
        if proposal is not None:
            carry = proposal.carry
        else:  # a history must see this observation too
            first = self._begins_episode(step.obs)
            carry = None if self._carry is None else self._decide(step.obs, self._all_legal, first).carry
        if takeover or proposal is None:
            with self.newest() as policy:
                carry = policy.without_plan(carry)
        self._latest_obs, self._carry, self._proposal = None if step.ends else step.next_obs, carry, None
        self._steps += 1
        return carry, takeover

    @contextmanager
    def newest(self) -> Iterator[ExploringPolicy]:
        """Its weights hold still in here."""
        policy = self._policies[0]
        with policy.in_use:
            yield policy

    def publish(self) -> None:
        """Copy the agent's controller into the spare policy, which acts from then on."""
        acting, spare = self._policies
        with spare.in_use, on_own_stream(spare.device):
            spare.controller.load_state_dict(self._source.state_dict())
        self._policies = [spare, acting]

    def release_graphs(self) -> None:
        for policy in self._policies:
            policy.graphs.clear()

    def _decide(self, obs: Tree, legal: np.ndarray | None, first: bool) -> _Proposal:
        with self.newest() as policy:
            return _Proposal(obs, *policy.step(obs, legal, self._carry, first))

    def _begins_episode(self, obs: Tree) -> bool:
        if are_equal(obs, self._latest_obs):
            return False
        is_asked_again = self._proposal is not None and are_equal(self._proposal.obs, obs)
        if not is_asked_again and (self._latest_obs is not None or self._proposal is not None):
            self._note_break()
        return True

    def _note_break(self) -> None:
        self._breaks += 1
        if self._breaks >= max(_FEWEST_BREAKS_TO_JUDGE, self._steps / 2) and not self._has_warned:
            self._has_warned = True
            warn(
                "Most observations are not the next_obs of the step that was added last, so each begins a new episode, "
                "and histories, chunks and n-step returns never form. Call act and add in turn, and pass each "
                "next_obs on unchanged, in an array that nothing overwrites. To only play, use learner.policy."
            )
