"""n-step windows and frame stacks, at every kind of episode boundary."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from toys import VECTOR

import hotloop as hl
from hotloop.errors import FieldError, NonFiniteError, SlotError


def make(device, capacity=20, **settings):
    return hl.TransitionReplay(capacity, VECTOR, Discrete(2), device=device, seed=0, **{"gamma": 0.5} | settings)


def add(replay, obs, reward=0.0, next_obs=None, terminated=False, truncated=False):
    replay.add([[obs]], [0], [reward], [[obs + 1 if next_obs is None else next_obs]], [terminated], [truncated])


def contents(replay):
    """Everything that can be sampled: by stack of observations, (reward, next stack, discount)."""
    s = replay.sample(2000)
    columns = s.obs.flatten(1), s.reward, s.next_obs.flatten(1), s.discount
    return {tuple(o): (r, tuple(n), d) for o, r, n, d in zip(*(x.tolist() for x in columns), strict=True)}


def test_a_window_stops_at_the_write_position(device):
    replay = make(device, 4, n_step=3)
    for i in range(1, 7):
        add(replay, i, reward=i)
    assert len(replay) == 4 and contents(replay)[5,] == (8, (7,), 0.25)


@pytest.mark.parametrize(("ending", "target"), [("truncated", 4), ("terminated", 2)])
def test_a_window_stops_at_the_end_of_its_episode(device, ending, target):
    replay = make(device, n_step=3)
    add(replay, 0, 1)
    add(replay, 1, 2, next_obs=8, **{ending: True})
    add(replay, 50, 100)
    reward, (final,), discount = contents(replay)[0,]
    assert final == 8 and reward + discount * final == target


def test_an_unannounced_reset_begins_a_new_episode(device):
    replay = make(device, n_step=3)
    add(replay, 0, 1)
    add(replay, 50, 100)
    assert contents(replay) == {(0,): (1, (1,), 0.5), (50,): (100, (51,), 0.5)}


def test_a_nan_reward_is_left_out_and_reported(device):
    replay = make(device, n_step=3)
    add(replay, 0, 1)
    with pytest.raises(NonFiniteError, match="1 reward"):
        add(replay, 1, np.nan)
        replay.check()
    add(replay, 2, 4)
    assert contents(replay) == {(0,): (1, (1,), 0.5), (2,): (4, (3,), 0.5)}


@pytest.mark.parametrize(("n_step", "stack", "capacity"), [(1, 1, 30), (3, 1, 31), (1, 3, 30), (4, 4, 24), (2, 2, 3)])
def test_it_equals_a_list_of_episodes(device, n_step, stack, capacity):
    envs, rng = 3, np.random.default_rng(capacity)
    replay = make(device, capacity, num_envs=envs, n_step=n_step, frame_stack=stack)
    names = iter(range(10**6))
    episodes = [[{"obs": [next(names)], "rewards": [], "terminated": False}] for _ in range(envs)]

    def frames(episode, t):
        return tuple(episode["obs"][max(0, i)] for i in range(t - stack + 1, t + 1))

    def expected(episode, t):
        rewards = episode["rewards"][t : t + n_step]
        end = t + len(rewards)
        stops = episode["terminated"] and end == len(episode["rewards"])
        return sum(r * 0.5**i for i, r in enumerate(rewards)), frames(episode, end), 0 if stops else 0.5 ** len(rewards)

    for step in range(70):
        valid, terminated, truncated = rng.random((3, envs)) < [[0.9 if step else 1], [0.1], [0.1]]
        rewards, obs, next_obs = rng.integers(9, size=envs), np.full((envs, 1), -1.0), np.full((envs, 1), -2.0)
        for e in np.flatnonzero(valid):
            episode = episodes[e][-1]
            episode["obs"].append(next(names))
            episode["rewards"].append(rewards[e])
            episode["terminated"], (obs[e], next_obs[e]) = terminated[e], episode["obs"][-2:]
            if terminated[e] or truncated[e]:
                episodes[e].append({"obs": [next(names)], "rewards": [], "terminated": False})
        replay.add(obs, [0] * envs, rewards, next_obs, terminated, truncated, valid)

        lanes = [[(ep, t) for ep in lane for t in range(len(ep["rewards"]))] for lane in episodes]
        truth, found = {frames(*at): expected(*at) for lane in lanes for at in lane}, contents(replay)
        assert found.items() <= truth.items() and len(found) == len(replay)
        # Even if every step ended an episode, half of each lane would be transitions.
        assert all(frames(*at) in found for lane in lanes for at in lane[-max(1, capacity // envs // 2) :])


def test_priorities_apply_unless_overwritten_or_switched_off(device):
    replay, uniform = make(device, 4, alpha=1, epsilon=0), make(device, 4, prioritized=False)
    for memory in (replay, uniform):
        for i in range(4):
            add(memory, i)
        sample = memory.sample(4)
        add(memory, 4)
        add(memory, 5)
        memory.update_priorities(sample, torch.full((4,), 0.25))
    assert replay.sample(100).obs.flatten().long().bincount().tolist() == [0, 0, 10, 10, 40, 40]
    sample = uniform.sample(100)
    assert sample.data["obs"].flatten().long().bincount().tolist() == [0, 0, 25, 25, 25, 25]
    assert sample.weights.tolist() == [1] * 100
    uniform.load_state_dict(replay.state_dict())
    assert uniform.sample(100).obs.flatten().long().bincount().tolist() == [0, 0, 25, 25, 25, 25]


def test_bad_rows_and_indices_are_refused(device):
    replay = make(device, num_envs=2)
    with pytest.raises(FieldError, match="each of 2 environments"):
        add(replay, 0)
    with pytest.raises(SlotError):
        replay.update_priorities([0], [1.0])
    assert len(replay) == 0
