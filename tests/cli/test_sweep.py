"""What a sweep runs. Here its jobs run in this process, and test_sweep_processes.py gives each its own."""

import re
import shlex
import sys
import tomllib
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import tomli_w

import hotloop as hl
from hotloop.cli import main, recipe, sweep
from hotloop.cli.processes import Ending
from hotloop.cli.reporting import exit_status_of
from hotloop.cli.worker import work
from hotloop.errors import EnvError
from hotloop.io.folder_lock import FolderLock
from hotloop.reports.grid import combination_folder
from hotloop.training.turns import training

SHORT = "--steps 12 --episodes 1 --checkpoint-every 0 --no-tensorboard --no-progress"
DQN = f"dqn hotloop/CartPole-v1 {SHORT} --capacity 50"
HUNDRED = " ".join(map(str, range(100)))


@pytest.fixture
def planned(monkeypatch):
    """The jobs that sweeps were to run. None of them is run, as if the sweep were stopped at once."""
    jobs = []
    monkeypatch.setattr(sweep, "run_in_processes", lambda more, *_: jobs.extend(more))
    return jobs


@pytest.fixture
def ran(monkeypatch):
    """The folders of the jobs that were run."""
    folders = []

    def run_here(jobs, at_once, on_end):
        for job in jobs:
            folders.append(job.folder.as_posix())
            with redirect_stdout(None):
                exit_status_of(partial(work, [str(job.folder), tomli_w.dumps(job.config)]))
            on_end(Ending(job, "It exited.", []))

    monkeypatch.setattr(sweep, "run_in_processes", run_here)
    return folders


@pytest.fixture
def plan(planned, capsys):
    def run(line):
        planned.clear()
        status, printed = main(["sweep", *shlex.split(line)]), capsys.readouterr()
        assert status == 1 and "did not finish" in printed.err, printed.err
        return list(planned)

    return run


def files_in(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*")}


def test_a_grid_is_every_combination_with_every_seed(plan):
    jobs = plan(f"{DQN} --vary lr 1e-3 3e-4 --vary hidden 8,8 16 --seeds 4 5")
    found = [(job.config["seed"], job.config["settings"]["lr"], job.config["settings"]["hidden"]) for job in jobs]
    assert found == [(seed, lr, hidden) for seed in (4, 5) for lr in (1e-3, 3e-4) for hidden in ([8, 8], [16])]
    assert jobs[0].folder == Path("runs/sweep-dqn-CartPole-v1-1/hidden=8x8,lr=0.001/seed-4")
    again = plan("--config runs/sweep-dqn-CartPole-v1-1/sweep.toml --run-dir again")
    assert [job.config for job in again] == [job.config for job in jobs] and jobs[0].config["threads"] == 1


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("hidden 8,4 '[8, 5]' '(8,6)' '8 7' 8 [] None", [[8, 4], [8, 5], [8, 6], [8, 7], [8], [], "None"]),
        ("max-grad-norm 1 .5 1e-2 None", [1.0, 0.5, 0.01, "None"]),
        ("double True false", [True, False]),
        ("settings.batch_size 1e1 1_6", [10, 16]),
        ("precision float32 bfloat16", ["float32", "bfloat16"]),
    ],
)
def test_values_may_be_typed_in_the_usual_ways(plan, words, values):
    plan(f"{DQN} --run-dir s --vary {words}")
    (found,) = tomllib.loads(Path("s/sweep.toml").read_text())["vary"].values()
    assert repr(found) == repr(values)


def test_flags_override_a_file_and_its_axes(plan, refusal):
    text = 'algorithm = "dqn"\nenv = "CartPole-v1"\nseeds = [1]\n[settings]\nn_step = 2\n[vary]\nlr = [1, 2]\n'
    Path("a.toml").write_text(f"{text}gamma = [0.5, 0.9]\n", "utf-8-sig", newline="\r\n")
    jobs = plan("--config a.toml --gamma 0.7 --vary n_step 3")
    assert [job.config["settings"] for job in jobs] == [{"gamma": 0.7, "lr": lr, "n_step": 3} for lr in (1, 2)]
    assert "Give it to hotloop sweep" in refusal("train --config a.toml")


def test_an_entry_of_a_table_can_vary(plan, monkeypatch):
    monkeypatch.setattr("hotloop.cli.sweep_plan._build", lambda *_: None)  # CartPole has no goals
    Path("a.toml").write_text("[settings.hindsight]\nshare = 0.5")
    line = f"{DQN} --config a.toml --vary hindsight.strategy final episode --resume --run-dir s"
    jobs = plan(line)
    assert plan(line) == jobs
    tables = [job.config["settings"]["hindsight"] for job in jobs]
    assert [(table["strategy"], table["share"]) for table in tables] == [("final", 0.5), ("episode", 0.5)]


