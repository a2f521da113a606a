"""Range checks for settings, named by keyword so that the error can name them too."""

import difflib
import functools
import inspect
import math
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

from hotloop.errors import SettingError, UnknownSettingError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = TypeVar("Settings", bound="DataclassInstance")
Class = TypeVar("Class", bound=type)

FEW_ENVS = 16  # up to here, no default follows the number of environments


class DefaultCount(int):
    """A setting's default for a few environments. It reads as that number, but shows that none was given."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)  # `dataclasses.asdict` then gives numbers that YAML and `torch.load` accept


class DefaultNumber(float):
    """The same for a setting that need not be whole."""

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


def is_given(value: object) -> bool:
    return value is not None and not isinstance(value, DefaultCount | DefaultNumber)


def unknown_name(name: str, known: Iterable[str], owner: str) -> SettingError:
    nearest = difflib.get_close_matches(name, known := list(known), 1, 0.5)
    initials = [other for other in known if other == "".join(word[:1] for word in name.split("_"))]  # learning_rate
    remedy = f"Did you mean {(initials + nearest)[0]!r}?" if initials + nearest else f"It has {', '.join(known)}."
    return UnknownSettingError(f"{owner} has no setting {name!r}. {remedy}")


def suggesting_names(cls: Class) -> Class:
    """Make a class answer a misspelt keyword with the nearest right one."""
    build = cls.__init__  # type: ignore[misc]
    known = list(inspect.signature(build).parameters)[1:]

    @functools.wraps(build)
    def checked(self: Any, *args: Any, **settings: Any) -> None:
        for name in settings.keys() - known:
            raise unknown_name(name, known, type(self).__name__)
        build(self, *args, **settings)

    cls.__init__ = checked  # type: ignore[misc]
    return cls


def require_count(least: int, most: float = math.inf, /, **settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise SettingError(f"{name} must be a whole number {_span(least, most)}, not {value!r}.")


def require_number(least: float, most: float = math.inf, /, **settings: object) -> None:
    for name, value in settings.items():
        if not (isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most):
            raise SettingError(f"{name} must be a number {_span(least, most)}, not {value!r}.")


def require_positive(**settings: object) -> None:
    for name, value in settings.items():
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise SettingError(f"{name} must be a number above 0, not {value!r}.")


def require_flag(**settings: object) -> None:
    for name, value in settings.items():
        if value not in (True, False):
            raise SettingError(f"{name} must be True or False, not {value!r}.")


def require_choice(choices: tuple[str, ...], /, **settings: object) -> None:
    for name, value in settings.items():
        if value not in choices:
            raise SettingError(f"{name} must be one of {choices}, not {value!r}.")


def require_widths(**settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, tuple | list) or not all(isinstance(w, Integral) and int(w) > 0 for w in value):
            raise SettingError(f"{name} must be a tuple of layer widths, such as (64, 64), not {value!r}.")


def require_keys(**settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, tuple | list) or not value or not all(isinstance(key, str) for key in value):
            raise SettingError(f"{name} must be a tuple of observation keys, such as ('state',), not {value!r}.")


def given(**settings: object) -> dict[str, Any]:
    """The optional settings that have a value."""
    return {name: value for name, value in settings.items() if value is not None}


def _span(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"


def fill_defaults(settings: Settings, defaults: dict[str, Any]) -> Settings:
    """A copy of a dataclass in which each setting that was not given takes its entry in `defaults`, if it has one."""
    wanted = {name: value for name, value in defaults.items() if not is_given(getattr(settings, name))}
    return replace(settings, **wanted)
