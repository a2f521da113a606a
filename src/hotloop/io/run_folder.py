"""A run's folder: who may write into it, its record of the settings, and its logs."""

import importlib.util
import itertools
import os
import platform
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w

from hotloop.errors import CheckpointError, Warnings
from hotloop.io.archive import Archive
from hotloop.io.disk import FULL, cause_and_remedy, numbered, replace_text
from hotloop.io.events import EVENT_FILE_PREFIX, EventFile
from hotloop.io.folder_lock import FolderLock
from hotloop.io.layout import BEST as BEST
from hotloop.io.layout import CHECKPOINT as CHECKPOINT
from hotloop.io.layout import CONFIG, EVENTS, MANIFEST, METRICS_FILE, SAVED_FILE
from hotloop.io.metrics import MetricsFile
from hotloop.io.paths import PathLike, real_path, user_path

OWN_CODE = "your own"  # stands in run.toml for a setting that holds a function
RUN_ID = ".run-id"  # names the run that has the folder, as that run's checkpoints do

_writers: weakref.WeakValueDictionary[Path, "RunFolder"] = weakref.WeakValueDictionary()


class RunFolder:
    """Another process is refused while this one writes. Within a process the newest run takes over, as a
    notebook needs. What an earlier run left is set aside under a numbered name, never lost.

    Once a run has begun, no failure of the disk ends it. What cannot be written is warned of once, and tried again
    with each row.
    """

    def __init__(self, path: PathLike, tensorboard: bool | None) -> None:
        self.path = real_path(path)
        self.own: set[str] = set()  # the entries that this run has written, or was resumed from
        self._id = secrets.token_hex(8)
        self._metrics, self._lock = MetricsFile(self.path), FolderLock(self.path)
        self._tensorboard = importlib.util.find_spec("tensorboard") is not None if tensorboard is None else tensorboard
        self._events: EventFile | None = None
        self._config: dict[str, Any] = {}
        self._is_open = self._is_described = self._is_behind = self._taken_over = False
        self._warnings = Warnings()

    def open(self, config: dict[str, Any], position: int) -> None:
        """Claim the folder, and make it hold this run's rows alone, which have come as far as `position`."""
        self._require_ours()
        if self._tensorboard and self._events is None:
            self._events = EventFile(position)
        if (earlier := _writers.get(self.path, self)) is not self:
            earlier.close()
            earlier._taken_over = True
        _writers[self.path] = self
        try:
            with _despite_a_full_disk():
                self._hold()
        except OSError as error:
            if not self._is_open:
                raise self._cannot_write(error) from None
        self._config, self._is_open, self._is_described = config, True, False
        self.flush()

    def claim(self, name: str) -> Path:
        """Where to save `name`, once what another run left there is out of the way."""
        try:
            with _despite_a_full_disk():
                self._hold()
            return self._claim(name)
        except OSError as error:
            raise self._cannot_write(error) from None

    def write(self, row: dict[str, float]) -> None:
        self._metrics.add(row)
        if self._events is not None:
            self._events.add(row)
        self.flush()

    def flush(self) -> None:
        """Write all that is waiting. One log that fails does not hold up another."""
        if not self._is_open:
            return
        self._is_behind = False
        with self._failing_softly():
            self._hold()
            with self._failing_softly():
                self._metrics.flush()
            with self._failing_softly():
                self._describe()
            if self._events is not None:
                self._events.flush(self._claim(EVENTS))

    def close(self) -> None:
        if self._is_behind:
            self.flush()
        self._is_open = False
        self._lock.release()
        if _writers.get(self.path) is self:
            del _writers[self.path]

    def state_for(self, checkpoint: PathLike) -> dict[str, Any]:
        """What a checkpoint that is saved there must hold, to find this folder and its place in the log again."""
        given = user_path(checkpoint)
        if real_path(given.parent) == self.path:
            self.own.add(given.name)
        try:
            way_here = os.path.relpath(self.path, real_path(given))
        except ValueError:  # on another drive, under Windows
            way_here = str(self.path)
        return {"id": self._id, "run_dir": way_here, "own": sorted(self.own)} | self._metrics.mark()

    def continue_from(self, archive: Archive) -> bool:
        """Go on with the checkpoint's log and entries, if this is its run's folder. Nothing is written yet."""
        run = archive.manifest["trainer"]
        if not run["folder"] or not _belongs_to(self.path, archive):
            return False
        self._id, self.own = str(run["folder"].get("id", self._id)), set(run["folder"]["own"])
        archive.counts([run["folder"]["bytes"], run["folder"]["crc32"]])
        self._metrics.continue_from(run["folder"], run["offline"]["done"] + run["online"]["done"])
        return True

    def _hold(self) -> None:
        """Take the lock, or see that it is still held. A folder that was deleted is made again."""
        self._require_ours()
        if self._lock.is_held():
            return
        was_deleted = self._is_described and not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except TimeoutError:
            self._taken_over = self._is_open
            raise CheckpointError(f"Another run is writing into {self.path}. Stop it, or choose another.") from None
        # Without the lock, another run may have come and gone.
        if self._is_described and _id_in(self.path) not in (None, self._id):
            self._lock.release()
            self._taken_over = True
            self._require_ours()
        self._is_described = False
        if self._lock.is_a_lease:
            self._warnings.once(
                "no lock",
                f"The file system of {self.path} does not support flock, so a file that this run keeps fresh holds "
                "other runs off. That fails while the run is suspended: give each job its own run_dir.",
            )
        if was_deleted:
            self._warnings.once(
                "deleted",
                f"{self.path} was deleted or moved during the run, so it is made again, without the earlier rows and "
                "saves. Leave a run's folder where it is until the run ends.",
            )

    def _describe(self) -> None:
        if not self._is_described:
            if _id_in(self.path) != self._id:
                replace_text(self.path / RUN_ID, self._id)
            replace_text(self._claim(CONFIG), _as_toml(self._config))
            self._is_described = True

    def _claim(self, name: str) -> Path:
        if name not in self.own:
            _set_aside(self.path / name)
            self.own.add(name)
        return self.path / name

    def _require_ours(self) -> None:
        if self._taken_over:
            raise CheckpointError(f"A newer run has taken over {self.path}. Give each run its own run_dir.")

    def _cannot_write(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"Cannot write into {self.path}: {cause_and_remedy(error)}")

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_behind = True
            message = f"{self._cannot_write(error)} Training goes on, and its log is written once that is possible."
            self._warnings.once(error.errno, message)
        except CheckpointError as error:
            self._warnings.once("taken over", f"{error} Training goes on, with no log and no checkpoints.")


