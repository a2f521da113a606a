"""Stable-Baselines3's `VecEnv`, read as a Gymnasium vector environment that resets within the step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from hotloop.envs.origin import is_a
from hotloop.envs.vector import VectorAdapter, keep_final_observations
from hotloop.trees import Tree

_KEYS = ("action_mask", "success", "is_success")  # all that is read of an info


def is_sb3(env: object) -> bool:
    return is_a(env, "stable_baselines3", "VecEnv")


class Sb3Adapter(VectorAdapter):
    def __init__(self, env: Any, device: torch.device) -> None:
        super().__init__(_AsGymnasium(env), device)
        self._name = type(env).__name__
        self.overlaps = self._suspicious = is_a(env.unwrapped, "stable_baselines3", "SubprocVecEnv")
        if is_a(env.unwrapped, "stable_baselines3", "DummyVecEnv"):
            keep_final_observations(env.unwrapped)


class _AsGymnasium(VectorEnv):
    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        self.env.seed(seed)
        return self.env.reset(), self._merged(self.env.unwrapped.reset_infos)

    def step(self, actions: Tree) -> Any:
        return self._translated(*self.env.step(actions))

    def step_async(self, actions: Tree) -> None:
        self.env.step_async(actions)

    def step_wait(self) -> tuple[Any, ...]:
        return self._translated(*self.env.step_wait())

    def _translated(self, obs: Tree, reward: Any, done: Any, infos: Sequence[dict[str, Any]]) -> tuple[Any, ...]:
        done = np.asarray(done, dtype=bool)
        truncated = done & np.array([info.get("TimeLimit.truncated", False) for info in infos], dtype=bool)
        resets = self.env.unwrapped.reset_infos
        info = self._merged([resets[i] if ended else infos[i] for i, ended in enumerate(done)])
        for i in np.flatnonzero(done).tolist():
            ending = {"final_info": _wanted(infos[i])}
            if "terminal_observation" in infos[i]:
                ending["final_obs"] = infos[i]["terminal_observation"]
            self._add_info(info, ending, i)
        return obs, reward, done & ~truncated, truncated, info

    def _merged(self, infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for i, info in enumerate(infos):
            self._add_info(merged, _wanted(info), i)
        return merged

    def close_extras(self, **options: Any) -> None:
        self.env.close()


def _wanted(info: dict[str, Any]) -> dict[str, Any]:
    return {key: info[key] for key in _KEYS if key in info}
