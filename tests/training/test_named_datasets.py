"""Checkpoints that name their dataset, and new demonstrations for a trained policy."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from robot_data import CAMERA, SIDE, STATE, picture, write_lerobot, write_video

import hotloop as hl
from hotloop.errors import CheckpointError, DatasetError, HotloopWarning, SettingError, SpaceError
from hotloop.io.archive import Archive
from hotloop.training import named_dataset

SMALL = {"hidden": (16,), "batch_size": 4}
QUIET = {"device": "cpu", "progress": False}
STREAMED = {"memory": 128 * SIDE * SIDE * 3, "refresh": 100}


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(named_dataset, "LARGEST_COPIED", 0)


def saved_run(dataset, path):
    """Gives the weights of the unbroken run."""
    with hl.Trainer(None, hl.FMQ(**SMALL, chunk=2), dataset=dataset, pretrain_updates=4, **QUIET) as trainer:
        trainer.pretrain(2)
        trainer.save(path)
        trainer.pretrain()
    return list(trainer.agent.parameters())


def goes_on_to(weights, path, **options):
    with hl.Trainer.load(path, **options) as trainer:
        trainer.pretrain()
    return all(map(torch.equal, weights, trainer.agent.parameters()))


def is_copied(path):
    return any("dataset.fields" in name for name in Archive(path).manifest["groups"]["rank0"]["tensors"])


def test_a_small_or_relabelled_dataset_is_copied(tmp_path, monkeypatch):
    dataset = hl.load_dataset(write_lerobot(tmp_path / "set", camera=None))
    small = saved_run(dataset, tmp_path / "small")
    monkeypatch.setattr(named_dataset, "LARGEST_COPIED", 0)
    relabelled = saved_run(dataset.relabel(reward=lambda episode: episode.action[:, 0]), tmp_path / "relabelled")
    shutil.rmtree(tmp_path / "set")
    assert goes_on_to(small, tmp_path / "small") and goes_on_to(relabelled, tmp_path / "relabelled")


def test_a_large_dataset_is_read_again_as_it_was_made(tmp_path, all_are_large, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lerobot(tmp_path / "a", camera=None), write_lerobot(tmp_path / "b", camera=None, first_row=50)
    parts = [hl.load_dataset(name, obs_keys={"x": f"{STATE}[:1]"}, episode_ends="terminated") for name in "ab"]
    weights = saved_run(hl.OfflineDataset.join(parts).split(0.7)[0].with_clipped_actions(), tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    assert not is_copied(tmp_path / "run") and goes_on_to(weights, tmp_path / "run")
    with pytest.raises(SettingError, match="one path cannot give it"):
        hl.Trainer.load(tmp_path / "run", dataset=tmp_path / "a")


def test_a_dataset_that_moved_or_changed(tmp_path, all_are_large):
    run, moved = tmp_path / "run", tmp_path / "moved"
    weights = saved_run(hl.load_dataset(write_lerobot(tmp_path / "set")), run)
    shutil.copytree(tmp_path / "set", moved, copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "set")
    with pytest.raises(CheckpointError, match=r"set: There is no such file.*If it has moved.*dataset="):
        hl.Trainer.load(run)
    assert goes_on_to(weights, run, dataset=moved) and goes_on_to(weights, run, dataset=hl.load_dataset(moved))
    write_video(moved / f"videos/chunk-000/{CAMERA}/episode_000001.mp4", range(100, 107))
    with pytest.raises(CheckpointError, match="moved has changed since the checkpoint"):
        hl.Trainer.load(run, dataset=moved)
    with pytest.warns(HotloopWarning, match=r"differs from.*set as it was"):
        assert not goes_on_to(weights, run, dataset=hl.load_dataset(moved))


def test_changed_numbers_are_named(tmp_path, all_are_large):
    saved_run(hl.load_dataset(write_lerobot(tmp_path / "set", camera=None)), tmp_path / "run")
    write_lerobot(tmp_path / "set", camera=None, first_row=1)
    with pytest.raises(CheckpointError, match="set has changed since the checkpoint"):
        hl.Trainer.load(tmp_path / "run")


class Camera(gym.Env):
    observation_space = Dict({CAMERA: Box(0, 255, (SIDE, SIDE, 3), np.uint8), STATE: Box(-np.inf, np.inf, (2,))})
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return {CAMERA: picture(0), STATE: np.zeros(2, np.float32)}, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.mark.filterwarnings("ignore:This run will not repeat")
def test_a_streamed_dataset_of_ones_own_functions_is_given_again_and_feeds_online_learning(tmp_path):
    def made():
        dataset = hl.load_dataset(tmp_path / "set", Camera, **STREAMED)
        return dataset.relabel(reward=lambda episode: episode.action[:, 0])

    write_lerobot(tmp_path / "set", [10] * 16, "v3.0")
    algorithm = hl.SAC(**SMALL, capacity=50, learning_starts=2, n_step=3)
    with hl.Trainer(Camera, algorithm, dataset=made(), **QUIET) as trainer:
        trainer.train(6)
        (stream,) = trainer.engine.updater.streams
        assert trainer.updates > 2 and stream.span[0] > 100
        trainer.save(tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"your own functions.*give it as dataset="):
        hl.Trainer.load(tmp_path / "run", Camera)
    with hl.Trainer.load(tmp_path / "run", Camera, dataset=made()) as resumed:
        assert resumed.train(2)["updates"] == trainer.updates + 2


def demonstrations(low, high, dtype=np.float32):
    return hl.OfflineDataset.from_episodes(
        [{"obs": np.eye(9, 2, dtype=dtype), "action": np.linspace([low], [high], 8)}]
    )


def test_new_demonstrations_take_the_bounds_of_the_policy_that_they_are_added_to(tmp_path):
    def actions_learned(dataset):
        trainer = hl.Trainer(None, hl.FMQ(**SMALL), dataset=dataset, start_from=policy, **QUIET)
        assert trainer.policy.task.action_space == Box(10, 30, (1,))
        return trainer.agent.replay.dataset.take("action", torch.tensor([0, 7]))[:, 0].tolist()

    policy = hl.Trainer(None, hl.FMQ(**SMALL), dataset=demonstrations(10, 30), **QUIET).policy
    demonstrations(15, 25, np.float64).save(tmp_path)
    assert actions_learned(demonstrations(15, 25)) == actions_learned(hl.load_dataset(tmp_path)) == [-0.5, 0.5]
    with pytest.raises(DatasetError, match=r"run from 20 to 40.*bounds of the saved policy.*with_clipped_actions"):
        actions_learned(demonstrations(20, 40))
    assert actions_learned(demonstrations(20, 40).with_clipped_actions()) == [0, 1]


def test_a_policy_with_inferred_bounds_plays_and_learns_in_any_environment_that_holds_them(tmp_path):
    def trained(largest):
        steps = {
            "obs": np.eye(9, 3, dtype=np.float32),
            "action": np.linspace([0.25], [largest], 8),
            "reward": np.ones(8),
        }
        return hl.Trainer(None, hl.FMQ(**SMALL, chunk=2), dataset=hl.OfflineDataset.from_episodes([steps]), **QUIET)

    trained(0.5).save(tmp_path)
    actions = hl.record(hl.load_policy(tmp_path, device="cpu"), "Pendulum-v1", episodes=1).transitions().action
    assert 0.25 <= actions.min() < actions.max() <= 0.5
    assert hl.Trainer.load(tmp_path, "Pendulum-v1").train(3)["steps"] == 3
    with pytest.raises(SpaceError, match="action_space is Box"):
        hl.evaluate(trained(2.5).policy, "Pendulum-v1")
