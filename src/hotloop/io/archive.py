"""The folder that a checkpoint or a policy is saved in: a JSON manifest, and tensors in safetensors files.

A save writes its files under new names and then replaces the manifest, which is one atomic step.
"""

import json
import math
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
from torch import Tensor, nn

from hotloop.errors import CheckpointError, HotloopError, HotloopWarning
from hotloop.graphs.state import EXTRA_STATE, require_same_layout
from hotloop.io.limits import ImplausibleError, require_plausible
from hotloop.io.migrations import VERSION, upgrade_manifest
from hotloop.module import current_names
from hotloop.system.ranks import ALONE, Ranks

PathLike: TypeAlias = str | os.PathLike[str]

MANIFEST = "hotloop.json"
FORMAT = "hotloop"
PART_BYTES = 64 * 2**20  # tensors pass through memory in parts of this size, so a replay is never held twice
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_COUNT = 2**62
# Tensors that no module gives the shape of, such as an environment's state, may be mostly zeros, which take no room.
SPARE_LOOSE_BYTES, LOOSE_BYTES_PER_BYTE = 2**24, 16
_SIGNS_OF_EDITING = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError)
_OWN_FILE = re.compile(r"[a-z0-9]+-[0-9a-f]{16}-\d+\.(safetensors|json)")


def write_archive(
    path: PathLike, content: dict[str, Any], groups: Mapping[str, Mapping[str, Tensor]], ranks: Ranks = ALONE
) -> None:
    """Replace the archive at `path`. If this fails or is killed, the old one stays whole.

    Each rank writes its own groups, and the first then writes its `content`.
    """
    folder, stamp = Path(path), ranks.gather(secrets.token_hex(8))[0]

    def write_groups() -> dict[str, Any]:
        folder.mkdir(parents=True, exist_ok=True)
        return {name: _write_group(folder, f"{name}-{stamp}", tensors) for name, tensors in groups.items()}

    def on_every_rank(write: Callable[[], Any]) -> list[Any]:
        try:
            result = write()
        except OSError as error:
            result = str(error)
        results = ranks.gather(result)
        if problems := [result for result in results if isinstance(result, str)]:
            _remove_own_files(folder, lambda name: stamp in name)
            raise CheckpointError(
                f"Cannot save to {folder}: {problems[0]}. What was saved there before is intact; free some space or "
                "choose another folder."
            )
        return results

    stored = {name: group for part in on_every_rank(write_groups) for name, group in part.items()}
    on_every_rank(lambda: None if ranks.index else _write_manifest(folder, stamp, content | {"groups": stored}))
    if ranks.index == 0:
        _sync_folder(folder)
        _remove_own_files(folder, lambda name: stamp not in name)


def _write_manifest(folder: Path, stamp: str, content: dict[str, Any]) -> None:
    if not all((folder / file).exists() for group in content["groups"].values() for file in group["files"]):
        raise OSError("the ranks do not all see the same folder")
    content = json.loads(json.dumps(content, default=_plain_number))
    manifest = {"format": FORMAT, "version": VERSION, "crc32": _checksum(content), **content}
    draft = folder / f"manifest-{stamp}-0.json"
    _write_file(draft, json.dumps(manifest, indent=1).encode())
    _sync_folder(folder)
    draft.replace(folder / MANIFEST)


