"""A run's hard life: kills at random moments, ten minutes of each agent, a 4 GB replay, and the import."""

import argparse
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch

import hotloop as hl
from hotloop import cli
from hotloop.io.archive import Archive

AGENTS = {
    "dqn": ("CartPole-v1", hl.DQN(capacity=10_000)),
    "ppo": ("CartPole-v1", hl.PPO()),
    "fmq": ("Pendulum-v1", hl.FMQ(capacity=2000)),
    "mpc": ("Pendulum-v1", hl.MPC(capacity=400, horizon=10)),
}


def kills(count=50):
    """SIGKILL, then --resume. A checkpoint after every 64 steps makes many of the kills land inside a save."""

    def start(folder):
        command = ["train", "dqn", "hotloop/CartPole-v1", "--run-dir", folder, "--resume", "--steps", "60000"]
        command += ["--num-envs", "16", "--updates-per-step", "0.0625", "--capacity", "5000", "--episodes", "0"]
        command += ["--checkpoint-every", "64", "--log-every", "48", "--no-tensorboard"]
        process = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(cli.main(command)))
        process.start()
        return process

    def logged_bytes(folder):
        return sum(file.stat().st_size for file in Path(folder).glob("metrics.jsonl"))

    hl.Trainer("hotloop/CartPole-v1", hl.DQN(learning_starts=0), progress=False).train(20)  # forks then start warm
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as broken:
        began, rng, landed = time.monotonic(), random.Random(0), 0
        start(unbroken).join()
        share = (time.monotonic() - began) / count
        for _ in range(count):
            before, process = logged_bytes(broken), start(broken)
            while process.is_alive() and logged_bytes(broken) <= before:  # so that the kill lands in training
                time.sleep(0.01)
            process.join(rng.uniform(0, share))
            landed += process.is_alive()
            process.kill()
            process.join()
        reached = hl.Trainer.load(Path(broken, "checkpoint"), progress=False).steps
        start(broken).join()
        weights = [Archive(Path(folder, "checkpoint")).read("policy") for folder in (unbroken, broken)]
        logs = [hl.load_metrics(folder) for folder in (unbroken, broken)]
    same_weights = all(torch.equal(x, weights[1][name]) for name, x in weights[0].items())
    same_rows = all(np.array_equal(x, logs[1][k], equal_nan=True) for k, x in logs[0].items() if "second" not in k)
    yield f"{landed} kills over {reached:,} steps. Same weights: {same_weights}. Same rows: {same_rows}."


def soak(name, minutes=10):
    """Speed is per second of processor time, so that the four can run side by side."""
    env, algorithm = AGENTS[name]
    trainer, start, marks = hl.Trainer(env, algorithm, total_steps=10**8, progress=False), time.monotonic(), []
    for fifth in range(1, 6):
        steps, spent = trainer.steps, time.process_time()
        while time.monotonic() - start < minutes * 60 * fifth / 5:
            trainer.train(1024 if name == "ppo" else 100)
        speed = (trainer.steps - steps) / (time.process_time() - spent)
        marks.append((f"{psutil.Process().memory_info().rss / 2**20:.1f}", f"{speed:.0f}"))
    wraps = trainer.steps / (1024 if name == "ppo" else algorithm.capacity)
    memory, speeds = map(", ".join, zip(*marks, strict=True))
    yield f"| {name} | {wraps:.0f} | {memory} | {speeds} |"


class Frames(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (72, 128, 3), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}


def save_replay(path):
    trainer = hl.Trainer(Frames, hl.DQN(capacity=145_000), progress=False)
    frames = trainer.agent.replay.fields.tensors["obs"].fill_(7)
    trainer.save(path)
    yield f"Saving {frames.nbytes / 1e9:.2f} GB: the process peaks at {peak_bytes() / frames.nbytes:.2f} times that."


def load_replay(path):
    frames = hl.Trainer.load(path, Frames, progress=False).agent.replay.fields.tensors["obs"]
    assert frames[::100].eq(7).all()
    yield f"Loading: {peak_bytes() / frames.nbytes:.2f} times."


def large_replay():
    with tempfile.TemporaryDirectory() as folder:
        for part in ("save_replay", "load_replay"):
            yield subprocess.check_output([sys.executable, __file__, part, folder], text=True).strip()


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def importing():
    script = "import time, torch, gymnasium; t = time.perf_counter(); import hotloop; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as cache:  # bytecode, as an installation has
        environ = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        times = [float(subprocess.check_output([sys.executable, "-c", script], env=environ)) for _ in range(6)]
    yield f"import hotloop: {statistics.median(times[1:]):.2f} s beyond torch and gymnasium"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kills, soak, large_replay, save_replay, load_replay, importing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("arguments", nargs="*", help=f"for soak, one of {list(AGENTS)}")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(*parts[args.part](*args.arguments), sep="\n")
