"""Check every adapter on its real package's CPU back end, each in a process of its own.

    python benchmarks/adapters.py
    python benchmarks/adapters.py mjlab sb3 --python mjlab=/path/to/another/venv/bin/python

Each adapter has passed, has failed, or its package is not installed. The exit status is 1 if any has failed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from adapter_cases import CASES
from adapter_checks import CHECKS

SOURCE = Path(__file__).resolve().parents[1] / "src"
NOT_INSTALLED = 77  # the exit status of an adapter's process
PASSED, ABSENT = "passed", "not installed"


def check_here(case):
    """In the adapter's own process. Gives its exit status."""
    torch.set_num_threads(1)
    try:
        print(f"  on {', '.join(f'{package} {version(package)}' for package in case.packages)}", flush=True)
    except PackageNotFoundError as error:
        print(f"  needs {error.name}")
        return NOT_INSTALLED
    status = 0
    for check in CHECKS:
        try:
            with redirect_stdout(sys.stderr):  # some packages print a lot
                line = check(case)
        except Exception as error:  # the other checks still have something to say
            traceback.print_exc()
            line, status = f"FAILED: {error!r:.300}", 1
        print(f"  {check.__name__}: {line}", flush=True)
    return status


def check_apart(name, python, seconds):
    """Gives the verdict. What the process wrote to stderr is shown only if it fails."""
    print(name, flush=True)
    path = os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))  # for a Python without hotloop
    command, environ = [python, Path(__file__).resolve(), "--here", name], os.environ | {"PYTHONPATH": path}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:  # in a folder of its own, since Doom's engine writes into the working one
            status = subprocess.run(command, cwd=folder, env=environ, stderr=errors, timeout=seconds).returncode
            verdict = {0: PASSED, NOT_INSTALLED: ABSENT}.get(status, "failed")
        except subprocess.TimeoutExpired:
            verdict = f"failed, by taking more than {seconds:g} s"
        if verdict not in (PASSED, ABSENT):
            errors.seek(0)
            print(errors.read()[-5000:], file=sys.stderr, flush=True)
    return verdict


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"by default, all: {', '.join(CASES)}")
    parser.add_argument("--python", action="append", default=[], metavar="NAME=PATH", help="another Python for one")
    parser.add_argument("--seconds", type=float, default=1200, help="each adapter's time limit")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args(arguments)
    if args.here:
        return check_here(CASES[args.here]())
    pythons = {}
    for name, _, path in (entry.partition("=") for entry in args.python):
        if not (found := shutil.which(Path(path).expanduser())):
            parser.error(f"--python takes NAME=PATH, and {path!r} is no program.")
        pythons[name] = Path(found).absolute()  # not resolved, which would leave a virtual environment
    if unknown := {*args.names, *pythons} - CASES.keys():
        parser.error(f"{', '.join(sorted(unknown))} is no adapter. Choose among {', '.join(CASES)}.")
    verdicts = {
        name: check_apart(name, pythons.get(name, sys.executable), args.seconds) for name in args.names or CASES
    }
    print("", *(f"{name}: {verdict}" for name, verdict in verdicts.items()), sep="\n")
    return int(not {*verdicts.values()} <= {PASSED, ABSENT})


if __name__ == "__main__":
    sys.exit(main())
