"""The learner with a background thread. Events, not clocks, decide the order in which the threads go."""

import gc
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from gymnasium.spaces import Box
from own_loops import CASES, Loop, learner, pendulum, started
from toys import VECTOR, Anything, assert_same, small_sac, snapshot

import hotloop as hl
from hotloop.contract import Agent, Controller, Decision, on_host
from hotloop.errors import NonFiniteError, SettingError
from hotloop.training.background import Background
from hotloop.trees import tree_leaves

PATIENCE = 20  # seconds, which only a failing test waits


class Pair(Controller):
    """Its action is two numbers that every whole update leaves equal."""

    def __init__(self):
        super().__init__()
        self.register_buffer("left", torch.zeros(1))
        self.register_buffer("right", torch.zeros(1))

    def act(self, obs, carry, first, generator, explore, legal=None):
        return Decision(torch.stack([self.left, self.right], 1))

    def value(self, obs, carry, first, legal=None):
        return self.left


class Counting(Agent):
    off_policy = True

    def __init__(self):
        super().__init__()
        self.controller, self.stored, self.half_way = Pair(), 0, lambda: None

    def observe(self, step):
        self.stored += 1

    def interrupt(self):
        pass

    def due(self, clock):
        yield self.update

    @on_host
    def update(self):
        self.controller.left.add_(1)
        self.half_way()
        self.controller.right.add_(1)
        return {"left": self.controller.left[0]}


@dataclass
class Count:
    def controller(self, spec):
        return Pair()

    def build(self, spec, run):
        return Counting()


