"""What a run's folder says of it. Its files are read as plain data, so any algorithm and any environment will do."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from hotloop.errors import CheckpointError, SettingError, warn
from hotloop.io.layout import CONFIG, METRICS_FILE
from hotloop.io.metrics import load_metrics
from hotloop.io.toml_files import Table, dotted_items, read_toml
from hotloop.reports.grid import Combination
from hotloop.reports.results import OUTPUT_FILE, Metrics, reached, read_result
from hotloop.reports.text import printable, value_text
from hotloop.settings import unknown_name
from hotloop.training.options import PYTHON_OBJECT

State: TypeAlias = Literal["finished", "unfinished", "failed"]

# These say where a run took place and how it was watched. Any other key of run.toml, known or not, tells runs apart.
_NOT_COMPARED = {
    *("seed", "seeds", "run_dir", "resume", "machine", "device", "threads", "capture", "compile", "deterministic"),
    *("log_every", "checkpoint_every", "eval_every", "eval_episodes", "episodes", "tensorboard", "progress"),
    *("max_bytes", "log_info"),
}
_LAST_SHARE = 0.1  # of a metric's rows, whose mean is its value at the end


class Plan(NamedTuple):
    """What a sweep, or `train --seeds`, has asked of the runs in one folder of seeds."""

    source: Path  # the folder of the whole sweep
    config: Table
    seeds: list[int]
    combination: Combination
    is_a_sweep: bool


@dataclass(frozen=True, eq=False)
class Run:
    path: Path  # its folder, which need not exist yet, or a lone log
    source: Path  # the sweep or the folder of seeds that it belongs to, or else itself
    seed: str
    facts: dict[str, str]  # the options and settings that decide its result
    settings: frozenset[str]  # which of those are the algorithm's
    has_record: bool  # otherwise its facts are only those that were planned, without the defaults
    varied: tuple[str, ...]  # by its sweep
    state: State
    figures: dict[str, float]  # its final scores, and each metric at the end
    failure: str | None

    def log(self) -> Metrics:
        return _log(self.path) if self.figures else {}

    def account_of_failure(self) -> str:
        output = self.path / OUTPUT_FILE
        where = f" Its output is in {output}" if os.path.isfile(output) else ""  # noqa: PTH113 (it never raises)
        return printable(f"{self.path} failed: {self.failure}".rstrip(".") + f".{where}")


def read_run(path: Path, source: Path, plan: Plan | None = None) -> Run:
    record = _record(path / CONFIG)
    table = record or (plan.config if plan else {})
    facts, settings = _facts(table)
    combination = plan.combination if plan else {}
    for name, value in combination.items():
        # run.toml has what a None or a preset came to, which may not be the same for each environment.
        if value == "None" or name not in facts:
            facts[name] = value_text(value)
    seed = value_text(record.get("seed", 0)) if record else path.name.removeprefix("seed-")
    state, figures, failure = _outcome(path, table, needs_result=bool(plan and plan.is_a_sweep))
    return Run(path, source, seed, facts, settings, bool(record), tuple(combination), state, figures, failure)


def unknown_metric(name: str, known: list[str]) -> SettingError:
    return SettingError(str(unknown_name(name, known, "The log")).replace("setting", "metric", 1))


def _record(path: Path) -> Table:
    try:
        return read_toml(path) if os.path.isfile(path) else {}  # noqa: PTH113 (it never raises)
    except SettingError as error:
        warn(f"{error} Until then, that run's settings count as unknown.")
        return {}


def _facts(table: Table) -> tuple[dict[str, str], frozenset[str]]:
    # An option that is off may as well be absent, as it is for a run from Python or from an older version.
    options = {key: value for key, value in table.items() if key not in _NOT_COMPARED and value and value != "None"}
    # But an evaluation with none of the training's arguments or wrappers is not one with all of them.
    options |= {key: "none" for key in ("eval_env_kwargs", "eval_wrappers") if table.get(key) in ({}, [])}
    if (ranks := _part(table, "machine").get("ranks", 1)) != 1:
        options["ranks"] = ranks
    options.pop("settings", None)
    facts = {key: value_text(value) for key, value in dotted_items(options) if value != ""}
    if facts.get("dataset") == PYTHON_OBJECT:
        facts["dataset"] = facts.pop("origin.dataset", PYTHON_OBJECT)
    # An algorithm of the user's own may give a setting the name of an option.
    settings = {
        f"settings.{key}" if key in table else key: value_text(value)
        for key, value in dotted_items(_part(table, "settings"))
    }
    return facts | settings, frozenset(settings)


def _part(table: Table, name: str) -> Table:
    return part if isinstance(part := table.get(name), dict) else {}


def _outcome(path: Path, table: Table, needs_result: bool) -> tuple[State, dict[str, float], str | None]:
    """A run from Python records no result, so only its log can tell that it has finished."""
    try:
        log = _log(path)
        result = read_result(path, log)
    except (CheckpointError, SettingError) as error:
        return "failed", {}, str(error)
    figures = {name: _at_the_end(values) for name, values in log.items()}
    if result and result.failure is not None:
        return "failed", figures, result.failure
    if not _is_complete(log, table) or (needs_result and result is None):
        return "unfinished", figures, None
    return "finished", figures | (result.scores if result else {}), None


def _log(path: Path) -> Metrics:
    return load_metrics(path) if path.is_file() or (path / METRICS_FILE).exists() else {}


def _is_complete(log: Metrics, table: Table) -> bool:
    """Whether the log reaches the end of the last phase that was given a length."""
    for option, counter in (("steps", "steps"), ("pretrain_updates", "pretrained")):
        if isinstance(length := table.get(option), int | float) and length:
            return reached(log)[counter] >= length
    return bool(log)


def _at_the_end(values: np.ndarray) -> float:
    logged = values[~np.isnan(values)]
    return float(logged[-math.ceil(_LAST_SHARE * len(logged)) :].mean()) if len(logged) else math.nan
