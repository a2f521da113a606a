import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import distributions, nn
from torch.nn import functional
from toys import MIXED_ACTIONS, assert_same

from hotloop.errors import SettingError, SpaceError
from hotloop.nets import MLP, ConvNetPolicy, Encoder, EnsembleMLP
from hotloop.nets.distributions import ActionDistribution, SquashedGaussian, only_legal
from hotloop.nets.normalizers import RunningMoments
from hotloop.spaces import ActionCodec

FRAMES = torch.randint(256, (2, 3, 72, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def network():
    return ConvNetPolicy(9)


def test_the_convnet_has_the_published_layers(network):
    specs = network.layer_specs()
    assert [s.output_shape for s in specs] == [(32, 17, 31), (64, 7, 14), (128, 3, 6), (512,), (9,)]
    assert [s.weight.numel() + s.bias.numel() for s in specs] == [6176, 32_832, 73_856, 1_180_160, 513 * 9]
    assert sum(p.numel() for p in network.parameters()) == 1_293_024 + 513 * 10
    for spec in specs:
        rows = spec.weight.flatten(1)
        assert_same(rows @ rows.T, torch.eye(len(rows)), 1e-4)
        assert not spec.bias.any()


def test_the_network_can_be_rebuilt_from_its_specs(network):
    x = FRAMES / 255
    for s in network.layer_specs():
        x = x.reshape(-1, *s.input_shape)
        x = functional.conv2d(x, s.weight, s.bias, s.stride, s.padding) if s.kind == "conv" else x @ s.weight.T + s.bias
        x = functional.elu(x) if s.activation == "elu" else x
    assert_same(network(FRAMES), x, 1e-5)


def test_frames_may_be_flat_single_or_float_but_not_channel_last(network):
    expected = network(FRAMES)
    for frames in (FRAMES.flatten(1), FRAMES.double() / 255):
        assert_same(network(frames), expected, 1e-5)
    assert_same(network(FRAMES[0]), expected[0], 1e-5)
    with pytest.raises(SpaceError, match="movedim"):
        network(FRAMES.movedim(1, 3))


def test_only_the_top_left_of_the_frame_is_seen(network):
    frames = (FRAMES / 255).requires_grad_()
    seen = torch.autograd.grad(network(frames).sum(), frames)[0].abs().sum((0, 1)) > 0
    assert seen[:68, :116].all() and seen.sum() == 68 * 116


def test_the_smallest_image_works_and_a_smaller_one_is_named():
    assert Encoder(Box(0, 255, (1, 36, 36), np.uint8))(torch.zeros(2, 1, 36, 36)).shape == (2, 512)
    with pytest.raises(SpaceError, match=r"'map' is 35 x 90, too small.*encoder="):
        Encoder(Dict(map=Box(0, 255, (1, 35, 90), np.uint8)))


def test_categories_become_one_hot():
    encoder = Encoder(Dict(a=Discrete(2), b=MultiDiscrete([2, 3])))
    assert encoder({"b": torch.tensor([[0, 2]]), "a": torch.tensor([1])}).tolist() == [[0, 1, 1, 0, 0, 0, 1]]


def test_a_custom_encoder_must_give_rows():
    with pytest.raises(SettingError, match=r"\[batch, features\]"):
        Encoder(Box(0, 1, (2, 2)), lambda space: nn.Identity())
    with pytest.raises(SettingError, match="function from the observation space"):
        Encoder(Box(0, 1, (2,)), nn.Linear(2, 2))


def test_the_mlp_equals_torchs_layers():
    ours = MLP(3, (5, 4), 2, layer_norm=True)
    layers = [nn.Linear(3, 5), nn.LayerNorm(5), nn.ReLU(), nn.Linear(5, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 2)]
    theirs, x = nn.Sequential(*layers), torch.randn(6, 3)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data = nn.init.normal_(mine).detach()
    assert_same(ours(x), theirs(x), 1e-5)  # the fused kernel adds in another order


def test_scores_equal_torchs_distributions():
    distribution = ActionDistribution(ActionCodec(MIXED_ACTIONS, torch.device("cpu")).space)
    generator = torch.Generator().manual_seed(0)
    distribution.parts[-1].log_std.data.normal_(generator=generator)
    outputs = torch.randn(1, distribution.size, generator=generator).expand(20_000, -1)
    action = distribution.choose(outputs, generator)
    *logits, switches, mean = outputs.split([3, 2, 3, 4, 5, 2, 2], 1)
    parts = [distributions.Categorical(logits=x[:, None]) for x in logits]
    parts += [
        distributions.Bernoulli(logits=switches),
        distributions.Normal(mean, distribution.parts[-1].log_std.exp()),
    ]
    taken = [action["gear"][:, None], *action["grid"].split(1, 1), *action["hands"]]
    log_prob = sum(part.log_prob(x).sum(1) for part, x in zip(parts, taken, strict=True))
    entropy = sum(part.entropy().sum(1) for part in parts)
    assert_same(distribution.score(outputs, action), (log_prob, entropy), 1e-4)
    assert_same(-log_prob.mean(), entropy[0], 0.01)  # so the draws follow the distribution


def test_a_uniform_policy_over_a_table_of_sizes():
    distribution = ActionDistribution(MultiDiscrete([2, 3, 4, 5]))
    log_prob, _ = distribution.score(torch.zeros(1, 14), torch.tensor([[1, 2, 3, 4]]))
    assert log_prob.item() == pytest.approx(-math.log(120))


def test_illegal_actions_have_no_probability_and_no_entropy():
    distribution = ActionDistribution(Discrete(3))
    outputs = only_legal(torch.tensor([0.0, 50, 0]).expand(1000, 3), torch.tensor([True, False, True]))
    action = distribution.choose(outputs, torch.Generator().manual_seed(0))
    assert action.unique().tolist() == [0, 2]
    assert distribution.score(outputs, action)[1][0].item() == pytest.approx(math.log(2))


def test_running_moments_see_only_valid_finite_rows():
    moments, rows = RunningMoments((2,), eps=0), torch.randn(90, 2) * 3 + 100
    valid = torch.arange(90) >= 30
    rows[45, 0] = torch.nan
    for part in range(3):
        moments.update(rows[30 * part : 30 * part + 30], valid[30 * part : 30 * part + 30])
    used = rows[valid & rows.isfinite().all(1)]
    assert_same(moments(used), (used - used.mean(0)) / used.std(0, correction=0), 1e-4)
    assert_same(moments.restore(moments(used)), used, 1e-4)


@pytest.mark.parametrize("network", [MLP(3, (512,), 2), EnsembleMLP(2, 3, (256,), 2, layer_norm=True)])
def test_a_large_batch_in_pieces_equals_the_whole(network):
    x = torch.randn(2100, 3, generator=torch.Generator().manual_seed(0))
    whole = network(x).detach()
    with torch.no_grad():
        torch.testing.assert_close(network(x), whole)


def test_an_action_without_a_lower_bound_is_named():
    with pytest.raises(SpaceError, match="dimension 1 is unbounded"):
        SquashedGaussian(Box(np.float32([-1, -np.inf]), np.float32([1, 1])))
