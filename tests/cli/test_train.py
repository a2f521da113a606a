import dataclasses
import inspect
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import hotloop as hl
from hotloop.cli import main
from hotloop.cli.options import READING, Options
from hotloop.cli.recipe import Recipe
from hotloop.reports.statistics import bootstrap_interval, interquartile_mean
from hotloop.testing.agreement import CASES


def test_train_then_eval(cli, dqn):
    trained = [cli(f"train {dqn} --no-double --eval-every 15 --eval-episodes 1").out for _ in range(2)]
    assert [cli("eval runs/dqn-CartPole-v1-2 --episodes 1").out] * 2 == trained
    algorithm = hl.load_policy("runs/dqn-CartPole-v1-1/best").algorithm
    assert algorithm.hidden == (8,) and not algorithm.double


def test_a_path_prints_as_it_was_typed(cli):
    name = "my [red]run :smile: é"
    assert name in cli(f"train mpc Pendulum-v1 --steps 2 --horizon 2 --episodes 0 --run-dir '{name}'").err
    assert hl.load_metrics(name)["steps"] == [2]


@pytest.mark.parametrize("algorithm", [hl.DQN, hl.PPO, hl.SAC, hl.FMQ, hl.MPC])
def test_every_setting_is_a_flag(capsys, algorithm):
    with pytest.raises(SystemExit):
        main(["train", algorithm.__name__.lower(), "--help"])
    text, names = capsys.readouterr().out, {field.name for field in dataclasses.fields(algorithm)}
    code = {"encoder", "head", "actor", "backbone", "actor_head", "critic_head"}
    assert {name for name in names if f"--{name.replace('_', '-')}" not in text} <= code
    assert not names & {field.name for field in dataclasses.fields(Options)}


def test_every_option_of_the_trainer_and_the_reader_is_a_flag():
    options = {field.name for field in dataclasses.fields(Options)}
    assert inspect.signature(hl.Trainer).parameters.keys() - options == {
        "algorithm",
        "total_steps",
        "on_log",
        "on_rollout",
    }
    assert inspect.signature(hl.load_dataset).parameters.keys() - set(READING) == {"path", "env"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train dqn CartPol-v1", "CartPole"),
        ("train dqn CartPol-v1 --seeds 0 1", "CartPole"),
        ("train td3 CartPole-v1", "dqn, ppo, sac, fmq, mpc"),
        ("train sac CartPole-v1", "SAC needs Box actions"),
        ("train dqn", "nothing to learn from"),
        ("train dqn Pendulum-v1", "Discrete"),
        ("train dqn CartPole-v1 --gamma 2", "gamma"),
        ("train dqn CartPole-v1 --steps 0", "--steps"),
        ("train dqn CartPole-v1 --device cuda:99", "absent"),
        ("train dqn CartPole-v1 --capacity 1000000000000", "bytes"),
        ("train dqn CartPole-v1 --hidden 100000000000000", "hidden"),
        ("train dqn CartPole-v1 --seeds 5", "--seeds 0 1 2"),
        ("train dqn CartPole-v1 --seeds 1 2 1", "different"),
        ("train dqn CartPole-v1 --seeds 1 2 --seed 0", "Leave one out"),
        ("train dqn CartPole-v1 --resume", "--run-dir"),
        ("train --resume --run-dir gone", "gone holds no run"),
        ("train ppo CartPole-v1 --minibatch-size 9999", "minibatch"),
        ("train fmq Pendulum-v1 --pretrain-updates 5", "--dataset"),
        ("train fmq Pendulum-v1 --clip-actions", "--dataset"),
        ("train fmq --dataset {} --steps 5", "needs an environment"),
        ("train fmq --dataset {} --subset train", "robomimic"),
        ("train fmq Pendulum-v1 --dataset {} --critics 0 --steps 5", "only imitate"),
        ("eval nowhere", "does not exist"),
        ("inspect nowhere", "no such file"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(capsys, tmp_path, demos, line, cause):
    assert main([word.format(demos.strip("'")) for word in line.split()]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ") and cause in message and not list(tmp_path.iterdir())


def test_a_misspelt_flag_is_answered_with_the_right_one(capsys):
    with pytest.raises(SystemExit):
        main(["train", "dqn", "CartPole-v1", "--gama", "0.9"])
    assert "--gamma" in capsys.readouterr().err


def test_imitation_needs_no_environment_and_can_be_given_one_later(cli, demos):
    assert cli(f"train fmq --dataset {demos} --pretrain-updates 3 --hidden 8 --no-trials --run-dir run").out == ""
    printed = cli("train fmq Pendulum-v1 --resume --run-dir run --steps 2 --episodes 1").out
    assert [line.split(":")[0] for line in printed.splitlines()] == ["best-of-32", "one-step"]
    log = hl.load_metrics("run")
    assert (list(log["pretrained"]), list(log["steps"])) == ([3, 3], [0, 2])


def test_seeds_end_with_a_table(cli, dqn):
    *seeds, _, header, row = cli(f"train {dqn} --checkpoint-every 0 --seeds 3 4 5 --run-dir study").out.splitlines()
    assert cli("eval study --episodes 1").out.splitlines()[-1] == row
    returns = [float(line.split()[3]) for line in seeds]
    assert seeds[1] == "seed 4: " + cli(f"train {dqn} --seed 4").out.strip() and "IQM" in header
    _, middle, low, _, high = row.split()
    assert min(returns) <= float(low) < float(middle) < float(high) <= max(returns)
    assert float(middle) == pytest.approx(np.mean(returns), abs=0.06)
    assert sorted(path.name for path in Path("study").iterdir()) == ["run.toml", "seed-3", "seed-4", "seed-5"]


def test_the_statistics_agree_with_scipys():
    def trimmed(x, axis=-1):
        return scipy.stats.trim_mean(x, 0.25, axis)

    scores = np.random.default_rng(1).exponential(size=22)
    assert interquartile_mean(scores) == pytest.approx(trimmed(scores))
    theirs = scipy.stats.bootstrap([scores], trimmed, method="percentile", random_state=2).confidence_interval
    assert bootstrap_interval(scores) == pytest.approx(tuple(theirs), rel=0.05)


def test_ranks_share_one_new_folder_and_only_the_first_prints(dqn):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "hotloop", "train", *f"{dqn} --device cpu --seeds 0 1 --no-tensorboard".split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen(command, env=os.environ | meeting | {"RANK": rank}, **pipes) for rank in "01"]
    first, second = ([x for x in rank.communicate()[0].splitlines() if "Gloo" not in x] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0] and "IQM" in first[-2] and second == []
    (folder,) = Path("runs").iterdir()
    assert hl.load_metrics(folder / "seed-1")["steps"][-1] == 30 and any(folder.glob("seed-1/checkpoint/rank1-*"))


def doctor_rows(cli, flags=""):
    return dict(re.split(" {2,}", line, maxsplit=1) for line in cli(f"doctor --device cpu {flags}").out.splitlines())


def test_doctor(cli):
    rows = doctor_rows(cli)
    assert (rows["kernels"], rows["self-check"], rows["hotloop"]) == ("Numba", "passed", hl.__version__)


def test_the_doctor_shows_the_fused_kernels_and_the_cache(cli, monkeypatch, tmp_path):
    assert doctor_rows(cli)["fused networks"] == "C++"
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path / "cache"))
    assert doctor_rows(cli)["cache"] == str(tmp_path / "cache")
    monkeypatch.setattr("hotloop.cli.doctor.fused_kernels", lambda device: None)
    monkeypatch.setattr("hotloop.cli.doctor.cache_folder", lambda: None)
    rows = doctor_rows(cli)
    assert (rows["fused networks"], rows["cache"]) == ("none, so plain torch runs them", "none")


