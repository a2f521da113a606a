from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from toys import assert_same, small_dqn, small_sac, trainer

import hotloop as hl
from hotloop.errors import CheckpointError, EnvError, SettingError, SpaceError
from hotloop.testing import check_agent

LINE = Box(-20, 20, (1,))
GOALS = Dict(achieved_goal=LINE, desired_goal=LINE)


def reached(achieved, desired):
    return (achieved - desired).abs()[:, 0] < 0.5


def pay(achieved, desired):
    return reached(achieved, desired).float() - 1


def three_steps(goal=9.0, ends=False, steps=1, **settings):
    """One episode, which achieves 1, 2 and 3. Gives how often each (start, goal, reward, discount) is drawn."""
    hindsight = hl.Hindsight(**{"share": 1.0, "reward": pay} | settings)
    replay = hl.TransitionReplay(
        20, GOALS, Discrete(2), n_step=steps, gamma=0.9, hindsight=hindsight, device="cpu", seed=0
    )
    for t in range(3):
        obs, next_obs = ({"achieved_goal": [[x]], "desired_goal": [[goal]]} for x in (t, t + 1.0))
        replay.add(obs, [0], [float(t + 1 == goal) - 1], next_obs, [ends and t == 2], [t == 2])
    batch = replay.sample(9000)
    assert batch.obs["desired_goal"].equal(batch.next_obs["desired_goal"])
    columns = batch.obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0], batch.reward, batch.discount
    return Counter(zip(*(x.double().round(decimals=3).tolist() for x in columns), strict=True))


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [("future", [[1, 2, 3], [2, 3], [3]]), ("final", [[3]] * 3), ("episode", [[1, 2, 3]] * 3)],
)
def test_each_strategy_draws_its_goals_evenly_and_pays_for_them(strategy, goals):
    wanted = {(t, g, float(g == t + 1) - 1, 0.9): 3000 / len(goals[t]) for t in range(3) for g in goals[t]}
    assert three_steps(strategy=strategy) == pytest.approx(wanted, rel=0.1)


def test_only_its_share_is_relabelled():
    assert sum(count for row, count in three_steps(share=0.8).items() if row[1] == 9) == pytest.approx(1800, rel=0.1)


@pytest.mark.parametrize(("terminated", "outcome"), [(None, (-1.81, 0.729)), (reached, (-1, 0))])
def test_three_steps_are_summed_under_one_goal_and_stop_where_it_ends_the_episode(terminated, outcome):
    assert [row[2:] for row in three_steps(steps=3, terminated=terminated) if row[:2] == (0, 2)] == [outcome]


@pytest.mark.parametrize("function", [reached, None], ids=["given", "seen in the real steps"])
def test_an_ending_that_the_old_goal_caused_becomes_a_truncation(function):
    rows = three_steps(goal=3.0, ends=True, strategy="episode", terminated=function)
    assert {row[1:] for row in rows if row[0] == 2} == {(1, -1, 0.9), (2, -1, 0.9), (3, 0, 0)}
    assert {row[1:] for row in rows if row[0] == 0} == {(1, 0, 0), (2, -1, 0.9), (3, -1, 0.9)}


def test_a_fall_stays_a_termination_under_any_goal():
    rows = three_steps(ends=True, strategy="episode", terminated=reached)
    assert {row[3] for row in rows if row[0] == 2} == {0}


class Slide(gym.Env):
    """As Gymnasium-Robotics' mazes: the reward takes batches, and the ending takes one norm over all it is given."""

    observation_space, action_space = GOALS, Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-3, 3, (2, 1))
        return self.look(), {}

    def look(self):
        return {"achieved_goal": np.float32(self.place), "desired_goal": np.float32(self.goal)}

    def step(self, action):
        self.place = self.place + action
        ended = self.compute_terminated(self.place, self.goal, {})
        return self.look(), float(self.compute_reward(self.place, self.goal, {})), ended, False, {"is_success": ended}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.1)

    def state_dict(self):
        return {"place": self.place, "goal": self.goal}

    def load_state_dict(self, state):
        self.place, self.goal = state["place"], state["goal"]


def slide():
    return gym.wrappers.TimeLimit(Slide(), 10)


def pay_on_slide(achieved, desired, tolerance=0.1):
    return ((achieved - desired).norm(dim=1) < tolerance).float() - 1


@pytest.mark.parametrize("workers", [False, True])
def test_an_environments_own_functions_are_used_row_by_row_where_they_must_be(workers):
    env = gym.vector.AsyncVectorEnv([slide] * 2) if workers else slide
    with trainer(env, small_sac(hindsight=True)) as run:
        run.train(60)
        batch = run.agent.replay.sample(500)
    arrived = (batch.next_obs["achieved_goal"] - batch.obs["desired_goal"]).abs()[:, 0] < 0.1
    assert 0.1 < arrived.float().mean() < 0.9
    assert batch.reward.equal(arrived.float() - 1) and (batch.discount == 0).equal(arrived)


@pytest.mark.parametrize("hindsight", [True, hl.Hindsight(reward=pay_on_slide)], ids=["on the host", "in tensors"])
def test_hindsight_keeps_the_rules_of_a_graph(hindsight):
    check_agent(small_sac(hindsight=hindsight, n_step=2, frame_stack=2, prioritized=True), slide, steps=40)


def test_sac_learns_to_reach_a_small_goal_with_hindsight():
    run = trainer(
        slide, hl.SAC(hindsight=True, hidden=(32, 32), batch_size=64, lr=5e-3, learning_starts=200, gamma=0.9)
    )
    run.train(1500)
    assert run.evaluate(20).success_rate >= 0.9


