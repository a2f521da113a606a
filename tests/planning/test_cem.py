import math

import numpy as np
import pytest
import torch
from scipy import stats
from toys import assert_same

from hotloop.errors import PlanningError, SettingError
from hotloop.planning import CEM
from hotloop.planning.cem import truncated_normal

ONE = torch.ones(1, 1)
PRECISE = {"population": 1000, "elites": 100, "iterations": 30, "tolerance": 1e-8, "seed": 0}


def linear_quadratic(state, action):
    moved = state + action
    return moved, -(moved.square() + action.square()).sum(1), None


def paying(reward):
    """A model in which nothing moves. Its `actions` are those of every call."""

    def model(state, action):
        model.actions.append(action.clone())
        return state, reward(state, action), None

    model.actions = []
    return model


def test_draws_are_a_truncated_normal_and_not_a_clamped_one():
    draws = truncated_normal(torch.empty(200_000), torch.Generator().manual_seed(0))
    assert draws.var().item() == pytest.approx(0.773741, abs=0.005) and draws.abs().max() <= 2
    assert stats.kstest(draws[:5000].numpy(), stats.truncnorm(-2, 2).cdf).pvalue > 0.01


def test_the_linear_quadratic_plan_and_its_return():
    planner = CEM(linear_quadratic, -1, 1, 3, **PRECISE)
    plan = planner.plan_sequence(ONE)
    assert plan.flatten().tolist() == pytest.approx([-8 / 13, -3 / 13, -1 / 13], abs=1e-4)
    assert planner.score(ONE, plan[:, None]).item() == pytest.approx(-8 / 13, abs=1e-6)


def test_the_discounted_gain_for_a_batch_of_states_in_two_dimensions():
    states = torch.tensor([[1.0, -0.5], [0.0, 0.3], [-1.0, 1.0]], dtype=torch.float64)
    actions = CEM(linear_quadratic, [-1, -1], [1, 1], 3, gamma=0.5, **PRECISE).plan(states)
    assert_same(actions, -23 / 41 * states, 1e-3)


def test_the_defaults_come_within_the_published_tolerance():
    planner = CEM(linear_quadratic, -1, 1, 3, seed=0)
    assert max(abs(planner.plan([[1.0]]).item() + 8 / 13) for _ in range(50)) < 0.04


def test_each_iteration_follows_the_equations():
    """A slow search of one state at a time, with the same draws. Some states converge early, and bounds bite."""
    low, high, goals = np.array([2.0, -10.0]), np.array([6.0, 0.0]), np.array([[4.0, -5], [5.9, -9.9], [3, -1]])
    settings = {"population": 12, "elites": 3, "iterations": 8, "smoothing": 0.3, "tolerance": 0.3}
    model = paying(lambda goal, action: -(action - goal).square().sum(1))
    found = CEM(model, low, high, 2, seed=4, **settings).plan_sequence(torch.tensor(goals))
    rounds = []
    for goal, plan in zip(goals, found, strict=True):
        generator = torch.Generator().manual_seed(4)
        mean, variance = np.tile((low + high) / 2, (2, 1)), np.tile((high - low) ** 2 / 16, (2, 1))
        rounds.append(0)
        while rounds[-1] < 8 and variance.max() > 0.3:
            limited = np.minimum(variance, np.minimum(mean - low, high - mean) ** 2 / 4)
            plans = mean + limited**0.5 * truncated_normal(torch.empty(12, 2, 2).double(), generator).numpy()
            elites = np.array(sorted(plans, key=lambda plan: ((plan - goal) ** 2).sum())[:3])
            mean, variance = 0.3 * mean + 0.7 * elites.mean(0), 0.3 * variance + 0.7 * elites.var(0)
            rounds[-1] += 1
        assert_same(plan.numpy(), mean, 1e-5)
    assert len(set(rounds)) > 1 and max(rounds) < 8


def test_a_narrow_box_stops_after_one_iteration():
    once, ten_times = (CEM(linear_quadratic, -0.01, 0.01, 2, iterations=n, seed=0).plan(ONE) for n in (1, 10))
    assert once == ten_times and once < 0


