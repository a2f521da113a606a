"""The log of a run: one JSON object on each line."""

import json
import math
import os
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from hotloop.errors import CheckpointError
from hotloop.io.disk import append_whole, numbered, size_of, write_synced
from hotloop.io.layout import METRICS_FILE
from hotloop.io.paths import PathLike, user_path


def position_of(row: Mapping[str, float]) -> float:
    """How far the run had come, in steps and offline updates together."""
    return row.get("steps", 0) + row.get("pretrained", 0)


class MetricsFile:
    """A run's `metrics.jsonl`. Rows of another run, or from after a checkpoint, are set aside, never lost.

    Rows wait in memory until `flush` has written them whole.
    """

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / METRICS_FILE
        self._size = self._checksum = 0  # of what this run has written
        self._reached = self._latest = 0.0  # the position of the last row that was written, and that was added
        self._waiting = b""
        self._is_checked = False

    def add(self, row: Mapping[str, float]) -> None:
        line = json.dumps({name: float(value) if math.isfinite(value) else None for name, value in row.items()})
        self._waiting += line.encode() + b"\n"
        self._latest = position_of(row)

    def flush(self) -> None:
        if not (self._is_checked and self._ends_as_it_was_left()):
            self._keep_own_rows()
        append_whole(self.path, self._waiting)
        self._size, self._checksum = self._extent()
        self._waiting, self._reached = b"", self._latest

    def mark(self) -> dict[str, int]:
        """How far the log has got, for a checkpoint. As much of it as can be is then safely on the disk."""
        if self._size:
            with suppress(OSError):
                write_synced(self.path, b"", "r+b")
        size, checksum = self._extent()
        return {"bytes": size, "crc32": checksum}

    def begins_with(self, mark: Mapping[str, int]) -> bool:
        return _begins_with(self._content(), mark["bytes"], mark["crc32"])

    def continue_from(self, mark: Mapping[str, int], position: int) -> None:
        """Take up the rows that a checkpoint counted. Nothing is written yet."""
        self._size, self._checksum, self._is_checked = mark["bytes"], mark["crc32"], False
        self._reached = self._latest = position

    def _extent(self) -> tuple[int, int]:
        return self._size + len(self._waiting), zlib.crc32(self._waiting, self._checksum)

    def _content(self) -> bytes:
        return self.path.read_bytes() if self.path.is_file() else b""

    def _ends_as_it_was_left(self) -> bool:
        """An editor may keep the size and still take the last line's end away."""
        if size_of(self.path) != self._size:
            return False
        if not self._size:
            return True
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"

    def _keep_own_rows(self) -> None:
        """They are the bytes that this run wrote. If someone has changed those, they are told by their position."""
        content = self._content()
        is_intact = _begins_with(content, self._size, self._checksum)
        size, checksum = (self._size, self._checksum) if is_intact else (0, 0)
        if len(content) > size:
            _copy(self.path, numbered(self.path))
            os.truncate(self.path, size)
        if not is_intact:
            self._waiting = _rows_up_to(self._reached, content) + self._waiting
        self._size, self._checksum, self._is_checked = size, checksum, True


def load_metrics(run_dir: PathLike) -> dict[str, np.ndarray]:
    """Read a run's log. The run may still be going.

    Args:
        run_dir: The run's folder, or a `.jsonl` file of its log, such as `metrics.1.jsonl`.

    Returns:
        An array `[rows]` for each name in the log, with NaN where a row lacks that name.
    """
    given = user_path(run_dir)
    path = given if given.suffix == ".jsonl" and given.is_file() else given / METRICS_FILE
    try:
        lines = _lines(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Give the run_dir of one run.") from None
    rows = []
    for number, line in enumerate(lines, 1):
        if (row := _row(line)) is not None:
            rows.append(row)
        elif line.strip() and line.endswith(("\n", "\r")):  # otherwise it is still being written
            raise CheckpointError(f"Line {number} of {path} is not a row of metrics. Remove it.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}


def _lines(content: bytes) -> list[str]:
    return content.decode(json.detect_encoding(content), "replace").splitlines(keepends=True)


def _row(line: str) -> dict[str, float] | None:
    try:
        return {name: math.nan if value is None else float(value) for name, value in json.loads(line).items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _rows_up_to(position: float, content: bytes) -> bytes:
    kept = (line for line in _lines(content) if (row := _row(line)) and position_of(row) <= position)
    return "".join(f"{line.strip()}\n" for line in kept).encode()


def _begins_with(content: bytes, size: int, checksum: int) -> bool:
    return len(content) >= size and zlib.crc32(content[:size]) == checksum


def _copy(source: Path, target: Path) -> None:
    try:
        shutil.copyfile(source, target)
    except OSError:
        target.unlink(missing_ok=True)
        raise
