"""The GPU suite and every GPU benchmark, in four stages of at most eight minutes each.

Each part runs in a process of its own, and writes NAME.md into FOLDER as it goes. report.md joins them.
This file imports only Python's own modules, so that it starts whatever else is missing.
"""

import argparse
import faulthandler
import importlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

STAGE_SECONDS = 480
REHEARSAL_SECONDS = 900  # for each part on a CPU, where the compiler sets the pace
SECONDS_TO_STOP = 3  # past a part's limit, in which it prints where it stood


class Part(NamedTuple):
    function: str  # "module:name", which takes a `gpu_target.Target` and yields lines
    seconds: int
    needs: tuple[str, ...] = ()  # packages without which it is skipped


# The parts of the first stage run side by side. The others are timed, so they take turns.
# No stage has more than seven parts, so that with the report it is at most eight files.
STAGES = {
    "correctness": {
        "suite": Part("gpu_correctness:suite", 470, ("pytest",)),
        "doctor": Part("gpu_correctness:doctor", 470),
        "train-dqn": Part("gpu_correctness:train_dqn", 470),
        "train-ppo": Part("gpu_correctness:train_ppo", 470),
        "train-fmq": Part("gpu_correctness:train_fmq", 470),
        "train-doom": Part("gpu_correctness:train_doom", 470, ("vizdoom",)),
        "ranks": Part("gpu_correctness:ranks", 470),
    },
    "figures": {
        "ppo": Part("gpu_figures:ppo", 100),
        "fmq": Part("gpu_figures:fmq", 100),
        "flash-sac": Part("gpu_figures:flash_sac", 90),
        "planning": Part("gpu_figures:planning", 35),
        "doom": Part("gpu_figures:doom", 90, ("vizdoom",)),
        "acting": Part("gpu_figures:acting", 45),
    },
    "comparisons": {
        "end-to-end": Part("gpu_comparisons:end_to_end", 200),
        "precision": Part("gpu_comparisons:precision", 120),
        "update": Part("gpu_comparisons:update", 80),
        "replay": Part("gpu_comparisons:replay", 60),
    },
    "many-runs": {
        "together": Part("gpu_together:uncompiled", 150),
        "together-compiled": Part("gpu_together:compiled", 320),
    },
}
PARTS = {name: part for parts in STAGES.values() for name, part in parts.items()}


def run_here(name, device, seconds):
    """In the part's own process, whose output is the part's file."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds)
    from gpu_target import target_on

    module, _, function = PARTS[name].function.partition(":")
    with target_on(device) as target:
        print(f"{target}\n", flush=True)
        for line in getattr(importlib.import_module(module), function)(target):
            print(line, flush=True)


def run_part(name, part, folder, device, seconds):
    """Gives "passed", "skipped" or what went wrong. Whatever the part has printed by then is kept."""
    start = time.monotonic()
    missing = [package for package in part.needs if importlib.util.find_spec(package) is None]
    with (folder / f"{name}.md").open("w", encoding="utf-8") as file:
        print(f"## {name}\n", file=file, flush=True)
        if missing:
            outcome = f"skipped, for lack of {', '.join(missing)}"
        else:
            outcome = run_process(part_command(name, device, seconds), file, seconds + SECONDS_TO_STOP)
        line = f"{name}: {outcome}, after {time.monotonic() - start:.0f} s"
        print(f"\n{line}", file=file)
    print(line, flush=True)
    write_report(folder)
    return outcome


def part_command(name, device, seconds):
    return [sys.executable, __file__, ".", f"--device={device}", f"--run-here={name}", f"--seconds={seconds}"]


def run_process(command, file, seconds):
    environ = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environ, start_new_session=True)
    running.add(process)
    try:
        status = process.wait(seconds)
        return "passed" if status == 0 else f"FAILED with exit status {status}"
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        stop(process)


running = set()


def stop(process):
    """With all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    running.discard(process)


def stop_all(number, frame):
    """The parts have sessions of their own, so Ctrl-C does not reach them."""
    for process in list(running):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    os._exit(128 + number)


def write_report(folder):
    files = [file for name in PARTS if (file := folder / f"{name}.md").exists()]
    (folder / "report.md").write_bytes(b"\n".join(file.read_bytes() for file in files))


def run_stage(stage, parts, folder, device, seconds=None):
    rehearsing = device == "cpu"

    def run(name):
        limit = seconds or (REHEARSAL_SECONDS if rehearsing else parts[name].seconds)
        return run_part(name, parts[name], folder, device, limit)

    # A rehearsal's timings mean nothing, so it just keeps the cores busy.
    at_once = os.cpu_count() if rehearsing else len(parts) if stage == "correctness" else 1
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(run, parts))


def default_device():
    has_card = (
        subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode == 0
    )
    if not has_card:
        print("Torch sees no CUDA device, so this is a rehearsal on the CPU, at small sizes.", flush=True)
    return "cuda" if has_card else "cpu"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("names", nargs="*", help=f"stages or parts; by default, all: {', '.join([*STAGES, *PARTS])}")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="cpu rehearses; the default if there is no card")
    parser.add_argument("--seconds", type=int, help="each part's time limit, instead of its own")
    parser.add_argument("--run-here", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if args.run_here:
        return run_here(args.run_here, args.device, args.seconds)
    if unknown := set(args.names) - {*STAGES, *PARTS}:
        parser.error(f"{', '.join(sorted(unknown))} is no stage or part. Choose among {', '.join([*STAGES, *PARTS])}.")
    if str(args.folder) in {*STAGES, *PARTS}:
        parser.error(f"The folder comes first, as in: gpu.py results {args.folder}")
    if args.seconds is not None and args.seconds < 1:
        parser.error("--seconds must be at least 1.")
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        write_report(args.folder)
    except OSError as error:
        parser.error(f"Cannot write into {args.folder}: {error.strerror}. Choose another folder.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_all)
    device, outcomes = args.device or default_device(), []
    for stage, parts in STAGES.items():
        if chosen := {name: part for name, part in parts.items() if not args.names or {stage, name} & {*args.names}}:
            outcomes += run_stage(stage, chosen, args.folder, device, args.seconds)
    write_report(args.folder)
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    main()