class Archive:
    """An archive whose manifest has been read and checked. `manifest` is what was saved beside the tensors."""

    def __init__(self, path: PathLike) -> None:
        self.folder = Path(path)
        file = self.folder / MANIFEST
        if not file.is_file():
            problem = f"has no {MANIFEST}, so hotloop did not save it" if self.folder.exists() else "does not exist"
            raise CheckpointError(f"{self.folder} {problem}. Give the folder that save() wrote.")
        try:
            if file.stat().st_size > MAX_MANIFEST_BYTES:
                raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES:,} bytes")
            manifest = json.loads(file.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.damaged(f"{MANIFEST} cannot be read: {error}") from None
        if not isinstance(manifest, dict) or manifest.pop("format", None) != FORMAT:
            raise CheckpointError(f"{file} was not written by hotloop. Give the folder that save() wrote.")
        version, checksum = manifest.pop("version", None), manifest.pop("crc32", None)
        if isinstance(version, int) and version > VERSION:
            raise CheckpointError(
                f"{self.folder} has format version {version}, and this hotloop reads up to {VERSION}. Upgrade hotloop."
            )
        if type(version) is not int or version < 1 or checksum != _checksum(manifest):
            raise self.damaged(f"{MANIFEST} does not match its checksum")
        self.manifest: dict[str, Any] = manifest
        if "task" in manifest:
            with self.interpreting():
                upgrade_manifest(manifest, version)
                require_plausible(manifest, self._bytes_on_disk)

    def damaged(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self.folder} is damaged: {how}. Use another copy, or an earlier save.")

    @contextmanager
    def interpreting(self) -> Iterator[None]:
        """A manifest that matches its checksum may still have been edited, and hold anything."""
        try:
            yield
        except (HotloopError, HotloopWarning):
            raise
        except ImplausibleError as error:
            raise self.damaged(str(error)) from None
        except (*_SIGNS_OF_EDITING, RuntimeError, MemoryError, OSError, safetensors.SafetensorError) as error:
            raise self.damaged(f"{MANIFEST} holds something unexpected ({error!r:.200})") from error

    def counts(self, values: Iterable[Any]) -> list[int]:
        counts = list(values)
        if not all(type(count) is int and 0 <= count < MAX_COUNT for count in counts):
            raise self.damaged(f"{MANIFEST} has {counts!r} where whole numbers belong")
        return counts

    def read_state(self, group: str, module: nn.Module) -> dict[str, Tensor]:
        """A module's state as it was saved. What it still has is read straight into its own tensors."""
        own, saved = module.state_dict(), self.manifest["groups"][group]["tensors"]
        kept = {name: now for name, now in current_names(module, saved).items() if now in own}
        require_same_layout(
            {now: own[now] for now in kept.values()}, {now: saved[name]["shape"] for name, now in kept.items()}
        )
        into = {name: own[now] for name, now in kept.items() if not name.endswith(EXTRA_STATE)}
        return self.read(group, into, spare_bytes=sum(tensor.nbytes for tensor in own.values()))

    def read(self, group: str, into: Mapping[str, Tensor] | None = None, spare_bytes: int = 0) -> dict[str, Tensor]:
        """A group's tensors. Those in `into` are filled in place, and `spare_bytes` more may go on the others."""
        stored = self.manifest["groups"][group]
        tensors = {name: tensor.zero_() for name, tensor in (into or {}).items()}
        loose = {n: (x["shape"], vars(torch)[x["dtype"]]) for n, x in stored["tensors"].items() if n not in tensors}
        on_disk = sum(map(self._bytes_on_disk, self.manifest["groups"]))
        limit = SPARE_LOOSE_BYTES + spare_bytes + LOOSE_BYTES_PER_BYTE * on_disk
        if sum(math.prod(self.counts(shape)) * dtype.itemsize for shape, dtype in loose.values()) > limit:
            raise self.damaged(f"its {group} declares more than the {limit:,} bytes that its size allows")
        tensors |= {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in loose.items()}
        for file, checksum in stored["files"].items():
            for key, piece in self._read_file(file, checksum).items():
                name, _, start = key.rpartition("@")
                torch.atleast_1d(tensors[name])[int(start) : int(start) + len(piece)].copy_(piece)
        return tensors

    def _bytes_on_disk(self, group: str) -> int:
        return sum(self._path_of(name).stat().st_size for name in self.manifest["groups"][group]["files"])

    def _path_of(self, name: str) -> Path:
        if not _OWN_FILE.fullmatch(name):
            raise self.damaged(f"it names the foreign file {name!r}")
        if not (self.folder / name).is_file():  # a pipe or a device would never end
            raise self.damaged(f"{name} is missing")
        return self.folder / name

    def _read_file(self, name: str, checksum: int) -> dict[str, Tensor]:
        try:
            data = self._path_of(name).read_bytes()
        except OSError as error:
            raise self.damaged(f"{name} cannot be read ({error.strerror})") from None
        if zlib.crc32(data) != checksum:
            raise self.damaged(f"{name} does not match its checksum")
        return safetensors.torch.load(data)


def _write_group(folder: Path, stem: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    files: dict[str, int] = {}
    for part in _parts(tensors):
        name, data = f"{stem}-{len(files)}.safetensors", safetensors.torch.save(part)
        _write_file(folder / name, data)
        files[name] = zlib.crc32(data)
    entries = {n: {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")} for n, x in tensors.items()}
    return {"tensors": entries, "files": files}


def _parts(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Runs of rows, keyed `name@first row`. A run of zero bytes, such as a replay's unused end, is left out."""
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        rows = torch.atleast_1d(tensor.detach())
        step = max(1, PART_BYTES * len(rows) // max(1, rows.nbytes))
        for start in range(0, len(rows), step):
            piece = rows[start : start + step].to("cpu", memory_format=torch.contiguous_format, copy=True)
            if not piece.view(-1).view(torch.uint8).numpy().any():
                continue
            if part and size + piece.nbytes > PART_BYTES:
                yield part
                part, size = {}, 0
            part[f"{name}@{start}"] = piece
            size += piece.nbytes
    if part:
        yield part


def _write_file(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_own_files(folder: Path, unwanted: Callable[[str], bool]) -> None:
    for file in folder.glob("*-*-*.*"):
        if _OWN_FILE.fullmatch(file.name) and unwanted(file.name):
            file.unlink(missing_ok=True)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _plain_number(value: Any) -> Any:
    return value.item()  # a NumPy number given as a setting
