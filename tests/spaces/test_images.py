"""Pixels are scaled, grids are not, and both train with the defaults."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from toys import Anything, small_dqn, small_ppo, trainer


def seen_by_an_encoder(space, value):
    seen = []

    class Spy(torch.nn.Module):
        def forward(self, x):
            seen.append(x)
            return x.flatten(1)[:, :4]

    policy = trainer(partial(Anything, space), small_dqn(encoder=lambda space: Spy(), frame_stack=1)).policy
    policy.act(np.full(space.shape, value, space.dtype))
    return seen[-1].unique().item()


@pytest.mark.parametrize(
    ("space", "value", "wanted"),
    [
        (Box(0, 255, (40, 40, 3), np.uint8), 51, 0.2),
        (Box(0, 255, (40, 40, 3), np.float32), 51, 0.2),
        (Box(0, 255, (3, 40, 40), np.int32), 51, 0.2),
        (Box(0, 65535, (40, 40, 1), np.uint16), 13107, 0.2),
        (Box(0, 1, (40, 40, 3), np.float32), 0.2, 0.2),
        (Box(0, 255, (7, 7, 3), np.uint8), 5, 5),
        (Box(0, 10, (20, 20, 3), np.uint8), 5, 5),
        (Box(-9, 9, (2, 512, 3), np.float32), 5, 5),
    ],
    ids=str,
)
def test_only_pixels_are_scaled(space, value, wanted):
    assert seen_by_an_encoder(space, value) == pytest.approx(wanted)


@pytest.mark.parametrize("small", [small_dqn, small_ppo])
@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (7, 7, 3), np.uint8),
        Box(0, 1, (6, 7, 2), np.int8),
        Box(0, 1, (4, 10, 10), bool),
        Box(-1, 1, (2, 512, 3)),
    ],
    ids=str,
)
def test_grids_train_with_the_default_encoder(space, small):
    assert trainer(partial(Anything, space), small(), num_envs=2).train(32)["updates"]


def test_random_spaces_keep_their_actions_through_training_saving_and_loading(tmp_path):
    outcome = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/random_spaces.py"))["outcome"]
    outcomes = [outcome(seed, tmp_path / str(seed), exports=False) for seed in range(16)]
    assert outcomes.count("equal, not exported") > 10
