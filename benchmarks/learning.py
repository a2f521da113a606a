"""What the last policy scores over 50 episodes, seed by seed, on one thread."""

import argparse
import statistics
import time
from typing import NamedTuple

import gymnasium as gym
import torch

import hotloop as hl

EVALUATION_SEED = 10_000


class Experiment(NamedTuple):
    env: object
    algorithm: object
    steps: int
    seeds: int
    num_envs: int | None = None
    compile: bool = False


def cartpole_without_velocities():
    env = gym.make("CartPole-v1")
    low, high = env.observation_space.low, env.observation_space.high
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], gym.spaces.Box(low[::2], high[::2]))


EXPERIMENTS = {
    "dqn-cartpole": Experiment("CartPole-v1", hl.DQN(), 50_000, 5),
    "dqn-acrobot": Experiment("Acrobot-v1", hl.DQN(), 100_000, 5),
    "dqn-quantiles": Experiment("CartPole-v1", hl.DQN(quantiles=16), 50_000, 3),
    "ppo-cartpole": Experiment("CartPole-v1", hl.PPO(), 100_000, 3),
    "ppo-acrobot": Experiment("Acrobot-v1", hl.PPO(), 100_000, 3),
    "ppo-pendulum": Experiment("Pendulum-v1", hl.PPO(), 100_000, 3),
    "ppo-hidden-recurrent": Experiment(
        cartpole_without_velocities, hl.PPO(recurrent=True, minibatch_size=512), 300_000, 3
    ),
    "ppo-hidden-feed-forward": Experiment(cartpole_without_velocities, hl.PPO(minibatch_size=512), 300_000, 3),
    "ppo-doom": Experiment("VizdoomBasic-v1", hl.PPO(), 100_000, 3),
    "dqn-doom": Experiment("VizdoomBasic-v1", hl.DQN(), 100_000, 1, num_envs=4),
    "ppo-cartpole-1024": Experiment("hotloop/CartPole-v1", hl.PPO(), 5 * 10**6, 3, num_envs=1024),
    "ppo-cartpole-4096": Experiment("hotloop/CartPole-v1", hl.PPO(), 5 * 10**6, 3, num_envs=4096),
    "ppo-pendulum-1024": Experiment("hotloop/Pendulum-v1", hl.PPO(), 5 * 10**6, 3, num_envs=1024),
    "ppo-pendulum-4096": Experiment("hotloop/Pendulum-v1", hl.PPO(), 5 * 10**6, 3, num_envs=4096),
    "dqn-cartpole-256": Experiment("hotloop/CartPole-v1", hl.DQN(), 2 * 10**6, 3, num_envs=256),
    "fmq-pendulum-256": Experiment("hotloop/Pendulum-v1", hl.FMQ(), 200_000, 1, num_envs=256),
    "sac-pendulum": Experiment("Pendulum-v1", hl.SAC(), 10_000, 3),
    "sac-halfcheetah": Experiment("HalfCheetah-v5", hl.SAC(), 100_000, 3, compile=True),
    "sac-walker": Experiment("Walker2d-v5", hl.SAC(), 100_000, 3, compile=True),
}


def score(experiment, seed, device):
    env, algorithm, steps, _, num_envs, compiled = experiment
    options = {"num_envs": num_envs, "compile": compiled, "seed": seed, "device": device, "progress": False}
    with hl.Trainer(env, algorithm, **options) as trainer:
        trainer.train(steps // (num_envs or 1) * (num_envs or 1))
        return trainer.evaluate(50, seed=EVALUATION_SEED).mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--seeds", nargs="+", type=int, help="instead of 0, 1, 2, ...")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.names:
        experiment, start = EXPERIMENTS[name], time.perf_counter()
        scores = [score(experiment, seed, args.device) for seed in args.seeds or range(experiment.seeds)]
        seconds = (time.perf_counter() - start) / len(scores)
        listed = ", ".join(f"{x:.1f}" for x in scores)
        print(f"| {name} | {statistics.median(scores):.1f} | {listed} | {seconds:.0f} s a seed |", flush=True)


if __name__ == "__main__":
    main()
