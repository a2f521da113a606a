"""HDF5 files, read by a child process: on a damaged file, the HDF5 library can crash or loop for ever."""

import json
import os
import subprocess
import sys
import weakref
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from hotloop.data.checks import DAMAGED, blaming, parsing
from hotloop.data.files import File
from hotloop.data.sources import Budget, Declared, Source
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import Column, Cursor, DiskRows, Reading
from hotloop.trees import Tree

PATIENCE = 30.0  # seconds that the library may spend on one entry, or on one block of an array


class Hdf5Source(Source):
    def __init__(self, path: Path, budget: Budget) -> None:
        self.file = File.at(path, path.name)
        script = Path(__file__).with_name("hdf5_worker.py")
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            "HDF5_PLUGIN_PRELOAD": "::",  # a file must not choose a library to load
        }
        self.worker = subprocess.Popen(
            [sys.executable, "-P", script, path, str(PATIENCE), str(budget.limit)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a run that streams from it goes on after Ctrl-C, until it can be saved
            env=os.environ | settings,
        )
        self.requests, self.replies = cast(IO[bytes], self.worker.stdin), cast(Any, self.worker.stdout)
        try:
            index = self._reply("The HDF5 file")["index"]
            super().__init__(
                {k: Declared(tuple(n), np.dtype(kind), why) for k, (n, kind, why) in index.items()}, budget
            )
        except BaseException:
            self.close()
            raise

    def attributes(self, group: str = "/") -> dict[str, str | int]:
        self._request({"group": group})
        return self._reply(f"The attributes of '{group}'")["attributes"]

    def expect(self, names: list[str]) -> None:
        self._request({"arrays": names})

    def read(self, name: str) -> np.ndarray:
        """Values of varying length come as an array of `bytes`."""
        return self._received(name, self.declared[name].shape)

    def read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        self._request({"arrays": [name], "rows": [start, stop]})
        return self._received(name, (stop - start, *self.declared[name].shape[1:]))

    def on_disk(self, name: str) -> DiskRows:
        return DiskRows.of(_Images(self._workers, name, self.declared[name]))

    @cached_property
    def _workers(self) -> "_Workers":
        return _Workers(self.file, self.budget)

    def _received(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        dtype = self.declared[name].dtype
        array, filled = np.empty(shape, dtype), 0
        with parsing(f"'{name}'"):
            flat = array.reshape(-1) if dtype.hasobject else array.reshape(-1).view(np.uint8)
            while filled < len(flat):
                for size in self._reply(f"'{name}'")["sizes"]:
                    if dtype.hasobject:
                        self.budget.spend(size, name)
                        flat[filled] = self.replies.read(size)
                        filled += 1
                    else:
                        filled += self.replies.readinto(flat[filled : filled + size])
        return array

    def _request(self, message: dict[str, Any]) -> None:
        with parsing("The HDF5 file"):
            self.requests.write(json.dumps(message).encode() + b"\n")
            self.requests.flush()

    def _reply(self, what: str) -> dict[str, Any]:
        line = self.replies.readline()
        stopped = {"error": f"the HDF5 library crashed on it, or made no progress for {PATIENCE:g} seconds"}
        reply = json.loads(line) if line.endswith(b"\n") else stopped
        if "error" in reply:
            raise DatasetError(f"{what} cannot be read ({reply['error']}). {DAMAGED}")
        return reply

    def close(self) -> None:
        self.worker.kill()
        with suppress(BrokenPipeError):
            self.requests.close()
        self.replies.close()
        self.worker.wait()


class _Workers:
    """As many processes on one file as there are threads that read it at once. They end with the dataset."""

    def __init__(self, file: File, budget: Budget) -> None:
        self.file, self.budget, self.idle = file, budget, list[Hdf5Source]()
        weakref.finalize(self, _close_all, self.idle)

    def read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        path = self.file.unchanged()
        with blaming(str(path)), ExitStack() as on_failure:
            try:
                source = self.idle.pop()
            except IndexError:
                source = Hdf5Source(path, self.budget)
            on_failure.callback(source.close)
            rows = source.read_rows(name, start, stop)
            on_failure.pop_all()
        self.idle.append(source)
        return rows

    @cached_property
    def digest(self) -> str:
        return self.file.digest()


def _close_all(sources: list[Hdf5Source]) -> None:
    for source in sources:
        source.close()


class _Images(Column):
    def __init__(self, workers: _Workers, name: str, declared: Declared) -> None:
        self.workers, self.name, self.shape, self.dtype = workers, name, declared.shape, declared.dtype

    def open(self, reading: Reading) -> Cursor:
        return partial(self.workers.read_rows, self.name)

    def fingerprint(self) -> Tree:
        return self.name, self.workers.digest
