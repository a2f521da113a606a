"""`hotloop doctor`."""

import os
import platform
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from hotloop.graphs.native.cache import cache_folder
from hotloop.io.run_folder import versions
from hotloop.kernels import kernel_name, kernels_for, reference
from hotloop.kernels.fused import PLAIN, fused_kernels
from hotloop.kernels.selfcheck import disagreement
from hotloop.system.devices import describe_device, free_bytes, resolve_device
from hotloop.testing.agreement import CASES

AGENT_SECONDS = 180  # after which an agent's check counts as hung
_CHECK = "hotloop.testing.agreement"
_TRACEBACK_LINES = 30


class Verdict(NamedTuple):
    summary: str
    failure: str | None = None


@dataclass(frozen=True)
class Doctor:
    """Show the versions, device, kernels and cache folder in use, and run the kernels' self-check."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    full: bool = False
    """Also train each agent captured and eager, and compare. It takes about a minute. Paste it into a bug report."""

    def run(self) -> int:
        device = resolve_device(self.device)
        kernels = kernels_for(device)
        wrong = disagreement(kernels, device)
        fell_back = kernels is reference and device.type in ("cpu", "cuda")
        rows = {
            **versions(),
            "device": f"{describe_device(device)}, {free_bytes(device) / 2**30:.1f} GiB free",
            "kernels": kernel_name(kernels) + (" (the slow fallback)" if fell_back else ""),
            "fused networks": fused.NAME if (fused := fused_kernels(device)) else f"none, so {PLAIN} runs them",
            "cache": str(cache_folder() or "none"),
            "self-check": "passed" if wrong is None else f"FAILED: {wrong} differ from the reference's",
        }
        for name, value in (rows | (_system(device) if self.full else {})).items():
            _show(name, value)
        agents_pass = _check_agents(device) if self.full else True
        return int(fell_back or wrong is not None or not agents_pass)


def _show(name: str, value: str) -> None:
    print(f"{name:<16}{value}", flush=True)


def _system(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {"system": platform.platform(), "graphs": "rehearsed on the CPU, which says nothing of a GPU"}
    major, minor = torch.cuda.get_device_capability(device)
    libraries = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, sm_{major}{minor}"
    return {"system": platform.platform(), "cuda": libraries, "graphs": "CUDA's own"}


def _check_agents(device: torch.device) -> bool:
    """Each agent gets a process of its own, because CUDA cannot go on after a failed capture."""
    failures = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, verdict in zip(CASES, pool.map(lambda name: _check_agent(name, device), CASES), strict=True):
            _show(name, verdict.summary)
            if verdict.failure:
                failures[name] = verdict.failure
    for name, failure in failures.items():
        print(f"\n{name} failed:\n{textwrap.indent(failure, '    ')}")
    return not failures


def _check_agent(name: str, device: torch.device) -> Verdict:
    # With -P, a file in the user's folder cannot take the place of a module.
    command, start = [sys.executable, "-P", "-m", _CHECK, name, str(device)], time.monotonic()
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=AGENT_SECONDS)
    except subprocess.TimeoutExpired:
        return Verdict("FAILED", f"It had not ended after {AGENT_SECONDS} seconds.")
    if done.returncode == 0:
        return Verdict(f"passed in {time.monotonic() - start:.0f} s: {done.stdout.strip()}")
    lines = [*done.stderr.splitlines()[-_TRACEBACK_LINES:], f"Exit status {done.returncode}."]
    return Verdict("FAILED", "\n".join(lines).replace(f"{Path.home()}{os.sep}", f"~{os.sep}"))
