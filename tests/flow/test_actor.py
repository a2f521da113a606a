import math

import pytest
import torch
from gaussians import DEVIATION, MEAN, Gaussian, seeded, states
from pytest import approx
from torch.nn import functional

from hotloop.errors import FieldError, SettingError
from hotloop.flow import FlowMapActor, curriculum, diagonal_batch, diagonal_loss, distillation_loss, esd_batch
from hotloop.flow.actor import derivative, gelu, transport
from hotloop.flow.batches import masked_mse, student_and_teacher, trust_region_shift
from hotloop.nets import EnsembleMLP

ROWS = 200_000
TEACHERS = ("eulerian", "lagrangian", "progressive")


def jump(flow, obs, x, r, t):
    """Where `x` at time r is at time t."""
    return x + (t - r) * flow(obs, x, r, t)


def gaussian_actions(rows=ROWS):
    return MEAN + DEVIATION * torch.randn(rows, 1, dtype=torch.float64, generator=seeded(1))


def test_the_fixture_has_its_published_values():
    flow, x = Gaussian(), torch.tensor([[0.7]], dtype=torch.float64)
    assert flow(None, x, 0.25, 0.75).item() == approx(-0.2090637770)
    assert jump(flow, None, x, 0.25, 0.75).item() == approx(0.5954681115)
    assert flow(None, x, 0.25, 0.25).item() == approx(-0.4432432432)
    assert [transport(flow, None, x, steps).item() for steps in (1, 2, 7)] == approx([0.65] * 3)
    assert transport(flow, None, x, 1, euler=True).item() == approx(MEAN)
    assert transport(flow, None, x, 500, euler=True).item() == approx(0.65, abs=2e-3)


def test_the_published_networks_have_their_sizes_and_start_xavier():
    actor, critics = FlowMapActor(4, 10), EnsembleMLP(2, 14, (512,) * 4, 1, layer_norm=True)
    assert [sum(p.numel() for p in network.parameters()) for network in (actor, critics)] == [866_314, 2 * 800_257]
    for weight, bias in ((actor.net.weight1, actor.net.bias1), (critics.weight1, critics.bias1)):
        assert weight.abs().max().item() == approx(math.sqrt(6 / 1024), rel=1e-3) and not bias.any()
    assert actor.frequencies.tolist() == approx([10_000 ** (-j / 31) for j in range(32)], rel=1e-5)


def test_an_ensemble_equals_its_members_one_by_one():
    ensemble, x = EnsembleMLP(3, 4, (8,), 2, activation=gelu, layer_norm=True), torch.randn(5, 4, generator=seeded())
    for parameter in ensemble.parameters():
        parameter.data.normal_(generator=seeded(parameter.numel()))
    for member, found in enumerate(ensemble(x)):
        w0, b0, gain, shift, w1, b1 = (p[member] for p in ensemble.parameters())
        hidden = functional.layer_norm(gelu(x @ w0 + b0), (8,), gain[0], shift[0], 1e-6)
        torch.testing.assert_close(found, hidden @ w1 + b1)


def test_the_quick_gelu_is_the_tanh_form():
    x = torch.linspace(-30, 30, 2**15)
    torch.testing.assert_close(gelu(x), functional.gelu(x, approximate="tanh"))


def test_a_time_may_be_a_number_or_one_for_each_row():
    actor, obs, x = FlowMapActor(3, 2, hidden=(8,)), torch.ones(4, 3), torch.ones(4, 2)
    for t in (torch.full((4,), 0.5), torch.full((4, 1), 0.5), torch.tensor(0.5)):
        torch.testing.assert_close(actor(obs, x, 0, t), actor(obs, x, 0.0, 0.5))
    with pytest.raises(FieldError, match=r"obs \[rows, 3\]"):
        actor(x, x, 0, 1)


def test_sampling_clips_only_the_end_point():
    actor, obs = FlowMapActor(1, 2, hidden=(8,)), torch.ones(100, 1)
    noise = torch.randn(100, 2, generator=seeded())
    halfway = jump(actor, obs, noise, 0, 0.5)
    assert halfway.abs().max() > 1
    torch.testing.assert_close(actor.sample(obs, 2, generator=seeded()), jump(actor, obs, halfway, 0.5, 1).clamp(-1, 1))


def test_a_diagonal_batch_is_conditional_flow_matching():
    action = gaussian_actions()
    batch = diagonal_batch(states(ROWS), action, generator=seeded())
    noise = action - batch.target
    assert torch.equal(batch.r, batch.t) and 0 <= batch.t.min() <= batch.t.max() < 1
    torch.testing.assert_close(batch.x, (1 - batch.t) * noise + batch.t * action)
    assert [batch.t.mean(), batch.t.var(), noise.mean(), noise.var()] == approx([1 / 2, 1 / 12, 0, 1], abs=0.01)
    assert diagonal_loss(Gaussian(), batch) == approx(math.pi * DEVIATION / 2, abs=0.01)


