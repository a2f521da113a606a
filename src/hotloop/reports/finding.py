"""Finding the runs in folders of runs, of seeds and of sweeps, with those that were planned but have not begun."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hotloop.errors import CheckpointError, SettingError
from hotloop.io.layout import CONFIG, METRICS_FILE
from hotloop.io.paths import real_path
from hotloop.io.toml_files import read_toml
from hotloop.reports.grid import SWEEP_FILE, Grid, combination_folder, seed_folder
from hotloop.reports.results import RESULT_FILE
from hotloop.reports.runs import Plan, Run, read_run


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Every run at or below any of the `paths`, once. A sweep's come in the order of its grid."""
    finder, runs = _Finder(), list[Run]()
    for path in paths:
        # A pattern such as sweep/* brings the folder's own files along.
        path = path.parent if path.name in (SWEEP_FILE, CONFIG, METRICS_FILE) and path.is_file() else path
        try:
            runs += finder.walk(path)
        except OSError as error:
            raise CheckpointError(f"Cannot look into {error.filename}: {error.strerror}. Give other folders.") from None
        if not finder.holds_runs[real_path(path)]:
            raise CheckpointError(
                f"{path} holds no run: there is no {METRICS_FILE} in it or below it. "
                "Give the folder of a run, of several seeds or of a sweep, or one that holds such folders."
            )
    return runs


class _Finder:
    def __init__(self) -> None:
        self.holds_runs: dict[Path, bool] = {}  # for each folder that was visited, through whichever link
        self._sweeps: dict[Path, dict[str, Plan]] = {}

    def walk(self, path: Path) -> list[Run]:
        """The runs that no earlier call has given."""
        if (real := real_path(path)) in self.holds_runs:
            return []
        self.holds_runs[real] = False
        if run := self._run_at(path):
            self.holds_runs[real] = True
            return [run]
        children = [path / name for name in dict.fromkeys(self._names_in(path))]
        runs = [run for child in children for run in self.walk(child)]
        self.holds_runs[real] = any(self.holds_runs[real_path(child)] for child in children)
        return _completed_from_a_sibling(runs, path) if self._plan_for(path) else runs

    def _run_at(self, path: Path) -> Run | None:
        if path.is_file():
            return read_run(path, path) if path.suffix == ".jsonl" else None
        has_begun = any((path / name).is_file() for name in (METRICS_FILE, RESULT_FILE))
        if (seed := _name(path).removeprefix("seed-")) != _name(path) and seed.isdecimal():
            plan = self._plan_for(_parent(path))
            if has_begun or (plan and int(seed) in plan.seeds):
                return read_run(path, plan.source if plan else _parent(path), plan)
        return read_run(path, path) if has_begun else None

    def _names_in(self, folder: Path) -> Iterator[str]:
        yield from filter(None, self._sweep_in(folder))
        if plan := self._plan_for(folder):
            yield from map(seed_folder, plan.seeds)
        if folder.is_dir():
            yield from sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and entry.name[0] != ".")

    def _plan_for(self, folder: Path) -> Plan | None:
        """If it is a folder of seeds. A sweep that varies nothing is one itself."""
        return self._sweep_in(folder).get("") or self._sweep_in(_parent(folder)).get(_name(folder)) or _seeds_in(folder)

    def _sweep_in(self, folder: Path) -> dict[str, Plan]:
        """The plan for each of its folders of seeds, by name."""
        if folder not in self._sweeps:
            plans = self._sweeps[folder] = {}
            if (folder / SWEEP_FILE).is_file():
                grid = Grid.read(folder)
                for combination in grid.combinations():
                    plans[combination_folder(combination)] = Plan(folder, grid.shared, grid.seeds, combination, True)
        return self._sweeps[folder]


def _seeds_in(folder: Path) -> Plan | None:
    with suppress(SettingError):
        record = read_toml(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        if isinstance(seeds := record.get("seeds"), list):
            return Plan(folder, record, [seed for seed in seeds if type(seed) is int], {}, False)
    return None


def _completed_from_a_sibling(runs: list[Run], folder: Path) -> list[Run]:
    """A seed that has not begun will have the same defaults as one that has."""
    if (begun := next((run for run in runs if run.has_record and run.path.parent == folder), None)) is None:
        return runs
    waiting = {run for run in runs if run.path.parent == folder and not (run.has_record or run.figures)}
    return [replace(run, facts=begun.facts, settings=begun.settings) if run in waiting else run for run in runs]


def _parent(path: Path) -> Path:
    """As the user would write it, also for `.`, and without following a link to another disk."""
    return Path(os.path.normpath(path / os.pardir))


def _name(path: Path) -> str:
    return Path(os.path.normpath(path.absolute())).name
