"""What BC and offline DQN score with their defaults over 50 episodes, seed by seed, on one thread.

The files are found under HOTLOOP_TEST_DATA; docs/benchmarks.md says where they come from.
"""

import argparse
import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from baselines import cell, load
from learning import EVALUATION_SEED

import hotloop as hl


class Experiment(NamedTuple):
    kind: type
    file: str | None  # None is a clumsy script's play
    env: str
    limit: int


EXPERIMENTS = {
    "bc-cartpole": Experiment(hl.BC, "stable_baselines/expert_cartpole.npz", "CartPole-v1", 500),
    "bc-pendulum": Experiment(hl.BC, "imitation/pendulum_final.npz", "Pendulum-v1", 200),
    "bc-acrobot": Experiment(hl.BC, None, "Acrobot-v1", 500),
    "dqn-cartpole": Experiment(hl.DQN, "d3rlpy/cartpole_v1.1.0.h5", "CartPole-v1", 200),
    "dqn-cartpole-expert": Experiment(hl.DQN, "stable_baselines/expert_cartpole.npz", "CartPole-v1", 500),
    "dqn-acrobot": Experiment(hl.DQN, None, "Acrobot-v1", 500),
}


def clumsy_acrobot():
    """It swings with the second joint, but acts at random half of the time."""
    rng = np.random.default_rng(0)
    return hl.record(lambda obs: rng.integers(3) if rng.random() < 0.5 else 2 * int(obs[5] > 0), "Acrobot-v1", 30)


def score(experiment, settings, dataset, seed, updates):
    trainer = hl.Trainer(None, experiment.kind(**settings), dataset=dataset, seed=seed, device="cpu", progress=False)
    trainer.pretrain(updates)
    envs = gym.make_vec(experiment.env, 50, max_episode_steps=experiment.limit)
    return hl.evaluate(trainer.policy, envs, 50, seed=EVALUATION_SEED).mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=5000)
    parser.add_argument("--cql-weights", nargs="+", type=float, help="for DQN, in the place of its default")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Run | The data's return | Median (seeds) | Processor seconds a seed |\n|---|---|---|---|")
    for name in args.names:
        experiment = EXPERIMENTS[name]
        dataset = load(experiment.file, experiment.env) if experiment.file else clumsy_acrobot()
        weights = args.cql_weights if experiment.kind is hl.DQN else None
        for settings in [{"cql_weight": weight} for weight in weights] if weights else [{}]:
            start = time.process_time()
            scores = [score(experiment, settings, dataset, seed, args.updates) for seed in args.seeds]
            label = ", ".join([name, *(f"{key} {value:g}" for key, value in settings.items())])
            seconds, recorded = (time.process_time() - start) / len(scores), dataset.episode_returns.mean()
            print(f"| {label} | {recorded:,.0f} | {cell(scores)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
