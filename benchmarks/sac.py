"""SAC's speed beside Stable-Baselines3 and SBX, and hindsight's success with and without it."""

import argparse
import importlib
import importlib.util
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
from learning import EVALUATION_SEED
from timing import machine, pin_to_one_core

import hotloop as hl

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from hindsight_bit_flipping import BitFlipping

ENV, STEPS_A_TURN = "Pendulum-v1", 150


def speed(rounds=7):
    """At Stable-Baselines3's sizes and rules: plain 256 x 256 networks, batch 256, and the actor on every update."""
    plain = {"layer_norm": False, "normalize_observations": False, "actor_interval": 1, "lr_decay": False}
    settings = hl.SAC(lr=3e-4, batch_size=256, learning_starts=100, target_tau=0.005, **plain)
    build = partial(hl.Trainer, ENV, settings, total_steps=10**6, device="cpu", progress=False)
    turns = {"hotloop, compiled": build(compile=True).train, "hotloop": build().train}
    for name, package in {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}.items():
        if importlib.util.find_spec(package):
            model = importlib.import_module(package).SAC("MlpPolicy", ENV, learning_starts=100, device="cpu")
            turns[name] = partial(model.learn, reset_num_timesteps=False)
    seconds = {name: [] for name in turns}
    for _ in range(2 + rounds):  # the first two turns compile
        for name, learn in turns.items():
            start = time.process_time()
            learn(STEPS_A_TURN)
            seconds[name].append(time.process_time() - start)
    medians = {name: statistics.median(taken[2:]) for name, taken in seconds.items()}
    yield "| SAC | Steps a processor second | hotloop, compiled, against it |"
    for name, taken in medians.items():
        yield f"| {name} | {STEPS_A_TURN / taken:.0f} | {taken / medians['hotloop, compiled']:.2f} |"


def successes(env, algorithm, steps, success_rate, seeds, **options):
    for hindsight in (True, False):
        rates = []
        for seed in seeds:
            with hl.Trainer(
                env, algorithm(hindsight=hindsight), seed=seed, device="cpu", progress=False, **options
            ) as run:
                run.train(steps)
                rates.append(100 * success_rate(run.evaluate(100, seed=EVALUATION_SEED)))
        yield f"| hindsight={hindsight} | {statistics.median(rates):.0f} | {', '.join(f'{x:.0f}' for x in rates)} |"


def reach(seeds):
    """It needs gymnasium-robotics, with mujoco 3.3.0."""
    env = "gymnasium_robotics:FetchReach-v4"
    return successes(env, hl.SAC, 20_000, lambda score: score.success_rate, seeds, compile=True)


def bits(seeds):
    def reached(score):
        return (score.returns > -score.lengths).mean()  # only the step that reaches the goal costs nothing

    return successes(BitFlipping, hl.DQN, 100_000, reached, seeds, num_envs=8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["speed", "reach", "bits"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    pin_to_one_core() if "speed" in args.parts else torch.set_num_threads(1)
    for part in args.parts:
        print(f"{part}: {machine()}", flush=True)
        for line in speed() if part == "speed" else globals()[part](args.seeds):
            print(line, flush=True)
