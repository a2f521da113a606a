"""A wrapper by name: `TimeLimit(max_episode_steps=100)` for one of Gymnasium's, or `module:Name` for any other."""

import ast
import copy
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from hotloop.envs.literals import MAX_TEXT, is_recordable, literal, parsed, without_numpy
from hotloop.errors import EnvError, SettingError
from hotloop.system.own_code import code_name_of, find_own, is_code_name, suggestion

# These only change what passes through them, so a file may name them. RecordVideo, for one, writes where it is told.
_HARMLESS = {
    *("AddRenderObservation", "DelayObservation", "DiscretizeObservation", "DtypeObservation", "FilterObservation"),
    *("FlattenObservation", "FrameStackObservation", "GrayscaleObservation", "MaxAndSkipObservation"),
    *("NormalizeObservation", "RescaleObservation", "ReshapeObservation", "ResizeObservation", "TimeAwareObservation"),
    *("ClipAction", "DiscretizeAction", "RepeatAction", "RescaleAction", "StickyAction"),
    *("ClipReward", "NormalizeReward", "RecordEpisodeStatistics", "TimeLimit"),
}
_GYMNASIUMS_PREFIX = re.compile(r"^gym(nasium)?\.wrappers[.:]")
_HOW = "Write one of Gymnasium's, as in TimeLimit(max_episode_steps=100), or your own, as in my_envs:Noisy(0.1)."


class WrapperCall(NamedTuple):
    name: str
    args: tuple[Any, ...]  # after the environment
    kwargs: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "WrapperCall":
        """Nothing is imported."""
        name, bracket, rest = text.partition("(")
        name = _GYMNASIUMS_PREFIX.sub("", name.strip())
        if not (name.isidentifier() or is_code_name(name)):
            raise SettingError(f"{text!r:.80} does not name a wrapper. {_HOW}")
        try:
            call = parsed(f"_({rest}" if bracket else "_()")
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
                raise ValueError("something follows its arguments. Give each wrapper by itself")
            kwargs = {keyword.arg or "": literal(keyword.value) for keyword in call.keywords}
            if "" in kwargs or len(kwargs) < len(call.keywords):
                raise ValueError("each argument must be named once")
            wrapper = cls(name, tuple(map(literal, call.args)), kwargs)
            if not is_recordable(str(wrapper)):
                raise ValueError(f"it may have {MAX_TEXT:,} characters")
        except ValueError as error:
            raise SettingError(f"Cannot read the wrapper {text!r:.80}: {str(error).rstrip('.')}.") from None
        return wrapper

    @classmethod
    def of(cls, wrapper: Callable[..., Any]) -> "WrapperCall | None":
        """For a class or a function that can be imported again, or a `functools.partial` of one with plain keywords."""
        kwargs = {}
        if isinstance(wrapper, functools.partial) and not wrapper.args:
            kwargs = {key: without_numpy(value) for key, value in wrapper.keywords.items()}
            wrapper = wrapper.func
        name = code_name_of(wrapper)
        if name and wrapper.__name__ in gym.wrappers.__all__ and name.startswith("gymnasium.wrappers."):
            name = wrapper.__name__
        if name is None or not is_recordable(kwargs) or not is_recordable(str(call := cls(name, (), kwargs))):
            return None
        return call

    @property
    def is_harmless(self) -> bool:
        return self.name in _HARMLESS

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{key}={self.kwargs[key]!r}" for key in sorted(self.kwargs))]
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name

    def function(self) -> Callable[[Any], Any]:
        """From an environment to the wrapped one. This imports the wrapper's module."""
        wrapper = find_own(self.name, EnvError) if ":" in self.name else _gymnasiums(self.name)
        return lambda env: wrapper(env, *copy.deepcopy(self.args), **copy.deepcopy(self.kwargs))


def split_wrappers(text: str) -> list[str]:
    """At the commas between wrappers, and not at those between their arguments."""
    wrappers: list[str] = []
    depth = 0
    for piece in text.split(","):
        wrappers.append(f"{wrappers.pop()},{piece}" if depth else piece)
        depth += piece.count("(") - piece.count(")")
    return wrappers


def _gymnasiums(name: str) -> Any:
    if name not in gym.wrappers.__all__:
        remedy = suggestion(name, gym.wrappers.__all__) or f"For one of your own, write its module too: my_envs:{name}."
        raise EnvError(f"gymnasium.wrappers has no {name!r}. {remedy}")
    return getattr(gym.wrappers, name)
