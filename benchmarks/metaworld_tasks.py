"""Meta-World's tasks with a new layout for each episode, and demonstrations from its scripted experts.

This needs metaworld==3.1.1, and so mujoco==3.3.0.
"""

import warnings

import gymnasium as gym
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
from metaworld.policies import ENV_POLICY_MAP

import hotloop as hl

EPISODE_STEPS, DEMONSTRATIONS, EXPERT_NOISE = 100, 50, 0.1


class Task(gym.Env):
    """`sensor_noise` is the deviation of the noise on every entry of the observation."""

    def __init__(self, name, sensor_noise=0.0):
        self.sim, self.sensor_noise = (
            ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{name}-goal-observable"](seed=0),
            sensor_noise,
        )
        self.sim._freeze_rand_vec, self.sim.seeded_rand_vec = False, True  # or it keeps one layout for good
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.sim.observation_space.shape, np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (4,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sim.np_random, self.steps = self.np_random, 0
        return self._sensed(self.sim.reset()[0]), {}

    def step(self, action):
        obs, reward, _, _, info = self.sim.step(action)
        self.steps += 1
        return (
            self._sensed(obs),
            float(reward),
            False,
            self.steps >= EPISODE_STEPS,
            {"is_success": bool(info["success"])},
        )

    def _sensed(self, obs):
        self.true_obs = obs
        return (obs + self.np_random.normal(0, self.sensor_noise, obs.shape)).astype(np.float32)


def demonstrations(name, seed, *, speed=1.0, sensor_noise=0.0):
    """`speed` scales the expert's arm moves. The expert sees the true state."""
    env, expert, rng = Task(name, sensor_noise), ENV_POLICY_MAP[name](), np.random.default_rng(seed)

    def act(_):
        with warnings.catch_warnings(action="ignore"):  # the experts ask for more than the bounds, and say so
            action = np.clip(expert.get_action(env.true_obs.copy()), -1, 1) * [speed, speed, speed, 1]
        return np.clip(action + rng.normal(0, EXPERT_NOISE, 4), -1, 1).astype(np.float32)

    return hl.record(act, env, DEMONSTRATIONS, seed=seed)
