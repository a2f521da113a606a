"""How a tape is sorted into stretches, and each graph's budget of launches on a card."""

import random

import pytest
import torch
from toys import random_play

import hotloop as hl
from hotloop.graphs import inductor
from hotloop.graphs.compiled import Compiled
from hotloop.graphs.guard import opaque
from hotloop.graphs.stretches import stretches
from hotloop.graphs.tape import Tracer
from hotloop.testing import count_launches

CARTPOLE, PENDULUM = "hotloop/CartPole-v1", "hotloop/Pendulum-v1"
RUNS = {
    "dqn": (hl.DQN(learning_starts=8, target_interval=2), CARTPOLE, 24),
    "dqn-uniform": (hl.DQN(learning_starts=8, prioritized=False, double=False, dueling=False), CARTPOLE, 24),
    "ppo": (hl.PPO(rollout_steps=16), CARTPOLE, 128),
    "sac": (hl.SAC(learning_starts=8), PENDULUM, 12),
    "fmq": (hl.FMQ(learning_starts=8), PENDULUM, 16),
    "mpc": (hl.MPC(learning_starts=8), PENDULUM, 12),
}
# Each graph's most launches: uncompiled, and compiled.
BUDGETS = {
    "dqn": {"whole_step": (83, 14), "update": (66, 17), "sync_target": (1, 1)},
    "dqn-uniform": {"whole_step": (79, 13), "update": (46, 15)},
    "ppo": {"whole_step": (94, 14), "prepare": (175, 10), "shuffle": (11, 3), "update": (82, 12)},
    "sac": {"whole_step": (168, 15), "update": (131, 32), "update_critics": (65, 19)},
    "fmq": {"whole_step": (135, 23), "offline_update": (183, 47), "online_update": (197, 34)},
    "mpc": {"whole_step": (906, 409), "fit_model": (266, 25)},
}


@opaque
def add_into(target, source):
    target.numpy()[:] += source.numpy()


def test_work_that_can_wait_joins_the_stretch_that_needs_it():
    x, first, second = torch.zeros(3, 4).unbind()[0], torch.zeros(4), torch.zeros(4)
    with (tracer := Tracer("step")).watching():
        scale = torch.full((4,), 2.0, device="cpu")
        add_into(first, x + 1)
        add_into(second, x + 2)
        (first * second).mul_(scale)
    found = [
        [[each.function.__name__.partition(".")[0] for each in part] for part in x] for x in stretches(tracer.tape)
    ]
    assert found == [[["add", "add"], ["add_into", "add_into"]], [["full", "mul", "mul_"], []]]


@pytest.mark.parametrize("seed", range(20))
def test_sorting_never_changes_what_a_step_computes(seed, as_on_card, monkeypatch):
    monkeypatch.setattr(inductor, "compile_fx", lambda graph, *_: graph)

    def step(state):
        rng, values = random.Random(seed), list(state)
        for _ in range(30):
            a, b = rng.sample(values, 2)
            work = rng.choice(
                [
                    lambda a, b: (a - b).sin(),
                    lambda a, b: a.mean() + b.cos(),
                    lambda a, b: a.mul_(0.5).view(2, 2).T.reshape(4),
                    lambda a, b: (a[:2].copy_(b[2:]), a.clone())[1],
                    lambda a, b: (add_into(a, b), a.new_ones(4))[1],
                ]
            )
            values.append(work(a, b))
        return values[-3:]

    torch.manual_seed(seed)
    plain = [torch.randn(4) for _ in range(3)]
    state, compiled = [x.clone() for x in plain], Compiled(step, fixed_inputs=True)
    for _ in range(3):
        torch.testing.assert_close((compiled(state), state), (step(plain), plain))


def cases():
    for name in RUNS:
        yield name, False
        yield pytest.param(name, True, marks=pytest.mark.slow if name in ("dqn", "ppo") else pytest.mark.exhaustive)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="each version of torch has counts of its own")
@pytest.mark.parametrize(("name", "compiled"), list(cases()))
def test_every_graph_keeps_to_its_budget(name, compiled):
    pytest.importorskip("triton")
    found = count_launches(*RUNS[name], compile=compiled, dataset=random_play() if name == "fmq" else None)
    found = {graph.partition(".")[2]: count for graph, count in found.items()}
    budgets = {graph: pair[compiled] for graph, pair in BUDGETS[name].items()}
    assert found.keys() == budgets.keys()
    assert {graph: count for graph, count in found.items() if not 0 < count <= budgets[graph]} == {}