@pytest.mark.parametrize(("horizon", "least", "most"), [(1, 0.89, 0.99), (4, 0.62, 0.97)])
def test_a_bound_is_approached_but_never_reached(horizon, least, most):
    planner = CEM(paying(lambda state, action: action[:, 0]), -1, 1, horizon, seed=0)
    ends = torch.cat([planner.plan(ONE) for _ in range(15)])
    assert least < ends.median() < most and ends.max() < 1


@pytest.mark.parametrize(("population", "elites"), [(50, 1), (3, 3), (1, 1)])
def test_every_plan_is_finite_and_within_bounds(population, elites):
    model, low, high = paying(lambda state, action: (state * action).sum(1)), [2, 0.1, 7], [6, 0.7, 7]
    planner = CEM(model, low, high, 2, population=population, elites=elites, iterations=100, tolerance=0, seed=0)
    chosen = planner.plan([[1.0] * 3, [-1.0] * 3])
    actions = torch.cat([*model.actions, chosen])
    assert (actions >= torch.tensor(low)).all() and (actions <= torch.tensor(high)).all()


def test_nan_scores_rank_last():
    model = paying(lambda state, action: torch.where(action[:, 0] < 0.3, action[:, 0] - 1e3, math.nan))
    assert 0.2 < CEM(model, -1, 1, 1, seed=0).plan(ONE) < 0.3
    assert CEM(paying(lambda state, action: action[:, 0] * math.nan), 2, 6, 2, seed=0).plan(ONE).isfinite()


def test_a_warm_start_shifts_the_last_plan_and_keeps_it_off_the_bounds():
    def model(time, action):  # the best actions are -0.5, 0.3, 1
        return time + 1, -(action - torch.tensor([-0.5, 0.3, 1.0])[time.long()]).square()[:, 0], None

    planner, states = CEM(model, -1, 1, 3, warm_start=True, **PRECISE), torch.zeros(2, 1)
    planner.plan(states)
    planner.search = CEM(model, -1, 1, 3, smoothing=1.0).search  # from now on a search ends where it starts
    starts = planner.plan_sequence(states, first=[False, True])
    assert_same(starts[:, :, 0], torch.tensor([[0.3, 0.8, 0], [0, 0, 0]]), 1e-2)
    assert not planner.plan_sequence(ONE * 0).any()  # another size of batch has another memory
    planner.reset()
    assert not planner.plan_sequence(states).any()


def test_a_seed_repeats_and_the_global_generator_is_left_alone():
    before, planner = torch.get_rng_state(), CEM(linear_quadratic, -1, 1, 3, seed=1)
    first, second = planner.plan(ONE), planner.plan(ONE)
    assert first == CEM(linear_quadratic, -1, 1, 3, seed=1).plan(ONE) and first != second
    assert before.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"low": [-1, -math.inf]}, "dimension 1 runs from -inf"),
        ({"high": np.finfo(np.float32).max}, "finite bounds"),
        ({"high": torch.tensor([1, math.nan])}, "dimension 1"),
        ({"low": 2}, "low <= high"),
        ({"low": [0, 0], "high": [1, 1, 1]}, "one number per dimension"),
        ({"population": 10, "elites": 11}, "Lower elites or raise population"),
        ({"elites": 0}, "elites must be"),
        ({"horizon": 0}, "horizon must be"),
        ({"rollouts": 0}, "rollouts must be"),
        ({"model": None}, "model must be"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        CEM(**{"model": linear_quadratic, "low": -1, "high": 1, "horizon": 3} | settings)


def test_misshapen_arguments_are_refused():
    planner = CEM(linear_quadratic, -1, 1, 3)
    with pytest.raises(PlanningError, match=r"pass state\[None\]"):
        planner.plan(torch.ones(1))
    with pytest.raises(PlanningError, match="first has shape"):
        planner.plan(ONE, first=[True, True])
    with pytest.raises(PlanningError, match=r"needs \[1, plans, steps, 1\]"):
        planner.score(ONE, torch.zeros(1, 3, 1))
