"""Ordinary Gymnasium environments, stepped one after another."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import PassiveEnvChecker

from hotloop.envs.base import call_outermost
from hotloop.envs.endings import NO_REPORT, as_success, report_in
from hotloop.envs.host import EVERY_ROW, HostEnv, require_distinct
from hotloop.envs.origin import layers
from hotloop.envs.results import as_info, name_old_step, one_for_each, put, reset_of
from hotloop.envs.wrappers import KNOWN_WRAPPERS, generator_state, set_generator_state
from hotloop.errors import EnvError, warn
from hotloop.trees import Tree, tree_items, tree_map

_NUMBERS = {float, int, bool, np.float32, np.float64, np.bool_}


class SingleEnvs(HostEnv):
    """Resets each environment within the step that ends its episode, so there are no filler rows."""

    def __init__(self, envs: Sequence[gym.Env], device: torch.device) -> None:
        require_distinct(envs)
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(envs[0], name, None), gym.Space):
                raise EnvError(f"The environment has no {name}. Set it in its constructor, from gymnasium.spaces.")
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, device)
        self.envs = list(envs)
        # For an environment that has just been reset: the seed or the generator state that it was reset from.
        self._began_from: list[int | dict[str, Any] | None] = [None] * len(envs)
        self._infos: list[Mapping[str, Any]] = [{}] * len(envs)
        self._asks_for_masks = self._warned_of_late_mask = False
        for env in envs:
            silence_checker(env)

    def _reset(self, seed: int) -> None:
        for i in range(self.num_envs):
            self._begin(i, seed + i)

    def _begin(self, i: int, seed: int | None = None) -> None:
        env = self.envs[i]
        self._began_from[i] = generator_state(env) if seed is None else seed
        obs, info = reset_of(env, seed)
        info = as_info(info)
        put(self.host.obs, i, obs)
        if seed is not None and not self.masked:
            has_method = i == 0 and "action_mask" not in info and env.has_wrapper_attr("action_masks")
            self._asks_for_masks = has_method and self._can_use_mask_method()
            if self._asks_for_masks:
                _warn_of_remapped_actions(env)
            self.masked = self._asks_for_masks or self._offers_mask(info)
        if self.masked:
            self.host.legal[i] = self._checked_mask(self._mask_of(env, info))

    def _mask_of(self, env: gym.Env, info: Mapping[str, Any], terminated: bool = False) -> Any:
        if not self._asks_for_masks:
            return info.get("action_mask")
        masks = None if terminated else env.get_wrapper_attr("action_masks")
        return masks() if callable(masks) else masks

    def _send(self, action: Tree) -> None:
        if type(action) is np.ndarray:
            self._actions = action.tolist() if action.ndim == 1 and action.dtype.kind == "i" else action
        else:
            self._actions = [tree_map(lambda x: x[i], action) for i in range(self.num_envs)]  # noqa: B023

    def _collect(self) -> None:
        host, finished, self._began_from = self.host, [], [None] * self.num_envs
        observations, rewards, terminations, truncations = host.next_obs, host.reward, host.terminated, host.truncated
        shape, dtype = (observations.shape[1:], observations.dtype) if type(observations) is np.ndarray else ((), None)
        if self.reports_success:
            host.success.fill(False)
        info: Mapping[str, Any]
        for i, (env, action) in enumerate(zip(self.envs, self._actions, strict=True)):
            try:
                obs, reward, terminated, truncated, info = env.step(action)
            except ValueError as error:
                name_old_step(error)
                raise
            if not (type(reward) in _NUMBERS and type(terminated) in _NUMBERS and type(truncated) in _NUMBERS):
                named = {"reward": reward, "terminated": terminated, "truncated": truncated}
                reward, terminated, truncated = (one_for_each(x, 1, name)[0] for name, x in named.items())
            rewards[i], terminations[i], truncations[i] = reward, terminated, truncated
            if type(obs) is np.ndarray and obs.shape == shape and obs.dtype is dtype:  # the usual, without a call
                observations[i] = obs
            else:
                put(observations, i, obs)
            if ended := bool(terminated or truncated):
                finished.append(i)
                self.endings.reports[:, i] = NO_REPORT
            if type(info) is not dict:
                info = as_info(info)
            self._infos[i] = dict(info) if ended else info  # the reset may write into the same dict
            if info:
                self._read_info(i, info, ended)
            if self.masked:
                host.legal[i] = host.next_legal[i] = self._checked_mask(self._mask_of(env, info, terminated), ended)
        if dtype is None:
            put(host.obs, EVERY_ROW, observations)
        else:
            host.obs[:] = observations
        for i in finished:
            self._begin(i)

    def _read_info(self, i: int, info: Mapping[str, Any], ended: bool) -> None:
        if (success := as_success(info.get("success", info.get("is_success")))) is not None:
            self.host.success[i], self.reports_success = success, True
        if isinstance(lives := info.get("lives"), int | np.integer):
            self.endings.lives[i], self.endings.has_lives = lives, True
        if ended:
            self.endings.reports[:, i] = report_in(info)
        if "action_mask" in info and not self.masked and not self._warned_of_late_mask:
            self._warned_of_late_mask = True
            warn("info['action_mask'] is not used, since reset does not give it. Put it into reset's info too.")

    def infos_of_step(self) -> list[tuple[Any, np.ndarray]]:
        return [(self._infos, self.host.valid)]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return [call_outermost(layers(env), name, args, kwargs) for env in self.envs]

    def simulator_method(self, name: str) -> Callable[..., Any] | None:
        return self.envs[0].get_wrapper_attr(name) if self.envs[0].has_wrapper_attr(name) else None

    def state_dict(self) -> dict[str, Any] | None:
        states = [self._state_of(i) for i in range(self.num_envs)]
        obs = dict(tree_items(self.host.obs))
        return None if None in states else {"envs": states, "obs": list(obs.values()), "obs_names": list(obs)}

    def _state_of(self, i: int) -> dict[str, Any] | None:
        env = self.envs[i]
        if all(hasattr(layer, "state_dict") or type(layer) in KNOWN_WRAPPERS for layer in layers(env)):
            parts = [KNOWN_WRAPPERS.get(type(x), type(x)).state_dict(x) for x in layers(env)]
            return {"layers": parts, "generator": generator_state(env)}
        return None if self._began_from[i] is None else {"began_from": self._began_from[i]}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        own = dict(tree_items(self.host.obs))
        arrays = [own[name] for name in state.get("obs_names", own)]  # the keys may have come in another order
        for i, (env, saved) in enumerate(zip(self.envs, state["envs"], strict=True)):
            if "layers" in saved:
                savers = [(KNOWN_WRAPPERS.get(type(x), type(x)), x) for x in layers(env)]
                if len(savers) != len(saved["layers"]) or not all(hasattr(k, "load_state_dict") for k, _ in savers):
                    return False
                for (kind, layer), part in zip(savers, saved["layers"], strict=True):
                    kind.load_state_dict(layer, part)
                set_generator_state(env, saved["generator"])
                for array, rows in zip(arrays, state["obs"], strict=True):
                    array[i] = rows[i]
                self._began_from[i] = None
            elif isinstance(saved["began_from"], int):
                self._begin(i, saved["began_from"])
            else:
                set_generator_state(env, saved["began_from"])
                self._begin(i)
        # A reset that draws on anything but np_random gives itself away here.
        return all(map(np.array_equal, arrays, state["obs"]))

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


def _warn_of_remapped_actions(env: gym.Env) -> None:
    for layer in takewhile(lambda layer: not hasattr(layer, "action_masks"), layers(env)):
        if isinstance(layer, gym.ActionWrapper):
            warn(
                f"action_masks() speaks of the actions inside {type(layer).__name__}, which may be other ones. "
                "Give that wrapper an action_masks() of its own."
            )


def silence_checker(env: gym.Env) -> None:
    """The checker that `gymnasium.make` adds would stop with an assertion at what hotloop converts or explains."""
    for layer in layers(env):
        if isinstance(layer, PassiveEnvChecker):
            vars(layer).update(reset=layer.env.reset, step=layer.env.step)
