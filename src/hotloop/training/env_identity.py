"""Telling one task from another when it has no id, so that two runs are never taken for one."""

import functools
import inspect
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np

from hotloop.data import OfflineDataset
from hotloop.envs import TensorEnv
from hotloop.envs.literals import PYTHON_OBJECT
from hotloop.envs.make import can_rebuild
from hotloop.envs.origin import layers
from hotloop.envs.parallel import ParallelEnvs
from hotloop.envs.setups import Setup, are_alike
from hotloop.envs.singles import SingleEnvs
from hotloop.envs.vector import VectorAdapter
from hotloop.io.descriptions import Task
from hotloop.system.own_code import is_code_name

# Words in the name of an argument that may differ between two starts of one run.
_INCIDENTAL_WORDS = {
    *("seed", "render", "device", "port", "rank", "num_envs", "verbose"),
    *("log", "logdir", "video", "save", "out", "output", "tmp", "temp", "cache"),
}
_MOST_VALUES = 64  # in an argument that counts
_WATCHERS = "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "Monitor"


def describe_origin(env: Any, setup: Setup, env_description: str | None, dataset: object) -> dict[str, str]:
    """In words, what run.toml cannot name in a form that would build it again."""
    origin = {}
    if env is not None and not isinstance(env, str | os.PathLike):
        factory = describe_factory(env) if can_rebuild(env) else None
        origin["env"] = " from ".join(filter(None, [env_description, factory]))
    if objects := [name for name, value in setup.recorded_kwargs().items() if value == PYTHON_OBJECT]:
        described = {name: _plainly(setup.kwargs[name]) or describe_factory(setup.kwargs[name]) for name in objects}
        origin["env_kwargs"] = ", ".join(f"{name}={text}" for name, text in described.items())
    texts = zip(setup.wrappers, setup.recorded_wrappers(), strict=True)
    if functions := [wrapper for wrapper, text in texts if text == PYTHON_OBJECT]:
        origin["wrappers"] = " in ".join(map(describe_factory, functions))
    if isinstance(dataset, OfflineDataset):
        origin["dataset"] = f"{PurePath(dataset.name).name}, with {len(dataset):,} transitions"
    return origin


def are_other_tasks(tasks: tuple[Task, Task], descriptions: tuple[str | None, str | None]) -> bool:
    """By their ids, arguments and wrappers. If one of those is a Python object, by their `describe_env` too."""
    records = [[_kwargs_of_the_task(task.setup), task.setup.recorded_wrappers()] for task in tasks]
    # An id is the same whichever module registers it, but two modules' factories may share a name.
    ids = [name if is_code_name(name) else name.rpartition(":")[2] for task in tasks if (name := task.env_id)]
    if not are_alike(*records) or len(set(ids)) > 1:
        return True
    is_all_recorded = len(ids) == 2 and not tasks[0].setup.has_objects
    return not is_all_recorded and None not in descriptions and descriptions[0] != descriptions[1]


def _kwargs_of_the_task(setup: Setup) -> dict[str, Any]:
    return {name: value for name, value in setup.recorded_kwargs().items() if not _is_incidental(name)}


def describe_env(env: TensorEnv) -> str | None:
    """Its classes from the inside out, each with those of its constructor's arguments that it shows as attributes.

    It is None for simulators that are out of reach, as they are in other processes.
    """
    simulator: Any = env
    if isinstance(env, VectorAdapter):
        simulator = getattr(env.env.unwrapped, "envs", [None])[0]
    elif isinstance(env, SingleEnvs | ParallelEnvs):
        simulator = env.envs[0]
    if simulator is None:
        return None
    parts = [_describe_layer(layer) for layer in layers(simulator) if not _only_watches(layer)]
    return " in ".join(reversed(parts))


def describe_factory(factory: object) -> str:
    """Where a function stands in its file, and the plain values that it carries. Anything else is named by its type."""
    if isinstance(factory, functools.partial):
        return _as_call(describe_factory(factory.func), dict(enumerate(factory.args)) | factory.keywords)
    if not inspect.isfunction(factory):
        return getattr(factory, "__qualname__", type(factory).__qualname__)
    carried, parameters = inspect.getclosurevars(factory), inspect.signature(factory).parameters
    values = {**carried.globals, **carried.nonlocals, **{name: x.default for name, x in parameters.items()}}
    return _as_call(f"{factory.__module__}.{factory.__qualname__} on line {factory.__code__.co_firstlineno} ", values)


def _only_watches(layer: Any) -> bool:
    is_ours = isinstance(layer, gym.Wrapper) and type(layer).__module__.startswith("hotloop.")
    return is_ours or type(layer).__name__ in _WATCHERS


def _describe_layer(layer: Any) -> str:
    names = inspect.signature(type(layer).__init__).parameters
    attributes = getattr(layer, "__dict__", {})
    values = {name: attributes.get(name, attributes.get(f"_{name}")) for name in names}
    if layer is getattr(layer, "unwrapped", None) and (spec := getattr(layer, "spec", None)):
        values = getattr(spec, "kwargs", {}) | {name: x for name, x in values.items() if x is not None}
    return _as_call(type(layer).__name__, values)


def _as_call(name: str, arguments: Mapping[Any, Any]) -> str:
    shown = {key: text for key, x in arguments.items() if (text := _plainly(x)) and not _is_incidental(str(key))}
    return f"{name}({', '.join(f'{key}={text}' for key, text in shown.items())})"


def _is_incidental(name: str) -> bool:
    return name in _INCIDENTAL_WORDS or not _INCIDENTAL_WORDS.isdisjoint(name.lower().split("_"))


def _plainly(value: Any, depth: int = 3) -> str | None:
    """None for an object. A file goes by its name alone, since a job may find it in another folder."""
    if isinstance(value, str | os.PathLike):
        return PurePath(value).name
    if isinstance(value, np.ndarray) and value.size <= _MOST_VALUES:
        value = value.tolist()
    if isinstance(value, tuple | list | dict) and depth and len(value) <= _MOST_VALUES:
        if isinstance(value, dict):
            return _as_call("", {key: _plainly(x, depth - 1) for key, x in value.items()})
        parts = [_plainly(x, depth - 1) for x in value]
        return None if None in parts else f"[{', '.join(map(str, parts))}]"
    return str(value) if isinstance(value, Real) else None
