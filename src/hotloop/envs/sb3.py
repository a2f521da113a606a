"""Stable-Baselines3's `VecEnv`, read as a Gymnasium vector environment that resets within the step."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from hotloop.envs.origin import is_a
from hotloop.envs.vector import VectorAdapter, keep_final_observations
from hotloop.envs.wrappers import all_layers
from hotloop.trees import Tree


def is_sb3(env: object) -> bool:
    return is_a(env, "stable_baselines3", "VecEnv")


def _holds_gymnasium_envs(core: object) -> bool:
    return any(is_a(core, "stable_baselines3", name) for name in ("DummyVecEnv", "SubprocVecEnv"))


class Sb3Adapter(VectorAdapter):
    def __init__(self, env: Any, device: torch.device) -> None:
        vector = _AsGymnasium(env)
        super().__init__(vector, device)
        self._name, core = type(env).__name__, vector.core
        self.overlaps = self._may_lose_finals = is_a(core, "stable_baselines3", "SubprocVecEnv")
        if is_a(core, "stable_baselines3", "DummyVecEnv"):
            keep_final_observations(core)
        if is_a(core, "supersuit", "SB3VecEnvWrapper") and not isinstance(core.venv, _InSuperSuit):
            core.venv = _InSuperSuit(core.venv)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        core = self.env.core
        if not (_holds_gymnasium_envs(core) and all(core.env_method("has_wrapper_attr", name))):
            return super().call(name, *args, **kwargs)
        # Only a method takes arguments. A worker would die of calling anything else.
        is_method = args or kwargs or callable(core.env_method("get_wrapper_attr", name, indices=0)[0])
        return list(core.env_method(name, *args, **kwargs) if is_method else core.get_attr(name))

    def _find_mask_method(self) -> Callable[[], Sequence[Any]] | None:
        core = self.env.core
        if _holds_gymnasium_envs(core) and all(core.env_method("has_wrapper_attr", "action_masks")):
            return lambda: core.env_method("action_masks")
        return getattr(core, "action_masks", None) if hasattr(type(core), "action_masks") else None


class _AsGymnasium:
    """It is no `VectorEnv`, since some releases of that close themselves when they are dropped."""

    autoreset_mode = AutoresetMode.SAME_STEP
    metadata: ClassVar[dict[str, Any]] = {}

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.core = [layer for layer in all_layers(env) if is_sb3(layer)][-1]

    @property
    def unwrapped(self) -> "_AsGymnasium":
        return self

    def reset(self, *, seed: int | None = None) -> tuple[Tree, list[Any]]:
        self.env.seed(seed)
        return self.env.reset(), self._reset_infos()

    def step(self, actions: Tree) -> tuple[Any, ...]:
        return self._translated(*self.env.step(actions))

    def step_async(self, actions: Tree) -> None:
        self.env.step_async(actions)

    def step_wait(self) -> tuple[Any, ...]:
        return self._translated(*self.env.step_wait())

    def close(self) -> None:
        self.env.close()

    def _reset_infos(self) -> list[Any]:
        return list(vars(self.core).get("reset_infos") or [{}] * self.num_envs)

    def _translated(self, obs: Tree, reward: Any, done: Any, infos: Sequence[dict[str, Any]]) -> tuple[Any, ...]:
        done, infos = np.asarray(done, dtype=bool).reshape(-1), list(infos)
        truncated = done & np.array([info.get("TimeLimit.truncated", False) for info in infos], dtype=bool)
        # SuperSuit lays a new episode's info over the last one's.
        starts = list(infos) if is_a(self.core, "supersuit", "SB3VecEnvWrapper") else self._reset_infos()
        for i in np.flatnonzero(done).tolist():
            final = {"final_obs": infos[i]["terminal_observation"]} if "terminal_observation" in infos[i] else {}
            infos[i] = {**starts[i], "final_info": infos[i], **final}
        return obs, reward, done & ~truncated, truncated, infos


class _InSuperSuit:
    """What SuperSuit's `VecEnv` wraps. By itself that cannot be seeded, and passes time limits off as terminations."""

    def __init__(self, env: Any) -> None:
        self.env, self._seed = env, None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def seed(self, seed: Any = None) -> None:
        self._seed = seed

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        seed, self._seed = self._seed if seed is None else seed, None
        return self.env.reset(seed=seed, options=options)

    def step_wait(self) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, infos = self.env.step_wait()
        limits = np.logical_and(truncated, np.logical_not(terminated))
        infos = [{**info, "TimeLimit.truncated": limit} for info, limit in zip(infos, limits, strict=True)]
        return obs, reward, terminated, truncated, infos
