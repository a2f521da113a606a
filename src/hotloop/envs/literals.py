"""The values of an environment's or a wrapper's arguments: as they are typed, and as TOML and JSON hold them.

Text is only ever parsed. Nothing in it is run.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from hotloop.errors import SettingError

PYTHON_OBJECT = "a Python object"  # stands in a record for what it cannot hold
MAX_TEXT = 1_500  # characters of one value, so that it fits on a line of a config file
_MAX_DEPTH = 8
_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
_LITERALS = "Write numbers, true, false, None, text in quotes, and lists, tuples and dicts of these."


def is_recordable(value: Any) -> bool:
    return _is_literal(value, _MAX_DEPTH) and len(json.dumps(repr(value))) <= MAX_TEXT


def without_numpy(value: Any) -> Any:
    """A NumPy number, as from a loop over `np.linspace`, becomes Python's own."""
    return value.item() if isinstance(value, np.number | np.bool_) else value


def to_record(value: Any) -> Any:
    """TOML and JSON have no tuples, no keys but text, and between them no None. Those are written as Python's text."""
    if isinstance(value, list):
        return [to_record(part) for part in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_record(part) for key, part in value.items()}
    is_mistakable = isinstance(value, str) and (value == PYTHON_OBJECT or from_record(value) != value)
    return repr(value) if is_mistakable or isinstance(value, tuple | dict | None) else value


def from_record(value: Any) -> Any:
    if isinstance(value, list):
        return [from_record(part) for part in value]
    if isinstance(value, dict):
        return {key: from_record(part) for key, part in value.items()}
    if isinstance(value, str) and (value == "None" or value.startswith(("(", "{", "'", '"'))):
        with suppress(ValueError):
            return literal(parsed(value))
    return value


def typed_arguments(words: Iterable[str], flag: str) -> dict[str, Any]:
    """From words such as `g=3.7`, as a record holds them."""
    arguments: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or not (name := name.strip().replace("-", "_")).isidentifier():
            raise SettingError(f"{flag} takes NAME=VALUE, as in g=3.7, with no spaces around the =, not {word!r:.80}.")
        if name in arguments:
            raise SettingError(f"{flag} gives {name} twice. Leave one out.")
        arguments[name] = typed_value(name, text)
    return arguments


def typed_value(name: str, text: str) -> Any:
    """As a record holds it. What is no literal is text, as 4x4 is, unless it begins like a literal."""
    with suppress(ValueError):
        return to_record(literal(parsed(text)))
    if not is_recordable(text):
        raise too_long(name)
    if text.lstrip().startswith(("(", "[", "{", "'", '"')):
        raise SettingError(
            f"Cannot read {name}={text:.80}. {_LITERALS} A shell drops quotes, so put others around the whole."
        )
    if re.search(r"[,;\s]\w+=", text):
        raise SettingError(
            f"{name}={text:.80} seems to be several arguments. Give each as a word of its own, as in a=1 b=2. "
            "If it is one text, put quotes around it."
        )
    return to_record(text)


def too_long(name: str) -> SettingError:
    return SettingError(
        f"{name} cannot be recorded. {_LITERALS} It may have {MAX_TEXT:,} characters, and be nested {_MAX_DEPTH} deep."
    )


def parsed(text: str) -> ast.expr:
    """Raises ValueError unless it is a short expression."""
    if len(text) > MAX_TEXT:
        raise ValueError("it is too long")
    try:
        with warnings.catch_warnings(action="ignore"):  # of a backslash, as in a path
            return _Words().visit(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(getattr(error, "msg", "it is nested too deeply")) from None


def literal(node: ast.expr) -> Any:
    """Raises ValueError for anything that would have to be looked up, called or computed."""
    with suppress(ValueError, TypeError):
        if is_recordable(value := ast.literal_eval(node)):
            return value
    raise ValueError(f"{ast.unparse(node):.60} is not a plain value. {_LITERALS}")


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _is_literal(value: Any, depth: int) -> bool:
    """By the exact type, since an enum or a named tuple would come back as something else."""
    if type(value) in (list, tuple, dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and len(parts) <= MAX_TEXT and all(_is_literal(part, depth - 1) for part in parts)
    return value is None or type(value) in (bool, float, str) or (type(value) is int and abs(value) < 2**64)