def test_dqn_takes_stable_baselines_bit_flipping_as_it_is():
    envs = pytest.importorskip("stable_baselines3.common.envs")
    run = trainer(partial(envs.BitFlippingEnv, 5), hl.DQN(hindsight=True, learning_starts=100, hidden=(64,), lr=5e-3))
    run.train(3000)
    assert run.agent.settings.n_step == 1 and run.agent.replay.relabeller.ends_on_success
    assert run.evaluate(20).success_rate >= 0.9


def test_its_settings_are_saved_and_a_policy_needs_none_of_its_code(tmp_path):
    run = trainer(slide, small_sac(hindsight=hl.Hindsight(strategy="episode", share=0.5)), total_steps=260)
    run.train(205)
    run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, slide, device="cpu", progress=False)
    run.train(), resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())
    trainer(slide, small_sac(hindsight=hl.Hindsight(reward=pay_on_slide))).save(tmp_path)
    assert hl.load_policy(tmp_path).act({"achieved_goal": [0], "desired_goal": [1]}).shape == (1,)
    with pytest.raises(CheckpointError, match="your own hindsight"):
        hl.Trainer.load(tmp_path, slide)


class NeedsInfo(Slide):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 if achieved_goal is self.place else info["distance"]


@pytest.mark.parametrize(
    ("env", "hindsight", "error", "cause"),
    [
        ("Pendulum-v1", True, SpaceError, "achieved_goal.*a Box"),
        (lambda: gym.wrappers.TransformReward(slide(), lambda r: 2 * r), True, SettingError, "is -1 where .* paid -2"),
        (slide, hl.Hindsight(reward=partial(pay_on_slide, tolerance=0.13)), SettingError, "is 0 where .* -1"),
        (slide, hl.Hindsight(reward=lambda a, d: -torch.ones_like(a)), SettingError, r"shape \[\d+, 1\]"),
        (slide, hl.Hindsight(terminated=lambda a, d: a[:, 0] < 99), SettingError, "where the environment did not"),
        (NeedsInfo, True, EnvError, "from the two goals alone"),
    ],
)
def test_what_would_make_it_learn_the_wrong_thing_is_named_before_training(env, hindsight, error, cause):
    with pytest.raises(error, match=cause):
        trainer(env, small_sac(hindsight=hindsight))


def test_a_bad_setting_is_named():
    with pytest.raises(SettingError, match=r"hindsight must be true or false or an hl\.Hindsight"):
        small_dqn(hindsight="future")
    with pytest.raises(SettingError, match="share must be a number from 0 to 1"):
        hl.Hindsight(share=4)


class Dense(Slide):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


def minus_distance(achieved, desired):
    return -(achieved - desired).norm(dim=1)


@pytest.mark.parametrize("says_when", [True, False])
def test_under_a_dense_reward_a_relabelled_success_ends_the_episode(says_when):
    env = gym.wrappers.TimeLimit(Dense(), 10)
    run = trainer(env if says_when else Hidden(env), small_sac(hindsight=hl.Hindsight(reward=minus_distance)))
    run.train(150)
    batch = run.agent.replay.sample(2000)
    distance = (batch.next_obs["achieved_goal"] - batch.obs["desired_goal"]).abs()[:, 0]
    assert (distance < 0.5).any() and (batch.discount[distance < 0.5] == 0).all()
    assert (batch.discount[distance > (0.5 if says_when else 0.6)] > 0).all()


class Hidden(gym.Env):
    """The same task without its functions."""

    def __init__(self, env):
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.reset, self.step = env.reset, env.step


def test_a_bonus_that_the_goal_reward_lacks_is_noticed_in_training():
    run = trainer(slide, small_sac(hindsight=True), total_steps=200)
    run.train(40)
    run.agent.shape_reward = lambda step: step.reward + 10
    with pytest.warns(hl.HotloopWarning, match="paid (9|10) where hindsight's reward is"):
        run.train(10)


def test_goals_that_are_categories_reach_the_environments_function_in_its_own_units():
    class Signed(gym.Env):
        observation_space = Dict(dict.fromkeys(GOALS, gym.spaces.MultiDiscrete([9], start=[-4])))
        action_space = Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.step(0)[0], {}

        def step(self, action):
            place, goal = self.np_random.integers(-4, 5, 1), np.array([2])
            return (
                {"achieved_goal": place, "desired_goal": goal},
                self.compute_reward(place, goal, {}),
                False,
                False,
                {},
            )

        def compute_reward(self, achieved_goal, desired_goal, info):
            return np.float32(achieved_goal[..., 0] * desired_goal[..., 0])

    run = trainer(Signed, small_dqn(hindsight=True, n_step=1))
    run.train(30)
    batch = run.agent.replay.sample(50)
    assert batch.reward.equal(((batch.next_obs["achieved_goal"] - 4) * (batch.obs["desired_goal"] - 4))[:, 0].float())


def test_sac_sees_relabelled_goals_in_usual_units_when_the_real_goal_never_moves():
    class FixedGoal(Slide):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.goal = np.array([2.0])
            return self.look(), {}

    run = trainer(lambda: gym.wrappers.TimeLimit(FixedGoal(), 10), small_sac(hindsight=True))
    run.train(100)
    seen = run.agent.controller.normalizer(dict.fromkeys(GOALS, torch.tensor([[-1.0], [1.0]])))
    assert seen["desired_goal"].abs().max() < 3
    torch.testing.assert_close(seen["desired_goal"], seen["achieved_goal"])
