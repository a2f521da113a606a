"""The checks pass on the shipped agents, and each fails on a planted bug."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from toys import IMAGE, MIXED_ACTIONS, NESTED, Anything, random_play, small_dqn, small_fmq, small_ppo

import hotloop as hl
from hotloop.agents.dqn import DQNAgent
from hotloop.errors import CaptureError, CheckpointError, SettingError
from hotloop.testing import check_agent, count_launches
from hotloop.testing.checks import CHECKS, Case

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


def test_fmq_passes_in_both_phases():
    algorithm = small_fmq(chunk=2, anchor_tau=0.1, learning_starts=0)
    assert check_agent(algorithm, "hotloop/Pendulum-v1", steps=12, dataset=random_play()) is None


@pytest.mark.parametrize(
    ("file", "name", "settings", "steps"),
    [
        ("td3", "TD3", {"learning_starts": 4, "capacity": 50}, 20),
        ("ppo_intrinsic_reward", "CuriousPPO", {"rollout_steps": 2, "minibatch_size": 16, "epochs": 1}, 112),
    ],
)
def test_the_examples_pass(file, name, settings, steps):
    algorithm = runpy.run_path(Path(__file__).parents[2] / "examples" / f"{file}.py")[name]
    assert check_agent(algorithm(hidden=(8,), **settings), "Pendulum-v1", steps=steps) is None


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


class Unsaved(DQNAgent):
    def __init__(self, *args):
        super().__init__(*args)
        self.size = torch.ones((), device=self.device)

    def loss(self, predicted, target):
        return super().loss(predicted, target / self.size.mul_(1.1))


def with_agent(agent):
    class Planted(hl.DQN):
        def build(self, spec, run):
            return agent(self, spec, run)

    return Planted(**vars(small_dqn(target_interval=3)))


@pytest.mark.parametrize(
    ("agent", "caught_by", "line"),
    [
        (HostRead, {"guard", "meta", "replay"}, "target.max().item()"),
        (FrozenNumber, {"replay"}, "target / self.scale"),
        (ReboundTensor, {"replay", "host state"}, "agent.target.head.weight0"),
        (StrayTensor, {"meta"}, "* self.scale"),
        (RareBranch, {"host state"}, "self.calls += 1"),
        (Unsaved, {"resume"}, "self.size = torch.ones"),
    ],
)
def test_a_planted_bug_is_caught_at_its_line(agent, caught_by, line):
    failed = {}
    for name, check in CHECKS.items():
        try:
            check(Case(with_agent(agent), "CartPole-v1", 80))
        except (CaptureError, CheckpointError) as error:
            failed[name] = str(error)
    assert failed.keys() == caught_by and line in next(iter(failed.values()))


def test_a_run_too_short_to_check_is_refused():
    with pytest.raises(SettingError, match="too few"):
        check_agent(hl.DQN(), "CartPole-v1", steps=10)


def test_the_launches_of_an_agent_that_only_imitates_are_counted():
    pytest.importorskip("triton")
    assert count_launches(hl.BC(hidden=(4,)), "Pendulum-v1", 0, dataset=random_play()).keys() == {"BCAgent.update"}
