from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from toys import IMAGE, Anything, Constant, Counter, assert_same, small_dqn, trainer

import hotloop as hl
from hotloop.errors import SettingError, SpaceError
from hotloop.losses import quantile_loss
from hotloop.replay import Transitions


def agent_with_tables(online, target, **settings):
    """Networks that give these Q-values whatever they see."""
    run = trainer(Anything(action_space=Discrete(len(online))), small_dqn(hidden=(), dueling=False, **settings))
    for network, table in ((run.agent.controller.network, online), (run.agent.target, target)):
        network.head.weight0.data.zero_()
        network.head.bias0.data.copy_(torch.tensor(table))
    return run.agent


def batch(reward, discount, weights=(1.0,), next_legal=None, next_obs=0.0):
    rows = len(weights)
    obs, reward, discount = torch.zeros(rows, 1), torch.tensor(reward), torch.tensor(discount)
    action = torch.zeros(rows, dtype=torch.int64)
    return Transitions(
        obs, action, reward, obs + next_obs, discount, next_legal, torch.arange(rows), torch.tensor(weights)
    )


@pytest.mark.parametrize(
    ("double", "legal", "next_value"),
    [(True, None, 20), (False, None, 30), (True, [1, 0, 1], 10), (False, [0, 1, 1], 20)],
)
def test_the_target(double, legal, next_value):
    agent = agent_with_tables([1, 3, 2], [30, 20, 10], double=double)
    mask = None if legal is None else torch.tensor([legal]).bool()
    assert agent.q_target(batch([1.0], [0.5], next_legal=mask)).item() == 1 + 0.5 * next_value


def test_a_terminal_observation_is_never_used():
    agent = agent_with_tables([1, 3], [30, 20])
    assert agent.q_target(batch([1.0], [0.0], next_obs=np.nan)).item() == 1


def test_weights_scale_the_loss_but_not_the_priorities(monkeypatch):
    agent = agent_with_tables([0, 0], [0, 0], alpha=1.0)
    monkeypatch.setattr(agent.replay, "draw", lambda size: batch([1.0, 3.0], [0.0, 0.0], weights=[1.0, 0.5]))
    assert agent.update()["loss"].item() == 2.75
    assert agent.replay.sampler.sum_tree.leaves[:2].tolist() == pytest.approx([1, 3], abs=1e-5)


def test_dueling_centres_the_advantages():
    network = trainer(Anything(action_space=Discrete(3)), small_dqn(hidden=())).agent.controller.network
    network.head.bias0.data.copy_(torch.tensor([10, 1, 2, 6]))
    assert network(torch.zeros(1, 1)).tolist() == [[8, 9, 13]]


def test_the_quantile_loss_is_least_at_the_quantiles():
    predicted = torch.tensor([[125.0, 375, 625, 875]], requires_grad=True)
    quantile_loss(predicted, torch.arange(1000.0)[None] + 0.5, 1e-3).sum().backward()
    assert_same(predicted.grad, torch.zeros(1, 4), 1e-5)
    assert quantile_loss(torch.tensor([[0.0, 0.0]]), torch.tensor([[3.0]]), 1.0).item() == 2.5 * (0.25 + 0.75)


@pytest.mark.parametrize(
    ("settings", "terminates", "value"),
    [({}, False, 10), ({"quantiles": 4, "reward_scale": 0.5}, False, 10), ({"n_step": 1}, True, 1 / (1 - 0.9 * 0.8))],
)
def test_a_time_limit_is_not_a_termination(settings, terminates, value):
    algorithm = small_dqn(gamma=0.9, lr=0.02, updates_per_step=1, prioritized=False, **settings)
    run = trainer(partial(Constant, 5, terminates), algorithm, num_envs=2)
    run.train(700)
    assert run.policy.value([0.0]) == pytest.approx(value, rel=0.1)


def test_categories_that_start_elsewhere():
    env = partial(Anything, Discrete(3, start=-2), Discrete(4, start=7), lambda obs, action: action == 9)
    run = trainer(env, small_dqn(gamma=0.0, lr=0.01))
    run.train(500)
    assert [run.policy.act(obs) for obs in (-2, -1, 0)] == [9, 9, 9]


def test_stored_stacks_are_what_the_policy_saw():
    run = trainer(partial(Anything, IMAGE, length=4), small_dqn(frame_stack=3, learning_starts=99), total_steps=10)
    seen = []
    for _ in range(10):
        run.train(1)
        seen.append(run.engine.collector.carry[0].clone())
    assert run.agent.replay.sample(10).obs.equal(torch.stack(seen))
    assert (seen[4] == seen[4][0]).all() and not (seen[3] == seen[3][0]).all()


@pytest.mark.parametrize(("num_envs", "per_step"), [(1, 0.25), (8, 0.25), (3, 0.1), (2, 2)])
def test_updates_follow_transitions_whatever_the_number_of_environments(num_envs, per_step):
    run = trainer(Counter, small_dqn(updates_per_step=per_step, target_interval=10), num_envs=num_envs)
    run.train(120)
    assert run.updates == run.agent.optimizer.steps == 100 * per_step
    in_step = run.agent.target.head.weight0.equal(run.agent.controller.network.head.weight0)
    assert in_step == (run.updates % 10 == 0)


def test_diverging_values_bring_one_warning():
    run = trainer(Constant, small_dqn(), log_every=30)
    run.agent.controller.network.head.bias1.data.fill_(1e5)
    with pytest.warns(hl.HotloopWarning, match="diverging.*Lower lr") as caught:
        run.train(120)
    assert len(caught) == 1


def test_continuous_actions_are_refused():
    with pytest.raises(SpaceError, match=r"Discrete actions.*PPO"):
        trainer(Anything(action_space=Box(-1, 1, (2,))), hl.DQN())


@pytest.mark.parametrize(
    "setting",
    [
        {"gamma": 1.5},
        {"lr": -1},
        {"n_step": 0},
        {"batch_size": 2.5},
        {"hidden": 64},
        {"double": "no"},
        {"alpha": np.nan},
    ],
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(SettingError, match=next(iter(setting))):
        hl.DQN(**setting)
