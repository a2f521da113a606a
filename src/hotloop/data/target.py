"""What a dataset needs to know of the environment that it is meant for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from hotloop.envs import EnvLike, TensorEnv
from hotloop.envs.sharing import borrowed
from hotloop.envs.singles import SingleEnvs
from hotloop.spaces.structure import space_from_json, space_to_json


class Target(NamedTuple):
    """Every field is None where it is unknown."""

    observation_space: gym.Space | None = None
    action_space: gym.Space | None = None
    env: gym.Env | None = None
    time_limit: int | None = None

    @classmethod
    def of(cls, batch: TensorEnv) -> "Target":
        env = batch.envs[0] if isinstance(batch, SingleEnvs) else None
        limit = env.spec.max_episode_steps if env is not None and env.spec else None
        return cls(batch.observation_space, batch.action_space, env, limit)

    def to_json(self) -> dict[str, Any]:
        """All but the environment itself."""
        spaces = [None if space is None else space_to_json(space) for space in self[:2]]
        return {"spaces": spaces, "time_limit": self.time_limit}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Target":
        observations, actions = (None if space is None else space_from_json(space) for space in saved["spaces"])
        return cls(observations, actions, None, saved["time_limit"])

    @property
    def spec(self) -> EnvSpec | None:
        return None if self.env is None else self.env.spec

    @property
    def spec_json(self) -> str | None:
        if (spec := self.spec) is None:
            return None
        with suppress(TypeError, ValueError):
            return spec.to_json()
        return EnvSpec(spec.id).to_json()  # it was built from Python objects, so only its id can be written down


@contextmanager
def opened(env: EnvLike | None) -> Iterator[Target]:
    if env is None:
        yield Target()
        return
    with nullcontext(env) if isinstance(env, TensorEnv) else borrowed(env) as batch:
        yield Target.of(batch)


def plain_id(spec_json: str | None) -> str | None:
    """The id in a spec, unless making it would import a module or read a file that the dataset names."""
    name = json.loads(spec_json)["id"] if spec_json else None
    return name if isinstance(name, str) and ":" not in name and not name.lower().endswith(".cfg") else None
