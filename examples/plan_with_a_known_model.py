"""Swing a pendulum up with no learning at all: CEM plans through its equations of motion."""

import gymnasium as gym
import torch

import hotloop as hl

STEPS = 200


def pendulum(obs, torque):
    """Pendulum-v1 for a batch of rows: the next observation, the reward, and None since it never terminates."""
    angle, speed, torque = torch.atan2(obs[:, 1], obs[:, 0]), obs[:, 2], torque[:, 0]
    reward = -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2)
    speed = (speed + 0.05 * (15 * obs[:, 1] + 3 * torque)).clamp(-8, 8)
    angle = angle + 0.05 * speed
    return torch.stack([angle.cos(), angle.sin(), speed], 1), reward, None


device = "cuda" if torch.cuda.is_available() else "cpu"
envs = gym.make_vec("Pendulum-v1", 4, vectorization_mode="sync")
space = envs.single_action_space
planner = hl.planning.CEM(pendulum, space.low, space.high, horizon=15, iterations=3, warm_start=True, seed=0)
plan = hl.capture(planner.plan)  # on CUDA, the whole search is one launch

obs, returns = envs.reset(seed=0)[0], 0
for _ in range(STEPS):
    action = plan(torch.as_tensor(obs, device=device))
    obs, reward, *_ = envs.step(action.cpu().numpy())
    returns += reward
print(f"Mean return {returns.mean():.0f}; the height of each pendulum at the end, from -1 to 1: {obs[:, 0].round(2)}")
