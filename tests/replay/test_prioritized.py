"""Bad input and saving. Sampling itself is tested on every device in tests/gpu."""

import numpy as np
import pytest
import torch
from toys import assert_same, snapshot

import hotloop as hl
from hotloop import errors
from hotloop.graphs.shortcuts import as_on_a_card

EXAMPLE = {"obs": torch.zeros(3), "action": torch.tensor(0)}


def rows(count):
    return {"obs": torch.randn(count, 3), "action": torch.arange(count)}


def filled(count=6, capacity=10, **settings):
    replay = hl.PrioritizedReplay(capacity, EXAMPLE, device="cpu", **{"seed": 0} | settings)
    replay.add(rows(count))
    return replay


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.add({"obs": torch.zeros(2, 3)}), errors.FieldError, r"lacks \['action'\]"),
        (lambda r: r.add(rows(2) | {"extra": [1, 2]}), errors.FieldError, r"unknown \['extra'\]"),
        (lambda r: r.add(rows(2) | {"obs": torch.zeros(2, 4)}), errors.FieldError, r"'obs' has shape \(2, 4\)"),
        (lambda r: r.add(rows(2) | {"action": [1, 2, 3]}), errors.FieldError, "same number of rows"),
        (lambda r: r.add(rows(2) | {"action": [0.5, 1]}), errors.FieldError, "cut off"),
        (lambda r: r.add(rows(2) | {"action": ["a", "b"]}), errors.FieldError, "array of numbers"),
        (lambda r: r.add(EXAMPLE), errors.FieldError, "leading axis"),
        (lambda r: r.update_priorities([0, 6], [9.0, 9]), errors.SlotError, "Index 6"),
        (lambda r: r.update_priorities([-1], [9.0]), errors.SlotError, "Index -1"),
        (lambda r: r.update_priorities([0.5], [9.0]), errors.FieldError, "whole numbers"),
        (lambda r: r.update_priorities([0, 1], [9.0]), errors.FieldError, "one for each of 2"),
        (lambda r: r.sample(0), errors.SettingError, "batch_size"),
        (lambda r: r.load_state_dict(filled(capacity=11).state_dict()), errors.CheckpointError, "does not fit"),
    ],
)
def test_bad_input_leaves_the_replay_whole(call, error, message):
    replay = filled()
    before = snapshot(replay)
    with pytest.raises(error, match=message):
        call(replay)
    assert_same(replay.state_dict(), before)


@pytest.mark.parametrize(
    "setting", [{"capacity": 0}, {"capacity": 1e3}, {"alpha": -1}, {"beta_start": 2}, {"epsilon": np.nan}]
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(errors.SettingError, match=next(iter(setting))):
        filled(**setting)


def test_nothing_to_sample_is_an_error():
    replay = filled(0, epsilon=0)
    assert not replay.can_sample(1)
    with pytest.raises(errors.EmptyReplayError, match="empty"):
        replay.sample(1)
    replay.add(rows(1))
    replay.update_priorities([0], [0.0])
    with pytest.raises(errors.EmptyReplayError, match="priority above 0"):
        replay.sample(1)


def test_halving_is_reported_and_the_suggested_capacity_is_exact():
    with pytest.warns(hl.HotloopWarning, match="halved to 2,500"):
        assert filled(capacity=10_000, max_bytes=100_000, max_halvings=3).capacity == 2500
    with pytest.raises(errors.CapacityError) as caught:
        filled(capacity=10_000, max_bytes=100_000)
    fits = int(str(caught.value).split("Use a capacity of ")[1].split()[0].replace(",", ""))
    assert filled(capacity=fits, max_bytes=100_000).capacity == fits
    with pytest.raises(errors.CapacityError):
        filled(capacity=fits + 1, max_bytes=100_000)


def test_beta_anneals_by_steps_and_not_by_sampling():
    replay, betas = filled(beta_steps=1000), []
    for _ in range(2001):
        replay.sample(1)
        betas.append(replay.beta)
        replay.step()
    assert [betas[k] for k in (0, 500, 1000, 2000)] == pytest.approx([0.4, 0.7, 1, 1])


def test_alpha_zero_is_uniform():
    replay = filled(alpha=0)
    replay.update_priorities(np.arange(6), torch.arange(6.0, requires_grad=True)[:, None])
    sample = replay.sample(60)
    assert sample.indices.bincount().tolist() == [10] * 6 and sample.weights.tolist() == [1] * 60


def test_a_loaded_state_gives_the_same_next_batch_and_the_global_generator_is_left_alone():
    replay, other, data = filled(25), filled(1, seed=5), torch.rand(8)
    before = torch.get_rng_state()
    replay.update_priorities(replay.sample(8), data)
    replay.step()
    other.load_state_dict(replay.state_dict())
    assert_same(other.sample(8), replay.sample(8))
    assert other.beta == replay.beta and torch.get_rng_state().equal(before)


def test_any_field_name_dtype_and_nesting_will_do():
    example = {"a.b": torch.zeros(2, dtype=torch.bfloat16), "training": {"flag": False}}
    replay = hl.PrioritizedReplay(4, example, device="cpu")
    replay.add({"a.b": np.array([[2.0, 1.0]])[:, ::-1], "training": {"flag": [True]}})
    expected = {"a.b": torch.tensor([[1, 2]], dtype=torch.bfloat16), "training": {"flag": torch.tensor([True])}}
    assert_same(replay.sample(1).data, expected)


def test_the_direct_steps_give_what_the_kernels_give_and_leave_each_sample_to_its_caller():
    def play():
        replay, samples = filled(), []
        for size in (4, 4, 7, 1, 4):
            with torch.inference_mode(size == 4 and not samples):
                samples.append(replay.sample(size))
            replay.add(rows(3))  # which overwrites some of the sample's rows
            replay.update_priorities(samples[-1], torch.arange(size) + 0.5)
        return samples, replay.state_dict()

    torch.manual_seed(0)
    direct = play()
    with as_on_a_card():
        torch.manual_seed(0)
        assert_same(direct, play())


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64])
def test_a_large_field_starts_empty_and_keeps_its_rows(dtype):
    replay = hl.PrioritizedReplay(2**20, {"x": torch.zeros(5, dtype=dtype)}, device="cpu")
    assert not replay.fields.tensors["x"].any()
    replay.add({"x": torch.ones(3, 5, dtype=dtype)})
    assert_same(replay.sample(2).data["x"], torch.ones(2, 5, dtype=dtype))
