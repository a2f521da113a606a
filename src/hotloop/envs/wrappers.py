"""The wrappers around a simulator, as far as this process can reach them, and the state that they keep."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, OrderEnforcing, PassiveEnvChecker, TimeLimit

from hotloop.envs.manager_based import ManagerBasedAdapter
from hotloop.errors import warn

_MOMENTS = ("mean", "var", "count")
_RUNNING_RETURNS = ("discounted_reward", "accumulated_reward", "returns")


def all_layers(env: Any) -> Iterator[Any]:
    """An adapter, the wrappers inside it, and their simulators: Gymnasium's, single or vector, and SB3's."""
    yield env
    own = getattr(env, "__dict__", {})  # a wrapper would pass the question on
    members = own.get("envs")
    for inner in members if isinstance(members, list | tuple) else [own.get("venv", own.get("env"))]:
        if hasattr(inner, "step") and inner is not env:
            yield from all_layers(inner)


class RunningStatistics:
    """Those of the normalising wrappers, and a curriculum's count of steps, which a resumed run must go on with."""

    def __init__(self, env: Any) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        self.of_observations: set[str] = set()  # the wrappers' names
        if isinstance(env, ManagerBasedAdapter):
            self._places["curriculum_steps"] = env, "curriculum_steps"
        for number, layer in enumerate(x for x in all_layers(env) if _moments_in(x)):
            own, kind = vars(layer), type(layer).__name__
            self._places |= {f"{number}/{kind}/{name}": (layer, name) for name in _RUNNING_RETURNS if name in own}
            for name, moments in _moments_in(layer).items():
                self._places |= {f"{number}/{kind}/{name}/{each}": (moments, each) for each in _MOMENTS}
                if name.startswith("obs") and own.get("norm_obs", True):
                    self.of_observations.add(kind)

    def warn_of_observations(self) -> None:
        for kind in self.of_observations:
            warn(
                f"{kind} standardises observations by statistics that a saved policy does not hold, and that a second "
                "environment lacks, so the policy will act on other inputs there. Remove it: hotloop's agents "
                "standardise their own inputs."
            )

    def state_dict(self) -> dict[str, np.ndarray]:
        return {key: np.array(getattr(*place)) for key, place in self._places.items()}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        for key in state.keys() & self._places.keys():
            shapes = state[key].shape, np.shape(getattr(*self._places[key]))
            if shapes[0] == shapes[1] or () in shapes:  # a number may have become an array of one
                setattr(*self._places[key], state[key].copy()[()])


def _moments_in(layer: Any) -> dict[str, Any]:
    found = {}
    for name, value in getattr(layer, "__dict__", {}).items():
        for key, part in value.items() if isinstance(value, dict) and name.endswith("rms") else [("", value)]:
            if type(part).__name__ == "RunningMeanStd" and isinstance(getattr(part, "mean", None), _NUMBERS):
                found[f"{name}{key}"] = part
    return found


_NUMBERS = (np.ndarray, np.generic, float)


class _Stateless:
    @staticmethod
    def state_dict(wrapper: gym.Wrapper) -> None:
        return None

    @staticmethod
    def load_state_dict(wrapper: gym.Wrapper, state: None) -> None:
        return None


class _TimeLimit:
    @staticmethod
    def state_dict(wrapper: Any) -> int:
        return wrapper._elapsed_steps

    @staticmethod
    def load_state_dict(wrapper: Any, state: int) -> None:
        wrapper._elapsed_steps = state


# How to save each of Gymnasium's common wrappers. `RunningStatistics` does it for those that normalise.
KNOWN_WRAPPERS: dict[type, Any] = {
    **dict.fromkeys((OrderEnforcing, PassiveEnvChecker, NormalizeObservation, NormalizeReward), _Stateless),
    TimeLimit: _TimeLimit,
}


def generator_state(env: Any) -> dict[str, Any] | None:
    """dm_control's tasks, among others, have NumPy's older kind of generator."""
    generator = env.np_random
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None


def set_generator_state(env: Any, state: dict[str, Any] | None) -> None:
    if state is not None and isinstance(env.np_random, np.random.RandomState):
        env.np_random.set_state(state)
    elif state is not None:
        env.np_random.bit_generator.state = state
