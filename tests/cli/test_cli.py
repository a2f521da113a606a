import dataclasses
import signal
import subprocess
import sys
import time

import pytest

import hotloop as hl
from hotloop.cli import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_then_eval(capsys, tmp_path):
    flags = "--steps 60 --learning-starts 20 --hidden 8 8 --no-double --episodes 2 --device cpu"
    for _ in range(2):
        assert main(["train", "dqn", "CartPole-v1", *flags.split()]) == 0
    trained = capsys.readouterr().out.splitlines()[-1]
    assert main(["eval", "runs/dqn-CartPole-v1-2", "--episodes", "2", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.strip() == trained
    algorithm = hl.load_policy("runs/dqn-CartPole-v1-1/checkpoint").algorithm
    assert algorithm.hidden == (8, 8) and not algorithm.double


def test_a_path_prints_as_it_was_typed(capsys):
    name = "my [red]run :smile: é"
    assert main(["train", "ppo", "Pendulum-v1", "--steps", "8", "--episodes", "0", "--run-dir", name]) == 0
    assert name in capsys.readouterr().err and hl.load_metrics(name)["steps"] == [8]


@pytest.mark.parametrize("algorithm", [hl.DQN, hl.PPO])
def test_every_setting_is_a_flag(capsys, algorithm):
    with pytest.raises(SystemExit):
        main(["train", algorithm.__name__.lower(), "--help"])
    text = capsys.readouterr().out
    missing = [f.name for f in dataclasses.fields(algorithm) if f"--{f.name.replace('_', '-')}" not in text]
    assert missing == ["encoder"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train dqn CartPol-v1", "CartPole"),
        ("train dqn Pendulum-v1", "Discrete"),
        ("train dqn CartPole-v1 --gamma 2", "gamma"),
        ("train dqn CartPole-v1 --steps 0", "steps"),
        ("train dqn CartPole-v1 --device cuda:99", "absent"),
        ("train dqn CartPole-v1 --capacity 1000000000000", "bytes"),
        ("train ppo CartPole-v1 --minibatch-size 9999", "minibatch"),
        ("eval nowhere", "does not exist"),
    ],
)
def test_an_error_is_one_line(capsys, tmp_path, line, cause):
    assert main(line.split()) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ") and cause in message and not list(tmp_path.iterdir())


def test_a_misspelt_flag_is_answered_with_the_right_one(capsys):
    with pytest.raises(SystemExit):
        main(["train", "dqn", "CartPole-v1", "--gama", "0.9"])
    assert "--gamma" in capsys.readouterr().err


def test_doctor(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (rows["kernels"], rows["self-check"], rows["hotloop"]) == ("Numba", "passed", hl.__version__)


def test_ctrl_c_saves(tmp_path):
    command = [sys.executable, "-m", "hotloop", "train", "dqn", "CartPole-v1", "--log-every", "10", "--run-dir", "."]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(file.stat().st_size for file in tmp_path.glob("metrics.jsonl")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Saved" in process.stderr.read() and process.wait() == 130
    assert hl.load_policy("checkpoint").act([0.0] * 4) in (0, 1)
