"""The folder that a checkpoint or a policy is saved in: a JSON manifest, and tensors in safetensors files.

A save writes its files under new names and then replaces the manifest, which is one atomic step.
"""

import functools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hotloop.errors import CheckpointError, HotloopError, HotloopWarning
from hotloop.graphs.state import EXTRA_STATE, require_same_layout
from hotloop.io.disk import cause_and_remedy, sync_folder, warn_of_no_sync, write_synced
from hotloop.io.held_files import HeldFiles
from hotloop.io.layout import LFS_POINTER, MANIFEST, SAVED_FILE, lfs_pointer, saved_folder
from hotloop.io.limits import ImplausibleError, require_plausible
from hotloop.io.migrations import VERSION, upgrade_manifest
from hotloop.io.paths import PathLike, real_path, user_path
from hotloop.io.stamps import call_off, draft_of, new_stamp, remove_dead_files, stamped_files
from hotloop.module import current_names
from hotloop.system.devices import free_bytes
from hotloop.system.ranks import ALONE, Ranks

FORMAT = "hotloop"
PART_BYTES = 64 * 2**20  # tensors pass through memory in parts of this size, so a replay is never held twice
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_COUNT = 2**62
_SIGNS_OF_EDITING = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError)


def write_archive(
    path: PathLike, content: dict[str, Any], groups: Mapping[str, Mapping[str, Tensor]], ranks: Ranks = ALONE
) -> None:
    """Replace the archive at `path`. If this fails or is killed, the old one stays whole.

    Each rank writes its own groups, and the first then writes its `content`. A save that finishes calls off those
    that began before it, which then return as if they had been first.
    """
    folder, stamp, leads = real_path(path), ranks.gather(new_stamp())[0], ranks.index == 0

    def on_every_rank(step: Callable[[], Any]) -> list[Any]:
        try:
            result = step()
        except (OSError, CheckpointError) as error:
            result = cause_and_remedy(error) if isinstance(error, OSError) else str(error)
        results = ranks.gather(result)
        if problems := [result for result in results if isinstance(result, str)]:
            raise CheckpointError(f"Cannot save to {user_path(path)}: {problems[0]} This has harmed no earlier save.")
        return results

    def begin() -> list[str]:
        _require_storable(groups)
        folder.mkdir(parents=True, exist_ok=True)
        earlier = list(set(stamped_files(folder).values()))
        if leads:
            draft_of(folder, stamp).touch()
        return earlier

    def write_groups() -> dict[str, Any]:
        return {name: _write_group(folder, name, stamp, tensors) for name, tensors in groups.items()}

    def finish() -> bool:
        if not leads or not _write_manifest(folder, stamp, content | {"groups": stored}):
            return True
        is_synced = sync_folder(folder)
        call_off(folder, earlier)
        remove_dead_files(folder)
        return is_synced

    try:
        earlier = on_every_rank(begin)[0]
        stored = {name: group for part in on_every_rank(write_groups) for name, group in part.items()}
        is_synced = on_every_rank(finish)[ranks.index]
    finally:
        call_off(folder, [stamp])
        remove_dead_files(folder, only=stamp)
    if not is_synced:
        warn_of_no_sync(user_path(path).absolute().parent)


def _write_manifest(folder: Path, stamp: str, content: dict[str, Any]) -> bool:
    """False if a later save has finished already."""
    content, draft = json.loads(json.dumps(content, default=_plain_number)), draft_of(folder, stamp)
    manifest = {"format": FORMAT, "version": VERSION, "crc32": _checksum(content), **content}
    if len(data := json.dumps(manifest, indent=1).encode()) > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"Its {MANIFEST} would pass {MAX_MANIFEST_BYTES:,} bytes. Keep an environment's state in arrays, not lists."
        )
    has_all = all((folder / file).exists() for group in content["groups"].values() for file in group["files"])
    try:
        write_synced(draft, data, "r+b")  # which does not bring back a draft that was removed
        if not has_all:
            raise CheckpointError("Some of its files are not there. Give a folder that all ranks see, and leave it be.")
        sync_folder(folder)
        draft.replace(folder / MANIFEST)
    except OSError:
        if draft.exists() or not (folder / MANIFEST).exists():
            raise
        return False
    return True


