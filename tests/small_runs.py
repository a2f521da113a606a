"""A short run of each agent, with a task on the device and with one on the host."""

from functools import partial

import pytest
from toys import (
    NESTED,
    Anything,
    assert_same,
    gradient_error,
    random_play,
    small_dqn,
    small_fmq,
    small_mpc,
    small_ppo,
    small_sac,
    trainer,
)

import hotloop as hl
from hotloop.testing.agreement import count_graphs, graphs_for

GRADIENT_TOLERANCE = 1e-3
CASES = {
    "dqn": ("hotloop/CartPole-v1", small_dqn(lr=1e-4, target_interval=1000)),
    "dqn-host": (partial(Anything, masked=True), small_dqn(lr=1e-4, frame_stack=2, quantiles=3)),
    "ppo": ("hotloop/Pendulum-v1", small_ppo(lr=1e-4)),
    "ppo-host": (partial(Anything, NESTED, pay=lambda obs, action: action), small_ppo(lr=1e-4, recurrent=True)),
    "sac": ("hotloop/Pendulum-v1", small_sac(lr=1e-4, updates_per_step=0.25)),
    "flash": ("hotloop/Pendulum-v1", small_sac(lr=1e-4, updates_per_step=0.25, recipe="flash")),
    "fmq": ("hotloop/Pendulum-v1", small_fmq(lr=1e-4, chunk=2, updates_per_step=0.1)),
    "mpc": ("hotloop/Pendulum-v1", small_mpc(lr=1e-4)),
}


def trained(name, device, steps=128, **options):
    dataset = random_play() if name == "fmq" else None
    run = trainer(*CASES[name], dataset=dataset, num_envs=4, total_steps=256, device=device, **options)
    if dataset:
        run.pretrain(6)
    run.train(steps)
    return run


def weights(run):
    return run.policy.controller.state_dict()


def assert_compiled_agrees_with_eager(name, device, folder, capture=None):
    capture = graphs_for(device) if capture is None else capture
    rows = {"eager": {}, "fused": {}}
    eager = trained(name, device, 160, on_log=rows["eager"].update, capture=False)
    fused = trained(name, device, 160, on_log=rows["fused"].update, capture=capture, compile=True)
    assert not capture or count_graphs(fused) >= 2
    assert gradient_error(fused, eager) < GRADIENT_TOLERANCE
    assert_same(weights(fused), weights(eager), 2e-5)  # a fifth of one step
    expected = {name: value for name, value in rows["eager"].items() if not name.endswith("per_second")}
    assert {name: rows["fused"][name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5, nan_ok=True)
    if not name.endswith("host"):
        fused.save(folder)
        resumed = hl.Trainer.load(folder, device=device, compile=False)
        resumed.train(), fused.train()
        assert gradient_error(resumed, fused) < GRADIENT_TOLERANCE