class Barrier:
    """Holds the thread that calls it, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *_):
        self.reached.set()
        assert self.opened.wait(PATIENCE)


def counting(**options):
    unbounded = Box(-float("inf"), float("inf"), (2,))
    return learner(Anything(VECTOR, unbounded), Count(), background=True, capture=False, **options)


def add(run, steps=1, ends=False):
    for _ in range(steps):
        run.add([0], [0, 0], 0, [0], ends, False)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("hotloop learner")}


@pytest.mark.parametrize("name", CASES)
def test_a_loop_that_waits_for_the_background_gets_the_foregrounds_actions_and_weights(name):
    (loop, run), (wanted_loop, wanted) = started(name, background=True), started(name)
    with run:
        loop.run(run, 32), wanted_loop.run(wanted, 32)
    assert_same(loop.actions, wanted_loop.actions)
    assert_same(run.agent.state_dict(), wanted.agent.state_dict())
    assert_same(run.policy.controller.state_dict(), wanted.policy.controller.state_dict())


def test_act_goes_on_with_whole_weights_in_the_middle_of_an_update():
    with counting() as run:
        add(run)
        run.wait()
        policy, run.agent.half_way = run.policy, (barrier := Barrier())
        add(run, 3)
        assert barrier.reached.wait(PATIENCE)
        assert (run.agent.controller.left, run.agent.controller.right) == (2, 1)
        assert run.act([0]).tolist() == run.policy.act([0]).tolist() == [1, 1]
        assert (run.steps, run.backlog) == (4, 3)
        barrier.opened.set()
        run.wait()
        assert run.act([0]).tolist() == [4, 4] and (run.backlog, run.updates) == (0, 4)
        assert policy.act([0]).tolist() == [1, 1] and run.policy.act([0]).tolist() == [4, 4]


def test_act_goes_on_with_whole_weights_in_the_middle_of_copying_them(monkeypatch):
    def copy_slowly(controller, state):
        controller.left.copy_(state["left"])
        barrier()
        controller.right.copy_(state["right"])

    with counting() as run:
        barrier = Barrier()
        monkeypatch.setattr(Pair, "load_state_dict", copy_slowly)
        add(run)
        assert barrier.reached.wait(PATIENCE) and run.act([0]).tolist() == [0, 0]
        barrier.opened.set()


def test_the_weights_after_an_episodes_end_reach_act_though_more_steps_wait(monkeypatch):
    monkeypatch.setattr("hotloop.training.learner._OLDEST_WEIGHTS", 1e9)
    with counting() as run:
        barriers = first, second = Barrier(), Barrier()
        run.agent.half_way = lambda: barriers[min(1, run.updates)]()
        add(run, ends=True), add(run, 3)
        first.opened.set()
        assert second.reached.wait(PATIENCE) and run.act([0]).tolist() == [1, 1]
        second.opened.set()


def test_add_waits_and_warns_once_the_backlog_is_full_and_the_log_shows_it():
    rows = []
    with counting(max_backlog=3, on_log=rows.append) as run:
        run.agent.half_way = barrier = Barrier()
        add(run, 3)
        threading.Timer(0.05, barrier.opened.set).start()
        with pytest.warns(hl.HotloopWarning, match="3 steps behind"):
            add(run)
        assert barrier.opened.is_set()
        for _ in range(20):
            add(run)
            assert run.backlog <= 3
    assert run.agent.stored == 24 and 0 < rows[0]["backlog"] <= 3


@pytest.mark.parametrize("call", ["act", "add", "wait", "save", "close"])
def test_an_error_in_the_background_is_raised_once_by_the_next_call_and_no_step_is_lost(call, tmp_path):
    run, barrier = counting(), Barrier()
    calls = {"act": partial(run.act, [0]), "add": partial(add, run), "save": partial(run.save, tmp_path)}
    run.agent.half_way = lambda: barrier() or 1 / (run.agent.stored - 1)
    add(run, 2)
    barrier.opened.set()
    run._background.wait()
    with pytest.raises(ZeroDivisionError) as caught:
        (calls.get(call) or getattr(run, call))()
    run.close()
    assert "background thread" in caught.value.__notes__[0] and run.agent.stored == run.steps == 2 + (call == "add")
    assert call != "save" or hl.Learner.load(tmp_path, algorithm=Count()).steps == 2


def test_a_fault_that_the_device_has_counted_is_raised_too():
    with learner(pendulum(), small_sac(), background=True, log_every=25) as run:
        loop = Loop(pendulum())
        loop.run(run, 22)
        with torch.no_grad():
            next(run.agent.target_critics.parameters()).fill_(float("nan"))
        with pytest.raises(NonFiniteError, match="skipped"):
            loop.run(run, 3)


def test_closing_works_off_the_backlog_saves_and_ends_the_thread_and_loading_starts_another(tmp_path):
    before = our_threads()
    with pytest.raises(KeyboardInterrupt), learner(pendulum(), small_sac(), background=True, run_dir=tmp_path) as run:
        Loop(pendulum()).run(run, 40, waits=False)
        raise KeyboardInterrupt
    assert our_threads() <= before and run.updates == 20
    with hl.Learner.load(tmp_path) as resumed:
        assert len(our_threads() - before) == 1
        assert_same(snapshot(resumed.agent), snapshot(run.agent))


def test_ctrl_c_while_closing_drops_the_rest_of_the_backlog_and_still_saves(tmp_path, monkeypatch):
    run, barrier, stop = counting(run_dir=tmp_path), Barrier(), Background.stop
    run.agent.half_way = barrier
    add(run, 5)
    assert barrier.reached.wait(PATIENCE)
    monkeypatch.setattr(Background, "wait", lambda self: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(Background, "stop", lambda self: threading.Timer(0.1, barrier.opened.set).start() or stop(self))
    with pytest.raises(KeyboardInterrupt):
        run.close()
    assert run.steps == hl.Learner.load(tmp_path, algorithm=Count(), background=False).steps == 1 and run.backlog == 0


def test_on_log_may_save_and_read_the_policy_but_not_close(tmp_path):
    def on_log(row):
        run.save(tmp_path / "whole")
        run.policy.save(tmp_path / "policy")
        run.close()

    run = counting(log_every=2, on_log=on_log)
    with pytest.raises(SettingError, match="cannot close itself"), run:
        add(run, 2)
    assert hl.load_policy(tmp_path / "whole", algorithm=Count()).act([0]).tolist() == [2, 2]
    assert hl.load_policy(tmp_path / "policy", algorithm=Count()).act([0]).tolist() == [2, 2]


def test_a_learner_that_is_dropped_ends_its_thread():
    before, run = our_threads(), counting()
    (thread,) = our_threads() - before
    add(run, 2)
    run.wait()
    del run
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_a_program_that_never_closes_its_learner_still_ends_cleanly():
    script = (
        "import gymnasium as gym, hotloop as hl\n"
        "box, sac = gym.spaces.Box(-1, 1), hl.SAC(learning_starts=0, capacity=99, hidden=(8,))\n"
        "run = hl.Learner(box, box, sac, background=True, device='cpu', progress=False)\n"
        "for _ in range(20): run.add([0], [0], 0, [0], False, False)\n"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or a coverage tool has Python's one trace function")
@pytest.mark.parametrize("longest_pause", [PATIENCE, 0.01])
def test_the_background_stands_back_while_it_is_asked_to_but_not_for_ever(longest_pause, monkeypatch):
    monkeypatch.setattr("hotloop.training.right_of_way._LONGEST_PAUSE", longest_pause)
    background, barrier, done = Background(), Barrier(), threading.Event()
    background.submit(lambda: barrier() or tree_leaves(None) or done.set())
    assert barrier.reached.wait(PATIENCE)
    with background.right_of_way:
        barrier.opened.set()
        assert done.wait(0.1) is False if longest_pause == PATIENCE else done.wait(PATIENCE)
    assert done.wait(PATIENCE / 2)
    background.stop()


def test_compiling_in_the_background_is_refused():
    with pytest.raises(SettingError, match="compile=False, or background=False"):
        counting(compile=True)