class Archive:
    """An archive whose manifest has been read and checked. `manifest` is what was saved beside the tensors.

    It stays the save that it was when it was opened, whatever is saved to its folder afterwards.
    """

    def __init__(self, path: PathLike) -> None:
        self.folder = saved_folder(user_path(path))
        while True:
            self._text, self._files, self._sizes = self._read_manifest(), HeldFiles(), dict[str, int]()
            self.manifest, version = self._parsed(self._text)
            try:
                with self.interpreting():
                    for name in (name for group in self.manifest["groups"].values() for name in group["files"]):
                        self._hold(name)
                break
            except CheckpointError:
                if not self._was_replaced():
                    raise
        if "task" in self.manifest:
            with self.interpreting():
                upgrade_manifest(self.manifest, version)
                require_plausible(self.manifest, self._bytes_on_disk)

    def damaged(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} is damaged: {how}. If it is half copied, copy the whole folder again. "
            "Otherwise use another copy, or an earlier save."
        )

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
        return self.read(group, into)

    def read(self, group: str, into: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """A group's tensors. Those in `into` are filled in place, and the others must fit in the free memory."""
        stored = self.manifest["groups"][group]
        layouts = {n: (self.counts(x["shape"]), vars(torch)[x["dtype"]]) for n, x in stored["tensors"].items()}
        tensors = {name: tensor.zero_() for name, tensor in (into or {}).items()}
        loose = {name: layout for name, layout in layouts.items() if name not in tensors}
        needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in loose.values())
        if needed > PART_BYTES and needed > (free := free_bytes(torch.device("cpu"))):
            raise CheckpointError(
                f"Cannot load {self.folder}: its {group} declares {needed:,} bytes, and {free:,} are free. "
                "Free some memory, or ask for more."
            )
        tensors |= {name: _untouched_zeros(*layout) for name, layout in loose.items()}
        for file, checksum in stored["files"].items():
            for key, piece in self._read_file(file, checksum).items():
                name, _, start = key.rpartition("@")
                rows = torch.atleast_1d(tensors[name])[int(start) :]
                if name in loose and len(piece) != min(len(rows), _rows_in_a_part(tensors[name])):
                    raise self.damaged(f"its {group} declares another shape for {name} than {file} holds")
                rows[: len(piece)].copy_(piece)
        return tensors

    def _read_manifest(self) -> bytes:
        try:
            with (self.folder / MANIFEST).open("rb") as file:
                if file.seek(0, 2) > MAX_MANIFEST_BYTES:
                    raise self.damaged(f"{MANIFEST} is larger than {MAX_MANIFEST_BYTES:,} bytes")
                file.seek(0)
                return file.read()
        except OSError as error:
            raise self._unreadable(MANIFEST, error) from None

    def _parsed(self, text: bytes) -> tuple[dict[str, Any], int]:
        file = self.folder / MANIFEST
        if text.startswith(LFS_POINTER):
            raise CheckpointError(f"{file} {lfs_pointer(file)}")
        try:
            manifest = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"{MANIFEST} cannot be read: {error}") from None
        if not isinstance(manifest, dict) or manifest.pop("format", None) != FORMAT:
            raise CheckpointError(f"{file} was not written by hotloop. Give the folder that save() wrote.")
        version, checksum = manifest.pop("version", None), manifest.pop("crc32", None)
        if isinstance(version, int) and version > VERSION:
            raise CheckpointError(
                f"{self.folder} has format version {version}, and this hotloop reads up to {VERSION}. Upgrade hotloop."
            )
        if type(version) is not int or version < 1 or checksum != _checksum(manifest):
            raise CheckpointError(
                f"{self.folder} is damaged: {MANIFEST} does not match its checksum. If it was edited or rewritten, "
                "put the original back, and pass your changes when you load it. Otherwise use another copy."
            )
        return manifest, version

    def _hold(self, name: str) -> None:
        path = self.folder / name
        if not SAVED_FILE.fullmatch(name):
            raise self.damaged(f"it names the foreign file {name!r}")
        try:
            if not path.is_file():  # a pipe or a device would never end
                raise self.damaged(f"{name} is missing")
            self._files.hold(path)
            self._sizes[name] = path.stat().st_size
            if self._files.read(path, len(LFS_POINTER)) == LFS_POINTER:
                raise CheckpointError(f"{path} {lfs_pointer(path)}")
        except OSError as error:
            raise self._unreadable(name, error) from None

    def _was_replaced(self) -> bool:
        return self._read_manifest() != self._text

    def _bytes_on_disk(self, group: str) -> int:
        return sum(self._sizes[name] for name in self.manifest["groups"][group]["files"])

    def _read_file(self, name: str, checksum: int) -> dict[str, Tensor]:
        try:
            data = self._files.read(self.folder / name)
        except OSError as error:
            if self._was_replaced():  # NFS does not keep an open file that another machine removes
                raise CheckpointError(f"A newer save replaced {self.folder} while it was read. Load again.") from None
            raise self._unreadable(name, error) from None
        if zlib.crc32(data) != checksum:
            raise self.damaged(f"{name} does not match its checksum")
        return safetensors.torch.load(data)

    def _unreadable(self, name: str, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {self.folder / name}: {error.strerror}. Check its permissions and its disk."
        )


