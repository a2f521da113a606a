"""An algorithm's settings as flags, and the flags that give an environment its arguments and wrappers."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from tyro.conf import DisallowNone, UseAppendAction, arg

from hotloop.cli.algorithms import algorithm_class
from hotloop.cli.options import flag, label_of_setting
from hotloop.docstrings import description, field_docs
from hotloop.envs.literals import typed_arguments
from hotloop.envs.wrapper_calls import WrapperCall
from hotloop.io.own_settings import as_plain, default_of, fields_of, setting_types
from hotloop.settings import DefaultCount, DefaultNumber, alternatives, fits, takes_code, without_code

_Repeated: TypeAlias = Annotated[tuple[tuple[str, ...], ...], UseAppendAction]  # a second flag adds to the first
TypedArguments: TypeAlias = Annotated[_Repeated, arg(metavar="[NAME=VALUE ...]", help_behavior_hint="")]
TypedWrappers: TypeAlias = Annotated[_Repeated, arg(metavar="[WRAPPER ...]", help_behavior_hint="")]


@dataclass(frozen=True, kw_only=True)
class EnvironmentFlags:
    """How the environment is made, and where the policy is evaluated."""

    env_kwargs: TypedArguments = ()
    """The environment's arguments, such as g=3.7 or "size=(5, 5)". Values are read as literals, or else as text."""
    wrappers: TypedWrappers = ()
    """From the inside out: Gymnasium's, such as "TimeLimit(max_episode_steps=100)", or your own as module:Name."""
    eval_env: str | None = None
    """Another environment to evaluate in, during the run and at its end. It gets the same arguments and wrappers."""
    eval_env_kwargs: TypedArguments = ()
    """Arguments that differ in evaluation, or all those of --eval-env. With none listed, it gets none."""
    eval_wrappers: TypedWrappers = ()
    """The wrappers for evaluation, in the place of --wrappers. With none listed, it gets none."""


def option_of(name: str, typed: Any) -> Any:
    """A flag's value as a config file would have it."""
    if name.removeprefix("eval_") not in ("env_kwargs", "wrappers"):
        return typed
    if (words := words_of(typed)) == ["None"]:
        if name.startswith("eval_"):
            return None  # as in training
        words = []
    if name.endswith("wrappers"):
        return tuple(str(WrapperCall.parse(word)) for word in words)
    return typed_arguments(words, flag(name))


def words_of(repeated: Iterable[Iterable[str]]) -> list[str]:
    return list(itertools.chain.from_iterable(repeated))


def typed_names(args: Iterable[str], settings: Collection[str] = ()) -> set[str]:
    """The options and settings whose flags appear, even with their default values. --no-x is the flag of x."""
    flags = (word[2:].partition("=")[0].replace("-", "_") for word in args if word.startswith("--"))
    labels = {label_of_setting(name) for name in settings}  # a user's own may begin with no_
    return {name if name in labels else re.sub(r"(^|\.)no_", r"\1", name, count=1) for name in flags}


def settings_flags(algorithm: str) -> type:
    """A dataclass with a field for each setting that a flag can give. Its name is the algorithm's.

    The flags alone may be only some of the settings, so it checks nothing.
    """
    return _settings_flags(algorithm, algorithm_class(algorithm))


@functools.cache
def _settings_flags(algorithm: str, kind: type) -> type:
    hints, about = setting_types(kind), field_docs(kind)
    flagless = [name for name, hint in hints.items() if takes_code(hint) or name.startswith("_")]
    flags = [
        _flag(name, without_code(hints[name]), default_of(field), about.get(name, ""))
        for name, field in fields_of(kind).items()
        if name not in flagless
    ]
    doc = description(kind) + f"\n\nNo flag can give {', '.join(flagless)}." * bool(flagless)
    members = {"__doc__": doc.strip() or f"Of {kind.__name__}."}
    return dataclasses.make_dataclass(algorithm, flags, namespace=members, frozen=True, kw_only=True)


def _flag(name: str, hint: Any, default: Any, about: str) -> tuple[str, Any, Any]:
    note = "(no default)" if default is dataclasses.MISSING else None
    # tyro's cache would confuse these with an equal number.
    default = default.real if isinstance(default, DefaultCount | DefaultNumber) else as_plain(default)
    if bool in alternatives(hint) and {*alternatives(hint)}.isdisjoint([int, str]):
        # A setting that is a flag or else settings of its own, as hindsight is, is only the flag here.
        hint, default = bool, default is True
    elif not fits(default, hint):  # only a flag that is typed counts, so any stand-in will do
        hint, default, note = Annotated[hint | None, DisallowNone], None, note or "(default: as its class has it)"
    return name, Annotated[hint, arg(name=label_of_setting(name), help=about, help_behavior_hint=note)], default
