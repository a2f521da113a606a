"""What a sweep is to run: its grid, from the flags, a config file and its own folder, and the runs that are left."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotloop.cli.axes import checked_axes, labelled_items, plain, require_distinct, with_values
from hotloop.cli.config import ARGUMENTS, Config, algorithm_in, checked, merged, naming
from hotloop.cli.options import READING, VALIDATION, flag, label_of_setting
from hotloop.cli.recipe import Datasets, Recipe
from hotloop.cli.trust import code_named_in, require_trusted
from hotloop.errors import HotloopError, SettingError
from hotloop.io.toml_files import Table, read_toml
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
        for name in axes.keys() & _fixed_by(flags):
            given = "as the environment" if name == "env" else f"as {flag(name).replace('kwargs.', 'kwargs ')}"
            raise SettingError(f"{name} is given both {given} and after --vary. Leave one out.")
        return cls(_without(axes, flags), axes)

    @classmethod
    def of_file(cls, path: Path, table: Table, axes: Axes, algorithm: str, varies_algorithm: bool = False) -> "Request":
        """From what `read_sweep` gives. This imports the algorithms that it names.

        `algorithm` is the command's. The file may name another only if there are several.
        """
        with naming(path):
            axes = checked_axes(axes, algorithm)
            if not varies_algorithm and algorithm not in axes.get("algorithm", [algorithm]):
                raise SettingError(f"This is not for {algorithm}, which the command says. Leave the command's out.")
            if varies_algorithm or "algorithm" in axes:
                table = {key: value for key, value in table.items() if key != "algorithm"}
            return cls(_without(axes, checked(table, algorithm)), axes)

    def overridden_by(self, flags: "Request") -> "Request":
        """A flag fixes what a file varies. The algorithm is no such flag, since every command has one."""
        fixed = _fixed_by(flags.config)
        axes = {name: values for name, values in self.axes.items() if name not in fixed} | flags.axes
        return Request(_without(axes, merged(self.config, flags.config)), axes)

    def seeds(self) -> list[int]:
        """The list is empty if neither `seed` nor `seeds` is given."""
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


def read_sweep(path: Path) -> tuple[Table, Axes]:
    """As plain data, which is not checked yet. Nothing is imported."""
    table = read_toml(path)
    with naming(path):
        return split_off_axes(table)


def first_algorithm_in(table: Table, axes: Axes) -> Any:
    return axes.get("algorithm", [table.get("algorithm")])[0]


def saved_grid(folder: Path, wanted: Request, trusted: Collection[str]) -> Grid:
    """The grid of the sweep in `folder`, which may use code only if that is `trusted`, or named again in `wanted`."""
    table, axes = read_sweep(path := folder / SWEEP_FILE)
    require_trusted(folder, code_named_in(table, axes), [*trusted, *code_named_in(*wanted)])
    with naming(path):
        algorithm = algorithm_in({"algorithm": first_algorithm_in(table, axes)})
    return Request.of_file(path, table, axes, algorithm).grid()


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
    before = dict(labelled_items(grid.shared))
    for name, value in labelled_items(shared):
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
        with _naming_in_errors(combination):
            recipe = Recipe.of(checked(_config(grid, combination) | {"seed": grid.seeds[0]}, None))
            resolve_device(recipe.options.device)
        if combination_folder(combination) not in built:
            data = [
                getattr(recipe.options, name)
                for name in ("env", "env_kwargs", "wrappers", "dataset", *READING, *VALIDATION)
            ]
            by_data.setdefault(repr(data), []).append((combination, recipe))
    if (count := sum(map(len, by_data.values()))) > 1:
        say(f"Checking {count:,} combinations")
    for alike in by_data.values():
        datasets = None
        for combination, recipe in alike:
            with _naming_in_errors(combination):
                if datasets is None or not recipe.options.dataset:  # without one, it checks that none is needed
                    datasets = recipe.datasets()
                _build(recipe, datasets)
    # The runs need the memory that these have held.
    datasets = None
    gc.collect()
    torch.cuda.empty_cache()


def _build(recipe: Recipe, datasets: Datasets) -> None:
    replace(recipe, options=replace(recipe.options, progress=False)).trainer(datasets).close()


@contextmanager
def _naming_in_errors(combination: Combination) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if combination and isinstance(error, HotloopError):
            raise SettingError(f"With {combination_text(combination)}: {error}") from error
        if combination:
            error.add_note(f"It came from the sweep's combination {combination_text(combination)}.")
        raise


def _config(grid: Grid, combination: Combination) -> Table:
    config = with_values(grid.shared, combination)
    return config | {"threads": 1} if config.get("threads", "None") == "None" else config


def _without(names: Collection[str], config: Config) -> Config:
    settings = {key: value for key, value in config["settings"].items() if label_of_setting(key) not in names}
    options = {key: value for key, value in config.items() if key not in names}
    for table in (table for table in ARGUMENTS if options.get(table)):
        options[table] = {key: value for key, value in options[table].items() if f"{table}.{key}" not in names}
        if not options[table]:  # an empty one would mean something else
            del options[table]
    return options | {"settings": settings}


def _fixed_by(flags: Config) -> set[str]:
    """Under the names that --vary has for them."""
    arguments = (f"{table}.{key}" for table in ARGUMENTS for key in flags.get(table) or ())
    return {*flags, *map(label_of_setting, flags["settings"]), *arguments} - {"algorithm"}


def _joined(values: list[Any], more: list[Any]) -> list[Any]:
    return list({value_text(value): value for value in (*values, *more)}.values())
