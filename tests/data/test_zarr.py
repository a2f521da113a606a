"""Diffusion Policy's stores, as the zarr package writes them."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from robot_data import picture, rows_shown

from hotloop.data import load_dataset
from hotloop.errors import DatasetError, HotloopWarning

zarr = pytest.importorskip("zarr")
ROWS = [0, 1, 2, 4, 5, 6, 7, 8]


def write_store(path, version=2, ends=(4, 10), **arrays):
    rows = np.arange(10)
    data = {"img": np.float32([picture(row) for row in rows]), "state": np.float32([rows, -rows, rows + 1]).T}
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for name, x in (data | {"action": np.float32(rows[:, None] + 1) / 10} | arrays).items():
        root.create_array(f"data/{name}", data=x, chunks=(3, *x.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("packing", ["folder", "zip", "zipped folder"])
def test_a_store_gives_its_rows_with_images_as_bytes(tmp_path, version, packing):
    path = write_store(tmp_path / "set.zarr", version)
    if packing != "folder":
        path = shutil.make_archive(path, "zip", *([path] if packing == "zip" else [tmp_path, path.name]))
    dataset = load_dataset(path, obs_keys={"pixels": "img", "agent_pos": "state[:2]"})
    table = dataset.transitions()
    assert dataset.observation_space["pixels"] == Box(0, 255, (36, 36, 3), np.uint8)
    assert rows_shown(table.obs["pixels"]).tolist() == ROWS == (rows_shown(table.next_obs["pixels"]) - 1).tolist()
    assert table.obs["agent_pos"].tolist() == [[row, -row] for row in ROWS] and table.reward is None
    assert len(load_dataset(path, episode_ends="terminated")) == 10


def test_floats_that_are_no_bytes_stay_floats(tmp_path):
    images = np.float32([picture(row) for row in range(10)])
    table = load_dataset(write_store(tmp_path, img=images / 255), obs_keys=["img"]).transitions()
    assert np.array_equal(table.obs, images[ROWS] / 255)
    images[4, 0, 0, 0] = 0.5
    with pytest.raises(DatasetError, match="others in rows 3 to 6"):
        load_dataset(write_store(tmp_path, img=images)).transitions()


@pytest.mark.skipif("HOTLOOP_TEST_DATA" not in os.environ, reason="HOTLOOP_TEST_DATA is not set")
def test_the_published_pusht():
    folder = Path(os.environ["HOTLOOP_TEST_DATA"], "diffusion_policy")
    states = load_dataset(folder / "pusht_states.zarr.zip", obs_keys=["state"])
    assert (len(states), states.num_episodes) == (25_650 - 206, 206)
    theirs = zarr.open_group(folder / "pusht_first_3.zarr", mode="r")
    table = load_dataset(folder / "pusht_first_3.zarr").transitions()
    rows = np.delete(np.arange(420), theirs["meta/episode_ends"][:] - 1)
    assert np.array_equal(table.obs["img"], theirs["data/img"][:][rows])
    assert np.array_equal(table.action, states.transitions().action[:417])


class Tripwire:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("place", ["compressor", "filters", "codecs", "shard", "id"])
def test_a_codec_that_runs_code_is_never_run(tmp_path, place):
    is_old = place in ("compressor", "filters")
    path = write_store(tmp_path / "set", 2 if is_old else 3)
    file, plain = path / "data/state" / (".zarray" if is_old else "zarr.json"), {"name": "bytes"}
    codecs = [plain, {"name": "numcodecs.pickle", "configuration": {}}]
    change = {
        "compressor": {"compressor": {"id": "pickle"}},
        "filters": {"compressor": None, "filters": [{"id": "pickle"}]},
        "codecs": {"codecs": codecs},
        "shard": {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": codecs}}]},
        "id": {"codecs": [plain, {"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}]},
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | change[place]))
    (file.parent / ("0.0" if is_old else "c/0/0")).write_bytes(pickle.dumps(Tripwire(tmp_path / "ran")))
    with pytest.raises(DatasetError, match=r"'data/state' uses the codec '.*pickle'"):
        load_dataset(path)
    assert len(load_dataset(path, obs_keys=["img"])) == 8 and not (tmp_path / "ran").exists()


def declare(path, **changes):
    file = path / "data/state/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


DAMAGE = {
    "'data/img/2.0.0.0' is missing": lambda x: (x / "data/img/2.0.0.0").unlink(),
    "'data/action/1.0' is missing": lambda x: (x / "data/action/1.0").unlink(),
    "'meta/episode_ends' is missing": lambda x: shutil.rmtree(x / "meta"),
    "'data/img/1.0.0.0' is a Git LFS": lambda x: (x / "data/img/1.0.0.0").write_text("version https://git-lfs..."),
    "'data/state' cannot be read": lambda x: (x / "data/state/1.0").write_bytes(b"\x02\x01"),
    "must rise to the 10 rows": lambda x: write_store(x, ends=(4, 9)),
    r"but it is \[7, 4, 10\]": lambda x: write_store(x, ends=(7, 4, 10)),
    "'data/state/4.0' is missing": lambda x: declare(x, shape=[10**15, 3]),
    "It declares 12,000,000,000,000 bytes": lambda x: declare(x, chunks=[10**12, 3]),
    "not in Diffusion Policy's layout": lambda x: (x / "data").rename(x / "other"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    DAMAGE[message](write_store(tmp_path))
    with pytest.raises(DatasetError, match=message):
        load_dataset(tmp_path).transitions()


def test_chunks_that_are_absent(tmp_path):
    path = write_store(tmp_path, reward=np.float32(np.arange(10) == 9))
    with pytest.warns(HotloopWarning, match="'data/reward/0' is missing, and was taken to hold the fill value"):
        dataset = load_dataset(path, episode_ends="terminated")
    assert dataset.episode_returns.tolist() == [0, 1]
    (path / "data/img/1.0.0.0").unlink()
    with pytest.raises(DatasetError, match=r"1.0.0.0 has changed or gone"):
        dataset.transitions()
