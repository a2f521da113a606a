"""The device-resident tasks against Gymnasium's own."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from hotloop.envs import make_env

# The corners of a box of states that reaches every wall, clamp and ending.
STATES = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Pendulum-v1": ([-9, -8], [9, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -12, -15], [np.pi, np.pi, 12, 15]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
every_task = pytest.mark.parametrize("name", STATES)


def random_actions(space, rows, rng):
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=rows)
    return rng.uniform(-3, 3, (rows, 1)).astype(np.float32)  # past the bounds, which both clip


@every_task
def test_one_step_from_anywhere_matches(name):
    rng, ours, theirs = np.random.default_rng(0), make_env(f"hotloop/{name}", 500, "cpu"), gym.make(name)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    ours.reset(0)
    states = rng.uniform(*STATES[name], ours.state.shape).astype(np.float32)
    actions = random_actions(ours.action_space, 500, rng)
    ours.state.copy_(torch.from_numpy(states))
    outcome = ours.step(torch.from_numpy(actions))
    for i in range(500):
        theirs.reset()
        theirs.unwrapped.state = states[i].astype(np.float64)
        obs, reward, terminated, *_ = theirs.step(actions[i])
        np.testing.assert_allclose(outcome.next_obs[i], obs, atol=1e-3 if name == "Acrobot-v1" else 1e-5)
        assert outcome.reward[i].item() == pytest.approx(reward, abs=1e-4) and outcome.terminated[i] == terminated
    assert outcome.terminated.any() == (name != "Pendulum-v1")


@every_task
def test_whole_episodes_match_step_by_step(name):
    rng, ours, theirs = np.random.default_rng(0), make_env(f"hotloop/{name}", 1, "cpu"), gym.make(name)
    assert ours.time_limit == theirs.spec.max_episode_steps
    ours.reset(0)
    theirs.reset()
    episodes = 0
    for action in random_actions(ours.action_space, 520, rng):
        theirs.unwrapped.state = ours.state[0].double().numpy()  # or chaos would grow float32's rounding
        obs, _, terminated, truncated, _ = theirs.step(action)
        outcome = ours.step(torch.as_tensor(action)[None])
        np.testing.assert_allclose(outcome.next_obs[0], obs, atol=1e-5)
        assert (outcome.terminated.item(), outcome.truncated.item()) == (terminated, truncated)
        assert torch.equal(outcome.obs, outcome.next_obs) != (terminated or truncated)
        if terminated or truncated:
            episodes += 1
            theirs.reset()
    assert episodes


@every_task
def test_starts_are_spread_alike(name):
    ours, theirs, starts = make_env(f"hotloop/{name}", 2000, "cpu"), gym.make(name).unwrapped, []
    ours.reset(0)
    theirs.reset(seed=0)
    for _ in range(2000):
        theirs.reset()
        starts.append(theirs.state)
    expected, found = (np.quantile(x, [0, 0.25, 0.5, 0.75, 1], axis=0) for x in (starts, ours.state))
    assert (abs(found - expected) <= 0.05 * np.ptp(starts, axis=0)).all()
