"""Settings. Each is declared once, as a dataclass field: its type carries its range, and its docstring its meaning.

Python, the command line and config files all check a value against that one declaration.
"""

import difflib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar, Union, cast, get_args, get_origin

from hotloop.errors import SettingError, UnknownSettingError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Dataclass = TypeVar("Dataclass", bound="DataclassInstance")
Class = TypeVar("Class", bound=type)

FEW_ENVS = 16  # up to here, no default follows the number of environments
# What Stable-Baselines3 calls a setting, and what hotloop does.
NAMES_ELSEWHERE = {
    "learning_rate": "lr",
    "net_arch": "hidden",
    "buffer_size": "capacity",
    "train_freq": "updates_per_step",
    "gradient_steps": "updates_per_step",
    "target_update_interval": "target_interval",
    "exploration_fraction": "epsilon_fraction",
    "exploration_final_eps": "epsilon_end",
    "n_epochs": "epochs",
    "tau": "target_tau",
    "clip_range": "clip",
    "clip_range_vf": "value_clip",
    "ent_coef": "entropy_bonus",
    "vf_coef": "value_weight",
}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name", Path: "a path"}


@dataclass(frozen=True)
class Range:
    """The allowed range of a number, or of a tuple's length. With `above`, `least` itself is excluded."""

    least: float
    most: float = math.inf
    above: bool = False

    def holds(self, value: Any) -> bool:
        size = len(value) if isinstance(value, tuple | list) else value
        return (self.least < size if self.above else self.least <= size) and size <= self.most

    def __str__(self) -> str:
        if self.most < math.inf:
            return f"from {self.least} to {self.most:,}"
        return f"above {self.least}" if self.above else f"of at least {self.least}"


WholeNumber: TypeAlias = Annotated[int, Range(0)]
Count: TypeAlias = Annotated[int, Range(1)]
NonNegative: TypeAlias = Annotated[float, Range(0)]
Positive: TypeAlias = Annotated[float, Range(0, above=True)]
Fraction: TypeAlias = Annotated[float, Range(0, 1)]
AnyNumber: TypeAlias = Annotated[float, "a number"]  # infinity too, for a setting whose range is unknown
Schedule: TypeAlias = Callable[[float], float]  # from a run's progress, which goes from 0 to 1
Rate: TypeAlias = NonNegative | Schedule
# A string takes the place of the description that would be put together from the type.
Widths: TypeAlias = Annotated[tuple[Count, ...], "a list or a tuple of layer widths, such as (64, 64)"]
Keys: TypeAlias = Annotated[tuple[str, ...], Range(1), "a list or a tuple of observation keys, such as ('state',)"]
InfoKeys: TypeAlias = Annotated[tuple[str, ...], "a list or a tuple of keys of info, such as ('distance',)"]


class Checked:
    """The base of a dataclass whose fields are checked against their declarations."""

    def __post_init__(self) -> None:
        for name, hint in declarations(self.__class__).items():
            require_valid(name, getattr(self, name), hint)

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds the defaults on its class, and so still knows that they were not given."""
        return {name: x for name, x in vars(self).items() if not isinstance(x, DefaultCount | DefaultNumber)}


def declarations(cls: type) -> dict[str, Any]:
    """The type of each field that hotloop declares. A user's subclass may add others, which are not checked."""
    names = {field.name for field in fields(cls)}
    ours = (base for base in reversed(cls.__mro__) if base.__module__.startswith("hotloop."))
    return {name: hint for base in ours for name, hint in inspect.get_annotations(base).items() if name in names}


def alternatives(hint: Any) -> tuple[Any, ...]:
    if get_origin(hint) is Annotated and get_origin(get_args(hint)[0]) in (Union, UnionType):
        hint = get_args(hint)[0]  # as when the command line marks a whole setting as positional
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def plain_type(hint: Any) -> Any:
    """The type without its annotations, such as its range."""
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def takes_code(hint: Any) -> bool:
    """Whether the setting can only be a function, which no file or flag can give."""
    return all(get_origin(kind) is Callable for kind in alternatives(hint) if kind is not NoneType)


def without_code(hint: Any) -> Any:
    """The alternatives that a file or a flag can give, if there are any."""
    plain = [kind for kind in alternatives(hint) if get_origin(kind) is not Callable]
    return hint if takes_code(hint) or len(plain) == len(alternatives(hint)) else any_of(plain)


