"""Time and peak memory of loading each dataset format, at two sizes. Needs Linux and the minari package.

python benchmarks/datasets.py
"""

import json
import os
import tempfile
import traceback
from functools import partial
from pathlib import Path

from dataset_files import layouts, minari_episodes, write, write_minari
from timing import machine

from hotloop.data import load_dataset
from hotloop.trees import tree_leaves

STEPS = 1000
SIZES = (100_000, 1_000_000)


def in_a_fork(job):
    """Memory that one job frees must not hide what the next one takes."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, json.dumps(job()).encode())
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader) as answer:
        return json.load(answer)


def write_all(folder, episodes):
    """Each format's path, and the bytes of the arrays in it."""
    files = {}
    folder.mkdir()
    for name, suffix, arrays in layouts(episodes, STEPS):
        files[name] = str(write(folder / f"{name}.{suffix}", arrays)), sum(x.nbytes for x in arrays.values())
    rows, space = minari_episodes(episodes, STEPS)
    for storage in ("saved", "arrow"):
        path = write_minari(folder / storage, rows, space, storage)
        files[f"Minari-{storage}"] = str(path), sum(x.nbytes for x in tree_leaves(rows))
    return files


def status_bytes(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure(path, tiny):
    """Processor seconds, the HDF5 reader's included, and the growth of this process's peak memory."""
    load_dataset(tiny, time_limit=STEPS)  # so that loading the libraries is not counted
    before, start = status_bytes("VmRSS"), sum(os.times()[:4])
    load_dataset(path, time_limit=STEPS)
    return sum(os.times()[:4]) - start, status_bytes("VmHWM") - before


def main():
    print(f"{machine()}\n{'format':<18}{'transitions':>12}{'arrays MB':>11}{'peak MB':>9}{'ratio':>7}{'seconds':>9}")
    with tempfile.TemporaryDirectory() as folder:
        tiny = in_a_fork(partial(write_all, Path(folder, "tiny"), 2))
        for size in SIZES:
            files = in_a_fork(partial(write_all, Path(folder, str(size)), size // STEPS))
            for name, (path, size_bytes) in files.items():
                seconds, peak = in_a_fork(partial(measure, path, tiny[name][0]))
                megabytes = f"{size_bytes / 1e6:>11.1f}{peak / 1e6:>9.1f}"
                print(f"{name:<18}{size:>12,}{megabytes}{peak / size_bytes:>7.2f}{seconds:>9.2f}", flush=True)


if __name__ == "__main__":
    main()