def _require_storable(groups: Mapping[str, Mapping[str, Tensor]]) -> None:
    for group, tensors in groups.items():
        for name, x in tensors.items():
            kind = type(x).__name__ if not isinstance(x, Tensor) else x.dtype if x.layout == torch.strided else x.layout
            if not isinstance(kind, torch.dtype) or not _is_storable(kind):
                raise CheckpointError(
                    f"Entry {name!r} of its {group} is a {kind}, which safetensors cannot hold. "
                    "Keep it as a dense tensor of a common type, such as float64 or int64."
                )


@functools.cache
def _is_storable(dtype: torch.dtype) -> bool:
    """Each version of safetensors has its own list of types, and writes some that it cannot read."""
    try:
        probe = torch.ones(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
        return safetensors.torch.load(safetensors.torch.save({"probe": probe}))["probe"].dtype == dtype
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
        return False


def _write_group(folder: Path, group: str, stamp: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    files: dict[str, int] = {}
    # The size of the policy's files vouches for the size of its networks, so those keep their zeros.
    for part in _parts(tensors, with_zeros=group == "policy"):
        name, data = f"{group}-{stamp}-{len(files)}.safetensors", safetensors.torch.save(part)
        _write_file(folder / name, data)
        files[name] = zlib.crc32(data)
    entries = {n: {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")} for n, x in tensors.items()}
    return {"tensors": entries, "files": files}


def _parts(tensors: Mapping[str, Tensor], with_zeros: bool) -> Iterator[dict[str, Tensor]]:
    """Runs of rows, keyed `name@first row`. A run of zero bytes, such as a replay's unused end, can be left out."""
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        rows, step = torch.atleast_1d(tensor.detach()), _rows_in_a_part(tensor)
        for start in range(0, len(rows) if rows.numel() else 0, step):
            piece = rows[start : start + step].to("cpu", memory_format=torch.contiguous_format, copy=True)
            if not with_zeros and not piece.view(-1).view(torch.uint8).numpy().any():
                continue
            if part and size + piece.nbytes > PART_BYTES:
                yield part
                part, size = {}, 0
            part[f"{name}@{start}"] = piece
            size += piece.nbytes
    if part:
        yield part


def _rows_in_a_part(tensor: Tensor) -> int:
    return max(1, PART_BYTES * len(torch.atleast_1d(tensor)) // max(1, tensor.nbytes))


def _untouched_zeros(shape: list[int], dtype: torch.dtype) -> Tensor:
    """NumPy's take no memory until they are written to, so a size that is merely declared costs nothing."""
    if (size := math.prod(shape) * dtype.itemsize) <= PART_BYTES:
        return torch.zeros(shape, dtype=dtype)
    return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape)


def _write_file(path: Path, data: bytes) -> None:
    write_synced(path, data)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _plain_number(value: Any) -> Any:
    number = value.item() if hasattr(value, "item") else value  # a NumPy number given as a setting
    if not isinstance(number, int | float):
        raise CheckpointError(f"JSON cannot hold {value!r:.80}. Make it an int or a float.")
    return number