def any_of(kinds: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, kinds)


def fits(value: object, hint: Any) -> bool:
    return any(_fits(value, kind) for kind in alternatives(hint))


def require_valid(name: str, value: object, hint: Any) -> None:
    if not fits(value, hint):
        wanted = " or ".join(_described(kind) for kind in alternatives(hint) if kind is not NoneType)
        raise SettingError(f"{name} must be {wanted}, not {value!r:.80}.")


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind == AnyNumber:
        return isinstance(value, Real) and not isinstance(value, bool)
    if origin is Annotated:
        return _fits(value, arguments[0]) and all(x.holds(value) for x in arguments if isinstance(x, Range))
    if origin is Literal:
        return isinstance(value, str | int) and value in arguments
    if origin is tuple:
        return isinstance(value, tuple | list) and all(_fits(part, arguments[0]) for part in value)
    if origin is Callable:
        return callable(value)
    if kind is bool:
        return isinstance(value, bool) or (getattr(value, "ndim", 0) == 0 and value in (True, False))
    if kind is int:
        return isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) < 2**64
    if kind is float:
        return isinstance(value, Real) and abs(cast(float, value)) < math.inf
    return is_name(value) if kind is str else isinstance(value, kind)


def is_name(value: object) -> bool:
    return isinstance(value, str) and value != "" and "\0" not in value


def _described(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return arguments[-1] if isinstance(arguments[-1], str) else f"{_described(arguments[0])} {arguments[-1]}"
    if origin is Literal:
        return f"one of {arguments}"
    if origin is tuple:
        return f"a list, each item {_described(arguments[0])}"
    return "a function" if origin is Callable else _WORDS.get(kind) or f"an hl.{kind.__name__}"


def require_count(least: int, most: float = math.inf, /, **arguments: object) -> None:
    """This and the next few check a function's arguments, which are named by keyword so that the error can too."""
    _require_each(arguments, int, Range(least, most))


def require_number(least: float, most: float = math.inf, /, **arguments: object) -> None:
    _require_each(arguments, float, Range(least, most))


def require_positive(**arguments: object) -> None:
    _require_each(arguments, float, Range(0, above=True))


def require_flag(**arguments: object) -> None:
    for name, value in arguments.items():
        require_valid(name, value, bool)


def require_widths(**arguments: object) -> None:
    for name, value in arguments.items():
        require_valid(name, value, Widths)


def require_keys(**arguments: object) -> None:
    for name, value in arguments.items():
        require_valid(name, value, Keys)


def require_choice(choices: tuple[str, ...], /, **arguments: object) -> None:
    for name, value in arguments.items():
        if value not in choices:
            raise SettingError(f"{name} must be one of {choices}, not {value!r}.")


def _require_each(arguments: dict[str, object], kind: type, allowed: Range) -> None:
    for name, value in arguments.items():
        if not (_fits(value, kind) and allowed.holds(value)):
            raise SettingError(f"{name} must be {_WORDS[kind]} {allowed}, not {value!r:.80}.")


def given(**arguments: object) -> dict[str, Any]:
    """The optional arguments that have a value."""
    return {name: value for name, value in arguments.items() if value is not None}


def unknown_name(name: str, known: Iterable[str], owner: str) -> SettingError:
    nearest = difflib.get_close_matches(name, known := list(known), 1, 0.5)
    initials = "".join(word[:1] for word in name.split("_"))
    meant = [other for other in (NAMES_ELSEWHERE.get(name), initials, *nearest) if other in known]
    remedy = f"Did you mean {meant[0]!r}?" if meant else f"It has {', '.join(known)}."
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


class DefaultCount(int):
    """A default that other settings or the run may change. It reads as its number, but shows that none was given."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)  # `dataclasses.asdict` then gives numbers that YAML and `torch.load` accept


class DefaultNumber(float):
    """The same for a setting that need not be whole."""

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


def is_given(value: object) -> bool:
    return value is not None and not isinstance(value, DefaultCount | DefaultNumber)


def fill_defaults(settings: Dataclass, defaults: dict[str, Any]) -> Dataclass:
    """A copy of a dataclass in which each setting that was not given takes its entry in `defaults`, if it has one."""
    wanted = {name: value for name, value in defaults.items() if not is_given(getattr(settings, name))}
    return replace(settings, **wanted) if wanted else settings
