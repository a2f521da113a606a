"""rsl_rl's PPO at its usual settings, on one of hotloop's tensor environments. Needs the rsl-rl-lib package."""

import contextlib
import io

import gymnasium as gym
import numpy as np
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import hotloop as hl


class Springs(hl.envs.DeviceTask):
    """Twelve masses to hold at their goals, with a quadruped's 48 observations and 12 actions but cheap physics."""

    observation_space, action_space = (gym.spaces.Box(-np.inf, np.inf, (size,)) for size in (48, 12))
    start_noise, time_limit, reach = 24, 1000, 4.0

    def start(self, noise):
        position, goal = (2 * noise - 1).chunk(2, 1)
        return torch.cat([position, torch.zeros_like(noise), goal], 1)

    def advance(self, state, action):
        position, velocity, _, goal = state.chunk(4, 1)
        velocity = 0.9 * velocity + 0.1 * (action - position)
        position = position + 0.2 * velocity
        reward = (-(position - goal).square().mean(1)).exp()
        return torch.cat([position, velocity, action, goal], 1), reward, position.abs().amax(1) > self.reach


class ForRslRl(VecEnv):
    def __init__(self, task, seed=0):
        self.task, self.num_envs, self.device, self.cfg = task, task.num_envs, task.device, {}
        self.num_actions, self.max_episode_length = task.action_space.shape[0], task.time_limit
        self.obs, self.episode_length_buf = task.reset(seed)[0].clone(), task.elapsed

    def get_observations(self):
        return TensorDict({"state": self.obs}, [self.num_envs])

    def step(self, actions):
        outcome = self.task.step(actions)
        self.obs, time_outs = outcome.obs.clone(), outcome.truncated & ~outcome.terminated
        return self.get_observations(), outcome.reward, outcome.terminated | time_outs, {"time_outs": time_outs}


def runner(task, hidden=(512, 256, 128), normalize=True, compiled=False):
    """Every setting of the algorithm is rsl_rl's own default."""
    model = {"class_name": "MLPModel", "hidden_dims": hidden, "activation": "elu", "obs_normalization": normalize}
    config = {
        "num_steps_per_env": 24,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["state"], "critic": ["state"]},
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
        "torch_compile_mode": "default" if compiled else None,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return OnPolicyRunner(ForRslRl(task), config, device=str(task.device))