def test_a_dataset_is_loaded_once_for_the_check_and_recorded_in_full(plan, demos, monkeypatch, tmp_path):
    loads = []
    monkeypatch.setattr(recipe, "load_dataset", lambda *args, **kwargs: loads.append(1) or hl.load_dataset(*args))
    monkeypatch.chdir(Path(demos.strip("'")).parent)
    plan(f"bc --hidden 4 --vary dataset 'my [demos] é' --vary lr 0.1 0.2 --run-dir {tmp_path}/s")
    monkeypatch.chdir(tmp_path)
    assert [job.config["dataset"] for job in plan("--resume --run-dir s")] == [demos.strip("'")] * 2 and loads == [1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{DQN} --vary gamma 0.9 2", "gamma must be"),
        (f"{DQN} --vary learning_rate 1 2", "Did you mean 'lr'"),
        (f"{DQN} --vary num_env 1 2", "Did you mean 'num_envs'"),
        (f"{DQN} --vary lr", "gives no values"),
        (f"{DQN} --vary lr=1,2 gamma=1", "--vary lr 1e-3 3e-4"),
        (f"{DQN} --vary lr 1e-3,3e-4", "--vary lr 1e-3 3e-4"),
        (f"{DQN} --vary hidden 8x8", "64,64"),
        (f"{DQN} --vary hidden 8 8", "with commas"),
        (f"{DQN} --vary lr 1e-3 0.001", "twice"),
        (f"{DQN} --vary lr 1 --vary lr 2", "given twice"),
        (f"{DQN} --vary lr 1 2 --lr 3", "both as --lr"),
        (f"{DQN} --vary env A B", "both as the environment"),
        (f"{DQN} --vary seed 1 2", "--seeds"),
        (f"{DQN} --vary run_dir a b", "whole sweep"),
        (f"{DQN} --vary encoder os.system", "code of your own"),
        (f"{DQN} --vary hindsight true --vary hindsight.share 1", "Leave one out"),
        (f"{DQN} --seeds 1 1", "different"),
        (f"{DQN} --seeds 1 -1", "seed must be"),
        (f"{DQN} --jobs 0", "jobs must be"),
        (f"{DQN} --resume", "--run-dir"),
        (f"{DQN} --eval-env Acrobot-v1", "observation_space"),
        (f"{DQN} --vary algorithm ppo sac", "The command says dqn"),
        (f"{DQN} --vary algorithm dqn ppo", "With algorithm=ppo: PPO has no setting 'capacity'"),
        ("CartPole-v1 --vary algorithm td3 dqn", "must be one of"),
        ("CartPole-v1 --vary algorithm ppo sac", "With algorithm=sac: SAC needs Box actions"),
        ("ppo --vary env CartPole-v1 CartPol-v1", "With env=CartPol-v1: Cannot make"),
        ("ppo CartPole-v1 --vary minibatch_size 8 9999", "With minibatch_size=9999"),
        ("ppo CartPole-v1 --vary steps 10 0", "With steps=0: There is nothing to do"),
        (f"{DQN} --vary lr {HUNDRED} --vary alpha {HUNDRED} --seeds 0 1", "may have 10,000 runs"),
        (f"{DQN} --seeds {' '.join(map(str, range(5_000)))}", "32,768 bytes"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_grid_is_refused_before_anything_runs_or_is_written(refusal, planned, tmp_path, line, cause):
    assert cause in refusal(f"sweep {line}") and not planned and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vary = 3", "must be a table"),
        ("[vary]\nlr = 0.1", "must be a list"),
        ("[vary]\nlr = []", "one or more"),
        ('[vary]\nlr = ["fast"]', "lr must be a number"),
        ('[vary]\nalgorithm = ["ppo"]', "not for dqn"),
        ("format = 2", "Upgrade"),
        ("[vary]\n" + "a." * 900 + "a = [1]", "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(refusal, text, cause):
    Path("a.toml").write_text(text)
    assert re.search(f"a.toml: .*{cause}", refusal(f"sweep {DQN} --config a.toml"))


def test_folder_names_are_safe_and_distinct_whatever_the_values_hold():
    values = ["../../up", "..", "a/b", "a_b", "a\\b", "a b", "a:b", "a,b=c", "a.", "$(x)", "\n", "é", "è", "NUL", "-rf"]
    values += ["x" * 300, "x" * 301, [1, 2], [12], [], ["a", "b"], ["a,b"], ["axb"], {"a": 1}, 1e-30]
    names = [combination_folder({"env": value}) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(re.fullmatch(r"env=[\w.,+-]{0,110}[\w+-]", name, re.ASCII) for name in names)
    assert combination_folder({"a": 1, "b": 2}) == combination_folder({"b": 2, "a": 1.0}) == "a=1,b=2"


def test_algorithms_by_environments_end_with_the_table_and_can_be_added_to(cli, ran):
    printed = cli(f"sweep --vary algorithm dqn --vary env CartPole-v1 hotloop/CartPole-v1 {SHORT} --run-dir s")
    before = files_in("s/algorithm=dqn,env=CartPole-v1/seed-0")
    score = float(cli(f"train dqn CartPole-v1 {SHORT}").out.split()[1])
    header, _, row = (re.split(r" *\| *", line)[1:-1] for line in printed.out.splitlines()[:3])
    assert header == ["final_return", "CartPole-v1", "hotloop/CartPole-v1"]
    assert row[0] == "dqn" and float(row[1].removesuffix("(1 seed)")) == score
    ran.clear()
    printed = cli("sweep --resume --run-dir s --vary algorithm ppo --seeds 1")
    assert len(ran) == 6 and printed.out.count("2 seeds)") == 4 and printed.out == cli("table s").out
    assert cli("sweep --resume --run-dir s").out == printed.out and len(ran) == 6
    assert files_in("s/algorithm=dqn,env=CartPole-v1/seed-0") == before


def test_a_failed_run_is_shown_and_only_it_is_run_again(cli, capsys, ran, monkeypatch):
    def failing(trainer):
        if trainer.seed == 1:
            raise EnvError("The simulator died.")
        return training(trainer)

    with monkeypatch.context() as patch:
        patch.setattr("hotloop.cli.train.training", failing)
        assert main(shlex.split(f"sweep {DQN} --seeds 0 1 2 --run-dir 'my sweep'")) == 1
    printed = capsys.readouterr()
    assert "2 seeds), 1 failed" in printed.out and "my sweep/seed-1 failed" in printed.err
    assert "3 seeds) |" in cli(printed.err.rpartition("To try again: hotloop ")[2]).out
    assert ran[3:] == ["my sweep/seed-1"]


def test_a_sweep_carries_on_only_as_it_began(plan, refusal, cli, monkeypatch):
    line = f"{DQN} --vary lr 0.1 --run-dir s"
    plan(f"{line} --resume")
    record = Path("s/sweep.toml").read_text()
    for command, cause in {
        f"sweep {line}": "Add --resume",
        "sweep --resume --run-dir s --steps 20": "has steps = 12",
        "sweep --resume --run-dir s --gamma 0.5": "the default gamma",
        "sweep --resume --run-dir s --max-grad-norm None": "the default max_grad_norm",
        "sweep --resume --run-dir s --threads 0": "threads must be",
        "sweep --resume --run-dir s --device cuda:99": "absent",
        "sweep --resume --run-dir s --lr 0.5": "after --vary lr",
        "sweep --resume --run-dir s --vary gamma 0.5": "does not vary gamma",
        "sweep --resume --run-dir s --vary lr -1": "lr must be",
        "sweep ppo --resume --run-dir s": "has algorithm = dqn",
        "train --resume --run-dir s": "hotloop sweep --resume",
        f"train {DQN} --run-dir s": "holds a sweep",
    }.items():
        assert cause in refusal(command)
    (lock := FolderLock(Path("s"))).acquire()
    assert "Another sweep" in refusal("sweep --resume --run-dir s --seeds 5")
    lock.release()
    assert Path("s/sweep.toml").read_text() == record
    assert [job.config["log_every"] for job in plan(f"{line} --resume --log-every 3")] == [3]
    cli(f"train {DQN} --run-dir run/seed-0")
    assert "hotloop train --resume" in refusal("sweep --resume --run-dir run/seed-0")
    assert "no part of a sweep" in refusal(f"sweep {DQN} --resume --run-dir run")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "torchrun" in refusal(f"sweep {DQN}")


@pytest.mark.parametrize("naming", ["my_tasks:CartPole-v1", "--vary env CartPole-v1 my_tasks:CartPole-v1"])
def test_a_record_that_is_merely_found_imports_nothing(plan, refusal, cli, monkeypatch, tmp_path, naming):
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_tasks.py").write_text("")
    jobs = plan(f"dqn {naming} --run-dir s")
    del sys.modules["my_tasks"]
    assert "--trust my_tasks:CartPole-v1" in refusal("sweep --resume --run-dir s")
    assert "1 unfinished" in cli("table s").out and "my_tasks" not in sys.modules
    assert plan(f"dqn {naming} --resume --run-dir s") == jobs
