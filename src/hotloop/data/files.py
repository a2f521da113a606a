"""A dataset's files: found inside its folder, and read later only if they are as they were."""

import hashlib
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from hotloop.data.checks import parsing, require_downloaded
from hotloop.errors import DatasetError

PARTIAL = "The download or the copy is incomplete: fetch the whole dataset again"


class File(NamedTuple):
    path: Path
    name: str  # within the dataset
    stamp: tuple[int, int]  # its size, and when it was written

    @classmethod
    def at(cls, path: Path, name: str) -> "File":
        status = path.stat()
        return cls(path.absolute(), name, (status.st_size, status.st_mtime_ns))

    @classmethod
    def inside(cls, folder: Path, name: str, otherwise: str = "") -> "File":
        """Links are followed, since Hugging Face's cache is made of them. `otherwise` is a second remedy."""
        if PureWindowsPath(name).anchor or ".." in (*PurePosixPath(name).parts, *PureWindowsPath(name).parts):
            raise DatasetError(
                f"It names the file {name!r:.200}, which leaves the dataset's folder and is never read. Correct the "
                "path templates in meta/info.json."
            )
        with parsing(f"'{name:.200}'"):
            if not (folder / name).is_file():
                raise DatasetError(f"'{name}' is missing. {PARTIAL}{otherwise}.")
            with (folder / name).open("rb") as stream:
                require_downloaded(f"'{name}'", stream.read(64))
            return cls.at(folder / name, name)

    def unchanged(self) -> Path:
        """Its path, for a read that comes after the dataset was loaded and checked."""
        if not self.path.is_file() or File.at(self.path, self.name).stamp != self.stamp:
            raise DatasetError(f"{self.path} has changed or gone since the dataset was loaded. Load it again.")
        return self.path

    def digest(self) -> str:
        with parsing(f"'{self.name}'"), self.unchanged().open("rb") as stream:
            return digest_of(stream)


def digest_of(stream: Any) -> str:
    return hashlib.file_digest(stream, "sha256").hexdigest()
