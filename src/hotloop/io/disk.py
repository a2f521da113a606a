"""Writing to disks that fill up, and to file systems that lack something."""

import errno
import itertools
import os
from contextlib import suppress
from pathlib import Path

from hotloop.errors import warn

FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
GONE = {errno.ENOENT, errno.ESTALE}
UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}

_cannot_sync: set[Path] = set()


def cause_and_remedy(error: OSError) -> str:
    cause = error.strerror or str(error)
    if error.errno in FULL:
        return f"{cause}. Free some space, or choose another disk."
    if error.errno in GONE:
        return f"{cause}. The folder was deleted or moved, or its disk is not mounted: put it back, or choose another."
    if error.errno in (errno.EEXIST, errno.ENOTDIR):
        return "A file stands where a folder is needed. Move it, or choose another folder."
    return f"{cause}. Choose a folder that you can write to."


def write_synced(path: Path, data: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        _sync(file.fileno())


def sync_folder(folder: Path) -> bool:
    """Wait until the folder's list of names is on the disk. False if the file system cannot do that."""
    if os.name != "posix":
        return True
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> bool:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def warn_of_no_sync(folder: Path) -> None:
    if folder not in _cannot_sync:
        _cannot_sync.add(folder)
        warn(
            f"The file system of {folder} does not support fsync. Saves there work and survive a kill, but the "
            "latest may be lost if the machine itself crashes. If that matters, save on another disk."
        )


def append_whole(path: Path, data: bytes) -> None:
    """Add all of `data` to the file, or none of it."""
    before = size_of(path)
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            os.truncate(path, before)
        raise


def replace_text(path: Path, text: str) -> None:
    """A reader finds the old file or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_text(text, "utf-8", "backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def numbered(path: Path) -> Path:
    """The first free name of `metrics.1.jsonl`, `metrics.2.jsonl` and so on."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
