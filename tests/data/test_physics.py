"""Readers against the laws of the simulators that wrote the files. A row that is one step off breaks them."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from hotloop.data import load_dataset
from hotloop.errors import HotloopWarning


def published(name, **options):
    if "HOTLOOP_TEST_DATA" not in os.environ:
        pytest.skip("HOTLOOP_TEST_DATA is not set")
    return load_dataset(Path(os.environ["HOTLOOP_TEST_DATA"], name), **options)


def columns(dataset):
    return [column.numpy() for column in dataset.transitions()]


def assert_pendulum(dataset):
    obs, action, reward, next_obs, terminated, _ = columns(dataset)
    angle, speed, torque = np.arctan2(obs[:, 1], obs[:, 0]), obs[:, 2], action[:, 0].clip(-2, 2)
    np.testing.assert_allclose(reward, -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2), atol=1e-4)
    np.testing.assert_allclose(next_obs[:, 2], (speed + 0.75 * obs[:, 1] + 0.15 * torque).clip(-8, 8), atol=1e-4)
    assert not terminated.any()


def assert_cartpole(dataset):
    obs, action, _, next_obs, terminated, _ = columns(dataset)
    place, angle = (obs[:, [0, 2]].astype(float) + 0.02 * obs[:, [1, 3]]).T  # where the step leads, whatever the push
    assert np.array_equal(terminated, (abs(place) > 2.4) | (abs(angle) > np.radians(12)))
    np.testing.assert_allclose(next_obs[~terminated][:, [0, 2]], np.c_[place, angle][~terminated], atol=1e-5)
    assert np.array_equal((next_obs[:, 1] > obs[:, 1])[~terminated], action[~terminated] == 1)


@pytest.mark.parametrize(
    ("name", "assert_physics", "episodes"),
    [
        ("d3rlpy/pendulum_random_before_1.1.h5", assert_pendulum, 498),
        ("d3rlpy/pendulum_random_v1.1.0.h5", assert_pendulum, 500),
        ("imitation/pendulum_final.npz", assert_pendulum, 56),
        ("d3rlpy/cartpole_v1.1.0.h5", assert_cartpole, 1582),
        ("stable_baselines/expert_cartpole.npz", assert_cartpole, 100),
    ],
)
def test_published_files_obey_their_simulators(name, assert_physics, episodes):
    dataset = published(name, env="Pendulum-v1" if "pendulum" in name else "CartPole-v1")
    assert_physics(dataset)
    assert dataset.num_episodes == episodes


def test_the_maze_ball_moves_by_its_velocity():
    as_cuts = published("d4rl/maze2d-umaze-v1.hdf5", time_limit=300, episode_ends="truncated")
    with pytest.warns(HotloopWarning, match="new goal.*episode_ends"):
        as_flagged = published("d4rl/maze2d-umaze-v1.hdf5", time_limit=300)
    for dataset, rows, terminations in ((as_flagged, 9999, 136), (as_cuts, 9999 - 136, 0)):
        obs, _, _, next_obs, terminated, _ = columns(dataset)
        assert (len(obs), terminated.sum()) == (rows, terminations)
        moved = (next_obs - obs)[~terminated, :2]
        np.testing.assert_allclose(moved, 0.01 * next_obs[~terminated, 2:], atol=1e-5)


def as_early_d3rlpy(name, limit):
    """Each row has the reward and the flag of the step into it."""
    env, rows = gym.make(name, max_episode_steps=limit), []
    env.action_space.seed(0)
    for seed in range(8):
        obs, reward, terminated, truncated = env.reset(seed=seed)[0], 0, False, False
        while True:
            rows.append((obs, action := env.action_space.sample(), reward, terminated, terminated or truncated))
            if terminated or truncated:
                break
            obs, reward, terminated, truncated, _ = env.step(action)
    keys = "observations", "actions", "rewards", "terminals", "episode_terminals"
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True)) | {"discrete_action": False}


def test_d3rlpy_before_its_version_key():
    assert_pendulum(load_dataset(as_early_d3rlpy("Pendulum-v1", 9)))
    arrays = as_early_d3rlpy("CartPole-v1", 20)
    assert_cartpole(dataset := load_dataset(arrays))
    assert 0 < dataset.transitions().terminated.sum() < 8 and len(dataset) == len(arrays["rewards"]) - 8
    assert np.array_equal(dataset.episode_returns, dataset.episode_lengths)
    arrays["terminals"] = arrays.pop("episode_terminals")  # as its first releases wrote
    assert_cartpole(load_dataset(arrays, time_limit=20))


def test_arrays_taken_out_of_an_early_d3rlpy_file_need_to_be_told():
    arrays = as_early_d3rlpy("Pendulum-v1", 9)
    del arrays["discrete_action"]
    with pytest.warns(HotloopWarning, match="shifted=True"):
        assert load_dataset(arrays).transitions().reward[0] == 0
    assert_pendulum(load_dataset(arrays, shifted=True))
