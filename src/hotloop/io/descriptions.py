"""Algorithms, tasks and environment states as JSON values and tensors, so that nothing needs pickle."""

import dataclasses
import os
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from hotloop.agents import BUILT_IN
from hotloop.contract import Algorithm, Spec, declared
from hotloop.envs.ids import FormerId
from hotloop.envs.make import can_rebuild
from hotloop.envs.setups import EnvKwargs, Setup, Wrappers
from hotloop.envs.variants import Variant, with_setup
from hotloop.errors import CheckpointError, SettingError, warn
from hotloop.io.own_settings import as_plain, default_of, fields_of, is_plain, values_of
from hotloop.settings import Checked, alternatives, declarations, fill_defaults
from hotloop.spaces import ActionCodec, ImageLayout, ObservationCodec
from hotloop.spaces.images import InputRules, ToImage, ToValues, box_conversion
from hotloop.spaces.matching import bounds_within, matched_leaves, mismatch, require_distinct_names, same_bounds
from hotloop.spaces.structure import space_from_json, space_to_json, space_tree
from hotloop.system.own_code import code_name_of
from hotloop.trees import tree_leaves


class Task(NamedTuple):
    """What a policy must know of its environment, in the environment's units."""

    observation_space: gym.Space
    action_space: gym.Space
    masked: bool = False
    image_layout: ImageLayout = "auto"
    env_id: str | None = None
    has_rewards: bool = True
    input_rules: InputRules = "own-encoder"
    has_env: bool = True  # False for a run on a dataset alone
    infers_bounds: bool = False  # whether the action bounds are only the range of a dataset's actions
    setup: Setup = Setup()  # the environment's arguments and wrappers

    def codecs(self, device: torch.device) -> tuple[ObservationCodec, ActionCodec]:
        require_distinct_names(self.observation_space, "observation_space")
        require_distinct_names(self.action_space, "action_space")
        observations = ObservationCodec(self.observation_space, device, self.image_layout, self.input_rules)
        return observations, ActionCodec(self.action_space, device)

    def spec(self) -> Spec:
        observations, actions = self.codecs(torch.device("cpu"))
        return Spec(observations.space, actions.space, self.masked, self.has_rewards)

    def to_json(self) -> dict[str, Any]:
        saved = {k: space_to_json(v) if isinstance(v, gym.Space) else v for k, v in self._asdict().items()}
        del saved["setup"]
        setup = {"env_kwargs": self.setup.recorded_kwargs(), "wrappers": self.setup.recorded_wrappers()}
        # A version that knows of no setup refuses these two keys, and still opens a file without them.
        return saved | setup if self.setup else saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Task":
        spaces: dict[str, Any] = {name: space_from_json(saved[name]) for name in ("observation_space", "action_space")}
        values = saved | spaces
        setup = Setup.found(values.pop("env_kwargs", {}), values.pop("wrappers", []))
        task = cls(**values, setup=setup)
        if not isinstance(task.env_id, str | None) or {type(task.masked), type(task.has_rewards)} != {bool}:
            raise TypeError("the task has a value of the wrong type")
        return task

    def saved_env(self) -> str:
        """The recorded id. A file must never choose what is imported or run, so only a plain id will do."""
        how = "as env=, or as --env on the command line."
        if not self.has_env:
            raise CheckpointError(f"This was trained on a dataset alone, and has no environment. Pass one {how}")
        if self.env_id is None or names_code(self.env_id):
            origin = "not given by an id" if self.env_id is None else repr(self.env_id)
            raise CheckpointError(f"The environment was {origin}, so loading does not rebuild it. Pass it again {how}")
        return self.env_id

    def recipe(self, env: Any, env_kwargs: EnvKwargs | None = None, wrappers: Wrappers | None = None) -> Any:
        """`env` as a policy of this task is to play it: with the task's arguments and wrappers, or those given."""
        if isinstance(env, Variant):  # which has its own
            return env
        return with_setup(self.meaning_of(env), self.setup_for(env, env_kwargs, wrappers))

    def setup_for(self, env: Any, kwargs: EnvKwargs | None, wrappers: Wrappers | None, prefix: str = "") -> Setup:
        """An environment that is built already is taken as it is, with a warning if it may lack something."""
        is_same = os.fspath(env) == self.env_id if isinstance(env, str | os.PathLike) else self.env_id is None
        setup = (self.setup if is_same else self.setup.for_another(env)).changed(kwargs, wrappers, is_same, prefix)
        if can_rebuild(env):
            return setup
        if inherited := Setup(setup.kwargs if kwargs is None else {}, setup.wrappers if wrappers is None else ()):
            warn(
                f"The policy was trained with {inherited}, which cannot be added to a {type(env).__name__} that is "
                f"built already. Pass an id or a factory, or {prefix}env_kwargs={{}} and {prefix}wrappers=() to say "
                "that it is as you want it."
            )
        return Setup.of(kwargs, wrappers, prefix)

    def meaning_of(self, env: Any) -> Any:
        """`env`, but if that is the id which a task of format 1 had, with the meaning that it had then."""
        return FormerId(env) if self.input_rules == "format-1" and isinstance(env, str) and env == self.env_id else env

    def like(self, saved: "Task") -> "Task":
        """This task as the networks of a saved one read it: in its order of keys, and by its input rules.

        The spaces must fit. Values cross the border by name, so the environment keeps its own order.
        """
        saved.require_same_spaces(self.observation_space, self.action_space)
        relaid = saved._replace(image_layout=self.image_layout)
        if self.image_layout != "auto" and relaid._conversions() != saved._conversions():
            raise SettingError(
                f"image_layout={self.image_layout!r} would turn the images another way than the saved networks "
                f"know, which is {saved.image_layout!r}. Leave it out."
            )
        return self._replace(
            observation_space=saved.observation_space,
            action_space=saved.action_space,
            image_layout=saved.image_layout,
            input_rules=saved.input_rules,
            infers_bounds=saved.infers_bounds,
        )

    def require_same_spaces(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        """Keys may come in any order. An observation's bounds may change, unless that gives its pixels other units."""
        for name, given, own in matched_leaves(observation_space, self.observation_space, "observation_space"):
            # Without bounds, as in a space that was inferred from a dataset, nothing is known of the scale.
            are_bounded = all(isinstance(leaf, Box) and leaf.is_bounded() for leaf in (given, own))
            if are_bounded and self._conversion(given).white != self._conversion(own).white:
                raise mismatch(name, given, f"{own}, which is another scale")
        for name, given, own in matched_leaves(action_space, self.action_space, "action_space"):
            if not (bounds_within(own, given) if self.infers_bounds else same_bounds(given, own)):
                raise mismatch(name, given, own)

    def _conversion(self, box: Any) -> ToImage | ToValues:
        return box_conversion(box, "The observation", self.image_layout, self.input_rules)

    def _conversions(self) -> list[ToImage | ToValues]:
        leaves = tree_leaves(space_tree(self.observation_space))
        return [self._conversion(leaf) for leaf in leaves if isinstance(leaf, Box)]


def input_rules_for(algorithm: Algorithm) -> InputRules:
    """The rules of a new run. Any network but a built-in one may want a grid's axes."""
    has_built_in_networks = any(
        getattr(type(algorithm), "controller", None) is kind.controller for kind in BUILT_IN.values()
    )
    return "default-encoder" if has_built_in_networks and not getattr(algorithm, "encoder", None) else "own-encoder"


def names_code(env_id: str) -> bool:
    """Whether making this environment imports a module, or runs a scenario, of the id's own choosing."""
    return ":" in env_id or env_id.lower().endswith(".cfg")


def algorithm_to_json(algorithm: Algorithm, spec: Spec, source: str | None = None) -> dict[str, Any]:
    """`objects` names the settings that hold code, which are left out, unless that code comes with the class.

    `source` is the `module:Class` of a user's own algorithm, if it is known to have been given only plain settings.
    """
    settings, is_built_in = declared(algorithm, "resolved")(spec), type(algorithm) in BUILT_IN.values()
    plain = {name: value for name, value in values_of(settings).items() if is_plain(value) or _is_plain_table(value)}
    if is_built_in:
        objects = [name for name in fields_of(settings) if name not in plain]
    else:
        objects = [] if source else own_objects(algorithm)
    entry = {
        "name": type(algorithm).__name__,
        "built_in": is_built_in,
        "settings": {name: values_of(x) if isinstance(x, Checked) else as_plain(x) for name, x in plain.items()},
        "objects": objects,
    }
    return entry if is_built_in else entry | {"source": source or code_name_of(type(algorithm))}


def own_objects(algorithm: Any) -> list[str]:
    """The settings that hold code other than their defaults."""

    def is_default(value: Any, field: dataclasses.Field[Any]) -> bool:
        # A factory is called only for plain containers, since one that builds a network would draw random numbers.
        is_comparable = isinstance(value, dict | list | set) or dataclasses.is_dataclass(value)
        with suppress(ValueError, RuntimeError):  # of arrays, which == does not settle
            return value is field.default or (is_comparable and value == default_of(field))
        return False

    values = {name: x for name, x in values_of(algorithm).items() if not (is_plain(x) or _is_plain_table(x))}
    return [name for name, value in values.items() if not is_default(value, fields_of(algorithm)[name])]


def recorded_name(saved: dict[str, Any]) -> str:
    """What run.toml calls a manifest's algorithm. A user's own is never taken for the built-in one of its name."""
    if source := saved.get("source"):
        return str(source)
    is_a_namesake = not saved["built_in"] and saved["name"].upper() in BUILT_IN
    return "own-" * is_a_namesake + saved["name"].lower()


def algorithm_from_json(saved: dict[str, Any], for_policy: bool = False) -> Algorithm:
    """A policy does without the objects that only learning needs."""
    name, kind = saved["name"], BUILT_IN.get(saved["name"]) if saved["built_in"] else None
    needed = [setting for setting in saved["objects"] if not (for_policy and kind and setting in kind.learning_only)]
    if not saved["built_in"] or needed:
        what = f"{name} with your own {', '.join(needed)}" if saved["built_in"] else f"your own {name}"
        or_alone = ", or give Trainer.load only that code in changes=" * (saved["built_in"] and not for_policy)
        raise CheckpointError(
            f"This was saved from {what}, and a checkpoint holds no code. Pass it again as algorithm={or_alone}."
        )
    if kind is None or not declarations(kind).keys() >= saved["settings"].keys():
        raise CheckpointError(f"This was saved from a {name} that a newer hotloop has. Upgrade hotloop.")
    hints = declarations(kind)
    return as_saved(kind(**{name: setting_from_json(x, hints[name]) for name, x in saved["settings"].items()}), saved)


def as_saved(algorithm: Any, saved: dict[str, Any]) -> Any:
    """`algorithm`, in which a setting whose default has changed, and that is not given, is as the file had it."""
    older = declared(algorithm, "settings_of_older_files")
    had = {name: saved["settings"].get(name, value) for name, value in older.items()}
    return fill_defaults(algorithm, {name: setting_from_json(x, None) for name, x in had.items()})


def setting_from_json(value: Any, hint: Any) -> Any:
    """Lists become tuples, and a table becomes the settings of its own that the declaration `hint` allows."""
    for kind in alternatives(hint):
        if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Checked):
            return kind(**value)
    return tuple(value) if isinstance(value, list) else value


