"""Learning curves: the median of each group of runs, in a band from their lower to their upper quartile."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from hotloop.errors import CheckpointError, SettingError
from hotloop.settings import unknown_name
from hotloop.system.extras import import_extra

Metrics: TypeAlias = Mapping[str, np.ndarray]  # what `load_metrics` gives
Curve: TypeAlias = tuple[np.ndarray, np.ndarray]

_AXES = {"pretrained": "updates of pretraining", "steps": "environment steps"}
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


def plot_runs(groups: Sequence[tuple[str, Sequence[Metrics]]], metrics: Sequence[str] | None, path: Path) -> None:
    """One panel for each metric in each phase that has it. Without `metrics`: the returns, or else the losses."""
    logged = list(dict.fromkeys(name for _, runs in groups for run in runs for name in run))
    for name in set(metrics or ()) - set(logged):
        raise SettingError(str(unknown_name(name, logged, "The log")).replace("setting", "metric", 1))
    metrics = metrics or [x for x in logged if x.endswith("_return")] or [x for x in logged if x.endswith("loss")]
    everyone = [run for _, runs in groups for run in runs]
    panels = [(metric, axis) for metric in metrics for axis in _AXES if _curves(everyone, metric, axis)]
    if not panels:
        raise SettingError(f"These runs have logged nothing to draw yet. Wait, or choose --metric among {logged}.")
    matplotlib = import_extra("matplotlib", "viz", "Plotting")
    with matplotlib.rc_context(_PLAIN_TEXT | {"svg.fonttype": "none"}):
        size = (5.5 * min(len(panels), 2), 4 * -(-len(panels) // 2))
        figure = import_extra("matplotlib.figure", "viz", "Plotting").Figure(size, layout="constrained")
        lines: dict[int, Any] = {}
        for number, panel in enumerate(panels, 1):
            lines |= _draw(figure.add_subplot(-(-len(panels) // 2), min(len(panels), 2), number), groups, *panel)
        legend = figure.legend(lines.values(), ["?"] * len(lines), loc="outside lower left", frameon=False)
        for text, (name, runs) in zip(legend.get_texts(), (groups[i] for i in lines), strict=True):
            text.set_text(name + f" ({len(runs)} seeds)" * (len(runs) > 1))  # set late, or "_name" would be hidden
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=150, format=path.suffix[1:].lower() or "png", bbox_inches="tight")
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot write {path}: {error}. Choose a .png, .svg or .pdf file.") from None


def quartiles(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Every x of any curve, and there the three quartiles of the curves that reach it."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    values = [np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves]
    return grid, np.nanpercentile(values, [25, 50, 75], axis=0)


def _curves(runs: Sequence[Metrics], metric: str, axis: str) -> list[Curve]:
    curves = []
    for run in runs:
        if {metric, axis, "steps"} <= run.keys():
            rows = ((run["steps"] == 0) == (axis == "pretrained")) & np.isfinite(run[metric] + run[axis])
            if rows.any():
                curves.append((run[axis][rows], run[metric][rows]))
    return curves


def _draw(axes: Any, groups: Sequence[tuple[str, Sequence[Metrics]]], metric: str, axis: str) -> dict[int, Any]:
    lines = {}
    for i, (_, runs) in enumerate(groups):
        if curves := _curves(runs, metric, axis):
            x, (low, median, high) = quartiles(curves)
            axes.fill_between(x, low, high, color=f"C{i}", alpha=0.2, linewidth=0)
            (lines[i],) = axes.plot(x, median, color=f"C{i}", marker="o" if len(x) == 1 else None)
    axes.set(xlabel=_AXES[axis], ylabel=metric)
    axes.grid(alpha=0.3)
    return lines