@pytest.mark.exhaustive  # the rehearsal of the GPU script runs it too
def test_the_full_doctor_compares_every_agent_captured_with_eager(cli):
    rows = doctor_rows(cli, "--full")
    assert all(rows[name].startswith("passed") for name in CASES) and "says nothing of a GPU" in rows["graphs"]


def test_the_full_doctor_reports_a_failure_with_its_traceback(monkeypatch, capsys):
    monkeypatch.setattr("hotloop.cli.doctor.CASES", ["No such agent"])
    assert main(["doctor", "--full", "--device", "cpu"]) == 1
    assert "KeyError: 'No such agent'" in capsys.readouterr().out.partition("No such agent failed:")[2]


def test_a_thousand_environments_make_updates_and_resume_under_seeds(cli):
    command = (
        "train ppo hotloop/CartPole-v1 --num-envs 1024 --hidden 4 --epochs 1 --episodes 0 --seeds 0 1 --run-dir run"
    )
    cli(f"{command} --steps 32768")
    cli("train --resume --run-dir run --steps 65536")
    assert hl.load_metrics("run/seed-1")["updates"][-1] == 16


def test_the_default_length_gives_each_of_many_environments_a_thousand_steps():
    config = {"algorithm": "ppo", "env": "hotloop/CartPole-v1", "num_envs": 4096, "settings": {}}
    assert Recipe.of(config).trainer().total_steps == 4_096_000


def test_sac_draws_on_a_dataset_without_pretraining_and_its_run_can_be_repeated(cli, demos):
    sizes = "--steps 30 --learning-starts 10 --hidden 8 --capacity 50 --episodes 1"
    assert "pretraining" not in cli(f"train sac Pendulum-v1 --dataset {demos} {sizes} --run-dir first").err
    cli("train --config first/run.toml --run-dir second")
    assert len({hl.load_policy(f"{run}/checkpoint").value([1, 0, 0]) for run in ("first", "second")}) == 1


def test_hindsight_is_a_flag_or_a_table(refusal):
    assert "achieved_goal" in refusal("train sac Pendulum-v1 --hindsight")
    Path("her.toml").write_text('[settings.hindsight]\nstrategy = "final"')
    assert "achieved_goal" in refusal("train dqn CartPole-v1 --config her.toml --seeds 0 1")
    Path("her.toml").write_text('[settings.hindsight]\nreward = "os.system"')
    assert "reward must be a function" in refusal("train dqn CartPole-v1 --config her.toml")
