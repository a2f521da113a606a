"""From whatever a user calls an environment to a `TensorEnv`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol, TypeAlias

import gymnasium as gym
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv

from hotloop.envs.atari import Atari
from hotloop.envs.base import TensorEnv, copies_in
from hotloop.envs.classic import TASKS
from hotloop.envs.doom import Doom, is_doom
from hotloop.envs.ids import FormerId, cannot_make, imported, is_atari, make_former_atari, registered
from hotloop.envs.maniskill import ManiSkillAdapter, is_maniskill
from hotloop.envs.mjlab import MjlabAdapter, MjlabTask, is_mjlab, is_mjlab_id
from hotloop.envs.origin import is_a
from hotloop.envs.parallel import ParallelEnvs, is_pettingzoo
from hotloop.envs.playground import PlaygroundAdapter, is_playground
from hotloop.envs.pools import PoolAdapter, is_pool
from hotloop.envs.sb3 import Sb3Adapter, is_sb3
from hotloop.envs.singles import SingleEnvs
from hotloop.envs.task import DeviceTask
from hotloop.envs.vector import VectorAdapter
from hotloop.errors import DeviceError, EnvError, SettingError
from hotloop.settings import given, require_count
from hotloop.system.devices import DeviceLike, resolve_device


class Simulator(Protocol):
    """Another package's object: Stable-Baselines3's VecEnv, PettingZoo's ParallelEnv, Playground's task or mjlab's."""

    def step(self, *args: Any, **kwargs: Any) -> Any: ...


class Blueprint(ABC):
    """A recipe that builds its own batch, as an environment with arguments and wrappers does."""

    @abstractmethod
    def build(self, count: int, device: torch.device) -> TensorEnv: ...


Recipe: TypeAlias = str | os.PathLike[str] | Callable[..., gym.Env | Simulator] | type[DeviceTask] | Blueprint
EnvLike: TypeAlias = Recipe | gym.Env | VectorEnv | TensorEnv | Simulator

MAX_HOST_ENVS = 2**16  # that are built from an id or a factory


def can_rebuild(env: EnvLike) -> bool:
    """Whether `env` is a recipe, from which any number of environments can be made."""
    return not (isinstance(env, gym.Env | VectorEnv | TensorEnv) or is_sb3(env) or is_pettingzoo(env) or is_mjlab(env))


def as_recipe(env: EnvLike | None, num_envs: int | None) -> tuple[EnvLike | None, int | None]:
    """An `Atari` stands for its id, so that a trainer can build a second for evaluation, and load without it."""
    if not isinstance(env, Atari) or (env.has_own_count and num_envs not in (None, env.num_envs)):
        return env, num_envs
    return env.env_id, env.num_envs if env.has_own_count else num_envs


def is_device_task(recipe: object) -> bool:
    if isinstance(recipe, str):
        return recipe in TASKS or is_mjlab_id(recipe)
    return isinstance(recipe, type) and issubclass(recipe, DeviceTask)


def make_env(env: EnvLike, num_envs: int | None = None, device: DeviceLike = "auto") -> TensorEnv:
    """Turn anything that a trainer takes as its environment into a `TensorEnv`. Close the result when you are done.

    Args:
        env: An id, a `"module:name"`, a Doom `.cfg` file, a function or a class that makes one environment, or a
            `DeviceTask` class. It may also be an object: a single, vector or tensor environment, a PettingZoo
            `ParallelEnv`, or a simulator that hotloop has an adapter for.
        num_envs: How many copies to build. None builds one, or takes as many as an object holds. Any other number must
            match the object's.
        device: Where the tensors are to be. A simulator that has a device must be on this one already. `"auto"` takes a
            GPU if there is one, and otherwise the CPU.
    """
    require_count(1, **given(num_envs=num_envs))
    device = resolve_device(device)
    batch = _build(env, num_envs or 1, device) if can_rebuild(env) else _adapt(env, device)
    if num_envs not in (None, copies_in(batch)):
        raise SettingError(
            f"num_envs is {num_envs}, but the environment given holds {copies_in(batch)}. "
            "Leave num_envs out, or pass an id or a factory."
        )
    if resolve_device(batch.device) != device:
        raise DeviceError(f"The environment is on {batch.device}, not {device}. Build both for one device.")
    return batch


def make_on_own_device(env: EnvLike) -> TensorEnv:
    """A simulator that has a device stays on it. Anything else is adapted for the CPU, and a recipe gives one copy."""
    cpu = torch.device("cpu")
    return _build(env, 1, cpu) if can_rebuild(env) else _adapt(env, cpu)


