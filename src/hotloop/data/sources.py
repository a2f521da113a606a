"""Containers of named arrays, which are measured before they are read."""

import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop.data.checks import DAMAGED, as_arrays, listing, numbers, parsing
from hotloop.data.formats.unread import refuse_known_format
from hotloop.errors import DatasetError
from hotloop.system.devices import free_bytes
from hotloop.trees import Tree, tree_leaves, tree_map

MOST_EXPANSION = 2000  # times the size on disk; zip and gzip cannot pass 1,032
ALWAYS_ALLOWED = 64 * 2**20
COPIES = 2  # arrays are held twice while they are rearranged


class Budget:
    """How many bytes of arrays one dataset may unpack into."""

    def __init__(self, disk_bytes: int, max_bytes: int | None) -> None:
        self.spent = 0
        self.limit = max_bytes or max(ALWAYS_ALLOWED, MOST_EXPANSION * disk_bytes)
        self.reason = "max_bytes" if max_bytes else f"for {disk_bytes:,} bytes on disk"
        self.remedy = "If that size is right, raise max_bytes"
        if (room := free_bytes(torch.device("cpu")) // COPIES) < self.limit:
            self.limit, self.reason = room, "half the free memory"
            self.remedy = "Free some memory, read fewer obs_keys, or split the file"

    def spend(self, size: int, largest: str) -> None:
        self.spent += size
        self.require_room(self.spent, largest)

    def require_room(self, size: int, largest: str) -> None:
        if size > self.limit:
            raise DatasetError(
                f"It declares {size:,} bytes of arrays, such as '{largest}', and the limit is "
                f"{self.limit:,} ({self.reason}). {self.remedy}."
            )


class Declared(NamedTuple):
    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype(bool)
    refusal: str | None = None  # why it must not be read


class Source(ABC):
    """`keys` nests as the file's groups do, and its leaves are the arrays' full names."""

    def __init__(self, declared: dict[str, Declared], budget: Budget) -> None:
        self.declared, self.budget = declared, budget
        self.keys: dict[str, Any] = {}
        for name in declared:
            *groups, leaf = name.split("/")
            node = self.keys
            for group in groups:
                node = node.setdefault(group, {})
                if not isinstance(node, dict):
                    raise DatasetError(f"'{node}' is both an array and a group. {DAMAGED}")
            node[leaf] = name

    def has(self, *keys: str) -> bool:
        return all(key in self.keys for key in keys)

    def find(self, path: str) -> Tree:
        """The name of the array at `path`, or the tree of names in the group there."""
        node: Any = self.keys
        for key in path.split("/"):
            if isinstance(node, str) and (refusal := self.declared[node].refusal):
                raise DatasetError(f"'{node}' {refusal}")
            if not isinstance(node, dict) or key not in node:
                found = listing(node if isinstance(node, dict) else [])
                raise DatasetError(f"'{path}' is missing; beside it are {found}. The dataset is incomplete.")
            node = node[key]
        return node

    def among(self, *keys: str) -> dict[str, Tree]:
        """The names for those of `keys` that the top level has."""
        return {key: self.keys[key] for key in keys if key in self.keys}

    def load(self, names: Tree, opaque: Collection[str] = ()) -> Tree:
        """The tree with each name replaced by its array. All but the `opaque` must hold finite numbers."""
        sizes = {}
        for name in tree_leaves(names):
            shape, dtype, refusal = self.declared[name]
            if refusal:
                raise DatasetError(f"'{name}' {refusal}")
            sizes[name] = math.prod(max(1, n) for n in shape) * dtype.itemsize
        self.budget.spend(sum(sizes.values()), max(sizes, key=sizes.__getitem__, default=""))
        self.expect(tree_leaves(names))
        return tree_map(lambda name: self.read(name) if name in opaque else numbers(name, self.read(name)), names)

    @abstractmethod
    def read(self, name: str) -> np.ndarray: ...

    def attributes(self, group: str = "/") -> dict[str, str | int]:
        """The texts and whole numbers that are attached to a group, in a container that has such."""
        return {}

    def expect(self, names: list[str]) -> None:  # noqa: B027
        """These arrays are about to be read, in this order."""

    def close(self) -> None:  # noqa: B027
        """Release the file."""


def numbered(keys: Iterable[str], prefix: str) -> list[str]:
    """The keys that are `prefix` and a number, in the numbers' order. Files list them alphabetically."""
    found = [key for key in keys if key.startswith(prefix) and key.removeprefix(prefix).isdecimal()]
    return sorted(found, key=lambda key: (len(key), key))


class NpzSource(Source):
    def __init__(self, path: Path, budget: Budget) -> None:
        with parsing("The zip archive"):
            self.archive = zipfile.ZipFile(path)
            members = [member for member in self.archive.infolist() if member.filename.endswith(".npy")]
            if not members:
                refuse_known_format(self.archive.namelist())
                raise DatasetError(f"The zip archive holds no arrays, only {listing(self.archive.namelist())}.")
            super().__init__({member.filename.removesuffix(".npy"): self._header(member) for member in members}, budget)

    def _header(self, member: zipfile.ZipInfo) -> Declared:
        npy = np.lib.format
        with parsing(f"'{member.filename}'"), self.archive.open(member) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        pickled = "is pickled, and pickles are never read. Save it as an array of numbers."
        return Declared(shape, dtype, pickled if dtype.hasobject else None)

    def read(self, name: str) -> np.ndarray:
        with parsing(f"'{name}'"), self.archive.open(f"{name}.npy") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):  # the checksum is only compared at the member's end
                raise ValueError("it is longer than its header says")
        return array

    def close(self) -> None:
        self.archive.close()


class MemorySource(Source):
    """A dict of arrays under a format's own keys, as D4RL's and OGBench's loaders return."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.values = dict(_flattened(arrays))
        super().__init__(dict.fromkeys(self.values, Declared()), Budget(0, None))

    def read(self, name: str) -> np.ndarray:
        array = as_arrays(name, self.values[name])
        if not isinstance(array, np.ndarray):
            raise DatasetError(f"'{name}' is not an array. Give an array, or a dict of arrays.")
        return array


def _flattened(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in arrays.items():
        yield from _flattened(value, f"{prefix}{key}/") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
