"""Load damaged checkpoints and config files, under a cap on memory and time. Needs Linux.

python benchmarks/fuzz_files.py [--cases 1000] [--first 0] [--seed 0] [--only checkpoint|config]

A file is `refused` with a HotloopError, read as the `same`, or read as something `other` that is valid. The last
is a failure if a checkpoint's checksums were not recomputed. Any other exception is a failure, and so is importing
a module that a file names; a crash or a hang ends the run. A case depends only on the seed and its number.
"""

import argparse
import faulthandler
import json
import math
import resource
import shutil
import sys
import tempfile
import time
import tomllib
import traceback
import warnings
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import psutil
import tomli_w
import torch
from fuzz_datasets import MEMORY_CAP, OUTCOMES, SECONDS_CAP, damage_bytes

import hotloop as hl
from hotloop.cli.config import merged, read_config
from hotloop.cli.recipe import Recipe
from hotloop.cli.resuming import Saved
from hotloop.replay import budget

BAIT = "module_that_a_file_names"
ODD = (-1, 0, 3, 1.5, math.inf, math.nan, True, "", "x", "\0", "../..", f"{BAIT}:CartPole-v1", [], [[]], ["x"], {})
HUGE = (10**4, 10**6, 10**8, 10**10, 10**13, 2**62, 10**30)
SIZES = {"shape", "n", "settings", "num_envs", "dataset"}  # where a manifest says how large something is
BOMBS = ("a = " + "[\n" * 9_000, "a" + ".a" * 15_000 + " = 1", "".join(f"{i}{'.a' * 990} = 1\n" for i in range(15)))


def originals(folder):
    """A short run of each agent."""
    demos = hl.record(lambda obs: obs[:1], "Pendulum-v1", episodes=1)
    small = {"hidden": (8, 8), "capacity": 64, "batch_size": 4, "learning_starts": 4}
    ppo = hl.PPO(hidden=(8,), recurrent=True, memory_size=4, rollout_steps=4, sequence_length=2, minibatch_size=4)
    for env, algorithm, dataset in (
        ("CartPole-v1", hl.DQN(frame_stack=2, quantiles=3, n_step=2, **small), None),
        ("hotloop/Acrobot-v1", ppo, None),
        ("Pendulum-v1", hl.FMQ(chunk=2, time_features=2, **small), demos),
        ("hotloop/Pendulum-v1", hl.MPC(horizon=2, **small), None),
    ):
        run_dir = folder / type(algorithm).__name__
        options = {"dataset": dataset, "num_envs": 2, "total_steps": 99, "run_dir": run_dir, "tensorboard": False}
        with hl.Trainer(env, algorithm, device="cpu", progress=False, **options) as trainer:
            trainer.train(10)
            trainer.save(run_dir / "checkpoint")
        yield run_dir


def pick(options, rng):
    return options[rng.integers(len(options))]


def places(value, path=()):
    """Each (path, container, key) in nested dicts and lists."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key), value, key
        yield from places(value[key], (*path, key))


def edit_field(table, rng, odd):
    section = pick(list(table), rng)  # or nearly every edit would fall among the tensors
    _, container, key = pick([place for place in places(table) if place[0][0] == section], rng)
    if (lot := rng.random()) < 0.2:
        value = container.pop(key)
        if lot < 0.1 and isinstance(key, str):
            container[key[1:]] = value
    else:
        container[key] = pick(odd, rng)


def inflate(manifest, rng):
    """Make one size huge. Half the time, so is every other that equalled it, which keeps the manifest consistent."""
    sizes = [(path, c, key) for path, c, key in places(manifest) if type(c[key]) is int and SIZES & {*path}]
    _, container, key = pick([size for size in sizes if size[0][0] != "groups" or rng.random() < 0.05], rng)
    old, new, all_of_them = container[key], pick(HUGE, rng), rng.random() < 0.5
    container[key] = new
    for _, container, key in sizes:
        container[key] = new if all_of_them and container[key] == old else container[key]


def damage_checkpoint(run_dir, rng):
    """Says what kind of damage it did."""
    kind, path = pick(["bytes", "edited", "huge"], rng), run_dir / "checkpoint/hotloop.json"
    file = pick(sorted(path.parent.iterdir()), rng)
    if kind == "bytes":
        file.unlink() if rng.random() < 0.05 else damage_bytes(file, rng)
        return kind
    manifest = json.loads(path.read_text())
    header = {key: manifest.pop(key) for key in ("format", "version", "crc32")}
    if kind == "huge":
        inflate(manifest, rng)
    elif file != path and rng.random() < 0.2:
        damage_bytes(file, rng)
        manifest["groups"][file.name.partition("-")[0]]["files"][file.name] = zlib.crc32(file.read_bytes())
    elif rng.random() < 0.03:
        manifest["task"]["env_id"] = f"{BAIT}:CartPole-v1"
    else:
        edit_field(manifest, rng, (None, *ODD, 10**18))
    header["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    path.write_text(json.dumps(header | manifest))
    return kind


def damage_config(run_dir, rng):
    kind, path = pick(["bytes", "edited"] * 25 + ["bomb"], rng), run_dir / "run.toml"
    if kind == "bytes":
        damage_bytes(path, rng)
    elif kind == "bomb":
        path.write_text(pick(BOMBS, rng))
    else:
        table = tomllib.loads(path.read_text())
        edit_field(table if rng.random() < 0.5 else table["settings"], rng, ("None", *ODD, *HUGE[-3:]))
        path.write_text(tomli_w.dumps(table))
    return kind


def load_checkpoint(run_dir, expected):
    """In each of the three ways. A run with the original's settings must also go on."""
    path, found = run_dir / "checkpoint", {}

    def as_a_policy():
        policy = hl.load_policy(path, device="cpu")
        found["policy"] = policy.to_json(), digest(policy.controller)

    def as_a_run():
        with hl.Trainer.load(path, device="cpu", progress=False, tensorboard=False) as trainer:
            if expected is None or trainer.policy.to_json() == expected["policy"][0]:
                trainer.train(4)
            found["run"] = trainer.steps, trainer.updates, digest(trainer.agent)

    attempt(as_a_policy, as_a_run, lambda: resume(run_dir))
    return found


