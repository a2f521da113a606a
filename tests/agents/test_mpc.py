import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from toys import IMAGE, VECTOR, Anything, Constant, Counter, assert_same, trainer

import hotloop as hl
from hotloop.agents.mpc import is_held_out
from hotloop.errors import DatasetError, SettingError, SpaceError
from hotloop.testing import check_agent

LOPSIDED = Box(np.float32([2, -10]), np.float32([6, 0]))


def quick_mpc(**settings):
    base = {"horizon": 1, "hidden": (32,), "ensemble": 2, "batch_size": 32, "lr": 2e-2, "learning_starts": 40}
    return hl.MPC(**base | {"updates_per_step": 1.0} | settings)


def bandit(rows, reward):
    """One-step episodes, with uniform actions in LOPSIDED."""
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(rows, 1)), rng.uniform(LOPSIDED.low, LOPSIDED.high, (rows, 2))
    spaces = {"observation_space": VECTOR, "action_space": LOPSIDED}
    return hl.OfflineDataset.from_transitions(obs, action, reward(action), obs, np.ones(rows, bool), **spaces)


def near_the_goal(action):
    return -np.abs(action - [5, -7]).sum(-1)


@pytest.mark.parametrize(("terminates", "value"), [(False, 1 + 0.5 + 0.25), (True, 1 + 0.25 + 0.25**2)])
def test_a_time_limit_is_not_an_end(terminates, value):
    """Every second step ends the episode, unannounced."""
    run = trainer(partial(Constant, 2, terminates), quick_mpc(horizon=3, gamma=0.5, population=8, held_out=0))
    run.train(160)
    assert run.policy.value([0.0]) == pytest.approx(value, abs=0.04)


def test_categories_with_a_start_are_learned_and_masks_are_obeyed():
    env = partial(
        Anything, Discrete(2, start=-2), Discrete(4, start=7), lambda obs, action: (action == 9) - action / 20
    )
    run = trainer(env, quick_mpc(population=8))
    run.train(120)
    assert [run.policy.act(obs) for obs in (-2, -1)] == [9, 9] and run.policy.act(-2, legal=[0, 0, 0, 1]) == 10
    assert run.policy.value(-2) == pytest.approx(0.55, abs=0.05)


def test_pretraining_alone_finds_the_best_action_in_the_environments_units(tmp_path):
    run = trainer(None, quick_mpc(iterations=8), dataset=bandit(500, near_the_goal))
    row = run.pretrain(250)
    run.policy.save(tmp_path)
    assert run.policy.act([0.0]) == pytest.approx([5, -7], abs=0.3) and row["updates"] == 250
    assert_same(hl.load_policy(tmp_path, device="cpu").act([0.0]), run.policy.with_options().act([0.0]))


def test_actions_are_random_until_there_is_a_model_and_then_for_the_share_epsilon():
    env = partial(Anything, VECTOR, LOPSIDED)
    run = trainer(env, quick_mpc(epsilon=0.25, smoothing=1.0, population=1), dataset=bandit(50, near_the_goal))

    def explored():  # with this smoothing, every plan stays in the middle of the box
        return run.policy.with_options(deterministic=False).act_batch(np.zeros((2000, 1)))

    assert explored().mean(0) == pytest.approx([4, -5], abs=0.2)
    assert explored().std(0) == pytest.approx(np.array([4, 10]) / math.sqrt(12), rel=0.05)
    run.pretrain(1)
    assert (explored() != [4, -5]).any(1).mean() == pytest.approx(0.25, abs=0.03)


def test_every_member_learns_from_all_of_the_replay(monkeypatch):
    run, batches = trainer(partial(Counter, 100), quick_mpc(population=2, learning_starts=100)), []
    run.train(60)
    monkeypatch.setattr(run.agent, "_update", batches.append)
    for _ in range(20):
        run.agent.fit_model()
    first, second = torch.stack([batch.obs.view(2, -1) for batch in batches], 1)
    assert not first.equal(second) and first.unique().tolist() == second.unique().tolist() == list(range(60))


def test_held_out_transitions_are_measured_but_never_learned_from():
    held_out = is_held_out(2 * torch.arange(100), 0.2).numpy()  # each episode takes two slots
    runs = [
        trainer(None, quick_mpc(held_out=0.2), dataset=bandit(100, lambda a, x=x: a[:, 0] + x * held_out))
        for x in (0, 50)
    ]
    honest, spoiled = (run.pretrain(30) for run in runs)
    assert_same(*(run.agent.controller.state_dict() for run in runs))
    assert honest["training_error"] == spoiled["training_error"] and honest["held_out_error"] < 1
    assert spoiled["held_out_error"] == pytest.approx(50**2 / (4**2 / 12), rel=0.3)  # in units of the variance


@pytest.mark.parametrize("episode", [2, 20, 21, 201])
def test_the_held_out_share_is_even_at_every_step_of_an_episode(episode):
    shares = is_held_out(torch.arange(2000 * episode), 0.05).view(-1, episode).float().mean(0)
    assert (shares - 0.05).abs().max() < 0.01


def test_the_carry_is_the_rest_of_the_plan_and_is_dropped_when_an_episode_begins():
    controller = trainer(Anything(VECTOR, Box(-1, 1)), quick_mpc(horizon=3, smoothing=1.0)).agent.controller
    carry, first = torch.tensor([[0.1], [0.2], [0.3]]).expand(2, -1, -1), torch.tensor([False, True])
    action, carry, _ = controller.act(torch.zeros(2, 1), carry, first, torch.Generator(), False)
    assert_same((action[:, 0], carry[:, :, 0]), (torch.tensor([0.1, 0]), torch.tensor([[0.2, 0.3, 0], [0, 0, 0]])))


def test_updates_follow_transitions_whatever_the_number_of_environments():
    for num_envs in (1, 4):
        run = trainer(Anything, quick_mpc(updates_per_step=0.5, population=4), num_envs=num_envs)
        assert run.train(60)["updates"] == 10


@pytest.mark.parametrize(
    "env",
    [partial(Anything, masked=True), partial(Anything, Dict(gear=Discrete(2), body=Box(-1, 1, (2, 2))), LOPSIDED)],
    ids=["discrete-masked", "box-nested"],
)
def test_it_passes_the_graph_checks(env):
    check_agent(quick_mpc(horizon=2, iterations=2, population=5, learning_starts=3), env, steps=10)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Dict(camera=IMAGE), Discrete(2), "cannot model images"),
        (VECTOR, MultiDiscrete([2, 3]), "Box or Discrete actions"),
        (VECTOR, Box(np.float32([-1, -np.inf]), np.float32([1, np.inf])), "dimension 1 is unbounded"),
        (VECTOR, Box(np.finfo(np.float32).min, np.finfo(np.float32).max), "dimension 0 is unbounded"),
    ],
)
def test_spaces_that_it_cannot_model_are_refused(observations, actions, message):
    with pytest.raises(SpaceError, match=message):
        trainer(Anything(observations, actions), hl.MPC())


def test_bad_settings_and_a_dataset_without_rewards_are_refused():
    for settings in ({"population": 10, "elites": 11}, {"horizon": 0}, {"rule": "best"}, {"held_out": 1}):
        with pytest.raises(SettingError, match=next(iter(settings))):
            hl.MPC(**settings)
    with pytest.raises(SettingError, match=r"elites \(50\) is more than population \(40\)"):
        trainer("Pendulum-v1", hl.MPC(elites=50))
    with pytest.raises(DatasetError, match="has none"):
        trainer(None, hl.MPC(), dataset=bandit(10, lambda action: None))
