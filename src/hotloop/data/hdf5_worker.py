"""Reads one HDF5 file for `hotloop.data.hdf5`, in a process of its own, and without importing torch.

It prints the file's index as a line of JSON, and then answers requests. A group's attributes are a line of JSON.
Arrays, or some of their rows, go in blocks: a line of JSON with the sizes of the pieces, and their bytes. A failure is
a line of JSON with an error.
"""

import faulthandler
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np

BLOCK_BYTES = 2**22
LIBRARY_BYTES = 2**30  # for HDF5's own caches, beside the arrays
ELSEWHERE = "points outside its place in the file, and such links are never followed. Store the array itself."


class Watchdog:
    """Ends the process if it is not fed. Its timer is a C thread, which runs even while HDF5 is stuck."""

    def __init__(self, patience: float) -> None:
        self.patience, self.fed = patience, -math.inf
        self.feed()

    def feed(self) -> None:
        if time.monotonic() - self.fed > self.patience / 30:  # restarting the timer costs more than a small read
            faulthandler.dump_traceback_later(self.patience, exit=True)
            self.fed = time.monotonic()

    def rest(self) -> None:
        """Waiting for a request may take any time."""
        faulthandler.cancel_dump_traceback_later()
        self.fed = -math.inf


def main(path: str, patience: float, most_bytes: int) -> None:
    _limit_memory(most_bytes + LIBRARY_BYTES)
    watchdog = Watchdog(patience)
    file, index = h5py.File(path, "r", locking=False), {}

    def describe(name: bytes, link: Any) -> None:
        watchdog.feed()
        if entry := _entry(file, name, link):
            index[name.decode()] = entry

    file.id.links.visit(describe, info=True)
    _send({"index": index})
    watchdog.rest()
    for request in map(json.loads, sys.stdin.buffer):
        watchdog.feed()
        if "group" in request:
            _send({"attributes": _attributes(file[request["group"]])})
        for name in request.get("arrays", ()):
            array = h5py.Dataset(h5py.h5d.open(file.id, name.encode()), readonly=True)
            for block in [slice(*request["rows"])] if "rows" in request else _blocks(array):
                watchdog.feed()
                values = np.asarray(array[block], array.dtype)
                pieces = [bytes(item) for item in values.flat] if values.dtype.hasobject else [values.tobytes()]
                _send({"sizes": [len(piece) for piece in pieces]}, *pieces)
        watchdog.rest()


def _attributes(group: h5py.Group) -> dict[str, str | int]:
    found: dict[str, str | int] = {}
    for name in group.attrs:
        attribute = group.attrs.get_id(name)
        if attribute.shape == () and (attribute.dtype.kind in "iu" or h5py.check_string_dtype(attribute.dtype)):
            value = np.asarray(group.attrs[name]).item()
            found[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found


def _entry(file: h5py.File, name: bytes, link: Any) -> list[Any] | None:
    """An array's shape, its type, and why it must not be read."""
    if link.type != h5py.h5l.TYPE_HARD:
        return [(), "?", ELSEWHERE]
    array = h5py.h5o.open(file.id, name)
    if not isinstance(array, h5py.h5d.DatasetID):
        return None
    storage = array.get_create_plist()
    if storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count():
        return [(), "?", ELSEWHERE]
    shape, dtype = array.shape, array.dtype
    if shape is None or (dtype.kind not in "biufS" and h5py.check_vlen_dtype(dtype) not in (bytes, str, np.uint8)):
        return [(), "?", f"holds {dtype} values. Store it as an array of ordinary numbers."]
    return [shape, dtype.str, None]


def _blocks(array: h5py.Dataset) -> list[Any]:
    """Runs of rows that hold whole chunks, so that none is unpacked twice."""
    if not array.shape or not array.size:
        return [()] * array.size
    rows = 256 if array.dtype.hasobject else BLOCK_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize)
    if rows >= len(array):
        return [()]
    chunk = array.chunks[0] if array.chunks else 1
    rows = max(1, rows // chunk) * chunk
    return [slice(start, start + rows) for start in range(0, len(array), rows)]


def _send(message: dict[str, Any], *pieces: bytes) -> None:
    sys.stdout.buffer.writelines([json.dumps(message).encode(), b"\n", *pieces])
    sys.stdout.buffer.flush()


def _limit_memory(more_bytes: int) -> None:
    """A damaged length makes the library ask for gigabytes. Only Linux enforces this limit."""
    if sys.platform == "linux":
        import resource

        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or mapped + more_bytes < soft:
            resource.setrlimit(resource.RLIMIT_AS, (mapped + more_bytes, hard))


if __name__ == "__main__":
    try:
        main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
    except Exception as error:
        _send({"error": f"{type(error).__name__}: {error}"})
