"""What a Gymnasium environment's `reset` and `step` return, in all the forms that mean the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop.errors import EnvError
from hotloop.spaces.values import as_numbers, without_loss
from hotloop.trees import Tree

_SHIMMY = "For an environment of the old gym package, wrap it in shimmy.GymV21CompatibilityV0(env=...)."
OLD_RESET = (
    "The environment's reset has the old Gym API. Define it as reset(self, *, seed=None, options=None), call "
    f"super().reset(seed=seed) in it, and return (observation, info). {_SHIMMY}"
)
OLD_STEP = (
    "The environment's step has the old Gym API. In place of done, return two flags: (observation, reward, "
    f"terminated, truncated, info), where truncated marks a time limit. {_SHIMMY}"
)


def reset_of(env: Any, seed: int | None) -> tuple[Any, Any]:
    """The old API may also show as an error inside a wrapper."""
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword argument" in str(error):
            raise EnvError(OLD_RESET) from error
        raise
    if not is_start(result):
        raise EnvError(OLD_RESET)
    return result


def is_start(result: Any) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | list | None)


def name_old_step(error: ValueError) -> None:
    """For an error from unpacking a step's results, here or in a wrapper."""
    if "values to unpack (expected 5" in str(error):
        raise EnvError(OLD_STEP) from error


def as_info(info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping | None):
        raise EnvError(f"The environment's info must be a dict, but is {info!r:.60}. Return {{}} if there is none.")
    return info or {}


def one_for_each(value: Any, count: int, name: str) -> np.ndarray:
    """A reward or a flag of `count` environments, whatever axes of length 1 it has."""
    try:
        array = as_numbers(value)
    except ValueError as error:
        raise EnvError(f"The environment's {name} {error}. Correct what its step returns.") from None
    if array.size != count:
        raise EnvError(
            f"The environment's {name} has shape {array.shape}. Its step must return one value"
            + f" for each of {count} environments" * (count > 1)
            + "."
        )
    return array.reshape(count)


def put(target: Tree, rows: Any, values: Tree, name: str = "observation") -> None:
    """Write observations into `rows` of a tree of arrays."""
    if type(target) is not np.ndarray:
        if isinstance(target, tuple) and (not isinstance(values, tuple | list) or len(values) != len(target)):
            raise EnvError(f"The {name} must be a tuple of {len(target)} parts, as observation_space declares.")
        for key in target if isinstance(target, dict) else range(len(target)):
            if isinstance(target, dict) and not (isinstance(values, Mapping) and key in values):
                raise EnvError(f"The {name} lacks a part that observation_space declares: it must have {key!r}.")
            put(target[key], rows, values[key], f"{name}[{key!r}]")
        return
    try:
        if type(values) is not np.ndarray or values.dtype != target.dtype:
            values = without_loss(as_numbers(values), target.dtype)
    except ValueError as error:
        raise EnvError(f"The {name} {error}. Correct it, or observation_space.") from None
    if values.shape != target[rows].shape:
        raise EnvError(
            f"The {name} has shape {values.shape}, but observation_space declares {target[rows].shape}. "
            "Correct the one or the other."
        )
    target[rows] = values
