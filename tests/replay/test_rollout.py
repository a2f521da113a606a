import pytest
import torch
from toys import assert_same

from hotloop.errors import CapacityError
from hotloop.losses import generalized_advantages
from hotloop.replay.rollout import Rollout


@pytest.mark.parametrize(("terminates", "expected"), [(False, [1.75, 3, 2]), (True, [1.25, 1, 2])])
def test_advantages_at_an_episode_end(terminates, expected):
    ended = torch.tensor([False, True, False])
    found = generalized_advantages(
        torch.ones(3), torch.zeros(3), torch.tensor([0.0, 4, 2]), ended & terminates, ended, gamma=0.5, lam=0.5
    )
    assert found.tolist() == expected


@pytest.mark.parametrize("steps", [1, 2, 37, 128])
def test_advantages_equal_the_backward_recursion(steps):
    generator = torch.Generator().manual_seed(steps)
    reward, value, next_value, chance = torch.rand(4, steps, 5, generator=generator)
    terminated, ended = chance < 0.03, chance < 0.06
    expected = torch.zeros(steps + 1, 5)
    for t in reversed(range(steps)):
        delta = reward[t] + 0.99 * ~terminated[t] * next_value[t] - value[t]
        expected[t] = delta + 0.99 * 0.95 * ~ended[t] * expected[t + 1]
    assert_same(
        generalized_advantages(reward, value, next_value, terminated, ended, gamma=0.99, lam=0.95), expected[:-1], 1e-5
    )


def test_a_rollout_that_does_not_fit_is_refused():
    with pytest.raises(CapacityError, match="rollout_steps"):
        Rollout(10**9, 10**4, torch.zeros(100), torch.device("cpu"))


def test_steps_go_round_the_ring_in_any_dtype():
    example = {"image": torch.zeros(2, 2, dtype=torch.uint8), "half": torch.zeros((), dtype=torch.bfloat16)}
    rollout = Rollout(3, 2, example, torch.device("cpu"))
    for step in range(4):
        rollout.add({name: torch.stack([x + 2 * step, x + 2 * step + 1]) for name, x in example.items()})
    assert rollout.rows["image"][:, 1, 1].tolist() == rollout.rows["half"].tolist() == [6, 7, 2, 3, 4, 5]
    assert rollout.latest_rows().tolist() == [0, 1]


@pytest.mark.parametrize("step", [torch.zeros(1, 3), torch.zeros(2, 1), torch.zeros(2, 3, dtype=torch.float64)])
def test_a_step_of_another_shape_or_dtype_is_refused(step):
    with pytest.raises((RuntimeError, IndexError), match="index_copy_"):
        Rollout(3, 2, torch.zeros(3), torch.device("cpu")).add(step)
