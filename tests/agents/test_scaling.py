"""Defaults that follow the number of environments."""

import copy
import dataclasses
import json
import pickle
from functools import partial

import pytest
from toys import IMAGE, Anything, assert_same, random_play, trainer

import hotloop as hl
from hotloop.io.descriptions import Task

CARTPOLE, PENDULUM = "hotloop/CartPole-v1", "hotloop/Pendulum-v1"
OFF_POLICY = "batch_size", "updates_per_step", "learning_starts", "capacity"
ON_POLICY = "rollout_steps", "minibatch_size", "lr", "epochs"


def used(run, names):
    return tuple(getattr(run.agent.settings, name) for name in names)


@pytest.mark.parametrize(
    ("algorithm", "num_envs", "expected"),
    [
        (hl.PPO(), 8, (128, 128, 2e-3, 10)),
        (hl.PPO(), 32, (128, 128, 2e-3, 10)),
        (hl.PPO(), 1024, (32, 4096, 4e-3, 5)),
        (hl.PPO(), 4096, (32, 16384, 4e-3, 5)),
        (hl.PPO(rollout_steps=128, minibatch_size=128), 1024, (128, 128, 2e-3, 10)),
        (hl.PPO(lr=1e-3, epochs=2), 1024, (32, 4096, 1e-3, 2)),
        (hl.PPO(minibatch_size=2**17), 1024, (128, 2**17, 4e-3, 5)),
        (hl.PPO(rollout_steps=2), 1024, (2, 2048, 4e-3, 5)),
        (hl.PPO(recurrent=True, sequence_length=64), 1001, (64, 3968, 4e-3, 5)),
    ],
)
def test_ppos_defaults_follow_the_environments_and_fit_what_is_given(algorithm, num_envs, expected):
    assert used(trainer(CARTPOLE, algorithm, num_envs=num_envs), ON_POLICY) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("algorithm", "env", "num_envs", "expected"),
    [
        (hl.DQN(), CARTPOLE, 1, (128, 0.25, 1000, 100_000)),
        (hl.DQN(), CARTPOLE, 16, (128, 0.25, 1000, 100_000)),
        (hl.DQN(), CARTPOLE, 256, (512, 1 / 64, 2560, 100_000)),
        (hl.DQN(), CARTPOLE, 4096, (2048, 1 / 1024, 40_960, 409_600)),
        (hl.DQN(updates_per_step=0.25, learning_starts=1000), CARTPOLE, 256, (512, 0.25, 1000, 100_000)),
        (hl.FMQ(), PENDULUM, 256, (512, 1 / 16, 2560, 100_000)),
        (hl.FMQ.published(hidden=(8,)), PENDULUM, 256, (256, 1.0, 5000, 2_000_000)),
        (hl.MPC(), PENDULUM, 256, (256, 1 / 8, 2560, 100_000)),
    ],
)
def test_off_policy_defaults_follow_the_environments_unless_given(algorithm, env, num_envs, expected):
    assert used(trainer(env, algorithm, num_envs=num_envs), OFF_POLICY) == expected


def test_fine_tuning_needs_no_warm_up_however_many_environments():
    assert trainer(PENDULUM, hl.FMQ(), dataset=random_play(), num_envs=256).agent.settings.learning_starts == 0


def test_a_minibatch_of_images_stays_within_a_cards_memory():
    env = partial(Anything, IMAGE)()
    assert (
        hl.PPO().defaults_for(Task(env.observation_space, env.action_space).spec(), 4096, False)["minibatch_size"]
        == 2048
    )


def test_a_program_can_still_read_the_defaults_as_numbers():
    assert (2 * hl.PPO().rollout_steps, hl.DQN().learning_starts + 1, 4 * hl.DQN().updates_per_step) == (256, 1001, 1)


@pytest.mark.parametrize("passed_again", [False, True])
def test_a_run_resumes_with_the_values_that_it_had_even_if_the_rule_changes(tmp_path, monkeypatch, passed_again):
    run = trainer(CARTPOLE, hl.PPO(hidden=(8,)), num_envs=64, total_steps=3 * 4096)
    run.train(5000)
    run.save(tmp_path)
    assert json.dumps(run.policy.to_json()).count('"minibatch_size": 256') == 1
    monkeypatch.setattr("hotloop.agents.ppo.settings.MINIBATCH_ROWS_PER_ENV", 8)
    resumed = hl.Trainer.load(tmp_path, algorithm=hl.PPO(hidden=(8,)) if passed_again else None, progress=False)
    run.train(), resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())


def test_settings_still_give_plain_numbers_and_survive_a_copy():
    assert {type(value) for value in dataclasses.asdict(hl.DQN()).values()} <= {int, float, bool, type(None)}
    for other in (copy.deepcopy(hl.DQN()), pickle.loads(pickle.dumps(hl.DQN())), dataclasses.replace(hl.DQN())):
        assert trainer(CARTPOLE, other, num_envs=256).algorithm.learning_starts == 2560
