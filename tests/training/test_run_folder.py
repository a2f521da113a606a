"""What a run leaves in its folder, and how it survives."""

import errno
import os
import signal
import subprocess
import sys
import tomllib

import pytest
from toys import assert_same, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.errors import CheckpointError, HotloopWarning, SettingError
from hotloop.io import archive

ENV = "hotloop/CartPole-v1"
QUICK = small_ppo(lr=0.05)


def run_in(folder, algorithm=None, **options):
    defaults = {"total_steps": 640, "num_envs": 4, "log_every": 96, "tensorboard": False}
    return trainer(ENV, algorithm or small_ppo(), run_dir=folder, **defaults | options)


def rows(folder):
    return {name: x.tolist() for name, x in hl.load_metrics(folder).items() if name != "steps_per_second"}


def test_the_folder_records_settings_versions_and_device(tmp_path):
    folder = tmp_path / "läuft [1] 跑"
    run_in(folder, small_dqn(max_grad_norm=None), seed=3).train(8)
    record = tomllib.loads((folder / "run.toml").read_text("utf-8"))
    assert (record["algorithm"], record["env"], record["seed"], record["steps"]) == ("dqn", ENV, 3, 640)
    assert record["settings"]["lr"] == 1e-3 and record["settings"]["max_grad_norm"] == "None"
    assert record["machine"]["device"] == "cpu" and record["machine"]["hotloop"] == hl.__version__


def test_periodic_evaluation_keeps_the_best_policy_and_disturbs_nothing(tmp_path):
    watched, plain = run_in(tmp_path, QUICK, eval_every=96, eval_episodes=2), run_in(None, QUICK)
    watched.train(), plain.train()
    assert_same(watched.agent.state_dict(), plain.agent.state_dict())
    scores = rows(tmp_path)["eval_return"][:-1]
    assert len(set(scores)) > 1
    assert hl.evaluate(hl.load_policy(tmp_path / "best", device="cpu"), ENV, 2).mean_return == max(scores)


@pytest.mark.parametrize(
    ("end", "raised", "saved_at"),
    [(signal.SIGTERM, SystemExit, 480), (signal.SIGINT, KeyboardInterrupt, 480), (None, ZeroDivisionError, 480)],
    ids=["SIGTERM", "Ctrl-C", "crash"],
)
def test_a_stopped_run_goes_on_with_no_row_lost_or_doubled(tmp_path, end, raised, saved_at):
    def on_log(row):
        if row["steps"] == 480:
            os.kill(os.getpid(), end) if end else 1 / 0

    unbroken, broken = run_in(tmp_path / "a"), run_in(tmp_path / "b", on_log=on_log, checkpoint_every=300)
    unbroken.train()
    with pytest.raises(raised):
        broken.train()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    resumed = hl.Trainer.load(tmp_path / "b/checkpoint", device="cpu", progress=False, tensorboard=False)
    assert resumed.steps == saved_at
    resumed.train()
    assert_same(resumed.agent.state_dict(), unbroken.agent.state_dict())
    assert repr(rows(tmp_path / "b")) == repr(rows(tmp_path / "a"))


def test_tensorboard_shows_each_row_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with run_in(tmp_path, checkpoint_every=300, tensorboard=True) as run:
        run.train(480)
    with hl.Trainer.load(tmp_path / "checkpoint", device="cpu", progress=False) as run:
        run.train()
    shown = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("updates")
    assert [(x.step, x.value) for x in shown] == list(zip(*map(rows(tmp_path).get, ("steps", "updates")), strict=True))


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_going(tmp_path, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = run_in(tmp_path, checkpoint_every=320)
    run.train(320)
    monkeypatch.setattr(archive, "_write_file", full)
    with pytest.warns(HotloopWarning, match="No space left.*Training goes on"):
        run.train()
    assert run.steps == 640 and hl.Trainer.load(tmp_path / "checkpoint", device="cpu").steps == 320


def test_another_process_cannot_write_into_the_folder(tmp_path):
    script = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / ".lock"], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(CheckpointError, match="Another run is writing"):
            run_in(tmp_path).train()
        other.communicate(b"\n")
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_newer_run_takes_over_and_sets_the_older_ones_files_aside(tmp_path):
    older, newer = (run_in(tmp_path, checkpoint_every=32, seed=seed) for seed in (0, 1))
    older.train(32), newer.train(64)
    with pytest.raises(CheckpointError, match="taken over"):
        older.train(32)
    assert [hl.Trainer.load(tmp_path / name, device="cpu").steps for name in ("checkpoint.1", "checkpoint")] == [32, 64]


def test_bad_settings():
    with pytest.raises(SettingError, match="Give run_dir too"):
        run_in(None, checkpoint_every=5)
    for build, meant in ((lambda: run_in(None, total_step=5), "total_steps"), (lambda: hl.FMQ(learning_rate=1), "lr")):
        with pytest.raises(SettingError, match=f"Did you mean '{meant}'"):
            build()
