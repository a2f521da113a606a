"""PPO with the task on the device: rollouts, the time until CartPole is solved, ranks, and precision."""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from learning import EVALUATION_SEED
from timing import machine, microseconds_per_call

import hotloop as hl
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.graphs.tape import Tracer
from hotloop.system.ranks import ALONE
from hotloop.testing.recorded import Recorded

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from ppo_on_the_device import ENV, NUM_ENVS, SETTINGS

SOLVED, LENGTH = 475, 100_000


def rollouts():
    """Acting, stepping, storing and counting, with no update."""
    turns, sizes = {}, {"CartPole-v1": 8, ENV: 4096}
    for env, count in sizes.items():
        turns[env] = hl.Trainer(env, hl.PPO(), num_envs=count, device="cpu", progress=False).engine.collector.step
    rates = [sizes[env] / taken * 1e6 for env, taken in microseconds_per_call(turns, 128, 9).items()]
    yield f"| {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[1] / rates[0]:.0f} |"


def launches():
    """The operations in PPO's `prepare`, each of which is about one launch on a card, and the warm-up of a rollout."""
    for count in (8, 4096):
        trainer = hl.Trainer(ENV, hl.PPO(), num_envs=count, device="cpu", progress=False)
        tracer = Tracer("prepare")
        with as_on_a_card(), tracer.watching():
            trainer.agent.prepare()
        yield f"| prepare, {count} environments | {sum(not operation.is_view for operation in tracer.tape)} |"
    with as_on_a_card():
        trainer = hl.Trainer(ENV, hl.PPO(rollout_steps=2048), capture=Recorded, device="cpu", progress=False)
        collector, start, steps = trainer.engine.collector, time.process_time(), 0
        while not collector.captured_step.graphs:
            collector.take_steps(16)
            steps += 16
    yield f"| The first graph of a rollout of 2,048 steps | {time.process_time() - start:.2f} s, {steps} steps |"


def score(act):
    """Of the greedy policy, in Gymnasium's own CartPole."""
    envs = gym.make_vec("CartPole-v1", 20)
    obs, returns, playing = envs.reset(seed=EVALUATION_SEED)[0], np.zeros(20), np.ones(20, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(act(obs))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def seconds_to_solve(build, steps_between_looks):
    """From building the learner to the first look that scores 475. The looks themselves are not counted."""
    start = time.perf_counter()
    learn, act = build()
    for steps in range(steps_between_looks, LENGTH, steps_between_looks):
        learn(steps_between_looks)
        paused = time.perf_counter()
        if score(act) >= SOLVED:
            return paused - start, steps
        start += time.perf_counter() - paused
    return float("inf"), LENGTH


def ours(seed):
    trainer = hl.Trainer(ENV, SETTINGS, num_envs=NUM_ENVS, total_steps=LENGTH, seed=seed, device="cpu", progress=False)
    return trainer.train, trainer.policy.act_batch


def zoo(seed):
    """RL Zoo's tuned PPO settings for CartPole-v1, whose rate and clip fall linearly over the run."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    settings = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20, "ent_coef": 0.0}
    steps = [0]  # learn() is called in pieces, so its own measure of progress cannot be used
    schedules = {
        "learning_rate": lambda _: 1e-3 * (1 - steps[0] / LENGTH),
        "clip_range": lambda _: 0.2 * (1 - steps[0] / LENGTH),
    }
    model = PPO(
        "MlpPolicy", make_vec_env("CartPole-v1", 8, seed=seed), **settings, **schedules, seed=seed, device="cpu"
    )

    def learn(count):
        steps[0] = model.learn(count, reset_num_timesteps=False).num_timesteps

    return learn, lambda obs: model.predict(obs, deterministic=True)[0]


def solve():
    contestants = {"hotloop": (ours, NUM_ENVS * SETTINGS.rollout_steps), "Stable-Baselines3": (zoo, 512)}
    for build, steps in contestants.values():
        build(99)[0](steps)  # both import more of torch on first use
    found = {name: [] for name in contestants}
    for seed in range(5):
        for name, (build, steps) in contestants.items():
            found[name].append(seconds_to_solve(lambda build=build, seed=seed: build(seed), steps))
    for name, runs in found.items():
        listed = ", ".join(f"{seconds:.2f} s ({steps:,})" for seconds, steps in runs)
        yield f"| {name} | {statistics.median(seconds for seconds, _ in runs):.2f} | {listed} |"


def rank():
    """What `ranks` starts twice. Turns alternate: one process alone, both apart, and both as ranks of one run."""
    for size in (128, 512):
        settings = hl.PPO(minibatch_size=size)
        build = partial(hl.Trainer, "CartPole-v1", settings, total_steps=10**7, device="cpu", progress=False)
        joined = build()
        with mock.patch("hotloop.training.trainer.join_ranks", return_value=ALONE):
            apart = build()

        def turn(trainer, steps, ranks=joined.ranks):
            if steps:
                trainer.train(steps)
            ranks.largest(0)  # waits for the other process

        leads = joined.ranks.index == 0
        turns = {"one": (apart, 2048 * leads), "apart": (apart, 2048), "joined": (joined, 4096)}
        taken = microseconds_per_call({name: partial(turn, *args) for name, args in turns.items()}, 1, 25)
        one, both_apart, two = (steps * 1e6 / t for steps, t in zip((2048, 4096, 4096), taken.values(), strict=True))
        if leads:
            yield f"| Minibatch {size} | {one:,.0f} | {two:,.0f} | {two / one:.2f} | {both_apart / one:.2f} |"


def ranks():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    printed = subprocess.check_output([*launch, "--nproc-per-node=2", __file__, "rank"], text=True)
    yield "| PPO's steps a second | One rank | Two ranks | Ratio | Ratio for two separate runs |"
    yield from (line for line in printed.splitlines() if line.startswith("|"))


def precision():
    for name in ("float32", "bfloat16"):
        scores = []
        for seed in range(3):
            options = {"seed": seed, "precision": name, "device": "cpu", "progress": False}
            trainer = hl.Trainer("hotloop/Acrobot-v1", SETTINGS, num_envs=NUM_ENVS, **options)
            trainer.train(200_000)
            scores.append(trainer.evaluate(50, seed=EVALUATION_SEED, env=gym.make_vec("Acrobot-v1", 50)).mean_return)
        yield f"| {name} | {statistics.median(scores):.1f} | {', '.join(f'{x:.1f}' for x in scores)} |"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rollouts, launches, solve, ranks, rank, precision)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    torch.set_num_threads(1)
    for part in parser.parse_args().parts:
        print(f"{part}: {machine()}", *parts[part](), sep="\n", flush=True)
