"""Recognising another package's objects without importing it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym


def is_a(thing: object, package: str, class_name: str) -> bool:
    return any(c.__name__ == class_name and c.__module__.partition(".")[0] == package for c in type(thing).__mro__)


def layers(env: Any) -> Iterator[Any]:
    """A Gymnasium environment's wrappers from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)
