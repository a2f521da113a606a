import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from own_code import MODULES

import hotloop as hl
from hotloop.cli import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed, and gives what it printed."""

    def run(line):
        status, printed = main(shlex.split(line)), capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused, and gives the error."""

    def run(line):
        assert main(shlex.split(line)) == 1
        _, start, message = f"\n{capsys.readouterr().err}".rpartition("\nerror: ")
        assert start
        return f"error: {message}".strip()

    return run


@pytest.fixture
def forget(tmp_path, monkeypatch):
    """Writes a user's modules into the working folder. Calling it makes this process like a new one."""
    for name, text in MODULES.items():
        Path(f"{name}.py").write_text(text, "utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = list(sys.path)

    def run():
        sys.path[:] = path
        gym.registry.pop("Reach-v0", None)
        for file in tmp_path.iterdir():
            if str(vars(sys.modules.get(file.stem, sys)).get("__spec__")).count(str(tmp_path)):
                del sys.modules[file.stem]

    yield run
    run()


@pytest.fixture(scope="session")
def demos(tmp_path_factory):
    """A dataset's path, quoted for a command line."""
    path = tmp_path_factory.mktemp("data") / "my [demos] é"
    hl.record(lambda obs: obs[:1], "Pendulum-v1", episodes=1).save(path)
    return shlex.quote(str(path))


@pytest.fixture
def dqn():
    """The arguments of a short run."""
    return "dqn hotloop/CartPole-v1 --steps 30 --hidden 8 --learning-starts 10 --capacity 50 --log-every 5 --episodes 1"


@pytest.fixture
def fmq(demos):
    sizes = "--hidden 8 --batch-size 4 --capacity 50 --chunk 2 --log-every 2 --episodes 0 --checkpoint-every 0"
    return f"fmq hotloop/Pendulum-v1 --dataset {demos} --pretrain-updates 8 --steps 8 {sizes}"
