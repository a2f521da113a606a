"""Files that stay readable after a newer save has removed them, because they are open."""

import os
import weakref
from pathlib import Path
from typing import BinaryIO

_all: weakref.WeakSet["HeldFiles"] = weakref.WeakSet()


class HeldFiles:
    """They are closed when this is dropped. It leaves the process half of the files that it may open."""

    def __init__(self) -> None:
        self._open: dict[Path, BinaryIO] = {}
        self._most = os.sysconf("SC_OPEN_MAX") // 2 if os.name == "posix" else 256
        weakref.finalize(self, _close, self._open)
        _all.add(self)

    def hold(self, path: Path) -> None:
        if path not in self._open and len(self._open) < self._most:
            self._open[path] = path.open("rb", buffering=0)

    def read(self, path: Path, count: int = -1) -> bytes:
        if path not in self._open:
            with path.open("rb") as file:
                return file.read(count)
        self._open[path].seek(0)
        return self._open[path].read(count)


def _close(files: dict[Path, BinaryIO]) -> None:
    while files:
        files.popitem()[1].close()


def _close_all() -> None:
    """A simulator that is forked during a load would keep the old checkpoint on the disk for as long as it lives."""
    for held in _all:
        _close(held._open)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
