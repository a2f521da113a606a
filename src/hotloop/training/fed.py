"""A trainer that is fed its steps one by one, in the place of taking them. Its log and its files are any trainer's."""

import copy
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete

from hotloop.contract import Decision
from hotloop.envs.host import EVERY_ROW, HostEnv
from hotloop.envs.results import put
from hotloop.errors import SpaceError
from hotloop.training.collector import Collector
from hotloop.training.meters import add_totals
from hotloop.training.progress import ProgressBar
from hotloop.training.reported import Transition, are_equal
from hotloop.training.signals import Signals
from hotloop.training.trainer import Trainer
from hotloop.trees import Tree, tree_copy, tree_map

SHORTEST_OPEN_HORIZON = 50_000  # steps that schedules follow without total_steps, until half of them are done


class YourLoop(HostEnv):
    """Stands for the user's environment. A step gives the transition that it was fed, or else a filler row."""

    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, masked: bool, device: torch.device
    ) -> None:
        super().__init__(1, observation_space, action_space, device)
        if masked and not isinstance(action_space, Discrete | MultiDiscrete):
            raise SpaceError(f"masked=True needs Discrete or MultiDiscrete actions, not {action_space}. Leave it out.")
        self.masked = masked
        self.fed: Transition | None = None
        self.latest_obs: Tree = None  # of the running episode, if there is one
        space = copy.deepcopy(observation_space)
        space.seed(0)
        put(self.host.obs, 0, space.sample())
        self.host.legal[:] = True

    def show(self, obs: Tree) -> None:
        """Make `obs` what a reset gives."""
        self._await_upload()
        put(self.host.obs, EVERY_ROW, obs)

    def state_dict(self) -> dict[str, Any]:
        return {"latest_obs": self.latest_obs}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self.latest_obs = state.get("latest_obs")
        return "latest_obs" in state

    def _reset(self, seed: int) -> None:
        self.latest_obs = None

    def _send(self, action: Tree) -> None:
        pass

    def _collect(self) -> None:
        host, step, self.fed = self.host, self.fed, None
        if step is None:
            host.valid[:] = False
            return
        put(host.obs, EVERY_ROW, step.next_obs)
        put(host.next_obs, EVERY_ROW, step.next_obs)
        host.reward[:], host.terminated[:], host.truncated[:] = step.reward, step.terminated, step.truncated
        if step.next_legal is not None:
            host.next_legal[:] = step.next_legal
        self.latest_obs = None if step.ends else step.next_obs


class FedTrainer(Trainer):
    """Its `env` is a `YourLoop`. Call `begin` before the first step, and again after pretraining."""

    env: YourLoop
    _learner_options: dict[str, Any] | None = None  # a checkpoint keeps them beside the trainer's

    @property
    def collector(self) -> Collector:
        assert self.engine.collector is not None
        return self.engine.collector

    @property
    def signals(self) -> Signals:
        return self._loop.signals

    @torch.inference_mode(False)
    def begin(self) -> None:
        """Set the schedules for acting, and take the run's folder."""
        if self._online.open_horizon:  # a trainer's open-ended run, whose last call's end says nothing here
            self._online.total = self._online.open_horizon = None
        self.engine.anneal(self.steps, self._horizon())
        if self._folder:
            self._folder.open(self._config(), self.pretrained + self.steps)
        self._timed_from = time.perf_counter(), self.steps
        self._bar = ProgressBar(self._online, 0, False, {})

    @torch.inference_mode(False)
    def prepare(self, learner_options: dict[str, Any]) -> None:
        """Once, before all else. A graph reads each step's action, carry and flag from the tensors made here."""
        self._learner_options, self._began_at = learner_options, self.pretrained + self.steps
        space = copy.deepcopy(self.env.action_space)
        action = self._encoded(tree_map(lambda x: np.array(x)[None], space.sample()))
        self._takeover = torch.zeros(1, dtype=torch.bool, device=self.device)
        self._decision = Decision(action, self.agent.controller.initial_carry(1), {"takeover": self._takeover})

    @torch.inference_mode(False)
    def feed(self, step: Transition, carry: Tree, takeover: bool, figures: dict[str, float]) -> None:
        """Store a step, learn what is due, and log or save if it is time. Rows give the means of `figures`."""
        engine, phase, since = self.engine, self._online, self.steps
        self._store(step, carry, takeover)
        phase.done += 1
        add_totals(engine.updater.totals, {name: [x, 1] for name, x in (figures | {"takeover_rate": takeover}).items()})
        try:
            engine.updater.learn(engine.clock(phase.done, self._horizon()))
            if phase.total is not None:
                phase.plan(1)  # which warns past the end
        finally:
            phase.asked = phase.done
        self._on_pause(phase, self._bar, since)
        self._loop.raise_failure()

    @torch.inference_mode(False)
    def finish(self) -> None:
        """Log the last row, save into the run's folder if anything is new, and close."""
        try:
            if self.steps > self._online.logged:
                self._log(self._online, self._bar)
        finally:
            try:
                if self._folder and self.pretrained + self.steps > self._began_at:
                    self._checkpoint(self._folder)
            finally:
                self.close()
                self._closed = False  # no simulator is gone, so a later save still holds the running episode
        self._loop.raise_failure()

    def _store(self, step: Transition, carry: Tree, takeover: bool) -> None:
        engine, env = self.engine, self.env
        if engine.mid_step or not are_equal(step.obs, env.latest_obs):
            env.show(step.obs)
            if engine.mid_step or env.latest_obs is not None:
                engine.restart_episodes(self.steps)
            else:
                self.collector.show(*env.reset(0))
        engine.mid_step, env.fed = True, step
        tree_copy(self._decision[:2], (self._encoded(step.action), carry))
        self._takeover.fill_(takeover)
        self.collector.store(self._decision, env.collect())
        engine.mid_step = False

    def _encoded(self, action: Tree) -> Tree:
        return self.collector.actions.encode(tree_map(lambda x: torch.tensor(x, device=self.device), action))

    def _horizon(self) -> int:
        """Without an end, schedules stop half way, where a decaying rate is still well above 0."""
        return self._online.horizon or max(SHORTEST_OPEN_HORIZON, 2 * self.steps)

    def _options(self) -> dict[str, Any]:
        return super()._options() | (self._learner_options or {})
