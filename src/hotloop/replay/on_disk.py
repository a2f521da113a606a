"""Rows of images that stay on disk. They are chosen, joined and mapped as an array's are, and read when needed."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from hotloop.errors import CapacityError
from hotloop.system.devices import free_bytes
from hotloop.trees import Tree, tree_leaves, tree_map

MOST_READERS = 8  # threads; decoders let go of Python's lock
ROWS_PER_JOB = 256
_BLOCK_BYTES = 2**21  # of each camera's frames, between the decoder and their place

Cursor: TypeAlias = Callable[[int, int], np.ndarray]  # gives the rows from a start to a stop


class Streaming(NamedTuple):
    """How a run reads images that do not fit in `memory` bytes: `refresh` steps' worth for each update."""

    memory: int = 4 * 2**30
    refresh: int = 16
    seed: int = 0


class Column(ABC):
    """One camera's frames, in files. `shape` begins with their count."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def open(self, reading: "Reading") -> Cursor:
        """A cursor for one thread, which is quickest when it moves forward. `reading` closes what it opens."""

    @abstractmethod
    def fingerprint(self) -> Tree:
        """Arrays, rows on disk and texts, of which one changes if a frame does. This may read every file."""

    @property
    def heaviest_row(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Reading(ExitStack):
    """One thread's open files."""

    def __init__(self) -> None:
        super().__init__()
        self._cursors: dict[object, Any] = {}

    def cursor(self, source: Any) -> Any:
        if source not in self._cursors:
            self._cursors[source] = source.open(self)
        return self._cursors[source]


@dataclass(frozen=True, eq=False)
class DiskRows:
    """The rows `index` of `columns`, which are laid end to end."""

    columns: tuple[Column, ...]
    index: np.ndarray
    streaming: Streaming | None = None  # set for a run

    @classmethod
    def of(cls, column: Column) -> "DiskRows":
        return cls((column,), np.arange(column.shape[0]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.columns[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.columns[0].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | np.ndarray) -> "DiskRows":
        return replace(self, index=self.index[rows])

    def converted(self, convert: Callable[[np.ndarray], np.ndarray]) -> "DiskRows":
        """`convert` treats each row alone, and takes a row of zeros."""
        example = convert(np.zeros((1, *self.shape[1:]), self.dtype))
        return mapped(convert, self, example)

    def read(self, reading: Reading) -> np.ndarray:
        """The result may share a cursor's memory."""
        column = np.searchsorted(self._starts, self.index, side="right") - 1
        breaks = np.flatnonzero((np.diff(self.index) != 1) | (np.diff(column) != 0)) + 1
        runs = []
        for first, end in zip([0, *breaks], [*breaks, len(self)], strict=True):
            start = int(self.index[first] - self._starts[column[first]])
            runs.append(reading.cursor(self.columns[column[first]])(start, start + int(end - first)))
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(column.shape[0] for column in self.columns)])


def on_disk(tree: Tree) -> list[DiskRows]:
    return [x for x in tree_leaves(tree) if isinstance(x, DiskRows)]


def disk_bytes(tree: Tree) -> int:
    """What the rows that are on disk would take in memory."""
    return sum(x.nbytes for x in on_disk(tree))


def concatenated(parts: Sequence[Any]) -> Any:
    """Arrays, or rows on disk, or both, end to end."""
    if not on_disk(list(parts)):
        return np.concatenate(parts)
    offsets: dict[tuple[Column, ...], int] = {}  # the parts of one dataset share its columns
    indices, total = [], 0
    for part in parts:
        rows = part if isinstance(part, DiskRows) else DiskRows.of(_InMemory(part))
        if rows.columns not in offsets:
            offsets[rows.columns], total = total, total + sum(column.shape[0] for column in rows.columns)
        indices.append(rows.index + offsets[rows.columns])
    return DiskRows(tuple(column for columns in offsets for column in columns), np.concatenate(indices))


