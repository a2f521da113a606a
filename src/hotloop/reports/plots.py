"""Learning curves: the median of each group of runs, in a band from their lower to their upper quartile."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotloop.errors import CheckpointError, SettingError, warn
from hotloop.reports.comparison import Comparison, Method
from hotloop.reports.results import Metrics
from hotloop.reports.runs import Run, unknown_metric
from hotloop.reports.text import printable
from hotloop.system.extras import import_extra

Curve: TypeAlias = tuple[np.ndarray, np.ndarray]

MAX_PANELS = 128
_PANEL_INCHES, _DPI, _MOST_PIXELS_ACROSS, _TITLE_WIDTH = (5.5, 4), 150, 5_000, 50
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")
_AXES = {"pretrained": "updates of pretraining", "steps": "environment steps"}
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


class _Panel(NamedTuple):
    environment: str
    metric: str
    axis: str
    curves: dict[int, list[Curve]]  # by the method's number


def plot_runs(comparison: Comparison, metrics: Sequence[str] | None, path: Path, smooth: int = 1) -> None:
    """One panel for each environment, metric and phase. Without `metrics`: the returns, or else the losses.

    Each point of a run's curve is the mean of its last `smooth` rows.
    """
    panels = _panels(comparison, metrics, smooth)
    if len(comparison.methods) > _COLOURS * len(_DASHES):
        warn(f"Only {_COLOURS * len(_DASHES)} methods get a line that is unlike the others. Draw fewer at once.")
    matplotlib = import_extra("matplotlib", "viz", "Plotting")
    with matplotlib.rc_context(_PLAIN_TEXT | {"svg.fonttype": "none"}):
        across = math.ceil(math.sqrt(len(panels)))
        down = math.ceil(len(panels) / across)
        size = across * _PANEL_INCHES[0], down * _PANEL_INCHES[1]
        figure = import_extra("matplotlib.figure", "viz", "Plotting").Figure(size, layout="constrained")
        lines: dict[int, Any] = {}
        for number, panel in enumerate(panels, 1):
            lines |= _draw(figure.add_subplot(down, across, number), panel, smooth)
        # It hangs below the panels, so that a long one does not squeeze them.
        place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "frameon": False}
        legend = figure.legend([lines[number] for number in sorted(lines)], ["?"] * len(lines), **place)
        for text, number in zip(legend.get_texts(), sorted(lines), strict=True):
            text.set_text(_entry(comparison.methods[number]))  # set late, or "_name" would be hidden
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            dpi = min(_DPI, _MOST_PIXELS_ACROSS / size[0])
            figure.savefig(path, dpi=dpi, format=path.suffix[1:].lower() or "png", bbox_inches="tight")
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot write {path}: {error}. Choose a .png, .svg or .pdf file.") from None


def quartiles(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Every x of any curve, and there the three quartiles of the curves that reach it."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    values = [np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves]
    return grid, np.nanpercentile(values, [25, 50, 75], axis=0)


def smoothed(values: np.ndarray, rows: int) -> np.ndarray:
    """The mean of each value and those just before it: `rows` in all, or as many as there are."""
    rows = min(rows, len(values))
    return np.convolve(values, np.ones(rows))[: len(values)] / np.minimum(np.arange(1, len(values) + 1), rows)


def _panels(comparison: Comparison, metrics: Sequence[str] | None, smooth: int) -> list[_Panel]:
    logs = {run: run.log() for method in comparison.methods for runs in method.runs.values() for run in runs}
    logged = list(dict.fromkeys(name for log in logs.values() for name in log))
    for name in set(metrics or ()) - set(logged) if logged else ():
        raise unknown_metric(name, logged)
    metrics = metrics or [x for x in logged if x.endswith("_return")] or [x for x in logged if x.endswith("loss")]
    panels = []
    for environment in comparison.environments:
        groups = [method.runs.get(environment, []) for method in comparison.methods]
        for metric in metrics:
            for axis in _AXES:
                curves = (_curves(runs, logs, metric, axis, smooth) for runs in groups)
                if drawn := {number: own for number, own in enumerate(curves) if own}:
                    panels.append(_Panel(environment, metric, axis, drawn))
    if not panels:
        raise SettingError(f"These runs have logged nothing to draw yet. Wait, or choose --metric among {logged}.")
    if len(panels) > MAX_PANELS:
        raise SettingError(
            f"A plot may have {MAX_PANELS} panels, and this needs {len(panels):,}. Give fewer environments or metrics."
        )
    return panels


def _curves(runs: Sequence[Run], logs: Mapping[Run, Metrics], metric: str, axis: str, smooth: int) -> list[Curve]:
    curves = []
    for log in (logs[run] for run in runs):
        if {metric, axis, "steps"} <= log.keys():
            rows = ((log["steps"] == 0) == (axis == "pretrained")) & np.isfinite(log[metric] + log[axis])
            if rows.any():
                curves.append((log[axis][rows], smoothed(log[metric][rows], smooth)))
    return curves


def _draw(axes: Any, panel: _Panel, smooth: int) -> dict[int, Any]:
    lines = {}
    for number, curves in panel.curves.items():
        x, (low, median, high) = quartiles(curves)
        colour, dashes = f"C{number % _COLOURS}", _DASHES[number // _COLOURS % len(_DASHES)]
        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        (lines[number],) = axes.plot(x, median, color=colour, linestyle=dashes, marker="o" if len(x) == 1 else None)
    axes.set_title(textwrap.fill(panel.environment, _TITLE_WIDTH))
    axes.set(xlabel=_AXES[panel.axis], ylabel=printable(panel.metric) + f", mean of {smooth:,} rows" * (smooth > 1))
    axes.grid(alpha=0.3)
    return lines


def _entry(method: Method) -> str:
    """In the legend. A run that has not finished is drawn as far as it came, so the entry says how many there are."""
    fewest, most = (extreme(map(len, method.runs.values())) for extreme in (min, max))
    parts = [] if most == 1 else [f"{most} seeds" if fewest == most else f"{fewest} to {most} seeds"]
    states = [run.state for runs in method.runs.values() for run in runs]
    parts += [f"{states.count(state)} {state}" for state in ("failed", "unfinished") if state in states]
    return f"{method.label} ({', '.join(parts)})" if parts else method.label
