"""Values and names as they are shown."""

import json
from typing import Any


def value_text(value: Any) -> str:
    """A value from a TOML file, as it would be typed after --vary. Equal numbers give the same text."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list) and value and all(isinstance(part, int | float) for part in value):
        return ",".join(map(value_text, value))
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def number_text(number: float) -> str:
    """A score, with three digits or more."""
    return f"{number:.1f}" if 10 <= abs(number) < 1e7 else f"{number:#.3g}"


def printable(text: str) -> str:
    """On one line. A character that would not show, or that a terminal would obey, is spelt out as in Python."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
