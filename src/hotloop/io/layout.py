"""The names in a saved folder and in a run's folder, and what a path holds if it is neither."""

import re
import tarfile
import zipfile
from pathlib import Path

from hotloop.errors import CheckpointError

MANIFEST = "hotloop.json"
SAVED_FILE = re.compile(r"[a-z0-9]+-(?P<stamp>[0-9a-f]{16})-\d+\.(safetensors|json)")  # each save has its own stamp
CONFIG, METRICS_FILE, CHECKPOINT, BEST, EVENTS = "run.toml", "metrics.jsonl", "checkpoint", "best", "tensorboard"
LFS_POINTER = b"version https://git-lfs"

_GIVE = "Give the folder that save() wrote."
_RETRAIN = "hotloop cannot read another library's weights: train the agent with hotloop."
_FOREIGN_SUFFIXES = {".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".safetensors", ".onnx", ".d3", ".cleanrl_model"}


def saved_folder(path: Path) -> Path:
    """The folder with the manifest: `path` itself, or a run's checkpoint, or the best policy of a run with none."""
    try:
        if (path / MANIFEST).is_file():
            return path
        path = next(filter(_holds_something, (path / CHECKPOINT, path / BEST)), path)
        if (path / MANIFEST).is_file():
            return path
        problem = _about_folder(path) if path.is_dir() else _about_file(path) if path.is_file() else _about_absent(path)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}. Check its permissions and its disk."
    raise CheckpointError(f"{path} {problem}")


def lfs_pointer(path: Path) -> str:
    return f"is a git-lfs pointer, not the file itself. Run `git lfs pull` in {path.parent}."


def _holds_something(folder: Path) -> bool:
    """A broken link counts, since the best policy must not silently stand in for what it led to."""
    return any(folder.iterdir()) if folder.is_dir() else folder.is_symlink()


def _about_absent(path: Path) -> str:
    if path.is_symlink():
        return f"is a link to {path.readlink()}, which does not exist. Mount that disk, or give another copy."
    return f"{'is not a folder' if path.exists() else 'does not exist'}. {_GIVE}"


def _about_file(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return lfs_pointer(path)
    if path.name in (MANIFEST, CONFIG, METRICS_FILE) or SAVED_FILE.fullmatch(path.name):
        return f"is only one of the files that belong together. Give their folder, {path.parent}."
    packed = {Path(name).name for name in _zipped_names(path)}
    if {"policy.pth", "data"} <= packed:
        return f"is a Stable-Baselines3 model. {_RETRAIN}"
    if "data.pkl" in packed or path.suffix in _FOREIGN_SUFFIXES:
        return f"was not written by hotloop's save(). {_RETRAIN} For Sample Factory, use hl.import_sample_factory."
    if packed or tarfile.is_tarfile(path):
        return f"is a {'zip' if packed else 'tar'} file. Unpack it, and give the folder that holds {MANIFEST}."
    return f"is a file, and hotloop saves a folder. If it is a packed one, unpack it. {_GIVE}"


def _zipped_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as packed:
            return packed.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return []


def _about_folder(path: Path) -> str:
    names = {entry.name for entry in path.iterdir()}
    if any(map(SAVED_FILE.fullmatch, names)):
        return (
            f"has saved tensors but no {MANIFEST}, so it is half copied, or its first save has not finished. "
            "Wait for that, or copy the whole folder again."
        )
    inner = sorted({file.parent for file in (*path.glob(f"*/{MANIFEST}"), *path.glob(f"*/{CHECKPOINT}/{MANIFEST}"))})
    if inner:
        what = "runs of several seeds" if inner[0].parent.name.startswith("seed-") else "saved folder(s)"
        return f"holds {len(inner)} {what}. Give one of them, such as {inner[0]}."
    if names & {CONFIG, METRICS_FILE}:
        return (
            "is the folder of a run that has saved nothing yet. "
            f"Call trainer.save on its subfolder {CHECKPOINT!r}, or train with checkpoint_every."
        )
    if "config.json" in names and any(path.glob("checkpoint_p*")):
        return "is a Sample Factory experiment. Open it with hl.import_sample_factory."
    return f"has no {MANIFEST}, so hotloop did not save it. {_GIVE}"
