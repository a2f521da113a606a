"""How a run ended: the scores of its final evaluation, or why it failed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from hotloop.errors import CheckpointError, SettingError, warn
from hotloop.io.metrics import load_metrics
from hotloop.io.run_folder import RUN_ID, write_config
from hotloop.io.toml_files import Table, read_toml
from hotloop.reports.text import printable

Metrics: TypeAlias = Mapping[str, np.ndarray]  # what `load_metrics` gives

RESULT_FILE, OUTPUT_FILE = "result.toml", "output.log"
FORMAT = 1
FINAL = "final_"  # begins the name of each score of the final evaluation
_LONGEST_CAUSE = 400


class Result(NamedTuple):
    scores: dict[str, float]
    failure: str | None = None


def record_scores(folder: Path, scores: dict[str, float]) -> None:
    """Mark the run as finished. Starting a finished run again without an evaluation keeps the one that it had."""
    if scores or not _has_finished(folder):
        _write(folder, {"scores": scores})


def record_failure(folder: Path, cause: str) -> None:
    """An error in starting a finished run again does not undo it."""
    if not _has_finished(folder):
        _write(folder, {"failure": printable(cause)[:_LONGEST_CAUSE]})


def forget_result(folder: Path) -> None:
    with suppress(OSError):  # the run itself will say what is wrong with its folder
        (folder / RESULT_FILE).unlink()


def read_result(folder: Path, log: Metrics) -> Result | None:
    """None too if the run has gone on since, by its `log`, or if another has taken the folder over."""
    path = folder / RESULT_FILE
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        return None
    table = read_toml(path)
    if table.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not of format {FORMAT}. Upgrade hotloop, or delete the file.")
    # A copy of the folder may have left the hidden id behind.
    if table.get("reached") != reached(log) or _run_id(folder) not in ("", table.get("run")):
        return None
    scores, failure = table.get("scores", {}), table.get("failure")
    if not (isinstance(scores, dict) and all(type(score) in (int, float) for score in scores.values())):
        raise CheckpointError(f"The [scores] of {path} are not all numbers. Correct them, or delete the file.")
    return Result(scores, None if failure is None else str(failure))


def reached(log: Metrics) -> dict[str, float]:
    """How far a run has come in each phase."""
    return {name: float(log[name][-1]) if name in log else 0.0 for name in ("pretrained", "steps")}


def _write(folder: Path, outcome: Table) -> None:
    whose = {"format": FORMAT, "run": _run_id(folder), "reached": reached(_log_if_any(folder))}
    try:
        write_config(folder / RESULT_FILE, whose | outcome)
    except CheckpointError as error:
        warn(f"{error} Until then, hotloop table cannot show how this run ended.")


def _has_finished(folder: Path) -> bool:
    try:
        result = read_result(folder, _log_if_any(folder))
    except (CheckpointError, SettingError):
        return False
    return result is not None and result.failure is None


def _log_if_any(folder: Path) -> Metrics:
    try:
        return load_metrics(folder)
    except CheckpointError:
        return {}


def _run_id(folder: Path) -> str:
    try:
        return (folder / RUN_ID).read_text("utf-8-sig", "replace").strip()
    except OSError:
        return ""
