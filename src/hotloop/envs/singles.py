"""Ordinary Gymnasium environments, stepped one after another."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from hotloop.envs.host import EVERY_ROW, HostEnv, put
from hotloop.envs.origin import layers
from hotloop.errors import EnvError
from hotloop.trees import Tree, tree_leaves, tree_map


class SingleEnvs(HostEnv):
    """Resets each environment within the step that ends its episode, so there are no filler rows."""

    def __init__(self, envs: Sequence[gym.Env], device: torch.device) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise EnvError("The factory returned the same environment twice. Make a new one on each call.")
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, device)
        self.envs = list(envs)
        # For an environment that has just been reset: the seed or the generator state that it was reset from.
        self._began_from: list[int | dict[str, Any] | None] = [None] * len(envs)

    def _reset(self, seed: int) -> None:
        for i in range(self.num_envs):
            self._begin(i, seed + i)

    def _begin(self, i: int, seed: int | None = None) -> None:
        env = self.envs[i]
        self._began_from[i] = dict(env.np_random.bit_generator.state) if seed is None else seed
        obs, info = env.reset(seed=seed)
        put(self.host.obs, i, obs)
        self.masked = self.masked or (seed is not None and self._offers_mask(info))
        if self.masked:
            self.host.legal[i] = self._checked_mask(info.get("action_mask"))

    def _send(self, action: Tree) -> None:
        if type(action) is np.ndarray:
            self._actions = action.tolist() if action.ndim == 1 and action.dtype.kind == "i" else action
        else:
            self._actions = [tree_map(lambda x: x[i], action) for i in range(self.num_envs)]  # noqa: B023

    def _collect(self) -> None:
        host, finished, self._began_from = self.host, [], [None] * self.num_envs
        observations, rewards, terminations, truncations = host.next_obs, host.reward, host.terminated, host.truncated
        shape = observations.shape[1:] if type(observations) is np.ndarray else None
        for i, (env, action) in enumerate(zip(self.envs, self._actions, strict=True)):
            obs, rewards[i], terminated, truncated, info = env.step(action)
            terminations[i], truncations[i] = terminated, truncated
            if type(obs) is np.ndarray and obs.shape == shape:  # the common case, without a call
                observations[i] = obs
            else:
                put(observations, i, obs)
            if ended := terminated or truncated:
                success = info.get("success", info.get("is_success"))
                host.success[i] = bool(success)
                self.reports_success |= success is not None
                finished.append(i)
            if self.masked:
                host.legal[i] = host.next_legal[i] = self._checked_mask(info.get("action_mask"), final=ended)
        put(host.obs, EVERY_ROW, host.next_obs)
        for i in finished:
            self._begin(i)

    def simulator_method(self, name: str) -> Callable[..., Any] | None:
        return self.envs[0].get_wrapper_attr(name) if self.envs[0].has_wrapper_attr(name) else None

    def state_dict(self) -> dict[str, Any] | None:
        states = [self._state_of(i) for i in range(self.num_envs)]
        return None if None in states else {"envs": states, "obs": tree_leaves(self.host.obs)}

    def _state_of(self, i: int) -> dict[str, Any] | None:
        env = self.envs[i]
        if all(hasattr(layer, "state_dict") or type(layer) in _KNOWN_WRAPPERS for layer in layers(env)):
            parts = [_KNOWN_WRAPPERS.get(type(x), type(x)).state_dict(x) for x in layers(env)]
            return {"layers": parts, "generator": env.np_random.bit_generator.state}
        return None if self._began_from[i] is None else {"began_from": self._began_from[i]}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        for i, (env, saved) in enumerate(zip(self.envs, state["envs"], strict=True)):
            if "layers" in saved:
                savers = [(_KNOWN_WRAPPERS.get(type(x), type(x)), x) for x in layers(env)]
                if len(savers) != len(saved["layers"]) or not all(hasattr(k, "load_state_dict") for k, _ in savers):
                    return False
                for (kind, layer), part in zip(savers, saved["layers"], strict=True):
                    kind.load_state_dict(layer, part)
                env.np_random.bit_generator.state = saved["generator"]
                for array, rows in zip(tree_leaves(self.host.obs), state["obs"], strict=True):
                    array[i] = rows[i]
                self._began_from[i] = None
            elif isinstance(saved["began_from"], int):
                self._begin(i, saved["began_from"])
            else:
                env.np_random.bit_generator.state = saved["began_from"]
                self._begin(i)
        # A reset that draws on anything but np_random gives itself away here.
        return all(map(np.array_equal, tree_leaves(self.host.obs), state["obs"]))

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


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


# The wrappers that gymnasium.make adds, and how to save each.
_KNOWN_WRAPPERS: dict[type, Any] = {OrderEnforcing: _Stateless, PassiveEnvChecker: _Stateless, TimeLimit: _TimeLimit}