def _adapt(env: Any, device: torch.device) -> TensorEnv:
    if isinstance(env, TensorEnv):
        return env
    if is_sb3(env):
        return Sb3Adapter(env, device)
    if is_pettingzoo(env):
        return ParallelEnvs([env], device)
    if is_maniskill(env):
        return ManiSkillAdapter(env)
    if is_mjlab(env):
        return MjlabAdapter(env)
    if isinstance(env, VectorEnv):
        if is_pool(env.unwrapped):
            return PoolAdapter(env, device)
        # Stepping its members directly is faster, needs no filler rows, and lets their state be saved.
        return SingleEnvs(env.envs, device) if type(env) is SyncVectorEnv else VectorAdapter(env, device)
    if not is_single(env):
        raise EnvError(
            f"{type(env.unwrapped).__name__} is a batched simulator with no adapter here. Wrap it in a TensorEnv; "
            "examples/simulators/ has one for Isaac Lab."
        )
    return SingleEnvs([env], device)


def is_single(env: object) -> bool:
    """Several batched simulators call themselves a `gymnasium.Env` too."""
    return isinstance(env, gym.Env) and not (is_maniskill(env) or getattr(env.unwrapped, "is_vector_env", False))


def _build(recipe: object, count: int, device: torch.device) -> TensorEnv:
    if isinstance(recipe := imported(recipe), Blueprint):
        return recipe.build(count, device)
    if count > MAX_HOST_ENVS and not (is_device_task(recipe) or is_playground(recipe)):
        raise SettingError(
            f"num_envs is {count:,}, and at most {MAX_HOST_ENVS:,} simulators are built on the host. Use fewer, or a "
            "task on the device, such as hotloop/CartPole-v1."
        )
    if isinstance(recipe, str | os.PathLike):
        name = os.fspath(recipe)
        try:
            return _build_by_name(name, count, device)
        except (gym.error.Error, ImportError) as error:
            raise cannot_make(name, error) from error
    if isinstance(recipe, type) and issubclass(recipe, DeviceTask):
        return recipe(count, device=device)
    if is_playground(recipe):
        return PlaygroundAdapter(recipe, count)
    if not callable(recipe):
        raise EnvError(f"Expected a Gymnasium id, a factory or an environment, not {_named(recipe)}.")
    with ExitStack() as on_failure:
        envs: list[Any] = []
        for _ in range(count):
            envs.append(env := recipe())
            if not (is_single(env) or is_pettingzoo(env)):
                raise EnvError(
                    f"The factory must return one gymnasium.Env or pettingzoo.ParallelEnv, not {_named(env)}. "
                    "Pass a vector or tensor environment, or a batched simulator, itself."
                )
            on_failure.callback(env.close)
        adapter = (ParallelEnvs if is_pettingzoo(envs[0]) else SingleEnvs)(envs, device)
        on_failure.pop_all()
        return adapter


def _build_by_name(name: str, count: int, device: torch.device) -> TensorEnv:
    if name.startswith("hotloop/"):
        if name not in TASKS:
            raise EnvError(f"There is no task {name!r}. The built-in ones are {', '.join(TASKS)}.")
        return TASKS[name](count, device=device)
    if is_mjlab_id(name):
        return MjlabTask(name, count, device)
    if not is_game(name):
        return _build(lambda: gym.make(name), count, device)
    if name.lower().endswith(".cfg") or (isinstance(name, FormerId) and is_doom(name)):
        return Doom(name, count, device=device)
    if isinstance(name, FormerId):
        return _adapt(make_former_atari(name, count), device)
    name = registered(name)
    return (Doom if is_doom(name) else Atari)(name, count, device=device)


def is_game(name: str) -> bool:
    """Whether the id gets hotloop's own preprocessing for Doom or Atari."""
    if name.lower().endswith(".cfg"):
        return True
    plain = registered(name)
    if isinstance(name, FormerId):
        return is_doom(name) or name.startswith("ALE/")
    return is_doom(plain) or is_atari(plain)


def _named(thing: object) -> str:
    name = f"a {type(thing).__name__}"
    if is_a(thing, "gym", "Env"):
        return f"{name} of the old gym package. Wrap it in shimmy.GymV21CompatibilityV0(env=...)"
    is_foreign = hasattr(thing, "step") and not isinstance(thing, gym.Env | VectorEnv | TensorEnv) and not is_sb3(thing)
    return f"{name}. Make its class a subclass of gymnasium.Env" if is_foreign and not is_mjlab(thing) else name
