"""DQN on a dataset, with CQL's penalty."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from toys import Anything, assert_same, random_play, small_dqn, snapshot, trainer

import hotloop as hl
from hotloop.errors import DatasetError
from hotloop.losses import conservative_penalty


def one_step_episodes(actions, rewards):
    episodes = [
        {"observations": np.ones((2, 1)), "actions": [action], "rewards": [reward], "terminations": True}
        for action, reward in zip(actions, rewards, strict=True)
    ]
    return hl.OfflineDataset.from_episodes(episodes, action_space=Discrete(3))


def q_values(run):
    network = run.agent.controller.network
    return network.expected(network(torch.ones(1, 1)))[0].detach()


def test_the_penalty_has_its_closed_form_and_leaves_illegal_actions_out():
    q, action = torch.tensor([[1.0, 2, 3]] * 3, requires_grad=True), torch.tensor([2, 2, 0])
    assert conservative_penalty(q, action)[0].item() == pytest.approx(0.4076, abs=1e-4)
    penalty = conservative_penalty(q, action, torch.tensor([[1, 1, 1], [0, 1, 1], [0, 0, 0]]).bool())
    assert penalty.tolist() == pytest.approx([0.4076, math.log(1 + math.exp(-1)), 0], abs=1e-4)
    (gradient,) = torch.autograd.grad(penalty.sum(), q)
    assert gradient[1, 0] == 0 and not gradient[2].any()


@pytest.mark.parametrize("quantiles", [None, 4])
def test_the_loss_is_the_td_loss_plus_the_weighted_penalty_of_the_mean_values(quantiles):
    dataset = one_step_episodes([1], [2.0])
    plain, conservative = (
        trainer(None, small_dqn(cql_weight=weight, quantiles=quantiles), dataset=dataset) for weight in (0, 3)
    )
    q = q_values(plain)
    penalty, row = float(q.logsumexp(0) - q[1]), conservative.pretrain(1)
    assert row["cql_penalty"] == pytest.approx(penalty, rel=1e-5)
    assert row["loss"] == pytest.approx(plain.pretrain(1)["loss"] + 3 * penalty, rel=1e-5)


@pytest.mark.parametrize("quantiles", [None, 4])
def test_an_action_that_the_dataset_lacks_is_avoided_only_with_the_penalty(quantiles):
    """Both recorded actions cost something, so an untrained value near 0 looks best."""
    dataset = one_step_episodes([0, 1], [-3.0, -2.0])
    for weight, choice in ((0, 2), (1, 1)):
        settings = small_dqn(cql_weight=weight, quantiles=quantiles, dueling=False, hidden=(), lr=0.05)
        (run := trainer(None, settings, dataset=dataset)).pretrain(200)
        assert run.policy.act(np.ones(1)) == choice


def test_without_the_penalty_values_reach_the_bellman_fixed_point():
    episode = {"observations": np.arange(4), "actions": [0, 0, 0], "rewards": [0.0, 0.0, 1.0], "terminations": True}
    dataset = hl.OfflineDataset.from_episodes([episode])
    (run := trainer(None, small_dqn(cql_weight=0, gamma=0.5, n_step=1, lr=0.02), dataset=dataset)).pretrain(200)
    assert [run.policy.value(obs) for obs in range(3)] == pytest.approx([0.25, 0.5, 1], abs=0.02)


def test_the_online_penalty_knows_which_actions_were_legal():
    class Showing(Anything):
        def look(self):
            _, info = super().look()
            return np.float32([*info["action_mask"], self.time]), info

    env = partial(Showing, Box(0, 9, (5,)), masked=True)
    dataset = hl.OfflineDataset.from_episodes([{"observations": np.zeros((2, 5)), "actions": [0], "rewards": [0.0]}])
    run = trainer(env, small_dqn(online_cql_weight=1, capacity=23), dataset=dataset, num_envs=2)
    assert run.train(100)["cql_penalty"] > 0
    batch = run.agent.replay.draw(200)
    is_known = batch.obs[:, 4:] > 0
    assert 0 < is_known.sum() < 100
    assert_same(run.agent.replay.legal_actions(batch.indices), (batch.obs[:, :4] > 0) | ~is_known)


def test_a_run_without_an_environment_keeps_no_replay_and_can_be_given_one(tmp_path):
    dataset = random_play("CartPole-v1")
    alone = trainer(None, small_dqn(), dataset=dataset)
    beside = trainer("hotloop/CartPole-v1", small_dqn(), dataset=dataset, num_envs=2)
    for run in (alone, beside):
        run.pretrain(7)
    assert alone.agent.replay.online.size < 5
    alone.save(tmp_path)
    later = hl.Trainer.load(tmp_path, "hotloop/CartPole-v1", num_envs=2)
    for run in (later, beside):
        row = run.train(60)
    assert row["updates"] == 17 and "cql_penalty" not in row
    assert_same(snapshot(later.agent), snapshot(beside.agent))


def test_a_dataset_without_rewards_is_sent_to_cloning():
    with pytest.raises(DatasetError, match="BC imitates"):
        trainer(None, hl.DQN(), dataset=hl.OfflineDataset.from_episodes([{"observations": [0, 1], "actions": [0]}]))


@pytest.mark.parametrize("on_host", [False, True])
def test_hindsight_relabels_the_dataset_offline(on_host):
    """The recorded goal is never reached, so only a relabelled row pays."""

    class Reaching(Anything):
        def compute_reward(self, achieved, desired, info):
            return np.float32(achieved == desired)[..., 0]

    space = Dict(achieved_goal=Box(0, 1, (1,)), desired_goal=Box(2, 3, (1,)))
    reward = None if on_host else lambda achieved, desired: (achieved == desired)[:, 0].float()
    settings = small_dqn(hindsight=hl.Hindsight(reward=reward), n_step=1, gamma=0, cql_weight=0, lr=0.03)
    env = partial(Reaching, space, length=1)
    run = trainer(env if on_host else None, settings, dataset=random_play(env, 20), log_every=30)
    assert run.pretrain(90)["q_mean"] == pytest.approx(0.8, abs=0.1)
    assert run.agent.replay.relabeller.on_host == on_host
