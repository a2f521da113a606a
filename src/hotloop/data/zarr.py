"""zarr stores, in a folder or a zip archive. An array's codecs are checked before the zarr package sees them."""

import json
import math
import zipfile
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from hotloop.data.checks import DAMAGED, blaming, numbers, parsing, require_downloaded
from hotloop.data.files import File, digest_of
from hotloop.data.sources import Budget, Declared, Source
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import Column, Cursor, Reading
from hotloop.system.extras import import_extra
from hotloop.trees import Tree

_GROUP_FILES, _ARRAY_FILES = (".zgroup", "zarr.json"), (".zarray", "zarr.json")
_MAX_METADATA_BYTES = 2**20
_ROWS_TO_JUDGE_BY = 4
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
                self.files = {x.name: x for x in (File.at(x, x.relative_to(path).as_posix()) for x in files)}
                self.sizes = {name: file.stamp[0] for name, file in self.files.items()}
            else:
                self.files = {"": File.at(path, path.name)}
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
        path = self.unchanged(name)
        return self._archive.open(name) if "" in self.files else path.open("rb")

    def unchanged(self, name: str) -> Path:
        """The file that holds `name`: its own, or the archive."""
        return (self.files.get("") or self.files[name]).unchanged()

    @cached_property
    def store(self) -> Any:
        storage = import_extra("zarr.storage", "robot", "A zarr store")
        if "" not in self.files:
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

    def chunk_files(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """Those that hold some of these rows."""
        shape = self.declared.shape if stop is None else (stop, *self.declared.shape[1:])
        counts = [-(-size // chunk) for size, chunk in zip(shape, self.chunks, strict=True)]
        first = start and start // self.chunks[0] * math.prod(counts[1:])
        for number in range(first, math.prod(counts)):
            key = self._opened.metadata.encode_chunk_key(tuple(map(int, np.unravel_index(number, counts))))
            yield f"{self.source.root}{self.name}/{key}"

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


class ZarrImages(Column):
    """Diffusion Policy keeps pixels as floats from 0 to 255. Those are given as bytes."""

    def __init__(self, array: ZarrArray) -> None:
        self.array, self.shape, self.dtype = array, array.declared.shape, array.declared.dtype.newbyteorder("=")
        rows = np.unique(np.linspace(0, self.shape[0] - 1, _ROWS_TO_JUDGE_BY).astype(int)).tolist()
        if self.dtype.kind == "f" and _are_pixels(np.stack([array.read(row) for row in rows])):
            self.dtype = np.dtype(np.uint8)

    def open(self, reading: Reading) -> Cursor:
        size, chunk = self.array.chunks[0], lru_cache(1)(self._chunk)

        def read(start: int, stop: int) -> np.ndarray:
            firsts = range(start - start % size, stop, size)
            return np.concatenate([chunk(first)[max(0, start - first) : stop - first] for first in firsts])

        return read

    def fingerprint(self) -> Tree:
        def digest(name: str) -> str:
            with parsing(f"'{name}'"), self.array.source.open_file(name) as stream:
                return digest_of(stream)

        return [digest(name) for name in self.array.chunk_files()]

    def _chunk(self, first: int) -> np.ndarray:
        stop = min(first + self.array.chunks[0], self.shape[0])
        for name in self.array.chunk_files(first, stop):
            self.array.source.unchanged(name)
        with blaming(str(self.array.source.path)):
            stored = numbers(f"{self.array.name}[{first}:{stop}]", self.array.read(slice(first, stop)))
            with np.errstate(invalid="ignore"):
                images = stored.astype(self.dtype, copy=False)
            if images is not stored and not np.array_equal(images, stored):
                raise DatasetError(
                    f"'{self.array.name}' holds whole numbers from 0 to 255, but others in rows {first:,} to {stop:,}. "
                    "Store all its images on one scale."
                )
        return images


def _are_pixels(images: np.ndarray) -> bool:
    return bool(1 < images.max() <= 255 and images.min() >= 0 and not (images % 1).any())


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
