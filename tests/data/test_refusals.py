"""Bad input gets an error that names the file and the cause."""

import io
import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from hotloop.data import OfflineDataset, hdf5, load_dataset, sources
from hotloop.errors import DatasetError, SettingError

GOOD = {
    "observations": np.zeros((6, 3), np.float32),
    "actions": np.zeros((6, 1), np.float32),
    "rewards": np.zeros(6),
    "terminals": np.zeros(6),
    "timeouts": np.arange(6) % 3 == 2,
}


def with_value(key, row, value):
    rows = GOOD[key].copy()
    rows[row] = value
    return {key: rows}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(5)}, "differ in length.*'actions' has 6, 'rewards' has 5"),
        (with_value("observations", 4, np.nan), "'observations' holds nan in row 4"),
        (with_value("rewards", 1, -np.inf), "'rewards' holds -inf in row 1"),
        (with_value("rewards", 2, 1e300), r"'rewards' holds 1e\+300 in row 2"),
        (with_value("terminals", 3, 0.5), "'terminals' holds 0.5 in row 3"),
        ({"rewards": np.zeros((6, 2))}, r"'rewards' has shape \(6, 2\)"),
        ({"actions": np.array(list("abcdef"))}, "'actions' holds <U1"),
        ({"actions": np.float32(1)}, r"'actions' has shape \(\)"),
        ({"next_observations": np.zeros((6, 2))}, "next observations and the observations differ in shape"),
        ({"timeouts": np.ones(6)}, "not one whole transition"),
        ({key: rows[:0] for key, rows in GOOD.items()}, "not one whole transition"),
        ({"observations": np.zeros((6, 4))}, r"observations have shape \(4,\), but their space has \(3,\)"),
        (with_value("actions", 4, 2.1), "2.1 at step 1 of episode 1, outside Box.*clip_actions"),
    ],
)
def test_bad_arrays(tmp_path, change, message):
    np.savez(tmp_path / "mine.npz", **GOOD | change)
    with pytest.raises(DatasetError, match=rf"mine\.npz: .*{message}"):
        load_dataset(tmp_path / "mine.npz", "Pendulum-v1")


def test_rounding_past_a_bound_is_accepted_and_more_can_be_clipped():
    for value, options in ((2.0005, {}), (7, {"clip_actions": True})):
        dataset = load_dataset(GOOD | with_value("actions", 0, value), "Pendulum-v1", **options)
        assert dataset.sample([0]).action.item() == 1


def test_categories_and_images_must_fit_their_spaces():
    dataset = OfflineDataset.from_episodes([{"obs": np.zeros((3, 40, 40, 3)), "action": [0, 2]}])
    with pytest.raises(DatasetError, match=r"hold 2 at step 1 of episode 0, which is not in Discrete\(2\)"):
        dataset.for_training(dataset.observation_space, Discrete(2))
    with pytest.raises(DatasetError, match="float64, but their space is uint8"):
        dataset.for_training(Box(0, 255, (40, 40, 3), np.uint8), Discrete(3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"obs,action\n1,2\n", "neither HDF5 nor npz"),
        (pickle.dumps(GOOD), "is a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "no such file"),
    ],
    ids=["empty", "text", "pickle", "pointer", "absent"],
)
def test_foreign_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.hdf5").write_bytes(content)
    with pytest.raises(DatasetError, match=rf"a\.hdf5: .*{message}"):
        load_dataset(tmp_path / "a.hdf5")


def test_an_unknown_layout_lists_what_was_found(tmp_path):
    np.savez(tmp_path / "a.npz", states=[1], controls=[2])
    with pytest.raises(DatasetError, match=r"\['states', 'controls'\].*from_episodes"):
        load_dataset(tmp_path / "a.npz")
    with pytest.raises(DatasetError, match=r"not a Minari dataset.*a\.npz"):
        load_dataset(tmp_path)


def test_bad_options():
    for options in ({"obs_keys": "state"}, {"episode_ends": "cut"}, {"time_limit": 0}):
        with pytest.raises(SettingError, match=next(iter(options))):
            load_dataset(GOOD, **options)
    for options in ({"obs_keys": ["state"]}, {"subset": "train"}):
        with pytest.raises(DatasetError, match=f"Leave {next(iter(options))} out"):
            load_dataset(GOOD, **options)


@pytest.fixture
def partial(tmp_path):
    """An open HDF5 file that lacks only its observations."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({key: rows for key, rows in GOOD.items() if key != "observations"})
        yield file


def refusal(file):
    path = file.filename
    file.close()
    with pytest.raises(DatasetError) as caught:
        load_dataset(path)
    return str(caught.value)


def test_cut_off_files(tmp_path, partial):
    partial["observations"] = GOOD["observations"]
    partial.close()
    np.savez(tmp_path / "a.npz", **GOOD)
    for path in (tmp_path / "a.h5", tmp_path / "a.npz"):
        os.truncate(path, path.stat().st_size - 30)
        with pytest.raises(DatasetError, match=f"{path.name}: .*cut off"):
            load_dataset(path)


@pytest.mark.parametrize("kind", ["link", "virtual", "storage"])
def test_other_files_that_a_file_names_are_not_read(tmp_path, partial, kind):
    with h5py.File(other := str(tmp_path / "other.h5"), "w") as file:
        file["x"] = GOOD["observations"]
    if kind == "link":
        partial["observations"] = h5py.ExternalLink(other, "x")
    elif kind == "virtual":
        layout = h5py.VirtualLayout((6, 3), "f4")
        layout[:] = h5py.VirtualSource(other, "x", (6, 3))
        partial.create_virtual_dataset("observations", layout)
    else:
        partial.create_dataset("observations", (6, 3), "u1", external=other)
    assert "'observations' points outside" in refusal(partial)


def test_a_small_file_that_declares_a_huge_array(tmp_path, partial):
    partial.create_dataset("observations", (10**8, 3), "f4", chunks=(8, 3))
    assert "1,200,000,126 bytes of arrays, such as 'observations', and the limit is 67,108,864" in refusal(partial)
    np.savez(tmp_path / "a.npz", **GOOD)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("next_observations.npy", header.getvalue())
    with pytest.raises(DatasetError, match=r"4,000,000,000,000,198 bytes.*max_bytes"):
        load_dataset(tmp_path / "a.npz")


def test_a_file_larger_than_memory(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", **GOOD)
    assert len(load_dataset(tmp_path / "a.npz", max_bytes=198)) == 4
    monkeypatch.setattr(sources, "free_bytes", lambda device: 300)
    with pytest.raises(DatasetError, match=r"198 bytes.*150 \(half the free memory\)"):
        load_dataset(tmp_path / "a.npz", max_bytes=10**9)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_reader_that_hangs_is_ended(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "silent")  # opening it blocks inside the HDF5 library
    monkeypatch.setattr(hdf5, "PATIENCE", 0.1)
    with pytest.raises(DatasetError, match=r"no progress for 0\.1 seconds"):
        hdf5.Hdf5Source(tmp_path / "silent", sources.Budget(0, None))