def load_config(run_dir, expected):
    """As a file that the user names, and as one that --resume finds."""
    found = {}
    attempt(lambda: found.update(named=Recipe.of(merged(read_config(run_dir / "run.toml")))), lambda: resume(run_dir))
    return found


def resume(run_dir):
    name = Saved(run_dir).config["algorithm"]
    recipe = Recipe.in_its_folder({"algorithm": name, "run_dir": run_dir, "resume": True})
    assert BAIT not in (recipe.options.env or "")


def attempt(*loads):
    """Tries them all, so that one refusal hides no failure of another."""
    refusals = []
    for load in loads:
        try:
            load()
        except hl.HotloopError as error:
            refusals.append(error)
    assert BAIT not in sys.modules
    if refusals:
        raise refusals[0]


def digest(module):
    return [zlib.crc32(x.contiguous().numpy().tobytes()) for x in module.state_dict().values()]


def outcome(load, run_dir, expected, checksummed):
    try:
        found = load(run_dir, expected)
    except hl.HotloopError:
        return "refused"
    assert found == expected or not checksummed, "damage got past a checksum"
    return "same" if found == expected else "other"


def fuzz(folder, options):
    (folder / f"{BAIT}.py").touch()
    sys.path.append(str(folder))
    runs, counts, slowest = list(originals(folder)), defaultdict(Counter), 0.0
    cap = psutil.Process().memory_info().vms + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    budget.free_bytes = lambda device: MEMORY_CAP // 4  # the replay's pre-flight sees the machine, not the cap
    readers = {"checkpoint": (damage_checkpoint, load_checkpoint), "config": (damage_config, load_config)}
    for name, (damage, load) in readers.items():
        expected = [load(Path(shutil.copytree(run, f"{run}-{name}")), None) for run in runs]
        for case in range(options.first, options.first + options.cases) if options.only in (None, name) else ():
            print(f"{name} {case}", end="\r", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                run_dir = shutil.copytree(runs[case % len(runs)], Path(scratch, "run"))
                kind = f"{name}, {damage(run_dir, np.random.default_rng([options.seed, case]))}"
                faulthandler.dump_traceback_later(SECONDS_CAP, exit=True)
                start = time.process_time()
                try:
                    counts[kind][outcome(load, run_dir, expected[case % len(runs)], kind == "checkpoint, bytes")] += 1
                except Exception:
                    counts[kind]["FAILED"] += 1
                    print(f"case {case}, {kind}: {traceback.format_exc(-3)}")
                slowest = max(slowest, time.process_time() - start)
    rows = dict(sorted(counts.items())) | {"all": sum(counts.values(), Counter())}
    for kind, found in ({"damage": dict(zip(OUTCOMES, OUTCOMES, strict=True))} | rows).items():
        print(kind.ljust(20), *(f"{found[column]:>8}" for column in OUTCOMES))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"slowest {slowest:.1f} s of CPU time, peak memory {peak:.0f} MiB")
    return rows["all"]["FAILED"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--cases", 1000), ("--first", 0), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--only", choices=["checkpoint", "config"])
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(fuzz(Path(temporary), parser.parse_args()))
