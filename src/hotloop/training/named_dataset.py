"""A large dataset, which a checkpoint names by its path and its hash instead of copying it."""

import os
from typing import Any

from hotloop.data import OfflineDataset
from hotloop.data.loading import load_again, place_of
from hotloop.data.origin import moved, paths_in
from hotloop.errors import CheckpointError, DatasetError, SettingError, warn
from hotloop.io.archive import Archive
from hotloop.trees import tree_leaves

LARGEST_COPIED = 64 * 2**20  # bytes
_AGAIN = "Make it again in the same way, and give it as dataset=."


class NamedDataset:
    def __init__(self, dataset: OfflineDataset) -> None:
        self._dataset: OfflineDataset | None = dataset
        self._record = {"name": dataset.name, "origin": dataset.origin, "transitions": len(dataset)}

    @classmethod
    def of(cls, dataset: object) -> "NamedDataset | None":
        """None for a dataset that is copied: a small one, or one in memory that no file would give again."""
        if not isinstance(dataset, OfflineDataset):
            return None
        is_large = sum(x.nbytes for x in tree_leaves(dataset.slots)) > LARGEST_COPIED
        return cls(dataset) if dataset.is_streamed or (is_large and dataset.origin) else None

    def to_json(self) -> dict[str, Any]:
        """The first call reads the dataset's files."""
        if self._dataset is not None:
            self._record["sha256"], self._dataset = self._dataset.content_hash, None
        return self._record


def named_dataset_of(archive: Archive) -> Any:
    """None if the checkpoint has no dataset, or a copy of it."""
    return archive.manifest["trainer"]["ranks"][0].get("named_dataset")


def names_one_path(archive: Archive) -> bool:
    """Whether a path is enough to give its dataset again."""
    with archive.interpreting():
        record = named_dataset_of(archive)
        return bool(record and record["origin"]) and len(paths_in(record["origin"])) == 1


def dataset_named_in(archive: Archive, given: object) -> object:
    """The dataset that a run goes on with. `given` is None, the place to which it has moved, or a dataset."""
    with archive.interpreting():
        record = named_dataset_of(archive)
        origin, saved_hash, name = record["origin"], record["sha256"], record["name"]
        paths = paths_in(origin) if origin else []
    if isinstance(given, OfflineDataset) and given.content_hash != saved_hash:
        warn(
            f"The dataset differs from {name} as it was at the checkpoint, and the run goes on with it. "
            "If it should be the same, check its files, and how it is loaded and changed."
        )
    if isinstance(given, str | os.PathLike):
        if len(paths) != 1:
            raise SettingError(f"The run's dataset was made from {name}, so one path cannot give it. {_AGAIN}")
        origin = moved(origin, name := place_of(given))
    elif given is not None:
        return given
    if not origin:
        raise CheckpointError(
            f"The run streamed a dataset that your own functions made from {name}, and a checkpoint holds no code. "
            + _AGAIN
        )
    try:
        with archive.interpreting():
            dataset = load_again(origin)
    except DatasetError as error:
        raise CheckpointError(
            f"The checkpoint names its dataset, which cannot be read now. {error} If it has moved, give its new "
            "path, or the dataset itself, as dataset=, or as --dataset on the command line."
        ) from None
    if dataset.content_hash != saved_hash:
        raise CheckpointError(
            f"The dataset {' + '.join(paths_in(origin))} has changed since the checkpoint: it has {len(dataset):,} "
            f"transitions with the hash {dataset.content_hash:.12}, and had {record.get('transitions')!r:.20} with "
            f"{saved_hash!s:.12}. Restore it. To go on with it as it is now, load it and give it as dataset=, or begin "
            "a new run with start_from=."
        )
    return dataset