@pytest.mark.parametrize("progress", [0.0, 0.4, 1.0])
def test_esd_times_follow_the_curriculum(progress):
    action = gaussian_actions()
    _, x, r, t, velocity, split = esd_batch(states(ROWS), action, progress, generator=seeded())
    assert ((r >= 0) & (r <= t) & (t <= 1)).all()
    assert [(t - r).mean(), r.mean(), split.mean()] == approx([progress / 3, 1 / 2 - progress / 6, 0.5], abs=0.003)
    torch.testing.assert_close(x, action - (1 - r) * velocity)
    if progress == 0:
        assert torch.equal(r, t) and r.var() == approx(1 / 24, abs=0.001)
    if progress == 1:
        assert (t - r > 0.9).double().mean() == approx(0.01, abs=0.001)


def test_the_curriculum_rises_between_its_two_ends():
    assert [curriculum(k, 100, 500) for k in (0, 100, 200, 500, 900)] == [0, 0, 0.25, 1, 1]
    assert curriculum(1, 0, 0) == 1


def test_the_true_flow_map_satisfies_every_teacher():
    flow, batch = Gaussian(), esd_batch(states(ROWS), gaussian_actions(), 1.0, generator=seeded())
    assert distillation_loss(flow, batch, "lagrangian") < 1e-24 > distillation_loss(flow, batch, "progressive")
    assert distillation_loss(flow, batch._replace(velocity=flow(None, batch.x, batch.r, batch.r))) < 1e-24
    residual = torch.sub(*student_and_teacher(flow, batch, "eulerian"))
    assert abs(residual.mean()) < 0.005 and residual.std() > 0.5


@pytest.mark.parametrize("teacher", TEACHERS)
@pytest.mark.parametrize("time_features", [0, 8])
def test_the_hand_carried_tangent_equals_torchs_forward_mode(teacher, time_features):
    actor = FlowMapActor(2, 3, hidden=(16, 16), time_features=time_features).double()
    obs, action = torch.randn(32, 5, dtype=torch.float64, generator=seeded()).split([2, 3], 1)
    batch = esd_batch(obs, action, 1.0, generator=seeded())
    losses = [distillation_loss(flow, batch, teacher) for flow in (actor, actor.forward)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(actor.parameters())) for loss in losses))
    student, target = student_and_teacher(actor, batch, teacher)
    assert student.requires_grad and not target.requires_grad


def test_the_lagrangian_student_is_the_jumps_speed():
    actor, step = FlowMapActor(0, 1, hidden=(16,)).double(), 1e-6
    obs, x, r, t, _, _ = esd_batch(states(8), gaussian_actions(8), 1.0, generator=seeded())
    u, change = derivative(actor, obs, x, r, t, None)
    speed = (jump(actor, obs, x, r, t + step) - jump(actor, obs, x, r, t - step)) / (2 * step)
    torch.testing.assert_close(u + (t - r) * change, speed)


def test_masked_steps_count_as_zero_and_stay_in_the_divisor():
    error = torch.tensor([[1.0, 1.0, 2.0, 2.0, math.nan, math.nan]])
    assert masked_mse(error, torch.tensor([[True, True, False]])) == approx(10 / 6)


def test_the_trust_region():
    slope, q = torch.tensor([[3.0, 4.0], [300.0, 400.0], [0.0, 0.0]]), torch.tensor([[0.0, 1, 2], [0.0, -1, -2]])
    assert trust_region_shift(slope, q, 0.5, 0).flatten().tolist() == approx([0.3, 0.4, 0.3, 0.4, 0, 0])
    assert trust_region_shift(slope, q, 0.5, 0, "none")[0].tolist() == [1.5, 2]
    assert trust_region_shift(slope, q, 0.5, 0, "batch").norm(dim=1).tolist() == approx([1.5 / 101, 150 / 101, 0])
    radii = trust_region_shift(torch.ones(3, 2), q, 1, 0.3).norm(dim=1)
    assert radii.tolist() == approx([1, 0.769231, 0.625], abs=1e-6)


def test_bad_batches_are_refused():
    with pytest.raises(FieldError, match="3 observations and 2 actions"):
        diagonal_batch(torch.zeros(3, 1), torch.zeros(2, 1))
    with pytest.raises(FieldError, match="floats"):
        esd_batch(torch.zeros(3, 1), torch.zeros(3), 1.0)
    with pytest.raises(SettingError, match="progress"):
        esd_batch(torch.zeros(3, 1), torch.zeros(3, 1), 100)
    with pytest.raises(SettingError, match="eulerian"):
        distillation_loss(Gaussian(), esd_batch(torch.zeros(3, 1), torch.zeros(3, 1), 1), "euler")
