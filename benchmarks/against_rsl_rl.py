"""PPO beside rsl_rl at its settings, on the same tensor environment. Contestants take turns at one rollout each.

On a CPU the times are processor times, on one thread.
"""

import argparse
import statistics
import time
from unittest.mock import patch

import torch
from rsl_peer import Springs, runner
from timing import machine, pin_to_one_core
from torch.profiler import ProfilerActivity, profile, record_function

import hotloop as hl
from hotloop.kernels.fused import fused_kernels

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::mv", "aten::addmv", "fused MLP")
WARM_UP_ROUNDS = 1


def contestants(args):
    """Each function takes one rollout, and learns from it."""
    found, steps = {}, 24 * args.num_envs
    for compiled in (False, True) if args.compile else (False,):
        options = {"num_envs": args.num_envs, "total_steps": 1000 * steps, "device": args.device, "progress": False}
        ours = hl.Trainer(Springs, hl.PPO.rsl_rl(), compile=compiled, **options)
        theirs = runner(Springs(args.num_envs, device=args.device), compiled=compiled)
        found["hotloop" + ", compiled" * compiled] = lambda ours=ours: ours.train(steps)
        found["rsl_rl" + ", compiled" * compiled] = lambda theirs=theirs: theirs.learn(1)
    return found


def seconds_of(work, device):
    clock, wait = (time.process_time, lambda: None) if device == "cpu" else (time.perf_counter, torch.cuda.synchronize)
    start = clock()
    work()
    wait()
    return clock() - start


def share_in_products(work):
    """A fused MLP counts whole, since its activations cannot be timed apart from its products."""
    kernels = fused_kernels(torch.device("cpu"))
    marked = {name: record_function("fused MLP")(getattr(kernels, name)) for name in ("mlp_forward", "mlp_backward")}
    with patch.multiple(kernels, **marked), profile(activities=[ProfilerActivity.CPU]) as profiled:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    return sum(x.self_cpu_time_total for x in profiled.key_averages() if x.key in PRODUCTS) / 1e6 / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="race both with their compilers too")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    pin_to_one_core()
    works = contestants(args)
    times = {name: [] for name in works}
    for _ in range(WARM_UP_ROUNDS + args.compile + args.rounds):
        for name, work in works.items():
            times[name].append(seconds_of(work, args.device))
    rates = {name: 24 * args.num_envs / statistics.median(found[-args.rounds :]) for name, found in times.items()}
    print(machine(args.device))
    for name, rate in rates.items():
        can_be_profiled = args.device == "cpu" and "compiled" not in name
        share = f"{share_in_products(works[name]):.0%} in matrix products" if can_be_profiled else ""
        print(f"| {name} | {rate:,.0f} steps a second | {rate / rates['rsl_rl']:.2f} | {share} |")


if __name__ == "__main__":
    main()
