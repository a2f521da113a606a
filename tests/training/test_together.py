"""`hl.train_together` on a CPU: its processes, its signals and its refusals. tests/gpu has the turns on a card."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import psutil
import pytest
import torch
from torch import nn
from toys import Counter, assert_same, random_play, small_dqn, small_fmq, small_mpc, small_ppo, small_sac, snapshot
from toys import trainer as any_trainer

import hotloop as hl
from hotloop.errors import EnvError, FailedRunsError, HotloopWarning, RankError, SettingError
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.io.archive import Archive
from hotloop.training import forking, together
from hotloop.training.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore:This run will not repeat")
forks = pytest.mark.skipif(sys.platform != "linux" or torch.accelerator.is_available(), reason="needs fork")
trainer = partial(any_trainer, tensorboard=False)
TASK = "hotloop/CartPole-v1"


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    for module in (together, forking):
        monkeypatch.setattr(module, "usable_cores", lambda: 2)
    torch.set_num_threads(1)
    children = psutil.Process().children()
    yield
    assert psutil.Process().children() == children


@pytest.fixture
def at_step(monkeypatch):
    """Has something happen in the run with seed 1, in whatever process that is, without making it the user's code."""

    def arrange(number, then):
        def step(self, steps, end, total, step=Engine.step):
            if self.seed == 1 and steps == number:
                then()
            return step(self, steps, end, total)

        monkeypatch.setattr(Engine, "step", step)

    return arrange


def without_speed(figures):
    return {name: x for name, x in figures.items() if not name.endswith("per_second")}


def saved_in(path):
    archive = Archive(path)
    state = archive.manifest["trainer"]
    plain = [state[name] for name in ("online", "updates", "best", "open_horizons", "ranks")]
    return list(repr(plain).encode()), {group: archive.read(group) for group in archive.manifest["groups"]}


def mujoco():
    pytest.importorskip("mujoco")
    return "InvertedPendulum-v5", small_sac(), {}


CASES = {
    "ppo": lambda: (TASK, small_ppo(recurrent=True), {"eval_every": 20, "eval_episodes": 1}),
    "dqn on the host": lambda: ("CartPole-v1", small_dqn(), {"wrappers": [gym.wrappers.NormalizeReward]}),
    "masks and info": lambda: ("Taxi-v4", small_dqn(), {"log_info": ["prob"]}),
    "fmq with a dataset": lambda: ("Pendulum-v1", small_fmq(chunk=3), {"dataset": random_play(episodes=1)}),
    "mpc": lambda: ("hotloop/Pendulum-v1", small_mpc(), {}),
    "sac on mujoco": mujoco,
}


@forks
@pytest.mark.filterwarnings("ignore:(NormalizeReward hides|1 episode.s. had not ended)")
@pytest.mark.parametrize("name", CASES)
def test_what_a_process_brings_back_is_what_train_leaves(name, tmp_path, at_step):
    env, algorithm, options = CASES[name]()

    def outcomes(folder, train):
        places = [{"run_dir": folder / "run", "checkpoint_every": 20}, {"seed": 1}]
        runs = [trainer(env, algorithm, num_envs=2, log_every=12, **options, **place) for place in places]
        runs[0].train(24)  # so that one has graphs and meters already, and holds its folder
        rows = [without_speed(row) for row in train(runs)]
        found = [rows, saved_in(folder / "run" / "checkpoint")]
        for run in runs:
            run.save(folder / "saved")
            found += [saved_in(folder / "saved"), without_speed(run.metrics), without_speed(run.train(14))]
            found += [snapshot(run.engine.modules()), run.evaluate(1, max_steps=5).returns]
            found += [snapshot(run.best_policy().controller)] if run.eval_every else []
        names = sorted(path.name for path in (folder / "run").iterdir())
        return names, (found, without_speed(hl.load_metrics(folder / "run")))

    names, alone = outcomes(tmp_path / "alone", lambda runs: [run.train(29) for run in runs])
    at_step(0, lambda: (tmp_path / "process").write_text(str(os.getpid())))
    found_names, found = outcomes(tmp_path / "together", lambda runs: hl.train_together(runs, 29))
    assert_same(found, alone)
    assert found_names == names and int((tmp_path / "process").read_text()) != os.getpid()


@forks
def test_no_more_processes_run_than_there_are_cores(monkeypatch, capsys):
    counts, fork = [], forking._fork
    monkeypatch.setattr(forking, "_fork", lambda *args: (counts.append(len(args[-1])), fork(*args))[1])
    runs = [trainer(TASK, small_dqn(), seed=seed, total_steps=30, progress=True) for seed in range(4)]
    assert [row["steps"] for row in hl.train_together(iter(runs))] == [30] * 4
    assert len(counts) == 4 and max(counts) == 2 and capsys.readouterr().err.count("120/120 steps") == 1


