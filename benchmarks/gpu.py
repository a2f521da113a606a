"""The GPU suite and every GPU benchmark in one command, written to one report."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import doom
import end_to_end
import flow_speed
import on_device
import planning
import torch
from replay import ROWS, filled_replay
from stable_baselines3.common.logger import Logger
from timing import machine, microseconds_per_call

import hotloop as hl
from hotloop.runtime.graphs import Captured

ROOT = Path(__file__).parent.parent


def suite():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "tests/gpu",
        "-q",
        f"-n{min(8, os.cpu_count())}",
        "--require-gpu",
        "--tb=short",
        "-k",
        "not cpu or opens",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    yield f"```\n{done.stdout[-20_000:]}{done.stderr}```"
    done.check_returncode()


def replay():
    yield "| Sample + priority update, 2^20 rows | Captured µs | Eager µs |\n|---|---|---|"
    memory = filled_replay(ROWS, "cuda")
    for batch in (32, 256, 4096):
        errors = torch.rand(batch, device="cuda")

        def step(batch=batch, errors=errors):
            memory.update_priorities(memory.sample(batch), errors)

        times = microseconds_per_call({"captured": hl.capture(step), "eager": step}, 200, 7, "cuda")
        yield f"| Batch {batch} | {times['captured']:.1f} | {times['eager']:.0f} |"


def update():
    ours, theirs = end_to_end.dqn_pair("cuda", batch_size=256, prioritized=True)
    settings = hl.DQN(hidden=(256, 256), batch_size=256)
    full = hl.Trainer(end_to_end.ENV, settings, total_steps=10**6, device="cuda", progress=False)
    theirs.learn(2000)
    theirs.set_logger(Logger(None, []))
    steps = {"Stable-Baselines3 (uniform replay)": lambda: theirs.train(1, 256)}
    for name, trainer in {"Prioritized": ours, "Prioritized, double, dueling, 5-step, LayerNorm": full}.items():
        trainer.train(2000)
        steps[name] = Captured(trainer.agent.update, borrow_outputs=True)  # as the trainer runs it
    times = microseconds_per_call(steps, 200, 7, "cuda")
    yield "| DQN update, 256 x 256, batch 256 | µs | Against Stable-Baselines3 |\n|---|---|---|"
    for name, taken in times.items():
        yield f"| {name} | {taken:.0f} | {next(iter(times.values())) / taken:.1f} |"


PARTS = {
    "suite": suite,
    "replay": replay,
    "update": update,
    "end-to-end": lambda: end_to_end.table("cuda", rounds=5),
    "doom": doom.gpu_table,
    "flow": flow_speed.gpu_table,
    "planning": planning.gpu_table,
    "on-device": on_device.gpu_table,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"some of {list(PARTS)}")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device, and torch sees none.")
    torch.set_num_threads(1)
    lines, failed = [f"# hotloop {hl.__version__} on {machine('cuda')}, {os.cpu_count()} cores"], False
    for name in args.parts:
        start, section = time.perf_counter(), [f"\n## {name}\n"]
        try:
            for line in PARTS[name]():
                section.append(line)
        except Exception as error:  # the other parts are still worth having
            failed = True
            section.append(f"FAILED: {error!r}")
        section.append(f"\nTook {time.perf_counter() - start:.0f} s.")
        print(*section, sep="\n", flush=True)
        lines += section
        args.report.write_text("\n".join(lines) + "\n", "utf-8")
    sys.exit(failed)


if __name__ == "__main__":
    main()
