"""The replay, the optimiser and graph capture in a hand-written DQN loop, with no trainer."""

import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import hotloop as hl

STEPS = 20_000

device = "cuda" if torch.cuda.is_available() else "cpu"
env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
target = copy.deepcopy(network).requires_grad_(False)
optimizer = hl.Adam(network.parameters(), lr=1e-3, max_grad_norm=10)
replay = hl.TransitionReplay(
    STEPS, env.observation_space, env.action_space, n_step=3, beta_steps=STEPS // 4, device=device, seed=0
)


@hl.capture  # on CUDA, all of this is one launch
def update():
    batch = replay.sample(128)
    goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
    errors = network(batch.obs).gather(1, batch.action[:, None])[:, 0] - goal
    optimizer.minimize((batch.weights * errors**2).mean())
    replay.update_priorities(batch, errors)
    replay.step()


obs, episode_return, returns = env.reset(seed=0)[0], 0.0, []
for step in range(1, STEPS + 1):
    explore = rng.random() < max(0.05, 1 - 5 * step / STEPS)
    action = int(rng.integers(2) if explore else network(torch.tensor(obs, device=device)).argmax())
    next_obs, reward, terminated, truncated, _ = env.step(action)
    replay.add([obs], [action], [reward], [next_obs], [terminated], [truncated])
    obs, episode_return = next_obs, episode_return + reward
    if terminated or truncated:
        returns.append(episode_return)
        obs, episode_return = env.reset()[0], 0.0
    if step % 4 == 0 and replay.can_sample(128):
        update()
    if step % 400 == 0:
        target.load_state_dict(network.state_dict())
    if step % (STEPS // 10) == 0:
        optimizer.check()  # a captured step counts its NaNs, and these raise them
        replay.check()
        print(f"step {step:>6}: return {np.mean(returns[-10:]):.0f}")
