"""Gymnasium vector environments, in all three autoreset modes."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from hotloop.envs.host import EVERY_ROW, HostEnv, put
from hotloop.errors import warn
from hotloop.trees import Tree, tree_leaves, tree_map


class _CopyFinal(gym.Wrapper):
    def step(self, action: Any) -> Any:
        step = self.env.step(action)
        return (copy.deepcopy(step[0]), *step[1:]) if step[2] or step[3] else step


def keep_final_observations(vector: Any) -> None:
    """A same-step reset holds only a reference to the final observation, which an environment may overwrite."""
    vector.envs = [x if isinstance(x, _CopyFinal) else _CopyFinal(x) for x in vector.envs]


class VectorAdapter(HostEnv):
    """Where `overlaps` is true, the step is split into `_dispatch` and `_receive`."""

    _local_copy: Any = None

    def __init__(self, env: VectorEnv, device: torch.device) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, device)
        self.env: Any = env
        self._name = type(env.unwrapped).__name__
        self.overlaps, self._in_flight = isinstance(env, AsyncVectorEnv), False
        # Metadata is shared between instances in some releases, so it can name another environment's mode.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._awaiting_reset = np.zeros(env.num_envs, dtype=bool)
        # In this process we can prevent the loss of a final observation; in another, only notice it.
        members, same_step = env.unwrapped, self.mode is AutoresetMode.SAME_STEP
        self._suspicious = same_step and isinstance(members, AsyncVectorEnv)
        if same_step and isinstance(members, SyncVectorEnv):
            keep_final_observations(members)

    def _start(self, seed: int) -> tuple[Tree, dict[str, Any]]:
        return self.env.reset(seed=seed)

    def _dispatch(self, action: Tree) -> None:
        self.env.step_async(action)

    def _receive(self) -> tuple[Any, ...]:
        return self.env.step_wait()

    def _finish_step(self) -> tuple[Any, ...]:
        self._in_flight = False
        return self._receive() if self.overlaps else self.env.step(self._action)

    def _reset(self, seed: int) -> None:
        if self._in_flight:
            self._finish_step()  # or its results would be taken for the reset's
        obs, info = self._start(seed)
        self._awaiting_reset[:] = False
        self.masked = self._offers_mask(info)
        put(self.host.obs, EVERY_ROW, obs)
        self._put_masks(self.host.legal, ~self._awaiting_reset, info)

    def _send(self, action: Tree) -> None:
        self._action = action
        if self.overlaps:
            self._dispatch(action)
            self._in_flight = True

    def _collect(self) -> None:
        host = self.host
        obs, reward, host.terminated[:], host.truncated[:], info = self._finish_step()
        host.valid[:] = ~self._awaiting_reset
        host.reward[:] = np.where(host.valid, reward, 0)
        ended = host.terminated | host.truncated
        put(host.next_obs, EVERY_ROW, obs)
        if self.mode is AutoresetMode.SAME_STEP and "final_obs" not in info and ended.any():
            self.warn_of_no_final_observation(self._name)
            put(host.next_obs, ended, tree_map(lambda x: x[ended], host.obs))
        put(host.obs, EVERY_ROW, obs)
        self._put_masks(host.legal, ~ended, info)
        host.next_legal[:] = host.legal
        if self.mode is AutoresetMode.NEXT_STEP:
            self._awaiting_reset = ended
        if ended.any():
            self._end_episodes(ended, info)

    def _end_episodes(self, ended: np.ndarray, info: dict[str, Any]) -> None:
        host = self.host
        final_info = info.get("final_info", {}) if self.mode is AutoresetMode.SAME_STEP else info
        success = final_info.get("success", final_info.get("is_success"))
        host.success[:] = False if success is None else success
        self.reports_success |= success is not None
        self._put_masks(host.next_legal, ended, final_info, final=True)

        if self.mode is AutoresetMode.NEXT_STEP:
            host.legal[ended] = True  # the filler step ignores its action
            return
        if self.mode is AutoresetMode.DISABLED:
            obs, info = self.env.reset(options={"reset_mask": ended.copy()})
            put(host.obs, ended, tree_map(lambda _, x: x[ended], host.obs, obs))
        elif "final_obs" in info:
            finals = info["final_obs"]  # an object array, or dense arrays in native vector environments
            for i in np.flatnonzero(ended).tolist():
                final = finals[i] if isinstance(finals, np.ndarray) else tree_map(lambda x: x[i], finals)  # noqa: B023
                put(host.next_obs, i, final)
                if self._suspicious:
                    self._check_final_observation(i)
        self._put_masks(host.legal, ended, info)

    def _check_final_observation(self, i: int) -> None:
        pairs = zip(tree_leaves(self.host.next_obs), tree_leaves(self.host.obs), strict=True)
        arrays = [(final[i], first[i]) for final, first in pairs if final.ndim > 1]
        self._suspicious = False
        if arrays and all(np.array_equal(*pair) for pair in arrays):
            warn(
                "An episode's final observation equals the next one's first. If the environment reuses its "
                "observation array, same-step autoreset has overwritten it: return copies, or use another mode."
            )

    def _put_masks(self, target: np.ndarray, rows: np.ndarray, info: dict[str, Any], final: bool = False) -> None:
        if self.masked:
            given = info.get("_action_mask", np.full(self.num_envs, "action_mask" in info))
            for i in np.flatnonzero(rows):
                target[i] = self._checked_mask(info["action_mask"][i] if given[i] else None, final)

    def simulator_method(self, name: str) -> Callable[..., Any] | None:
        """Workers may be in the middle of a step when it is called, so it is that of one more copy, made here."""
        if self._local_copy is None and (factories := getattr(self.env.unwrapped, "env_fns", None)):
            self._local_copy = factories[0]()
        has_it = self._local_copy is not None and self._local_copy.has_wrapper_attr(name)
        return self._local_copy.get_wrapper_attr(name) if has_it else None

    def close(self) -> None:
        self.env.close()
        if self._local_copy is not None:
            self._local_copy.close()