def hooked_layer():
    run = trainer(TASK, small_dqn())
    next(x for x in run.agent.modules() if x is not run.agent).register_forward_hook(lambda *args: None)
    return run


OBSTACLES = {
    "its on_log": lambda: trainer(TASK, small_dqn(), on_log=[].append),
    "its on_rollout": lambda: trainer(TASK, small_dqn(), on_rollout=id),
    "its environment does": lambda: trainer(Counter, small_dqn()),
    "what its environment": lambda: trainer(gym.make_vec("CartPole-v1", 1), small_dqn()),
    "environment for evaluation": lambda: trainer(TASK, small_dqn(), eval_every=100, eval_env="CartPole-v1"),
    "your own code": lambda: trainer(TASK, small_dqn(lr=lambda progress: 0.1)),
    "own code in its agent": lambda: trainer(TASK, small_dqn(encoder=lambda space: nn.Linear(4, 4))),
    "in its agent": hooked_layer,
}


@forks
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_a_process_cannot_bring_back_takes_turns_here_and_that_is_said_once(reason):
    runs = [trainer(TASK, small_dqn()), OBSTACLES[reason](), OBSTACLES[reason]()]
    with pytest.warns(HotloopWarning, match=rf"2 of 3 trainers take turns.*trainers\[1\].*{reason}") as said:
        hl.train_together(runs, 25)
    assert sum(each.category is HotloopWarning for each in said) == 1
    assert [bool(run.engine.updater.prepared) for run in runs] == [False, True, True]
    assert [run.steps for run in runs] == [25] * 3


