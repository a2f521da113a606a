"""`hotloop plot`."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from hotloop.cli.config import Config, read_config
from hotloop.cli.resuming import seed_folders
from hotloop.errors import SettingError
from hotloop.io.metrics import load_metrics
from hotloop.io.paths import user_path
from hotloop.io.run_folder import CONFIG
from hotloop.reports.plots import plot_runs
from hotloop.training.progress import say

_DECISIVE = (
    "algorithm",
    "env",
    "eval_env",
    "dataset",
    "steps",
    "pretrain_updates",
    "num_envs",
    "precision",
    "settings",
)


@dataclass(frozen=True)
class Plot:
    """Draw learning curves. Runs that differ only in their seed become a median and a band between the quartiles."""

    runs: Positional[tuple[str, ...]]
    """Folders of runs, or of several seeds."""
    metric: tuple[str, ...] | None = None
    """Names in metrics.jsonl. None is the returns, or without any, the losses."""
    out: Path = Path("curves.png")
    """A .png, .svg or .pdf file."""

    def run(self) -> int:
        if not self.runs:
            raise SettingError("There is nothing to draw. Give the folder of a run, as in hotloop plot runs/*.")
        groups: list[_Group] = []
        for group in map(_Group.of, self.runs):
            if twin := next((other for other in groups if other.lacks_only_seeds_of(group)), None):
                twin.names += group.names
                twin.folders += group.folders
                twin.seeds |= group.seeds
            else:
                groups.append(group)
        curves = [(", ".join(group.names), [*map(load_metrics, group.folders)]) for group in groups]
        plot_runs(curves, self.metric, self.out)
        say(f"Wrote {self.out}")
        return 0


@dataclass
class _Group:
    names: list[str]
    folders: list[Path]
    recipe: Config | None = None
    seeds: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, name: str) -> "_Group":
        folders = list(seed_folders(user_path(name)).values()) or [user_path(name)]
        try:
            records = [read_config(folder / CONFIG) for folder in folders]
        except SettingError:  # such as a run of the user's own algorithm, which is drawn by itself
            return cls([name], folders)
        origin = tomllib.loads((folders[0] / CONFIG).read_text("utf-8-sig")).get("origin", {})
        if not (
            records[0].get("env") or records[0].get("dataset") or (isinstance(origin, dict) and any(origin.values()))
        ):
            return cls([name], folders)  # nothing is known of its task
        recipe = {key: records[0].get(key) or None for key in _DECISIVE} | {"origin": origin}
        return cls([name], folders, recipe, {record.get("seed", 0) for record in records})

    def lacks_only_seeds_of(self, other: "_Group") -> bool:
        return self.recipe is not None and self.recipe == other.recipe and not self.seeds & other.seeds
