"""Running a sweep's jobs side by side, each in a process of its own, or on CUDA in one process for each GPU."""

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
from hotloop.cli.shared_cards import MOST_ON_A_CARD, QUEUES, cards_for
from hotloop.cli.sweep_plan import Job
from hotloop.envs.mjlab import is_mjlab_id
from hotloop.envs.variants import is_on_the_device
from hotloop.io.disk import cause_and_remedy
from hotloop.reports.results import OUTPUT_FILE, RESULT_FILE
from hotloop.reports.text import counted
from hotloop.system.cores import usable_cores
from hotloop.system.own_code import original_path
from hotloop.training.progress import say
from hotloop.training.signals import Signals

# With -P, a file in the user's folder cannot take the place of a module.
WORKER = (sys.executable, "-P", "-m", "hotloop.cli.worker")
SECONDS_TO_SAVE = 300.0  # after a signal; a run that is still there then is killed
_POLL_SECONDS = 0.05
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_HAS_GROUPS = os.name == "posix"


class Ending(NamedTuple):
    job: Job
    last_words: str  # the best guess at the cause, if the run has failed without recording one
    warnings: list[str]


def runs_at_once(jobs: Sequence[Job]) -> int:
    if cards := _cards_to_share(jobs):
        return cards * MOST_ON_A_CARD
    return max(1, usable_cores() // max(job.config["threads"] for job in jobs))


def run_in_processes(jobs: Sequence[Job], at_once: int, on_end: Callable[[Ending], None]) -> None:
    """Call `on_end` for each job as it ends. A signal stops and saves those that run, and is then raised."""
    processes = min(at_once, _cards_to_share(jobs) or at_once)
    size = -(-at_once // processes)
    waiting = deque(jobs[start : start + size] for start in range(0, len(jobs), size))
    running, signals, cards = list[_Process](), Signals(), _cards()
    with signals.caught(saves=True), _suspending_together(running):
        try:
            while (waiting or running) and not signals.received:
                if waiting and len(running) < processes:
                    group = waiting.popleft()
                    try:
                        running.append(_Process(group, _least_busy(cards, group[0], running)))
                    except OSError as error:
                        if len(group) == 1:
                            on_end(Ending(group[0], f"It could not be started: {cause_and_remedy(error)}", []))
                        else:
                            waiting += _halves(group)
                elif ended := next((process for process in running if process.has_ended()), None):
                    running.remove(ended)
                    ended.close()
                    waiting += _report_or_retry(ended, on_end)
                else:
                    time.sleep(_POLL_SECONDS)
        finally:
            _stop(running)
    signals.leave()


def _report_or_retry(process: "_Process", on_end: Callable[[Ending], None]) -> list[Sequence[Job]]:
    """Report the jobs that have ended, and give the rest in two halves, which soon isolates a run that crashes."""
    is_shared = len(process.jobs) > 1
    cut_short = [job for job in process.jobs if is_shared and not (job.folder / RESULT_FILE).exists()]
    for job in process.jobs:
        if job not in cut_short:
            on_end(process.ending(job))
    if cut_short:
        say(f"{counted(len(cut_short), 'run')} on a shared GPU ended early, and will go on in smaller groups.")
    return _halves(cut_short)


def _halves(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    return [half for half in (jobs[::2], jobs[1::2]) if half]


def _cards_to_share(jobs: Sequence[Job]) -> int:
    """0 if each job is better off in its own process, as a simulator on the host is: it needs a core."""
    devices = {job.config.get("device", "auto") for job in jobs}
    return len(cards_for(*devices)) if len(devices) == 1 and all(map(_stays_on_the_device, jobs)) else 0


def _stays_on_the_device(job: Job) -> bool:
    if (env := job.config.get("env", "None")) == "None":
        return "dataset" in job.config
    return is_on_the_device(env) and not is_mjlab_id(env)


class _Process:
    """A worker that leads a process group of its own. So Ctrl-C does not reach its simulators before it has saved
    their state, and whatever it leaves behind can be found.
    """

    def __init__(self, jobs: Sequence[Job], card: str | None) -> None:
        self.jobs, self.card = jobs, card
        variables = dict([QUEUES] if len(jobs) > 1 else []) | dict(os.environ)
        variables |= dict.fromkeys(_THREAD_LIMITS, str(max(job.config["threads"] for job in jobs)))
        variables |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "PYTHONFAULTHANDLER": "1"}
        variables["PYTHONPATH"] = os.pathsep.join(original_path())  # so that it finds what this process finds
        if card is not None:
            variables["CUDA_VISIBLE_DEVICES"] = card
        self._starts_of_output = {}
        for job in jobs:
            job.folder.mkdir(parents=True, exist_ok=True)
            with (job.folder / OUTPUT_FILE).open("ab") as output:
                self._starts_of_output[job.folder] = output.tell()
        with (jobs[0].folder / OUTPUT_FILE).open("ab") as output:
            self._popen = subprocess.Popen(
                [*WORKER, *(part for job in jobs for part in (str(job.folder), tomli_w.dumps(job.config)))],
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

    def ending(self, job: Job) -> Ending:
        warnings, last_line = [], ""
        with suppress(OSError), (job.folder / OUTPUT_FILE).open("rb") as output:
            output.seek(self._starts_of_output[job.folder])
            for line in filter(None, (line.decode(errors="replace").strip() for line in output)):
                if line.startswith(WARNING):
                    warnings.append(line.removeprefix(WARNING))
                last_line = line
        return Ending(job, _last_words(self._popen.returncode, last_line), warnings)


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
            count = sum(len(process.jobs) for process in running)
            say(f"Stopping and saving {counted(count, 'run')}. A third Ctrl-C does not wait for that.")
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while not all(process.has_ended() for process in running) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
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
    """As CUDA_VISIBLE_DEVICES names them. A process that sees only its own GPU takes no memory on another."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))


def _least_busy(cards: list[str], job: Job, running: list[_Process]) -> str | None:
    """None if there is no choice to make."""
    if len(cards) < 2 or job.config.get("device", "auto") not in ("auto", "cuda"):
        return None
    return min(cards, key=[process.card for process in running].count)
