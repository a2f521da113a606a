"""A run's folder: who may write into it, its config of the settings, and its logs."""

import importlib.util
import itertools
import platform
import weakref
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w

from hotloop.errors import CheckpointError
from hotloop.io.archive import PathLike
from hotloop.io.metrics import MetricsFile
from hotloop.system.extras import import_extra

CONFIG, CHECKPOINT, BEST, EVENTS = "run.toml", "checkpoint", "best", "tensorboard"
OWN_CODE = "your own"  # stands in run.toml for a setting that holds a function
_COUNTERS = ("steps", "pretrained")

_writers: weakref.WeakValueDictionary[Path, "RunFolder"] = weakref.WeakValueDictionary()


class RunFolder:
    """Another process is refused while this one writes. Within a process the newest run takes over, as a
    notebook needs. What an earlier run left is set aside under a numbered name, never lost.
    """

    def __init__(self, path: PathLike, tensorboard: bool | None) -> None:
        self.path = Path(path).resolve()
        self.metrics = MetricsFile(self.path)
        self.own: set[str] = set()  # the entries that this run has written, or was resumed from
        self._tensorboard = importlib.util.find_spec("tensorboard") is not None if tensorboard is None else tensorboard
        self._events: Any = None
        self._lock = importlib.import_module("filelock").FileLock(self.path / ".lock", timeout=0, thread_local=False)
        self._taken_over = False

    def open(self, config: dict[str, Any], position: int) -> None:
        """Claim the folder, and make it hold this run's rows alone, which have come as far as `position`."""
        self._require_ours()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if (earlier := _writers.get(self.path, self)) is not self:
                earlier.close()
                earlier._taken_over = True
            _writers[self.path] = self
            if not self._lock.is_locked:
                self._lock.acquire()
            self.metrics.prepare()
            write_config(self.claim(CONFIG), config)
            if self._tensorboard and self._events is None:
                writer = import_extra("torch.utils.tensorboard", "viz", "TensorBoard").SummaryWriter
                self._events = writer(self.claim(EVENTS), purge_step=position + 1, flush_secs=10)
        except TimeoutError:
            raise CheckpointError(f"Another run is writing into {self.path}. Stop it, or choose another.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot write into {self.path}: {error.strerror}. Choose another run_dir.") from None

    def claim(self, name: str) -> Path:
        self._require_ours()
        path = self.path / name
        if name not in self.own and path.exists():
            names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
            path.rename(next(other for other in names if not other.exists()))
        self.own.add(name)
        return path

    def write(self, row: dict[str, float]) -> None:
        self._require_ours()
        self.metrics.write(row)
        if self._events is not None:
            position = int(sum(row.get(name, 0) for name in _COUNTERS))
            for name, value in row.items():
                self._events.add_scalar(name, value, position)

    def flush(self) -> None:
        if self._events is not None:
            self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
        self._events = None
        self._lock.release()
        if _writers.get(self.path) is self:
            del _writers[self.path]

    def _require_ours(self) -> None:
        if self._taken_over:
            raise CheckpointError(f"A newer run has taken over {self.path}. Give each run its own run_dir.")


def write_config(path: Path, config: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(tomli_w.dumps(_without_none(config)), "utf-8")
        draft.replace(path)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from None


def versions() -> dict[str, str]:
    """Of Python and of the packages that decide a run's numbers."""
    found = {"python": platform.python_version()}
    for package in ("hotloop", "torch", "numpy", "gymnasium", "numba", "triton", "vizdoom", "ale-py"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def _without_none(value: Any) -> Any:
    """TOML has no null, so None is written as on the command line."""
    if isinstance(value, dict):
        return {key: _without_none(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_without_none(part) for part in value]
    return "None" if value is None else value.item() if hasattr(value, "item") else value