def new_folder_beside(folder: Path) -> Path:
    names = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    return next(name for name in names if not os.path.lexists(name))


def run_dir_of(archive: Archive) -> Path | None:
    """The folder of the run that saved a checkpoint: the one around it, or the one at the saved relative path.

    So a run that is moved or copied goes on in its new place. None if a newer run has the folder.
    """
    saved = archive.manifest["trainer"]["folder"]
    if not saved:
        return None
    folders = (real_path(os.path.normpath(archive.folder / os.pardir)), real_path(archive.folder / saved["run_dir"]))
    return next((folder for folder in folders if _belongs_to(folder, archive)), None)


def _belongs_to(folder: Path, archive: Archive) -> bool:
    saved = archive.manifest["trainer"]["folder"]
    with suppress(OSError):
        found = _id_in(folder)
        if found and "id" in saved:
            return found == saved["id"]
        # Format 1 had no id, and a copy may have left the hidden file behind.
        if saved["bytes"] and MetricsFile(folder).begins_with(saved):
            return True
        is_a_run = any((folder / name).is_file() for name in (CONFIG, METRICS_FILE))
        entries = {real_path(entry) for entry in folder.iterdir() if entry.name in saved["own"]}
        return not found and is_a_run and real_path(archive.folder) in entries
    return False


@contextmanager
def _despite_a_full_disk() -> Iterator[None]:
    """Space can be freed while a run goes on. Any other failure to take its folder needs another folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL:
            raise


def _id_in(folder: Path) -> str | None:
    file = folder / RUN_ID
    text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
    return text.strip() or None


def _set_aside(path: Path) -> None:
    """A link or a mount stays, since the user wants this entry on that disk. Only hotloop's own files there move."""
    if path.name != CONFIG and (path.is_symlink() or os.path.ismount(path)):
        if files := [file for file in path.glob("*") if _is_ours(file.name)]:
            aside = numbered(real_path(path) / path.name)
            aside.mkdir()
            for file in files:
                file.rename(aside / file.name)
    elif path.is_file() or any(path.glob("*")):
        path.rename(numbered(path))


def _is_ours(name: str) -> bool:
    return name == MANIFEST or bool(SAVED_FILE.fullmatch(name)) or name.startswith(EVENT_FILE_PREFIX)


def write_config(path: Path, config: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, _as_toml(config))
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {cause_and_remedy(error)}") from None


def versions() -> dict[str, str]:
    """Of Python and of the packages that decide a run's numbers."""
    found = {"python": platform.python_version()}
    for package in ("hotloop", "torch", "numpy", "gymnasium", "numba", "triton", "vizdoom", "ale-py"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def _as_toml(config: dict[str, Any]) -> str:
    return tomli_w.dumps(_without_none(config))


def _without_none(value: Any) -> Any:
    """TOML has no null, so None is written as on the command line."""
    if isinstance(value, dict):
        return {key: _without_none(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_without_none(part) for part in value]
    return "None" if value is None else value.item() if hasattr(value, "item") else value
