"""`hotloop table`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from hotloop.errors import CheckpointError, SettingError
from hotloop.io.disk import cause_and_remedy
from hotloop.io.paths import user_path
from hotloop.reports.finding import find_runs
from hotloop.reports.markup import as_csv, as_latex, as_markdown
from hotloop.reports.runs import Run
from hotloop.reports.tables import score_table
from hotloop.training.progress import say

_FORMATS = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


@dataclass(frozen=True)
class Table:
    """Compare scores, with a row for each method and a column for each environment. A cell holds all its seeds."""

    runs: Positional[tuple[str, ...]]
    """Folders of runs, of several seeds or of sweeps, or folders that hold such."""
    metric: str | None = None
    """final_return, final_success_rate, or a name in metrics.jsonl. None is final_return, if the runs have it."""
    format: Literal["markdown", "csv", "latex"] | None = None
    """None follows the ending of --out, or else is Markdown."""
    out: Path | None = None
    """A .md, .csv or .tex file. None prints the table."""
    transpose: bool = False
    """Give each environment a row, and each method a column. CSV has a row for each cell either way."""

    def run(self) -> int:
        kind = self.format or (_FORMATS.get(self.out.suffix.lower()) if self.out else "markdown")
        if kind is None:
            raise SettingError(f"The name {self.out} tells no format. End it in .md, .csv or .tex, or give --format.")
        table = score_table(runs_in(self.runs, "table"), self.metric)
        if kind == "csv":
            text = as_csv(table)
            say("\n".join(table.notes))  # for which CSV has no place
        else:
            text = (as_latex if kind == "latex" else as_markdown)(table, self.transpose)
        if self.out is None:
            print(text, end="")
        else:
            _write(self.out, text)
        return 0


def runs_in(folders: Sequence[str], command: str) -> list[Run]:
    """Find the runs in the folders, and report those that have failed."""
    if not folders:
        raise SettingError(f"There is nothing to show. Give the folder of a run, as in hotloop {command} runs/*.")
    runs = find_runs(map(user_path, folders))
    for run in runs:
        if run.state == "failed":
            say(run.account_of_failure())
    return runs


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {cause_and_remedy(error)}") from None
    say(f"Wrote {path}")
