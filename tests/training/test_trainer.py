import json
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Anything, Counter, assert_same, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop import errors

ENV = "CartPole-v1"
both = pytest.mark.parametrize("algorithm", [small_dqn(), small_ppo(recurrent=True)], ids=["dqn", "ppo"])


@both
def test_splitting_a_run_and_evaluating_between_changes_nothing(algorithm):
    global_state = torch.get_rng_state()
    whole, split, other = (trainer(ENV, algorithm, num_envs=8, total_steps=400, seed=seed) for seed in (1, 1, 2))
    whole.train()
    other.train()
    for _ in range(4):
        split.train(100)
        split.evaluate(1, policy=split.policy.with_options(deterministic=False))
    assert split.steps == whole.steps == 400 and torch.get_rng_state().equal(global_state)
    assert_same(split.agent.state_dict(), whole.agent.state_dict())
    assert not other.agent.optimizer.mean.equal(whole.agent.optimizer.mean)


def test_going_past_the_end_warns_once_and_schedules_hold():
    run = trainer(ENV, small_dqn())
    with pytest.raises(errors.SettingError, match="no length"):
        run.train()
    run = trainer(ENV, small_dqn(), total_steps=40)
    run.train()
    with pytest.warns(hl.HotloopWarning, match="past total_steps"):
        run.train(8)
    row = run.train(8)
    assert (row["lr"], row["beta"], row["epsilon"]) == (0, 1, pytest.approx(0.05))


def test_the_log(tmp_path):
    rows = []
    last = trainer(Counter, small_dqn(), run_dir=tmp_path, log_every=14, on_log=rows.append).train(44)
    assert last == rows[-1] and all(type(value) is float for row in rows for value in row.values())
    assert [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == rows
    metrics = hl.load_metrics(tmp_path)
    np.testing.assert_equal(metrics["steps"], [14, 28, 42, 44])
    np.testing.assert_equal(metrics["episodes"], [4, 5, 5, 0])
    np.testing.assert_equal(metrics["episode_return"], [3, 3, 3, np.nan])
    assert np.isnan(metrics["loss"]).tolist() == [True, False, False, False]


def test_another_runs_metrics_are_set_aside(tmp_path):
    for steps in (5, 7):
        trainer(Counter, small_dqn(), run_dir=tmp_path).train(steps)
    assert hl.load_metrics(tmp_path)["steps"].tolist() == [7]
    assert json.loads((tmp_path / "metrics.1.jsonl").read_text())["steps"] == 5


def test_metrics_with_a_cut_off_or_a_foreign_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"steps": 1}\n\n{"ste')
    assert hl.load_metrics(tmp_path)["steps"].tolist() == [1]
    (tmp_path / "metrics.jsonl").write_text('{"steps": 1}\nhello\n')
    with pytest.raises(errors.CheckpointError, match="Line 2"):
        hl.load_metrics(tmp_path)


def test_stop_works_from_a_signal_handler_and_the_run_goes_on():
    run = trainer(ENV, small_dqn(), total_steps=100, log_every=30, on_log=lambda _: signal.raise_signal(signal.SIGUSR1))
    usual = signal.signal(signal.SIGUSR1, lambda *_: run.stop())
    try:
        assert [run.train()["steps"], run.train(10)["steps"], run.train()["steps"]] == [30, 40, 60]
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_ctrl_c_in_the_middle_of_a_step_waits_for_its_end():
    class Impatient(Counter):
        def step(self, action):
            if self.obs[0] == 12:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    whole, broken = (trainer(env(100), small_ppo(minibatch_size=8), total_steps=32) for env in (Counter, Impatient))
    whole.train()
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    assert broken.steps == 13
    broken.train()
    assert_same(broken.agent.state_dict(), whole.agent.state_dict())


def test_episode_i_is_played_from_seed_plus_i():
    run = trainer(ENV, small_dqn())
    env, expected = gym.make(ENV), []
    for seed in range(7, 12):
        obs, ended, length = env.reset(seed=seed)[0], False, 0
        while not ended:
            obs, _, ended, _, _ = env.step(run.policy.act(obs))
            length += 1
        expected.append(length)
    for other in (None, gym.make_vec(ENV, 2, "sync")):
        result = run.evaluate(5, seed=7, env=other)
        assert result.returns.tolist() == result.lengths.tolist() == expected and result.success_rate is None


def test_evaluation_needs_an_environment_that_fits_and_ends():
    run = trainer(Counter, small_dqn())
    with pytest.raises(errors.SpaceError, match="trained on"):
        run.evaluate(1, env=ENV)
    with pytest.warns(hl.HotloopWarning, match="cut there"):
        assert hl.evaluate(run.policy, Counter(10**9), 1, max_steps=20).mean_return == 20


@pytest.mark.filterwarnings("ignore:This policy was trained with a mask")
def test_a_policy_takes_users_values_and_names_bad_ones():
    policy = trainer(partial(Anything, masked=True), small_dqn()).policy
    assert policy.act([0.0], legal=[0, 0, 1, 0]) == 2
    assert policy.act_batch(np.zeros((4, 1)), np.eye(4)).tolist() == [0, 1, 2, 3]
    assert isinstance(policy.act_batch(torch.zeros(2, 1)), torch.Tensor)
    draws = [policy.with_options(deterministic=False, seed=seed).act_batch(np.zeros((40, 1))) for seed in (0, 0, 1)]
    assert (draws[0] == draws[1]).all() and (draws[0] != draws[2]).any()
    for args, message in [
        ((np.zeros((2, 1)),), "act_batch"),
        (((np.zeros(1), {}),), r"reset\(\) returns"),
        (([0.0], [0, 0, 0, 0]), "no legal action"),
        (([0.0], [1]), "4 flags"),
    ]:
        with pytest.raises(errors.SpaceError, match=message):
            policy.act(*args)


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_an_absent_device_is_an_error(device):
    with pytest.raises(errors.DeviceError, match="'auto'"):
        trainer(ENV, small_dqn(), device=device)


def test_after_an_environment_fails_nothing_is_learned_across_the_gap():
    run = trainer(env := Counter(100), small_dqn(), total_steps=10)
    run.train(4)
    env.length = None
    with pytest.raises(TypeError):
        run.train()
    env.length = 100
    run.train()
    sample = run.agent.replay.sample(10)
    assert sample.obs.flatten().tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 4, 5]
    assert sample.next_obs.flatten().tolist() == [3, 4, 4, 4, 3, 4, 5, 6, 6, 6]
