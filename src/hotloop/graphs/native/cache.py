"""Each user's own folder of compiled code. Nothing is loaded from it that another user could have written."""

import functools
import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from hotloop.errors import Warnings

MOST_LIBRARIES = 2000  # of some 50 kB each; the oldest go first
_REMEDY = "Set HOTLOOP_CACHE_DIR to a folder that only you can write to."
_warned = Warnings()


def cache_folder() -> Path | None:
    """None, after one warning, if there is no such folder."""
    named = os.environ.get("HOTLOOP_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hotloop")
    return _private_folder(Path(named))


@functools.cache
def _private_folder(folder: Path) -> Path | None:
    try:
        folder = folder.expanduser().absolute()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            raise PermissionError("other users can write to it")
    except (OSError, RuntimeError) as error:  # the second is for a user without a home
        _warn_of_no_cache(folder, error)
        return None
    return folder


def find(key: str) -> Path | None:
    """The library that was kept under `key`. Its name holds its checksum, so a damaged one is never loaded."""
    folder = cache_folder()
    for path in folder.glob(f"{key}-*.so") if folder else ():
        with suppress(OSError):
            if _is_private(path.stat()) and path.name == _name(key, path.read_bytes()):
                return path
        _warned.once(folder, f"Compiled code in {folder} was damaged, or open to other users, and is built again.")
        with suppress(OSError):
            path.unlink()
    return None


def keep(key: str, library: bytes) -> Path | None:
    """Other processes see all of the file or none of it."""
    if (folder := cache_folder()) is None:
        return None
    try:
        with tempfile.TemporaryDirectory(dir=folder) as room:
            draft = Path(room, "library")
            draft.touch(0o700)
            draft.write_bytes(library)
            path = draft.replace(folder / _name(key, library))
    except OSError as error:
        _warn_of_no_cache(folder, error)
        return None
    _remove_oldest(folder)
    return path


def _remove_oldest(folder: Path) -> None:
    libraries = list(folder.glob(f"{'[0-9a-f]' * 32}-*.so"))
    if len(libraries) > MOST_LIBRARIES:
        with suppress(OSError):  # another process may be doing the same
            for path in sorted(libraries, key=lambda path: path.stat().st_mtime)[: len(libraries) // 2]:
                path.unlink()


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _name(key: str, library: bytes) -> str:
    return f"{key}-{checksum(library)}.so"


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows guards a user's home by other means
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _warn_of_no_cache(folder: Path, error: Exception) -> None:
    _warned.once(folder, f"Compiled code cannot be kept in {folder} ({error}), so each run builds it anew. {_REMEDY}")
