import itertools
import shlex
import signal
import sys
from pathlib import Path

import pytest
from toys import assert_same

import hotloop as hl
from hotloop.cli import main
from hotloop.errors import EnvError
from hotloop.io.run_folder import RunFolder


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.fixture
def interrupted(monkeypatch):
    """Runs a command, and calls `interrupt` just after one row of its log is written. Gives its exit status."""

    def run(line, row, interrupt=kill):
        rows, write = itertools.count(1), RunFolder.write
        with monkeypatch.context() as patch, pytest.raises((Killed, SystemExit)) as leaving:
            patch.setattr(RunFolder, "write", lambda *args: (write(*args), next(rows) == row and interrupt()))
            sys.exit(main(shlex.split(line)))
        return getattr(leaving.value, "code", None)

    return run


def assert_same_runs(*folders):
    def outcome(folder):
        log = {name: x for name, x in hl.load_metrics(folder).items() if not name.endswith("per_second")}
        return log, hl.load_policy(Path(folder, "checkpoint")).controller.state_dict()

    assert_same(*map(outcome, folders))


def test_kills_before_the_first_checkpoint_and_in_each_phase_change_nothing(cli, interrupted, fmq):
    cli(f"train {fmq} --checkpoint-every 3 --run-dir whole")
    interrupted(f"train {fmq} --checkpoint-every 3 --run-dir broken --resume", row=1)
    assert not Path("broken/checkpoint").exists()
    for row in (3, 3, 2, 2):
        interrupted("train --resume --run-dir broken", row)
    assert "Resuming after 8 updates of pretraining and 3 steps" in cli("train --resume --run-dir broken").err
    assert_same_runs("whole", "broken")
    cli(f"train {fmq} --lr None --run-dir broken --resume")  # a finished job that is started again
    assert_same_runs("whole", "broken")


def test_seeds_resume_where_they_were_and_can_be_added_to(cli, refusal, interrupted, dqn):
    score = cli(f"train {dqn} --seed 1 --checkpoint-every 0 --run-dir whole").out
    interrupted(f"train {dqn} --seeds 0 1 --run-dir broken", row=9)
    assert "seeds = (0, 1)" in refusal("train --resume --run-dir broken --seed 1")
    resumed = cli("train --resume --run-dir broken --seeds 0 1 2")
    assert f"seed 1: {score}seed 2: " in resumed.out
    assert "Resuming after 12 steps" in resumed.err  # a checkpoint every tenth
    assert_same_runs("whole", "broken/seed-1")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_go_on(capsys, cli, interrupted, dqn, number):
    line = f"train {dqn} --checkpoint-every 0 --run-dir 'my run'"
    assert interrupted(line, 2, lambda: signal.raise_signal(number)) == 128 + number
    *_, saved, advice = capsys.readouterr().err.splitlines()
    assert saved == "Saved 10 steps to my run/checkpoint"
    assert "Saved 30 steps" in cli(advice.partition("hotloop ")[2]).err


def test_a_failed_environment_still_saves(capsys, interrupted, dqn):
    def fail():
        raise EnvError("The simulator died.")

    assert interrupted(f"train {dqn} --checkpoint-every 0", 2, fail) == 1
    assert "Saved 10 steps" in capsys.readouterr().err


def test_flags_that_contradict_the_run_are_refused_or_honoured(cli, refusal, fmq):
    cli(f"train {fmq} --run-dir run")
    record = Path("run/run.toml").read_text("utf-8")
    assert "--resume" in refusal(f"train {fmq} --run-dir run")
    for words, cause in {
        "--lr 0.5": "lr = 0.001",
        "--gamma 0.9": "gamma = 0.99",
        "--chunk 1": "chunk = 2",  # the default, but typed
        "--seed 1": "seed = 0",
        "--seeds 0 1": "seeds = None",
        "--num-envs 2": "num_envs = 1",
        "--dataset other": "dataset = ",
        "--clip-actions": "clip_actions = False",
        "--steps 4": "8 steps",
        "--pretrain-updates 9": "pretrain_updates = 8",
        "fmq Pendulum-v1": "env = ",
        "ppo": "for fmq",
    }.items():
        assert cause in refusal(f"train {words} --resume --run-dir run")
    assert Path("run/run.toml").read_text("utf-8") == record
    cli("train --resume --run-dir run --steps 11 --log-every 1")
    assert list(hl.load_metrics("run")["steps"][-4:]) == [8, 9, 10, 11]
    Path("run/run.toml").write_text(record.replace("gamma = 0.99", "gamma = 0.5"), "utf-8")
    assert "gamma = 0.99" in refusal("train --resume --run-dir run")
    Path("run/run.toml").unlink()
    assert "Saved 8 updates of pretraining and 11 steps" in cli("train --resume --run-dir run --episodes 0").err


def test_a_module_is_imported_only_if_the_user_names_it_or_its_file(cli, refusal, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_tasks.py").write_text("")
    cli("train dqn my_tasks:CartPole-v1 --steps 1 --episodes 0 --run-dir run")
    del sys.modules["my_tasks"]
    assert "name it in the command" in refusal("train --resume --run-dir run")
    assert "Pass it again" in refusal("eval run")
    Path("run/checkpoint").rename("elsewhere")
    assert "name it in the command" in refusal("train --resume --run-dir run")
    assert "my_tasks" not in sys.modules
    for line in ("train dqn my_tasks:CartPole-v1 --resume --run-dir run", "train --config run/run.toml"):
        cli(line)
        assert sys.modules.pop("my_tasks")


def test_a_runs_record_replays_it_from_anywhere(cli, fmq, demos, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(demos.strip("'")).parent)
    cli(f"train {fmq.replace(demos, repr('my [demos] é'))} --seed 3 --lr 0.01 --run-dir {tmp_path}/first")
    monkeypatch.chdir(tmp_path)
    cli("train --config first/run.toml --run-dir second")
    assert_same_runs("first", "second")
    assert Path("first/run.toml").read_bytes() == Path("second/run.toml").read_bytes()
