import math

import pytest
import torch
from toys import assert_same

from hotloop import losses
from hotloop.errors import FieldError


def test_the_target_never_reads_a_terminal_value():
    reward, discount = torch.tensor([1.0, 2.0]), torch.tensor([0.5, 0.0])
    assert losses.td_target(reward, discount, torch.tensor([4.0, math.nan])).tolist() == [3, 2]
    assert losses.td_target(reward, discount, torch.tensor([[4.0, 6.0], [math.inf, 0]])).tolist() == [[3, 4], [2, 2]]


def test_the_loss_is_squared_or_hubers_for_each_member():
    predicted, target = torch.tensor([[0.5, 3.0], [0.0, 0.0]]), torch.zeros(2)
    assert losses.td_loss(predicted, target).tolist() == [[0.25, 9], [0, 0]]
    assert losses.td_loss(predicted[0], target, huber_delta=1).tolist() == [0.125, 2.5]


@pytest.mark.parametrize(("discount", "projected"), [(0.5, [0, 0.45, 0.55]), (0.0, [0, 0.5, 0.5])])
def test_a_distribution_is_moved_one_step_back_onto_its_atoms(discount, projected):
    values = losses.td_target(torch.tensor([0.5]), torch.tensor([discount]), torch.tensor([[-1.0, 0, 1]]))
    assert_same(
        losses.project_distribution(values, torch.tensor([[0.2, 0.5, 0.3]]), -1, 1), torch.tensor([projected]), 1e-6
    )


def test_projecting_keeps_the_mass_and_the_mean_and_passes_a_nan_on():
    torch.manual_seed(0)
    values, masses = 3 * torch.randn(50, 11), torch.rand(50, 11).softmax(1)
    projected = losses.project_distribution(values, masses, -5, 5)
    assert_same(projected.sum(1), torch.ones(50), 1e-6)
    assert_same(projected @ torch.linspace(-5, 5, 11), (masses * values.clamp(-5, 5)).sum(1), 1e-5)
    assert losses.project_distribution(values * math.nan, masses, -5, 5).isnan().any(1).all()


def test_the_squashed_density_equals_torchs_and_stays_finite_far_out():
    one = torch.full((1, 1), 0.5)
    assert losses.squashed_gaussian_log_prob(one, one, 0 * one).item() == pytest.approx(-0.8037, abs=1e-4)
    torch.manual_seed(0)
    mean, noise, log_std = 0.5 * torch.randn(3, 20, 4, dtype=torch.float64)
    draw, kinds = mean + noise * log_std.exp(), torch.distributions
    theirs = kinds.TransformedDistribution(kinds.Normal(mean, log_std.exp()), kinds.TanhTransform())
    assert_same(losses.squashed_gaussian_log_prob(draw, noise, log_std), theirs.log_prob(draw.tanh()).sum(1), 1e-8)
    assert losses.squashed_gaussian_log_prob(100 * one, one, one).isfinite()


ROW, COLUMN = torch.zeros(4), torch.zeros(4, 1)


@pytest.mark.parametrize(
    ("function", "arguments", "culprit"),
    [
        (losses.td_target, (COLUMN, ROW, ROW), "reward"),
        (losses.td_target, (ROW, ROW, ROW[None]), "next_value"),
        (losses.td_loss, (COLUMN, ROW), "predicted"),
        (losses.td_loss, (ROW, COLUMN), "target"),
        (losses.quantile_loss, (COLUMN, ROW), "target"),
        (losses.clipped_surrogate, (ROW, COLUMN, 0.2), "advantage"),
        (losses.squashed_gaussian_log_prob, (COLUMN, COLUMN, ROW), "log_std"),
        (losses.project_distribution, (COLUMN, ROW, 0, 1), "masses"),
        (lambda *x: losses.generalized_advantages(*x, gamma=1, lam=1), (ROW, COLUMN, ROW, ROW, ROW), "value"),
    ],
)
def test_a_shape_that_would_broadcast_is_refused(function, arguments, culprit):
    with pytest.raises(FieldError, match=f", {culprit} has shape"):
        function(*arguments)