def _is_plain_table(value: Any) -> bool:
    return isinstance(value, Checked) and all(map(is_plain, values_of(value).values()))


def pack(state: Any, tensors: dict[str, Tensor]) -> Any:
    """`state` as JSON values, with its arrays moved into `tensors`. Each container becomes [kind, content].

    What `unpack` could not give back is refused here.
    """
    if isinstance(state, Tensor | np.ndarray | np.generic) and not isinstance(state, str):
        kind = "tensor" if isinstance(state, Tensor) else "array" if isinstance(state, np.ndarray) else "scalar"
        name = str(len(tensors))
        tensors[name] = _storable(state)
        return [kind, name]
    if isinstance(state, dict):
        return ["dict", [[pack(key, tensors), pack(value, tensors)] for key, value in state.items()]]
    if isinstance(state, list | tuple):
        return ["list" if isinstance(state, list) else "tuple", [pack(value, tensors) for value in state]]
    if not isinstance(state, str | int | float | None):
        raise _cannot_pack(f"a {type(state).__name__}")
    return state


def _storable(array: Tensor | np.ndarray | np.generic) -> Tensor:
    if isinstance(array, Tensor):
        if array.layout != torch.strided or array.is_complex() or array.is_quantized:
            raise _cannot_pack("a sparse, complex or quantised tensor")
        return array
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8 or np.ma.isMaskedArray(array):
        raise _cannot_pack(f"a NumPy {type(array).__name__} of {array.dtype}")
    return torch.from_numpy(np.array(array, f"={array.dtype.kind}{array.dtype.itemsize}"))


def _cannot_pack(what: str) -> CheckpointError:
    return CheckpointError(
        f"The environment's state_dict holds {what}. Use only tensors and arrays of real numbers, numbers, "
        "strings, and lists, tuples and dicts of these."
    )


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
