"""Making an environment with its arguments and wrappers, and naming the one that fails."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import load_env_creator

from hotloop.envs.atari import Atari
from hotloop.envs.base import TensorEnv
from hotloop.envs.classic import TASKS
from hotloop.envs.doom import Doom, is_doom
from hotloop.envs.ids import cannot_make, imported, registered
from hotloop.envs.literals import PYTHON_OBJECT
from hotloop.envs.make import Blueprint, can_rebuild, is_device_task, is_game, is_single, make_env
from hotloop.envs.parallel import is_pettingzoo
from hotloop.envs.playground import is_playground
from hotloop.envs.setups import Setup, wrapper_text
from hotloop.envs.wrapper_calls import WrapperCall
from hotloop.errors import EnvError, HotloopError, HotloopWarning, SettingError, warn
from hotloop.system.own_code import account_of, suggestion

_TAKEN_BY_GYMNASIUM = ("max_episode_steps", "disable_env_checker")


def with_setup(env: Any, setup: Setup, prefix: str = "") -> Any:
    """What `make_env` is to be given. `prefix` begins the names of the options that an error speaks of."""
    setup.require_whole(prefix)
    if env is not None and can_rebuild(env):
        return Variant(os.fspath(env) if isinstance(env, os.PathLike) else env, setup)
    if setup and env is None:
        raise SettingError(
            "env_kwargs and wrappers need an environment. Name one, or give them as eval_env_kwargs and eval_wrappers."
        )
    if setup:
        raise SettingError(
            f"This {type(env).__name__} is built already, so it cannot be given {setup}. "
            f"Pass an id or a factory, or build it with them yourself and leave {prefix}env_kwargs and "
            f"{prefix}wrappers out."
        )
    return env


def is_on_the_device(env: Any) -> bool:
    return is_device_task(env.source if isinstance(env, Variant) else imported(env))


@dataclass(frozen=True)
class Variant(Blueprint):
    """An id, a `module:name`, a factory or a task's class, with all of its setup."""

    env: Any
    setup: Setup

    def __str__(self) -> str:
        return f"{self.name} with {self.setup}" if self.setup else self.name

    @property
    def name(self) -> str:
        return self.env if isinstance(self.env, str) else getattr(self.env, "__name__", "the factory's environment")

    @property
    def source(self) -> Any:
        return imported(self.env)

    @property
    def is_batched(self) -> bool:
        """Whether its copies are made all at once, so that there is no single one to wrap."""
        if isinstance(source := self.source, str) and (source.startswith("hotloop/") or is_game(source)):
            return True
        return is_device_task(source) or is_playground(source)

    def build(self, count: int, device: torch.device) -> TensorEnv:
        try:
            return self._build(count, device)
        except HotloopError as error:
            if self.setup.is_inherited:
                error.add_note(
                    "An environment gets the arguments and the wrappers of training, unless you give it others. "
                    "To drop them, give empty ones."
                )
            raise

    def single(self, **more: Any) -> Any:
        """One Gymnasium or PettingZoo environment, in its wrappers. `more` are further arguments."""
        source = self.source
        with self._naming_failures():
            make = functools.partial(gym.make, source) if isinstance(source, str) else source
            env = make(**self.setup.fresh_kwargs() | more)
        with ExitStack() as on_failure:
            if is_single(env) or is_pettingzoo(env):  # anything else is refused by `make_env`
                on_failure.callback(env.close)
                for number, wrapper in enumerate(self.setup.wrappers, 1):
                    env = self._wrapped(env, wrapper, number)
            on_failure.pop_all()
        return env

    def _build(self, count: int, device: torch.device) -> TensorEnv:
        is_users = isinstance(self.env, str) and ":" in self.env  # whose errors are shown with their line
        if not (self.setup or is_users):
            return make_env(self.env, count, device)
        if self.is_batched:
            return self._batch(count, device)
        with self._naming_failures():
            self._check_single()
        return make_env(self.single, count, device)

    def _batch(self, count: int, device: torch.device) -> TensorEnv:
        if self.setup.wrappers:
            raise SettingError(
                f"{self.name} runs as one batch, so it cannot be given {Setup({}, self.setup.wrappers)}. "
                "Wrappers go around single Gymnasium or PettingZoo environments: name one of those, or leave them out."
            )
        if not self.setup.kwargs:
            with self._naming_failures():
                return make_env(self.source, count, device)
        if (make := self._batch_maker()) is None:
            raise SettingError(f"{self.name} takes no arguments here, so leave out {self.setup.arguments_text()}.")
        self._check_arguments(functools.partial(make, count), reserved=("device",))
        with self._naming_failures():
            return make(count, device=device, **self.setup.fresh_kwargs())

    def _batch_maker(self) -> Callable[..., TensorEnv] | None:
        """What takes the number of copies, the device and the arguments."""
        if not isinstance(source := self.source, str):
            return source if is_device_task(source) else None
        if source.lower().endswith(".cfg"):
            return functools.partial(Doom, source)
        if is_game(source):
            return functools.partial(Doom if is_doom(name := registered(source)) else Atari, name)
        return TASKS.get(source)

    def _check_single(self) -> None:
        if not self.setup.kwargs:
            return
        if not isinstance(source := self.source, str):
            self._check_arguments(source)
        elif (spec := gym.registry.get(registered(source))) and (make := spec.entry_point):
            self._check_arguments(load_env_creator(make) if isinstance(make, str) else make, more=_TAKEN_BY_GYMNASIUM)

    def _check_arguments(self, make: Any, reserved: tuple[str, ...] = (), more: tuple[str, ...] = ()) -> None:
        try:
            parameters = inspect.signature(make).parameters
        except (ValueError, TypeError):  # as for a class that is written in C
            return
        named = [name for name, x in parameters.items() if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        known = [name for name in (*named, *more) if name not in reserved]
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        for name, value in self.setup.kwargs.items():
            if name not in known and not takes_any:
                remedy = suggestion(name, known) or (f"It has {', '.join(known)}." if known else "It has none.")
                raise SettingError(f"{self.name} has no argument {name!r}. {remedy}")
            default = parameters[name].default if name in named else None
            if isinstance(default, int | float) and isinstance(value, str):  # "no" would count as true
                warn(f"{name} is given the text {value!r:.80}, but its default in {self.name} is {default}. Check it.")

    def _wrapped(self, env: Any, wrapper: Any, number: int) -> Any:
        name = wrapper_text(wrapper)
        name = f"number {number}, {getattr(wrapper, '__name__', 'a function')}," if name == PYTHON_OBJECT else name
        function = WrapperCall.parse(wrapper).function() if isinstance(wrapper, str) else wrapper
        try:
            wrapped = function(env)
        except HotloopWarning:
            raise
        except Exception as error:  # it is the user's code, or is given the user's values
            raise EnvError(f"The wrapper {name} fails around {self.name} with {account_of(error)}") from error
        if not (is_single(wrapped) or is_pettingzoo(wrapped)):
            raise EnvError(f"The wrapper {name} gives a {type(wrapped).__name__}. It must return the environment.")
        if type(wrapped) is gym.wrappers.TimeLimit:
            _warn_if_cut_sooner(env, wrapped)
        if type(wrapped) is gym.wrappers.NormalizeReward and not env.has_wrapper_attr("return_queue"):
            warn(
                "NormalizeReward hides the true rewards, so returns in the log and in evaluation are in its changing "
                "units. Put RecordEpisodeStatistics before it, or leave it out: PPO standardises returns itself."
            )
        return wrapped

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (HotloopError, HotloopWarning):
            raise
        except Exception as error:  # it is the user's code, or is given the user's values
            if isinstance(error, gym.error.Error) and isinstance(self.source, str) and not self._is_registered():
                raise cannot_make(self.env, error) from error
            arguments = f" with {self.setup.arguments_text()}" * bool(self.setup.kwargs)
            raise EnvError(f"Making {self.name}{arguments} fails with {account_of(error)}") from error

    def _is_registered(self) -> bool:
        return registered(self.env) in gym.registry


def _warn_if_cut_sooner(inner: Any, outer: Any) -> None:
    limit = inner.spec.max_episode_steps if inner.spec else None
    if limit and limit < outer._max_episode_steps:
        warn(
            f"TimeLimit does nothing here, since {inner.spec.id} is cut after {limit:,} steps already. For longer "
            "episodes, give the environment the argument max_episode_steps instead."
        )
