"""Joining, filtering, relabelling and mapping, with the images in memory and on disk."""

import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from robot_data import CAMERA, STATE, picture, rows_shown, write_lerobot

from hotloop.data import OfflineDataset, load_dataset, video
from hotloop.errors import DatasetError, SettingError
from hotloop.trees import tree_leaves

ROWS = [0, 1, 2, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14]


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    return load_dataset(write_lerobot(tmp_path_factory.mktemp("set")), memory=1)


@pytest.fixture(scope="module")
def in_memory(on_disk, tmp_path_factory):
    on_disk.save(path := tmp_path_factory.mktemp("copy"))
    return load_dataset(path)


@pytest.fixture(params=["on_disk", "in_memory"])
def dataset(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def decoded(monkeypatch):
    numbers, frame = [], video._Decoder.frame
    monkeypatch.setattr(video._Decoder, "frame", lambda self, file, n: numbers.append(n) or frame(self, file, n))
    return numbers


def rows_of(dataset):
    obs = dataset.transitions().obs
    assert rows_shown(obs[CAMERA]).tolist() == obs[STATE][:, 0].tolist()
    return obs[STATE][:, 0].tolist()


def with_actions(*actions, **spaces):
    return OfflineDataset.from_episodes([{"obs": np.zeros((len(actions) + 1, 1)), "action": np.c_[actions,]}], **spaces)


def test_filter(dataset):
    for keep in ([2, 0], np.array([True, False, True]), torch.tensor([0, 2]), lambda episode: len(episode) < 5):
        assert rows_of(dataset.filter(keep)) == ROWS[:3] + ROWS[9:]
    assert rows_of(dataset.filter(lambda e: (rows_shown(e.next_obs[CAMERA]) == 10).any())) == ROWS[3:9]
    assert rows_of(dataset.filter(range(1, 3)).filter(lambda episode: episode.index == 1)) == ROWS[9:]
    for keep, message in [
        ([], "keeps none of its 3"),
        ([3], "no episode 3"),
        ([True], "or 3 flags"),
        (lambda episode: episode.terminated, "one True or False"),
        (lambda episode: None, "one True or False"),
    ]:
        with pytest.raises(DatasetError, match=message):
            dataset.filter(keep)


def test_relabel_gives_rewards_to_demonstrations_and_reads_no_image(dataset, decoded):
    new = dataset.relabel(
        reward=lambda e: e.next_obs[STATE][:, 0].mul_(2), terminated=lambda e: e.truncated & (e.index > 0)
    )
    assert not decoded and not dataset.has_rewards and new.is_streamed == dataset.is_streamed
    table = new.transitions()
    assert table.reward.tolist() == [2 * row + 2 for row in ROWS] and rows_of(new) == ROWS
    assert table.terminated.nonzero()[:, 0].tolist() == [8, 12] and table.truncated.nonzero().tolist() == [[2]]
    again = new.relabel(reward=lambda episode: episode.reward - 1)
    assert (new.episode_returns - again.episode_returns).tolist() == [3, 6, 4]
    assert torch.equal(again.transitions().terminated, table.terminated)
    for function, message in [(lambda e: 1.0, "each of the episode's 3 steps"), (lambda e: [np.nan] * 3, "holds nan")]:
        with pytest.raises(DatasetError, match=rf"reward\(episode 0\).*{message}"):
            dataset.relabel(reward=function)
    with pytest.raises(SettingError, match="function of an episode"):
        dataset.relabel(reward=1.0)


def test_map_observations(dataset):
    def halves(obs):
        return {"top": obs[CAMERA][:, :18], "bottom": obs[CAMERA][:, 18:], "red": obs[CAMERA][:, 0, 0, :1].float()}

    new = dataset.map_observations(halves)
    obs = new.filter([1, 2]).transitions().obs
    assert (
        rows_shown(obs["top"]).tolist() == rows_shown(obs["bottom"]).tolist() == obs["red"][:, 0].tolist() == ROWS[3:]
    )
    assert (obs["top"][..., 2] == 200).all() and not obs["bottom"][..., 2].any()
    assert new.observation_space["top"] == Box(0, 255, (18, 36, 3), np.uint8) and new.is_streamed == dataset.is_streamed
    with pytest.raises(DatasetError, match="a row for each row"):
        dataset.map_observations(lambda obs: obs[STATE][0, :1])
    with pytest.raises(DatasetError, match=r"lack the keys \['top'\]"):
        dataset.map_observations({"top": abs})


def test_a_frame_is_decoded_once_and_only_when_it_is_needed(on_disk, decoded):
    small = on_disk.map_observations({CAMERA: lambda x: x[:, ::2, ::2], STATE: lambda x: x[:, :1]})
    twice = small.map_observations(lambda obs: {"a": obs[CAMERA], "b": obs[CAMERA].flip(1)})
    assert len(decoded) == 4  # two for each function, to see what it gives
    assert rows_shown(twice.transitions().obs["b"]).tolist() == ROWS and len(decoded) == 4 + 16


def test_join(on_disk, in_memory, tmp_path):
    other = load_dataset(write_lerobot(tmp_path, (3,), "v3.0", "image", first_row=300))
    joined = OfflineDataset.join([on_disk.filter([2]), other, in_memory.filter([0]), on_disk.filter([0, 1])])
    assert rows_of(joined) == [*ROWS[9:], 300, 301, *ROWS[:3], *ROWS[:9]] and joined.is_streamed
    assert joined.episode_lengths.tolist() == [4, 2, 3, 3, 6]
    rewarded = other.relabel(reward=lambda episode: torch.ones(2))
    with pytest.raises(DatasetError, match=r"Dataset 0 has no rewards.*relabel"):
        OfflineDataset.join([on_disk, rewarded])
    assert not OfflineDataset.join([on_disk, rewarded], rewards=False).has_rewards
    with pytest.raises(DatasetError, match="differ in shape"):
        OfflineDataset.join([on_disk, other.map_observations({CAMERA: lambda x: x[:, :20]})])
    with pytest.raises(SettingError, match="a list of datasets"):
        OfflineDataset.join(on_disk)


def test_joined_bounds():
    low, high = with_actions(2.0, 3.0), with_actions(5.0, 6.0)
    assert OfflineDataset.join([low, high]).action_space == Box(2, 6, (1,))
    known = with_actions(1.0, action_space=Box(0, 4, (1,)))
    joined = OfflineDataset.join([low, known])
    assert joined.action_space == Box(0, 4, (1,)) and not joined.infers_bounds
    with pytest.raises(DatasetError, match=r"hold 5.0 at step 0 of episode 1"):
        OfflineDataset.join([known, high])
    assert OfflineDataset.join([known, high.with_clipped_actions()]).transitions().action.max() == 4
    with pytest.raises(DatasetError, match="action spaces differ"):
        OfflineDataset.join([known, with_actions(1.0, action_space=Box(0, 9, (1,)))])


@pytest.mark.parametrize("shifted", [False, True])
def test_robomimics_images_stay_on_disk_if_they_are_too_large(tmp_path, shifted):
    with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
        for number, rows in enumerate([np.arange(4), np.arange(10, 17)]):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.float32(rows[:, None]) / 20
            for group, steps in {"obs": rows, **({} if shifted else {"next_obs": rows + 1})}.items():
                demo[f"{group}/{CAMERA}"], demo[f"{group}/{STATE}"] = list(map(picture, steps)), 1.0 * steps[:, None]
    streamed, resident = (load_dataset(path, shifted=shifted, memory=memory) for memory in (10**4, 10**6))
    assert streamed.is_streamed and not resident.is_streamed and len(rows_of(streamed)) == 11 - 2 * shifted
    assert all(map(torch.equal, tree_leaves(streamed.transitions()), tree_leaves(resident.transitions())))
    before = streamed.content_hash
    with h5py.File(path, "r+") as file:
        file[f"data/demo_1/obs/{CAMERA}"][3] = 0
    assert load_dataset(path, shifted=shifted, memory=10**4).content_hash != before
    with pytest.raises(DatasetError, match="has changed or gone"):
        streamed.transitions()
