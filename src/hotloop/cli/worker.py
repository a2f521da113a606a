"""The process of one run of a sweep, or of several that share a GPU. Its arguments are their folders and configs."""

import os
import signal
import sys
import threading
import tomllib
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch

from hotloop.cli.config import Config, checked
from hotloop.cli.reporting import exit_status_of
from hotloop.cli.shared_cards import Run, share_cards
from hotloop.cli.train import one_of_several, train
from hotloop.errors import CaptureError, HotloopError
from hotloop.reports.results import OUTPUT_FILE, forget_result, record_failure
from hotloop.system.devices import resolve_device
from hotloop.training.progress import say


def work(arguments: Sequence[str]) -> int:
    configs: list[Config] = [
        checked(tomllib.loads(text), None) | {"run_dir": Path(folder), "resume": True}
        for folder, text in zip(arguments[::2], arguments[1::2], strict=True)
    ]
    if len(configs) == 1:
        return train(configs[0])
    card = resolve_device(configs[0].get("device", "auto"))
    runs = [_with_its_own_output(_recording_failure(config), config["run_dir"] / OUTPUT_FILE) for config in configs]
    return int(bool(share_cards(runs, [card], shows_progress=False)))


def _recording_failure(config: Config) -> Run:
    """A failure is recorded only if it is the run's own. The sweep starts one that has no result again."""
    try:
        yield from one_of_several(config)
    except Exception as error:
        say(f"error: {error}" if isinstance(error, HotloopError) else traceback.format_exc())
        if _may_come_of_sharing(error):
            forget_result(config["run_dir"])
        else:
            record_failure(config["run_dir"], f"{type(error).__name__}: {error}")
        raise


def _may_come_of_sharing(error: Exception) -> bool:
    """Memory may have run out, or another run may have broken CUDA, whose errors torch raises as RuntimeError."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, HotloopError)
    return is_torchs or isinstance(error, MemoryError | CaptureError)


def _with_its_own_output(run: Run, path: Path) -> Run:
    with path.open("a", buffering=1, encoding="utf-8", errors="replace") as output:
        while True:
            with redirect_stdout(output), redirect_stderr(output):
                if (turn := next(run, None)) is None:
                    return
            yield turn


def stop_with_the_sweep() -> None:
    """Standard input is a pipe that closes when the sweep ends, even by a kill. The run then saves and ends too."""

    def wait(pipe: int) -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a simulator that asks a question would wait for ever


if __name__ == "__main__":
    stop_with_the_sweep()
    raise SystemExit(exit_status_of(lambda: work(sys.argv[1:])))
