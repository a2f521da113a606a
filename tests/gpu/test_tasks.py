"""Device-resident tasks, eager and captured."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from toys import assert_same

import hotloop as hl
from hotloop.envs.classic import TASKS
from hotloop.testing.agreement import graphs_for
from hotloop.trees import tree_map

ROWS = 16
every_task = pytest.mark.parametrize("kind", TASKS.values(), ids=lambda kind: kind.__name__)


def started(kind, device, seed=0):
    """A task whose episodes are short enough for every test to cross several ends."""
    task = kind(ROWS, device=device)
    task.time_limit = 5
    task.reset(seed)
    return task


def play(step, task, steps=12):
    task.action_space.seed(0)
    actions = [[torch.as_tensor(task.action_space.sample()) for _ in range(ROWS)] for _ in range(steps)]
    with torch.inference_mode():
        return [tree_map(torch.clone, step(torch.stack(action).to(task.device))) for action in actions]


@every_task
def test_a_captured_step_equals_an_eager_one_across_resets_and_loads(kind, device):
    eager, captured = started(kind, device), started(kind, device)
    step = graphs_for(device)(captured.step)
    assert_same(play(step, captured), play(eager.step, eager))
    assert_same(captured.reset(7), eager.reset(7))
    assert_same(play(step, captured), play(eager.step, eager))

    saved = tree_map(torch.Tensor.cpu, captured.state_dict())  # in mid-episode
    expected = play(step, captured)
    assert captured.load_state_dict(saved)
    assert_same(play(step, captured), expected)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="make_fx in torch 2.11 cannot trace a generator")
@every_task
def test_a_traced_step_equals_an_eager_one(kind, device):
    eager, traced = started(kind, device), started(kind, device)
    step = make_fx(lambda action: traced.step(action))(torch.zeros(ROWS, *kind.action_space.shape, device=device))
    traced.reset(0)
    assert_same(play(step, traced), play(eager.step, eager))


@every_task
def test_a_step_touches_no_cpu_tensor(kind):
    task = started(kind, "meta")
    outcome = hl.capture(task.step)(torch.zeros(ROWS, *kind.action_space.shape, device="meta"))
    assert outcome.obs.shape == (ROWS, *kind.observation_space.shape)


@every_task
def test_cuda_agrees_with_the_cpu_until_the_first_reset(kind, cuda):
    here, there = started(kind, "cpu"), started(kind, cuda)
    assert_same(play(there.step, there, steps=4), play(here.step, here, steps=4), tolerance=1e-4)
