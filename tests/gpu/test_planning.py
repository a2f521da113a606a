"""The planners captured, and MPC's whole trainer."""

from functools import partial

import pytest
import torch
from gymnasium.spaces import Box
from toys import VECTOR, Anything, Walk, assert_same, savable_cartpole, trainer

import hotloop as hl
from hotloop.planning import CEM, RandomShooting, WorldModel
from hotloop.system.seeds import seeded
from hotloop.testing.agreement import count_graphs, graphs_for

PLANNERS = {
    "cem": partial(CEM, low=[-1, 2], high=[1, 6], population=20, elites=4, iterations=2, warm_start=True),
    "shooting": partial(RandomShooting, actions=2, population=20),
}
SMALL_MPC = hl.MPC(horizon=3, population=8, iterations=2, hidden=(16,), ensemble=2, batch_size=8, learning_starts=20)


def plan_of(name, device):
    with seeded(0):
        model = partial(WorldModel(3, 2, (16,)).to(device), generator=torch.Generator(device).manual_seed(0))
    planner = PLANNERS[name](model, horizon=3, rollouts=2, seed=0)
    return planner, planner.plan_sequence if name == "cem" else planner.values


@pytest.mark.parametrize("name", PLANNERS)
def test_a_captured_plan_equals_the_eager_one(device, name):
    planners, (eager, captured) = zip(plan_of(name, device), plan_of(name, device), strict=True)
    captured = graphs_for(device)(captured)
    for call in range(8):
        if call == 6 and name == "cem":
            for planner in planners:
                planner.reset()
        states = torch.arange(12.0, device=device).view(4, 3) - call
        assert_same(captured(states), eager(states))


@pytest.mark.parametrize("name", PLANNERS)
def test_a_plan_is_one_launch_and_makes_no_host_sync(cuda, name):
    plan, states = hl.capture(plan_of(name, cuda)[0].plan), torch.zeros(4, 3, device=cuda)
    for _ in range(4):
        plan(states)
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            plan(states)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == 1 and "aten::baddbmm" not in names


def test_cem_finds_the_linear_quadratic_gain_and_ranks_nan_last(device):
    def model(state, action):
        reward = -((state + action).square() + action.square())[:, 0]
        return state + action, torch.where(action[:, 0] > 0.5, torch.nan, reward), None

    planner = CEM(model, -1, 1, 3, population=1000, elites=100, iterations=30, tolerance=1e-8, seed=0)
    states = torch.tensor([[1.0], [-0.5]], device=device)
    assert_same(planner.plan(states), -8 / 13 * states, 1e-3)


@pytest.mark.parametrize(
    "env", [partial(Anything, masked=True), partial(Anything, VECTOR, Box(2, 6, (2,)))], ids=["masked", "box"]
)
def test_captured_mpc_equals_eager(device, as_on_card, env):
    runs = [
        trainer(env, SMALL_MPC, num_envs=4, device=device, capture=capture) for capture in (graphs_for(device), False)
    ]
    for run in runs:
        run.train(48)
    assert count_graphs(runs[0]) == 3
    assert_same(*(run.agent.state_dict() for run in runs))


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_a_resumed_mpc_run_equals_the_unbroken_one(device, actions, tmp_path):
    env = (lambda: hl.envs.Pendulum(2, device=device)) if actions == "box" else lambda: savable_cartpole
    run = trainer(env(), SMALL_MPC, num_envs=2, total_steps=50, device=device)
    run.train(34)
    run.save(tmp_path)
    run.train()
    resumed = hl.Trainer.load(tmp_path, env(), device=device, progress=False)
    resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())


def test_mpc_learns_to_walk_to_a_reward_three_steps_away(device):
    settings = hl.MPC(horizon=4, population=32, gamma=0.9, hidden=(32,), ensemble=2, lr=2e-2, updates_per_step=0.5)
    run = trainer(Walk(8, device), settings, device=device)
    run.train(600)
    result = run.evaluate(4, env=Walk(4, device))
    assert result.success_rate == 1 and result.lengths.tolist() == [3] * 4
