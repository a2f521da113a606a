"""Algorithms, tasks and environment states as JSON values and tensors, so that nothing needs pickle."""

import dataclasses
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from hotloop.agents import DQN, FMQ, MPC, PPO
from hotloop.contract import Algorithm, Spec
from hotloop.errors import CheckpointError, SpaceError
from hotloop.spaces import ActionCodec, ImageLayout, ObservationCodec
from hotloop.spaces.structure import space_from_record, space_record, space_tree
from hotloop.trees import tree_items

BUILT_IN: dict[str, Any] = {"DQN": DQN, "PPO": PPO, "FMQ": FMQ, "MPC": MPC}


class Task(NamedTuple):
    """What a policy must know of its environment, in the environment's units."""

    observation_space: gym.Space
    action_space: gym.Space
    masked: bool = False
    image_layout: ImageLayout = "auto"
    env_id: str | None = None
    has_rewards: bool = True

    def codecs(self, device: torch.device) -> tuple[ObservationCodec, ActionCodec]:
        return ObservationCodec(self.observation_space, device, self.image_layout), ActionCodec(
            self.action_space, device
        )

    def spec(self) -> Spec:
        observations, actions = self.codecs(torch.device("cpu"))
        return Spec(observations.space, actions.space, self.masked, self.has_rewards)

    def record(self) -> dict[str, Any]:
        return {k: space_record(v) if isinstance(v, gym.Space) else v for k, v in self._asdict().items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Task":
        spaces: dict[str, Any] = {
            name: space_from_record(record[name]) for name in ("observation_space", "action_space")
        }
        task = cls(**record | spaces)
        if not isinstance(task.env_id, str | None) or {type(task.masked), type(task.has_rewards)} != {bool}:
            raise TypeError("the task has a value of the wrong type")
        return task

    def saved_env(self) -> str:
        """The recorded id. A file must never choose what is imported or run, so only a plain id will do."""
        if self.env_id is None or names_code(self.env_id):
            origin = "a Python object" if self.env_id is None else repr(self.env_id)
            raise CheckpointError(
                f"The environment was {origin}, which loading does not rebuild. Pass it again as env."
            )
        return self.env_id

    def require_same_spaces(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        def outline(space: gym.Space) -> dict[str, Any]:
            return {path: space_record(leaf) | {"low": 0, "high": 0} for path, leaf in tree_items(space_tree(space))}

        same_actions = space_record(action_space) == space_record(self.action_space)
        if outline(observation_space) != outline(self.observation_space) or not same_actions:
            raise SpaceError(
                f"The environment has observations {observation_space} and actions {action_space}, but the policy "
                f"has {self.observation_space} and {self.action_space}. Use the environment that it was trained on."
            )


def names_code(env_id: str) -> bool:
    """Whether making this environment imports a module, or runs a scenario, of the id's own choosing."""
    return ":" in env_id or env_id.lower().endswith(".cfg")


def algorithm_record(algorithm: Algorithm, spec: Spec) -> dict[str, Any]:
    settings: Any = algorithm.resolved(spec) if hasattr(algorithm, "resolved") else algorithm
    fields = dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ()
    values = {field.name: getattr(settings, field.name) for field in fields}
    return {
        "name": type(algorithm).__name__,
        "built_in": type(algorithm) in BUILT_IN.values(),
        "settings": {name: value for name, value in values.items() if _is_plain(value)},
        "objects": [name for name, value in values.items() if not _is_plain(value)],
    }


def algorithm_from_record(record: dict[str, Any]) -> Algorithm:
    name = record["name"]
    if not record["built_in"] or record["objects"]:
        what = f"{name} with your own {', '.join(record['objects'])}" if record["built_in"] else f"your own {name}"
        raise CheckpointError(
            f"This was saved from {what}, and a checkpoint holds no code. Pass it again as algorithm=."
        )
    known = {field.name for field in dataclasses.fields(BUILT_IN[name])} if name in BUILT_IN else set()
    if not known or not known.issuperset(record["settings"]):
        raise CheckpointError(f"This was saved from a {name} that a newer hotloop has. Upgrade hotloop.")
    return BUILT_IN[name](**{k: tuple(v) if isinstance(v, list) else v for k, v in record["settings"].items()})


def pack(state: Any, tensors: dict[str, Tensor]) -> Any:
    """`state` as JSON values, with its arrays moved into `tensors`. Each container becomes [kind, content]."""
    if isinstance(state, Tensor | np.ndarray | np.generic):
        is_tensor, name = isinstance(state, Tensor), str(len(tensors))
        tensors[name] = state if isinstance(state, Tensor) else torch.from_numpy(np.array(state))
        return ["tensor" if is_tensor else "array" if isinstance(state, np.ndarray) else "scalar", name]
    if isinstance(state, dict):
        return ["dict", [[pack(key, tensors), pack(value, tensors)] for key, value in state.items()]]
    if isinstance(state, list | tuple):
        return ["list" if isinstance(state, list) else "tuple", [pack(value, tensors) for value in state]]
    if not _is_plain(state):
        raise CheckpointError(
            f"The environment's state_dict holds a {type(state).__name__}. Use only tensors, arrays, numbers, "
            "strings, and lists, tuples and dicts of these."
        )
    return state


def unpack(packed: Any, tensors: dict[str, Tensor]) -> Any:
    match packed:
        case ["tensor", name]:
            return tensors[name]
        case ["array", name]:
            return tensors[name].numpy()
        case ["scalar", name]:
            return tensors[name].numpy()[()]
        case ["dict", pairs]:
            return {unpack(key, tensors): unpack(value, tensors) for key, value in pairs}
        case [kind, values]:
            return (list if kind == "list" else tuple)(unpack(value, tensors) for value in values)
    return packed


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | Real | np.bool_)