@forks
def test_nothing_is_forked_where_a_fork_is_not_safe(monkeypatch):
    run = trainer(TASK, small_dqn())
    assert forking.obstacle_to_forking(run) is None
    for owner, name, value, reason in [
        (torch, "get_num_threads", lambda: 2, "set_num_threads(1)"),
        (sys, "platform", "darwin", "only on Linux"),
        (torch.accelerator, "is_available", lambda: True, "with a GPU"),
        (threading, "main_thread", lambda: None, "main thread"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert reason in forking.obstacle_to_forking(run)


class UnsendableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def raising(error):
    raise error


@forks
@pytest.mark.parametrize(
    ("mishap", "cause", "steps"),
    [
        (lambda: 1 / 0, "ZeroDivisionError", 10),
        (lambda: raising(UnsendableError("odd", "one")), "UnsendableError: odd one", 10),
        (lambda: signal.raise_signal(signal.SIGKILL), "signal 9 .* as it was before", 0),
        (lambda: signal.raise_signal(signal.SIGTERM), "sent SIGTERM", 11),
    ],
)
def test_a_process_that_fails_or_dies_leaves_the_others_whole(at_step, mishap, cause, steps):
    at_step(10, mishap)
    runs = [trainer(TASK, small_dqn(), seed=seed) for seed in range(3)]
    with pytest.raises(FailedRunsError, match=rf"1 of 3 .*\ntrainers\[1\] \(seed 1\): .*{cause}"):
        hl.train_together(runs, 30)
    assert [run.steps for run in runs] == [30, steps, 30]


@forks
def test_a_warning_in_a_process_reaches_the_caller():
    with pytest.warns(HotloopWarning, match="goes past total_steps"):
        hl.train_together([trainer(TASK, small_dqn(), total_steps=total) for total in (2, 50)], 4)


@pytest.mark.parametrize("way", [as_on_a_card, pytest.param(nullcontext, marks=forks)])
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_every_run_and_each_goes_on_exactly(way, number, error, at_step, tmp_path):
    at_step(25, partial(os.kill, os.getpid(), number))
    totals, handler = [3, 10**6, 10**6, 10**6], signal.getsignal(number)
    with way():
        build = lambda seed, **more: trainer(TASK, small_dqn(), seed=seed, total_steps=totals[seed], **more)  # noqa: E731
        runs = [build(seed, run_dir=tmp_path / str(seed)) for seed in range(4)]
        with pytest.raises(error):
            hl.train_together(runs)
        assert signal.getsignal(number) is handler and 25 < runs[1].steps < 10**6
        loaded = [hl.Trainer.load(tmp_path / str(seed) / "checkpoint", run_dir=None) for seed in range(4)]
        assert [run.steps for run in loaded] == [run.steps for run in runs]
        (alone := build(2)).train(runs[2].steps + 5)
        for run in (runs[2], loaded[2]):
            run.train(5)
            assert_same(snapshot(run.agent), snapshot(alone.agent))


@pytest.mark.parametrize("way", [as_on_a_card, pytest.param(nullcontext, marks=forks)])
def test_a_handler_of_the_users_own_is_left_alone_and_can_stop_the_runs(way, at_step, tmp_path):
    at_step(5, partial(os.kill, os.getpid(), signal.SIGTERM))
    with way():
        runs = [trainer(TASK, small_dqn(), seed=seed, run_dir=tmp_path / str(seed)) for seed in range(3)]
        before = signal.signal(signal.SIGTERM, lambda *_: [run.stop() for run in runs])
        try:
            hl.train_together(runs, 10**6)
        finally:
            signal.signal(signal.SIGTERM, before)
        assert all(run.steps < 10**6 for run in runs) and runs[1].steps + 3 == runs[1].train(3)["steps"]


def test_a_hook_that_ends_the_program_has_the_others_saved_first(as_on_card, tmp_path):
    runs = [trainer(TASK, small_dqn(), run_dir=tmp_path), trainer(TASK, small_dqn(), on_rollout=lambda _: sys.exit(7))]
    with pytest.raises(SystemExit, match="7"):
        hl.train_together(runs, 1000)
    assert 0 < hl.Trainer.load(tmp_path / "checkpoint").steps == runs[0].steps < 1000


def test_the_third_ctrl_c_waits_for_no_save(as_on_card, tmp_path, monkeypatch):
    runs = [trainer(TASK, small_dqn(), run_dir=tmp_path / name, log_every=5) for name in "ab"]
    runs[0].on_log = lambda row: signal.raise_signal(signal.SIGINT)
    monkeypatch.setattr(runs[0], "save", lambda path: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        hl.train_together(runs, 100)
    assert not list(tmp_path.glob("*/checkpoint")) and runs[1].steps + 2 == runs[1].train(2)["steps"]


@forks
def test_the_processes_save_and_end_if_the_caller_is_killed(tmp_path):
    script = """
import os, signal, torch, hotloop as hl
from hotloop.training import forking, together
torch.set_num_threads(1)
forking.usable_cores = together.usable_cores = lambda: 2
listen, begun = forking._listen, []
def dying(*args):
    begun.append(1)
    return listen(*args) if len(begun) < 2 else os.kill(os.getpid(), signal.SIGKILL)
forking._listen = dying
options = {"device": "cpu", "tensorboard": False}
hl.train_together([hl.Trainer("hotloop/CartPole-v1", hl.PPO(), run_dir=x, **options) for x in "ab"], 10**6)"""
    # Its output ends only when its children have ended too.
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == -signal.SIGKILL and "Traceback" not in done.stderr
    assert all(hl.Trainer.load(tmp_path / name / "checkpoint").steps < 10**6 for name in "ab")


def test_what_cannot_train_together_is_refused_before_anything_moves(tmp_path, monkeypatch):
    def build(env=TASK, algorithm=None, **options):
        return trainer(env, algorithm or small_dqn(), **options)

    first, closed, ranked, robot, layer = build(run_dir=tmp_path), build(), build(), Counter(), nn.Linear(4, 4)
    closed.close()
    monkeypatch.setattr(ranked, "ranks", type("Ranks", (), {"count": 2}))
    offline = trainer(None, small_fmq(), dataset=random_play(episodes=1))
    sharing = [build(algorithm=small_dqn(encoder=lambda space: layer)) for _ in range(2)]
    for trainers, steps, error, message in [
        ([], 5, SettingError, "is empty"),
        (first, 5, SettingError, "must be a list"),
        ([first, small_dqn()], 5, SettingError, r"trainers\[1\] must be an hl.Trainer"),
        ([first], -1, SettingError, "steps"),
        ([first], 2.5, SettingError, "steps"),
        ([first], None, SettingError, "no length"),
        ([first, first], 5, SettingError, r"trainers\[1\].*same object as trainers\[0\]"),
        ([first, closed], 5, EnvError, r"trainers\[1\].*closed"),
        ([first, ranked], 5, RankError, "several ranks"),
        ([first, offline], 5, SettingError, "only a dataset"),
        ([first, build(run_dir=tmp_path)], 5, SettingError, "same folder"),
        ([first, build(robot), build(robot)], 5, SettingError, r"same environment as trainers\[1\]"),
        ([first, *sharing], 5, SettingError, "shares weights"),
    ]:
        with pytest.raises(error, match=message):
            hl.train_together(trainers, steps)
    assert first.steps == 0 and not list(tmp_path.iterdir())
    first.on_rollout = lambda run: hl.train_together([run], 1)
    with pytest.raises(SettingError, match="training already"):
        first.train(1)
