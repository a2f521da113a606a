"""A figure in a log or an evaluation is what its name says."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward, vector
from toys import Counter, Walk, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.errors import EnvError


def sb3():
    return pytest.importorskip("stable_baselines3.common.vec_env")


CONTAINERS = {
    "singles": lambda make: make,
    "next step": lambda make: AsyncVectorEnv([make] * 2),
    "same step": lambda make: VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
    "list of infos": lambda make: vector.DictInfoToList(SyncVectorEnv([make] * 2)),
    "sb3": lambda make: sb3().DummyVecEnv([make] * 2),
}
everywhere = pytest.mark.parametrize("container", CONTAINERS)


def figures(env, steps=120):
    with trainer(env, small_dqn()) as run:
        return run.train(steps), run.evaluate(4)


@everywhere
def test_a_recorder_under_a_scaled_reward_gives_the_true_return(container):
    def scaled():
        return TransformReward(RecordEpisodeStatistics(Counter(5)), lambda reward: reward / 100)

    row, score = figures(CONTAINERS[container](scaled))
    assert (row["episode_return"], row["episode_length"], score.mean_return) == (5, 5, 5)


@pytest.mark.parametrize("library", ["gymnasium", "sb3"])
def test_so_does_one_round_the_whole_vector(library):
    if library == "sb3":
        env = sb3().VecNormalize(sb3().VecMonitor(sb3().DummyVecEnv([partial(Counter, 5)] * 2)), norm_obs=False)
    else:
        env = vector.NormalizeReward(vector.RecordEpisodeStatistics(SyncVectorEnv([partial(Counter, 5)] * 2)))
    row, score = figures(env)
    assert row["episode_return"] == score.mean_return == 5


class Game(Counter):
    """Three lives of four steps, each of which scores 2.5."""

    def __init__(self):
        super().__init__(12, terminates=True)

    def step(self, action):
        obs, _, *ending, _ = super().step(action)
        return obs.copy(), 2.5, *ending, {"lives": 3 - int(obs[0]) // 4}


class EndsWithEachLife(gym.Wrapper):
    def __init__(self, env, restarts):
        super().__init__(env)
        self.restarts, self.is_over = restarts, True

    def reset(self, **options):
        if self.is_over or self.restarts:
            self.obs, self.lives = self.env.reset(**options)[0], 3
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.is_over, truncated, info = self.env.step(action)
        lost, self.lives = info["lives"] < self.lives, info["lives"]
        return self.obs, np.sign(reward), lost, truncated, info


@everywhere
def test_lost_lives_end_no_game(container):
    row, score = figures(CONTAINERS[container](lambda: EndsWithEachLife(RecordEpisodeStatistics(Game()), False)))
    assert (row["episode_return"], row["episode_length"]) == (30, 12) and row["episodes"] <= 10
    assert score.returns.tolist() == [30] * 4


def test_a_game_that_restarts_with_each_life_still_has_episodes():
    row, score = figures(lambda: EndsWithEachLife(Game(), True))
    assert row["episode_length"] == row["episode_return"] == 4 and score.returns.tolist() == [4] * 4


def test_episodes_that_a_recorder_misses_are_warned_of():
    lengths = iter([2, 9] * 50)
    recorded = RecordEpisodeStatistics(Counter())
    recorded.env.reset = lambda **_: Counter.reset(setattr(recorded.env, "length", next(lengths)) or recorded.env)
    with pytest.warns(hl.HotloopWarning, match="Only some episodes"):
        trainer(gym.wrappers.TimeLimit(recorded, 5), small_dqn()).train(30)


@pytest.mark.parametrize("container", ["singles", "same step", "list of infos"])
@pytest.mark.parametrize(
    ("value", "rate"), [(np.nan, 0), (0.9, 0), (2, 1), (np.ones(3), 1), (np.eye(2)[0], 0)], ids=str
)
def test_what_counts_as_success(value, rate, container):
    class Telling(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"success": value, "lives": np.ones(2), "episode": {"r": np.ones(2)}}

    row = trainer(CONTAINERS[container](Telling), small_dqn()).train(24)
    assert (row["success_rate"], row["episode_return"]) == (rate, 3)


class Brief(Counter):
    """Succeeds on steps 3 to 6 of 8, as a task of Meta-World may."""

    def __init__(self):
        super().__init__(8)

    def step(self, action):
        return *super().step(action)[:4], {"success": float(3 <= self.obs[0] <= 6)}


@everywhere
def test_success_is_reported_at_the_end_and_at_any_step(container):
    row, score = figures(CONTAINERS[container](Brief))
    assert (row["success_rate"], row["success_once_rate"]) == (score.success_rate, score.success_once_rate) == (0, 1)
    assert "success 0% at the end and 100% at any step" in str(score)


def test_the_same_on_the_device_and_success_does_not_carry_into_the_next_episode():
    class Alternating(Walk):
        time = 0

        def step(self, action):
            self.time += 1
            flags = (torch.full((self.num_envs,), x) for x in (self.time % 4 == 0, False, True, self.time % 8 == 2))
            return hl.envs.Outcome(self.position, self.position, 0 * self.position[:, 0], *flags)

    row = trainer(Alternating(2, "cpu"), small_ppo()).train(32)
    assert (row["success_rate"], row["success_once_rate"]) == (0, 0.5)


def test_evaluation_takes_max_steps():
    with pytest.warns(hl.HotloopWarning, match="cut there"):
        assert trainer(partial(Counter, 10**9), small_dqn()).evaluate(2, max_steps=7).mean_return == 7


class Robot(Counter):
    def __init__(self):
        super().__init__(100)
        self.is_closed = False

    def step(self, action):
        assert not self.is_closed
        return super().step(action)

    def close(self):
        self.is_closed = True


def built_once():
    unused = [Robot()]
    return lambda: unused.pop()


def play_by_hand(run, env):
    env.reset()
    env.step(0)


@pytest.mark.filterwarnings("ignore:A second environment cannot be made")
@pytest.mark.parametrize(
    ("source", "use"),
    [
        (lambda robot: robot, lambda run, env: run.evaluate(1)),
        (lambda robot: robot, lambda run, env: run.evaluate(1, env=env)),
        (lambda robot: robot, lambda run, env: hl.evaluate(run.policy, env, 1)),
        (lambda robot: robot, lambda run, env: hl.record(run.policy, env, 1)),
        (lambda robot: robot, lambda run, env: trainer(env, small_dqn()).train(30)),
        (lambda robot: robot, play_by_hand),
        (lambda robot: lambda: robot, lambda run, env: run.evaluate(1)),
        (lambda robot: built_once(), lambda run, env: run.evaluate(1)),
    ],
)
def test_the_only_instance_can_be_lent_out_and_its_episode_counts_as_truncated(source, use):
    robot = Robot()
    run = trainer(source(robot), small_dqn(), total_steps=30)
    run.train(4)
    use(run, robot)
    run.train(3)
    stored = hl.OfflineDataset.from_replay(run.agent.replay).transitions()
    assert stored.obs.flatten().tolist() == [0, 1, 2, 3, 0, 1, 2] and stored.next_obs.equal(stored.obs + 1)
    assert not stored.terminated.any()


def test_periodic_evaluation_in_the_only_instance_must_be_asked_for():
    with pytest.raises(EnvError, match="eval_env="):
        trainer(Robot(), small_dqn(), eval_every=10)
    assert trainer(robot := Robot(), small_dqn(), eval_every=10, eval_env=robot).train(30)["eval_return"] == 100


def test_an_id_whose_simulator_exists_once_is_evaluated_too(monkeypatch):
    monkeypatch.setitem(gym.registry, "One-v0", gym.envs.registration.EnvSpec("One-v0", built_once()))
    with pytest.warns(hl.HotloopWarning, match="second environment cannot be made"):
        assert trainer("One-v0", small_dqn()).evaluate(1).mean_return == 100


def test_an_object_that_nobody_has_used_goes_on_and_is_left_as_it_was():
    with trainer(robot := Robot(), small_dqn(), total_steps=30) as run:
        run.train(4)
        copy.deepcopy(robot).step(0)
        run.train(3)
    assert robot.obs == 7 and not {"reset", "step"} & vars(robot).keys()
