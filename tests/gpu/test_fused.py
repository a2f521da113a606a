"""The fused MLP, Adam and advantages of each device, against torch."""

import copy

import pytest
import torch
from fused_cases import NON_FINITE, check_adam, check_advantages, check_mlp, networks
from small_runs import trained
from toys import assert_same, gradient_error

import hotloop as hl
from hotloop.kernels import fused
from hotloop.kernels.adam import plain_adam_step
from hotloop.kernels.mlp import Activation, Architecture, Norm
from hotloop.nets import MLP, EnsembleMLP


@pytest.fixture
def kernels(device):
    found = fused.fused_kernels(device)
    assert found is not None
    return found


@pytest.fixture
def switch_to_torch(monkeypatch):
    return lambda: monkeypatch.setattr(fused, "fused_kernels", lambda device: None)


def paths_of(network, x):
    with fused.noting_paths() as paths:
        network(x)
    return set().union(*paths.values())


@pytest.mark.parametrize(("network", "rows"), networks())
def test_values_and_every_gradient_agree(kernels, device, network, rows):
    check_mlp(kernels, network, rows, device)


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("where", ["inputs", "weight", "gradient"])
def test_a_value_that_is_not_finite_spreads_as_it_does_in_torch(kernels, device, where, value):
    for network, rows in networks()[:: 1 if device.type == "cpu" else 7]:
        check_mlp(kernels, network, rows, device, spoils=(where, value))


def test_the_widest_layers_and_a_large_batch_agree(kernels, device):
    check_mlp(kernels, Architecture((256, 256, 255, 2), Activation.TANH, Norm.BEFORE_ACTIVATION), 70, device)
    check_mlp(kernels, Architecture((4, 64, 64, 2), Activation.TANH), 8193, device)


@pytest.mark.parametrize(("sizes", "clips_each_group"), [((1,), False), ((140_001, 7, 3), True), ((1025, 64), False)])
def test_adam_follows_torchs(kernels, device, sizes, clips_each_group):
    check_adam(kernels.adam_step, sizes, clips_each_group, device)
    check_adam(plain_adam_step, sizes, clips_each_group, device)


@pytest.mark.parametrize("size", [(1, 1, 0.9), (17, 130, 0.9), (5, 3, 0.0)])
def test_advantages_agree(kernels, device, size):
    check_advantages(kernels, *size, device)


def test_what_the_kernels_do_not_cover_goes_to_torch(kernels, device):
    x, plain = torch.zeros(5, 3, device=device), {fused.PLAIN}
    assert paths_of(MLP(3, (8,), 2).to(device), x) == {kernels.NAME}
    assert paths_of(EnsembleMLP(2, 3, (8,), 2).to(device), x) == {kernels.NAME}
    assert paths_of(MLP(3, (2048,), 2).to(device), x) == plain
    assert paths_of(MLP(3, (8,), 2, activation=torch.sin).to(device), x) == plain
    assert paths_of(MLP(3, (8,), 2).to(device).double(), x.double()) == plain
    assert paths_of(MLP(3, (8,), 2).to(device), x[:0]) == plain
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        MLP(4, (8,), 2).to(device)(x)


def second_derivatives(network, x):
    (slope,) = torch.autograd.grad(network(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(network.parameters()))


def applied_twice(network, x):
    (network(network(x)).square().sum()).backward()
    return [each.grad for each in network.parameters()]


def saved_in_another_layout(network, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().t().contiguous(), torch.t):
        loss = network(x).square().sum()
    return torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize(
    "use",
    [
        second_derivatives,
        applied_twice,
        saved_in_another_layout,
        lambda network, x: torch.autograd.grad(network(x).sgn().sum(), network.weight0),  # zeros without memory
        lambda network, x: torch.func.jvp(network, (x,), (torch.ones_like(x),)),
        lambda network, x: torch.func.vmap(torch.func.jacrev(network))(x),
        lambda network, x: torch.autograd.functional.jacobian(network, x, vectorize=True),
        lambda network, x: torch.export.export(network, (x,)).module()(x + 1),
        lambda network, x: torch.compile(network, backend="eager", fullgraph=True)(x),
        lambda network, x: network(x.expand(2, 4, -1, -1)).relu_(),
    ],
)
def test_every_other_use_of_a_network_gives_what_torch_gives(kernels, device, switch_to_torch, use):
    torch.manual_seed(0)
    network = MLP(3, (16, 16), 3, activation=torch.tanh, layer_norm=True).to(device)
    x = torch.randn(5, 3, device=device)
    found = use(copy.deepcopy(network), x.clone())
    switch_to_torch()
    torch.testing.assert_close(found, use(network, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac", "fmq"])
def test_a_checkpoint_moves_between_the_fused_and_the_plain_path(kernels, device, switch_to_torch, name, tmp_path):
    run = trained(name, device)
    run.save(tmp_path)
    run.train(32)
    switch_to_torch()
    with fused.noting_paths() as paths:
        resumed = hl.Trainer.load(tmp_path, device=device, progress=False)
        resumed.train(32)
    assert set().union(*paths.values()) == {fused.PLAIN}
    assert gradient_error(resumed, run) < 1e-3
    assert_same(resumed.policy.controller.state_dict(), run.policy.controller.state_dict(), 2e-5)
