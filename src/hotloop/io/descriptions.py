"""Algorithms, tasks and environment states as JSON values and tensors, so that nothing needs pickle."""

import dataclasses
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from hotloop.agents import BUILT_IN
from hotloop.contract import Algorithm, Spec, declared
from hotloop.errors import CheckpointError, SpaceError
from hotloop.settings import Checked, alternatives, declarations
from hotloop.spaces import ActionCodec, ImageLayout, ObservationCodec
from hotloop.spaces.structure import space_from_json, space_to_json, space_tree
from hotloop.trees import tree_items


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

    def to_json(self) -> dict[str, Any]:
        return {k: space_to_json(v) if isinstance(v, gym.Space) else v for k, v in self._asdict().items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Task":
        spaces: dict[str, Any] = {name: space_from_json(saved[name]) for name in ("observation_space", "action_space")}
        task = cls(**saved | spaces)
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
            return {path: space_to_json(leaf) | {"low": 0, "high": 0} for path, leaf in tree_items(space_tree(space))}

        same_actions = space_to_json(action_space) == space_to_json(self.action_space)
        if outline(observation_space) != outline(self.observation_space) or not same_actions:
            raise SpaceError(
                f"The environment has observations {observation_space} and actions {action_space}, but the policy "
                f"has {self.observation_space} and {self.action_space}. Use the environment that it was trained on."
            )


def names_code(env_id: str) -> bool:
    """Whether making this environment imports a module, or runs a scenario, of the id's own choosing."""
    return ":" in env_id or env_id.lower().endswith(".cfg")


def algorithm_to_json(algorithm: Algorithm, spec: Spec) -> dict[str, Any]:
    """`objects` names the settings that hold code, which are left out."""
    settings = declared(algorithm, "resolved")(spec)
    values = _fields_of(settings) if dataclasses.is_dataclass(settings) else {}
    values = {name: _fields_of(value) if isinstance(value, Checked) else value for name, value in values.items()}
    plain = {
        name: value for name, value in values.items() if _is_plain(value) or _is_plain_table(settings, name, value)
    }
    return {
        "name": type(algorithm).__name__,
        "built_in": type(algorithm) in BUILT_IN.values(),
        "settings": plain,
        "objects": [name for name in values if name not in plain],
    }


def algorithm_from_json(saved: dict[str, Any], for_policy: bool = False) -> Algorithm:
    """A policy does without the objects that only learning needs."""
    name, kind = saved["name"], BUILT_IN.get(saved["name"]) if saved["built_in"] else None
    needed = [setting for setting in saved["objects"] if not (for_policy and kind and setting in kind.learning_only)]
    if not saved["built_in"] or needed:
        what = f"{name} with your own {', '.join(needed)}" if saved["built_in"] else f"your own {name}"
        raise CheckpointError(
            f"This was saved from {what}, and a checkpoint holds no code. Pass it again as algorithm=."
        )
    if kind is None or not declarations(kind).keys() >= saved["settings"].keys():
        raise CheckpointError(f"This was saved from a {name} that a newer hotloop has. Upgrade hotloop.")
    return kind(
        **{name: setting_from_json(value, declarations(kind)[name]) for name, value in saved["settings"].items()}
    )


def setting_from_json(value: Any, hint: Any) -> Any:
    """Lists become tuples, and a table becomes the settings of its own that the declaration `hint` allows."""
    for kind in alternatives(hint):
        if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Checked):
            return kind(**value)
    return tuple(value) if isinstance(value, list) else value


def _fields_of(settings: Any) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}


def _is_plain_table(settings: Any, name: str, value: Any) -> bool:
    return isinstance(getattr(settings, name), Checked) and all(map(_is_plain, value.values()))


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
