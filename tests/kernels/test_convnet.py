"""The ConvNet's quick form on a CPU gives what its plain layers give."""

import math

import pytest
import torch
from torch.nn import functional
from toys import operations_of

import hotloop as hl
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.kernels import convnet
from hotloop.nets import ConvEncoder

DOOM = (3, 72, 128)


@pytest.fixture(autouse=True)
def onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr(convnet, "blas_lacks_wide_vectors", torch.backends.mkldnn.is_available)


def network_and_frames(shape=DOOM, rows=5):
    torch.manual_seed(0)
    network = ConvEncoder(shape)
    for layer in (*network.convs, network.linear):
        torch.nn.init.normal_(layer.bias, std=0.1)
    return network, torch.randint(256, (rows, *shape), dtype=torch.uint8)


def is_quick(call):
    return "_elu_kernel" in operations_of(call)


def assert_as_plain(results):
    quick = results()
    with as_on_a_card():
        plain = results()
    for ours, theirs in zip(quick, plain, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-5 * theirs.abs().max().item())


@pytest.mark.parametrize(
    ("shape", "rows"), [(DOOM, 39), ((4, 84, 84), 3), ((1, 61, 97), 13), ((12, 72, 128), 1), ((17, 45, 43), 4)]
)
@pytest.mark.parametrize("form", ["bytes", "bytes with the channels last", "floats"])
def test_values_and_every_gradient_agree(shape, rows, form):
    network, frames = network_and_frames(shape, rows)
    inputs, direction = list(network.parameters()), torch.randn(rows, 512)
    if form == "floats":
        inputs.append(frames := (frames / 255).requires_grad_())
    elif form != "bytes":
        frames = frames.contiguous(memory_format=torch.channels_last)
    before = frames.detach().clone()

    def results():
        with torch.inference_mode():
            acted = network(frames)
        features = network(frames)
        return acted, features, *torch.autograd.grad(features, inputs, direction)

    assert is_quick(lambda: network(frames))
    assert_as_plain(results)
    assert torch.equal(frames, before)


def test_second_derivatives_and_frozen_layers_agree():
    network, frames = network_and_frames()
    network.linear.bias.requires_grad_(False)
    frames, trained = (frames / 255).requires_grad_(), [p for p in network.parameters() if p.requires_grad]

    def gradient_penalty():
        (slope,) = torch.autograd.grad(network(frames).square().sum(), frames, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), trained)

    assert_as_plain(gradient_penalty)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_pixel_spoils_only_its_own_row(bad):
    network, frames = network_and_frames()
    frames = frames / 255
    frames[2, 0, 30, 30] = bad
    assert network(frames).isfinite().all(1).tolist() == [True, True, False, True, True]


def test_elu_is_accurate_at_every_scale():
    sizes = torch.cat([torch.logspace(-30, 30, 5000), torch.linspace(0, 20, 5000), torch.tensor([math.inf, math.nan])])
    x = torch.cat([sizes, -sizes])
    expected = functional.elu(x.double())
    torch.testing.assert_close(convnet._elu(x).double(), expected, rtol=4e-7, atol=0, equal_nan=True)


def test_a_guarded_call_rounds_as_the_later_ones_do():
    network, frames = network_and_frames()
    assert torch.equal(hl.capture(network)(frames), network(frames))


def test_a_hook_sees_its_layer_whole():
    network, frames = network_and_frames(rows=40)
    seen = []
    network.convs[0].register_forward_hook(lambda _, __, output: seen.append(output.shape))
    network(frames)
    assert seen == [(40, 32, 17, 31)]


def test_small_batches_and_other_dtypes_take_the_plain_layers():
    network, frames = network_and_frames()
    assert not is_quick(lambda: network(frames[:1]))
    with torch.autocast("cpu", torch.bfloat16):
        assert network(frames).dtype == torch.bfloat16
    expected = network(frames)
    torch.testing.assert_close(network.double()(frames.double() / 255).float(), expected, rtol=0, atol=1e-4)


def test_torchs_transforms_and_tracer_see_every_layer():
    network, frames = network_and_frames()
    frames, other = frames / 255, torch.rand(frames.shape)
    expected = network(other)
    torch.testing.assert_close(torch.func.jvp(network, (other,), (frames,))[0], expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(torch.export.export(network, (frames,)).module()(other), expected, rtol=0, atol=1e-4)
