"""Figures from `info` and from the user, calls into environments, the hook, schedules, and what a policy can tell."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode
from toys import (
    VECTOR,
    Anything,
    Counter,
    Walk,
    assert_same,
    random_play,
    small_bc,
    small_dqn,
    small_fmq,
    small_imitation,
    small_mpc,
    small_ppo,
    small_sac,
    snapshot,
    trainer,
)

import hotloop as hl
from hotloop.cli import main
from hotloop.errors import CheckpointError, EnvError, FieldError, SettingError, SpaceError
from hotloop.testing.recorded import Recorded


class Reporting(Counter):
    """Episodes of three steps. It reuses one dict, which a reset overwrites."""

    level = 0

    def __init__(self):
        super().__init__()
        self.info = {}

    def reset(self, *, seed=None, options=None):
        self.info.clear()
        return super().reset(seed=seed)[0], {"distance": 100.0}

    def step(self, action):
        obs, *results, _ = super().step(action)
        self.info.update(distance=float(obs[0]), terms={"speed": 2 * float(obs[0]), "level": self.level}, mood="calm")
        return obs.copy(), *results, dict(self.info, at_end=7) if results[2] else self.info

    def set_level(self, level, times=1):
        self.level = level * times
        return self.level


def sb3():
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv([Reporting] * 2)


def vector(kind, mode):
    return gym.wrappers.vector.ClipReward(kind([Reporting] * 2, autoreset_mode=mode), -9, 9)


SOURCES = {
    "singles": lambda: gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Reporting(), 9)] * 2),
    "next step": partial(vector, gym.vector.SyncVectorEnv, AutoresetMode.NEXT_STEP),
    "no autoreset": partial(vector, gym.vector.SyncVectorEnv, AutoresetMode.DISABLED),
    "workers": partial(vector, gym.vector.AsyncVectorEnv, AutoresetMode.SAME_STEP),
    "sb3": sb3,
}


@pytest.mark.parametrize("source", SOURCES)
def test_info_is_logged_and_a_call_reaches_every_environment(source):
    with trainer(SOURCES[source](), small_ppo(), log_info=("distance", "terms", "terms/speed", "at_end")) as run:
        assert run.call("set_level", 2, times=2) == run.call("level") == [4, 4]
        with pytest.raises(EnvError, match="no method 'set_levl'"):
            run.call("set_levl", 1)
        row = run.train(24)
    assert {name: x for name, x in row.items() if "info/" in name} == {
        **{"info/distance": 2, "info/terms/speed": 4, "info/terms/level": 4, "info/at_end": 7},
        **{"final_info/distance": 3, "final_info/terms/speed": 6, "final_info/terms/level": 4, "final_info/at_end": 7},
    }


def test_a_key_that_is_absent_or_no_number_is_reported_once():
    run = trainer(Reporting, small_ppo(), num_envs=2, log_info=("distanse", "mood"), log_every=8)
    with pytest.warns(hl.HotloopWarning) as caught:
        row = run.train(48)
    mood, distance = sorted(str(each.message) for each in caught)
    assert "info['mood'] is not always a number" in mood and "Did you mean 'distance'" in distance
    assert not any("info/" in name for name in row)
    with pytest.raises(SettingError, match="a list or a tuple of keys"):
        trainer(Reporting, small_ppo(), log_info="distance")


class Slope(hl.envs.DeviceTask):
    observation_space, action_space, time_limit, pay = VECTOR, Counter.action_space, 3, 1.0

    def start(self, noise):
        return torch.zeros_like(noise)

    def advance(self, state, action):
        self.info = {"height": state[:, 0] + 1, "terms": {"mean": state.mean()}}
        return state + 1, torch.full_like(state[:, 0], self.pay), state[:, 0] < 0

    def set_pay(self, pay):
        self.pay = pay


@pytest.mark.parametrize("mode", [{}, {"capture": Recorded}, pytest.param({"compile": True}, marks=pytest.mark.slow)])
def test_a_task_in_a_graph_gives_its_figures_and_follows_a_call(mode):
    run = trainer(Slope, small_dqn(learning_starts=1000), num_envs=2, log_info=("height", "terms"), **mode)
    for pay in (1.0, 5.0):
        run.call("set_pay", pay)
        row = run.train(60)
        assert (row["info/height"], row["final_info/height"], row["info/terms/mean"]) == (2, 3, 1)
        assert row["episode_return"] == 3 * pay and "final_info/terms/mean" not in row


def test_a_simulator_on_the_device_may_give_python_numbers_and_nans():
    class Informed(Walk):
        def step(self, action):
            self.info = {"level": 3, "height": torch.tensor([2.0, torch.nan])}
            return super().step(action)

    with pytest.warns(hl.HotloopWarning, match="'height'. is not always a number"):
        row = trainer(Informed(2, "cpu"), small_ppo(), log_info=("level", "height")).train(16)
    assert (row["info/level"], row["info/height"]) == (3, 2)


def test_the_hook_follows_each_rollouts_updates_and_its_figures_land_in_that_row():
    seen, rows = [], []

    def hook(run):
        seen.append((run.steps, run.updates, run.metrics.get("steps")))
        run.log({"a/b": torch.tensor(1)}, level=run.steps, nothing=float("nan"))

    run = trainer(Reporting, small_ppo(), num_envs=2, on_rollout=hook, on_log=rows.append, log_every=32, total_steps=64)
    run.train(20)
    run.train()
    assert seen == [(16, 2, None), (32, 4, 20), (48, 6, 32), (64, 8, 32)]
    assert [(row["level"], row["a/b"], "nothing" in row) for row in rows] == [(16, 1, 0), (32, 1, 0), (56, 1, 0)]


def test_a_hook_changes_nothing_by_itself_and_its_error_ends_a_saved_run(tmp_path):
    plain, hooked = (trainer("CartPole-v1", small_dqn(), on_rollout=hook) for hook in (None, lambda run: None))
    plain.train(50), hooked.train(50)
    assert_same(snapshot(plain.agent), snapshot(hooked.agent))
    with pytest.raises(ZeroDivisionError):
        trainer(Slope, small_ppo(), num_envs=2, on_rollout=lambda run: 1 / 0, run_dir=tmp_path).train(100)
    with pytest.warns(hl.HotloopWarning, match="had an on_rollout"):
        assert hl.Trainer.load(tmp_path, Slope).steps == 16


def test_figures_that_wait_for_a_row_are_saved(tmp_path):
    def hook(run):
        run.log(at=run.steps)
        if run.steps == 16:
            run.save(tmp_path)

    run = trainer(Slope, small_ppo(), num_envs=2, on_rollout=hook, log_info=("height",), total_steps=32)
    row, resumed = run.train(), hl.Trainer.load(tmp_path, Slope, on_rollout=hook).train()
    assert row["at"] == 24 and row | {"steps_per_second": 0} == resumed | {"steps_per_second": 0}


def test_a_figure_never_takes_the_place_of_the_runs_own():
    run = trainer(Counter, small_ppo(), num_envs=2)
    for figures in ({"steps": 1}, {"speed": "fast"}, {"speed": [1, 2]}):
        with pytest.raises(FieldError):
            run.log(**figures)
    run.log(episode_return=-1)
    with pytest.warns(hl.HotloopWarning, match="yours is called 'user/episode_return'"):
        row = run.train(16)
    assert (row["episode_return"], row["user/episode_return"]) == (3, -1)


@pytest.mark.parametrize("small", [small_ppo, small_dqn, small_mpc])
def test_a_linear_function_is_the_built_in_decay(small):
    runs = [trainer("CartPole-v1", small(lr=lr), num_envs=2) for lr in (0.01, lambda progress: 0.01 * (1 - progress))]
    assert len({round(run.train(64)["lr"], 7) for run in runs}) == 1
    assert_same(*(snapshot(run.agent.controller) for run in runs), 1e-5)


@pytest.mark.parametrize("small", [small_ppo, small_sac, partial(hl.SAC.flash, learning_starts=20), small_fmq])
def test_a_function_takes_the_place_of_each_agents_decay_inside_a_graph(small):
    """Its rate falls to 0 half way, and the weights then stay."""
    settings = small(lr=lambda progress: 0.01 * (progress < 0.5), hidden=(8,))
    run = trainer("hotloop/Pendulum-v1", settings, num_envs=2, total_steps=96, capture=Recorded)
    weights = []
    for _ in range(3):
        weights.append(torch.cat([x.detach().flatten() for x in run.agent.controller.parameters()]))
        run.train(48 if len(weights) == 1 else 24)
    assert not torch.allclose(weights[0], weights[1]) and torch.allclose(weights[1], weights[2], atol=1e-6)


def test_pretraining_has_a_progress_of_its_own_and_a_policy_opens_without_the_function(tmp_path):
    run = trainer(None, small_bc(lr=lambda progress: 0.5 - progress / 4), dataset=random_play())
    assert run.pretrain(4)["lr"] == 0.5 - 0.75 / 4
    run.save(tmp_path)
    assert hl.load_policy(tmp_path).act([1, 0, 0]) == run.policy.act([1, 0, 0])
    with pytest.raises(CheckpointError, match="your own lr"):
        hl.Trainer.load(tmp_path)
    assert hl.Trainer.load(tmp_path, changes={"lr": lambda progress: 0.125}).pretrain(1)["lr"] == 0.125


@pytest.mark.parametrize(("lr", "own", "moves"), [(lambda p: 0.0, 0.5, [0, 0.5]), (0.25, lambda p: 1 - p, [0.25, 0.5])])
def test_a_group_keeps_its_own_rate_beside_a_function(lr, own, moves):
    weights = [torch.nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizer = hl.Adam([{"params": weights[:1]}, {"params": weights[1:], "lr": own}], lr)
    for schedule in optimizer.schedules:
        schedule.follow(0.5)
    optimizer.minimize(-sum(weights))
    assert [x.item() for x in weights] == pytest.approx(moves)


def test_the_clip_the_entropy_bonus_and_epsilon_follow_functions():
    run = trainer("CartPole-v1", small_ppo(clip=lambda p: 0.4 - p / 5, entropy_bonus=lambda p: 1 - p), num_envs=2)
    run.train(32)
    assert (run.agent.clip.value.item(), run.agent.entropy_bonus.value.item()) == pytest.approx((0.3, 0.5))
    assert trainer("CartPole-v1", small_dqn(epsilon=lambda p: 1 - p * 0.75)).train(30)["epsilon"] == 0.25


def test_a_bad_function_is_named_before_the_first_step():
    for lr, message in ((lambda: 1, "must take one number"), (lambda p: 0.5 - p, "gave -0.5 at a progress of 1")):
        with pytest.raises(SettingError, match=message):
            trainer("CartPole-v1", small_dqn(lr=lr))
    with pytest.warns(hl.HotloopWarning, match="Stable-Baselines3 gives what remains"):
        trainer("CartPole-v1", small_dqn(lr=lambda remaining: 1e-3 * remaining))


@pytest.mark.parametrize("small", [small_dqn, small_ppo])
def test_probabilities_are_the_frequencies_of_exploring(small):
    run = trainer(partial(Anything, masked=True), small(), num_envs=2)
    for weight in run.agent.controller.parameters():
        weight.data.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    getattr(run.agent.controller, "epsilon", torch.zeros(())).fill_(0.6)
    legal = [1, 0, 1, 1]
    actions = run.policy.with_options(deterministic=False).act_batch(np.ones((4000, 1)), [legal] * 4000)
    chances = run.policy.probabilities([1.0], legal)
    assert chances[1] == 0 and chances.sum() == pytest.approx(1) and chances.max() > 0.4
    np.testing.assert_allclose(np.bincount(actions) / 4000, chances, atol=0.025)


def test_probabilities_have_the_parts_of_the_action():
    space = Dict(a=MultiDiscrete([2, 3]), b=MultiBinary(2))
    chances = trainer(partial(Anything, action_space=space), small_ppo(), num_envs=2).policy.probabilities([0.0])
    np.testing.assert_allclose(np.concatenate([*chances["a"], chances["b"]]), [1 / 2] * 2 + [1 / 3] * 3 + [1 / 2] * 2)


def test_q_values_are_in_reward_units_for_the_environments_own_actions():
    space = gym.spaces.Discrete(3, start=5)
    env = partial(Anything, gym.spaces.Discrete(1), space, pay=lambda obs, action: action)
    run = trainer(env, small_dqn(gamma=0, reward_scale=0.1, epsilon_end=1, lr=0.01, updates_per_step=1))
    run.train(300)
    np.testing.assert_allclose(run.policy.q_values(0, legal=[1, 0, 1]), [5, -np.inf, 7], atol=0.1)
    assert run.policy.q_values(0, action=6) == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(
    "settings", [small_sac(), hl.SAC.flash(hidden=(8,)), small_fmq(), small_imitation(execute=2, critics=2)]
)
def test_the_q_value_of_the_policys_own_action_is_its_value(settings):
    policy, obs = trainer("Pendulum-v1", settings).policy, [0.6, 0.8, -1.0]
    fresh = policy.with_options()
    action = fresh.plan(obs) if policy.controller.plan_steps > 1 else fresh.act(obs)
    assert policy.q_values(obs, action=action) == pytest.approx(policy.value(obs), abs=1e-5)
    assert policy.q_values(obs, action=action * 0 + 2) != pytest.approx(policy.value(obs), abs=1e-5)
    with pytest.raises(SpaceError, match="Name one"):
        policy.q_values(obs)


def test_what_a_policy_cannot_tell_is_refused():
    policy = trainer("Pendulum-v1", small_ppo(), num_envs=2).policy
    with pytest.raises(SettingError, match="no Q-function"):
        policy.q_values([1, 0, 0])
    with pytest.raises(SpaceError, match="draw actions"):
        policy.probabilities([1, 0, 0])


def test_a_table_tells_a_curriculum_from_its_baseline_and_names_where_they_were_scored(tmp_path, capsys):
    options = {"env_kwargs": {"g": 3.0}, "eval_env": "hotloop/Pendulum-v1", "num_envs": 2}
    for seed, hook in enumerate((None, lambda run: None)):
        with trainer(
            "Pendulum-v1", small_ppo(), seed=seed, on_rollout=hook, run_dir=tmp_path / str(seed), **options
        ) as run:
            run.log(eval_return=1)
            with pytest.warns(hl.HotloopWarning, match="'user/eval_return'"):
                run.train(16)
    assert main(["table", str(tmp_path), "--metric", "entropy"]) == 0
    header, _, plain, hooked, *_ = capsys.readouterr().out.replace("\\", "").splitlines()
    assert "g=3" in header and "eval_env=hotloop/Pendulum-v1" in header
    assert "on_rollout" not in plain and "on_rollout" in hooked
