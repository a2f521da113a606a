"""zarr stores, in a folder or a zip archive. An array's codecs are checked before the zarr package sees them."""

import json
import math
import zipfile
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from hotloop.data.checks import DAMAGED, parsing, require_downloaded
from hotloop.data.sources import Budget, Declared, Source
from hotloop.errors import DatasetError
from hotloop.system.extras import import_extra

_GROUP_FILES, _ARRAY_FILES = (".zgroup", "zarr.json"), (".zarray", "zarr.json")
_MAX_METADATA_BYTES = 2**20
# These only turn bytes into numbers. Others, such as pickle, run code, or come from whichever package claims the name.
_CODECS = {
    *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle", "delta", "bitround", "quantize"),
    *("fixedscaleoffset", "crc32", "crc32c", "adler32", "fletcher32", "bytes", "transpose", "sharding_indexed"),
}


def is_zarr(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in (*_GROUP_FILES, ".zarray"))
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(PurePosixPath(name).name in _GROUP_FILES for name in archive.namelist())


class ZarrSource(Source):
    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self.path, self.root = path.absolute(), ""
        with parsing("The zarr store"):
            if path.is_dir():
                files = (file for file in path.rglob("*") if file.is_file())
                self.sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}
            else:
                self.sizes = {member.filename: member.file_size for member in self._archive.infolist()}
                top = min((name for name in self.sizes if PurePosixPath(name).name in _GROUP_FILES), key=len)
                self.root = top.removesuffix(PurePosixPath(top).name)  # a zipped folder has its own name in front
            disk_bytes = sum(self.sizes.values()) if path.is_dir() else path.stat().st_size
        self.arrays: dict[str, ZarrArray] = {}
        for file in sorted(self.sizes):
            name, _, kind = file.removeprefix(self.root).rpartition("/")
            if file.startswith(self.root) and kind in _ARRAY_FILES:
                with parsing(f"'{file}'"):
                    record = self._record(file)
                    if record.get("node_type", "array") == "array":
                        self.arrays[name] = ZarrArray(self, name, record, version=2 if kind == ".zarray" else 3)
        super().__init__({name: array.declared for name, array in self.arrays.items()}, Budget(disk_bytes, max_bytes))

    def read(self, name: str) -> np.ndarray:
        return self.arrays[name].read(...)

    def open_file(self, name: str) -> Any:
        return (self.path / name).open("rb") if self.path.is_dir() else self._archive.open(name)

    @cached_property
    def store(self) -> Any:
        storage = import_extra("zarr.storage", "robot", "A zarr store")
        if self.path.is_dir():
            return storage.LocalStore(self.path, read_only=True)
        return storage.ZipStore(self.path, mode="r")

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def _record(self, file: str) -> dict[str, Any]:
        if self.sizes[file] > _MAX_METADATA_BYTES:
            raise DatasetError(f"'{file}' is larger than the limit of {_MAX_METADATA_BYTES:,} bytes. {DAMAGED}")
        with self.open_file(file) as stream:
            require_downloaded(f"'{file}'", text := stream.read())
        return json.loads(text)


class ZarrArray:
    def __init__(self, source: ZarrSource, name: str, record: dict[str, Any], version: int) -> None:
        self.source, self.name, self.version = source, name, version
        shape = tuple(int(n) for n in record["shape"])
        if version == 2:
            self.chunks, kind = record["chunks"], record["dtype"]
            codecs = [codec["id"] for codec in (record["compressor"], *(record.get("filters") or ())) if codec]
        else:
            self.chunks, kind = record["chunk_grid"]["configuration"]["chunk_shape"], record["data_type"]
            codecs = list(_codec_names(record["codecs"]))
        dtype, refusal = _number_type(kind), None
        if unknown := [codec for codec in codecs if codec.removeprefix("numcodecs.") not in _CODECS]:
            refusal = f"uses the codec {unknown[0]!r}, which is never run. Write it again with blosc or zstd."
        elif dtype is None:
            refusal = f"holds {kind} values. Store it as an array of ordinary numbers."
        self.declared = Declared(shape, np.dtype(bool) if dtype is None else dtype, refusal)

    def read(self, rows: Any) -> np.ndarray:
        try:
            with parsing(f"'{self.name}'"):
                return np.asarray(self._opened[rows])
        except DatasetError:
            for file in filter(self.source.sizes.__contains__, self.chunk_files()):
                with parsing(f"'{file}'"), self.source.open_file(file) as stream:
                    require_downloaded(f"'{file}'", stream.read(64))
            raise

    def chunk_files(self) -> Iterator[str]:
        counts = [-(-size // chunk) for size, chunk in zip(self.declared.shape, self.chunks, strict=True)]
        keys = map(self._opened.metadata.encode_chunk_key, product(*map(range, counts)))
        return (f"{self.source.root}{self.name}/{key}" for key in keys)

    def first_missing_chunk(self) -> str | None:
        """zarr fills in such a chunk without a word, as it leaves out those that hold only the fill value."""
        with parsing(f"'{self.name}'"):
            return next((file for file in self.chunk_files() if file not in self.source.sizes), None)

    @cached_property
    def _opened(self) -> Any:
        if self.declared.refusal:
            raise DatasetError(f"'{self.name}' {self.declared.refusal}")
        self.source.budget.require_room(math.prod(self.chunks) * self.declared.dtype.itemsize, self.name)
        zarr = import_extra("zarr", "robot", "A zarr store")
        return zarr.open_array(self.source.store, path=self.source.root + self.name, mode="r", zarr_format=self.version)


def _codec_names(codecs: list[Any]) -> Iterator[str]:
    for codec in codecs:
        yield codec if isinstance(codec, str) else codec["name"]
        settings = {} if isinstance(codec, str) else codec.get("configuration", {})
        yield from _codec_names([*settings.get("codecs", ()), *settings.get("index_codecs", ())])
        if "id" in settings:  # numcodecs goes by this, whatever the name
            yield settings["id"]


def _number_type(kind: object) -> np.dtype | None:
    try:
        return np.dtype(kind) if isinstance(kind, str) and np.dtype(kind).kind in "biuf" else None
    except TypeError:
        return None
