"""What flow policies score over 50 episodes, seed by seed, on one thread: in one step, and as they act by default.

The Pendulum files are found under HOTLOOP_TEST_DATA; docs/benchmarks.md says where they come from.
"""

import argparse
import os
import statistics
import sys
import time
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import pointmaze
import torch
from learning import EVALUATION_SEED

import hotloop as hl
from hotloop import flow

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import steering
import two_routes

OUT = Path("runs/flow")  # the policies are kept here, for searches.py
MAZE = "ogbench:pointmaze-medium-singletask-v0"


def data(name):
    return hl.load_dataset(Path(os.environ["HOTLOOP_TEST_DATA"], name), "Pendulum-v1")


def scores(phase, trainer, envs, measure="mean_return"):
    np.random.seed(EVALUATION_SEED)  # the maze jitters its starts with this generator
    searches = {"one step": flow.BestOfN(1), "by default": None}
    policies = {f"{phase}, {name}": trainer.policy.with_options(search=search) for name, search in searches.items()}
    found = {name: getattr(hl.evaluate(x, envs, 50, seed=EVALUATION_SEED), measure) for name, x in policies.items()}
    return found | {f"{phase}, candidates by default": trainer.policy.controller.way_of_acting().n}


def gaussian_actor(teacher, seed, updates=3000):
    """Learns N(0.3, 0.5 ** 2), in a hand-written loop."""
    torch.manual_seed(seed)
    actor, obs = flow.FlowMapActor(0, 1, hidden=(64, 64), time_features=0), torch.zeros(1024, 0)
    optimizer = hl.Adam(actor.parameters())
    for update in range(updates):
        optimizer.lr.fill_(3e-3 * (1 + np.cos(np.pi * update / updates)) / 2)
        action, progress = 0.3 + 0.5 * torch.randn(len(obs), 1), flow.curriculum(update, 100, 500)
        loss = flow.diagonal_loss(actor, flow.diagonal_batch(obs, action))
        if progress:
            loss = loss + flow.distillation_loss(actor, flow.esd_batch(obs, action, progress), teacher)
        optimizer.minimize(loss)
    return actor


def gaussian(seed):
    found, obs = {}, torch.zeros(2000, 0)
    for teacher in ("eulerian", "progressive", "lagrangian"):  # the last one is then guided
        actor, noise = gaussian_actor(teacher, seed), torch.randn(len(obs), 1)
        error = noise + actor(obs, noise, 0, 1) - (0.3 + 0.5 * noise)
        found[f"rms error, {teacher}"] = error.square().mean().sqrt().item()
    for search in (flow.Guided(temperature=1.0), flow.SMC(temperature=1.0, particles=128)):
        actions = torch.cat([search(actor, lambda _, a: 2 * a[:, 0], part, clip=False) for part in obs.split(50)])
        name = type(search).__name__
        found |= {f"{name} mean": actions.mean().item(), f"{name} deviation": actions.std().item()}
    return found


def imitation(seed):
    demonstrations = data("imitation/pendulum_final.npz")
    trainer = hl.Trainer(None, hl.FMQ(critics=0, batch_size=256), dataset=demonstrations, seed=seed, progress=False)
    trainer.pretrain(8000)
    steps = demonstrations.transitions()
    cos, sin, speed = steps.obs[(steps.terminated | steps.truncated).roll(1)].T.numpy()
    envs = gym.make_vec("Pendulum-v1", len(speed))
    envs.reset(seed=0)
    for env, state in zip(envs.envs, np.stack([np.arctan2(sin, cos), speed], 1), strict=True):
        env.unwrapped.state = state
    obs, total = np.stack([cos, sin, speed], 1), 0.0
    for _ in range(200):
        obs, reward, *_ = envs.step(trainer.policy.act_batch(obs))
        total += float(reward.mean())
    return {"one step, from the 56 recorded starts": total}


def fine_tuned(name, trainer, envs, stages, measure="mean_return"):
    trainer.pretrain()
    found = scores("offline", trainer, envs, measure)
    trainer.policy.save(OUT / f"{name}-offline-{trainer.seed}")
    for steps in stages:
        print(trainer.train(steps - trainer.steps), file=sys.stderr)
        found |= scores(f"after {steps:,} steps", trainer, envs, measure)
    return found


def pendulum(seed):
    options = {"pretrain_updates": 5000, "total_steps": 5000, "seed": seed, "progress": False}
    trainer = hl.Trainer("Pendulum-v1", hl.FMQ(), dataset=data("d3rlpy/pendulum_random_v1.1.0.h5"), **options)
    return fine_tuned("pendulum", trainer, gym.make_vec("Pendulum-v1", 50), [5000])


def no_dataset(seed):
    trainer = hl.Trainer("Pendulum-v1", hl.FMQ(updates_per_step=0.5), seed=seed, progress=False)
    trainer.train(15_000)
    return scores("online", trainer, gym.make_vec("Pendulum-v1", 50))


def routes(seed):
    policy = two_routes.flow_policy(two_routes.demonstrations(), 12_000, seed)
    found = {}
    for name, each in (("one step", policy), ("steered", steering.steered(policy))):
        shares = two_routes.play(each, seed=EVALUATION_SEED)[1]
        found |= {f"{name}, {what}": share for what, share in zip(("success", "left", "right"), shares, strict=True)}
    return found


@cache
def maze_data():
    file = OUT / "pointmaze-medium-navigate-v0.npz"
    if not file.exists():
        pointmaze.regenerate(file)
    return hl.load_dataset(file, MAZE)


def maze(seed):
    settings = hl.FMQ(chunk=10, gamma=0.995, hidden=(64, 64, 64), lr=2e-3)
    options = {"pretrain_updates": 16_000, "total_steps": 12_000, "seed": seed, "progress": False}
    trainer = hl.Trainer(MAZE, settings, dataset=maze_data(), **options)
    return fine_tuned("maze", trainer, gym.make_vec(MAZE, 10), [4000, 12_000], "success_rate")


EXPERIMENTS = {run.__name__: run for run in (gaussian, imitation, pendulum, no_dataset, routes, maze)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.names:
        start, results = time.process_time(), []
        for seed in args.seeds:
            results.append(EXPERIMENTS[name](seed))
            print(f"{name}, seed {seed}: {results[-1]}", file=sys.stderr, flush=True)
        for what in results[0]:
            values = [result[what] for result in results]
            print(f"| {name} | {what} | {statistics.median(values):.4g} | {', '.join(f'{x:.4g}' for x in values)} |")
        print(f"{name} took {(time.process_time() - start) / len(results):.0f} CPU seconds a seed", flush=True)


if __name__ == "__main__":
    main()
