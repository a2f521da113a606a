"""Capture and the optimiser."""

import copy
import gc

import pytest
import torch
from torch import nn
from toys import assert_same, snapshot

import hotloop as hl
from hotloop.errors import CaptureError, DeviceError, NonFiniteError
from hotloop.graphs.guard import opaque
from hotloop.testing.agreement import graphs_for


def test_every_call_does_the_work_once_and_returns_a_copy(device):
    count = torch.zeros((), device=device)
    step = graphs_for(device)(lambda x: {"count": count.add_(x)})
    inputs = [torch.tensor(float(i), device=device) for i in range(8)]
    assert [out["count"].item() for out in [step(x) for x in inputs]] == [0, 1, 3, 6, 10, 15, 21, 28]
    assert [x.item() for x in inputs] == list(range(8))


def test_python_stops_running_once_captured(device):
    calls, x = [], torch.zeros(1, device=device)
    step = graphs_for(device)(lambda: calls.append(x.add_(1)))
    for _ in range(10):
        step()
    assert len(calls) == 4 and x.item() == 10


@pytest.mark.parametrize("named", [True, False])
def test_noise_is_fresh_and_follows_the_generator(device, named):
    def run(wrap):
        generator = torch.Generator(device).manual_seed(1)
        draw = wrap(lambda: torch.rand(5, device=device, generator=generator), [generator] if named else [])
        return torch.stack([draw() for _ in range(8)])

    noise = run(graphs_for(device))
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
        lambda x: torch.normal(0.0, 1.0, (3,)),
        lambda x: torch.tril_indices(3, 3),
        lambda x: nn.functional.one_hot(x.long()),
        lambda x: torch.distributions.Normal(x, x).sample(),
        lambda x: torch.normal(x, x),
        lambda x: torch.normal(0.0, x),
        lambda x: torch.linalg.solve(x.diag(), x),
        lambda x: torch.linalg.inv(x.diag()),
        lambda x: torch.linalg.cholesky(x.diag()),
        lambda x: torch.cholesky_inverse(x.diag()),
        lambda x: torch.linalg.eigvals(x.diag()),
        lambda x: torch.linalg.eigh(x.diag()),
        lambda x: torch.linalg.eigvalsh(x.diag()),
        lambda x: torch.linalg.eig(x.diag()),
        lambda x: torch.linalg.svd(x.diag()),
        lambda x: torch.linalg.matrix_norm(x.diag(), 2),
        lambda x: torch.linalg.pinv(x.diag()),
        lambda x: torch.linalg.lstsq(x.diag(), x[:, None]),
        lambda x: torch.linalg.matrix_exp(x.diag()),
        lambda x: x.masked_fill(x > 0, x[0]),
        lambda x: x.histc(4),
        lambda x: print(x),
    ],
)
def test_the_guard_refuses_what_a_graph_cannot_repeat(device, step, inference):
    with pytest.raises(CaptureError, match="capture=False"):
        hl.capture(torch.inference_mode(inference)(step))(torch.ones(3, device=device))


def test_the_guard_names_the_operation_and_its_line_and_passes_the_forms_that_do_not_wait(device):
    x = torch.ones(3, device=device)
    with pytest.raises(CaptureError, match=r"(?s)linalg_inv .* use torch.linalg.inv_ex.*torch.linalg.inv\(x.diag"):
        hl.capture(lambda: torch.linalg.inv(x.diag()))()
    step = hl.capture(lambda: (torch.normal(x, 0.0), x.masked_fill(x > 0, 2.0), x.histc(2, 0, 4)))
    assert [part.tolist() for part in step()] == [[1, 1, 1], [2, 2, 2], [3, 0]]


def test_cuda_itself_names_a_wait_that_no_rule_does(cuda, monkeypatch):
    monkeypatch.setattr("hotloop.graphs.rules._OPERATIONS", {})
    x = torch.eye(3, device=cuda)
    step = hl.capture(lambda: torch.linalg.eigh(x))
    step()
    with pytest.raises(CaptureError, match="waits for the device"):
        step()
    assert torch.cuda.get_sync_debug_mode() == 0


def test_attention_may_hand_its_backward_pass_seeds_that_are_on_the_cpu():
    x, seed = torch.zeros(2, 2, 32, 8, device="meta"), torch.zeros((), dtype=torch.int64)
    sums, backward = x[..., 0], torch.ops.aten._scaled_dot_product_efficient_attention_backward
    step = hl.capture(lambda: backward(x, x, x, x, None, x, sums, seed.detach(), seed, 0.0, [True, True, True, False]))
    assert step()[0].shape == x.shape and step.device.type == "meta"
    with pytest.raises(CaptureError, match="CPU tensor"):
        hl.capture(lambda: x + seed.detach())()


def test_nothing_that_a_real_capture_would_miss_gets_past_it_or_its_stand_in(device):
    x = torch.zeros(3, device=device)
    with pytest.raises(CaptureError, match="which device"):
        graphs_for(device)(opaque(lambda: x.add_(1)))()
    with pytest.raises(CaptureError, match="takes a function"):
        graphs_for(device)(lambda: opaque(lambda x, work: work(x))(x, torch.neg))()


