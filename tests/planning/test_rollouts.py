import math

import pytest
import torch

from hotloop.errors import PlanningError
from hotloop.planning import CEM, RandomShooting


def ends_or_goes_on(after_the_end):
    """A first action above 4 pays 2 and terminates. Any other pays 1, as does every later step."""

    def model(state, action):
        time, has_ended = state[:, 0], state[:, 1] > 0
        ends = (time == 0) & (action[:, 0] > 4)
        reward = torch.where(has_ended, after_the_end, 1.0 + ends)
        continuing = torch.where(has_ended, after_the_end / 50, 1.0 * ~ends)
        return torch.stack([time + 1, 1.0 * (ends | has_ended)], 1), reward, continuing

    return model


@pytest.mark.parametrize("after_the_end", [50.0, math.nan, math.inf])
def test_the_terminating_reward_counts_and_nothing_after_it(after_the_end):
    planner, start = CEM(ends_or_goes_on(after_the_end), 2, 6, 3, seed=0), torch.zeros(1, 2)
    assert planner.score(start, [[[[5.0]] * 3, [[3.0]] * 3]]).tolist() == [[2, 3]]
    assert 2 <= planner.plan(start) <= 4


def test_the_score_is_the_expected_return_of_episodes_that_end_by_chance():
    generator = torch.Generator().manual_seed(0)
    chances = {"known": lambda p: p, "tossed": lambda p: torch.rand(p.shape, generator=generator) < p}
    states, plans = torch.tensor([[0.5], [0.9]]), torch.ones(2, 1, 4, 1)
    expected = [sum((0.8 * p) ** step for step in range(4)) for p in (0.5, 0.9)]
    for name, rollouts, tolerance in (("known", 1, 1e-6), ("tossed", 20_000, 0.02)):

        def model(state, action, chance=chances[name]):
            return state, action[:, 0], chance(state[:, 0])

        scores = CEM(model, -1, 1, 4, gamma=0.8, rollouts=rollouts).score(states, plans)
        assert scores[:, 0].tolist() == pytest.approx(expected, abs=tolerance)


def test_a_nan_chance_is_not_taken_for_an_end():
    planner = CEM(lambda state, action: (state, action[:, 0], state[:, 0]), -1, 1, 2)
    assert planner.score([[math.nan]], torch.ones(1, 1, 2, 1)).isnan()


def test_a_row_is_one_rollout_throughout_and_blocks_of_rows_are_averaged():
    def two_members(state, action):
        gain = torch.tensor([1.0, 3.0]).repeat_interleave(len(state) // 2)[:, None]
        return state * gain, (state * action)[:, 0], None

    plans = torch.tensor([[[1.0], [1.0], [1.0]], [[0.0], [0.0], [1.0]]]).expand(2, -1, -1, -1)
    scores = CEM(two_members, -1, 1, 3, rollouts=2).score([[1.0], [10.0]], plans)
    assert scores.tolist() == [[(3 + 13) / 2, (1 + 9) / 2], [80, 50]]


@pytest.mark.parametrize("planner", [lambda m: CEM(m, -1, 1, 2), lambda m: RandomShooting(m, 2, 2)])
@pytest.mark.parametrize(
    ("model", "found"),
    [
        (lambda s, a: (s, s[:, :1], None), r"\(100, 3\), \(100, 1\), NoneType"),
        (lambda s, a: (s[:, :1], s[:, 0], None), r"\(100, 1\), \(100,\)"),
        (lambda s, a: (s, s[:, 0], s), r"\(100, 3\), \(100,\), \(100, 3\)"),
        (lambda s, a: (s, s[:, 0], 1.0), ".*float"),
        (lambda s, a: (s.numpy(), s[:, 0], None), "ndarray"),
        (lambda s, a: (s, s[:, 0]), r"\(100, 3\), \(100,\)\."),
        (lambda s, a: s, r"\(100, 3\)\."),
    ],
)
def test_a_model_of_the_wrong_shapes_is_refused(planner, model, found):
    with pytest.raises(PlanningError, match=rf"returned {found}.*next_state \(100, 3\), reward \(100,\)"):
        planner(model).plan(torch.zeros(1, 3))
