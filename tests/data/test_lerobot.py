"""LeRobot datasets: against the lerobot package, against known frames, and damaged in the usual ways."""

import json
import os
import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from robot_data import CAMERA, STATE, av, pq, rows_shown, write_lerobot, write_table, write_video

from hotloop.data import load_dataset
from hotloop.errors import DatasetError, HotloopWarning

ROWS = [0, 1, 2, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14]  # of episodes of 4, 7 and 5, all but their last
VIDEO = f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
TABLE = "data/chunk-000/episode_000001.parquet"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def folder(tmp_path):
    return write_lerobot(tmp_path / "set")


def edit_info(folder, **changes):
    info = folder / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | changes))


def shown(dataset):
    return rows_shown(dataset.transitions().obs[CAMERA]).tolist()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_every_value_equals_what_lerobot_reads_from_what_it_wrote(tmp_path, version):
    variable = f"HOTLOOP_LEROBOT_V{version[1]}_PYTHON"
    python = os.environ.get(variable) or pytest.skip(f"{variable} is unset")
    command = [python, Path(__file__).with_name("write_lerobot.py"), tmp_path]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    done = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    expected = np.load(tmp_path / "expected.npz")
    with pytest.warns(HotloopWarning, match=r"2 episode\(s\) terminated"):
        dataset = load_dataset(tmp_path / "set")
    assert dataset.format == f"LeRobot {version}" and dataset.episode_lengths.tolist() == [7, 11, 5, 8]
    rows, table = np.delete(np.arange(33), [18, 32]), dataset.transitions()
    assert table.terminated.nonzero()[:, 0].tolist() == [6, 22] and len(table.obs) == 6
    for key, ours in (table.obs | {"action": table.action, "next.reward": table.reward}).items():
        theirs = expected[key][rows]
        if "images" in key:
            theirs = (255 * theirs).round().transpose(0, 2, 3, 1)
        assert np.array_equal(ours, theirs.reshape(ours.shape)), key


@pytest.mark.skipif("HOTLOOP_TEST_DATA" not in os.environ, reason="HOTLOOP_TEST_DATA is not set")
def test_a_real_download_without_its_videos():
    path = Path(os.environ["HOTLOOP_TEST_DATA"], "lerobot/g1_first_5")
    with pytest.raises(DatasetError, match=r"episode_000000.mp4' is missing.*obs_keys=\['observation.state'\]"):
        load_dataset(path)
    dataset = load_dataset(path, obs_keys=["observation.state"])
    assert dataset.episode_lengths.tolist() == [478, 392, 342, 458, 356] and not dataset.has_rewards
    last = pq.read_table(path / "data/chunk-000/episode_000004.parquet").to_pylist()
    table = dataset.transitions()
    assert table.next_obs[-1].tolist() == last[-1][STATE] and table.action[-1].tolist() == last[-2]["action"]


@pytest.mark.parametrize("camera", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_frame_belongs_to_its_row(tmp_path, version, camera):
    dataset = load_dataset(write_lerobot(tmp_path, version=version, camera=camera))
    table = dataset.transitions()
    assert shown(dataset) == ROWS == table.obs[STATE][:, 0].tolist()
    assert (rows_shown(table.next_obs[CAMERA]) - 1).tolist() == ROWS
    assert np.allclose(table.action[:, 0], np.sin(ROWS)) and not table.terminated.any()
    assert shown(load_dataset(tmp_path, subset="drücken")) == ROWS[3:9]
    assert shown(load_dataset(tmp_path, subset="0:1, 2")) == ROWS[:3] + ROWS[9:]


def test_frames_are_found_in_any_order(tmp_path):
    dataset = load_dataset(write_lerobot(tmp_path, (40, 31, 22), "v3.0"), memory=1)
    batch = dataset.sample(12, chunk=3, generator=torch.Generator().manual_seed(0))
    for obs in (batch.obs, batch.next_obs):
        assert rows_shown(obs[CAMERA], channels_first=True).tolist() == obs[STATE][:, 0].tolist()
    assert dataset.is_streamed and len(set(batch.indices.tolist())) > 8


@pytest.mark.parametrize("container", [{}, {"movflags": "frag_keyframe+delay_moov"}], ids=["plain", "fragmented"])
def test_frames_that_are_stored_out_of_order_are_those_of_a_plain_decoding(tmp_path, container):
    file = write_lerobot(tmp_path, (4, 60)) / VIDEO
    reordered = {"g": "16", "x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
    write_video(file, range(0, 240, 4), codec=reordered, **container)
    with av.open(file) as video:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()])
    dataset = load_dataset(tmp_path, subset="1", obs_keys=[CAMERA], memory=1)
    for step in range(59):
        assert np.array_equal(dataset.sample([step]).obs[0].movedim(0, -1), expected[step]), step


