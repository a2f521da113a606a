"""Signals to a whole job at random moments. Each must leave a checkpoint that loads and trains, within 20 seconds.

Every agent takes its turn, with simulators in other processes, long evaluations, and now and then the compiler.
"""

import argparse
import importlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch

import hotloop as hl

LIMIT_SECONDS = 20
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
OFF_POLICY = {"hidden": (16,), "batch_size": 16, "learning_starts": 20, "capacity": 1000}
AGENTS = {
    "dqn": ("CartPole-v1", hl.DQN(**OFF_POLICY)),
    "ppo": ("Pendulum-v1", hl.PPO(hidden=(16,), rollout_steps=16, minibatch_size=16)),
    "sac": ("Pendulum-v1", hl.SAC(**OFF_POLICY)),
    "flash": ("Pendulum-v1", hl.SAC.flash(**OFF_POLICY)),
    "fmq": ("Pendulum-v1", hl.FMQ(**OFF_POLICY)),
    "mpc": ("Pendulum-v1", hl.MPC(horizon=2, population=8, elites=2, **OFF_POLICY)),
}


def simulators(env_id, kind):
    factories = [partial(gym.make, env_id)] * 2
    if kind == "SubprocVecEnv":
        return importlib.import_module("stable_baselines3.common.vec_env").SubprocVecEnv(factories, "fork")
    return gym.vector.AsyncVectorEnv(factories)


def job(agent, kind, evaluates, compiles, folder):
    env_id, algorithm = AGENTS[agent]
    options = {"eval_every": 40, "eval_episodes": 10**5, "eval_env": env_id} if evaluates else {}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")  # empty, so that the compiler really runs
    with hl.Trainer(
        simulators(env_id, kind),
        algorithm,
        run_dir=folder / "run",
        compile=compiles,
        device="cpu",
        progress=False,
        tensorboard=False,
        **options,
    ) as trainer:
        trainer.train(10**9)


def resume(agent, folder):
    options = {"compile": False, "eval_every": None, "num_envs": 2}
    hl.Trainer.load(folder / "run", AGENTS[agent][0], **options).train(40)


def forked(function, log):
    """A process that leads a group of its own, as a job does. Forking saves importing torch each time."""
    if process := os.fork():
        return process
    status = 1
    try:
        os.setsid()
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
        for number in SIGNALS:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def ends_within(process, seconds):
    """Its exit status, or None. Whatever is left of its group is killed."""
    deadline, (ended, status) = time.monotonic() + seconds, (0, None)
    while not ended and time.monotonic() < deadline:
        time.sleep(0.01)
        ended, status = os.waitpid(process, os.WNOHANG)
    with suppress(ProcessLookupError):
        os.killpg(process, signal.SIGKILL)
    if not ended:
        os.waitpid(process, 0)
    return status if ended else None


def trial(number, kinds, folder):
    """What was tried, the seconds from the signal to the job's end, and whether the run then went on."""
    rng, agent = random.Random(number), list(AGENTS)[number % len(AGENTS)]
    kind, sent, evaluates, compiles = rng.choice(kinds), rng.choice(SIGNALS), rng.random() < 0.2, rng.random() < 0.15
    process = forked(partial(job, agent, kind, evaluates, compiles, folder), folder / "log")
    deadline = time.monotonic() + 120
    while not (folder / "run/run.toml").exists() and time.monotonic() < deadline:  # until `train` has begun
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 5 if compiles else 1))
    os.killpg(process, sent)
    start, has_ended = time.monotonic(), ends_within(process, LIMIT_SECONDS) is not None
    seconds = time.monotonic() - start
    goes_on = has_ended and ends_within(forked(partial(resume, agent, folder), folder / "log"), 120) == 0
    return f"{agent}, {kind}, {sent.name}" + ", evaluating" * evaluates + ", compiling" * compiles, seconds, goes_on


def failures_in_a_process_of_its_own(trials):
    return subprocess.run([sys.executable, __file__, "--trials", str(trials)], check=False).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    kinds, times, failures = ["AsyncVectorEnv"], [], 0
    with suppress(ImportError):
        importlib.import_module("stable_baselines3.common.vec_env")
        kinds.append("SubprocVecEnv")
    importlib.import_module("hotloop.graphs.inductor")
    hl.Trainer(*AGENTS["dqn"], device="cpu", progress=False).train(40)  # loads the kernels once
    for number in range(args.first, args.first + args.trials):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            tried, seconds, goes_on = trial(number, kinds, Path(folder))
            times.append(seconds)
            if not goes_on:
                failures += 1
                print(f"Trial {number} ({tried}) failed after {seconds:.1f} s:\n{Path(folder, 'log').read_text()}")
    median = sorted(times)[len(times) // 2]
    print(
        f"{len(times) - failures} of {len(times)} went on. Seconds to the end: {median:.2f}, at most {max(times):.1f}"
    )
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
