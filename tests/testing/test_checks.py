"""The four graph checks pass on the shipped agents, and each fails on a planted bug."""

from functools import partial

import pytest
import torch
from toys import IMAGE, MIXED_ACTIONS, NESTED, Anything, small_dqn, small_ppo

import hotloop as hl
from hotloop.agents.dqn import DQNAgent
from hotloop.errors import CaptureError, SettingError
from hotloop.testing import CHECKS, check_agent

paying = partial(Anything, pay=lambda obs, action: 1.0)
AGENTS = {
    "dqn": (small_dqn(target_interval=2), "CartPole-v1", 80),
    "dqn-everything": (small_dqn(quantiles=3, frame_stack=2, double=False), partial(paying, IMAGE, masked=True), 50),
    "ppo": (small_ppo(rollout_steps=4, recurrent=True), partial(paying, masked=True), 200),
    "ppo-nested": (small_ppo(rollout_steps=2, actor_keys=("body",)), partial(paying, NESTED, MIXED_ACTIONS), 96),
}


@pytest.mark.parametrize("name", AGENTS)
def test_the_agents_pass(name):
    algorithm, env, steps = AGENTS[name]
    assert check_agent(algorithm, env, steps=steps) is None


class HostRead(DQNAgent):
    def loss(self, predicted, target):
        return super().loss(predicted, target) / max(1, target.max().item())


class FrozenNumber(DQNAgent):
    def anneal(self, clock):
        self.scale = 1 + clock.steps

    def loss(self, predicted, target):
        return super().loss(predicted, target / self.scale)


class ReboundTensor(DQNAgent):
    def sync_target(self):
        for target, online in zip(self.target.parameters(), self.controller.parameters(), strict=True):
            target.data = online.detach() + 0


class StrayTensor(DQNAgent):
    scale = torch.tensor(2.0)

    def loss(self, predicted, target):
        return super().loss(predicted, target) * self.scale


class RareBranch(DQNAgent):
    calls = 0

    def update(self):
        self.calls += 1
        if self.calls % 1000 == 0:
            self.sync_target()
        return super().update()


def with_agent(agent):
    class Planted(hl.DQN):
        def build(self, spec, run):
            return agent(self, spec, run)

    return Planted(**vars(small_dqn(target_interval=3)))


@pytest.mark.parametrize(
    ("agent", "caught_by"),
    [
        (HostRead, {"guard", "meta", "replay"}),
        (FrozenNumber, {"replay"}),
        (ReboundTensor, {"replay", "host state"}),
        (StrayTensor, {"meta"}),
        (RareBranch, {"host state"}),
    ],
)
def test_a_planted_bug_is_caught(agent, caught_by):
    failed = set()
    for name, check in CHECKS.items():
        try:
            check(with_agent(agent), "CartPole-v1", 80)
        except CaptureError:
            failed.add(name)
    assert failed == caught_by


def test_a_run_too_short_to_check_is_refused():
    with pytest.raises(SettingError, match="too few"):
        check_agent(hl.DQN(), "CartPole-v1", steps=10)
