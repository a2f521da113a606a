"""`hotloop plot`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from hotloop.cli.table import runs_in
from hotloop.reports.comparison import compare
from hotloop.reports.plots import plot_runs
from hotloop.settings import require_count
from hotloop.training.progress import say


@dataclass(frozen=True)
class Plot:
    """Draw learning curves. Runs that differ only in their seed become a median and a band between the quartiles."""

    runs: Positional[tuple[str, ...]]
    """Folders of runs, of several seeds or of sweeps, or folders that hold such."""
    metric: tuple[str, ...] | None = None
    """Names in metrics.jsonl. None is the returns, or without any, the losses."""
    smooth: int = 1
    """Draw each point as the mean of this many rows of the log, up to its own. A run has about 100."""
    out: Path = Path("curves.png")
    """A .png, .svg or .pdf file."""

    def run(self) -> int:
        require_count(1, smooth=self.smooth)
        comparison = compare(runs_in(self.runs, "plot"))
        plot_runs(comparison, self.metric, self.out, self.smooth)
        for caveat in comparison.caveats:
            say(caveat)
        say(f"Wrote {self.out}")
        return 0
