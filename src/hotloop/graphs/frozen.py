"""Finding Python values that a recorded function has read, and that have changed since.

A graph or a compiled step goes on with the old value, so a schedule that is kept in a float does nothing. While the
function is recorded, this notes which code runs, and follows the names in that code to the values that they stand for.
Looking at those again costs microseconds.
"""

import dis
import functools
import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from hotloop.errors import warn

CALLS_BETWEEN_LOOKS = 512
_DEPTH, _MOST_ITEMS = 4, 64  # of a path to a value, and of a list or a dict on that path
_FOLLOWED = ("torch.nn.", "torch.optim.")
_IGNORED = {"torch", "numpy", "numba", "llvmlite", "triton", "sympy", *sys.stdlib_module_names}
_SET_BY_THE_TRAINER = {"training", "dropout", "autocasts"}  # for as long as an update takes


class _Key(NamedTuple):
    """A step along a path that indexes, where a string takes an attribute."""

    key: Any


class _Reading(NamedTuple):
    root: Any
    path: tuple[str | _Key, ...]
    name: str  # as the code spells it
    code: CodeType
    value: Any

    def now(self) -> Any:
        value = self.root
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            for step in self.path:
                value = value[step.key] if isinstance(step, _Key) else getattr(value, step)
            return _comparable(value)
        return self.value


class FrozenValues:
    """Of the function `name`. `way_out` names the options with which it would run as it is."""

    def __init__(self, name: str, way_out: str) -> None:
        self.name, self.way_out = name, way_out
        self._readings: list[_Reading] = []
        self._calls = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        if sys.getprofile() is not None:  # Python has room for one, and the user's profiler comes first
            yield
            return
        calls: dict[tuple[CodeType, int], _Call] = {}

        def note(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and _is_followed(module := frame.f_globals.get("__name__", "")):
                code, variables = frame.f_code, frame.f_locals
                if (key := (code, id(variables.get("self")))) not in calls:
                    lasting = {name: x for name, x in variables.items() if _lasts(x, name in code.co_freevars)}
                    calls[key] = _Call(code, module, frame.f_globals, lasting)

        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)
        assigned = {name for call in calls.values() for name in _names(call.code, "STORE_ATTR", "STORE_GLOBAL")}
        readings = (reading for call in calls.values() for reading in call.readings(assigned | _SET_BY_THE_TRAINER))
        self._readings = list({(id(x.root), x.path): x for x in readings}.values())

    def count_call(self, times: int = 1) -> None:
        self._calls += times
        if self._calls >= CALLS_BETWEEN_LOOKS:
            self._calls = 0
            self.look()

    def has_changed(self) -> bool:
        return any(reading.now() != reading.value for reading in self._readings)

    def look(self) -> None:
        """Warn, once, of each value that has changed."""
        for reading in [x for x in self._readings if x.now() != x.value]:
            self._readings = [x for x in self._readings if x is not reading]
            code, was, now = reading.code, reading.value, reading.now()
            change = "was given another tensor" if isinstance(was, _Address) else f"has gone from {was!r} to {now!r}"
            warn(
                f"{reading.name} {change}, but {self.name} was recorded with the old value, and goes on using that. "
                f"Keep it in a tensor on the device, and change that in place, as with fill_(). Or use {self.way_out}. "
                f"It is read by {code.co_qualname}, in {code.co_filename} from line {code.co_firstlineno}."
            )


class _Address(NamedTuple):
    address: int


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Address(value.data_ptr())
    if isinstance(value, Number | str) or value is None:
        return "NaN" if value != value else value
    return type(value)


class _Call(NamedTuple):
    """A function that ran, with its arguments and the variables of its closure."""

    code: CodeType
    module: str
    module_variables: dict[str, Any]
    variables: dict[str, Any]

    def readings(self, ignored: set[str]) -> Iterator[_Reading]:
        """Libraries keep their own counts and flags, so only their floats are settings that a user might schedule."""
        is_library = self.module.startswith(("hotloop.", "torch."))
        kinds = float if is_library else Number | str | Tensor
        attributes = _names(self.code, "LOAD_ATTR", "LOAD_METHOD") - ignored
        for name, root, path, start in self._starts(ignored, with_globals=not is_library):
            for steps, value in self._walk(start, attributes, _DEPTH):
                if isinstance(value, kinds):
                    spelling = "".join(f"[{x.key!r}]" if isinstance(x, _Key) else f".{x}" for x in steps)
                    yield _Reading(root, path + steps, name + spelling, self.code, _comparable(value))

    def _starts(self, ignored: set[str], with_globals: bool) -> Iterator[tuple[str, Any, tuple[Any, ...], Any]]:
        """Each variable's name, an object and a path that lead to it later too, and its value now."""
        for name, value in self.variables.items():
            if not isinstance(value, Number):
                yield name, value, (), value
            elif with_globals and (cell := _cell(self.code, name, value)):
                yield name, cell, ("cell_contents",), value
        for name in _names(self.code, "LOAD_GLOBAL") - ignored if with_globals else ():
            if name in self.module_variables:
                yield name, self.module_variables, (_Key(name),), self.module_variables[name]

    def _walk(self, value: Any, attributes: frozenset[str], depth: int) -> Iterator[tuple[tuple[Any, ...], Any]]:
        yield (), value
        for step, member in self._members(value, attributes) if depth else ():
            for steps, found in self._walk(member, attributes, depth - 1):
                yield (step, *steps), found

    def _members(self, value: Any, attributes: frozenset[str]) -> list[tuple[str | _Key, Any]]:
        """Those that the code may read. No property is run to find them."""
        if isinstance(value, Number | str | Tensor | FunctionType) or value is None:
            return []
        if isinstance(value, ModuleType) and not _is_followed(value.__name__):
            return []
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return [(name, getattr(value, name)) for name in attributes.intersection(value._fields)]
        if isinstance(value, dict | list | tuple):
            keys: list[Any] = (
                list(value if isinstance(value, dict) else range(len(value))) if len(value) <= _MOST_ITEMS else []
            )
            named: list[Any] = [
                key for key in keys if isinstance(key, str) and (key in self.code.co_consts or key in attributes)
            ]
            return [(_Key(key), value[key]) for key in named or keys]
        held = value._buffers | value._parameters | value._modules if isinstance(value, nn.Module) else {}
        return [(name, inspect.getattr_static(value, name, held.get(name))) for name in attributes]


def _lasts(value: Any, is_in_closure: bool) -> bool:
    """Whether a variable leads to what may outlive the call. Its tensors must not be kept alive."""
    return not isinstance(value, Tensor | tuple | str) and (
        is_in_closure or not isinstance(value, Number | list | dict)
    )


@functools.cache
def _is_followed(module: str) -> bool:
    if module.startswith(("hotloop.graphs.", "hotloop.trees", "hotloop.nets.modes")):
        return False
    return module.startswith(_FOLLOWED) or module.partition(".")[0] not in _IGNORED


@functools.lru_cache(4096)
def _names(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in operations)


def _cell(code: CodeType, name: str, value: Any) -> CellType | None:
    """Where a closure keeps this variable. A frame does not say, but the function that it runs does."""
    for function in gc.get_referrers(code):
        if isinstance(function, FunctionType) and function.__closure__:
            cell = function.__closure__[code.co_freevars.index(name)]
            with suppress(ValueError):  # it is empty
                if cell.cell_contents is value:
                    return cell
    return None
