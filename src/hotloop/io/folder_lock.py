"""Keeping other processes out of a run's folder."""

import importlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotloop.io.disk import GONE, UNSUPPORTED

LEASE_SECONDS = 10.0  # a lease that was not renewed for this long belonged to a run that is dead
PATIENCE_SECONDS = 1.3 * LEASE_SECONDS  # so a job that is started again on another machine waits that out


class FolderLock:
    """A lock that the system holds, or where the file system has none, a lease: a file that a thread keeps fresh."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.is_a_lease = folder, False
        self._lock: Any = None
        self._inode: int | None = None

    def is_held(self) -> bool:
        """It is lost when its file is deleted, since another process could then make its own."""
        return self._lock is not None and self._inode_now() == self._inode

    def acquire(self) -> None:
        """Raises TimeoutError if another process holds it."""
        self.release()
        filelock = importlib.import_module("filelock")  # here, to keep `import hotloop` quick
        try:
            lock = filelock.FileLock(self.folder / ".lock", thread_local=False, fallback_to_soft=False)
            lock.acquire(timeout=0)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            lock = filelock.SoftFileLease(self.folder / ".lease", lease_duration=LEASE_SECONDS, thread_local=False)
            lock.acquire(timeout=PATIENCE_SECONDS)
            self.is_a_lease = True
        self._lock = lock
        self._inode = self._inode_now()

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with suppress(OSError):
                lock.release()

    def _inode_now(self) -> int | None:
        try:
            return Path(self._lock.lock_file).stat().st_ino
        except OSError as error:
            if error.errno not in GONE:
                raise
            return None
