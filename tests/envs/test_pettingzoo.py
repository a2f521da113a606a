"""One policy for all the agents of a parallel environment."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiBinary
from toys import VECTOR, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.errors import EnvError, SpaceError

pettingzoo = pytest.importorskip("pettingzoo")
RAW = {"normalize_observations": False, "normalize_returns": False}


class Shifts(pettingzoo.ParallelEnv):
    """Each agent is there from one step to another, sees the time, and earns 1 a step. Only x terminates."""

    def __init__(self, **shifts):
        self.shifts = shifts or {"x": (0, 1), "y": (0, 2)}
        self.possible_agents = list(self.shifts)

    def observation_space(self, agent):
        return VECTOR

    def action_space(self, agent):
        return Discrete(3)

    def look(self, agents):
        self.agents = [name for name, (start, end) in self.shifts.items() if start <= self.time < end]
        shown = {*agents, *self.agents}
        return {name: np.float32([self.time]) for name in shown}, {name: {"time": self.time} for name in shown}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.look([])

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        obs, infos = self.look(actions)
        left = {name: name not in self.agents for name in actions}
        terminated, truncated = ({name: x and (name == "x") == is_x for name, x in left.items()} for is_x in (1, 0))
        return obs, dict.fromkeys(actions, 1.0), terminated, truncated, infos


def test_an_agent_that_has_left_is_learned_from_no_more_and_each_has_its_own_ending():
    settings = small_ppo(hidden=(), lr=0, gamma=0.5, gae_lambda=1, rollout_steps=2, minibatch_size=4, **RAW)
    run = trainer(Shifts(), settings, log_info=("time",))
    run.agent.controller.network.critic.weight0.data.fill_(2)  # so the final observation of y is worth 4
    row = run.train(4)
    assert run.agent.rows.valid.tolist() == [True, True, False, True]
    assert run.agent.targets[:, 3].tolist() == [1, 2.5, 0, 3]
    assert (row["episodes"], row["episode_return"], row["info/time"]) == (2, 1.5, pytest.approx(4 / 3))


LATE = partial(Shifts, x=(0, 1), y=(0, 5), late=(2, 4), never=(9, 10))


def test_a_replay_holds_only_the_steps_that_agents_took():
    run = trainer(LATE, small_dqn(n_step=1, prioritized=False, frame_stack=2), num_envs=2)
    run.train(80)
    batch = run.agent.replay.sample(400)
    found = {
        (*obs, after, discount > 0)
        for obs, after, discount in zip(
            batch.obs[..., 0].tolist(), batch.next_obs[:, 1, 0].tolist(), batch.discount.tolist(), strict=True
        )
    }
    of_y = {(max(0, time - 1), time, time + 1, True) for time in range(5)}
    assert found == of_y | {(0, 0, 1, False), (2, 2, 3, True)}


def test_an_evaluation_counts_games_and_the_mean_of_those_who_took_part(tmp_path):
    run = trainer(LATE, small_ppo(recurrent=True), num_envs=2)
    run.train(64)
    score = run.evaluate(3)
    assert score.returns.tolist() == pytest.approx([(1 + 5 + 2) / 3] * 3) and score.lengths.tolist() == [5] * 3
    run.save(tmp_path)
    with pytest.warns(hl.HotloopWarning, match="episodes restart"):
        resumed = hl.Trainer.load(tmp_path, LATE)
    assert len(resumed.call("shifts")) == 2 and resumed.train(64)["steps"] == 128


class Masked(Shifts):
    def observation_space(self, agent):
        return Dict(observation=VECTOR, action_mask=MultiBinary(3))

    def look(self, agents):
        obs, infos = super().look(agents)
        mask = np.arange(3) == self.time
        return {name: {"observation": x, "action_mask": mask * (name in self.agents)} for name, x in obs.items()}, infos

    def step(self, actions):
        assert set(actions.values()) == {self.time}
        return super().step(actions)


def test_a_mask_in_the_observation_is_obeyed():
    run = trainer(Masked, small_ppo(), num_envs=2)
    assert run.train(64)["entropy"] == 0 and run.policy.observation_space == VECTOR


def test_the_real_package_gives_the_same_steps_through_the_adapter():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    direct, env = spread.parallel_env(), hl.envs.make_env(spread.parallel_env, 2, "cpu")
    env.reset(4), direct.reset(seed=5)
    for action in torch.randint(5, (25, 6), generator=torch.Generator().manual_seed(0)):
        outcome = env.step(action)
        obs, rewards, *_ = direct.step(dict(zip(direct.agents, action[3:].tolist(), strict=True)))
        np.testing.assert_array_equal(outcome.next_obs[3:], list(obs.values()))
        np.testing.assert_allclose(outcome.reward[3:], list(rewards.values()), rtol=1e-6)
    assert outcome.truncated.all() and not outcome.terminated.any()
    np.testing.assert_array_equal(outcome.obs[3:], list(direct.reset()[0].values()))
    hl.check_env(spread.parallel_env)
    with pytest.raises(EnvError, match="parallel_env"):
        hl.envs.make_env(spread.env(), device="cpu")
    with pytest.raises(SpaceError, match=r"'adversary_0' has Box.*pad_observations"):
        trainer(pytest.importorskip("mpe2.simple_tag_v4").parallel_env, small_ppo())
