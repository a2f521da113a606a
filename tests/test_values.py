import math

import pytest
import torch
from pytest import approx

import hotloop as hl
from hotloop.errors import PlanningError
from hotloop.values import (
    LogSumExpGrad,
    effective_sample_size,
    log_mean_exp,
    soft_value,
    softmax_grad_aggregate,
    softmax_weights,
)

INF, NAN = math.inf, math.nan
REWARDS, GRADS = [0.1, 0.5, 0.2], [[1.0, 0.0], [0.0, 1.0], [0.5, 0.5]]


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_the_worked_example():
    assert log_mean_exp([0, 1]) == approx(0.6201, abs=1e-4)
    assert log_mean_exp(REWARDS) == approx(0.2815, abs=1e-4)
    assert softmax_weights(REWARDS).tolist() == approx([0.2780, 0.4147, 0.3072], abs=1e-4)
    assert softmax_grad_aggregate(REWARDS, GRADS).tolist() == approx([0.43163396, 0.56836604])
    stream = LogSumExpGrad()
    for reward, grad in zip(REWARDS, GRADS, strict=True):
        stream.accumulate(reward, grad)
    assert [stream.log_sum_exp, stream.log_mean_exp] == approx([1.38009895, 1.38009895 - math.log(3)])
    assert stream.grad.tolist() == approx([0.43163396, 0.56836604])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_shifts_bounds_and_gradients_along_any_axis(dim):
    x = (3 * randn(4, 5, 6)).requires_grad_()
    value, top = log_mean_exp(x, dim), x.amax(dim)
    torch.testing.assert_close(log_mean_exp(x + 1e4, dim), value + 1e4)
    assert (torch.maximum(x.mean(dim), top - math.log(x.shape[dim])) <= value).all() and (value <= top).all()
    torch.testing.assert_close(torch.autograd.grad(value.sum(), x)[0], softmax_weights(x, dim))
    torch.testing.assert_close(effective_sample_size(x, dim), 1 / x.softmax(dim).square().sum(dim))
    torch.testing.assert_close(soft_value(x, 0.7, dim), 0.7 * log_mean_exp(x / 0.7, dim))


def test_few_particles_underestimate_by_a_known_amount():
    assert 0.125 - log_mean_exp(0.5 * randn(100_000, 16)).mean() == approx(0.009, abs=0.0015)


def test_the_extremes():
    x = torch.tensor([[0, -INF], [-INF, -INF], [INF, 3], [NAN, 0], [3e38, -3e38]], requires_grad=True)
    expected = [-math.log(2), -INF, INF, NAN, 3e38]
    assert log_mean_exp(x).tolist() == approx(expected, nan_ok=True)
    assert soft_value(x, 1.0).tolist() == approx(expected, nan_ok=True)
    assert softmax_weights(x).flatten().tolist() == approx([1, 0, 0, 0, 1, 0, NAN, NAN, 1, 0], nan_ok=True)
    assert effective_sample_size(x[:3]).tolist() == [1, 0, 1]
    assert torch.autograd.grad(log_mean_exp(x[:2]).sum(), x)[0][:2].tolist() == [[1, 0], [0, 0]]
    grads = torch.tensor([[[2.0], [NAN]], [[NAN], [NAN]]])
    assert softmax_grad_aggregate(x[:2], grads).tolist() == [[2], [0]]
    stream = LogSumExpGrad().accumulate(x[:2, 1], grads[:, 1]).accumulate(x[:2, 0], grads[:, 0])
    assert stream.grad.tolist() == [[2], [0]] and stream.log_mean_exp.tolist() == approx(expected[:2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(dtype):
    x = (randn(70_000) + 20).to(dtype)
    assert log_mean_exp(x) == log_mean_exp(x.double()).to(dtype)
    assert effective_sample_size(x * 0) == approx(70_000, rel=1e-4)
    assert softmax_grad_aggregate(x, torch.ones(70_000, 1, dtype=dtype)).item() == 1


def test_the_soft_value_runs_from_the_maximum_to_the_mean():
    q = torch.tensor([1.0, 2.0, 6.0])
    assert [soft_value(q, t).item() for t in (0, 1e-9, 1e9, INF)] == approx([6, 6, 3, 3])
    assert soft_value(q.expand(2, 3), torch.tensor([1e-9, 1e9])).tolist() == approx([6, 3])


@pytest.mark.parametrize("seed", range(5))
def test_any_order_and_grouping_gives_the_batch_result(seed):
    rewards, grads = 30 * randn(3, 20, seed=seed), randn(3, 20, 4, seed=seed + 9)
    groups = randn(20, seed=seed).argsort().tensor_split([1, 2 + seed, 12])
    a, b, c, d = (LogSumExpGrad().accumulate_many(rewards[:, group], grads[:, group]) for group in groups)
    stream = LogSumExpGrad().merge(d.merge(a)).merge(LogSumExpGrad()).merge(b.merge(c))
    torch.testing.assert_close(stream.log_mean_exp, log_mean_exp(rewards))
    torch.testing.assert_close(stream.grad, softmax_grad_aggregate(rewards, grads))
    torch.testing.assert_close(stream.effective_sample_size, effective_sample_size(rewards))


def test_it_can_be_captured(device):
    def summary(rewards, grads):
        stream = LogSumExpGrad().accumulate_many(rewards, grads).accumulate(rewards[:, 0], grads[:, 0])
        return stream.grad, log_mean_exp(rewards), soft_value(rewards, 2.0), effective_sample_size(rewards)

    captured = hl.capture(summary)
    for seed in range(6):
        inputs = randn(3, 5, seed=seed).to(device), randn(3, 5, 2, seed=seed).to(device)
        torch.testing.assert_close(captured(*inputs), summary(*inputs))


def test_bad_input():
    for call in (lambda: log_mean_exp(torch.zeros(2, 0)), lambda: LogSumExpGrad().log_mean_exp):
        with pytest.raises(PlanningError, match="no particles"):
            call()
    with pytest.raises(PlanningError, match="does not match"):
        softmax_grad_aggregate(REWARDS, GRADS[:2])
    with pytest.raises(PlanningError, match="earlier ones"):
        LogSumExpGrad().accumulate(0.0, [1.0]).accumulate(0.0, [1.0, 2.0])
