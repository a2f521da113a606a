import itertools
import shlex
import signal
import sys
from pathlib import Path

import pytest
from toys import assert_same, random_play, small_dqn, small_sac, trainer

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
            if interrupt is kill:  # which leaves no time to save
                patch.setattr(hl.Trainer, "_save_on_the_way_out", lambda *args: None)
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


@pytest.mark.filterwarnings("default:The run goes on")
def test_flags_that_contradict_the_run_are_refused_or_honoured(cli, refusal, fmq):
    cli(f"train {fmq} --run-dir run")
    record = Path("run/run.toml").read_text("utf-8")
    assert "--resume" in refusal(f"train {fmq} --run-dir run")
    for words, cause in {
        "--hidden 9": "hidden from [8] to [9]",
        "--chunk 1": "chunk from 2 to 1",  # the default, but typed
        "--seed 1": "seed = 0",
        "--seeds 0 1": "seeds = None",
        "--start-from other": "start_from = None",
        "--dataset a --dataset=b": "given twice",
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
    printed = cli("train --resume --run-dir run --steps 12 --lr 0.25 --num-envs 2").err
    assert "gamma = 0.5" in printed and "num_envs from 1 to 2" in printed
    settings = hl.load_policy("run").algorithm
    assert (settings.gamma, settings.lr) == (0.5, 0.25) and "lr = 0.25" in Path("run/run.toml").read_text("utf-8")
    Path("run/run.toml").unlink()
    assert "Saved 8 updates of pretraining and 13 steps" in cli("train --resume --run-dir run --episodes 0").err


def test_a_module_is_imported_only_if_the_user_names_it_or_its_file(cli, refusal, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_tasks.py").write_text("")
    cli("train dqn my_tasks:CartPole-v1 --steps 1 --episodes 0 --run-dir run")
    del sys.modules["my_tasks"]
    assert "--trust my_tasks:CartPole-v1" in refusal("train --resume --run-dir run")
    assert "--trust my_tasks:CartPole-v1" in refusal("eval run")
    Path("run/checkpoint").rename("elsewhere")
    assert "--trust my_tasks:CartPole-v1" in refusal("train --resume --run-dir run")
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


@pytest.mark.filterwarnings("ignore:This run will not repeat")
def test_fine_tuning_the_best_policy_on_another_task_is_one_line(cli, dqn):
    cli(f"train {dqn} --eval-every 15 --eval-episodes 1 --run-dir first")
    cli("train dqn CartPole-v1 --start-from first/best --steps 5 --episodes 0 --run-dir second")
    assert_same(*(hl.load_policy(path).controller.network.state_dict() for path in ("first/best", "second")))
    assert "Saved 5 steps" in cli("train --resume --run-dir second").err


def test_eval_of_a_run_that_had_no_environment_asks_for_one(cli, refusal, demos):
    cli(f"train fmq --dataset {demos} --pretrain-updates 2 --hidden 8 --run-dir run")
    assert "dataset alone" in (message := refusal("eval run")) and "--env" in message


def test_the_record_of_a_run_from_python_repeats_it_or_names_what_it_cannot(cli, refusal, dqn):
    cli(f"train {dqn} --run-dir source")
    options = {"start_from": "source", "eval_env": "CartPole-v1", "eval_every": 10, "eval_episodes": 1}
    trainer("hotloop/CartPole-v1", small_dqn(hidden=(8,)), run_dir="first", checkpoint_every=30, **options).train(30)
    cli("train --config first/run.toml --run-dir second")
    assert_same_runs("first", "second")
    assert "one save" in refusal(f"train {dqn} --resume --run-dir first/checkpoint")
    trainer("Pendulum-v1", small_sac(), dataset=random_play(), run_dir="mixed").train(1)
    assert "dataset was a Python object" in refusal("train --config mixed/run.toml")
    cli(f"train {dqn} --start-from source --seeds 0 1 --run-dir seeds")
