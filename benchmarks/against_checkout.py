"""Each agent's speed in this checkout against another, such as an earlier release. They take turns, on one thread.

The very same kernels can run a tenth faster in one process than in another, so each seed gets a new pair of them.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

# The algorithm, its settings, the environment, and the steps in a turn.
CASES = {
    "dqn": ("DQN", {"learning_starts": 100}, "CartPole-v1", 500),
    "dqn-uniform": ("DQN", {"learning_starts": 100, "prioritized": False, "n_step": 1}, "CartPole-v1", 500),
    "ppo": ("PPO", {}, "CartPole-v1", 2048),
    "fmq": ("FMQ", {"learning_starts": 100}, "Pendulum-v1", 50),
    "mpc": ("MPC", {"learning_starts": 50}, "Pendulum-v1", 30),
}
WARM_UP_TURNS = 4


def take_turns(name, compiled, seed):
    """In a process of its own: train for a turn whenever a line arrives, and print the processor seconds."""
    import torch

    import hotloop as hl

    torch.set_num_threads(1)
    algorithm, settings, env, steps = CASES[name]
    options = {"total_steps": 10**6, "compile": compiled, "seed": seed, "device": "cpu", "progress": False}
    trainer = hl.Trainer(env, getattr(hl, algorithm)(**settings), **options)
    for _ in sys.stdin:
        start = time.process_time()
        trainer.train(steps)
        print(time.process_time() - start, flush=True)


def median_ratio(name, compiled, checkouts, rounds, seed):
    """How many times as fast the first checkout is as the second."""
    command = [sys.executable, __file__, str(checkouts[1]), name, "--worker", "--seeds", str(seed)]
    command += ["--compile"] if compiled else []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(x / "src")}, **pipes) for x in checkouts]
    ratios = []
    for _ in range(WARM_UP_TURNS + rounds):
        seconds = []
        for worker in workers:
            print(file=worker.stdin, flush=True)
            seconds.append(float(worker.stdout.readline()))
        ratios.append(seconds[1] / seconds[0])
    for worker in workers:
        worker.communicate()
    return statistics.median(ratios[WARM_UP_TURNS:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (args.other / "src" / "hotloop").is_dir():
        parser.error(f"{args.other} has no src/hotloop")
    if args.worker:
        take_turns(args.names[0], args.compile, args.seeds[0])
        return
    checkouts = Path(__file__).resolve().parents[1], args.other.resolve()
    for name in args.names:
        ratios = [median_ratio(name, args.compile, checkouts, args.rounds, seed) for seed in args.seeds]
        print(f"| {name} | {statistics.median(ratios):.2f} | {', '.join(f'{x:.2f}' for x in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
