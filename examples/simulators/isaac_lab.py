"""UNTRIED: written from Isaac Lab's documentation, and never run on Isaac Lab, which needs an NVIDIA GPU.

Start Isaac Sim's app as its tutorials do, and then:

    config.compute_final_obs = True  # in the releases that have it
    env = IsaacLab(gymnasium.make("Isaac-Cartpole-v0", cfg=config))
    hl.Trainer(env, hl.PPO(rollout_steps=16, actor_keys=("policy",)), device=env.device).train(10_000_000)
"""

import gymnasium as gym
import torch

import hotloop as hl
from hotloop.envs.base import restart_rows
from hotloop.trees import tree_map


class IsaacLab(hl.envs.TensorEnv):
    """A `ManagerBasedRLEnv`. Observations are its dict of groups, such as "policy" and "critic"."""

    def __init__(self, env):
        self.env, simulator = env, env.unwrapped
        self.num_envs, self.device = simulator.num_envs, torch.device(simulator.device)
        self.observation_space = gym.spaces.Dict(dict(simulator.single_observation_space))
        self.action_space = simulator.single_action_space
        self.finite_horizon = simulator.cfg.is_finite_horizon
        self.gives_finals = getattr(simulator.cfg, "compute_final_obs", False)
        self.always = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        if not (self.gives_finals or self.finite_horizon):
            self.warn_of_no_final_observation("Isaac Lab")

    def reset(self, seed):
        self.obs = tree_map(torch.clone, self.env.reset(seed=seed)[0])
        return self.obs, None

    def step(self, action):
        *results, extras = self.env.step(action.clone())
        obs, reward, terminated, truncated = tree_map(torch.clone, results)  # the simulator reuses its own
        ended = terminated | truncated
        # final_obs can linger from an earlier step, so only the flags say which of its rows count.
        finals = extras.get("final_obs", self.obs) if self.gives_finals else self.obs
        self.obs = obs
        if self.finite_horizon:  # the time limit is part of the task, so nothing follows it
            terminated = ended
        return hl.envs.Outcome(obs, restart_rows(ended, finals, obs), reward, terminated, truncated, self.always)

    def close(self):
        if self.env is not None:
            self.env.close()
            self.env = None
