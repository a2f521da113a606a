"""`hl.PPO()`, shared by the three agents of simple_spread, beside a random policy. Needs the mpe2 package.

A score is the mean over 100 games of the agents' mean return.
"""

import argparse
import statistics

import numpy as np
import torch
from learning import EVALUATION_SEED
from mpe2 import simple_spread_v4

import hotloop as hl

GAMES = 100


def random_score():
    env, rng, returns = simple_spread_v4.parallel_env(), np.random.default_rng(0), np.zeros(GAMES)
    for game in range(GAMES):
        env.reset(seed=EVALUATION_SEED + game)
        while env.agents:
            rewards = env.step({agent: rng.integers(env.action_space(agent).n) for agent in env.agents})[1]
            returns[game] += statistics.mean(rewards.values())
    return returns


def trained_score(seed, steps, gamma):
    settings = hl.PPO(gamma=gamma)
    with hl.Trainer(simple_spread_v4.parallel_env, settings, seed=seed, device="cpu", progress=False) as trainer:
        trainer.train(steps)
        return trainer.evaluate(GAMES, seed=EVALUATION_SEED).returns


def show(name, returns):
    print(f"{name}: {returns.mean():.1f}, with a standard error of {returns.std() / GAMES**0.5:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1_000_000, help="of single agents")
    parser.add_argument("--gamma", type=float, default=hl.PPO.gamma)
    args = parser.parse_args()
    torch.set_num_threads(1)
    show("Random", random_score())
    for seed in args.seeds:
        show(f"Seed {seed}", trained_score(seed, args.steps, args.gamma))


if __name__ == "__main__":
    main()
