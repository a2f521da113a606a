import math

import pytest
import torch
from gaussians import DEVIATION, MEAN, Gaussian, TwoModes, linear_reward, seeded, states, width
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop.errors import HotloopWarning, PlanningError, SettingError
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided, Softmax, estimators, glass_value, weighted_value
from hotloop.flow.guidance import systematic_resample
from hotloop.flow.particles import Particles
from hotloop.trees import tree_leaves

POINT = torch.tensor([[0.4]], dtype=torch.float64)
POSTERIOR_DEVIATION = math.sqrt(0.2)


def moments(search, reward=None, count=40_000, clip=True, flow=None):
    actions = search(flow or Gaussian(), reward or linear_reward(2), states(count), generator=seeded(), clip=clip)
    return [actions.mean().item(), actions.std().item()]


def name_of(search):
    return type(search).__name__


def bound(count=1):
    return Particles(Gaussian(), linear_reward(2), states(count), states(count), 1, seeded(), False)


@pytest.mark.parametrize(("n", "clipped", "lead"), [(2, 0.546, 0.564190), (4, 0.746, 1.029375), (32, 0.995, 2.069669)])
def test_best_of_n(n, clipped, lead):
    assert moments(BestOfN(n))[0] == approx(clipped, abs=0.007)
    assert moments(BestOfN(n), clip=False)[0] == approx(MEAN + DEVIATION * lead, abs=0.007)


@pytest.mark.parametrize(
    ("completion", "clipped", "free"), [("jump", [0.276, 0.458], [0.3, 0.5]), ("denoiser", [0.293, 0.291], [0.3, 0.3])]
)
def test_the_beams_two_completions(completion, clipped, free):
    search = BeamSearch(beam=1, branches=1, step=0, completion=completion)
    assert moments(search) == approx(clipped, abs=0.007)
    assert moments(search, clip=False) == approx(free, abs=0.007)


def test_a_beam_without_rounds_is_best_of_n_moved_once():
    assert moments(BeamSearch(rounds=0, step=0)) == moments(BestOfN(4))
    moved, still = (moments(search, clip=False)[0] for search in (BeamSearch(rounds=0), BestOfN(4)))
    assert moved == approx(still + 0.3)


def test_the_beam_takes_twenty_actor_rows_and_keeps_the_best_children():
    rows = []

    class Counting(Gaussian):
        def __call__(self, obs, x, r, t):
            rows.append(len(x))
            return super().__call__(obs, x, r, t)

    assert moments(BeamSearch(step=0), count=1000, flow=Counting())[0] > moments(BestOfN(4))[0] + 0.1
    assert sum(rows) == 20 * 1000


@pytest.mark.parametrize("search", [BestOfN(), Softmax(), BeamSearch(), Guided(), SMC()], ids=name_of)
def test_each_state_gets_its_own_answer_in_any_mode(search):
    signs = torch.tensor([1.0, -1.0]).repeat(50)[:, None]
    with torch.inference_mode():
        actions = search(Gaussian(), lambda obs, action: (obs * action)[:, 0], signs.clone(), generator=seeded())
    assert actions[::2].mean() > 0.55 and actions[1::2].mean() < 0.05 and actions.abs().max() <= 1


@pytest.mark.parametrize("search", [BestOfN(), Softmax(), BeamSearch(step=0), SMC()], ids=name_of)
def test_nan_ranks_last(search):
    def reward(obs, action):
        return torch.where(action[:, 0] > 0.3, math.nan, action[:, 0] / 10)

    assert search(Gaussian(), reward, states(50), generator=seeded()).max() <= 0.3


def test_the_posterior_fixture():
    particles, x = bound(), POINT[None]
    assert particles.score(x, 0.5).item() == approx(-0.8)
    assert particles.logits(particles.finish(x, 0.5, denoise=True)).item() == approx(0.8)
    assert particles.logits(particles.finish(x, 0.5)).item() == approx(1.047, abs=1e-3)


@pytest.mark.parametrize(
    ("steps", "share"), [(1, 0), (2, 0.372678), (4, 0.666654), (8, 0.821855), (16, 0.907238), (64, 0.976012)]
)
def test_glass_with_euler_steps_has_the_exact_mean_and_a_known_share_of_the_deviation(steps, share):
    noise, x = bound().noise(2), POINT.expand(1, 2, 1)
    z = estimators.posterior_sample(bound(), x, 0.5, steps, second_order=False)
    slope = (z.diff(dim=1) / noise.diff(dim=1)).item()
    assert slope / POSTERIOR_DEVIATION == approx(share, abs=1e-6)
    assert (z - slope * noise).flatten().tolist() == approx([0.4, 0.4])


def test_a_transition_has_the_true_moments():
    later = estimators.transition(bound(), POINT.expand(1, 200_000, 1), 0.5, 0.7, 16)
    assert [later.mean(), later.var()] == approx([0.331429, 0.138776], abs=0.003)


