"""BC, IQL, FQL, RLPD and FMQ at equal budgets, offline and after fine-tuning: the mean return of 50 episodes.

Every method has the same networks' widths, batch and number of updates, and all but BC the same number of steps.
The files are found under HOTLOOP_TEST_DATA; docs/benchmarks.md says where they come from.
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import torch
from learning import EVALUATION_SEED

import hotloop as hl

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from fql import FQL
from iql import IQL

ENV = "Pendulum-v1"
FILES = {"random": "d3rlpy/pendulum_random_v1.1.0.h5", "expert": "imitation/pendulum_final.npz"}
# Each baseline's main setting, and for each file the value that was best on seed 100. --values tries others.
MAIN_SETTINGS = {
    "iql": ("inverse_temperature", {"random": 3.0, "expert": 0.3}),
    "fql": ("alpha", {"random": 0.003, "expert": 10.0}),
    "rlpd": ("initial_temperature", {"random": 1.0, "expert": 1.0}),
}
METHODS = ("bc", "iql", "fql", "rlpd", "fmq")


def load(name, env):
    with warnings.catch_warnings(action="ignore", category=hl.HotloopWarning):  # it guesses the time limit rightly
        return hl.load_dataset(Path(os.environ["HOTLOOP_TEST_DATA"], name), env)


def algorithm(method, dataset, args, **settings):
    settings |= {"hidden": tuple(args.hidden), "batch_size": args.batch_size}
    if method == "rlpd":  # it does not pretrain, so it spends all its updates while it takes steps
        ratio = (args.updates + args.steps) / args.steps
        return hl.SAC(critics=10, learning_starts=0, updates_per_step=ratio, actor_interval=round(ratio), **settings)
    if method in ("iql", "fql"):  # as FMQ does by itself
        settings["reward_scale"] = float(dataset.transitions().reward.square().mean().rsqrt())
    return {"bc": hl.BC, "iql": IQL, "fql": FQL, "fmq": hl.FMQ}[method](**settings)


def scores(method, settings, dataset, seed, args):
    """By phase and way of acting. A flow policy has its one-step score beside its default one."""
    envs, found = gym.make_vec(ENV, 50), {}
    with hl.Trainer(ENV, settings, dataset=dataset, seed=seed, device="cpu", progress=False) as trainer:
        phases = {"offline": (trainer.pretrain, args.updates), "online": (trainer.train, args.steps)}
        phases.pop({"bc": "online", "rlpd": "offline"}.get(method), None)
        for phase, (learn, length) in phases.items():
            learn(length)
            for way, options in trainer.policy.controller.ways_to_score().items():
                score = hl.evaluate(trainer.policy.with_options(**options), envs, 50, seed=EVALUATION_SEED)
                found[way, phase] = score.mean_return
    return found


def cell(values):
    return f"{statistics.median(values):,.0f} ({', '.join(f'{x:.0f}' for x in values)})" if values else ""


def compare(method, file, args):
    dataset, (name, chosen) = load(FILES[file], ENV), MAIN_SETTINGS.get(method, (None, {}))
    for setting in [{name: value} for value in args.values or [chosen[file]]] if name else [{}]:
        start = time.process_time()
        runs = [scores(method, algorithm(method, dataset, args, **setting), dataset, n, args) for n in args.seeds]
        seconds = (time.process_time() - start) / len(runs)
        for way in dict.fromkeys(way for way, _ in runs[0]):
            label = ", ".join(filter(None, [method.upper(), way, *(f"{k} {x:g}" for k, x in setting.items())]))
            cells = (cell([run[way, phase] for run in runs if (way, phase) in run]) for phase in ("offline", "online"))
            print(f"| {file} | {label} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=2000, help="offline")
    parser.add_argument("--steps", type=int, default=2000, help="online, with one update each")
    parser.add_argument("--hidden", nargs="+", type=int, default=[64, 64])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--values", nargs="+", type=float, help="of the method's main setting, to choose among")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Data | Method | Offline: median (seeds) | After fine-tuning | Processor seconds a seed |")
    print("|---|---|---|---|---|")
    for file in args.files:
        for method in args.methods:
            compare(method, file, args)


if __name__ == "__main__":
    main()
