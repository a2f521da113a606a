"""--seeds and sweeps as they run on CUDA. Here a CPU stands for the card."""

import os
import signal
from pathlib import Path

import pytest
import torch
from toys import assert_same

import hotloop as hl
from hotloop.cli import main, processes, shared_cards, worker
from hotloop.cli.sweep_plan import Job
from hotloop.errors import CapacityError, CaptureError, NonFiniteError
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.system.seeds import derive_seed
from hotloop.training.engine import Engine

PPO = "--steps 64 --num-envs 1 --rollout-steps 8 --minibatch-size 8 --epochs 1 --episodes 2 --no-tensorboard"
TASKS = f'''
import os, signal
from pathlib import Path
import hotloop as hl

class Fragile(hl.envs.CartPole):
    """The runs with seeds 1 and 2 do what the files with those names say, after 20 steps."""
    capturable, steps, mishap = False, 0, None
    def reset(self, seed):
        self.mishap = {{{derive_seed(1, "env", 0)}: Path("1"), {derive_seed(2, "env", 0)}: Path("2")}}.get(seed)
        return super().reset(seed)
    def step(self, action):
        self.steps += 1
        if self.steps == 20 and self.mishap and self.mishap.exists():
            exec(self.mishap.read_text())
        return super().step(action)
'''


@pytest.fixture
def fragile(forget):
    Path("shared_tasks.py").write_text(TASKS)
    return "shared_tasks:Fragile"


@pytest.fixture
def groups(monkeypatch):
    """The sizes of the groups that took turns in this process."""
    sizes, take_turns = [], shared_cards.take_turns
    monkeypatch.setattr(shared_cards, "take_turns", lambda *args: (sizes.append(len(args[0])), take_turns(*args))[1])
    return sizes


def outcome(folder):
    log = {name: x for name, x in hl.load_metrics(folder).items() if not name.endswith("per_second")}
    scores = Path(folder, "result.toml").read_text().partition("[scores]")[2]
    return log, hl.load_policy(folder).controller.state_dict(), list(scores.encode())


def test_seeds_share_a_card_in_groups_and_each_is_the_same_as_alone(cli, fmq, as_on_card, groups, monkeypatch):
    monkeypatch.setattr(shared_cards, "MOST_ON_A_CARD", 2)
    cli(f"train {fmq} --episodes 1 --seeds 0 1 2 --run-dir s")
    cli(f"train {fmq} --episodes 1 --seed 1 --run-dir alone")
    assert groups == [2, 1] and hl.load_metrics("alone")["pretrained"][-1] == 8
    assert_same(outcome("s/seed-1"), outcome("alone"))


def test_a_card_takes_no_more_runs_once_a_quarter_of_its_memory_is_gone(cli, dqn, as_on_card, groups, monkeypatch):
    free = iter([100, 80, *[60] * 14, 100, 80])
    monkeypatch.setattr(shared_cards, "free_bytes", lambda card: next(free))
    cli(f"train {dqn} --seeds 0 1 2 3 --run-dir s")
    assert groups == [2, 2]


def test_runs_are_spread_over_all_cards_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(shared_cards, "resolve_device", lambda name: torch.device(name.replace("auto", "cuda:0")))
    jobs = lambda **config: [Job(Path(), {"threads": 1, "env": "hotloop/CartPole-v1"} | config)]  # noqa: E731
    monkeypatch.setattr(processes, "usable_cores", lambda: 5)
    kinds = [{}, {"device": "cuda:1"}, {"device": "cpu"}, {"env": "CartPole-v1"}, {"env": "None", "dataset": "demos"}]
    assert [processes.runs_at_once(jobs(**config)) for config in kinds] == [32, 16, 5, 5, 32]
    assert shared_cards.cards_for("auto") == [torch.device("cuda", 0), torch.device("cuda", 1)]


def test_a_seed_that_fails_is_shown_as_failed_and_can_be_resumed(cli, refusal, dqn, as_on_card, monkeypatch):
    def step(self, steps, end, total, step=Engine.step):
        if self.seed == 1 and steps == 20:
            raise NonFiniteError("No number.")
        return step(self, steps, end, total)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", step)
        assert refusal(f"train {dqn} --seeds 0 1 2 --run-dir s").endswith("\nseed 1: NonFiniteError: No number.")
    assert "2 seeds), 1 failed" in cli("table s").out
    printed = cli("train --resume --run-dir s")
    assert "Resuming after 20 steps" in printed.err and "3 seeds" in printed.out


def test_a_signal_saves_all_the_seeds(dqn, as_on_card, monkeypatch, capsys):
    def step(self, steps, end, total, step=Engine.step):
        if self.seed == 1 and steps == 7:
            signal.raise_signal(signal.SIGINT)
        return step(self, steps, end, total)

    monkeypatch.setattr(Engine, "step", step)
    assert main(f"train {dqn} --seeds 0 1 --checkpoint-every 0 --run-dir s".split()) == 130
    assert [hl.Trainer.load(f"s/seed-{seed}/checkpoint").steps for seed in (0, 1)] == [10, 8]
    assert "To carry on: hotloop train --resume --run-dir s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "is_its_own"),
    [(NonFiniteError, True), (KeyError, True), (RuntimeError, False), (CapacityError, False), (CaptureError, False)],
)
def test_only_a_failure_that_sharing_cannot_have_caused_is_final(error, is_its_own, monkeypatch):
    assert worker._may_come_of_sharing(error()) != is_its_own
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: torch.ones(1).view(2))
    assert worker._may_come_of_sharing(error())


@pytest.mark.skipif(os.name != "posix", reason="uses signals")
def test_a_sweeps_runs_share_a_process_and_outlive_one_that_brings_it_down(cli, capsys, fragile, monkeypatch):
    sizes, start = [], processes._Process
    monkeypatch.setattr(processes, "_Process", lambda jobs, card: (sizes.append(len(jobs)), start(jobs, card))[1])
    Path("shared_tasks.py").write_text(TASKS.replace("= False, 0", "= True, 0"))
    Path("1").write_text("raise KeyError('its own')")
    Path("2").write_text("os.kill(os.getpid(), signal.SIGKILL)")
    line = f"ppo {fragile} {PPO} --no-capture --checkpoint-every 8"
    with as_on_a_card():
        assert main(f"sweep {line} --seeds 0 1 2 --run-dir s".split()) == 1
    printed = capsys.readouterr()
    assert sizes == [3, 1, 1] and "(1 seed), 2 failed" in printed.out
    assert "seed-1: failed: KeyError" in printed.err and "seed-2: failed: It was ended by signal 9" in printed.err
    logs = [Path(f"s/seed-{seed}/output.log").read_text() for seed in range(3)]
    assert ["its own" in log for log in logs] == [False, True, False] and "Resuming after" in logs[0]
    cli(f"train {line} --run-dir alone")
    assert_same(outcome("s/seed-0"), outcome("alone"))
    for name in "12":
        Path(name).unlink()
    with as_on_a_card():
        assert "3 seeds" in cli(f"sweep {line} --run-dir s --resume").out and sizes[3:] == [2]
