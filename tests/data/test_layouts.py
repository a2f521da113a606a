"""The layouts that a format's own tools write besides its usual one, and formats that have no reader."""

import json
import shutil

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from hotloop.data import OfflineDataset, load_dataset
from hotloop.errors import DatasetError, HotloopWarning

IMAGE = Box(0, 255, (32, 32, 3), np.uint8)


def counting(rows, start=0):
    return start + np.arange(rows, dtype=np.float32)[:, None]


def steps(dataset):
    table = dataset.transitions()
    return list(zip(table.obs[:, 0].tolist(), table.next_obs[:, 0].tolist(), strict=True))


def maze(at_goal):
    """Ten trajectories of 50 rows, each of which counts up from its own thousand."""
    step = np.tile(np.arange(50), 10)
    obs = np.concatenate([counting(50, 1000 * i) for i in range(10)])
    goal = np.isin(step, at_goal)
    return {"observations": obs, "actions": obs * 0, "rewards": goal * 1.0, "terminals": goal, "timeouts": step == 49}


def for_q_learning(raw, keep_timeouts=False):
    """As D4RL prepares a file: the next row is the successor, and the time-outs go."""
    kept = np.flatnonzero(keep_timeouts | ~raw["timeouts"][:-1])
    arrays = {key: rows[kept] for key, rows in raw.items() if key != "timeouts"}
    return arrays | {"next_observations": raw["observations"][kept + 1]}


def test_antmaze_prepared_for_q_learning_equals_its_file():
    raw = maze(range(20, 50))
    with pytest.warns(HotloopWarning, match="come in runs"):
        dataset = load_dataset(for_q_learning(raw))
    assert dataset.episode_lengths.tolist() == [49] * 10
    assert steps(dataset) == [(x, x + 1) for x in raw["observations"][~raw["timeouts"], 0]]
    assert dataset.transitions().terminated.sum() == 290


def test_a_time_limit_counts_from_each_jump():
    assert load_dataset(for_q_learning(maze([])), time_limit=50).episode_lengths.tolist() == [49] * 10


def test_successors_that_run_across_resets_are_doubted_or_cut():
    arrays = for_q_learning(maze([]), keep_timeouts=True)
    with pytest.warns(HotloopWarning, match="time_limit"):
        load_dataset(arrays)
    assert steps(load_dataset(arrays, time_limit=50)) == steps(load_dataset(maze([])))
    with pytest.warns(HotloopWarning, match="first of the next episode"):
        load_dataset(arrays | {"timeouts": maze([])["timeouts"][:-1]})


def test_episodes_of_one_step_are_not_taken_for_a_run_of_terminals():
    arrays = {"observations": counting(6), "actions": counting(6) / 9, "rewards": np.ones(6), "terminals": np.ones(6)}
    assert load_dataset(arrays, time_limit=9).num_episodes == 6
    assert load_dataset(arrays | {"next_observations": -counting(6)}).num_episodes == 6


def demos(*episodes, key="pos"):
    arrays = {}
    for k, (rewards, dones) in enumerate(episodes):
        obs = counting(len(dones), 10 * k)
        rows = {f"obs/{key}": obs, f"next_obs/{key}": obs + 1, "actions": obs / 99, "rewards": rewards, "dones": dones}
        arrays |= {f"data/demo_{k}/{name}": np.array(values) for name, values in rows.items()}
    return arrays


FAILED, SOLVED = ([0.1, 0.3, 0.6], [0, 0, 1]), ([0.2, 1, 1], [0, 1, 1])