def test_keys_are_chosen_cut_joined_and_renamed(folder):
    obs = load_dataset(folder, obs_keys={"pixels": CAMERA, "pos": [f"{STATE}[1:]", "task_index"]}).transitions().obs
    assert rows_shown(obs["pixels"]).tolist() == ROWS and obs["pos"][[0, 3, 9]].tolist() == [[0, 0], [1, 1], [2, 0]]
    for keys, message in [
        (["state"], r"lack the keys \['state'\].*observation.state"),
        ([f"{STATE}[:3]"], "within the 2 values"),
        ([f"{CAMERA}[:3]"], "not a vector"),
        ({"both": [STATE, CAMERA]}, "Only vectors can be joined"),
    ]:
        with pytest.raises(DatasetError, match=message):
            load_dataset(folder, obs_keys=keys)


def test_a_dataset_with_other_names_for_its_features(tmp_path):
    write_lerobot(tmp_path, camera=None, **{"action.grip": np.arange(16.0), "action.arm": [[0.5, 0.25]] * 16})
    names = STATE, "action.grip", "action.arm", "task_index"
    edit_info(tmp_path, features={name: {"dtype": "float32"} for name in names})
    with pytest.warns(HotloopWarning, match=r"\['action.arm', 'action.grip'\] were joined"):
        table = load_dataset(tmp_path).transitions()
    assert table.action[3].tolist() == [0.5, 0.25, 4] and list(table.obs) == [STATE]


def last_rows(*episodes):
    return np.isin(np.arange(16), np.array([3, 10, 15])[list(episodes)])


@pytest.mark.parametrize(
    ("columns", "options", "terminated", "warning"),
    [
        ({"next.success": last_rows(1)}, {}, [1], None),
        ({"next.done": last_rows(0, 1, 2), "next.truncated": last_rows(1)}, {}, [0, 2], None),
        ({"next.done": last_rows(0, 1, 2) | np.roll(last_rows(0, 1, 2), -1)}, {}, [0, 2], "7 steps were taken as time"),
        ({"next.done": last_rows(0, 1, 2), "next.success": last_rows(2)}, {}, [2], r"2 episode\(s\) terminated"),
        ({"next.done": last_rows(0, 1, 2), "next.success": last_rows(2)}, {"time_limit": 7}, [0, 2], None),
        ({}, {}, [], r"3 episode\(s\) terminated"),
        ({}, {"episode_ends": "terminated"}, [0, 1, 2], None),
    ],
)
def test_episode_ends(tmp_path, recwarn, columns, options, terminated, warning):
    write_lerobot(tmp_path, camera=None, **columns | {"next.reward": np.arange(16.0)})
    dataset = load_dataset(tmp_path, **options)
    table = dataset.transitions()
    assert table.obs[STATE][table.terminated, 1].tolist() == terminated
    assert len(dataset) == 13 + len(terminated) and dataset.episode_returns.tolist() == [6, 49, 65]
    assert torch.equal(table.reward, table.obs[STATE][:, 0])
    said = [str(x.message) for x in recwarn if x.category is HotloopWarning]
    assert len(said) == bool(warning) and all(re.search(warning, x) for x in said)


def test_hugging_faces_cache_of_links(folder, tmp_path):
    snapshot, blobs = tmp_path / "hub/snapshots/abc", tmp_path / "hub/blobs"
    blobs.mkdir(parents=True)
    for number, file in enumerate(x for x in list(folder.rglob("*")) if x.is_file()):
        (link := snapshot / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(file.rename(blobs / str(number)), link.parent))
    assert shown(load_dataset(snapshot)) == ROWS
    with pytest.raises(DatasetError, match=r"Give one of its snapshots.*abc"):
        load_dataset(tmp_path / "hub")
    (snapshot / VIDEO).resolve().unlink()
    with pytest.raises(DatasetError, match=r"episode_000001.mp4' is missing"):
        load_dataset(snapshot)


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


def cut_after_its_index(file):
    write_video(file, range(4, 11), movflags="faststart")
    cut(file, -20)


def with_column(file, **columns):
    write_table(file, pq.read_table(file).to_pydict() | columns)


