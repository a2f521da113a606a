"""From whatever a user calls an environment to a `TensorEnv`."""

import importlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeAlias

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from hotloop.envs.base import TensorEnv
from hotloop.envs.classic import TASKS
from hotloop.envs.doom import Doom, is_doom
from hotloop.envs.singles import SingleEnvs
from hotloop.envs.task import DeviceTask
from hotloop.envs.vector import VectorAdapter
from hotloop.errors import DeviceError, EnvError, SettingError
from hotloop.runtime.devices import DeviceLike, resolve_device
from hotloop.runtime.settings import given, require_count

EnvLike: TypeAlias = str | os.PathLike[str] | Callable[[], gym.Env] | gym.Env | VectorEnv | TensorEnv | type[DeviceTask]


def can_rebuild(env: EnvLike) -> bool:
    """Whether `env` is a recipe, from which any number of environments can be made."""
    return not isinstance(env, gym.Env | VectorEnv | TensorEnv)


def make_env(env: EnvLike, num_envs: int | None = None, device: DeviceLike = "auto") -> TensorEnv:
    """Adapt a Gymnasium id, a Doom `.cfg`, a factory, or a single, vector or tensor environment."""
    require_count(1, **given(num_envs=num_envs))
    device = resolve_device(device)
    if can_rebuild(env):
        return _build(env, num_envs or 1, device)
    size = env.num_envs if isinstance(env, VectorEnv | TensorEnv) else 1
    if num_envs not in (None, size):
        raise SettingError(
            f"num_envs is {num_envs}, but the environment given holds {size}. "
            "Leave num_envs out, or pass an id or a factory."
        )
    if isinstance(env, TensorEnv):
        if resolve_device(env.device) != device:
            raise DeviceError(f"The environment is on {env.device}, not {device}. Build both for one device.")
        return env
    if isinstance(env, gym.Env):
        return SingleEnvs([env], device)
    assert isinstance(env, VectorEnv)
    # Stepping its members directly is faster, needs no filler rows, and lets their state be saved.
    return SingleEnvs(env.envs, device) if type(env) is SyncVectorEnv else VectorAdapter(env, device)


def _build(recipe: object, count: int, device: torch.device) -> TensorEnv:
    if isinstance(recipe, str | os.PathLike):
        name = os.fspath(recipe)
        if name.startswith("hotloop/"):
            if name not in TASKS:
                raise EnvError(f"There is no task {name!r}. The built-in ones are {', '.join(TASKS)}.")
            return TASKS[name](count, device=device)
        if is_doom(name):
            return Doom(name, count, device=device)
        try:
            return (
                _atari(name, count, device)
                if name.startswith("ALE/")
                else _build(lambda: gym.make(name), count, device)
            )
        except (gym.error.Error, ImportError) as error:
            raise EnvError(
                f"Cannot make the environment {name!r}: {error} "
                "(gymnasium.pprint_registry() lists the known ids; 'module:Id' imports a module first.)"
            ) from error
    if isinstance(recipe, type) and issubclass(recipe, DeviceTask):
        return recipe(count, device=device)
    if not callable(recipe):
        raise EnvError(f"Expected a Gymnasium id, a factory or an environment, not a {type(recipe).__name__}.")
    with ExitStack() as on_failure:
        envs = []
        for _ in range(count):
            envs.append(env := recipe())
            if not isinstance(env, gym.Env):
                raise EnvError(
                    f"The factory must return one gymnasium.Env, not a {type(env).__name__}. "
                    "Pass a vector or tensor environment itself."
                )
            on_failure.callback(env.close)
        adapter = SingleEnvs(envs, device)
        on_failure.pop_all()
        return adapter


def _atari(name: str, count: int, device: torch.device) -> TensorEnv:
    """ALE's own preprocessing, with game scores as rewards, and single frames so that each is stored once."""
    try:
        importlib.import_module("ale_py")
    except ImportError:
        raise EnvError('Atari needs the atari extra. In the hotloop folder, run: pip install ".[atari]"') from None
    games = gym.make_vec(name, count, stack_num=1, reward_clipping=False, autoreset_mode=AutoresetMode.SAME_STEP)
    return VectorAdapter(games, device)