@pytest.mark.parametrize(
    ("episodes", "terminated"),
    [
        ([FAILED], [0, 0, 0]),
        ([SOLVED, FAILED, ([0.1, 0.5, 1], [0, 0, 1])], [0, 1, 1, 0, 0, 0, 0, 0, 1]),
        ([([0.2, 1, 0.1], [0, 1, 1])], [0, 1, 0]),  # the success is lost again on the last step
        ([([-1, -1, 0], [0, 0, 1]), ([-1, -1, -1], [0, 0, 1])], [0, 0, 1, 0, 0, 0]),
        ([([0, 1, 1], [0, 0, 1]), ([0, 0, 0], [0, 0, 1])], [0, 0, 1, 0, 0, 0]),  # only last steps are flagged
    ],
)
def test_the_end_of_a_failed_demonstration_is_a_truncation(episodes, terminated):
    with pytest.warns(HotloopWarning, match="time-out.*episode_ends"):
        assert load_dataset(demos(*episodes)).transitions().terminated.tolist() == terminated
    assert load_dataset(demos(*episodes), episode_ends="terminated").transitions().terminated[2::3].all()


def test_flags_are_successes_where_some_last_step_has_none():
    dataset = load_dataset(demos(FAILED, ([0.1, 0.2, 0.3], [0, 0, 0])))
    assert dataset.transitions().terminated.tolist() == [0, 0, 1, 0, 0, 0]


def test_d4rl_converted_by_robomimic_has_no_final_observations():
    arrays = demos(([1, 1, 1], [0, 0, 1]), ([1, 1], [0, 1]), key="flat")
    for k in range(2):
        arrays[f"data/demo_{k}/next_obs/flat"][-1] -= 1
    dataset = load_dataset(arrays, obs_keys=["flat"], time_limit=3)
    assert steps(dataset)[:3] == [(0, 1), (1, 2), (10, 11)]
    assert dataset.transitions().terminated.tolist() == [0, 0, 0, 1]


def test_libero_pairs_each_action_with_the_observation_before_it(tmp_path):
    moves, last = np.float32([[0.5], [0.25], [-1], [0.125]]), np.uint8([0, 0, 0, 1])
    rows = {"actions": moves, "obs/ee_states": moves.cumsum(0), "rewards": last, "dones": last}
    arrays = {f"data/demo_0/{key}": values for key, values in rows.items()}
    with h5py.File(tmp_path / "task_demo.hdf5", "w") as file:
        file.update(arrays)
        file["data"].attrs.update(problem_info="{}", bddl_file_name="task.bddl", num_demos=1)
    table = load_dataset(tmp_path / "task_demo.hdf5", obs_keys=["ee_states"]).transitions()
    assert torch.equal(table.next_obs - table.obs, table.action)
    assert table.reward.tolist() == table.terminated.tolist() == [0, 0, 1]
    torch.testing.assert_close(load_dataset(arrays, obs_keys=["ee_states"], shifted=True).transitions(), table)
    with pytest.warns(HotloopWarning, match="LIBERO.*shifted"):
        assert len(load_dataset(arrays)) == len(load_dataset(arrays, shifted=False)) == 4
    with pytest.raises(DatasetError, match="Leave shifted out"):
        load_dataset(maze([]), shifted=True)


def test_minari_with_its_metadata_in_attributes(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(3, *IMAGE.shape), dtype=np.uint8)
    spaces = {"observation_space": Dict(camera=IMAGE), "action_space": Discrete(7, start=-1)}
    episode = {"observations": {"camera": frames}, "actions": [0, 1], "rewards": [1, 2], "terminations": True}
    dataset = OfflineDataset.from_episodes([episode], **spaces)
    dataset.save(folder := tmp_path / "toy-v0")
    record = json.loads((folder / "data/metadata.json").read_text())
    (folder / "data/metadata.json").unlink()
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file.attrs.update({key: record[key] for key in (*spaces, "total_episodes")}, combined_datasets=["a", "b"])
        file.attrs["env_spec"] = gym.spec("CartPole-v1").to_json()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    loaded = load_dataset("toy-v0")
    torch.testing.assert_close(loaded.transitions(), dataset.transitions())
    assert (loaded.observation_space, loaded.action_space, loaded.env_id) == (*spaces.values(), "CartPole-v1")
    with pytest.raises(DatasetError, match="did not write"):
        dataset.save(folder)


def test_jpeg_bytes_are_never_taken_for_an_observation():
    files = np.tile(np.frombuffer(b"\xff\xd8\xff\xe0\0\x10JFIF", np.uint8), (2, 1))
    rows = {"observations": files, "actions": [0], "rewards": [0], "terminations": [0]}
    with pytest.raises(DatasetError, match="'episode_0/observations' holds JPEG files"):
        load_dataset({"episode_0": rows})


