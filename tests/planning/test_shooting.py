import math

import pytest
import torch

from hotloop.errors import PlanningError, SettingError
from hotloop.planning import RandomShooting

START = torch.zeros(1, 1)


def safe_or_skilled(state, action):
    """First action 0 pays 0.6 whatever follows. First action 1 pays 1 if it is followed by another 1."""
    at_start, took_one = state[:, 0] == 0, state[:, 0] == 2
    return 1 + action[:, 1:], 0.6 * at_start * action[:, 0] + took_one * action[:, 1], None


def pays_the_state(state, action):
    """The state lists what each action pays now. Later steps pay nothing."""
    return torch.zeros_like(state), torch.where(action > 0, state, 0).sum(1), None


@pytest.mark.parametrize(("rule", "values", "choice"), [("mean", [0.6, 0.5], 0), ("max", [0.6, 1.0], 1)])
def test_the_mean_values_a_random_continuation_and_the_max_the_best(rule, values, choice):
    planner = RandomShooting(safe_or_skilled, 2, 2, population=4000, rule=rule, seed=0)
    assert planner.values(START)[0].tolist() == pytest.approx(values, abs=0.03)
    assert planner.plan(START).tolist() == [choice]


def test_luck_in_the_continuation_cancels_out():
    def model(time, action):  # the first action matters a thousandth as much as the later ones
        return time + 1, action[:, 1] * torch.where(time[:, 0] == 0, 1e-3, 1.0), None

    assert RandomShooting(model, 2, 10, population=10, seed=0).plan(torch.zeros(50, 1)).all()


def test_only_legal_first_actions_are_tried():
    states, legal = torch.tensor([[-1.0, -2.0, -3.0]] * 3), [[1, 1, 1], [0, 1, 1], [0, 0, 1]]
    planner = RandomShooting(pays_the_state, 3, 2, population=3, seed=0)
    assert planner.values(states, legal).tolist() == [[-1, -2, -3], [-math.inf, -2, -3], [-math.inf, -math.inf, -3]]
    assert planner.plan(states, legal).tolist() == [0, 1, 2]


def test_actions_that_are_never_drawn_are_skipped_and_any_may_be_drawn():
    planner = RandomShooting(pays_the_state, 20, 50, population=1, seed=0)  # 20 ** 50 plans cannot be listed
    values = planner.values(-torch.ones(400, 20))
    assert ((values == -1).sum(1) == 1).all() and len(values.argmax(1).unique()) == 20


@pytest.mark.parametrize("rule", ["mean", "max"])
def test_nan_scores_rank_last_but_above_illegal_actions(rule):
    states = torch.tensor([[math.nan, -1e6, math.nan], [5.0, math.nan, math.nan], [math.nan, 0.0, -1.0]])
    legal = [[1, 1, 1], [0, 0, 1], [1, 1, 1]]
    assert RandomShooting(pays_the_state, 3, 2, rule=rule, seed=0).plan(states, legal).tolist() == [1, 2, 1]


def test_bad_input_is_refused():
    for settings in ({"rule": "median"}, {"actions": 0}, {"population": 0}):
        with pytest.raises(SettingError, match=next(iter(settings))):
            RandomShooting(**{"model": safe_or_skilled, "actions": 2, "horizon": 2} | settings)
    for legal, message in (([1, 1], r"need \(1, 2\)"), ([[0, 0]], "no legal action")):
        with pytest.raises(PlanningError, match=message):
            RandomShooting(safe_or_skilled, 2, 2).plan(START, legal)