def test_the_stand_in_refuses_a_generator_that_a_capture_would_not_know():
    step = graphs_for(torch.device("cpu"))(lambda: torch.rand(3, device="cpu", generator=torch.Generator()))
    with pytest.raises(CaptureError, match="Make the generator once"):
        for _ in range(4):
            step()


def test_a_generator_that_each_call_makes_is_refused_but_not_one_that_was_replaced(device):
    step = hl.capture(lambda: torch.rand(3, device=device, generator=torch.Generator(device)))
    step(), step()
    with pytest.raises(CaptureError, match="Make the generator once"):
        step()
    step = hl.capture(lambda: torch.rand(3, device=device, generator=generator))
    for generator in [torch.Generator(device), *[torch.Generator(device)] * 4]:  # noqa: B007
        step()


def test_a_stray_cpu_tensor_and_a_new_shape_are_refused(cuda):
    scale = torch.tensor(2.0)
    with pytest.raises(CaptureError, match="CPU tensor"):
        hl.capture(lambda x: x * scale)(torch.ones(3, device=cuda))
    double = hl.capture(lambda x: x * 2)
    for _ in range(5):
        double(torch.ones(3, device=cuda))
    with pytest.raises(CaptureError, match="shapes"):
        double(torch.ones(1, device=cuda))


def test_a_released_graph_is_captured_again(device):
    count = torch.zeros((), device=device)
    step = graphs_for(device)(lambda: count.add_(1))
    step.repeat(40)
    step.release()
    assert not step.graphs
    step.repeat(40)
    assert count == 80 and step.graphs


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
def test_captured_adam_equals_torchs(device, as_on_card, limit, through_backward):
    ours, x = network_and_data(device)
    theirs = copy.deepcopy(ours)
    optimizer, peer = hl.Adam(ours.parameters(), 1e-3, max_grad_norm=limit), torch.optim.Adam(theirs.parameters(), 1e-3)

    @graphs_for(device)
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
    step = graphs_for(device)(lambda x: optimizer.minimize(network(x).square().mean()))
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


def test_groups_and_weight_decay_equal_torchs_adamw_and_follow_one_schedule(device, as_on_card):
    ours, x = network_and_data(device)
    theirs = copy.deepcopy(ours)

    def groups(network):
        return [
            {"params": network[0].parameters(), "lr": 1e-4, "weight_decay": 0},
            {"params": network[2:].parameters()},
        ]

    optimizer, peer = (
        kind(groups(net), 1e-2, weight_decay=0.5) for kind, net in ((hl.Adam, ours), (torch.optim.AdamW, theirs))
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(peer, 0.8)
    step = graphs_for(device)(lambda: optimizer.minimize((ours(x) - 1).square().mean()))
    for _ in range(8):
        peer.zero_grad()
        (theirs(x) - 1).square().mean().backward()
        step(), peer.step(), schedule.step(), optimizer.lr.mul_(0.8)
    assert_same(ours.state_dict(), theirs.state_dict(), 2e-5)


def test_moments_are_saved_by_name_so_the_order_of_the_parameters_does_not_matter(device):
    first, x = network_and_data(device)
    forwards = hl.Adam(first.named_parameters())
    forwards.minimize(first(x).square().mean())
    second = copy.deepcopy(first)
    backwards = hl.Adam(reversed([*second.named_parameters()]))
    backwards.load_state_dict(forwards.state_dict())
    forwards.minimize(first(x).square().mean()), backwards.minimize(second(x).square().mean())
    assert_same(second.state_dict(), first.state_dict(), 1e-7)
    assert not backwards.mean.equal(forwards.mean)


def test_a_rule_of_ones_own_equals_torchs_sgd_and_skips_a_bad_gradient(device):
    class Momentum(hl.optim.Optimizer):
        def rule(self, gradient, mean, square):
            return 0.9 * mean + gradient, 0.9 * mean + gradient, square

    ours, x = network_and_data(device)
    theirs = copy.deepcopy(ours)
    optimizer, peer = Momentum(ours.parameters(), 0.01), torch.optim.SGD(theirs.parameters(), 0.01, momentum=0.9)
    step = graphs_for(device)(lambda x: optimizer.minimize(ours(x).square().mean()))
    for _ in range(6):
        peer.zero_grad()
        theirs(x).square().mean().backward()
        step(x), step(x * torch.nan), peer.step()
    assert_same(ours.state_dict(), theirs.state_dict(), 1e-4)


@pytest.mark.parametrize(
    ("groups", "lr", "cause"),
    [
        (lambda weight: [{"params": [weight]}] * 2, 1e-3, "in two"),
        (lambda weight: [{"params": [weight], "betas": (0, 0)}], 1e-3, "no setting 'betas'"),
        (lambda weight: [{"params": [weight], "lr": 1}], 0, "must be above 0"),
    ],
)
def test_bad_groups_are_refused(groups, lr, cause):
    with pytest.raises(hl.errors.SettingError, match=cause):
        hl.Adam(groups(nn.Parameter(torch.zeros(3))), lr)


def test_a_backward_pass_through_weights_that_a_step_has_moved_is_refused(device):
    network, x = hl.nets.MLP(3, (8,), 1).to(device), torch.ones(4, 3, device=device)
    optimizer, pending = hl.Adam(network.parameters()), network(x).sum()
    optimizer.minimize(network(x).sum())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()
