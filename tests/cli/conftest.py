import shlex

import pytest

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
        message = capsys.readouterr().err.splitlines()[-1]
        assert message.startswith("error: ")
        return message

    return run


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
