"""How saves to one folder keep out of each other's way, with no lock.

Each save puts its own stamp in its files' names. It begins with an empty draft of the manifest, and ends by renaming
that draft, which is one atomic step. So a stamp that has neither a draft nor a mention in the manifest is dead for
good, and its files can be removed. Removing a draft calls off its save, whether that is still running or was killed.
"""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hotloop.io.layout import MANIFEST, SAVED_FILE


def new_stamp() -> str:
    return secrets.token_hex(8)


def draft_of(folder: Path, stamp: str) -> Path:
    return folder / f"manifest-{stamp}-0.json"


def stamped_files(folder: Path) -> dict[Path, str]:
    return {file: found["stamp"] for file in folder.iterdir() if (found := SAVED_FILE.fullmatch(file.name))}


def call_off(folder: Path, stamps: Iterable[str]) -> None:
    for stamp in stamps:
        with suppress(OSError):
            draft_of(folder, stamp).unlink()


def remove_dead_files(folder: Path, only: str | None = None) -> None:
    """What cannot be removed, as a file that is open on Windows, is left for the next save."""
    with suppress(OSError):
        # In this order: a save that finishes meanwhile has lost its draft only once the manifest mentions it.
        files = {file: stamp for file, stamp in stamped_files(folder).items() if only in (None, stamp)}
        finished = {stamp for stamp in set(files.values()) if not draft_of(folder, stamp).exists()}
        manifest = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else b""
        dead = {stamp for stamp in finished if stamp.encode() not in manifest}
        for file in (file for file, stamp in files.items() if stamp in dead):
            with suppress(OSError):
                file.unlink()
