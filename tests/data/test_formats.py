"""Each format's rule for episode ends and final observations, on files small enough to check by eye."""

import json

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from hotloop.data import load_dataset
from hotloop.errors import DatasetError, HotloopWarning

COUNT = np.arange(6, dtype=np.float32)[:, None]
FLAT = {"observations": COUNT, "actions": COUNT / 10, "rewards": COUNT[:, 0]}


def at(*rows, n=6):
    return np.isin(np.arange(n), rows)


def pairs(dataset):
    """`0-1` is a step from 0 to 1, `1-2/` is truncated, and `5!` is terminal, so that its successor is unused."""
    table = dataset.transitions()
    rows = zip(table.obs[:, 0], table.next_obs[:, 0], table.terminated, table.truncated, strict=True)
    return " ".join(f"{a:g}!" if done else f"{a:g}-{b:g}{'/' * int(cut)}" for a, b, done, cut in rows)


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


class Shaped(gym.Env):
    def __init__(self, observation_space=None):
        self.observation_space, self.action_space = observation_space or Box(-9, 9, (1,)), Box(-1, 1, (1,))


def limited(steps):
    return gym.make(gym.envs.registration.EnvSpec("Shaped-v0", Shaped, max_episode_steps=steps))


def test_d4rl_drops_a_timeout_without_a_successor_and_keeps_a_terminal(tmp_path):
    extras = {"infos/qpos": COUNT, "metadata/algorithm": "SAC", "metadata/weights": np.ones((2, 2))}
    arrays = FLAT | {"rewards": COUNT, "terminals": at(5)[:, None].astype(">f4"), "timeouts": at(2)} | extras
    dataset = load_dataset(hdf5(tmp_path / "données [1].bin", arrays))
    assert (dataset.format, pairs(dataset)) == ("D4RL", "0-1 1-2/ 3-4 4-5 5!")
    assert dataset.transitions().reward.tolist() == [0, 1, 3, 4, 5]
    assert dataset.episode_returns.tolist() == [3, 12]


def test_d4rl_uses_stored_successors_and_ends_an_episode_where_they_jump():
    arrays = FLAT | {"terminals": at(5), "next_observations": np.array([[1], [2], [20], [4], [5], [50]])}
    assert (
        pairs(load_dataset(arrays | {"timeouts": at(2)})) == pairs(load_dataset(arrays)) == "0-1 1-2 2-20/ 3-4 4-5 5!"
    )


def test_d4rl_without_timeouts_counts_steps_since_the_last_end():
    arrays = FLAT | {"terminals": at(0)}
    with pytest.warns(HotloopWarning, match="no 'timeouts'.*time_limit"):
        assert pairs(load_dataset(arrays)) == "0! 1-2 2-3 3-4 4-5/"
    assert pairs(load_dataset(arrays, time_limit=3)) == pairs(load_dataset(arrays, limited(3))) == "0! 1-2 2-3/ 4-5/"


def test_antmaze_runs_of_terminals_do_not_split_the_trajectory():
    arrays = FLAT | {"terminals": at(1, 2, 3), "timeouts": at(5)}
    with pytest.warns(HotloopWarning, match="split_at_terminals"):
        dataset = load_dataset(arrays)
    assert (dataset.num_episodes, pairs(dataset)) == (1, "0-1 1! 2! 3! 4-5/")
    assert load_dataset(arrays, split_at_terminals=True).num_episodes == 4


def test_ogbench_terminals_are_cuts_and_chunks_stay_inside_them(tmp_path):
    np.savez(tmp_path / "a.npz", observations=COUNT, actions=COUNT / 10, terminals=at(2, 5), qpos=COUNT)
    dataset = load_dataset(tmp_path / "a.npz")
    assert (dataset.format, pairs(dataset), dataset.has_rewards) == ("OGBench", "0-1 1-2/ 3-4 4-5/", False)
    chunks = dataset.sample([0, 1, 2], chunk=3)
    np.testing.assert_allclose(chunks.action, [[-1, -0.5, -0.5], [-0.5, -0.5, -0.5], [0.5, 1, 1]], atol=1e-6)
    assert chunks.valid.sum(1).tolist() == [2, 1, 2] and not chunks.weight.any() and chunks.discount.all()


