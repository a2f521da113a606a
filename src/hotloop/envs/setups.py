"""An environment's setup: the arguments that it is made with, and the wrappers that go around it."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from hotloop.envs.ids import arguments_in_id
from hotloop.envs.literals import PYTHON_OBJECT, from_record, is_recordable, to_record, without_numpy
from hotloop.envs.wrapper_calls import WrapperCall
from hotloop.errors import CheckpointError, SettingError

EnvKwargs: TypeAlias = Mapping[str, Any]
Wrappers: TypeAlias = Sequence[str | Callable[[Any], Any]]  # from the inside out

MAX_WRAPPERS = 100


@dataclass(frozen=True)
class Withheld:
    """An argument or a wrapper that a file cannot hold, or may not choose. The user must give it again."""

    record: Any


@dataclass(frozen=True)
class Setup:
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Any, ...] = ()  # each is text in its one spelling, a function, or `Withheld`
    is_inherited: bool = field(default=False, compare=False)  # from training, which an error must then say

    @classmethod
    def of(cls, kwargs: EnvKwargs | None, wrappers: Sequence[Any] | None, prefix: str = "") -> "Setup":
        """From what the user has passed as `env_kwargs` and `wrappers`, whose names begin with `prefix`."""
        kwargs, wrappers = {} if kwargs is None else kwargs, () if wrappers is None else wrappers
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) and key.isidentifier() for key in kwargs):
            raise SettingError(f"{prefix}env_kwargs must be a dict by names, such as {{'g': 3.7}}, not {kwargs!r:.80}.")
        is_a_list = isinstance(wrappers, list | tuple) and len(wrappers) <= MAX_WRAPPERS
        if not is_a_list or not all(isinstance(each, str | Withheld) or callable(each) for each in wrappers):
            raise SettingError(
                f"{prefix}wrappers must be a list of up to {MAX_WRAPPERS} names, classes or functions, such as "
                f"['TimeLimit(max_episode_steps=100)'], not {wrappers!r:.80}."
            )
        return cls(
            {key: _own_copy(without_numpy(value)) for key, value in kwargs.items()},
            tuple(str(WrapperCall.parse(each)) if isinstance(each, str) else each for each in wrappers),
        )

    @classmethod
    def found(cls, kwargs: Mapping[str, Any], wrappers: Sequence[str]) -> "Setup":
        """From a saved file's record."""
        are_texts = isinstance(wrappers, list) and len(wrappers) <= MAX_WRAPPERS and {*map(type, wrappers)} <= {str}
        if not are_texts or not all(is_recordable(from_record(value)) for value in kwargs.values()):
            raise TypeError("the environment's arguments or wrappers are of the wrong type or size")
        return cls.of(
            {
                key: Withheld(value) if value == PYTHON_OBJECT or names_a_file(value) else from_record(value)
                for key, value in kwargs.items()
            },
            [Withheld(each) if each == PYTHON_OBJECT or is_own_wrapper(each) else each for each in wrappers],
        )

    def __bool__(self) -> bool:
        return bool(self.kwargs or self.wrappers)

    def __str__(self) -> str:
        parts = [f"the arguments {self.arguments_text()}"] * bool(self.kwargs)
        return " and ".join(parts + [f"the wrappers {', '.join(self.recorded_wrappers())}"] * bool(self.wrappers))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Setup":
        return self  # an argument may be a connection to a robot

    def __reduce__(self) -> tuple[Any, ...]:
        """A lambda must not keep a policy from being pickled, so Python objects stay behind, as they do for a file."""
        kwargs = {key: x if is_recordable(x) else Withheld(_recorded_value(x)) for key, x in self.kwargs.items()}
        texts = zip(self.wrappers, self.recorded_wrappers(), strict=True)
        wrappers = [Withheld(text) if isinstance(x, Withheld) or text == PYTHON_OBJECT else text for x, text in texts]
        return Setup, (kwargs, tuple(wrappers))

    @property
    def has_objects(self) -> bool:
        """Whether its record leaves something out."""
        return PYTHON_OBJECT in (*self.recorded_kwargs().values(), *self.recorded_wrappers())

    def recorded_kwargs(self) -> dict[str, Any]:
        return {key: _recorded_value(value) for key, value in self.kwargs.items()}

    def recorded_wrappers(self) -> list[str]:
        return list(map(wrapper_text, self.wrappers))

    def arguments_text(self) -> str:
        values = {key: x.record if isinstance(x, Withheld) else x for key, x in self.kwargs.items()}
        return ", ".join(f"{key}={x!r:.80}" if is_recordable(x) else f"{key}=..." for key, x in values.items())

    def fresh_kwargs(self) -> dict[str, Any]:
        """An environment may change a list that it is given, which must reach neither its siblings nor the record."""
        return {key: _own_copy(value) for key, value in self.kwargs.items()}

    def changed(
        self, kwargs: EnvKwargs | None, wrappers: Wrappers | None, is_same_env: bool, prefix: str = ""
    ) -> "Setup":
        """What is None stays. Arguments are laid over these, but replace them in another environment, or if empty."""
        new = Setup.of(kwargs, wrappers, prefix)
        kept = self.kwargs if kwargs is None or (kwargs and is_same_env) else {}
        kept_wrappers = self.wrappers if wrappers is None else ()
        return Setup(kept | new.kwargs, kept_wrappers + new.wrappers, is_inherited=bool(kept or kept_wrappers))

    def for_another(self, env: Any) -> "Setup":
        """Without the arguments that the id of another environment sets itself."""
        own = arguments_in_id(env) if self.kwargs else set()
        return Setup({key: value for key, value in self.kwargs.items() if key not in own}, self.wrappers)

    def require_whole(self, prefix: str = "") -> None:
        """Ask for all that is withheld."""
        arguments = {key: from_record(x.record) for key, x in self.kwargs.items() if isinstance(x, Withheld)}
        wanted = [f"{prefix}env_kwargs={arguments!r}"] * bool(arguments)
        if any(isinstance(each, Withheld) for each in self.wrappers):
            wanted.append(f"{prefix}wrappers={self.recorded_wrappers()!r}")
        if wanted:
            raise CheckpointError(
                "A saved file holds no Python object, and may not choose code to run or a file to open. "
                f"Pass these again, if you trust them: {', '.join(wanted).replace(repr(PYTHON_OBJECT), '...')}"
            )


def wrapper_text(wrapper: Any) -> str:
    """As a record has it."""
    if isinstance(wrapper, Withheld):
        return wrapper.record
    return wrapper if isinstance(wrapper, str) else str(WrapperCall.of(wrapper) or PYTHON_OBJECT)


def is_own_wrapper(text: str) -> bool:
    """Whether only the user may choose it. What is no wrapper at all is left for `WrapperCall.parse` to refuse."""
    try:
        return not WrapperCall.parse(text).is_harmless
    except SettingError:
        return False


def names_a_file(value: Any) -> bool:
    """Whether a recorded argument holds text that an environment could take for a path, an address or a module."""
    return _holds_a_path(from_record(value))


def are_alike(first: Any, second: Any) -> bool:
    """Of two records. Unlike ==, it takes NaN for NaN, and tells 1 from true."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _holds_a_path(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_a_path, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, str) and re.search(r"[./\\:~]", value) is not None


def _recorded_value(value: Any) -> Any:
    if isinstance(value, Withheld):
        return value.record
    return to_record(value) if is_recordable(value) else PYTHON_OBJECT


def _own_copy(value: Any) -> Any:
    return copy.deepcopy(value) if is_recordable(value) else value