@pytest.mark.parametrize(
    ("estimator", "setting"),
    [(glass_value, {}), *((weighted_value, {"noise_ratio": ratio}) for ratio in (4, 20, math.inf))],
)
@pytest.mark.parametrize(
    ("flow", "x", "expected", "particles", "tolerance"),
    [(Gaussian(), 0.4, [1.2, 0.8], 100_000, 0.02), (TwoModes(), 0.1, [0.7378, 1.0062], 10_000, 0.06)],
    ids=["gaussian", "two modes"],
)
def test_the_estimators(estimator, setting, flow, x, expected, particles, tolerance):
    options = {"particles": particles, "group": 30_000, "generator": seeded(), "clip": False}
    estimate = estimator(flow, linear_reward(2), states(1), POINT * 0 + x, 0.5, **setting, **options)
    assert [estimate.value.item(), estimate.grad.item()] == approx(expected, abs=tolerance)


@pytest.mark.parametrize(("t", "size"), [(0.5, 20), (0.75, 7)])
def test_the_effective_sample_size_falls_with_time_and_a_flat_reward_pulls_nowhere(t, size):
    x = t * MEAN + width(t) * torch.randn(300, 25, dtype=torch.float64, generator=seeded(1))
    estimate = weighted_value(Gaussian(25), linear_reward(0), states(300), x, t, noise_ratio=4, generator=seeded())
    assert estimate.effective_sample_size.mean() == approx(size, abs=1)
    assert not estimate.grad.any() and not estimate.value.any()


@pytest.mark.parametrize("estimator", [weighted_value, glass_value])
def test_streaming_never_holds_more_than_a_group(estimator):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
            return result

    with Largest() as largest:
        estimator(Gaussian(), linear_reward(1), states(1), POINT, 0.5, particles=130, group=50, generator=seeded())
    assert largest.size == 50


@pytest.mark.parametrize(("steps", "deviation"), [(8, 0.414785), (16, 0.455683)])
def test_guided_steps_with_the_exact_gradient(steps, deviation, monkeypatch):
    def exact(particles, x, t, groups, noise_ratio):
        return estimators.Estimate(None, x[:, 0] * 0 + 2 * t * DEVIATION**2 / width(t) ** 2, torch.full((len(x),), 9.0))

    monkeypatch.setattr(estimators, "weighted_estimate", exact)
    search = Guided(temperature=1.0, steps=steps, particles=64, euler=True)
    assert moments(search, clip=False) == approx([0.8, deviation], abs=0.007)


@pytest.mark.parametrize(
    "search",
    [
        Softmax(256),
        Guided(),
        Guided(temperature=1.0, estimator="glass", inner_steps=6, particles=8, group=5),
        SMC(temperature=1.0, value_particles=2),
        SMC(temperature=1.0, value_particles=4, threshold=0.5),
    ],
    ids=["softmax", "guided", "glass", "smc", "smc, seldom resampled"],
)
def test_samplers_draw_from_the_tilted_policy(search):
    # This reward's deviation is 1, so the automatic temperature is 1 too.
    assert moments(search, count=2000, clip=False) == approx([0.8, 0.5], abs=0.04)


def test_the_automatic_temperature_ignores_the_rewards_units():
    assert moments(Softmax(), linear_reward(1e-3), 500) == approx(moments(Softmax(), linear_reward(1e4), 500))
    assert moments(Softmax(), linear_reward(0), clip=False) == approx([MEAN, DEVIATION], abs=0.01)


def test_systematic_resampling():
    weights = torch.tensor([[0.0, 0.5, 0.125, 0.375]])
    assert systematic_resample(weights.log(), torch.tensor([[0.0]])).tolist() == [[1, 1, 2, 3]]
    assert systematic_resample(weights.log(), torch.tensor([[0.9]])).tolist() == [[1, 1, 3, 3]]


@pytest.mark.parametrize("kind", [Softmax, Guided, SMC])
def test_collapsed_weights_name_the_setting(kind):
    with pytest.warns(HotloopWarning, match="Raise temperature"):
        moments(kind(temperature=1e-4), count=20, clip=False)


def test_bad_input():
    for search in (Guided(), BeamSearch()):
        with pytest.raises(PlanningError, match="no gradient"):
            moments(search, lambda obs, action: (action[:, 0] > 0).double(), 2)
    with pytest.raises(PlanningError, match=r"64 values, one for each row, not \(\)"):
        moments(BestOfN(), lambda obs, action: action.sum(), 2)
    for build in (lambda: BestOfN(0), lambda: SMC(particles=0), lambda: Guided(noise_ratio=1)):
        with pytest.raises(SettingError):
            build()
    with pytest.raises(SettingError, match="between 0 and 1"):
        weighted_value(Gaussian(), linear_reward(1), states(1), POINT, 1.0)
