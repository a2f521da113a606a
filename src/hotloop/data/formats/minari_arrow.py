"""Minari's Arrow and Parquet storage: a table for each episode, whose last row is padding but for the observation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.data.checks import DAMAGED, numbers, parsing
from hotloop.data.request import Request
from hotloop.data.sources import Budget, numbered
from hotloop.errors import DatasetError
from hotloop.system.extras import import_extra
from hotloop.trees import Tree, tree_map

COLUMNS = ["observations", "actions", "rewards", "terminations"]


def arrow_episodes(folder: Path, kind: str, request: Request, budget: Budget) -> Iterator[tuple[str, dict[str, Tree]]]:
    """Each episode's arrays, with every Box flat and every JPEG still as bytes."""
    arrow = import_extra("pyarrow", "datasets", f"A Minari dataset in {kind}")
    episodes = numbered((entry.name for entry in folder.iterdir()), "")
    parts = {episode: sorted((folder / episode).glob(f"part-*.{kind}")) for episode in episodes}
    for episode, files in parts.items():
        if not files:
            raise DatasetError(f"Episode {episode} has no part-0.{kind}. {DAMAGED}")
        with parsing(f"Episode {episode}"):
            budget.spend(sum(map(_unpacked_size, files)), f"{episode}/{files[0].name}")
    for episode, files in parts.items():
        name = f"episode_{episode}"
        with parsing(f"'{episode}/{files[0].name}'"):
            table = arrow.concat_tables(map(_table, files))
            table.validate(full=True)
            columns = {key: _branches(arrow, table[key].combine_chunks()) for key in COLUMNS}
            columns["observations"] = request.chosen(columns["observations"])
            rows = {
                key: tree_map(lambda x, path=f"{name}/{key}": _array(arrow, path, x), columns[key]) for key in COLUMNS
            }
        yield name, rows | {key: tree_map(lambda x: x[:-1], rows[key]) for key in COLUMNS[1:]}


def _parquet(file: Path) -> Any:
    return import_extra("pyarrow.parquet", "datasets", "A Minari dataset in parquet").ParquetFile(file)


def _unpacked_size(file: Path) -> int:
    if file.suffix == ".arrow":
        return file.stat().st_size
    with _parquet(file) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        columns = [group.column(i) for group in groups for i in range(group.num_columns)]
        # Runs of equal values pack into almost nothing, so their count matters too.
        return sum(max(0, column.total_uncompressed_size, 4 * column.num_values) for column in columns)


def _table(file: Path) -> Any:
    if file.suffix == ".arrow":
        ipc = import_extra("pyarrow.ipc", "datasets", "A Minari dataset in arrow")
        return (
            ipc.open_file(file.read_bytes(), options=ipc.IpcReadOptions(use_threads=False)).read_all().select(COLUMNS)
        )
    with _parquet(file) as parquet:
        return parquet.read(COLUMNS, use_threads=False)


def _branches(arrow: Any, column: Any) -> Tree:
    if not arrow.types.is_struct(column.type):
        return column
    return {field.name: _branches(arrow, column.field(field.name)) for field in column.type}


def _array(arrow: Any, name: str, column: Any) -> np.ndarray:
    if arrow.types.is_binary(column.type):
        return np.array(column.to_pylist(), object)
    is_list = arrow.types.is_fixed_size_list(column.type) or arrow.types.is_list(column.type)
    values = column.flatten() if is_list else column
    if not arrow.types.is_primitive(values.type):
        raise DatasetError(f"'{name}' holds {values.type} values. Store it as an array of ordinary numbers.")
    array = values.to_numpy(zero_copy_only=False, writable=True)
    return numbers(name, array.reshape(len(column), -1) if is_list else array)
