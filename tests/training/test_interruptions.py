"""Whatever ends a run, its state is consistent and saved."""

import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box
from toys import Counter, small_dqn, small_fmq, small_ppo, small_sac, trainer

import hotloop as hl
from hotloop.training import signals

pytestmark = pytest.mark.filterwarnings("ignore:This run will not repeat")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0.05)


class Calling(Counter):
    """Calls `then` in the middle of the step of that number."""

    def __init__(self, number=0, then=None, continuous=False):
        super().__init__(1000)
        self.left, self.then = number, then
        self.action_space = Box(-1, 1, (1,)) if continuous else self.action_space

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            self.then()
        return super().step(action)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_each_signal_of_a_scheduler_saves(name, tmp_path):
    number = getattr(signal, name)
    usual = signal.signal(number, signal.SIG_DFL)  # nohup would have it ignored
    try:
        with pytest.raises(SystemExit) as caught:
            trainer(Calling(25, partial(signal.raise_signal, number)), small_dqn(), run_dir=tmp_path).train(99)
        assert caught.value.code == 128 + number and signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, usual)
    assert hl.Trainer.load(tmp_path, Calling()).steps == 25


def hang():
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60)
    pytest.fail("it was not given up")


@pytest.mark.parametrize("where", ["step", "evaluation", "on_log"])
def test_work_that_keeps_a_signal_waiting_is_given_up(where, tmp_path, impatient):
    options = {
        "step": {},
        "evaluation": {"eval_env": Calling(3, hang), "eval_every": 24},
        "on_log": {"on_log": lambda row: hang(), "log_every": 24},
    }[where]
    with pytest.raises(SystemExit):
        trainer(Calling(25 * (where == "step"), hang), small_dqn(), run_dir=tmp_path, **options).train(99)
    assert hl.Trainer.load(tmp_path, Calling(), eval_env=None, eval_every=None).steps == 24


def test_a_signal_waits_for_a_save(tmp_path, monkeypatch):
    run, write = trainer(Calling(), small_dqn()), hl.io.archive._write_file
    run.train(30)
    monkeypatch.setattr(hl.io.archive, "_write_file", lambda *x: (signal.raise_signal(signal.SIGTERM), write(*x)))
    with pytest.raises(SystemExit):
        run.save(tmp_path)
    assert hl.Trainer.load(tmp_path, Calling()).steps == 30


def test_an_error_is_not_hidden_by_a_save_that_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(hl.io.archive, "_write_file", lambda *args: (tmp_path / "no/such").read_text())
    with pytest.raises(ZeroDivisionError, match="could not be saved either"):
        trainer(Calling(25, lambda: 1 / 0), small_dqn(), run_dir=tmp_path).train(99)


def test_a_failed_save_of_the_best_policy_warns_once_and_is_made_up_for(tmp_path, monkeypatch):
    run = trainer(partial(Counter, 5), small_dqn(), run_dir=tmp_path, eval_every=10, total_steps=40)
    with monkeypatch.context() as patch, pytest.warns(hl.HotloopWarning, match="Training goes on") as caught:
        patch.setattr(hl.io.archive, "_write_file", lambda *args: Path("/dev/full").write_bytes(b"x"))
        run.train(30)
    run.train()
    assert len(caught) == 1 and hl.load_policy(tmp_path / "best")


def press_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


class AtSomeOperation(torch.overrides.TorchFunctionMode):
    def __init__(self, number, then):
        super().__init__()
        self.left, self.then = number, then

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == 0:
            self.then()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("seed", range(12))
def test_after_an_interruption_anywhere_every_stored_step_is_true_and_in_order(seed, tmp_path):
    small = [partial(small_ppo, minibatch_size=8), small_dqn, small_sac, small_fmq][seed % 4]
    env, rng = partial(Calling, continuous=small is not small_dqn), random.Random(seed)
    run = trainer(env, small(), num_envs=1, total_steps=48, run_dir=tmp_path, tensorboard=False)
    run.train(22)
    by_error = seed % 3 == 0
    step = run._loop.engine.step

    def interrupted(*args, mode=AtSomeOperation(rng.randrange(1, 700), (lambda: 1 / 0) if by_error else press_twice)):  # noqa: B008
        with mode:
            return step(*args)

    run.engine.step = interrupted
    with pytest.raises(ZeroDivisionError if by_error else KeyboardInterrupt):
        run.train()
    del run.engine.step
    saved = [hl.Trainer.load(tmp_path, env, run_dir=None)] if run.steps > 22 or not by_error else []
    for each in (run, *saved):
        each.train()
        if seed % 4 == 0:
            rows = each.agent.rows
            assert ((rows.obs[1:, 0] == rows.obs[:-1, 0] + 1) | rows.truncated[:-1]).all()
            assert each.agent.rollout.cursor.tolist() == [0]
        else:
            data = hl.OfflineDataset.from_replay(each.agent.replay, action_space=each.policy.action_space).transitions()
            assert data.next_obs.equal(data.obs + 1) and len(data.obs) in (48, 49)


@pytest.mark.slow
def test_signals_to_a_whole_job_at_random_moments_each_leave_a_checkpoint():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/signals.py"))
    assert benchmark["failures_in_a_process_of_its_own"](6) == 0


@pytest.mark.slow
def test_the_manuals_slurm_script_passes_the_signal_on_and_queues_the_job_again(tmp_path):
    page = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
    script = re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1].replace("Hopper-v5", "CartPole-v1")
    for name, command in {"hotloop": f'exec {sys.executable} -m hotloop "$@"', "scontrol": 'echo "$@" > asked'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)
    environ = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job, folder = subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=environ), tmp_path / "runs/hopper-7"
    while not (folder / "run.toml").exists() and job.poll() is None:
        time.sleep(0.05)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(120) == 138 and (tmp_path / "asked").read_text() == "requeue 7\n"
    assert hl.Trainer.load(folder).total_steps == 50_000_000
