"""Reading a config file or a run's record as plain data."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from hotloop.errors import SettingError

Table: TypeAlias = dict[str, Any]  # of TOML's own values, in which "None" stands for None

MAX_BYTES = 32 * 1024
MAX_LINE = 2_000  # a dotted key takes the parser a time that grows with the square of its length
MAX_DEPTH = 16


def read_toml(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            return parse_toml(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}. Give a TOML file.") from None


def parse_toml(data: bytes, path: Path) -> Table:
    """`path` is the file that an error names."""
    if len(data) > MAX_BYTES or any(len(line) > MAX_LINE for line in data.split(b"\n")):
        raise SettingError(
            f"{path}: A config file may have {MAX_BYTES:,} bytes, and {MAX_LINE:,} on a line. Shorten it."
        )
    try:
        table = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeError:
        raise SettingError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        remedy = "Put a path with backslashes in single quotes." if b"\\" in data else "Correct that line."
        raise SettingError(f"{path} is not TOML: {error}. {remedy}") from None
    if _is_deeper_than(MAX_DEPTH, table):
        raise SettingError(f"{path}: Tables and lists may be nested {MAX_DEPTH} deep. Flatten them.")
    return table


def dotted_items(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Its values, with those of a table inside it under names such as `hindsight.share`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", part) for inner, part in dotted_items(value))
        else:
            yield key, value


def _is_deeper_than(depth: int, value: Any) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(depth - 1, part) for part in parts)
