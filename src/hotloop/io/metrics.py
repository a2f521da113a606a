"""The log of a run: one JSON object on each line."""

import itertools
import json
import math
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.errors import CheckpointError
from hotloop.io.archive import PathLike

METRICS_FILE = "metrics.jsonl"


class MetricsFile:
    """A run's `metrics.jsonl`. Rows of another run, or from after a checkpoint, are set aside, never lost."""

    def __init__(self, run_dir: PathLike) -> None:
        self.path = Path(run_dir, METRICS_FILE).absolute()
        self.size = self.checksum = 0

    def prepare(self) -> None:
        """Make the file hold this run's rows alone. A kill at any moment loses none of them."""
        self.path.touch()
        if self.path.stat().st_size > self.size:
            names = (self.path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
            shutil.copyfile(self.path, next(name for name in names if not name.exists()))
            os.truncate(self.path, self.size)

    def write(self, row: dict[str, float]) -> None:
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in row.items()})
        data = line.encode() + b"\n"
        try:
            with self.path.open("ab") as file:
                file.write(data)
        except OSError as error:
            raise CheckpointError(f"Cannot write {self.path}: {error.strerror}. Free some space, and resume.") from None
        self.size, self.checksum = self.size + len(data), zlib.crc32(data, self.checksum)

    def position(self, checkpoint: PathLike) -> dict[str, Any]:
        """How far the file has got, once that much is safely on the disk."""
        if self.size and self.path.exists():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())
        run_dir = os.path.relpath(self.path.parent, Path(checkpoint).resolve())
        return {"run_dir": run_dir, "bytes": self.size, "crc32": self.checksum}

    def continue_from(self, position: dict[str, Any]) -> bool:
        """Take up the rows that a checkpoint counted, if this file begins with them."""
        found = self.path.is_file() and zlib.crc32(self._first_bytes(position["bytes"])) == position["crc32"]
        if found:
            self.size, self.checksum = position["bytes"], position["crc32"]
        return found and (self.size > 0 or position["run_dir"] == os.pardir)

    def _first_bytes(self, count: int) -> bytes:
        with self.path.open("rb") as file:
            return file.read(count)


def load_metrics(run_dir: PathLike) -> dict[str, np.ndarray]:
    """Every logged figure as an array with one entry per row, and NaN where a row lacks it."""
    path = Path(run_dir, METRICS_FILE)
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Give the run_dir of a run.") from None
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append({name: math.nan if v is None else float(v) for name, v in json.loads(line).items()})
        except (ValueError, TypeError, AttributeError):
            if line.endswith("\n"):  # otherwise it is still being written
                raise CheckpointError(f"Line {number} of {path} is not a row of metrics. Remove it.") from None
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}
