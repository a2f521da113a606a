"""Arrow and Parquet files, and their columns as arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.data.checks import numbers
from hotloop.errors import DatasetError
from hotloop.system.extras import import_extra


def import_arrow(module: str = "pyarrow") -> Any:
    return import_extra(module, "datasets", "A dataset in Arrow or Parquet")


def unpacked_size(file: Path, names: Sequence[str] | None = None) -> int:
    """Of the columns with these names, or of all."""
    if not is_parquet(file):
        return file.stat().st_size
    with import_arrow("pyarrow.parquet").ParquetFile(file) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        columns = [group.column(i) for group in groups for i in range(group.num_columns)]
        if names is not None:
            wanted = tuple(f"{name}." for name in names)  # the values of a list have a longer path
            columns = [column for column in columns if f"{column.path_in_schema}.".startswith(wanted)]
        # Runs of equal values pack into almost nothing, so their count matters too.
        return sum(max(0, column.total_uncompressed_size, 4 * column.num_values) for column in columns)


def is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"PAR1"


def read_table(files: Sequence[Path], required: Sequence[str], optional: Sequence[str] = ()) -> Any:
    """These columns of the files' rows, end to end."""

    def wanted(names: list[str]) -> list[str]:
        if missing := [name for name in required if name not in names]:
            raise DatasetError(
                f"The table has the columns {names}, and lacks {missing}. Give its arrays to "
                "OfflineDataset.from_episodes or from_transitions."
            )
        return [*required, *(name for name in optional if name in names)]

    def read(file: Path) -> Any:
        if is_parquet(file):
            with import_arrow("pyarrow.parquet").ParquetFile(file) as parquet:
                return parquet.read(wanted(parquet.schema_arrow.names), use_threads=False)
        ipc, data = import_arrow("pyarrow.ipc"), file.read_bytes()
        reader = ipc.open_file if data.startswith(b"ARROW1") else ipc.open_stream
        table = reader(data, options=ipc.IpcReadOptions(use_threads=False)).read_all()
        return table.select(wanted(table.column_names))

    table = import_arrow().concat_tables(map(read, files))
    table.validate(full=True)
    return table


def as_array(name: str, column: Any) -> np.ndarray:
    """Each level of lists becomes an axis. Binary values stay `bytes`."""
    types, shape = import_arrow().types, [len(column)]
    if types.is_binary(column.type):
        return np.array(column.to_pylist(), object)
    while True:
        column = getattr(column, "storage", column)  # Hugging Face's array types wrap plain lists
        if column.null_count:
            raise DatasetError(f"'{name}' has missing values. Fill them in, or remove their episode.")
        if not (
            types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
        ):
            break
        lengths = np.unique(column.value_lengths().to_numpy())
        if len(lengths) > 1:
            raise DatasetError(f"'{name}' has rows of {lengths[0]} and of {lengths[-1]} values. Make them alike.")
        shape.append(int(lengths.max(initial=0)))
        column = column.flatten()
    if not types.is_primitive(column.type):
        raise DatasetError(f"'{name}' holds {column.type} values. Store it as an array of ordinary numbers.")
    return numbers(name, column.to_numpy(zero_copy_only=False, writable=True).reshape(shape))