DAMAGE = {
    "episode_000001.mp4' is missing.*obs_keys": lambda x: (x / VIDEO).unlink(),
    "episode_000001.parquet' is missing": lambda x: (x / TABLE).unlink(),
    "episodes.jsonl' is missing": lambda x: (x / "meta/episodes.jsonl").unlink(),
    "info.json' is missing": lambda x: shutil.rmtree(x / "meta"),
    "mp4' is short: it has 6 frames for episode 1, which has 7": lambda x: write_video(x / VIDEO, range(6)),
    "mp4' is a Git LFS pointer": lambda x: (x / VIDEO).write_text(POINTER),
    "parquet' is a Git LFS pointer": lambda x: (x / TABLE).write_text(POINTER),
    "000001.mp4 cannot be read": lambda x: cut(x / VIDEO, 500),
    "000001.mp4' is cut off": lambda x: cut_after_its_index(x / VIDEO),
    "000001.parquet' cannot be read": lambda x: cut(x / TABLE, -30),
    "1.mp4 cannot be read": lambda x: (x / VIDEO).write_text("ffconcat version 1.0\nfile episode_000000.mp4\n"),
    "1.mp4' drift: the last of its 7": lambda x: write_video(x / VIDEO, range(7), range(0, 77, 11)),
    "1.mp4 drift: frame 3 belongs at 0.300": lambda x: write_video(x / VIDEO, range(7), [0, 10, 20, 34, 40, 50, 60]),
    "episode 1 drift: step 3 is at 0.330": lambda x: with_column(x / TABLE, timestamp=np.arange(7) * 0.11),
    "from frame 2 to frame 4": lambda x: with_column(x / TABLE, frame_index=[0, 1, 2, 4, 5, 6, 7]),
    "action' holds nan in row 0": lambda x: with_column(x / TABLE, action=[[np.nan, 0.0]] * 7),
    "Episode 1 has 5 rows": lambda x: write_table(x / TABLE, pq.read_table(x / TABLE)[:5]),
    r"frames of \(40, 40\)": lambda x: write_video(x / VIDEO, range(7), side=40),
    "counts 4 episodes, and meta lists 3": lambda x: edit_info(x, total_episodes=4),
    "has the dtype 'Video'": lambda x: edit_info(x, features={CAMERA: {"dtype": "Video"}}),
    "LeRobot v4.0": lambda x: edit_info(x, codebase_version="v4.0"),
    "fps = '10', where a number": lambda x: edit_info(x, fps="10"),
    r"'\.\./set/data.*leaves the dataset's folder": lambda x: edit_info(x, data_path=f"../set/{TABLE}"),
    "mp4', which leaves the dataset's folder": lambda x: edit_info(x, video_path=str(x / VIDEO)),
    "data_path.*__class__.*may hold only": lambda x: edit_info(x, data_path="{episode_index.__class__}"),
    "data_path.*999999.*may hold only": lambda x: edit_info(x, data_path="{episode_index:09999999999d}"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(DatasetError, match=message):
        load_dataset(folder).transitions()


def test_a_damaged_episode_can_be_left_out(folder):
    for name in (VIDEO, TABLE):
        (folder / name).unlink()
    assert shown(load_dataset(folder, subset="0,2")) == ROWS[:3] + ROWS[9:]


def test_a_shared_video_that_is_short_or_misplaced(tmp_path):
    write_lerobot(tmp_path, version="v3.0")
    table, key = tmp_path / "meta/episodes/chunk-000/file-000.parquet", f"videos/{CAMERA}"
    with_column(table, **{f"{key}/from_timestamp": [0, 0.4 + 3e-3, 0]})  # as sums of float32 drift
    assert shown(load_dataset(tmp_path)) == ROWS
    with_column(table, **{f"{key}/from_timestamp": [0, 0.44, 0]})
    with pytest.raises(DatasetError, match=r"drift: episode 1 begins at 0.440 s"):
        load_dataset(tmp_path)
    with_column(table, **{f"{key}/from_timestamp": [0, 0.3, 0], f"{key}/to_timestamp": [0.3, 1.0, 0.5]})
    with pytest.raises(DatasetError, match="is short: it has 3 frames for episode 0"):
        load_dataset(tmp_path)


def test_trimmed_rows_keep_their_frames_and_drift_without_videos_is_a_warning(folder):
    write_video(folder / VIDEO, [90, 91, *range(4, 11), 92])
    with_column(folder / TABLE, timestamp=np.arange(2, 9) / 10)
    with pytest.warns(HotloopWarning, match=r"more frames than the episodes \[1\]"):
        assert shown(load_dataset(folder)) == ROWS
    with_column(folder / TABLE, timestamp=np.arange(7) * 0.11)
    with pytest.warns(HotloopWarning, match=r"episode 1 drift.*evenly spaced"):
        assert len(load_dataset(folder, obs_keys=[STATE])) == 13


def test_a_video_that_changes_after_loading_is_named(folder):
    dataset = load_dataset(folder)
    write_video(folder / VIDEO, range(50, 70))
    with pytest.raises(DatasetError, match=r"episode_000001.mp4 has changed"):
        dataset.transitions()


def test_text_as_editors_save_it(folder):
    clean, info = load_dataset(folder).content_hash, folder / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()), sort_keys=True))
    for name in ("meta/info.json", "meta/episodes.jsonl"):
        text = (folder / name).read_text("utf-8").replace('"length": 7', '"length": 7.0').replace("\n", " \r\n\r\n")
        (folder / name).write_bytes(unicodedata.normalize("NFD", text).encode("utf-8-sig"))
    assert load_dataset(folder).content_hash == clean
    assert shown(load_dataset(folder, subset="drücken")) == ROWS[3:9]
    (folder / "meta/episodes.jsonl").write_bytes(text.encode("utf-16"))
    with pytest.raises(DatasetError, match=r"episodes.jsonl is not UTF-8"):
        load_dataset(folder)
