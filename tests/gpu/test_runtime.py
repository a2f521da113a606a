"""Capture and the optimiser."""

import copy
import gc

import pytest
import torch
from torch import nn
from toys import assert_same, snapshot

import hotloop as hl
from hotloop.errors import CaptureError, DeviceError, NonFiniteError


def test_every_call_does_the_work_once_and_returns_a_copy(device):
    count = torch.zeros((), device=device)
    step = hl.capture(lambda x: {"count": count.add_(x)})
    inputs = [torch.tensor(float(i), device=device) for i in range(8)]
    assert [out["count"].item() for out in [step(x) for x in inputs]] == [0, 1, 3, 6, 10, 15, 21, 28]
    assert [x.item() for x in inputs] == list(range(8))


def test_python_stops_running_once_captured(cuda):
    calls, x = [], torch.zeros(1, device=cuda)
    step = hl.capture(lambda: calls.append(x.add_(1)))
    for _ in range(10):
        step()
    assert len(calls) == 4 and x.item() == 10


@pytest.mark.parametrize("named", [True, False])
def test_noise_is_fresh_and_follows_the_generator(device, named):
    def run(wrap):
        generator = torch.Generator(device).manual_seed(1)
        draw = wrap(lambda: torch.rand(5, device=device, generator=generator), [generator] if named else [])
        return torch.stack([draw() for _ in range(8)])

    noise = run(hl.capture)
    assert len(noise.unique()) == 40
    assert_same(noise, run(lambda draw, _: draw))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sum().item(),
        lambda x: 1 if x.sum() > 0 else 0,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x + torch.tensor([1.0], device=x.device),
        lambda x: torch.zeros(3),
        lambda x: nn.functional.one_hot(x.long()),
        lambda x: torch.distributions.Normal(x, x).sample(),
    ],
)
def test_the_guard_refuses_what_a_graph_cannot_repeat(device, step, inference):
    with pytest.raises(CaptureError, match="capture=False"):
        hl.capture(torch.inference_mode(inference)(step))(torch.ones(3, device=device))


def test_a_stray_cpu_tensor_and_a_new_shape_are_refused(cuda):
    scale = torch.tensor(2.0)
    with pytest.raises(CaptureError, match="CPU tensor"):
        hl.capture(lambda x: x * scale)(torch.ones(3, device=cuda))
    double = hl.capture(lambda x: x * 2)
    for _ in range(5):
        double(torch.ones(3, device=cuda))
    with pytest.raises(CaptureError, match="shapes"):
        double(torch.ones(1, device=cuda))


def test_a_graph_outlives_another_that_shared_its_stream(cuda):
    x = torch.randn(64, 20_000, device=cuda)  # long rows make cuBLAS use its workspace
    kept, dropped = (hl.capture(lambda: x @ x.T) for _ in range(2))
    for _ in range(5):
        dropped()
        expected = kept()
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    assert_same(kept(), expected)


def network_and_data(device):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 3))
    return network.to(device, memory_format=torch.channels_last), torch.randn(8, 3, 4, 4, device=device)


@pytest.mark.parametrize("limit", [None, 0.05, 100.0])
@pytest.mark.parametrize("through_backward", [False, True])
def test_captured_adam_equals_torchs(device, limit, through_backward):
    ours, x = network_and_data(device)
    theirs = copy.deepcopy(ours)
    optimizer, peer = hl.Adam(ours.parameters(), 1e-3, max_grad_norm=limit), torch.optim.Adam(theirs.parameters(), 1e-3)

    @hl.capture
    def step():
        loss = (ours(x) - 1).square().mean()
        if not through_backward:
            return optimizer.minimize(loss)
        optimizer.zero_grad()
        loss.backward()
        return optimizer.step()

    for _ in range(12):
        peer.zero_grad()
        (theirs(x) - 1).square().mean().backward()
        assert_same(step(), nn.utils.clip_grad_norm_(theirs.parameters(), limit or torch.inf), 1e-3)
        peer.step()
    assert_same(ours.state_dict(), theirs.state_dict(), 1e-4)


def test_the_rate_a_bad_gradient_and_a_load_all_reach_a_captured_step(device):
    network, x = network_and_data(device)
    both = nn.ModuleList([network, optimizer := hl.Adam(network.parameters(), max_grad_norm=1.0)])
    step = hl.capture(lambda x: optimizer.minimize(network(x).square().mean()))
    for _ in range(6):
        step(x)
    saved = snapshot(both)
    step(x * torch.nan)
    assert_same(both.state_dict(), saved)
    with pytest.raises(NonFiniteError, match="1 update"):
        optimizer.check()

    step(x)
    after = snapshot(both)
    assert not after["0.4.weight"].equal(saved["0.4.weight"])
    both.load_state_dict(saved)
    step(x)
    assert_same(both.state_dict(), after, 1e-6)

    optimizer.lr.fill_(0)
    weights = snapshot(network)
    step(x)
    assert_same(network.state_dict(), weights)
    assert both.to(device) is both
    with pytest.raises(DeviceError):
        optimizer.double()


def test_an_optimiser_that_has_lost_its_parameters_says_so(device):
    network, x = network_and_data(device)
    first, _ = hl.Adam(network.parameters()), hl.Adam(network.parameters())
    with pytest.raises(DeviceError, match="another optimiser"):
        first.minimize(network(x).sum())
