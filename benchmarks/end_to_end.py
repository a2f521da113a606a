"""Training speed on CartPole beside Stable-Baselines3, at equal settings, on one thread."""

import argparse

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from timing import machine, microseconds_per_call

import hotloop as hl

ENV = "CartPole-v1"
ROUNDS = 15
RUN = 10**6  # what the schedules follow


def dqn_pair(device, batch_size=64, prioritized=False):
    shared = {"gamma": 0.99, "batch_size": batch_size, "learning_starts": 1000, "max_grad_norm": 10.0}
    ours = hl.DQN(
        **shared,
        lr=1e-3,
        lr_decay=False,
        hidden=(256, 256),
        layer_norm=False,
        capacity=100_000,
        updates_per_step=0.25,
        target_interval=100,
        huber_delta=1.0,
        epsilon_fraction=0.0,
        n_step=1,
        double=False,
        dueling=False,
        prioritized=prioritized,
    )
    theirs = sb3.DQN(
        "MlpPolicy",
        ENV,
        **shared,
        learning_rate=1e-3,
        policy_kwargs={"net_arch": [256, 256]},
        buffer_size=100_000,
        train_freq=4,
        target_update_interval=400,
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        device=device,
        seed=0,
    )
    return hl.Trainer(ENV, ours, total_steps=RUN, device=device, progress=False), theirs


def ppo_pair(device):
    shared = {"gamma": 0.99, "gae_lambda": 0.95}
    ours = hl.PPO(
        **shared,
        lr=3e-4,
        lr_decay=False,
        rollout_steps=128,
        epochs=4,
        minibatch_size=128,
        hidden=(64, 64),
        normalize_observations=False,
        normalize_returns=False,
    )
    envs = make_vec_env(ENV, 8, seed=0)
    theirs = sb3.PPO("MlpPolicy", envs, **shared, n_steps=128, n_epochs=4, batch_size=128, device=device, seed=0)
    return hl.Trainer(ENV, ours, num_envs=8, total_steps=RUN, device=device, progress=False), theirs


def race(name, ours, theirs, steps, device, rounds=ROUNDS):
    turns = {"ours": lambda: ours.train(steps), "theirs": lambda: theirs.learn(steps, reset_num_timesteps=False)}
    rates = [steps / time * 1e6 for time in microseconds_per_call(turns, 1, rounds, device).values()]
    return f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[0] / rates[1]:.2f} |"


def table(device, rounds=ROUNDS):
    yield "| Steps a second | hotloop | Stable-Baselines3 | Ratio |\n|---|---|---|---|"
    yield race("DQN on CartPole", *dqn_pair(device), 1200, device, rounds)
    yield race("PPO on CartPole", *ppo_pair(device), 4096, device, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    print(machine(device), *table(device), sep="\n")
