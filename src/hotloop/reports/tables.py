"""A table of scores, with methods down its side and environments along its top."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotloop.reports.comparison import compare
from hotloop.reports.results import FINAL
from hotloop.reports.runs import Run, unknown_metric
from hotloop.reports.statistics import bootstrap_interval, interquartile_mean
from hotloop.reports.text import counted, number_text, printable

DEFAULT_METRICS = (f"{FINAL}return", "eval_return", "episode_return", "validation_loss")  # the best first
FEWEST_FOR_AN_INTERVAL, FEWEST_FOR_A_GOOD_ONE = 3, 10  # seeds


class Cell(NamedTuple):
    """Runs that differ only in their seed. Only those that have finished have a score."""

    scores: list[float]
    middle: float | None
    interval: tuple[float, float] | None
    left_out: dict[str, int]  # how many runs, for each reason

    @classmethod
    def of(cls, runs: Sequence[Run], metric: str) -> "Cell":
        finished = [run for run in runs if run.state == "finished"]
        scores = [run.figures[metric] for run in finished if math.isfinite(run.figures.get(metric, math.nan))]
        left_out = {state: sum(run.state == state for run in runs) for state in ("failed", "unfinished")}
        return cls(
            scores,
            float(interquartile_mean(scores)) if scores else None,
            bootstrap_interval(scores) if len(scores) >= FEWEST_FOR_AN_INTERVAL else None,
            left_out | {"unscored": len(finished) - len(scores)},
        )

    def __str__(self) -> str:
        parts = [f"{count} {reason}" for reason, count in self.left_out.items() if count]
        if self.middle is None:
            return ", ".join(parts)
        if self.interval:
            spread = " to ".join(map(number_text, self.interval)) + ", "
        else:
            spread = " and ".join(map(number_text, sorted(self.scores))) + ", " if len(self.scores) > 1 else ""
        return ", ".join([f"{number_text(self.middle)} ({spread}{counted(len(self.scores), 'seed')})", *parts])


class ScoreTable(NamedTuple):
    metric: str
    environments: list[str]
    rows: list[tuple[str, dict[str, Cell]]]  # a method's label, and its cell for each environment that it has
    notes: list[str]

    def texts(self, transposed: bool) -> list[list[str]]:
        """Its rows, the header first."""
        rows = [[printable(self.metric), *self.environments]]
        rows += [[label, *(str(cells.get(name, "")) for name in self.environments)] for label, cells in self.rows]
        return [list(column) for column in zip(*rows, strict=True)] if transposed else rows


def score_table(runs: Sequence[Run], metric: str | None = None) -> ScoreTable:
    """Every cell has the same `metric`. None takes the first of the defaults that as many runs have as any other."""
    finished = [run for run in runs if run.state == "finished"]
    known = list(dict.fromkeys(name for run in runs for name in run.figures))
    if metric is not None and metric not in known and finished:
        raise unknown_metric(metric, known)
    chosen = metric or max(DEFAULT_METRICS, key=lambda name: sum(name in run.figures for run in finished))
    environments, methods, caveats = compare(runs)
    rows = [(label, {name: Cell.of(own, chosen) for name, own in cells.items()}) for label, cells in methods]
    notes = [_meaning(chosen), *_about_cells([cell for _, cells in rows for cell in cells.values()]), *caveats]
    if metric is None and chosen != DEFAULT_METRICS[0]:
        lacking = counted(sum(DEFAULT_METRICS[0] not in run.figures for run in finished), "run")
        notes.insert(1, f"It stands in for {DEFAULT_METRICS[0]}, since there is no final evaluation of {lacking}.")
    return ScoreTable(chosen, environments, rows, notes)


def _meaning(metric: str) -> str:
    is_a_score = metric.startswith(FINAL) and not metric.startswith("final_info/")
    origin = "from the final evaluation" if is_a_score else "the mean of the last tenth of a run's rows"
    return printable(f"{metric} is {origin}.")


def _about_cells(cells: Sequence[Cell]) -> Iterator[str]:
    counts = {len(cell.scores) for cell in cells} - {0}
    with_an_interval = {count for count in counts if count >= FEWEST_FOR_AN_INTERVAL}
    if with_an_interval:
        narrow = f", which is too narrow with fewer than about {FEWEST_FOR_A_GOOD_ONE}"
        yield (
            "A cell has the interquartile mean of its seeds and a 95% bootstrap interval"
            f"{narrow * (min(with_an_interval) < FEWEST_FOR_A_GOOD_ONE)}."
        )
    if counts - with_an_interval:
        yield "One or two seeds give no interval, so their own scores are shown."
    if any(count for cell in cells for count in cell.left_out.values()):
        yield "Failed, unfinished and unscored runs count in no figure. An unscored run lacks this metric."