def test_ogbench_masks_stop_the_bootstrap_in_mid_trajectory():
    dataset = load_dataset(FLAT | {"terminals": at(5), "masks": ~at(1, 2, 5)})
    assert (pairs(dataset), dataset.episode_returns.tolist()) == ("0-1 1! 2! 3-4 4-5/", [10])


def test_old_d3rlpy_honours_terminals_only_at_an_episodes_end():
    dataset = load_dataset(FLAT | {"terminals": at(1, 2) * 1.0, "episode_terminals": at(2, 5) * 1.0})
    assert (dataset.format, pairs(dataset)) == ("d3rlpy", "0-1 1-2 2! 3-4 4-5/")


def test_current_d3rlpy_has_no_final_observation():
    arrays = {"num_episodes": 2, "terminated_0": True, "terminated_1": False}
    arrays |= {f"{key}_{i}": rows[3 * i : 3 * i + 3] for key, rows in FLAT.items() for i in range(2)}
    assert pairs(load_dataset(arrays)) == "0-1 1-2 2! 3-4 4-5/"
    with pytest.raises(DatasetError, match="num_episodes"):
        load_dataset(arrays | {"num_episodes": 10**12})


def test_stable_baselines_takes_the_longest_episodes_as_timeouts():
    arrays = {"obs": COUNT, "actions": np.array([[0], [1]] * 3), "rewards": COUNT, "episode_starts": at(0, 4)}
    with pytest.warns(HotloopWarning, match="1 episode.s. of 4 steps.*time_limit"):
        dataset = load_dataset(arrays)
    assert (pairs(dataset), dataset.action_space) == ("0-1 1-2 2-3/ 4-5 5!", Discrete(2))
    assert pairs(load_dataset(arrays, limited(4))) == pairs(dataset)
    assert pairs(load_dataset(arrays, limited(9))) == pairs(load_dataset(arrays, time_limit=9))
    assert pairs(load_dataset(arrays, episode_ends="terminated")) == "0-1 1-2 2-3 3! 4-5 5!"
    assert pairs(load_dataset(arrays, episode_ends="truncated")) == "0-1 1-2 2-3/ 4-5/"


def test_an_environment_with_a_longer_limit_does_not_turn_timeouts_into_terminations():
    with pytest.warns(HotloopWarning, match="2 episode.s. of 3 steps"):
        dataset = load_dataset({"obs": COUNT, "actions": COUNT / 10, "episode_starts": at(0, 3)}, limited(500))
    assert pairs(dataset) == "0-1 1-2/ 3-4 4-5/"


