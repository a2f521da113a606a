"""Formats that have no reader, told by their files' names so that a refusal can say what was found."""

from collections.abc import Iterable
from fnmatch import fnmatch

from hotloop.errors import DatasetError

_MARKS = {
    "a LeRobot dataset from before v2.0": ("meta_data/info.json",),
    "an RLDS or TensorFlow dataset": ("*.tfrecord*",),
}


def refuse_known_format(names: Iterable[str]) -> None:
    """`names` are the paths inside a folder or a zip archive."""
    for name in names:
        if fnmatch(f"/{name}", "*/meta/info.json"):
            raise DatasetError("This is a LeRobot dataset in an archive. Unpack it, and give its folder.")
        for kind, patterns in _MARKS.items():
            if any(fnmatch(name, pattern) for pattern in patterns):
                raise DatasetError(
                    f"This is {kind}, which hotloop does not read. Read it with its own package, and give the arrays "
                    "to OfflineDataset.from_episodes."
                )
