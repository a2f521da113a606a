import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text
from toys import MIXED_ACTIONS, NESTED

from hotloop.errors import SpaceError
from hotloop.spaces import ActionCodec, ObservationCodec, extract_action, rescale
from hotloop.spaces.structure import space_from_json, space_to_json

CPU = torch.device("cpu")
LOW, HIGH = np.float32([-2, 0]), np.float32([2, 10])


def test_rescale_and_its_inverse():
    assert rescale([1, 7.5], LOW, HIGH).tolist() == [0.5, 0.5]
    assert rescale([0.5, 0.5], -1, 1, LOW, HIGH).tolist() == [1, 7.5]
    assert rescale([3.0], 3, 3, 0, 10).tolist() == [5]


@pytest.mark.parametrize("args", [([2.1], -2, 2), ([np.nan], -2, 2), ([0.0], -np.inf, 2), ([0.0], -1, 1, 1, -1)])
def test_rescale_refuses(args):
    with pytest.raises(SpaceError):
        rescale(*args)


def test_extraction():
    assert extract_action([[0.1, 0.2, 0.9, 0.0]], Discrete(4, start=7)).tolist() == [9]
    assert extract_action([[1, 2]], MultiDiscrete([2, 3])).tolist() == [[1, 2]]
    asymmetric = Box(np.float32([2, -10]), np.float32([6, 0]))
    assert extract_action([[0.0, 0], [5, -5]], asymmetric).tolist() == [[4, -5], [6, -10]]
    with pytest.raises(SpaceError, match="batch of outputs"):
        extract_action([0.0, 0], asymmetric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ends_of_the_range_never_overshoot(dtype):
    low, high = np.sort(np.random.default_rng(0).normal(size=(2, 500)) * 100, axis=0).astype(dtype)
    space = Box(low, high, dtype=dtype)
    assert all(row.numpy() in space for row in extract_action(torch.tensor([[-1.0], [1.0]]).expand(2, 500), space))


@pytest.mark.parametrize("extreme", [np.inf, np.finfo(np.float32).max])
def test_an_unbounded_coordinate_passes_unscaled_or_is_named(extreme):
    space = Box(np.float32([0, -extreme]), np.float32([4, extreme]))
    assert ActionCodec(space, CPU).decode(torch.tensor([[0.5, 7.0]])).tolist() == [[3, 7]]
    with pytest.raises(SpaceError, match="dimension 1"):
        extract_action([[0.0, 0.0]], space)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)], ids=["channels first", "channels last"])
def test_a_bright_pixel_stays_where_it_is(axes):
    image = torch.zeros(3, 48, 64, dtype=torch.uint8)
    image[1, 5, 40] = 255
    given = image.permute(axes).contiguous()
    codec = ObservationCodec(Box(0, 255, given.shape, np.uint8), CPU)
    assert codec.space == Box(0, 255, (3, 48, 64), np.uint8) and codec.encode(given[None])[0].equal(image)


@pytest.mark.parametrize(
    ("shape", "expected"), [((84, 84), (1, 84, 84)), ((4, 40, 50, 3), (12, 40, 50)), ((128,), (128,))]
)
def test_greyscale_stacks_and_vectors_of_bytes(shape, expected):
    space = ObservationCodec(Box(0, 255, shape, np.uint8), CPU).space
    assert space.shape == expected and space.dtype == (np.uint8 if len(expected) == 3 else np.float32)


def test_an_ambiguous_image_needs_its_layout():
    space = Dict(view=Box(0, 255, (4, 64, 3), np.uint8))
    with pytest.raises(SpaceError, match=r"'view'.*image_layout"):
        ObservationCodec(space, CPU)
    assert ObservationCodec(space, CPU, "channels_last").space["view"].shape == (3, 4, 64)


def test_categories_count_from_zero():
    assert ObservationCodec(Discrete(4, start=-2), CPU).encode(torch.tensor([-2, 1])).tolist() == [0, 3]


def test_an_unsupported_space_is_named_by_its_key():
    with pytest.raises(SpaceError, match=r"\['inner'\]\['mission'\]"):
        ObservationCodec(Dict(inner=Dict(mission=Text(5))), CPU)
    with pytest.raises(SpaceError, match="MultiDiscrete"):
        ActionCodec(Box(0, 5, (2,), np.int64), CPU)


@pytest.mark.parametrize("space", [NESTED, MIXED_ACTIONS, Box(-np.inf, HIGH), MultiBinary([2, 3])])
def test_a_space_survives_json(space):
    record = space_to_json(space)
    rebuilt = space_from_json(json.loads(json.dumps(record)))
    assert space_to_json(rebuilt) == record and all(rebuilt.sample() in space for _ in range(5))
