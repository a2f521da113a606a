"""What a sweep is to run: its grid, from the flags, a config file and its own folder, and the runs that are left."""

import gc
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotloop.cli.axes import checked_axes, plain, require_distinct, with_values
from hotloop.cli.config import Config, checked, merged, naming
from hotloop.cli.options import READING, VALIDATION, flag
from hotloop.cli.recipe import Datasets, Recipe
from hotloop.cli.resuming import require_no_code
from hotloop.errors import HotloopError, SettingError
from hotloop.io.toml_files import Table, dotted_items, read_toml
from hotloop.reports.grid import (
    SWEEP_FILE,
    Axes,
    Combination,
    Grid,
    combination_folder,
    combination_text,
    seed_folder,
    split_off_axes,
)
from hotloop.reports.text import value_text
from hotloop.settings import require_count
from hotloop.system.devices import resolve_device
from hotloop.training.progress import say

# No score depends on these by more than rounding, so they may change while a sweep is under way.
_MAY_CHANGE = ("device", "threads", "capture", "compile", "log_every", "checkpoint_every", "tensorboard", "progress")


class Job(NamedTuple):
    """One run: `hotloop train` with this config, which carries on from whatever the folder holds."""

    folder: Path
    config: Table


class Request(NamedTuple):
    """What the flags, or a file, ask for. Nothing is both in `config` and in `axes`."""

    config: Config
    axes: Axes

    @classmethod
    def of_flags(cls, flags: Config, axes: Axes) -> "Request":
        axes = checked_axes(axes, flags["algorithm"])
        if flags["algorithm"] not in axes.get("algorithm", [flags["algorithm"]]):
            raise SettingError(f"The command says {flags['algorithm']}, which --vary algorithm lacks. Leave it out.")
        for name in axes.keys() & {*flags, *flags["settings"]} - {"algorithm"}:
            given = "as the environment" if name == "env" else f"as {flag(name)}"
            raise SettingError(f"{name} is given both {given} and after --vary. Leave one out.")
        return cls(_without(axes, flags), axes)

    @classmethod
    def of_file(cls, path: Path, algorithm: str, varies_algorithm: bool = False) -> "Request":
        """`algorithm` is the command's. The file may name another only if there are several."""
        table = read_toml(path)
        with naming(path):
            table, axes = split_off_axes(table)
            axes = checked_axes(axes, algorithm)
            if not varies_algorithm and algorithm not in axes.get("algorithm", [algorithm]):
                raise SettingError(f"This is not for {algorithm}, which the command says. Leave the command's out.")
            if varies_algorithm or "algorithm" in axes:
                table.pop("algorithm", None)
            return cls(_without(axes, checked(table, algorithm)), axes)

    def overridden_by(self, flags: "Request") -> "Request":
        """A flag fixes what a file varies. The algorithm is no such flag, since every command has one."""
        fixed = {*flags.config, *flags.config["settings"]} - {"algorithm"}
        axes = {name: values for name, values in self.axes.items() if name not in fixed} | flags.axes
        return Request(_without(axes, merged(self.config, flags.config)), axes)

    def seeds(self) -> list[int]:
        """None at all if neither `seed` nor `seeds` is given."""
        if (seeds := self.config.get("seeds")) is None:
            seeds = [self.config["seed"]] if "seed" in self.config else []
        elif len(set(seeds)) < max(1, len(seeds)):
            raise SettingError(f"seeds must list different seeds, as in --seeds 0 1 2, not {seeds!r:.80}.")
        for seed in seeds:
            require_count(0, seed=seed)
        return list(seeds)

    def shared(self) -> Table:
        return plain(_without(("seed", "seeds", "run_dir", "resume"), self.config))

    def grid(self) -> Grid:
        return Grid(self.shared(), self.axes, self.seeds() or [0])


def first_algorithm_in(path: Path) -> str:
    table = read_toml(path)
    with naming(path):
        table, axes = split_off_axes(table)
        return checked({"algorithm": axes.get("algorithm", [table.get("algorithm")])[0]}, None)["algorithm"]


def saved_grid(folder: Path, wanted: Request) -> Grid:
    """That of the sweep in `folder`, which may use code only if the user has named it again in `wanted`."""
    saved = Request.of_file(folder / SWEEP_FILE, first_algorithm_in(folder / SWEEP_FILE))
    for name, value in saved.config.items():
        if name not in wanted.config:
            require_no_code(folder, name, value)
    for name, values in saved.axes.items():
        for value in values:
            if value not in wanted.axes.get(name, []):
                require_no_code(folder, name, value)
    return saved.grid()


