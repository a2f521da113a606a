"""Choosing, cutting, joining and renaming the parts of a Dict observation."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from hotloop.data.checks import listing
from hotloop.errors import DatasetError, SettingError
from hotloop.settings import require_keys
from hotloop.trees import Tree

ObsKeys: TypeAlias = Sequence[str] | Mapping[str, str | Sequence[str]]
_SLICED = re.compile(r"(.+)\[\s*(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*\]")


class KeyChoice(NamedTuple):
    """`obs_keys`, checked. Each new key has one entry or more, such as `state` or `state[:2]`."""

    entries: dict[str, tuple[str, ...]]
    is_renaming: bool

    @classmethod
    def of(cls, obs_keys: ObsKeys) -> "KeyChoice":
        if not isinstance(obs_keys, Mapping):
            require_keys(obs_keys=obs_keys)
            return cls({key: (key,) for key in obs_keys}, is_renaming=False)
        entries = {name: (x,) if isinstance(x, str) else x for name, x in obs_keys.items()}
        are_lists = all(isinstance(x, Sequence) and x for x in entries.values())
        if not (entries and are_lists and all(isinstance(x, str) for k, row in entries.items() for x in (k, *row))):
            raise SettingError(
                "obs_keys must give each new name one of the file's keys, or a list of them, as in "
                f"{{'pixels': 'img', 'agent_pos': 'state[:2]'}}, not {obs_keys!r:.80}."
            )
        return cls({name: tuple(row) for name, row in entries.items()}, is_renaming=True)

    def stored_keys(self, available: Collection[str]) -> tuple[str, ...]:
        """Those of the file that must be read."""
        return tuple(dict.fromkeys(_parsed(entry, available)[0] for row in self.entries.values() for entry in row))

    def is_plain(self, available: Collection[str]) -> bool:
        """Whether each part stays as the file describes it."""
        return not self.is_renaming and all(name in available for name in self.entries)

    def arranged(self, obs: dict[str, Tree]) -> dict[str, Tree]:
        return {name: _joined(name, [_part(entry, obs) for entry in row]) for name, row in self.entries.items()}


def require_present(keys: Sequence[str], available: Collection[str]) -> None:
    if missing := [key for key in keys if key not in available]:
        raise DatasetError(
            f"Its observations lack the keys {missing}. Choose obs_keys from {listing(available, 50)}. "
            "A dict renames them, as in obs_keys={'new name': 'key'}."
        )


def _parsed(entry: str, available: Collection[str]) -> tuple[str, slice | None]:
    if entry in available or not (match := _SLICED.fullmatch(entry)):
        return entry, None
    return match[1], slice(*(end and int(end) for end in match.groups()[1:]))


def _part(entry: str, obs: dict[str, Tree]) -> Tree:
    key, cut = _parsed(entry, obs)
    if cut is None:
        return obs[key]
    if not isinstance(rows := obs[key], np.ndarray) or rows.ndim != 2:
        raise DatasetError(f"'{key}' is not a vector, so '{entry}' cannot cut it. Use map_observations.")
    size = rows.shape[1]
    if not range(size)[cut] or any(end is not None and abs(end) > size for end in (cut.start, cut.stop)):
        raise DatasetError(f"'{entry}' does not lie within the {size} values of '{key}'. Choose a range that does.")
    return rows[:, cut]


def _joined(name: str, parts: list[Tree]) -> Tree:
    if len(parts) == 1:
        return parts[0]
    if not all(isinstance(part, np.ndarray) and part.ndim < 4 for part in parts):
        raise DatasetError(f"Only vectors can be joined into '{name}'. Give each image or group a name of its own.")
    return np.column_stack([part.reshape(len(part), -1) for part in parts])
