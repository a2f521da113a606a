"""The batched tensor contract for environments, and adapters that meet it."""

from hotloop.envs.base import Outcome, TensorEnv
from hotloop.envs.doom import Doom
from hotloop.envs.make import EnvLike, make_env

__all__ = ["Doom", "EnvLike", "Outcome", "TensorEnv", "make_env"]
