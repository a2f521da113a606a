import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import assert_same

import hotloop as hl
from hotloop.errors import CheckpointError

CONFIG = {
    "env": "doom_basic",
    "encoder_conv_architecture": "convnet_simple",
    "encoder_conv_mlp_layers": [512],
    "decoder_mlp_layers": [],
    "nonlinearity": "elu",
    "actor_critic_share_weights": True,
    "obs_subtract_mean": 0.0,
    "obs_scale": 255.0,
    "res_h": 72,
    "res_w": 128,
    "use_rnn": False,
    "rnn_type": "gru",
    "rnn_size": 512,
    "rnn_num_layers": 1,
}


@torch.no_grad()
def logits_and_values(policy, frames):
    controller, rows = policy.controller, []
    carry, first = controller.initial_carry(1), torch.tensor([False])
    for frame in frames[:, None]:
        decision = controller.act(frame, carry, first, None, False)
        rows.append((decision.extras.outputs, controller.value(frame, carry, first)))
        carry = decision.carry
    return [torch.cat(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    ("flags", "order"),
    [(["--env=doom_basic"], [0, 3, 2, 1]), (["--env=doom_defend_the_line", "--use_rnn=False"], [0, 1, 2, 3, 4])],
    ids=["recurrent", "two-part actions"],
)
def test_logits_equal_those_of_sample_factory_itself(tmp_path, flags, order):
    python = os.environ.get("HOTLOOP_SAMPLE_FACTORY_PYTHON") or pytest.skip("HOTLOOP_SAMPLE_FACTORY_PYTHON is unset")
    command = [python, Path(__file__).with_name("write_sample_factory.py"), tmp_path, *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    frames, logits, values = map(torch.from_numpy, np.load(tmp_path / "expected.npz").values())
    hl.import_sample_factory(tmp_path / "run", device="cpu").save(tmp_path / "policy")
    policy = hl.load_policy(tmp_path / "policy", device="cpu")
    assert policy.controller.normalizer.parts[0].count > 64
    assert_same(logits_and_values(policy, frames), [logits[:, order], values], 1e-4)


def experiment(folder, network, tensors=(), extra=0.0, **config):
    prefix = "encoder.basic_encoder.enc"
    layers = {f"{prefix}.conv_head.{2 * i}": conv for i, conv in enumerate(network.encoder.convs)}
    layers |= {f"{prefix}.mlp_layers.0": network.encoder.linear, "critic_linear": network.critic}
    layers["action_parameterization.distribution_linear"] = network.logits
    model = {f"{name}.{kind}": x for name, layer in layers.items() for kind, x in layer.state_dict().items()}
    (folder / "checkpoint_p0").mkdir(exist_ok=True)
    torch.save({"model": model | dict(tensors), "best_performance": extra}, folder / "checkpoint_p0/checkpoint_1_4.pth")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


@pytest.fixture(scope="module")
def network():
    return hl.nets.ConvNetPolicy(4)


def test_actions_come_in_gymnasiums_order_and_a_numpy_score_is_harmless(tmp_path, network):
    policy = hl.import_sample_factory(experiment(tmp_path, network, extra=np.float64(3)), device="cpu")
    frames = torch.randint(256, (3, 3, 72, 128), dtype=torch.uint8)
    assert_same(logits_and_values(policy, frames)[0], network(frames)[:, [0, 3, 2, 1]], 1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"nonlinearity": "relu"}, "nonlinearity"),
        ({"use_rnn": True, "rnn_type": "lstm"}, "rnn_type"),
        ({"use_rnn": True}, "gru.weight_ih"),
        ({"tensors": {"core.core.weight_ih_l0": torch.zeros(1536, 512)}}, "gru.weight_ih"),
        ({"tensors": {"encoder.measurements_head.0.weight": torch.zeros(1)}}, "measurements_head"),
        ({"normalize_input": True}, "obs_normalizer"),
        ({"env": "mine"}, "button_groups"),
        ({"env": "doom_benchmark"}, "actor.weight0"),
        ({"extra": Path("an object")}, "Nothing in it was run"),
    ],
)
def test_what_cannot_be_reproduced_is_named(tmp_path, network, change, named):
    with pytest.raises(CheckpointError, match=named):
        hl.import_sample_factory(experiment(tmp_path, network, **change), device="cpu")


def test_the_config_is_needed(tmp_path, network):
    (experiment(tmp_path, network) / "config.json").unlink()
    with pytest.raises(CheckpointError, match=r"config\.json"):
        hl.import_sample_factory(tmp_path)
