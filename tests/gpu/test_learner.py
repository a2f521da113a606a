"""The learner with graphs, and with a second thread on the same card."""

import threading

import pytest
import torch
from own_loops import CASES, started
from toys import assert_same, snapshot

import hotloop as hl
from hotloop.graphs.capture import Captured
from hotloop.graphs.cuda import on_own_stream
from hotloop.testing.agreement import graphs_for

pytestmark = pytest.mark.usefixtures("as_on_card")


def acting_graphs(run):
    return [sum(len(x.graphs) for x in policy.graphs.graphs.values()) for policy in run._explorer._policies]


@pytest.mark.parametrize("name", CASES)
def test_captured_in_either_thread_it_acts_and_learns_as_it_does_eagerly(device, name):
    options, results = {"device": device, "deterministic": True}, []
    for capture, background in [(False, False), (graphs_for(device), False), (graphs_for(device), True)]:
        loop, run = started(name, capture=capture, background=background, **options)
        with run:
            assert acting_graphs(run) == [bool(capture) * (2 if name == "fmq" else 1)] * (1 + background)
            loop.run(run, 44)
        results.append((loop.actions, snapshot(run.agent.controller)))
    assert_same(results[1], results[0], 1e-3)
    assert_same(results[2], results[1], 1e-5)


@pytest.mark.parametrize("name", ["dqn", "sac", "fmq"])
def test_acting_all_the_while_breaks_no_capture_in_the_background(device, name, tmp_path):
    loop, run = started(name, device=device, capture=graphs_for(device), background=True, total_steps=None)
    with run:
        loop.run(run, 60, waits=False)
        legal, policy = loop.info.get("action_mask"), run.policy
        while run.backlog:
            assert loop.env.action_space.contains(run.act(loop.obs, legal))
            assert loop.env.action_space.contains(policy.act(loop.obs, legal))  # which is captured meanwhile
            threading.Event().wait(0.003)
        run.save(tmp_path)
        launches = [launch for meter, launch in run._trainer.engine.updater.prepared.values() if meter.names]
        assert any(isinstance(launch, Captured) and launch.graphs for launch in launches)
    with hl.Learner.load(tmp_path) as resumed:
        assert_same(resumed.policy.controller.state_dict(), run.agent.controller.state_dict())
        assert loop.run(resumed, 8).updates > run.updates


def test_urgent_work_does_not_wait_for_the_backgrounds(cuda):
    x, slow_work_is_done = torch.ones(4096, 4096, device=cuda), torch.cuda.Event()
    for urgent in (True, False):  # a kernel's first launch, and a stream's first memory, may wait for the whole card
        with on_own_stream(cuda, urgent):
            (x @ x)[0].sum().item()
    launched = threading.Event()

    def learn():
        with on_own_stream(cuda):
            for _ in range(200):
                x @ x
            slow_work_is_done.record()
            launched.set()

    thread = threading.Thread(target=learn)
    thread.start()
    assert launched.wait(60)
    with on_own_stream(cuda, urgent=True):
        total = x[0].sum().item()
    assert total == 4096 and not slow_work_is_done.query()
    thread.join()
    assert slow_work_is_done.query()
