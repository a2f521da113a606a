"""What flow policies cost: an update beside its matrix products, streaming's memory, and each search."""

import argparse
import statistics
import subprocess
import sys
import time
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from learning import EVALUATION_SEED
from timing import machine, microseconds_per_call, pin_to_one_core

import hotloop as hl
from hotloop import flow
from hotloop.graphs.compiled import Compiled
from hotloop.graphs.private import onednn_linear
from hotloop.graphs.tape import Tracer
from hotloop.kernels import fused

PRODUCTS = {"mm": torch.mm, "addmm": torch.mm, "bmm": torch.bmm, "baddbmm": torch.bmm}
SEARCHES = {
    "One step": flow.BestOfN(1),
    "Best of 32": flow.BestOfN(32),
    "Softmax of 32": flow.Softmax(32),
    "Beam": flow.BeamSearch(),
    "Guided": flow.Guided(),
    "SMC": flow.SMC(),
}


def random_dataset(observations=4, actions=2):
    rng = np.random.default_rng(0)
    episode = {"observations": rng.normal(size=(1001, observations)), "actions": rng.uniform(-1, 1, (1000, actions))}
    return hl.OfflineDataset.from_episodes([episode | {"rewards": -rng.random(1000)}])


def update():
    """Each compiled update, beside the matrix products that it would make in plain torch."""
    agents = []
    for settings in (hl.FMQ(learning_starts=0), hl.FMQ.published()):
        trainer = hl.Trainer("Pendulum-v1", settings, dataset=random_dataset(3, 1), device="cpu", progress=False)
        trainer.pretrain(2)
        trainer.train(16)
        agents.append(trainer.agent)
    for name, work, calls in (
        ("Default, offline", agents[0].offline_update, 100),
        ("Default, online", agents[0].online_update, 100),
        ("Published sizes, offline", agents[1].offline_update, 1),
    ):
        products = [quickest(*product) for product in products_of(work)]
        turns = {"whole": Compiled(work), "alone": lambda products=products: [product() for product in products]}
        whole, alone = microseconds_per_call(turns, calls, 7, clock=time.process_time).values()
        cost = f"{whole / 1000:.2f} ms | {alone / 1000:.2f} ms in {len(products)} products"
        yield f"| {name} | {cost} | {whole / alone:.2f} |"


def products_of(work):
    tracer = Tracer("update")
    tracer.fuses = True  # so that the products are recorded whole
    with patch.object(fused, "kernels_for_mlp", return_value=None), tracer.watching():
        work()
    found = ((PRODUCTS.get(x.function.__name__.partition(".")[0]), x) for x in tracer.tape)
    return [(product, *x.args[-2:], x.result) for product, x in found if product]


def quickest(product, left, right, result):
    """By torch's BLAS, or by oneDNN, which is up to twice as quick on some processors."""
    pairs = list(zip(left, right.mT, strict=True)) if left.dim() == 3 else [(left, right.T)]
    ways = {"BLAS": lambda: product(left, right, out=result), "oneDNN": lambda: [onednn_linear(*x) for x in pairs]}
    times = microseconds_per_call(ways, 5, 3)
    return ways[min(times, key=times.get)]


def memory():
    script = """if True:
        import resource, sys, torch
        from hotloop import flow
        torch.set_num_threads(1)
        actor, x = flow.FlowMapActor(4, 4, hidden=(128, 128), time_features=0), torch.zeros(8, 4)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        flow.weighted_value(actor, lambda _, action: action.sum(1), x, x, 0.5, particles=int(sys.argv[1]), group=1024)
        print(before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    for particles in (2048, 204_800):
        before, peak = map(int, subprocess.check_output([sys.executable, "-c", script, str(particles)]).split())
        yield f"| {particles:,} particles | {peak / 1024:.0f} MiB | {(peak - before) / 1024:.0f} MiB more |"


def searches():
    """On the offline policies that flow_learning.py saved."""
    tasks = {
        "pendulum": ("Pendulum-v1", "mean_return"),
        "maze": ("ogbench:pointmaze-medium-singletask-v0", "success_rate"),
    }
    for task, (env, measure) in tasks.items():
        policies = [hl.load_policy(f"runs/flow/{task}-offline-{seed}", device="cpu") for seed in range(3)]
        envs = gym.make_vec(env, 10)
        for name, search in SEARCHES.items():
            np.random.seed(EVALUATION_SEED)
            runs = (hl.evaluate(x.with_options(search=search), envs, 10, seed=EVALUATION_SEED) for x in policies)
            scores = [getattr(run, measure) for run in runs]
            yield f"| {task} | {name} | {statistics.median(scores):.4g} | {', '.join(f'{x:.4g}' for x in scores)} |"


def decisions():
    """The time that each search takes for one observation."""
    for task in ("pendulum", "maze"):
        policy = hl.load_policy(f"runs/flow/{task}-offline-0", device="cpu")
        obs = np.ones(policy.observation_space.shape)
        policies = {name: policy.with_options(search=search, execute=1) for name, search in SEARCHES.items()}
        turns = {name: lambda x=x, obs=obs: x.act(obs) for name, x in policies.items()}
        for name, taken in microseconds_per_call(turns, 3, 9).items():
            yield f"| {task} | {name} | {taken / 1000:.2f} ms |"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (update, memory, searches, decisions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    pin_to_one_core()
    for part in parser.parse_args().parts:
        print(f"{part}: {machine()}")
        for line in parts[part]():
            print(line, flush=True)
