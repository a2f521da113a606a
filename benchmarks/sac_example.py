"""The SAC example on Pendulum-v1: its score, and its speed beside Stable-Baselines3's SAC at equal settings."""

import argparse
import runpy
import statistics
from pathlib import Path

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from learning import EVALUATION_SEED
from timing import machine, microseconds_per_call

import hotloop as hl

SAC = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sac.py"))["SAC"]
ENV = "Pendulum-v1"


def speed():
    s = SAC()
    ours = hl.Trainer(ENV, s, total_steps=10**6, device="cpu", progress=False)
    settings = {"learning_rate": s.lr, "buffer_size": s.capacity, "learning_starts": s.learning_starts, "tau": s.tau}
    network = {"net_arch": list(s.hidden)}
    theirs = sb3.SAC("MlpPolicy", ENV, **settings, batch_size=s.batch_size, policy_kwargs=network, device="cpu")
    turns = {"ours": lambda: ours.train(120), "theirs": lambda: theirs.learn(120, reset_num_timesteps=False)}
    rates = [120e6 / taken for taken in microseconds_per_call(turns, 1, 9).values()]
    return f"| {rates[0]:.0f} | {rates[1]:.0f} | {rates[0] / rates[1]:.2f} |"


def learning():
    scores = []
    for seed in range(3):
        trainer = hl.Trainer(ENV, SAC(), seed=seed, device="cpu", progress=False)
        trainer.train(15_000)
        scores.append(trainer.evaluate(50, seed=EVALUATION_SEED, env=gym.make_vec(ENV, 50)).mean_return)
    return f"| {statistics.median(scores):.1f} | {', '.join(f'{x:.1f}' for x in scores)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "learning"])
    torch.set_num_threads(1)
    print(machine(), globals()[parser.parse_args().part](), sep="\n")
