"""A camera's frames as PNG or JPEG files inside Parquet tables, as Hugging Face's image feature keeps them."""

import io
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hotloop.data.arrow import import_arrow
from hotloop.data.checks import parsing
from hotloop.data.files import File
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import Column, Cursor, Reading
from hotloop.system.extras import import_extra
from hotloop.trees import Tree


class _RowGroup(NamedTuple):
    file: File
    number: int


class EmbeddedColumn(Column):
    """The column `key` of the files' rows, end to end."""

    def __init__(self, files: list[File], key: str) -> None:
        self.files, self.key, self.groups, sizes = files, key, list[_RowGroup](), [0]
        for file in files:
            with parsing(f"'{file.name}'"), _opened(file) as parquet:
                for number in range(parquet.num_row_groups):
                    self.groups.append(_RowGroup(file, number))
                    sizes.append(parquet.metadata.row_group(number).num_rows)
        self.starts = np.cumsum(sizes)
        first = self._image(0, self._encoded)
        self.shape, self.dtype = (int(self.starts[-1]), *first.shape), first.dtype

    def open(self, reading: Reading) -> Cursor:
        encoded = lru_cache(1)(self._encoded)
        return lambda start, stop: np.stack([self._image(row, encoded) for row in range(start, stop)])

    def fingerprint(self) -> Tree:
        return self.key, [file.digest() for file in self.files]

    def _encoded(self, group: _RowGroup) -> Any:
        with _opened(group.file) as parquet:
            return parquet.read_row_group(group.number, [self.key], use_threads=False).column(0)

    def _image(self, row: int, encoded: Any) -> np.ndarray:
        number = int(np.searchsorted(self.starts, row, "right")) - 1
        group, pillow = self.groups[number], import_extra("PIL.Image", "robot", "A dataset with embedded images")
        what = f"An image of '{self.key}' in {group.file.path}"
        with parsing(what):
            if (data := (encoded(group)[row - int(self.starts[number])].as_py() or {}).get("bytes")) is None:
                raise DatasetError(f"{what} is not embedded, but only named. Save the dataset again with its images.")
            with pillow.open(io.BytesIO(data), formats=["PNG", "JPEG"]) as image:
                pixels = np.array(image if image.mode in ("L", "I;16") else image.convert("RGB"))
        pixels = np.atleast_3d(pixels)
        if row and (pixels.shape, pixels.dtype) != (self.shape[1:], self.dtype):
            raise DatasetError(
                f"{what} is {pixels.dtype} of shape {pixels.shape}, and the first is {self.dtype} of shape "
                f"{self.shape[1:]}. Make them alike."
            )
        return pixels


def _opened(file: File) -> Any:
    return import_arrow("pyarrow.parquet").ParquetFile(file.unchanged())
