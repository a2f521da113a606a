"""`hotloop sweep`."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import UseAppendAction, arg

from hotloop.cli.algorithms import algorithm_name, short_name
from hotloop.cli.axes import typed_axes
from hotloop.cli.config import algorithm_in, naming
from hotloop.cli.flags import words_of
from hotloop.cli.processes import Ending, run_in_processes, runs_at_once
from hotloop.cli.reporting import WARNING
from hotloop.cli.resuming import holds_run, holds_sweep, trusted_name
from hotloop.cli.sweep_plan import (
    Request,
    extended,
    first_algorithm_in,
    jobs_of,
    read_sweep,
    require_runnable,
    saved_grid,
)
from hotloop.cli.train import Settings, Train, run_dir_or_a_new_one
from hotloop.cli.trust import code_named_in, command_line
from hotloop.errors import CheckpointError, SettingError
from hotloop.io.disk import cause_and_remedy
from hotloop.io.folder_lock import FolderLock
from hotloop.reports.finding import find_runs
from hotloop.reports.grid import SWEEP_FILE, Grid
from hotloop.reports.markup import as_markdown
from hotloop.reports.results import FINAL, OUTPUT_FILE, forget_result, record_failure
from hotloop.reports.runs import Plan, read_run
from hotloop.reports.tables import score_table
from hotloop.reports.text import counted, number_text, printable
from hotloop.settings import given, require_count
from hotloop.system.ranks import ALONE
from hotloop.training.progress import say


@dataclass(frozen=True, kw_only=True)
class Sweep(Train[Settings]):
    """Train every combination of some settings with several seeds, on all cores, and end with a table."""

    seeds: tuple[int, ...] | None = None
    """Run every combination with each of these seeds."""
    resume: bool = False
    """Finish the sweep in --run-dir, or start it. --vary and --seeds may add to it."""
    config: Path | None = None
    """A TOML file of options, [settings] and [vary], such as a sweep's own sweep.toml. Flags override it."""
    vary: Annotated[tuple[tuple[str, ...], ...], UseAppendAction, arg(metavar="NAME VALUE [VALUE ...]")] = ()
    """A name and its values: lr 1e-3 3e-4, hidden 64,64 256,256, env A B, env-kwargs.g 1.6 3.7, algorithm dqn ppo."""
    jobs: int | None = None
    """How many runs go on at once. None is one for each core, or 16 for each GPU if they can share one."""

    def run(self, typed: set[str]) -> int:
        require_count(1, **given(jobs=self.jobs))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise SettingError("A sweep starts its own processes, and spreads them over the GPUs. Leave torchrun out.")
        flags = self.flags(typed)
        wanted = Request.of_flags(flags, typed_axes(self.vary, flags["algorithm"]))
        if self.config:
            chosen = Request.of_file(
                self.config, *read_sweep(self.config), flags["algorithm"], "algorithm" in wanted.axes
            )
            wanted = chosen.overridden_by(wanted)
        run_dir = wanted.config.get("run_dir")
        if wanted.config.get("resume") and run_dir is None:
            raise SettingError("--resume needs the sweep's folder. Give it as --run-dir FOLDER.")
        grid = _checked_grid(wanted, run_dir, words_of(self.trust))
        subject = Path(wanted.config.get("env") or wanted.config.get("dataset") or "").name
        name = "-".join(filter(None, ["sweep", short_name(grid.shared.get("algorithm", "")), subject]))
        with run_dir_or_a_new_one(run_dir, name, ALONE) as folder, _held(folder):
            grid.write(folder)
            return _finish(grid, folder, self.jobs)


