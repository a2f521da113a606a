"""The fields of a user's own algorithm, in the few types that flags and files have.

A user may declare anything, so a list becomes a tuple, an enum its names, and a path text, and they are turned back
when the algorithm is built. A field of any other type counts as code, and keeps its default.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from enum import Enum
from numbers import Real
from pathlib import Path, PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from hotloop.io.paths import user_path
from hotloop.settings import AnyNumber, Range, any_of, declarations

CODE = Callable[..., Any]
_SCALARS: dict[Any, Any] = {NoneType: NoneType, bool: bool, int: int, float: AnyNumber, str: str, Path: str}
_SEQUENCES = (tuple, list, Sequence, MutableSequence, Iterable)


def fields_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    """Those that the constructor takes, of a class or an object. Only a dataclass has any."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name: field for field in fields if field.init}


def values_of(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in fields_of(settings)}


def default_of(field: dataclasses.Field[Any]) -> Any:
    """`dataclasses.MISSING` if it has none."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def own_fields(kind: type) -> dict[str, dataclasses.Field[Any]]:
    """Those that hotloop does not declare."""
    ours = declarations(kind) if dataclasses.is_dataclass(kind) else {}
    return {name: field for name, field in fields_of(kind).items() if name not in ours}


@functools.cache
def setting_types(kind: type) -> dict[str, Any]:
    """What `declarations` gives, and the same for the user's own fields."""
    own = {name: _hint(_declared_kinds(kind, name), default_of(field)) for name, field in own_fields(kind).items()}
    return (declarations(kind) if dataclasses.is_dataclass(kind) else {}) | own


def as_plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(as_plain, value))
    return value.name if isinstance(value, Enum) else str(value) if isinstance(value, PurePath) else value


def is_plain(value: Any) -> bool:
    """Whether a file can hold it, once it has passed through `as_plain`."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | Real | np.bool_ | Enum | PurePath)


def as_declared(kind: type, name: str, value: Any) -> Any:
    """From a plain value back to the type of the field `name`."""
    return _converted(value, _declared_kinds(kind, name)) if name in own_fields(kind) else value


def _converted(value: Any, kinds: list[Any]) -> Any:
    for kind in kinds:
        if isinstance(value, tuple | list) and (container := get_origin(kind) or kind) in _SEQUENCES:
            parts = [_converted(part, _kinds_in(get_args(kind)[0]) if get_args(kind) else []) for part in value]
            return parts if container in (list, MutableSequence) else tuple(parts)
        if isinstance(value, str) and _is_enum(kind) and value in kind.__members__:
            return kind[value]
    return user_path(value) if isinstance(value, str) and Path in kinds and str not in kinds else value


@functools.cache
def _declared_kinds(kind: type, name: str) -> list[Any]:
    """The alternatives of a field's type. Where that says nothing, or cannot be looked up, its default tells."""
    field = fields_of(kind)[name]
    owner = next((base for base in kind.__mro__ if name in inspect.get_annotations(base)), kind)
    module = vars(sys.modules[owner.__module__]) if owner.__module__ in sys.modules else {}
    try:  # each by itself, since another field's type may be imported only for type checkers
        alone = SimpleNamespace(__annotations__={name: field.type})
        declared = get_type_hints(alone, module, dict(vars(owner)) | module)[name]
    except (NameError, AttributeError, TypeError, SyntaxError):
        declared = CODE if field.default is None else Any
    if declared not in (Any, object):
        return _kinds_in(declared)
    default = default_of(field)
    return [int, float, str, NoneType] if default is None or default is dataclasses.MISSING else [_type_of(default)]


def _kinds_in(hint: Any) -> list[Any]:
    return list(get_args(hint)) if get_origin(hint) in (Union, UnionType) else [hint]


def _type_of(value: Any) -> Any:
    return Path if isinstance(value, Path) else float if isinstance(value, float) else type(value)


def _hint(kinds: list[Any], default: Any) -> Any:
    """As Python does, it allows a default that the declaration does not, as in `lr: float = None`."""
    hints = [_sequence_hint(kind, default) or _scalar_hint(kind) or CODE for kind in kinds]
    if default is None or (type(default) is float and kinds == [int]):
        hints.append(_SCALARS[type(default)])
    return any_of([*hints, NoneType] if set(hints) == {CODE} else hints)


def _scalar_hint(kind: Any) -> Any:
    if _is_enum(kind):
        return Literal[tuple(kind.__members__)]
    if get_origin(kind) is Literal and all(isinstance(value, str | int | None) for value in get_args(kind)):
        values = tuple(value for value in get_args(kind) if value is not None)
        return any_of([Literal[values], *[NoneType] * (None in get_args(kind))])
    return next((hint for scalar, hint in _SCALARS.items() if kind is scalar), None)


def _sequence_hint(kind: Any, default: Any) -> Any:
    """For a sequence whose items are scalars of one type."""
    if (get_origin(kind) or kind) not in _SEQUENCES:
        return None
    items = [item for item in get_args(kind) if item is not Ellipsis]
    if not items and isinstance(default, tuple | list):
        items = [float if any(isinstance(x, float) for x in default) else _type_of(x) for x in default[:1]]
    if not items or any(item != items[0] for item in items) or (item := _scalar_hint(items[0])) is None:
        return None
    hint: Any = tuple[item, ...]  # type: ignore[valid-type]
    # `tuple[int]` is mostly meant to have any length.
    return Annotated[hint, Range(len(items), len(items)), f"a list of {len(items)} values"] if items[1:] else hint


def _is_enum(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Enum)
