"""FMQ in both phases, and the searches."""

from functools import partial

import pytest
import torch
from gaussians import Gaussian, linear_reward
from gymnasium.spaces import Box
from toys import NESTED, Anything, assert_same, random_play, small_fmq, small_imitation, trainer

import hotloop as hl
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided, Softmax
from hotloop.testing import check_agent
from hotloop.testing.agreement import count_graphs, graphs_for

ENV = "hotloop/Pendulum-v1"
CASES = {
    "eulerian": small_fmq(learning_starts=0),
    "lagrangian": small_fmq(teacher="lagrangian", chunk=3, time_features=4, soft_temperature=1.0, anchor_tau=0.1),
    "progressive": small_fmq(teacher="progressive", diagonal_weight=1.0, distillation_weight=1.0),
    "imitation": small_imitation(critics=2, learning_starts=0),
    "imitation without trials": small_imitation(critics=2, learning_starts=0, trials=False),
}


@pytest.fixture(scope="module")
def build():
    return partial(trainer, ENV, dataset=random_play(), pretrain_updates=12, total_steps=32, num_envs=2)


@pytest.mark.parametrize("name", CASES)
def test_captured_equals_eager(device, as_on_card, build, name):
    def run(capture):
        run = build(CASES[name], device=device, capture=capture)
        run.pretrain(), run.train()
        assert count_graphs(run) >= 3 or not capture
        return run.agent.state_dict()

    assert_same(run(graphs_for(device)), run(False))


@pytest.mark.parametrize("env", [ENV, "Pendulum-v1"])
def test_a_chunk_is_searched_for_only_when_a_row_needs_one(device, as_on_card, env):
    run = trainer(env, small_fmq(chunk=7, learning_starts=1000), num_envs=2, device=device, capture=graphs_for(device))
    searches, plan = torch.zeros((), device=device), run.agent.controller.plan
    run.agent.controller.plan = lambda *args: (searches.add_(1), plan(*args))[1]
    run.train(2 * 210)
    assert searches == 29 + 2  # the first episode ends 4 steps into its 29th chunk, and the next begins a new one


@pytest.mark.filterwarnings("ignore:encoder_lr=0 freezes")
@pytest.mark.parametrize("changes", [{}, {"encoder_lr": 0}], ids=["learning", "frozen"])
def test_cameras_are_framed_and_encoded_inside_the_graphs(device, as_on_card, changes):
    env = partial(Anything, NESTED, Box(-1, 1, (2,)), lambda obs, action: action[0])
    settings, dataset = small_imitation(critics=2, learning_starts=0, image_size=38, **changes), random_play(env)

    def run(capture):
        run = trainer(env, settings, dataset=dataset, device=device, capture=capture, deterministic=True)
        run.pretrain(6), run.train(12)
        return run.agent.state_dict()

    assert_same(run(graphs_for(device)), run(False))


@pytest.mark.filterwarnings("ignore:.*The step is undone")
def test_trials_are_the_same_captured_eager_and_resumed(device, as_on_card, monkeypatch, tmp_path):
    monkeypatch.setattr("hotloop.agents.fmq.trials.FITTING_UPDATES", 2)
    monkeypatch.setattr(hl.envs.Pendulum, "time_limit", 3)
    settings = small_fmq(learning_starts=0, updates_per_step=0.125)
    options = {"dataset": random_play(), "num_envs": 12, "total_steps": 12 * 30, "device": device}
    captured, eager = (trainer(ENV, settings, capture=x, **options) for x in (graphs_for(device), False))
    eager.train(12 * 10)
    eager.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, device=device, progress=False)
    for run in (captured, eager, resumed):
        run.train()
        assert_same(run.agent.state_dict(), captured.agent.state_dict())
    assert captured.agent.trials.verdicts >= 2


def test_imitation_and_its_practice_keep_the_rules_of_a_graph():
    check_agent(small_imitation(critics=2, learning_starts=0), ENV, steps=10, dataset=random_play())


def test_an_offline_update_is_one_launch(cuda, build):
    run = build(small_fmq(), device=cuda)
    run.pretrain()
    with torch.profiler.profile() as profile:
        run.engine.updater.prepared[run.agent.offline_update][1]()
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == 1 and "aten::addmm" not in names


@pytest.mark.parametrize(("updates", "steps"), [(5, 0), (12, 0), (12, 10), (12, 26)])
def test_a_run_resumes_exactly_in_either_phase_and_between_them(device, build, updates, steps, tmp_path):
    run = build(CASES["lagrangian"], device=device)
    run.pretrain(updates), run.train(steps)
    run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, device=device, progress=False)
    for each in (run, resumed):
        each.pretrain(), each.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())
    assert resumed.updates == run.updates == 24


@pytest.mark.parametrize(
    "search",
    [BestOfN(), Softmax(), BeamSearch(), Guided(steps=3), SMC(steps=2, inner_steps=2)],
    ids=lambda search: type(search).__name__,
)
def test_a_search_can_be_captured(device, search):
    obs, generators = torch.zeros(8, 1, device=device), [torch.Generator(device).manual_seed(0) for _ in range(2)]
    eager, other = (partial(search, Gaussian(2), linear_reward(1), generator=own) for own in generators)
    captured = graphs_for(device)(other)
    for _ in range(6):
        assert_same(captured(obs), eager(obs))