def first_algorithm(
    vary: Sequence[Sequence[str]], config: Path | None, resumed: Path | None, trusted: Collection[str]
) -> str | None:
    """For a command that names none. The flags are read as this one's, and then checked against any others."""
    for name, first, *_ in (words for words in vary if len(words) > 1):
        if name == "algorithm":
            return algorithm_name(first)
    is_saved = resumed and holds_sweep(resumed)
    if config and ((first := first_algorithm_in(*read_sweep(config))) or not is_saved):
        with naming(config):
            return algorithm_in({"algorithm": first})
    if resumed and is_saved:
        table, axes = read_sweep(resumed / SWEEP_FILE)
        return trusted_name(resumed, first_algorithm_in(table, axes), code_named_in(table, axes), trusted)
    return None


def _checked_grid(wanted: Request, folder: Path | None, trusted: Collection[str]) -> Grid:
    """All that can be refused is refused here, before anything is written."""
    saved = None
    if folder and holds_sweep(folder):
        if not wanted.config.get("resume"):
            raise CheckpointError(f"{folder} holds a sweep. Add --resume to carry on, or choose another folder.")
        saved = saved_grid(folder, wanted, trusted)
        grid = extended(saved, wanted, folder)
    else:
        grid = wanted.grid()
        for path in [folder, *(job.folder for job in jobs_of(grid, folder))] if folder else []:
            if holds_run(path):
                raise CheckpointError(f"{path} holds a run that is no part of a sweep. Choose another --run-dir.")
    grid.as_toml()  # which refuses a record that is too long to be read again
    require_runnable(grid, saved)
    return grid


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    lock = FolderLock(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except TimeoutError:
        raise CheckpointError(f"Another sweep is running in {folder}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot write into {folder}: {cause_and_remedy(error)}") from None
    try:
        yield
    finally:
        lock.release()


def _finish(grid: Grid, folder: Path, at_once: int | None) -> int:
    """Run those that have not finished, and show them all."""
    jobs, finished = jobs_of(grid, folder), {run.path for run in find_runs([folder]) if run.state == "finished"}
    carry_on = command_line(["sweep", "--resume", "--run-dir", str(folder)], code_named_in(grid.shared, grid.axes))
    if left := [job for job in jobs if job.folder not in finished]:
        at_once = min(len(left), at_once or runs_at_once(left))
        earlier = f", after {len(jobs) - len(left):,} that have finished" * (len(left) < len(jobs))
        say(f"{counted(len(left), 'run')} in {folder}, {at_once} at a time{earlier}. Each has its own {OUTPUT_FILE}.")
        for job in left:
            forget_result(job.folder)
        try:
            run_in_processes(left, at_once, _Progress(folder, len(left)).note)
        except BaseException:
            say(f"To carry on: {carry_on}")
            raise
    runs = find_runs([folder])
    planned = {job.folder for job in jobs}
    lacking = [run for run in runs if run.state != "finished" and run.path in planned]
    for run in lacking:
        if run.state == "failed":
            say(run.account_of_failure())
    if lacking:
        say(f"{len(lacking):,} of {counted(len(jobs), 'run')} did not finish. To try again: {carry_on}")
    print(as_markdown(score_table(runs)), end="")
    return int(bool(lacking))


class _Progress:
    """Records and reports each run as it ends."""

    def __init__(self, folder: Path, total: int) -> None:
        self.folder, self.total, self.ended = folder, total, 0
        self.warnings: set[str] = set()

    def note(self, ending: Ending) -> None:
        # Its own record counts, not its exit status: a simulator may end the process quietly, or crash as it closes.
        run = read_run(ending.job.folder, self.folder, Plan(self.folder, ending.job.config, [], {}, is_a_sweep=True))
        if run.state == "finished":
            score = run.figures.get(f"{FINAL}return")
            outcome = "finished" if score is None else f"return {number_text(score)}"
        else:
            cause = run.failure or ending.last_words
            record_failure(run.path, cause)
            outcome = f"failed: {printable(cause):.200}"
        self.ended += 1
        say(f"{self.ended:,}/{self.total:,} {run.path.relative_to(self.folder)}: {outcome}")
        for warning in ending.warnings:
            if warning not in self.warnings:  # most are the same for every run
                self.warnings.add(warning)
                say(f"{WARNING}{printable(warning)}")
