"""Saves and loads of one folder that overlap."""

import errno
import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toys import assert_same, savable_cartpole, small_dqn, snapshot, trainer

import hotloop as hl
from hotloop.errors import CheckpointError
from hotloop.io import archive, stamps
from hotloop.io.archive import Archive, write_archive
from hotloop.io.held_files import HeldFiles


def save(path, number):
    write_archive(path, {"number": number}, {group: {"x": torch.full((9,), number)} for group in ("a", "b")})


def number_in(opened):
    number = opened.manifest["number"]
    assert [opened.read(group)["x"].tolist() for group in ("a", "b")] == [[number] * 9] * 2
    return number


def once_before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def interrupted(*args):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("moment", ["_write_file", "_write_manifest", "sync_folder", "call_off", "remove_dead_files"])
def test_the_save_that_began_last_is_kept_and_nothing_else(tmp_path, monkeypatch, moment):
    save(tmp_path, 1)
    once_before(monkeypatch, archive, moment, lambda: save(tmp_path, 3))
    save(tmp_path, 2)
    assert number_in(Archive(tmp_path)) == 3 and len(list(tmp_path.iterdir())) == 3


def test_a_save_that_finishes_leaves_a_later_one_running(tmp_path, monkeypatch):
    has_begun, may_finish = threading.Event(), threading.Event()
    later = threading.Thread(target=save, args=(tmp_path, 2))

    def begin_the_later_one():
        once_before(monkeypatch, archive, "_write_manifest", lambda: (has_begun.set(), may_finish.wait()))
        later.start(), has_begun.wait()

    once_before(monkeypatch, archive, "_write_file", begin_the_later_one)
    try:
        save(tmp_path, 1)
        assert number_in(Archive(tmp_path)) == 1
    finally:
        may_finish.set(), later.join()
    assert number_in(Archive(tmp_path)) == 2


def test_the_next_save_clears_away_a_killed_one(tmp_path):
    stamp = stamps.new_stamp()
    for file in (stamps.draft_of(tmp_path, stamp), tmp_path / f"a-{stamp}-0.safetensors", tmp_path / "notes-1-2.json"):
        file.touch()
    save(tmp_path, 1)
    assert not list(tmp_path.glob(f"*{stamp}*")) and (tmp_path / "notes-1-2.json").exists()


def test_threads_that_save_and_load_at_random_always_find_one_whole_save(tmp_path):
    def work(seed):
        rng, numbers = random.Random(seed), itertools.count(1000 * seed + 1)
        for _ in range(60):
            save(tmp_path, next(numbers)) if rng.random() < 0.5 else number_in(Archive(tmp_path))

    save(tmp_path, 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert number_in(Archive(tmp_path)) and len(list(tmp_path.iterdir())) == 3


def test_a_save_between_reading_the_manifest_and_opening_its_files(tmp_path, monkeypatch):
    save(tmp_path, 1)
    once_before(monkeypatch, HeldFiles, "hold", lambda: save(tmp_path, 2))
    assert number_in(Archive(tmp_path)) == 2


def test_a_slow_load_gives_the_save_that_it_began_with(tmp_path):
    run = trainer(savable_cartpole, small_dqn(), total_steps=100, capture=False)
    run.train(24), run.save(tmp_path)
    expected = snapshot(run.agent)

    def slow_to_build():
        run.train(8), run.save(tmp_path)
        return savable_cartpole()

    loaded = hl.Trainer.load(tmp_path, slow_to_build, device="cpu", progress=False)
    assert loaded.steps == 24 < run.steps
    assert_same(loaded.agent.state_dict(), expected)


def test_where_open_files_do_not_last_the_cause_is_named(tmp_path, monkeypatch):
    def stale(*args):
        raise OSError(errno.ESTALE, "Stale file handle")

    save(tmp_path, 1)
    opened = Archive(tmp_path)
    save(tmp_path, 2)
    monkeypatch.setattr(HeldFiles, "read", stale)
    with pytest.raises(CheckpointError, match=r"newer save replaced.*Load again"):
        opened.read("a")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")  # noqa: PTH112
def test_loading_writes_nothing_and_keeps_no_more_files_open_than_it_may(tmp_path, monkeypatch):
    def open_here():
        return sum(os.path.realpath(entry.path).startswith(str(tmp_path)) for entry in os.scandir("/proc/self/fd"))

    save(tmp_path, 1)
    os.utime(tmp_path, (0, 0))  # any file made or removed would move this, so a read-only folder loads too
    opened = Archive(tmp_path)
    assert open_here() == 2
    if not (child := os.fork()):
        os._exit(open_here())
    assert os.waitpid(child, 0)[1] == 0
    monkeypatch.setattr(os, "sysconf", lambda name: 2)
    opened = Archive(tmp_path)
    assert open_here() == 1 and number_in(opened) == 1
    del opened
    assert open_here() == 0 and tmp_path.stat().st_mtime == 0