def mapped(function: Callable[[Tree], Tree], inputs: Tree, example: Tree) -> Tree:
    """`function` of a tree's rows, as rows on disk. `example` is its result for one row or more."""
    mapping, numbers = _Mapping(function, inputs), iter(range(len(tree_leaves(example))))
    return tree_map(lambda x: DiskRows.of(_Mapped(mapping, next(numbers), x)), example)


def blocks(tree: Tree) -> Iterator[tuple[slice, Tree]]:
    """A tree's rows as arrays, a few at a time, with their places. Each is good until the next is asked for."""
    heaviest = max(column.heaviest_row for x in on_disk(tree) for column in x.columns)
    size, count = max(1, _BLOCK_BYTES // heaviest), len(tree_leaves(tree)[0])
    with Reading() as reading:
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            yield rows, _read(tree, rows, reading)


def read_into(targets: list[np.ndarray], sources: list[DiskRows]) -> None:
    for rows, block in blocks(sources):
        for target, x in zip(targets, block, strict=True):
            target[rows] = x


def in_memory(tree: Tree) -> Tree:
    """The tree, with an array in place of any rows on disk."""
    if not (sources := on_disk(tree)):
        return tree
    if (size := disk_bytes(sources)) > _BLOCK_BYTES and size > (free := free_bytes(torch.device("cpu"))):
        raise CapacityError(
            f"These images take {size:,} bytes in memory, and {free:,} are free. Take fewer episodes, or train with "
            "a smaller memory= in load_dataset, so that they are streamed."
        )
    arrays = {x: np.empty(x.shape, x.dtype) for x in sources}

    def read_job(start: int) -> None:
        rows = slice(start, start + ROWS_PER_JOB)
        read_into([array[rows] for array in arrays.values()], [x[rows] for x in arrays])

    with reader_pool() as pool:
        list(pool.map(read_job, range(0, len(sources[0]), ROWS_PER_JOB)))
    return tree_map(lambda x: arrays[x] if isinstance(x, DiskRows) else x, tree)


def as_tensors(tree: Tree) -> Tree:
    return tree_map(lambda x: torch.from_numpy(x) if isinstance(x, np.ndarray) else x, tree)


def reader_pool() -> ThreadPoolExecutor:
    """It leaves one core to the thread that trains."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return ThreadPoolExecutor(min(max(1, cores - 1), MOST_READERS), "hotloop reader")


def _read(tree: Tree, rows: slice, reading: Reading) -> Tree:
    return tree_map(lambda x: x[rows].read(reading) if isinstance(x, DiskRows) else x[rows], tree)


class _InMemory(Column):
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def open(self, reading: Reading) -> Cursor:
        return lambda start, stop: self.array[start:stop]

    def fingerprint(self) -> Tree:
        return self.array


class _Mapping:
    """One call gives all its outputs, so that no frame is decoded again for each."""

    def __init__(self, function: Callable[[Tree], Tree], inputs: Tree) -> None:
        self.function, self.inputs = function, inputs

    def open(self, reading: Reading) -> Callable[[int, int], list[np.ndarray]]:
        results: dict[tuple[int, int], list[np.ndarray]] = {}

        def outputs(start: int, stop: int) -> list[np.ndarray]:
            if (start, stop) not in results:
                results.clear()
                results[start, stop] = tree_leaves(self.function(_read(self.inputs, slice(start, stop), reading)))
            return results[start, stop]

        return outputs


class _Mapped(Column):
    def __init__(self, mapping: _Mapping, output: int, example: np.ndarray) -> None:
        self.mapping, self.output, self.example = mapping, output, example[:1].copy()
        self.shape, self.dtype = (len(tree_leaves(mapping.inputs)[0]), *example.shape[1:]), example.dtype

    def open(self, reading: Reading) -> Cursor:
        outputs = reading.cursor(self.mapping)
        return lambda start, stop: outputs(start, stop)[self.output]

    def fingerprint(self) -> Tree:
        return self.mapping.inputs, self.example  # all that can be known of the function

    @property
    def heaviest_row(self) -> int:
        inputs = (column.heaviest_row for x in on_disk(self.mapping.inputs) for column in x.columns)
        return max([super().heaviest_row, *inputs])
