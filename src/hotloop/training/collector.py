"""One step of every environment: act, step, observe. Acting and observing are each one graph.

With an environment that can be captured too, the whole step is one graph, and several steps can be one launch.
"""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hotloop import interrupts
from hotloop.contract import Agent, Decision, Step
from hotloop.envs import Outcome, TensorEnv
from hotloop.envs.base import check_start
from hotloop.envs.border import Border
from hotloop.envs.host import HostEnv
from hotloop.errors import EnvError
from hotloop.graphs.faults import Fault
from hotloop.graphs.host_flag import HostFlag
from hotloop.graphs.private import inference_mode
from hotloop.graphs.state import Buffers, DeviceModule
from hotloop.io.descriptions import Task
from hotloop.spaces.structure import category_counts
from hotloop.system.seeds import Rng
from hotloop.training.info_meter import InfoMeter
from hotloop.training.meters import EpisodeTally, HostTally
from hotloop.training.mode import Mode, repeat
from hotloop.trees import Tree, tree_copy, tree_map


class Collector(DeviceModule):
    """Holds what the agent will act on next, in training units."""

    # One rank of several cannot leave in the middle of a step. It is given a context that keeps its errors for later.
    deferring: Callable[[], AbstractContextManager[None]] | None = None

    def __init__(
        self,
        env: TensorEnv,
        agent: Agent,
        task: Task,
        start: tuple[Tree, Tensor | None],
        seed: int,
        mode: Mode,
        info_meter: InfoMeter | None = None,
    ) -> None:
        super().__init__()
        self.env, self.info_meter, device = env, info_meter, mode.device
        # Methods, since the modules themselves would become part of this one's state.
        controller = agent.controller
        self._act, self._needs_plan, self._follow_plan = controller.act, controller.needs_plan, controller.follow_plan
        self._remember, self._interrupt = agent.observe, agent.interrupt
        self.observations, self.actions = task.codecs(device)
        self.rng = Rng(seed, device)
        self.host_env, self.env_has_failed = env if isinstance(env, HostEnv) else None, False
        self.tally: Any = HostTally(env.num_envs) if self.host_env else EpisodeTally(env.num_envs, device)
        self.border = Border(task.observation_space, env.num_envs, device)
        first = self.observations.encode(start[0]), start[1] if task.masked else None
        self.obs, self.legal = tree_map(lambda x: x.detach().clone(), first)
        self.first = torch.ones(env.num_envs, dtype=torch.bool, device=device)
        self.carry = controller.initial_carry(env.num_envs)
        self.now = Buffers({"obs": self.obs, "legal": self.legal, "first": self.first, "carry": self.carry})
        self.stuck = Fault(
            EnvError,
            "{count} step(s) had no legal action in a running episode. End the episode there, or make one legal.",
            device,
        )
        # A host environment refuses such a step itself, before its simulator is sent an illegal action.
        checks_masks = task.masked and not isinstance(env, HostEnv)
        self._mask_parts: list[int] = category_counts(task.action_space).tolist() if checks_masks else []
        # A graph cannot skip its search, so there is a second graph without one, and the host chooses between them.
        self._plan_is_due = HostFlag(device) if controller.plan_steps > 1 else None
        self.captured_decide, self.captured_follow = mode.prepare(self.decide), mode.prepare(self.follow_plan)
        # Each of those two has results of its own, which one graph cannot both read in place.
        fixed_inputs = env.reuses_outcome and self._plan_is_due is None
        self.captured_observe = mode.prepare(self.observe, fixed_inputs)
        self.captured_step = mode.prepare(self.whole_step)
        self.captured_planned_step = mode.prepare(self.whole_planned_step)
        self.register_load_state_dict_post_hook(Collector._look_at_plans)

    def step(self, meanwhile: Callable[[], None] | None = None) -> None:
        """`meanwhile` runs while the simulators do."""
        if self.env.capturable:
            (self.captured_step if self._plans_now() else self.captured_planned_step)()
            self._send_whether_plan_is_due()
            if meanwhile is not None:
                meanwhile()
            return
        decision, action = self.act()
        self._ask_env(self.env.send, action)
        try:
            if meanwhile is not None:
                meanwhile()
        finally:
            outcome = self._ask_env(self.env.collect)  # a simulator cannot be reset while a step is pending
        self.store(decision, self.host_env.filler() if self.host_env and self.env_has_failed else outcome)

    def _ask_env(self, method: Callable[..., Any], *args: Tree) -> Any:
        if self.deferring is None or self.host_env is None:
            return method(*args)
        if not self.env_has_failed:
            self.env_has_failed = True
            with self.deferring():
                result = method(*args)
                self.env_has_failed = False
                return result
        return None

    def act(self) -> tuple[Decision, Tree]:
        """The first half of a step. Also gives the action in the environment's units."""
        return (self.captured_decide if self._plans_now() else self.captured_follow)()

    def store(self, decision: Decision, outcome: Outcome) -> None:
        """The second half."""
        with interrupts.held:
            if self.host_env is not None:
                is_clean = self.border.is_clean(self.host_env.host, self.host_env.floats)
                self.tally.add_step_of(self.host_env, is_clean)
                if self.info_meter is not None and not self.env_has_failed:
                    self.info_meter.add_step_of(self.host_env)
                if not is_clean:
                    self.border.screen_in_place(outcome)
            else:
                outcome = self._received(outcome)
            self.captured_observe(decision, outcome)
        self._send_whether_plan_is_due()

    def take_steps(self, count: int) -> None:
        if self.env.capturable and self._plan_is_due is None:
            repeat(self.captured_step, count)
        else:
            for _ in range(count):
                self.step()

    def whole_step(self) -> None:
        self._finish_step(*self.decide())

    def whole_planned_step(self) -> None:
        self._finish_step(*self.follow_plan())

    def _finish_step(self, decision: Decision, action: Tree) -> None:
        with inference_mode():
            self.observe(decision, self._received(self.env.step(action)))

    def _received(self, outcome: Outcome) -> Outcome:
        """From a simulator on the device."""
        outcome = self.border.conformed(outcome)
        if self.info_meter is not None:
            self.info_meter.add_outcome(self.env, outcome)
        return outcome

    def decide(self) -> tuple[Decision, Tree]:
        with inference_mode():
            return self._with_action(self._act(self.obs, self.carry, self.first, self.rng.generator, True, self.legal))

    def follow_plan(self) -> tuple[Decision, Tree]:
        with inference_mode():
            return self._with_action(self._follow_plan(self.carry, self.obs))

    def _with_action(self, decision: Decision) -> tuple[Decision, Tree]:
        """A host environment refuses an action that is not finite itself."""
        if self.host_env is None:
            decision = decision._replace(action=self.border.safe_action(decision.action))
        return decision, self.actions.decode(decision.action)

    def observe(self, decision: Decision, outcome: Outcome) -> None:
        encode = self.observations.encode
        action, carry, extras = decision
        with inference_mode():
            if self.host_env is None:
                as_played, outcome = outcome, self.border.screen(outcome)
                self.tally.add(as_played._replace(reward=outcome.reward))
            obs, next_obs, reward, terminated, truncated, valid, _, legal, next_legal = outcome
            next_legal = None if self.legal is None else next_legal
            self._remember(
                Step(self.obs, action, reward, encode(next_obs), terminated, truncated, valid, next_legal, extras)
            )
            if self._mask_parts and self.legal is not None:
                free = functools.reduce(operator.and_, (part.any(1) for part in self.legal.split(self._mask_parts, 1)))
                self.stuck.count.add_((valid & ~free).sum())
            torch.logical_or(terminated | truncated, ~valid, out=self.first)
            tree_copy(self.obs, encode(obs))
            tree_copy(self.legal, legal)
            tree_copy(self.carry, carry)
            self._note_whether_plan_is_due()

    @torch.no_grad()
    def restart(self, seed: int) -> None:
        """Begin new episodes, with nothing learned across the gap."""
        obs, legal = check_start(self.env, self.env.reset(seed))
        self.env_has_failed = False
        self._interrupt()
        self.border.restart()
        self.tally.drop_running()
        self.first.fill_(True)
        self.show(obs, legal)
        self._look_at_plans()

    def follow_changes_to_env(self, mode: Mode) -> None:
        """A graph holds the Python values that a task had when it was recorded, so new ones need a new graph."""
        self.captured_step = mode.renewed(self.captured_step, self.whole_step)
        self.captured_planned_step = mode.renewed(self.captured_planned_step, self.whole_planned_step)

    def show(self, obs: Tree, legal: Tensor | None) -> None:
        """Replace what the agent will act on next, from the environment's units."""
        tree_copy((self.obs, self.legal), (self.observations.encode(obs), legal))

    def _look_at_plans(self, keys: Any = None) -> None:
        """After the carry has changed outside a step, as loading changes it."""
        self._note_whether_plan_is_due()
        self._send_whether_plan_is_due()

    def _plans_now(self) -> bool:
        return self._plan_is_due is None or self._plan_is_due.read()

    def _note_whether_plan_is_due(self) -> None:
        if self._plan_is_due is not None:
            torch.any(self._needs_plan(self.carry, self.first), out=self._plan_is_due.value)

    def _send_whether_plan_is_due(self) -> None:
        if self._plan_is_due is not None:
            self._plan_is_due.send()
