"""The process of one run of a sweep. Its arguments are the run's folder, and the text of its config."""

import os
import signal
import sys
import threading
import tomllib
from pathlib import Path

from hotloop.cli.config import checked
from hotloop.cli.reporting import exit_status_of
from hotloop.cli.train import train


def work(folder: Path, config: str) -> int:
    return exit_status_of(lambda: train(checked(tomllib.loads(config), None) | {"run_dir": folder, "resume": True}))


def stop_with_the_sweep() -> None:
    """Standard input is a pipe that closes when the sweep ends, even by a kill. The run then saves and ends too."""

    def wait(pipe: int) -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a simulator that asks a question would wait for ever


if __name__ == "__main__":
    stop_with_the_sweep()
    raise SystemExit(work(Path(sys.argv[1]), sys.argv[2]))