@pytest.mark.parametrize(("space", "version"), [(IMAGE, "0.5.4"), (Box(0, 255, (7, 7, 3), np.uint8), "0.5.3")])
def test_raw_images_claim_the_first_minari_that_reads_them(tmp_path, space, version):
    episode = {"obs": {"view": np.zeros((2, *space.shape), np.uint8)}, "action": [0]}
    OfflineDataset.from_episodes([episode], observation_space=Dict(view=space)).save(tmp_path)
    assert json.loads((tmp_path / "data/metadata.json").read_text())["minari_version"] == version


def trajectories():
    for i, length in enumerate((3, 2, 1)):
        obs = np.arange(10 * i, 10 * i + 4 * (length + 1), dtype=np.float32).reshape(-1, 2, 2)
        yield {"obs": obs, "acts": np.arange(length), "rews": np.arange(length) + 0.5, "terminal": i < 2}


def assert_holds_the_trajectories(path):
    episodes = [
        {"obs": t["obs"], "action": t["acts"], "reward": t["rews"], "terminated": len(t["acts"]) == 2}
        for t in trajectories()
    ]
    loaded, expected = load_dataset(path, time_limit=3), OfflineDataset.from_episodes(episodes)
    torch.testing.assert_close(loaded.transitions(), expected.transitions(), check_dtype=False)
    assert (loaded.format, loaded.episode_lengths.tolist()) == ("imitation", [3, 2, 1])


def test_imitation_tables_on_disk_and_from_the_hub(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{key: np.array(x).tolist() for key, x in t.items()} | {"infos": ["{}"]} for t in trajectories()]
    table, names = arrow.Table.from_pylist(rows), [f"data-0000{i}-of-00002.arrow" for i in range(2)]
    (folder := tmp_path / "saved").mkdir()
    for name, part in zip(names, (table[:2], table[2:]), strict=True):
        with arrow.ipc.new_stream(folder / name, table.schema) as writer:
            writer.write_table(part)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (tmp_path / "hub/data").mkdir(parents=True)
    parquet.write_table(table, file := tmp_path / "hub/data/train-00000-of-00001.parquet")
    for path in (folder, tmp_path / "hub", file):
        assert_holds_the_trajectories(path)

    (folder / names[1]).unlink()
    with pytest.raises(DatasetError, match=f"{names[1]}.*not in the folder"):
        load_dataset(folder)
    for change, message in [
        ({"obs": [[[0.0]], [[0.0, 1, 2]]]}, "'episode 2/obs' has rows of 1 and of 3 values"),
        ({"acts": [None]}, "'episode 2/acts' has missing values"),
        ({"rews": [np.nan]}, "'episode 2/rews' holds nan in row 0"),
    ]:
        parquet.write_table(arrow.Table.from_pylist([*rows[:2], rows[2] | change]), file)
        with pytest.raises(DatasetError, match=message):
            load_dataset(file)
    parquet.write_table(table.drop_columns("acts"), file)
    with pytest.raises(DatasetError, match=r"lacks \['acts'\]"):
        load_dataset(file)


def test_what_imitation_writes(tmp_path):
    serialize, types = pytest.importorskip("imitation.data.serialize"), pytest.importorskip("imitation.data.types")
    serialize.save(tmp_path, [types.TrajectoryWithRew(**rows, infos=None) for rows in trajectories()])
    assert_holds_the_trajectories(tmp_path)


@pytest.mark.parametrize(
    ("mark", "kind"), [("meta_data/info.json", "LeRobot"), ("a-train.tfrecord-00000-of-00001", "RLDS")]
)
def test_formats_without_a_reader_are_named(tmp_path, mark, kind):
    (file := tmp_path / "set" / mark).parent.mkdir(parents=True)
    file.write_text("{}")
    for path in (tmp_path / "set", shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")):
        with pytest.raises(DatasetError, match=f"This is an? {kind}.*from_episodes"):
            load_dataset(path)
