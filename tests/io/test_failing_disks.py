"""Full disks, deleted folders, links, and file systems that lack something."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
from toys import small_ppo, trainer

import hotloop as hl
from hotloop.errors import CheckpointError, HotloopWarning
from hotloop.io import folder_lock
from hotloop.io.folder_lock import FolderLock
from hotloop.io.run_folder import RunFolder

fcntl, resource = pytest.importorskip("fcntl"), pytest.importorskip("resource")


def run_in(folder, **options):
    defaults = {"total_steps": 96, "num_envs": 4, "log_every": 16, "tensorboard": False, "capture": False}
    return trainer("hotloop/CartPole-v1", small_ppo(rollout_steps=4), run_dir=folder, **defaults | options)


def load(path, **options):
    return hl.Trainer.load(path, device="cpu", progress=False, tensorboard=False, capture=False, **options)


def steps_in(folder):
    return hl.load_metrics(folder)["steps"].tolist()


def steps_shown(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [x.step for x in events.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("steps")]


@contextmanager
def files_end_at(size):
    """The system then writes as much as fits, and fails, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def failing(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("room", [0, 10, 300, 700])
def test_a_full_disk_warns_once_and_the_logs_catch_up_when_there_is_room(tmp_path, room):
    pytest.importorskip("tensorboard")
    run = run_in(tmp_path, tensorboard=True)
    with pytest.warns(HotloopWarning, match="Free some space.*Training goes on") as warned, files_end_at(room):
        run.train(32), run.train(48)
    assert len(warned) == 1
    assert (tmp_path / "metrics.jsonl").read_bytes()[-1:] in (b"", b"\n")
    run.train()
    assert steps_in(tmp_path) == steps_shown(tmp_path) == [16, 32, 48, 64, 80, 96]
    assert {path.name for path in tmp_path.iterdir()} == {
        ".lock",
        ".run-id",
        "run.toml",
        "metrics.jsonl",
        "tensorboard",
    }
    assert 'algorithm = "ppo"' in (tmp_path / "run.toml").read_text()


def test_a_run_starts_on_a_disk_with_no_room_for_its_folder(tmp_path, monkeypatch):
    run = run_in(tmp_path / "run")
    with monkeypatch.context() as patch, pytest.warns(HotloopWarning, match="No space left"):
        patch.setattr(os, "mkdir", failing(errno.ENOSPC))
        run.train(32)
    run.close()
    assert steps_in(tmp_path / "run") == [16, 32]


def test_rows_that_a_checkpoint_counted_but_the_disk_never_took_cost_no_others(tmp_path):
    run = run_in(tmp_path / "run")
    run.train(16)
    (tmp_path / "run/metrics.jsonl").rename(tmp_path / "kept")
    (tmp_path / "run/metrics.jsonl").mkdir()
    with pytest.warns(HotloopWarning, match="Training goes on"):
        run.train(16)
    run.save(tmp_path / "saved")
    del run
    (tmp_path / "run/metrics.jsonl").rmdir()
    (tmp_path / "kept").rename(tmp_path / "run/metrics.jsonl")
    load(tmp_path / "saved").train(16)
    assert steps_in(tmp_path / "run") == [16, 48]


def test_a_failed_save_names_its_cause(tmp_path, monkeypatch):
    run = run_in(None)
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file/below"):
        with pytest.raises(CheckpointError, match="A file stands where a folder is needed"):
            run.save(path)
    with pytest.raises(CheckpointError, match="A file stands where a folder is needed"):
        run_in(tmp_path / "file").train()
    for number, remedy in ((errno.EDQUOT, "Free some space"), (errno.EROFS, "a folder that you can write to")):
        monkeypatch.setattr(os, "fsync", failing(number))
        with pytest.raises(CheckpointError, match=f"{os.strerror(number)}.*{remedy}"):
            run.save(tmp_path / "saved")
        assert not list((tmp_path / "saved").iterdir())
    monkeypatch.setattr(os, "fsync", lambda descriptor: shutil.rmtree(tmp_path / "saved"))
    with pytest.raises(CheckpointError, match="was deleted"):
        run.save(tmp_path / "saved")


def test_a_deleted_folder_is_made_again_and_locked_again(tmp_path):
    folder = tmp_path / "run"
    run = run_in(folder, checkpoint_every=32, on_log=lambda row: row["steps"] == 48 and shutil.rmtree(folder))
    with pytest.warns(HotloopWarning, match="was deleted") as warned:
        run.train()
    assert len(warned) == 1 and steps_in(folder) == [64, 80, 96] and (folder / "run.toml").is_file()
    assert load(folder).steps == 96
    with pytest.raises(TimeoutError):
        FolderLock(folder).acquire()


def test_a_run_whose_folder_went_to_another_process_writes_nothing_there(tmp_path):
    folder, other = tmp_path / "run", FolderLock(tmp_path / "run")

    def replace_the_folder(row):
        if row["steps"] == 32:
            shutil.rmtree(folder), folder.mkdir(), other.acquire()

    with pytest.warns(HotloopWarning, match="Another run is writing") as warned:
        assert run_in(folder, on_log=replace_the_folder).train()["steps"] == 96
    assert len(warned) == 1 and [path.name for path in folder.iterdir()] == [".lock"]


def test_links_to_another_disk_are_written_through(tmp_path):
    folder, scratch = tmp_path / "run", tmp_path / "disks/scratch"
    folder.mkdir(), (scratch / "checkpoint").mkdir(parents=True), (scratch / "checkpoint/notes.txt").touch()
    for name in ("checkpoint", "best"):  # the second leads nowhere yet
        (folder / name).symlink_to(scratch / name)
    for steps in (16, 32):
        run_in(folder, checkpoint_every=16, eval_every=16, eval_episodes=1).train(steps)
    assert (folder / "checkpoint").is_symlink() and (folder / "best").is_symlink()
    assert (scratch / "checkpoint/notes.txt").exists() and (scratch / "best/hotloop.json").exists()
    assert load(scratch / "checkpoint/checkpoint.1").steps == 16
    for path in (folder, scratch / "checkpoint"):
        load(path).train(16)
    assert steps_in(folder) == [16, 32, 48, 64] and load(scratch / "checkpoint").steps == 64


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.filterwarnings("error")
def test_without_flock_a_run_warns_once_and_still_holds_others_off(tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with run_in(tmp_path, checkpoint_every=16) as run:
        with pytest.warns(HotloopWarning, match="does not support flock") as warned:
            run.train(16), run.train(16)
        assert len(warned) == 1 and load(tmp_path).steps == 32
        monkeypatch.setattr(folder_lock, "PATIENCE_SECONDS", 0)
        with pytest.raises(TimeoutError):
            FolderLock(tmp_path).acquire()
    FolderLock(tmp_path).acquire()


def test_without_flock_a_killed_run_does_not_keep_its_folder(tmp_path, monkeypatch):
    script = "import filelock, os, sys; lease = filelock.SoftFileLease(sys.argv[1]); lease.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, tmp_path / ".lease"], check=True)
    assert (tmp_path / ".lease").exists()
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with pytest.warns(HotloopWarning, match="does not support flock"):
        RunFolder(tmp_path, False).open({}, 0)
    assert (tmp_path / "run.toml").exists()


@pytest.mark.parametrize("files_too", [False, True])
def test_without_fsync_a_run_warns_once_and_saves(tmp_path, monkeypatch, files_too):
    def fsync(descriptor):
        if files_too or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.warns(HotloopWarning, match="does not support fsync") as warned:
        run_in(tmp_path, checkpoint_every=16, eval_every=32, eval_episodes=1).train(48)
    assert len(warned) == 1 and load(tmp_path).steps == 48
