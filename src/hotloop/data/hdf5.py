"""HDF5 files, read by a child process: on a damaged file, the HDF5 library can crash or loop for ever."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from hotloop.data.checks import DAMAGED, parsing
from hotloop.data.sources import Budget, Declared, Source
from hotloop.errors import DatasetError

PATIENCE = 30.0  # seconds that the library may spend on one entry, or on one block of an array


class Hdf5Source(Source):
    def __init__(self, path: Path, budget: Budget) -> None:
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
        shape, dtype, _ = self.declared[name]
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
