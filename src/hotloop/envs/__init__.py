"""The batched tensor contract for environments, tasks that live on the device, and adapters for simulators."""

from hotloop.envs.atari import Atari
from hotloop.envs.base import Outcome, TensorEnv
from hotloop.envs.classic import Acrobot, CartPole, MountainCar, Pendulum
from hotloop.envs.doom import Doom
from hotloop.envs.make import EnvLike, make_env
from hotloop.envs.task import DeviceTask

__all__ = [
    "Acrobot",
    "Atari",
    "CartPole",
    "DeviceTask",
    "Doom",
    "EnvLike",
    "MountainCar",
    "Outcome",
    "Pendulum",
    "TensorEnv",
    "make_env",
]
