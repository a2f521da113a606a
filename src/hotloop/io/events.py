"""The log of a run, for TensorBoard.

TensorBoard's own writer has a thread that dies at the first failure of the disk, and leaves half a record behind. So
its library only encodes the records here.
"""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotloop.io.disk import append_whole, size_of
from hotloop.io.metrics import position_of
from hotloop.system.extras import import_extra

EVENT_FILE_PREFIX = "events.out.tfevents."


class EventFile:
    """Hides what earlier files show beyond `position`. Rows wait in memory until `flush` has written them whole."""

    def __init__(self, position: int) -> None:
        self._messages = import_extra("tensorboard.compat.proto.event_pb2", "viz", "TensorBoard")
        self._records = import_extra("tensorboard.summary.writer.record_writer", "viz", "TensorBoard")
        self._path: Path | None = None
        self._size = 0
        self._waiting = self._record(step=position + 1, session_log={"status": "START"})

    def add(self, row: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": float(value)} for name, value in row.items()]
        self._waiting += self._record(step=int(position_of(row)), summary={"value": values})

    def flush(self, folder: Path) -> None:
        if self._path is None or size_of(self._path) != self._size:
            # TensorBoard reads the files in the order of their names.
            self._path, self._size = folder / f"{EVENT_FILE_PREFIX}{time.time():017.6f}.hotloop", 0
        data = self._waiting if self._size else self._record(file_version="brain.Event:2") + self._waiting
        folder.resolve().mkdir(parents=True, exist_ok=True)
        append_whole(self._path, data)
        self._size, self._waiting = self._size + len(data), b""

    def _record(self, **fields: Any) -> bytes:
        event, encoded = self._messages.Event(wall_time=time.time(), **fields), io.BytesIO()
        self._records.RecordWriter(encoded).write(event.SerializeToString())
        return encoded.getvalue()
