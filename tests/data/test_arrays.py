"""What a dataset hands in is right for its space, is converted without loss, or is refused by key and row."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from hotloop.data import OfflineDataset, load_dataset
from hotloop.errors import DatasetError, HotloopWarning
from hotloop.trees import tree_items

TYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", ">i4", "i8", "f2", ">f4", "f8"]
LEAVES = [
    Box(-9, 9, (2,)),
    Box(-9, 9, (), np.float64),
    Box(0, 9, (2, 3), np.int16),
    Discrete(3, start=-1),
    MultiDiscrete([2, 3], dtype=np.int8),
    MultiBinary(2),
]
ACTIONS = [Box(-1, 1, (2,)), Discrete(2), MultiDiscrete([2, 3]), MultiBinary(2)]
STEPS = 5


def random_case(rng):
    """Spaces, and zeros and ones for them under shuffled keys, in any type and in any container."""

    def part(choices, rows):
        leaves = {key: choices[rng.integers(len(choices))] for key in map(str, rng.permutation(list("abc")))}
        values = {key: rng.integers(2, size=(rows, *leaves[key].shape)) for key in rng.permutation(list(leaves))}
        return Dict(list(leaves.items())), {str(key): x.astype(rng.choice(TYPES)) for key, x in values.items()}

    return part(LEAVES, STEPS + 1), part(ACTIONS, STEPS)


def built(obs, action, way):
    if way == 0:
        return OfflineDataset.from_episodes([{"obs": obs, "action": action}])
    if way == 1:
        rows = [{key: x[t] for key, x in obs.items()} for t in range(STEPS + 1)]
        return OfflineDataset.from_episodes([{"obs": rows, "action": action}])
    now, after = {key: x[:-1] for key, x in obs.items()}, {key: obs[key][1:] for key in reversed(obs)}
    if way == 2:
        return OfflineDataset.from_transitions(now, action, None, after)
    ends = np.arange(STEPS) == STEPS - 1
    return load_dataset({"observations": now, "next_observations": after, "actions": action, "terminals": ends})


def test_any_type_and_key_order_reaches_training_unchanged():
    rng = np.random.default_rng(0)
    for case in range(200):
        (observation_space, obs), (action_space, action) = random_case(rng)
        data = built(obs, action, case % 4).for_training(observation_space, action_space)
        assert (list(data.obs), list(data.action)) == (list(observation_space), list(action_space))
        for key, leaf in observation_space.items():
            assert np.array_equal(data.obs[key], obs[key].astype(int) - getattr(leaf, "start", 0))
            assert np.array_equal(data.action[key][:-1], action[key])


def test_any_wrong_value_is_refused_by_key_and_row():
    rng = np.random.default_rng(1)
    for case in range(200):
        (observation_space, obs), (action_space, action) = random_case(rng)
        key, row, in_action = str(rng.choice(list("abc"))), rng.integers(STEPS), rng.random() < 0.5
        arrays, leaf = (action, action_space[key]) if in_action else (obs, observation_space[key])
        wrong = (
            [np.nan, np.inf, -1e300] + [1e6] * (in_action or leaf.dtype.kind != "f") + [0.5] * (leaf.dtype.kind != "f")
        )
        arrays[key] = arrays[key].astype(float)
        arrays[key].reshape(len(arrays[key]), -1)[row, -1] = rng.choice(wrong)
        with pytest.raises(DatasetError, match=rf"/{key}'? hold.* (row|step) {row}\b"):
            built(obs, action, case % 4).for_training(observation_space, action_space)


def test_final_observations_are_not_cut_down_to_the_type_of_the_others():
    for kind, final in ((np.int64, 2.5), (np.uint8, 300), (np.float16, 1e5)):
        dataset = OfflineDataset.from_transitions(np.array([[0], [1]], kind), [0, 0], None, [[1], [final]])
        assert dataset.transitions().next_obs.tolist() == [[1], [final]]


def test_successors_in_another_precision_do_not_end_episodes():
    path = np.random.default_rng(0).random((9, 2))
    for obs, next_obs in ((path[:-1].astype(np.float32), path[1:]), (path[:-1], path[1:].astype(np.float32))):
        assert OfflineDataset.from_transitions(obs, np.zeros(8), None, next_obs).num_episodes == 1


def of(obs, **spaces):
    return OfflineDataset.from_episodes([{"obs": obs, "action": [0]}], **spaces)


def test_images_keep_one_scale():
    pixels = np.full((2, 3, 40, 40), 51, np.uint8)
    to_1, to_255 = (Box(0, top, pixels.shape[1:], np.float32) for top in (1, 255))
    exact, converted = (of(x).for_training(to_255, Discrete(2)).obs for x in (np.float32(pixels), pixels))
    torch.testing.assert_close(converted, exact)
    with pytest.raises(DatasetError, match="uint8, but their space is float32"):
        of(pixels).for_training(to_1, Discrete(2))
    with pytest.raises(DatasetError, match=r"episode 1 and episode 0 differ in type.*float64 against uint8"):
        OfflineDataset.from_episodes({"obs": x, "action": [0]} for x in (pixels, pixels / 255))
    for images, space, message in ((pixels * 1.0, to_1, "51, but.* 1"), (pixels / 255, to_255, "0.2, but.* 255")):
        dataset = of(images)
        with pytest.warns(HotloopWarning, match=f"observations reach {message}"):
            dataset.for_training(space, Discrete(2))
        dataset.for_training(space, Discrete(2))  # it is said once


def test_whole_numbers_that_float32_rounds_are_named():
    assert of([[2**30], [2**31]]).sample([0]).obs.item() == 2**30
    with pytest.warns(HotloopWarning, match="observations/clock.*1700000001"):
        of({"clock": [[1_700_000_001], [0]]}).sample(1)


def test_containers():
    assert of(torch.full((2, 1), 1.5, dtype=torch.bfloat16)).transitions().obs.item() == 1.5
    assert dict(tree_items(of({"a": [1.0, 2], "b": None}).transitions().obs)) == {"a": 1}
    for obs, message in [
        (np.ma.masked_equal([[1.0], [2]], 2), "masked values"),
        ({}, "is empty"),
        (([1.0, 2], None), "part that is None"),
        ([{"a": 1}, {"b": 1}], "Rows 0 and 1 of 'episode 0/observations' differ"),
    ]:
        with pytest.raises(DatasetError, match=message):
            of(obs)
    with pytest.raises(DatasetError, match=r"observations/0 lack the keys \['b'\]"):
        of(({"a": [0, 1]},), observation_space=Tuple([Dict(b=Discrete(2))]))
    for episodes in (None, {"obs": [0, 1], "action": [0]}):
        with pytest.raises(DatasetError, match="list of episodes"):
            OfflineDataset.from_episodes(episodes)


def test_an_episodes_other_keys_are_used_or_named():
    episode = {"obs": [0.0, 1], "action": [0, 0], "next_obs": [1.0, 2]}
    assert OfflineDataset.from_episodes([episode]).transitions().next_obs.tolist() == [1, 2]
    with pytest.warns(HotloopWarning, match="'dones'.*'terminations'") as caught:
        OfflineDataset.from_episodes([episode | {"dones": [0, 1]}] * 2)
    assert len(caught) == 1


def test_a_reset_recorded_as_a_final_observation_is_named():
    def collected(final_obs):
        env, rows = gym.make("Pendulum-v1", max_episode_steps=20), []
        obs = env.reset(seed=0)[0]
        for _ in range(100):
            last, reward, terminated, truncated, _ = env.step(action := np.float32([1]))
            following = env.reset()[0] if truncated else last
            rows.append((obs, action, reward, last if final_obs else following, terminated, truncated))
            obs = following
        return OfflineDataset.from_transitions(*map(np.array, zip(*rows, strict=True)))

    assert not collected(final_obs=True).assumptions
    with pytest.warns(HotloopWarning, match="first of the next episode"):
        collected(final_obs=False)


def test_the_home_folder_and_an_environments_tighter_bounds(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    dataset = OfflineDataset.from_episodes([{"obs": np.zeros((3, 3)), "action": [[5.0], [-1]]}])
    dataset.save("~/demos")
    assert (tmp_path / "demos/data/metadata.json").is_file()
    assert load_dataset("~/demos", "Pendulum-v1", clip_actions=True).transitions().action.tolist() == [[2], [-1]]


def test_an_open_npz_archive_is_read_without_its_pickles(tmp_path):
    arrays = {"obs": np.zeros((3, 1)), "acts": [0, 1], "indices": [], "terminal": [False], "infos": [{}, {}]}
    np.savez(tmp_path / "a.npz", **arrays)
    with np.load(tmp_path / "a.npz") as archive:
        assert len(load_dataset(archive)) == 2
