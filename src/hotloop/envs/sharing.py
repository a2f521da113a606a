"""A simulator of which there is only one instance, such as a robot, is lent out between two calls of `train`."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hotloop.envs.base import TensorEnv
from hotloop.envs.make import EnvLike, can_rebuild, make_env, make_on_own_device
from hotloop.envs.wrappers import all_layers

_holds: weakref.WeakSet["Hold"] = weakref.WeakSet()


class Hold:
    """A trainer's hold on its environments, which knows whether anyone else has played in them.

    `given` is the user's own object, if the trainer did not build them.
    """

    def __init__(self, env: TensorEnv, given: object) -> None:
        self.layers, self.was_lent = _layers(env), False
        self._in_users_reach = [] if given is None else [x for x in all_layers(given) if hasattr(x, "__dict__")]
        self._tripwires: list[_Tripwire] = []
        _lend(self.layers)
        _holds.add(self)

    def leave(self) -> None:
        """Watch `reset` and `step` from now on, so that the user's own calls to them are noticed too."""
        self.stop_watching()
        layers = self._in_users_reach
        self._tripwires = [_Tripwire(x, name) for x in layers for name in ("reset", "step") if hasattr(x, name)]

    def stop_watching(self) -> None:
        while self._tripwires:
            self.was_lent |= self._tripwires.pop().remove()

    def take_back(self) -> bool:
        """Whether the episodes are as they were left."""
        self.stop_watching()
        is_as_left = not self.was_lent
        _lend(self.layers)
        self.was_lent = False
        return is_as_left

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For reading the environments' state, which a tripwire is no part of."""
        was_watching = bool(self._tripwires)
        self.stop_watching()
        try:
            yield
        finally:
            if was_watching:
                self.leave()

    def release(self) -> None:
        self.stop_watching()
        _holds.discard(self)


class _Tripwire:
    """Stands in for one object's method until that is called. Nothing else shows for certain that a robot has moved."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.replaced, self.is_tripped = owner, name, vars(owner).get(name), False
        self.__wrapped__ = getattr(owner, name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.is_tripped = True
        self.remove()
        return self.__wrapped__(*args, **kwargs)

    def remove(self) -> bool:
        """Says whether it was tripped."""
        if vars(self.owner).get(self.name) is self:
            del vars(self.owner)[self.name]
            if self.replaced is not None:
                vars(self.owner)[self.name] = self.replaced
        return self.is_tripped


@contextmanager
def borrowed(
    env: EnvLike, num_envs: int | None = None, device: torch.device | str | None = None
) -> Iterator[TensorEnv]:
    """What is built here is closed afterwards, unless a factory has handed out a trainer's own simulator.

    Without a `device`, the environment keeps its own device and its own number of copies.
    """
    batch = make_on_own_device(env) if device is None else make_env(env, num_envs, device)
    is_in_training = _lend(_layers(batch))
    try:
        yield batch
    finally:
        if can_rebuild(env) and not is_in_training:
            batch.close()


def _lend(layers: set[int]) -> bool:
    holds = [hold for hold in _holds if not hold.layers.isdisjoint(layers)]
    for hold in holds:
        hold.stop_watching()
        hold.was_lent = True
    return bool(holds)


def _layers(env: TensorEnv) -> set[int]:
    """A task's physics may be shared without harm, so only what has episodes of its own counts."""
    return {id(layer) for layer in all_layers(env) if hasattr(layer, "close")}