def extended(grid: Grid, wanted: Request, folder: Path) -> Grid:
    """With the values and seeds that `wanted` adds. Any other change would leave its runs unlike each other."""

    def refusal(fact: str) -> SettingError:
        return SettingError(
            f"The sweep in {folder} {fact}. Leave that as it was, or start another sweep in another --run-dir: "
            "hotloop table shows several together."
        )

    for name in wanted.axes.keys() - grid.axes.keys():
        raise refusal(f"does not vary {name}, and can only be given more values of what it varies")
    shared = wanted.shared()
    if shared.get("algorithm") in grid.axes.get("algorithm", []):  # every command has one
        del shared["algorithm"]
    before = _by_name(grid.shared)
    for name, value in _by_name(shared).items():
        if value == before.get(name):
            continue
        if name in grid.axes:
            raise refusal(f"varies {name}, so another value must come after --vary {name}")
        if name not in _MAY_CHANGE:
            had = f"{name} = {value_text(before[name])}" if name in before else f"the default {name}"
            raise refusal(f"has {had}, so it cannot carry on with {value_text(value)}")
    axes = {name: _joined(values, wanted.axes.get(name, [])) for name, values in grid.axes.items()}
    for name, values in axes.items():
        require_distinct(name, values)
    changes = {name: value for name, value in shared.items() if name in _MAY_CHANGE}
    return Grid(grid.shared | changes, axes, _joined(grid.seeds, wanted.seeds()))


def jobs_of(grid: Grid, folder: Path) -> list[Job]:
    """The first seed of every combination comes first, so that the table says something early on."""
    configs = {folder / combination_folder(each): _config(grid, each) for each in grid.combinations()}
    return [
        Job(own / seed_folder(seed), config | {"seed": seed}) for seed in grid.seeds for own, config in configs.items()
    ]


def require_runnable(grid: Grid, earlier: Grid | None) -> None:
    """Only a trainer can tell whether settings suit an environment, so one is built for each new combination."""
    built = set(map(combination_folder, earlier.combinations() if earlier else []))
    by_data: dict[str, list[tuple[Combination, Recipe]]] = {}
    for combination in grid.combinations():  # the quick checks come first
        with _blaming(combination):
            recipe = Recipe.of(checked(_config(grid, combination) | {"seed": grid.seeds[0]}, None))
            resolve_device(recipe.options.device)
        if combination_folder(combination) not in built:
            data = [getattr(recipe.options, name) for name in ("env", "dataset", *READING, *VALIDATION)]
            by_data.setdefault(repr(data), []).append((combination, recipe))
    if (count := sum(map(len, by_data.values()))) > 1:
        say(f"Checking {count:,} combinations")
    for alike in by_data.values():
        datasets = None
        for combination, recipe in alike:
            with _blaming(combination):
                if datasets is None or not recipe.options.dataset:  # without one, it checks that none is needed
                    datasets = recipe.datasets()
                _build(recipe, datasets)
    # The runs need the memory that these have held.
    datasets = None
    gc.collect()
    torch.cuda.empty_cache()


def _build(recipe: Recipe, datasets: Datasets) -> None:
    with replace(recipe, options=replace(recipe.options, progress=False)).trainer(datasets) as trainer:
        if recipe.options.eval_env:  # which is not made until it is needed
            with warnings.catch_warnings(action="ignore"):  # of an episode that is cut short
                trainer.evaluate(1, max_steps=1)


@contextmanager
def _blaming(combination: Combination) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if combination and isinstance(error, HotloopError):
            raise SettingError(f"With {combination_text(combination)}: {error}") from error
        if combination:
            error.add_note(f"It came of the sweep's combination {combination_text(combination)}.")
        raise


def _config(grid: Grid, combination: Combination) -> Table:
    config = with_values(grid.shared, combination)
    return config | {"threads": 1} if config.get("threads", "None") == "None" else config


def _without(names: Collection[str], config: Config) -> Config:
    options, settings = (
        {key: value for key, value in part.items() if key not in names} for part in (config, config["settings"])
    )
    return options | {"settings": settings}


def _by_name(shared: Table) -> Table:
    return {name.removeprefix("settings."): value for name, value in dotted_items(shared)}


def _joined(values: list[Any], more: list[Any]) -> list[Any]:
    return list({value_text(value): value for value in (*values, *more)}.values())