def test_imitation_shifts_its_indices_for_observations_and_never_opens_infos(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    arrays = {"obs": np.arange(9.0)[:, None], "acts": COUNT / 10, "indices": [3, 5], "terminal": [True, True, False]}
    np.savez_compressed(tmp_path / "a.npz", **arrays, infos=np.array([Trap()]))
    dataset = load_dataset(tmp_path / "a.npz", time_limit=3)
    assert (pairs(dataset), dataset.has_rewards) == ("0-1 1-2 2-3/ 4-5 5! 7-8/", False)
    np.savez(tmp_path / "b.npz", **arrays | {"acts": np.array([Trap()] * 6)})
    with pytest.raises(DatasetError, match="'acts' is pickled"):
        load_dataset(tmp_path / "b.npz")
    assert not (tmp_path / "unpickled").exists()


def demo(k, dones=(0, 0, 0), rewards=(0, 0, 0), successors=False):
    arrays = {"actions": COUNT[:3] / 10, "rewards": np.array(rewards), "dones": np.array(dones), "states": np.zeros(0)}
    for step, group in enumerate(("obs", "next_obs")[: 1 + successors]):
        arrays |= {f"{group}/pos": COUNT[:3] + 10 * k + step, f"{group}/grip": -np.ones((3, 2))}
        arrays |= {f"{group}/camera": np.full((3, 4, 4, 3), 51, np.uint8)}
    return {f"data/demo_{k}/{key}": rows for key, rows in arrays.items()}


def test_robomimic_orders_demos_by_number_and_joins_the_chosen_keys(tmp_path):
    arrays = {key: rows for k in range(12) for key, rows in demo(k).items()}
    path = hdf5(tmp_path / "demo.hdf5", arrays | {"mask/valid": np.array(["demo_10", "demo_2"], "S")})
    dataset = load_dataset(path, obs_keys=["pos", "grip"])
    assert len(dataset) == 24 and dataset.transitions().obs[::2].tolist() == [[10 * k, -1, -1] for k in range(12)]
    assert pairs(load_dataset(path, obs_keys=["pos"], subset="valid")) == "20-21 21-22/ 100-101 101-102/"


def test_robomimic_keeps_a_dict_for_images_and_for_an_environment_that_has_one():
    assert list(load_dataset(demo(0)).observation_space) == ["pos", "grip", "camera"]
    assert list(load_dataset(demo(0), obs_keys=["camera", "pos"]).observation_space) == ["camera", "pos"]
    env = Shaped(Dict(grip=Box(-1, 1, (2,))))
    assert load_dataset(demo(0), env).transitions().obs.keys() == {"grip"}
    with pytest.raises(DatasetError, match=r"lack the keys \['eef'\].*'pos', 'grip', 'camera'"):
        load_dataset(demo(0), obs_keys=["eef"])


def test_robomimic_dones_stop_the_bootstrap_but_do_not_split_a_demo():
    arrays = (
        demo(0, (0, 1, 1), (0, 1, 1), True) | demo(1, (0, 0, 1), (0, 0, 1), True) | demo(2, (1, 0, 0), (1, 0, 0), True)
    )
    dataset = load_dataset(arrays, obs_keys=["pos"])
    assert (dataset.num_episodes, pairs(dataset)) == (3, "0-1 1! 2! 10-11 11-12 12! 20! 21-22 22-23/")
    failed = demo(0, (0, 0, 1), successors=True)
    with pytest.warns(HotloopWarning, match="demo_0.*episode_ends"):
        assert pairs(load_dataset(failed, obs_keys=["pos"])) == "0-1 1-2 2-3/"
    assert pairs(load_dataset(failed, obs_keys=["pos"], episode_ends="terminated")) == "0-1 1-2 2!"


def test_minari_by_local_id_without_spaces_names_the_episode_that_lacks_an_observation(tmp_path, monkeypatch):
    (folder := tmp_path / "mine/toy-v0/data").mkdir(parents=True)
    spec = json.dumps({"id": "some_module:Env-v0", "entry_point": "some_module:Env"})
    (folder / "metadata.json").write_text(json.dumps({"data_format": "hdf5", "env_spec": spec}), "utf-8-sig")
    arrays = {}
    for i, (steps, seen) in enumerate([(3, 4), (1, 2), (3, 3)]):
        arrays |= {f"episode_{i}/{key}": FLAT[key][:steps] for key in ("actions", "rewards")}
        arrays |= {f"episode_{i}/observations": COUNT[:seen], f"episode_{i}/terminations": at(2, n=steps)}
    hdf5(folder / "main_data.hdf5", arrays)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.warns(HotloopWarning, match="episode_2"):
        dataset = load_dataset("mine/toy-v0")
    assert (pairs(dataset), dataset.env_id) == ("0-1 1-2 2! 0-1/", None)
