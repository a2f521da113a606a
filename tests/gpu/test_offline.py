"""Cloning and offline DQN, captured and compiled, with validation between the graphs."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from toys import MIXED_ACTIONS, NESTED, Anything, assert_same, random_play, small_bc, small_dqn, trainer

import hotloop as hl
from hotloop.testing import check_agent
from hotloop.testing.agreement import count_graphs, graphs_for

ACTIONS = Dict(mixed=MIXED_ACTIONS, unbounded=Box(-np.inf, np.inf, (2,)))
MASKED = partial(Anything, pay=lambda obs, action: action, masked=True)
CASES = {
    "bc": (partial(Anything, action_space=ACTIONS), small_bc(frame_stack=2)),
    "bc-images": (partial(Anything, NESTED), small_bc(batch_size=2)),
    "dqn": (MASKED, small_dqn(quantiles=3, online_cql_weight=0.5, learning_starts=4)),
}


def demonstrations(name, episodes=2):
    return random_play(partial(CASES[name][0], masked=False), episodes)


def trained(name, **options):
    validation = None if name == "dqn" else demonstrations(name, 1)
    run = trainer(*CASES[name], dataset=demonstrations(name), validation=validation, log_every=4, **options)
    row = run.pretrain(12)
    if name == "dqn":
        run.train(32)
    return run, row | {"updates_per_second": 0}


@pytest.mark.parametrize("name", CASES)
def test_captured_equals_eager(device, as_on_card, name):
    (eager, expected), (captured, row) = (
        trained(name, device=device, capture=capture, deterministic=True) for capture in (False, graphs_for(device))
    )
    assert count_graphs(captured) >= 1 and row == expected
    assert_same(captured.agent.state_dict(), eager.agent.state_dict())
    assert_same(captured.evaluate(2).returns, eager.evaluate(2).returns)


def test_a_validated_run_resumes_on_the_cpu_with_its_best_policy(device, tmp_path):
    run, _ = trained("bc", device=device)
    run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, CASES["bc"][0], device="cpu", pretrain_updates=16)
    assert_same(resumed.best_policy().controller.state_dict(), run.best_policy().controller.state_dict())
    assert resumed._validation.loss() == pytest.approx(run._validation.loss(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bc", pytest.param("dqn", marks=pytest.mark.exhaustive)])
def test_compiled_is_close_to_eager(device, name):
    (_, expected), (_, row) = (trained(name, device=device, compile=compiled) for compiled in (False, True))
    assert row == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("name", ["bc", "dqn"])
def test_the_checks_pass(name):
    env, algorithm = CASES[name]
    check_agent(algorithm, env, steps=32, dataset=demonstrations(name))
