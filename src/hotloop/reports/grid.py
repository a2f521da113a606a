"""A sweep as plain data: which runs it has, where each lies, and the file that records it."""

import hashlib
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import tomli_w

from hotloop.errors import CheckpointError, SettingError
from hotloop.io.disk import cause_and_remedy, replace_text
from hotloop.io.toml_files import Table, dotted_items, parse_toml, read_toml
from hotloop.reports.text import printable, value_text

Axes: TypeAlias = dict[str, list[Any]]  # the values of each setting or option that varies
Combination: TypeAlias = dict[str, Any]  # one of those values for each

SWEEP_FILE = "sweep.toml"
FORMAT = 1
MAX_RUNS = 10_000
_LONGEST_NAME = 100
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+|\.$")  # Windows drops a final dot


@dataclass(frozen=True)
class Grid:
    """Every combination of the `axes`, with each of the `seeds`. `shared` has the form of a config file."""

    shared: Table
    axes: Axes
    seeds: list[int]

    def __post_init__(self) -> None:
        if math.prod(map(len, self.axes.values())) * len(self.seeds) > MAX_RUNS:
            sizes = [f"{len(values):,} of {name}" for name, values in self.axes.items()]
            raise SettingError(
                f"A sweep may have {MAX_RUNS:,} runs, and {' x '.join([*sizes, f'{len(self.seeds):,} seeds'])} "
                "make more. Vary less, or split it into several sweeps."
            )

    @classmethod
    def read(cls, folder: Path) -> "Grid":
        path = folder / SWEEP_FILE
        table = read_toml(path)
        try:
            shared, axes = split_off_axes(table)
            seeds = shared.pop("seeds", None)
            if not (isinstance(seeds, list) and seeds and all(type(seed) is int for seed in seeds)):
                raise SettingError("seeds must be a list of whole numbers. Add a line such as seeds = [0, 1, 2].")
            return cls(shared, axes, seeds)
        except SettingError as error:
            raise SettingError(f"{path}: {error}") from None

    def write(self, folder: Path) -> None:
        path = folder / SWEEP_FILE
        try:
            replace_text(path, self.as_toml())
        except OSError as error:
            raise CheckpointError(f"Cannot write {path}: {cause_and_remedy(error)}") from None

    def as_toml(self) -> str:
        """What could not be read again is refused."""
        text = tomli_w.dumps({"format": FORMAT, **self.shared, "seeds": self.seeds, "vary": self.axes})
        parse_toml(text.encode("utf-8", "backslashreplace"), Path(SWEEP_FILE))
        return text

    def combinations(self) -> list[Combination]:
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]


def split_off_axes(table: Table) -> tuple[Table, Axes]:
    """Of a sweep's file: what is left without its format and its [vary] table, and that table."""
    rest = dict(table)
    version, vary = rest.pop("format", FORMAT), rest.pop("vary", {})
    if version != FORMAT:
        raise SettingError(f"This has format {version!r:.20}, and this hotloop reads format {FORMAT}. Upgrade hotloop.")
    if not isinstance(vary, dict):
        raise SettingError("vary must be a table. Begin it with the line [vary].")
    axes = dict(dotted_items(vary))
    for name, values in axes.items():
        if not isinstance(values, list) or not values:
            raise SettingError(
                f"Below [vary], {name} must be a list of one or more values, as in lr = [1e-3, 3e-4]. "
                "If it does not vary, move it above that line."
            )
    return rest, axes


def combination_text(combination: Combination) -> str:
    return printable(" ".join(f"{name}={value_text(value)}" for name, value in combination.items()))


def combination_folder(combination: Combination) -> str:
    """A name that any file system and shell takes as it is, and that does not change as the grid grows.

    If something had to be left out of it, a digest of the whole keeps it apart from the others.
    """
    pairs = sorted((name, value_text(value)) for name, value in combination.items())
    # A list of numbers, the usual kind, reads better as 64x64.
    words = [(name, text.replace(",", "x") if isinstance(combination[name], list) else text) for name, text in pairs]
    whole = ",".join("=".join(pair) for pair in words)
    safe = ",".join("=".join(_UNSAFE.sub("_", word) for word in pair) for pair in words)[:_LONGEST_NAME]
    return safe if safe == whole else f"{safe}-{hashlib.sha256(ascii(pairs).encode()).hexdigest()[:10]}"


def seed_folder(seed: int) -> str:
    return f"seed-{seed}"
