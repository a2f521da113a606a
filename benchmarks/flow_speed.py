"""What flow policies cost: an update beside its matrix products, streaming's memory, and each search."""

import argparse
import statistics
import subprocess
import sys

import gymnasium as gym
import numpy as np
import torch
from learning import EVALUATION_SEED
from timing import machine, microseconds_per_call

import hotloop as hl
from hotloop import flow
from hotloop.graphs.tape import Tracer

PRODUCTS = {"mm": torch.mm, "addmm": torch.mm, "bmm": torch.bmm, "baddbmm": torch.bmm}
SEARCHES = {
    "One step": flow.BestOfN(1),
    "Best of 32": flow.BestOfN(32),
    "Softmax of 32": flow.Softmax(32),
    "Beam": flow.BeamSearch(),
    "Guided": flow.Guided(),
    "SMC": flow.SMC(),
}


def random_dataset():
    rng = np.random.default_rng(0)
    episode = {"observations": rng.normal(size=(1001, 4)), "actions": rng.uniform(-1, 1, (1000, 2))}
    return hl.OfflineDataset.from_episodes([episode | {"rewards": -rng.random(1000)}])


def update():
    agent = hl.Trainer(None, hl.FMQ.published(), dataset=random_dataset(), device="cpu", progress=False).agent
    tracer = Tracer("update")
    agent.progress.fill_(1)
    tracer.fuses = True  # so that the products are recorded whole, which is their quickest form
    with tracer.watching():
        agent.offline_update()
    found = ((PRODUCTS.get(x.function.__name__.partition(".")[0]), x) for x in tracer.tape)
    products = [(product, *x.args[-2:], x.result) for product, x in found if product]

    def products_alone():
        for product, left, right, result in products:
            product(left, right, out=result)

    whole, alone = microseconds_per_call({"whole": agent.offline_update, "alone": products_alone}, 1, 7).values()
    yield f"| {whole / 1000:.0f} ms | {alone / 1000:.0f} ms in {len(products)} products | {whole / alone:.2f} |"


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
    torch.set_num_threads(1)
    for part in parser.parse_args().parts:
        print(f"{part}: {machine()}")
        for line in parts[part]():
            print(line, flush=True)
