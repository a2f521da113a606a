"""Files that other people's packages wrote, and files that they must be able to open."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from hotloop.data import OfflineDataset, load_dataset
from hotloop.policies.recording import record
from hotloop.trees import tree_items, tree_map

OBSERVATIONS = Dict(
    camera=Box(0, 255, (32, 40, 3), np.uint8),
    parts=Tuple([Box(-np.inf, np.inf, (2, 3), np.float64), Discrete(3, start=-1), MultiBinary(2)]),
)
ACTIONS = MultiDiscrete([2, 5])


def stacked(space, count):
    return tree_map(lambda *rows: np.stack(rows), *(space.sample() for _ in range(count)))


def episodes():
    OBSERVATIONS.seed(0)
    ACTIONS.seed(0)
    for i in range(11):  # enough for episode_10 to sort before episode_2
        steps = 1 + i % 3
        obs, last = stacked(OBSERVATIONS, steps + 1), np.arange(steps) == steps - 1
        if i % 2:
            obs["camera"][:] = 51  # frames of one encoded length are stored as a matrix
        rows = {"observations": obs, "actions": stacked(ACTIONS, steps), "rewards": np.arange(steps) + i / 7}
        yield rows | {"terminations": last & (i < 5), "truncations": last & (i >= 5)}


def assert_same_as_minari(dataset, theirs):
    def rows(episode):
        obs, next_obs = (tree_map(lambda x, part=part: x[part], episode.observations) for part in np.s_[:-1, 1:])
        return obs, episode.actions, episode.rewards, next_obs, episode.terminations, episode.truncations

    expected = tree_map(lambda *parts: torch.from_numpy(np.concatenate(parts)), *map(rows, theirs))
    torch.testing.assert_close(
        dict(tree_items(tuple(dataset.transitions()))), dict(tree_items(expected)), rtol=0, atol=0
    )
    assert (dataset.observation_space, dataset.action_space) == (theirs.observation_space, theirs.action_space)


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return pytest.importorskip("minari")


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize(("storage", "jpeg"), [("hdf5", True), ("arrow", True), ("arrow", False), ("parquet", True)])
def test_what_minari_writes(minari, storage, jpeg):
    buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes()]
    spaces = {"observation_space": OBSERVATIONS, "action_space": ACTIONS}
    theirs = minari.create_dataset_from_buffers(
        "lab/toy-v0", buffers, **spaces, data_format=storage, jpeg_encoding=jpeg
    )
    assert_same_as_minari(load_dataset("lab/toy-v0"), theirs)
    assert_same_as_minari(OfflineDataset.from_episodes(theirs, **spaces), theirs)


def test_minari_opens_what_is_saved(minari, tmp_path):
    dataset = OfflineDataset.from_episodes(episodes(), observation_space=OBSERVATIONS, action_space=ACTIONS)
    dataset.save(tmp_path / "lab/toy-v0")
    theirs = minari.load_dataset("lab/toy-v0")
    assert_same_as_minari(dataset, theirs)
    assert_same_as_minari(load_dataset("lab/toy-v0"), theirs)
    assert (theirs.total_steps, theirs.spec.dataset_name) == (len(dataset), "toy")
    record(lambda obs: 0, "CartPole-v1", 1).save(tmp_path / "cartpole")
    assert minari.MinariDataset(tmp_path / "cartpole/data").recover_environment().spec.id == "CartPole-v1"


def test_what_d3rlpy_writes(tmp_path):
    d3rlpy, rng = pytest.importorskip("d3rlpy"), np.random.default_rng(0)
    obs, ends = [rng.random((36, 2), np.float32), rng.random((36, 3), np.float32)], np.arange(36) % 6
    theirs = d3rlpy.dataset.MDPDataset(obs, rng.integers(3, size=36), rng.random(36), ends == 2, ends == 5)
    with (tmp_path / "a.h5").open("w+b") as file:
        theirs.dump(file)
    table = load_dataset(tmp_path / "a.h5").transitions()
    steps = [theirs.transition_picker(e, i) for e in theirs.episodes for i in range(e.transition_count)]
    assert len(steps) == len(table.reward) == 30
    for i, step in enumerate(steps):
        assert (table.action[i], table.reward[i], table.terminated[i]) == (*step.action, *step.reward, step.terminal)
        assert np.array_equal(table.obs[1][i], step.observation[1])
        assert step.terminal or np.array_equal(table.next_obs[0][i], step.next_observation[0])


@pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")
def test_ogbench_rewards_match_its_own_loader(tmp_path):
    ogbench = pytest.importorskip("ogbench")
    with gym.make("pointmaze-medium-singletask-v0") as env:
        env.reset()
        xy = np.float32(env.unwrapped.cur_goal_xy + np.array([3, 0.5, 0.2, 2, 0, 5, 4, 0.9, 0.1, 0])[:, None] * [1, 0])
    for name in ("maze.npz", "maze-val.npz"):
        np.savez(tmp_path / name, observations=xy, actions=xy / 99, qpos=xy, terminals=np.arange(10) % 5 == 4)
    for compact in (True, False):
        _, theirs, _ = ogbench.make_env_and_datasets(
            "pointmaze-medium-navigate-singletask-v0", dataset_path=str(tmp_path / "maze.npz"), compact_dataset=compact
        )
        table = load_dataset(tmp_path / "maze.npz", "pointmaze-medium-singletask-v0").transitions()
        torch.testing.assert_close(load_dataset(theirs).transitions(), table)
    assert table.reward.tolist() == theirs["rewards"].tolist() == [-1, 0, 0, -1, -1, -1, 0, 0]
    assert np.array_equal(table.terminated, 1 - theirs["masks"])
    assert np.array_equal(table.next_obs, theirs["next_observations"])


@pytest.mark.parametrize(
    ("name", "options", "transitions", "episodes", "terminations", "mean_return"),
    [
        ("d3rlpy/pendulum_v1.1.0.h5", {"env": "Pendulum-v1"}, 99_000, 500, 0, -180.5),
        ("d3rlpy/pendulum_random_v1.1.0.h5", {}, 99_000, 500, 0, -1223.6),
        ("d3rlpy/cartpole_v1.1.0.h5", {"env": "CartPole-v1"}, 99_866 - 134, 1582, 1448, 63.1),
        ("stable_baselines/expert_cartpole.npz", {"env": "CartPole-v1"}, 49_527 - 99, 100, 1, 495.3),
        ("imitation/pendulum_final.npz", {"env": "Pendulum-v1"}, 11_200, 56, 0, -189.4),
        ("minari/D4RL/door/human-v2", {}, 6729, 25, 0, 802.8),
    ],
)
def test_published_files(name, options, transitions, episodes, terminations, mean_return):
    if "HOTLOOP_TEST_DATA" not in os.environ:
        pytest.skip("HOTLOOP_TEST_DATA is not set")
    dataset = load_dataset(Path(os.environ["HOTLOOP_TEST_DATA"], name), **options)
    table = dataset.transitions()
    assert (len(dataset), dataset.num_episodes, table.terminated.sum()) == (transitions, episodes, terminations)
    assert dataset.episode_returns.mean() == pytest.approx(mean_return, abs=0.05)
    if "pendulum" in name:  # a pair from two episodes would break the physics
        assert (table.next_obs[:, 2] - table.obs[:, 2]).abs().max() < 1.06
