"""Framing images, and the encoders of a robot's cameras."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from pytest import approx
from safetensors.torch import load_file
from torch import nn
from toys import Anything, assert_same, import_timm, random_play, snapshot, trainer

import hotloop as hl
from hotloop.errors import SettingError
from hotloop.nets.cameras import Backbone, spatial_softmax
from hotloop.nets.framing import Framing, random_crop, random_light
from hotloop.runtime import Rng

UNIT = Box(-1, 1, (2,))
ROBOT = Dict(
    top=Box(0, 255, (60, 90, 3), np.uint8), wrist=Box(0, 255, (40, 40, 1), np.uint8), joints=UNIT, tool=Discrete(3)
)
ENV = partial(Anything, ROBOT, UNIT, lambda obs, action: action[0], length=6)


def small(**changes):
    base = {"hidden": (16,), "batch_size": 4, "chunk": 2, "resnet": (4,), "image_size": 48, "capacity": 50}
    return hl.FMQ.imitation(**base | changes)


@pytest.fixture(scope="module")
def demos():
    return random_play(ENV)


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def test_spatial_softmax_finds_the_bright_spot():
    maps = torch.zeros(1, 3, 3, 5)
    maps[0, 1, 0, 3] = 99
    maps[0, 2, 2, 0] = maps[0, 2, 2, 2] = 99
    assert spatial_softmax(maps)[0].tolist() == approx([0, 0, 0.5, -1, -0.5, 1], abs=1e-6)


def test_a_random_crop_is_a_window_from_anywhere():
    images = torch.arange(2 * 4 * 5).view(1, 2, 4, 5).repeat(200, 1, 1, 1)
    crops = random_crop(images, 3, 3, generator())
    places = [divmod(int(crop[0, 0, 0]), 5) for crop in crops]
    assert set(places) == {(top, left) for top in range(2) for left in range(3)}
    assert all(
        torch.equal(crop, images[0, :, y : y + 3, x : x + 3]) for crop, (y, x) in zip(crops, places, strict=True)
    )


def test_light_changes_by_a_tenth_at_most():
    images = torch.tensor([0.3, 0.5]).expand(500, 3, 1, 2)
    lit = random_light(images, generator())
    brightness = lit.mean((1, 2, 3)) / 0.4
    for factor in (brightness, lit.diff()[:, 0, 0, 0] / 0.2 / brightness):
        assert (factor.min(), factor.max()) == approx((0.9, 1.1), abs=0.005)


def test_each_camera_is_resized_and_cropped_and_the_rest_is_left():
    space = Dict(wide=Box(0, 255, (3, 100, 200), np.uint8), depth=Box(0, 9, (1, 48, 48)), grid=Box(0, 1, (2, 5, 5)))
    framing = Framing(space, 50, 0.8)
    assert {key: x.shape for key, x in framing.space.items()} == {
        "wide": (3, 40, 80),
        "depth": (1, 38, 38),
        "grid": (2, 5, 5),
    }
    ramp = torch.arange(200, dtype=torch.uint8).expand(2, 3, 100, 200)
    obs = {"wide": ramp, "depth": torch.full((2, 1, 48, 48), 7.0), "grid": torch.rand(2, 2, 5, 5)}
    assert (255 * framing(obs)["wide"][0, 0, 0]).tolist() == approx((20.5 + 2 * np.arange(80)).tolist(), abs=1e-3)
    augmented = framing(obs, generator())
    assert augmented["grid"] is obs["grid"] and augmented["depth"].unique() == 7
    assert_same(augmented, framing(obs, generator()))
    assert not torch.equal(augmented["wide"], framing(obs, generator(1))["wide"])


def test_cameras_follow_the_runs_seed_and_acting_is_not_augmented(demos, tmp_path):
    def trained(**changes):
        run = trainer(None, small(**changes), dataset=demos)
        run.pretrain(3)
        return run

    run, state = trained(), torch.get_rng_state()
    assert_same(snapshot(run.agent), snapshot(trained().agent))
    assert torch.equal(state, torch.get_rng_state())
    weights = [x.policy.controller.encoder.resnets[0].norm.weight for x in (run, trained(augment=False))]
    assert not torch.equal(*weights)
    run.policy.save(tmp_path)
    obs = ROBOT.sample()
    assert hl.load_policy(tmp_path, device="cpu").plan(obs) == approx(run.policy.plan(obs), abs=1e-6)


def test_a_policy_for_large_cameras_is_small_and_still_opens(tmp_path):
    space = Dict({name: Box(0, 255, (1080, 1920, 3), np.uint8) for name in ("left", "right")})
    trainer(partial(Anything, space, UNIT), small()).policy.save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000
    assert hl.load_policy(tmp_path, device="cpu").observation_space == space


def test_an_export_reads_the_history_and_frames_its_images(demos, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run, history = trainer(None, small(), dataset=demos), [ROBOT.sample() for _ in range(2)]
    run.pretrain(2)
    run.policy.export_onnx(tmp_path / "policy.onnx")
    policy = run.policy.with_options(seed=3)
    expected, generator = [policy.plan(obs) for obs in history][1], Rng(3, torch.device("cpu")).generator
    noise = [torch.randn(1, 1, 4, generator=generator) for _ in history][1]
    inputs = {f"obs/{key}": np.stack([obs[key] for obs in history])[None] for key in ROBOT} | {"noise": noise.numpy()}
    (found,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)
    assert found[0] == approx(expected, abs=1e-4)


class Counting(nn.Module):
    frames = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 7, 9, 9), nn.BatchNorm2d(7), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, images):
        Counting.frames += len(images)
        return self.layers(images)


def copies_in(folder):
    tensors = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    return sum(x.shape == (7, 3, 9, 9) and "optimizer" not in name for name, x in tensors.items())


@pytest.mark.parametrize(
    "frozen", [{"backbone": Counting, "encoder_lr": 0}, {"backbone": lambda: Counting().requires_grad_(False)}]
)
def test_a_frozen_backbone_is_held_once_and_meets_each_frame_once(demos, frozen, tmp_path):
    settings = small(critics=2, learning_starts=0, **frozen)
    run = trainer(ENV, settings, dataset=demos, pretrain_updates=12, total_steps=8)
    before, Counting.frames = snapshot(run.agent.controller.encoder), 0
    run.pretrain(6)
    assert Counting.frames == 2 * (len(demos) + demos.num_episodes)
    run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, ENV, algorithm=settings, device="cpu", progress=False)
    for each in (run, resumed):
        each.pretrain(), each.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())
    assert_same(run.agent.controller.encoder.state_dict(), before)
    assert copies_in(tmp_path) == 1
    replay, slots = run.agent.replay, torch.arange(3)
    for store in (replay.dataset, replay.online):
        found = replay.windows(store, slots, successors=True).obs[:, -1]
        torch.testing.assert_close(found, run.agent.controller.encoded(store.take("obs", slots)))


@pytest.mark.parametrize(("changes", "rate"), [({}, 1e-3), ({"encoder_lr": 5e-5}, 5e-5)])
def test_a_backbone_that_learns_has_its_own_rate_and_holds_still_in_trials(demos, changes, rate, tmp_path):
    settings = small(backbone=Counting, critics=2, ema=0.0, lr=1e-2, weight_decay=0.0, learning_starts=0, **changes)
    run = trainer(ENV, settings, dataset=demos)
    controller = run.agent.controller
    weights = controller.encoder.backbone.module.layers[0].weight, controller.actor.flow.net.net.last.weight
    before = [x.detach().clone() for x in weights]
    run.pretrain(1)  # Adam's first step is its rate
    assert [float((x - y).detach().abs().max()) for x, y in zip(weights, before, strict=True)] == approx(
        [rate, 1e-2], rel=0.01
    )
    pretrained = snapshot(controller.encoder)
    run.train(4)
    assert_same(controller.encoder.state_dict(), pretrained)
    run.save(tmp_path)
    assert copies_in(tmp_path) == 1


@pytest.mark.parametrize(
    ("space", "backbone", "message"),
    [
        (UNIT, Counting, "has none"),
        (Box(0, 255, (40, 40, 6), np.uint8), Counting, "6 channels"),
        (ROBOT, Counting(), "function without arguments"),
        (ROBOT, lambda: nn.Flatten(2), "must give"),
    ],
)
def test_a_backbone_that_cannot_work_is_refused(space, backbone, message):
    with pytest.raises(SettingError, match=message):
        trainer(partial(Anything, space, UNIT), small(backbone=backbone))


def test_timms_resnet_gets_the_images_that_its_own_transform_would_give(demos):
    timm = import_timm()
    make = partial(timm.create_model, "resnet18.a1_in1k", num_classes=0)
    backbone, images = Backbone(make).eval(), torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    normalize = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone.module)).transforms[-1]
    torch.testing.assert_close(backbone(images), backbone.module(normalize(images / 255)))
    run = trainer(None, small(backbone=make, encoder_lr=0), dataset=demos)
    assert run.pretrain(2)["diagonal_loss"] > 0 and run.agent.controller.encoder.features == 2 * 512 + 2 + 3


def test_freezing_an_encoder_that_was_never_trained_is_named(demos):
    with pytest.warns(hl.HotloopWarning, match="stays random"):
        trainer(None, small(encoder_lr=0), dataset=demos).pretrain(1)
    source = trainer(None, small(), dataset=demos)
    source.pretrain(1)
    later = trainer(None, small(encoder_lr=0), dataset=demos, start_from=source.policy)
    later.pretrain(1)
    assert_same(later.agent.encoder.state_dict(), source.policy.controller.encoder.state_dict())


def test_the_preset_gives_up_its_resnet_for_encoders_that_are_not_shared():
    assert hl.FMQ.imitation(share_encoder=False).resnet == ()
