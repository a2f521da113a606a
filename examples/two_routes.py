"""Demonstrations pass an obstacle on either side. A flow policy keeps both routes; a Gaussian averages them.

Draws two_routes.png, which needs the viz extra.
"""

from itertools import product

import gymnasium as gym
import numpy as np
import torch

import hotloop as hl

RADIUS, CHUNK = 0.15, 10


class TwoRoutes(hl.envs.DeviceTask):
    """From the bottom to the goal at (0, 0.8), which pays 1. Touching the obstacle in the middle ends the episode."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(-1, 1, (2,))
    start_noise, time_limit = 2, 50

    def start(self, noise):
        return torch.stack([0.1 * noise[:, 0] - 0.05, -0.5 - 0.1 * noise[:, 1]], 1)

    def advance(self, position, action):
        position = position + 0.1 * action
        arrived = position[:, 0].hypot(position[:, 1] - 0.8) < 0.2
        return position, arrived.float(), arrived | (position.norm(dim=1) < RADIUS)


def demonstrations(starts=100):
    """From each start, one episode goes left and one goes right."""
    rng, played = np.random.default_rng(0), []
    for start, side in product(rng.uniform([-0.05, -0.6], [0.05, -0.5], (starts, 2)), (-1, 1)):
        path, actions = [start], []
        for waypoint in ([0.8 * side, 0], [0.8 * side, 0.2], [0, 0.8]):
            while (distance := np.linalg.norm(waypoint - path[-1])) > 0.1:
                actions.append(np.clip(0.9 * (waypoint - path[-1]) / distance + rng.normal(0, 0.1, 2), -1, 1))
                path.append(path[-1] + 0.1 * actions[-1])
        played.append({"observations": np.float32(path), "actions": np.float32(actions)})
    spaces = {"observation_space": TwoRoutes.observation_space, "action_space": TwoRoutes.action_space}
    return hl.OfflineDataset.from_episodes(played, **spaces)


def flow_policy(dataset, updates, seed=0):
    trainer = hl.Trainer(None, hl.FMQ(chunk=CHUNK, hidden=(64,) * 5, lr=8e-3), dataset=dataset, seed=seed)
    trainer.pretrain(updates)
    return trainer.policy


class GaussianPolicy:
    """Plays the mean of the Gaussian that fits the same chunks best."""

    def __init__(self, dataset, updates):
        self.network, self.pending = hl.nets.MLP(2, (128, 128), 2 * CHUNK), []
        optimizer = hl.Adam(self.network.parameters())
        for update in range(updates):
            optimizer.lr.fill_(1e-3 * (1 - update / updates))
            batch = dataset.sample(256, chunk=CHUNK)
            optimizer.minimize((self.network(batch.obs) - batch.action).square().mean())

    def reset(self):
        self.pending = []

    def act_batch(self, obs):
        self.pending = self.pending or list(self.network(obs).detach().split(2, 1))
        return self.pending.pop(0)


def play(policy, episodes=50, seed=0):
    """The positions, [time, episodes, 2], and the shares of episodes that arrive, go left and go right."""
    env, arrived, playing = TwoRoutes(episodes, device="cpu"), torch.zeros(episodes), torch.ones(episodes, dtype=bool)
    paths = [env.reset(seed)[0].clone()]
    policy.reset()
    while playing.any():
        outcome = env.step(policy.act_batch(paths[-1]).cpu())
        paths.append(torch.where(playing[:, None], outcome.next_obs, paths[-1]))
        arrived += outcome.reward * playing
        playing &= ~(outcome.terminated | outcome.truncated)
    paths = torch.stack(paths)
    side = paths[:, :, 0].mean(0) * (paths[-1, :, 1] > 0)
    return paths, [share.float().mean().item() for share in (arrived, side < 0, side > 0)]


def draw(policies, file):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(policies), figsize=(3.2 * len(policies), 3.3), layout="constrained")
    for panel, (name, policy) in zip(panels, policies.items(), strict=True):
        paths, shares = play(policy)
        summary = "return {:.2f}, left {:.0%}, right {:.0%}".format(*shares)
        print(f"{name}: {summary}")
        panel.plot(*paths.unbind(2), color="C0", alpha=0.4, linewidth=1)
        panel.add_patch(pyplot.Circle((0, 0), RADIUS, color="0.6"))
        panel.add_patch(pyplot.Circle((0, 0.8), 0.2, color="C2", alpha=0.4))
        panel.set(title=f"{name}\n{summary}", xlim=(-1.1, 1.1), ylim=(-0.8, 1.1), aspect=1, xticks=[], yticks=[])
    figure.savefig(file, dpi=80)


if __name__ == "__main__":
    data = demonstrations()
    draw({"Flow map, one step": flow_policy(data, 12_000), "Gaussian": GaussianPolicy(data, 1_000)}, "two_routes.png")
