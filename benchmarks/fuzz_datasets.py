"""Load damaged datasets of every format, under a cap on memory and time. Needs Linux and the minari package.

python benchmarks/fuzz_datasets.py [--cases 3000] [--first 0] [--seed 0] [--only NAME...]

A file is `refused` with a DatasetError that names it, read as the `same` data, or read as `other` data that is
whole and finite. The last is a failure if bytes were damaged in a format that has checksums. Any other exception
is a failure; a crash or a hang ends the run. A case depends only on the seed and its number.
"""

import argparse
import faulthandler
import json
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import psutil
import torch
from dataset_files import layouts, minari_episodes, write, write_minari

from hotloop.data import hdf5, load_dataset
from hotloop.errors import DatasetError
from hotloop.trees import tree_items, tree_leaves

MEMORY_CAP = 4 * 2**30  # of address space, beyond what the imports took
SECONDS_CAP = 30
OUTCOMES = ("refused", "same", "other", "FAILED")
ODD_JSON = (None, -1, 10**18, 1e400, "", "x", [], [[]], [10**9] * 3, {}, {"type": "Box"}, True)


def damage_bytes(file, rng):
    data = bytearray(file.read_bytes())
    # Most of a small HDF5 file is unused zeros, so aim at the bytes in use.
    places = rng.choice(np.flatnonzero(np.frombuffer(data, np.uint8)), rng.choice([1, 2, 8]))
    first, span = places[0], int(rng.integers(1, 64))
    match rng.integers(6):
        case 0:
            del data[first:]
        case 1:
            del data[first : first + span]
        case 2:
            data[first : first + span] = rng.bytes(span) if rng.random() < 0.5 else bytes(span)
        case 3:
            data[first : first + 4] = int(rng.choice([2**31 - 1, 2**32 - 1, 10**8])).to_bytes(4, "little")
        case _:
            for place in places:
                data[place] ^= 1 << int(rng.integers(8))
    file.write_bytes(data)


def damage_arrays(arrays, rng):
    """What a wrong export does: the container is sound, and one array in it is not."""
    arrays = dict(arrays)
    key = rng.choice(list(arrays))
    x = arrays.pop(key)
    poisoned = x.astype(float)
    poisoned.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf, -1e300, 3e38, -7, 1e19])
    rows, dtype = np.atleast_1d(x), rng.choice(["S4", "?", "u1", "i8", "u8", "f2", ">f8", "c8"])
    wrong = [
        rows[1:],
        rows[:0],
        rows.T,
        rows[..., None],
        rows[..., :1],
        rows[0],
        rows.ravel(),
        poisoned,
        x.astype(dtype),
    ]
    changes = [{key: np.array(y)} for y in (*wrong, np.zeros_like(x), np.ones_like(x))]
    changes += [{}, {f"{key}/part": x}, {f"{key}/a": x, f"{key}/b": x}]
    group = key.rpartition("/")[0]
    if group and rng.random() < 0.1:
        return {name: y for name, y in arrays.items() if not name.startswith(f"{group}/")} | {group: x}
    return arrays | changes[rng.integers(len(changes))]


def damage_json(value, rng):
    if isinstance(value, str) and value.startswith("{") and rng.random() < 0.9:
        return json.dumps(damage_json(json.loads(value), rng))
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.integers(len(value))
        if rng.random() < 0.2:
            del value[key]
        else:
            value[key] = damage_json(value[key], rng)
        return value
    return ODD_JSON[rng.integers(len(ODD_JSON))]


def damaged_copy(original, arrays, folder, rng):
    """The copy's path, and whether a checksum covers the damage."""
    if arrays is not None:
        if rng.random() < 0.4:  # readers see the same names in either container, and npz is the quicker
            return write(folder / "case.npz", damage_arrays(arrays, rng)), False
        damage_bytes(path := Path(shutil.copy(original, folder)), rng)
        return path, path.suffix == ".npz"
    path = shutil.copytree(original, folder / "case")
    metadata, files = path / "data/metadata.json", sorted([*path.rglob("*.hdf5"), *path.rglob("part-*")])
    file, lot = files[rng.integers(len(files))], rng.random()
    if lot < 0.3:
        metadata.write_text(json.dumps(damage_json(json.loads(metadata.read_text()), rng)))
    elif lot < 0.33:
        file.unlink()
    else:
        damage_bytes(metadata if lot < 0.4 else file, rng)
    return path, lot >= 0.4 and original.name == "saved"


def contents(path):
    dataset = load_dataset(path)
    table = dataset.transitions()
    assert all(len(x) == len(dataset) and x.double().isfinite().all() for x in tree_leaves(table))
    assert dataset.sample(4, chunk=2).valid[:, 0].all()
    return dict(tree_items(table))


def outcome(path, expected, checksummed):
    try:
        found = contents(path)
    except DatasetError as error:
        assert str(error).startswith(str(path)), error
        return "refused"
    if found.keys() == expected.keys() and all(
        torch.equal(found[key].double(), x.double()) for key, x in expected.items()
    ):
        return "same"
    assert not checksummed, "damage got past a checksum"
    return "other"


def originals(folder):
    for i, (name, suffix, arrays) in enumerate(layouts(3, 5)):
        yield name, write(folder / f"{name}.{suffix}", arrays, compressed=i % 2 == 0), arrays
    for storage in ("saved", "hdf5", "arrow", "parquet"):
        yield f"Minari-{storage}", write_minari(folder / storage, *minari_episodes(2, 3, images=True), storage), None


def fuzz(folder, options):
    samples = [(name, path, arrays, contents(path)) for name, path, arrays in originals(folder)]
    cap = psutil.Process().memory_info().vms + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    counts, slowest = defaultdict(Counter), 0.0
    for case in range(options.first, options.first + options.cases):
        name, original, arrays, expected = samples[case % len(samples)]
        if options.only and name not in options.only:
            continue
        print(f"case {case}", end="\r", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path, checksummed = damaged_copy(
                original, arrays, Path(scratch), np.random.default_rng([options.seed, case])
            )
            faulthandler.dump_traceback_later(SECONDS_CAP, exit=True)
            start = time.perf_counter()
            try:
                counts[name][outcome(path, expected, checksummed)] += 1
            except Exception:
                counts[name]["FAILED"] += 1
                print(f"case {case}, {name}: {traceback.format_exc(-3)}")
            slowest = max(slowest, time.perf_counter() - start)
    counts["all"] = sum(counts.values(), Counter())
    print(f"{'format':<18}" + "".join(f"{kind:>9}" for kind in OUTCOMES))
    for name, found in counts.items():
        print(f"{name:<18}" + "".join(f"{found[kind]:>9}" for kind in OUTCOMES))
    print(f"slowest {slowest:.1f} s, peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    return counts["all"]["FAILED"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--cases", 3000), ("--first", 0), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--only", nargs="*")
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    hdf5.PATIENCE = 3.0  # these files are tiny
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(fuzz(Path(temporary), parser.parse_args()))
