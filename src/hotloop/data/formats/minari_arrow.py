"""Minari's Arrow and Parquet storage: a table for each episode, whose last row is padding but for the observation."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hotloop.data.arrow import as_array, import_arrow, read_table, unpacked_size
from hotloop.data.checks import DAMAGED, parsing
from hotloop.data.request import Request
from hotloop.data.sources import Budget, numbered
from hotloop.errors import DatasetError
from hotloop.trees import Tree, tree_map

COLUMNS = ["observations", "actions", "rewards", "terminations"]


def arrow_episodes(folder: Path, kind: str, request: Request, budget: Budget) -> Iterator[tuple[str, dict[str, Tree]]]:
    """Each episode's arrays, with every Box flat and every JPEG still as bytes."""
    episodes = numbered((entry.name for entry in folder.iterdir()), "")
    parts = {episode: sorted((folder / episode).glob(f"part-*.{kind}")) for episode in episodes}
    for episode, files in parts.items():
        if not files:
            raise DatasetError(f"Episode {episode} has no part-0.{kind}. {DAMAGED}")
        with parsing(f"Episode {episode}"):
            budget.spend(sum(map(unpacked_size, files)), f"{episode}/{files[0].name}")
    for episode, files in parts.items():
        name = f"episode_{episode}"
        with parsing(f"'{episode}/{files[0].name}'"):
            table = read_table(files, COLUMNS)
            columns = {key: _branches(table[key].combine_chunks()) for key in COLUMNS}
            columns["observations"] = request.chosen(columns["observations"])
            rows = {key: tree_map(partial(as_array, f"{name}/{key}"), columns[key]) for key in COLUMNS}
        yield name, rows | {key: tree_map(lambda x: x[:-1], rows[key]) for key in COLUMNS[1:]}


def _branches(column: Any) -> Tree:
    if not import_arrow().types.is_struct(column.type):
        return column
    return {field.name: _branches(column.field(field.name)) for field in column.type}
