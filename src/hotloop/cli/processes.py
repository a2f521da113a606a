"""Running a sweep's jobs side by side, each in a process of its own."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import tomli_w
import torch

from hotloop.cli.reporting import WARNING
from hotloop.cli.sweep_plan import Job
from hotloop.io.disk import cause_and_remedy
from hotloop.reports.results import OUTPUT_FILE
from hotloop.reports.text import counted
from hotloop.system.cores import usable_cores
from hotloop.system.own_code import original_path
from hotloop.training.progress import say
from hotloop.training.signals import Signals

# With -P, a file in the user's folder cannot take the place of a module.
WORKER = (sys.executable, "-P", "-m", "hotloop.cli.worker")
SECONDS_TO_SAVE = 300.0  # after a signal; a run that is still there then is killed
_SECONDS_BETWEEN_LOOKS = 0.05
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_HAS_GROUPS = os.name == "posix"


class Ending(NamedTuple):
    job: Job
    last_words: str  # the best guess at the cause, if the run has failed without recording one
    warnings: list[str]


def runs_at_once(jobs: Sequence[Job]) -> int:
    return max(1, usable_cores() // max(job.config["threads"] for job in jobs))


def run_in_processes(jobs: Sequence[Job], at_once: int, on_end: Callable[[Ending], None]) -> None:
    """Call `on_end` for each job as it ends. A signal stops and saves those that run, and is then raised."""
    waiting, running, signals, cards = deque(jobs), list[_Process](), Signals(), _cards()
    with signals.caught(saves=True), _suspending_together(running):
        try:
            while (waiting or running) and not signals.received:
                if waiting and len(running) < at_once:
                    job = waiting.popleft()
                    try:
                        running.append(_Process(job, _least_busy(cards, job, running)))
                    except OSError as error:
                        on_end(Ending(job, f"It could not be started: {cause_and_remedy(error)}", []))
                elif ended := next((process for process in running if process.has_ended()), None):
                    running.remove(ended)
                    ended.close()
                    on_end(ended.ending())
                else:
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            _stop(running)
    signals.leave()


class _Process:
    """It leads a group of its own. So Ctrl-C does not reach its simulators before it has saved their state, and
    whatever it leaves behind can be found.
    """

    def __init__(self, job: Job, card: str | None) -> None:
        self.job, self.card = job, card
        variables = os.environ | dict.fromkeys(_THREAD_LIMITS, str(job.config["threads"]))
        variables |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "PYTHONFAULTHANDLER": "1"}
        variables["PYTHONPATH"] = os.pathsep.join(original_path())  # so that it finds what this process finds
        if card is not None:
            variables["CUDA_VISIBLE_DEVICES"] = card
        job.folder.mkdir(parents=True, exist_ok=True)
        with (job.folder / OUTPUT_FILE).open("ab") as output:
            self._start_of_output = output.tell()
            self._popen = subprocess.Popen(
                [*WORKER, job.folder, tomli_w.dumps(job.config)],
                stdin=subprocess.PIPE,  # which the worker watches, to learn that this process has gone
                stdout=output,
                stderr=output,
                env=variables,
                process_group=0 if _HAS_GROUPS else None,
            )

    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    def ask_to_stop(self) -> None:
        if _HAS_GROUPS:  # elsewhere this would kill it, and Ctrl-C has reached it already
            self._popen.terminate()

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # how Linux and macOS say that the group is empty
            os.killpg(self._popen.pid, number)

    def close(self) -> None:
        """Kill whatever is left of it."""
        if _HAS_GROUPS:
            self.signal_group(signal.SIGKILL)
        self._popen.kill()
        self._popen.communicate()

    def ending(self) -> Ending:
        warnings, last_line = [], ""
        with suppress(OSError), (self.job.folder / OUTPUT_FILE).open("rb") as output:
            output.seek(self._start_of_output)
            for line in filter(None, (line.decode(errors="replace").strip() for line in output)):
                if line.startswith(WARNING):
                    warnings.append(line.removeprefix(WARNING))
                last_line = line
        return Ending(self.job, _last_words(self._popen.returncode, last_line), warnings)


def _last_words(status: int, last_line: str) -> str:
    number = -status if status < 0 else status - 128  # a run that saves on a signal then exits with 128 more
    if number not in signal.valid_signals():
        return last_line.removeprefix("error: ") if status == 1 and last_line else f"It exited with status {status}."
    advice = " If the memory ran out, lower --jobs." if _HAS_GROUPS and number == signal.SIGKILL else ""
    return f"It was ended by signal {number} ({signal.strsignal(number)}).{advice}"


def _stop(running: list[_Process]) -> None:
    try:
        for process in running:
            process.ask_to_stop()
        if running:
            say(f"Stopping and saving {counted(len(running), 'run')}. A third Ctrl-C does not wait for that.")
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while not all(process.has_ended() for process in running) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        for process in running:
            process.close()


@contextmanager
def _suspending_together(running: list[_Process]) -> Iterator[None]:
    """Ctrl-Z reaches only this process's group, so it is passed on."""

    def suspend(*_: object) -> None:
        for process in running:
            process.signal_group(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)  # it returns after fg or bg
        for process in running:
            process.signal_group(signal.SIGCONT)

    if not _HAS_GROUPS or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, before)


def _cards() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. A process that sees only its own card takes no memory on another."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))


def _least_busy(cards: list[str], job: Job, running: list[_Process]) -> str | None:
    """None if there is no choice to make."""
    if len(cards) < 2 or job.config.get("device", "auto") not in ("auto", "cuda"):
        return None
    return min(cards, key=[process.card for process in running].count)
