import math

import pytest
import torch
from torch.distributions import Bernoulli, Normal
from toys import assert_same

import hotloop as hl
from hotloop.errors import PlanningError
from hotloop.planning import WorldModel
from hotloop.planning.world_model import LEAST_DEVIATION, MOST_DEVIATION
from hotloop.system.seeds import seeded


def transitions(rows):
    """Far from unit scale. The second coordinate is noisy, and a fifth of the steps with action > 0 terminate."""
    state, action = 1000 + 100 * torch.randn(rows, 2), torch.rand(rows, 1) * 2 - 1
    change = torch.cat([10 * action + 3, 0.5 * torch.randn(rows, 1)], 1)
    terminated = (action[:, 0] > 0) & (torch.rand(rows) < 0.2)
    return state, action, state[:, 0] / 100, torch.where(terminated[:, None], math.nan, state + change), terminated


def test_it_learns_the_mean_the_noise_the_reward_and_the_chance_of_ending():
    with seeded(0):
        model = WorldModel(2, 1, hidden=(32,), members=2)
        optimizer, (state, _, *outcome) = hl.Adam(model.parameters(), 2e-2), transitions(2000)
        model.standardize(state, *outcome)
        for update in range(400):
            optimizer.lr.fill_(2e-2 * (1 - update / 400))
            optimizer.minimize(model.fit(*transitions(512)).loss.mean())
        optimizer.check()
    state, generator = torch.tensor([1100.0, 950.0]).expand(4000, -1), torch.Generator().manual_seed(0)
    for action, chance in ((-0.6, 1.0), (0.6, 0.8)):
        next_state, reward, continuing = model(state, torch.full((4000, 1), action), generator)
        assert (next_state - state).mean(0).tolist() == pytest.approx([10 * action + 3, 0], abs=0.1)
        assert next_state.std(0).tolist() == pytest.approx([0, 0.5], abs=0.06)
        assert [reward.mean().item(), continuing.mean().item()] == pytest.approx([11, chance], abs=0.06)


def test_the_loss_is_the_negative_log_likelihood():
    model = WorldModel(1, 1, hidden=(), members=1)
    model.network.weight0.data.zero_()
    model.network.bias0.data.copy_(torch.tensor([0.5, -1.0, 0.0, -100.0, 2.0]))
    state, terminated = torch.ones(2, 1), torch.tensor([False, True])
    fit = model.fit(state, state, torch.tensor([-1.0, -1.02]), torch.tensor([[3.0], [math.nan]]), terminated)
    change = Normal(0.5, LEAST_DEVIATION + MOST_DEVIATION / 2).log_prob(torch.tensor(2.0))
    reward = Normal(-1.0, LEAST_DEVIATION).log_prob(torch.tensor([-1.0, -1.02]))
    likelihood = change * ~terminated + reward + Bernoulli(logits=2.0).log_prob(1.0 * ~terminated)
    assert_same(fit.loss, -likelihood - torch.tensor([2, 1]) * math.log(math.tau) / 2, 1e-4)
    assert fit.error.tolist() == pytest.approx([1.5**2 / 2, 0.02**2], rel=1e-3)


@pytest.mark.parametrize(("rows", "members"), [(6, [0, 0, 1, 1, 2, 2]), (5, [0, 0, 1, 1, 2]), (1, [0])])
def test_members_take_consecutive_blocks_of_rows(rows, members):
    model = WorldModel(1, 1, members=3)
    model.network.bias2.data[:, 0, 1] = torch.arange(3.0)  # each member's reward at the origin is its number
    assert model(torch.zeros(rows, 1), torch.zeros(rows, 1))[1].tolist() == members


def test_the_wrong_sizes_are_refused():
    with pytest.raises(PlanningError, match=r"actions \[rows, 2\], not \(5, 3\) and \(5, 1\)"):
        WorldModel(3, 2)(torch.zeros(5, 3), torch.zeros(5, 1))
