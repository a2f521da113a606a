"""Gymnasium vector environments, in all three autoreset modes."""

import copy
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from hotloop.envs.host import EVERY_ROW, HostEnv
from hotloop.envs.infos import as_columns, column, names_in, read_column
from hotloop.envs.results import name_old_step, one_for_each, put
from hotloop.envs.wrappers import all_layers
from hotloop.errors import EnvError, warn
from hotloop.trees import Tree, tree_leaves, tree_map

# Without shared memory, a worker whose episode has ended takes its next step for a reset, even after `reset`.
_stale_workers = weakref.WeakKeyDictionary[AsyncVectorEnv, np.ndarray]()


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
    _latest_info: Any = None

    def __init__(self, env: Any, device: torch.device) -> None:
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
        self._may_lose_finals = same_step and isinstance(members, AsyncVectorEnv)
        if same_step and isinstance(members, SyncVectorEnv):
            keep_final_observations(members)
        self._mask_method: Callable[[], Sequence[Any]] | None = None
        self._every_row, self._has_failed = np.ones(env.num_envs, dtype=bool), False
        self._keeps_resets = isinstance(members, AsyncVectorEnv) and not members.shared_memory

    def _start(self, seed: int) -> tuple[Tree, Any]:
        return self.env.reset(seed=seed)

    def _dispatch(self, action: Tree) -> None:
        self.env.step_async(action)

    def _receive(self) -> tuple[Any, ...]:
        return self.env.step_wait()

    def _find_mask_method(self) -> Callable[[], Sequence[Any]] | None:
        """`action_masks`, of the whole or of each member."""
        members = self.env.unwrapped
        if isinstance(members, SyncVectorEnv | AsyncVectorEnv):
            has_it = all(members.call("has_wrapper_attr", "action_masks"))
            return (lambda: members.call("action_masks")) if has_it else None
        return getattr(members, "action_masks", None)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        self._has_failed = True
        try:
            yield
        except (EOFError, ConnectionError) as error:
            if not any(vars(layer).get("processes") for layer in all_layers(self.env)):
                raise
            raise EnvError(
                f"A process of {self._name} has died ({error!r}). Build the environments anew, and load the last "
                "checkpoint with them."
            ) from error
        except ValueError as error:
            name_old_step(error)
            raise
        self._has_failed = False

    def _finish_step(self) -> tuple[Any, ...]:
        self._in_flight = False
        return self._receive() if self.overlaps else self.env.step(self._action)

    def _reset(self, seed: int) -> None:
        with self._naming_failures():
            if self._in_flight:
                self._collect()  # or its results would be taken for the reset's
            self._take_pending_resets()
            obs, info = self._start(seed)
            info = as_columns(info)
            if not self.masked and "action_mask" not in info and (method := self._find_mask_method()):
                self._mask_method = method if self._can_use_mask_method() else None
            info = self._with_masks(info)
        self._awaiting_reset[:] = False
        self.masked = self._offers_mask(info)
        put(self.host.obs, EVERY_ROW, obs)
        self._put_masks(self.host.legal, self._every_row, info)

    def _take_pending_resets(self) -> None:
        workers = self.env.unwrapped
        for i in np.flatnonzero(_stale_workers.pop(workers, ())) if self._keeps_resets else ():
            workers.parent_pipes[i].send(("step", None))
            workers.parent_pipes[i].recv()

    def _with_masks(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._mask_method is None:
            return info
        return {**info, "action_mask": self._mask_method(), "_action_mask": self._every_row}

    def _send(self, action: Tree) -> None:
        self._action = action
        if self.overlaps:
            with self._naming_failures():
                self._dispatch(action)
            self._in_flight = True

    def _collect(self) -> None:
        host, count = self.host, self.num_envs
        with self._naming_failures():
            obs, reward, terminated, truncated, self._latest_info = self._finish_step()
            info = self._with_masks(as_columns(self._latest_info))
        host.terminated[:] = one_for_each(terminated, count, "terminated")
        host.truncated[:] = one_for_each(truncated, count, "truncated")
        host.valid[:] = ~self._awaiting_reset
        host.reward[:] = np.where(host.valid, one_for_each(reward, count, "reward"), 0)
        ended = host.terminated | host.truncated
        if self.mode is AutoresetMode.NEXT_STEP:
            self._awaiting_reset = ended
            if self._keeps_resets:
                _stale_workers[self.env.unwrapped] = ended.copy()
        put(host.next_obs, EVERY_ROW, obs)
        if self.mode is AutoresetMode.SAME_STEP and "final_obs" not in info and ended.any():
            self.warn_of_no_final_observation(self._name)
            put(host.next_obs, ended, tree_map(lambda x: x[ended], host.obs))
        put(host.obs, EVERY_ROW, obs)
        self._put_masks(host.legal, ~ended, info)
        host.next_legal[:] = host.legal
        host.success.fill(False)
        self._read_progress(info, host.valid & ~ended)
        if ended.any():
            self._end_episodes(ended, info)

    def _read_progress(self, info: Mapping[str, Any], rows: np.ndarray) -> None:
        for key in ("is_success", "success"):
            self.reports_success |= read_column(info, key, self.host.success, rows)
        self.endings.has_lives |= read_column(info, "lives", self.endings.lives, rows)

    def _read_reports(self, infos: Sequence[Mapping[str, Any]], ended: np.ndarray) -> None:
        """Read `info["episode"]`. Later infos win, so those of the innermost recording wrapper must come last.

        An outermost `RecordEpisodeStatistics` is ignored, since it has only summed the rewards that arrive here too.
        """
        self.endings.reports[:, ended] = math.nan
        for info in () if isinstance(self.env, RecordEpisodeStatistics) else infos:
            for key, target in zip("rl", self.endings.reports, strict=True):
                read_column(info.get("episode"), key, target, ended & info.get("_episode", True))

    def _end_episodes(self, ended: np.ndarray, info: Mapping[str, Any]) -> None:
        host = self.host
        final_info = as_columns(info.get("final_info")) if self.mode is AutoresetMode.SAME_STEP else info
        self._read_progress(final_info, ended)
        self._read_reports([info, final_info], ended)
        self._put_masks(host.next_legal, ended, final_info, final=True)

        if self.mode is AutoresetMode.NEXT_STEP:
            host.legal[ended] = True  # the filler step ignores its action
            return
        if self.mode is AutoresetMode.DISABLED:
            obs, info = self.env.reset(options={"reset_mask": ended.copy()})
            info = self._with_masks(as_columns(info))
            put(host.obs, ended, tree_map(lambda _, x: x[ended], host.obs, obs))
        elif "final_obs" in info:
            finals = info["final_obs"]  # one for each, or dense arrays in native vector environments
            for i in np.flatnonzero(ended).tolist():
                is_listed = isinstance(finals, np.ndarray | list)
                put(host.next_obs, i, finals[i] if is_listed else tree_map(lambda x: x[i], finals))  # noqa: B023
                if self._may_lose_finals:
                    self._check_final_observation(i)
        self._put_masks(host.legal, ended, info)

    def _check_final_observation(self, i: int) -> None:
        pairs = zip(tree_leaves(self.host.next_obs), tree_leaves(self.host.obs), strict=True)
        arrays = [(final[i], first[i]) for final, first in pairs if final.ndim > 1]
        self._may_lose_finals = False
        if arrays and all(np.array_equal(*pair) for pair in arrays):
            warn(
                "An episode's final observation equals the next one's first. If the environment reuses its "
                "observation array, same-step autoreset has overwritten it: return copies, or use another mode."
            )

    def _put_masks(self, target: np.ndarray, rows: np.ndarray, info: Mapping[str, Any], final: bool = False) -> None:
        if self.masked:
            given = info.get("_action_mask", np.full(self.num_envs, "action_mask" in info))
            for i in np.flatnonzero(rows):
                target[i] = self._checked_mask(info["action_mask"][i] if given[i] else None, final)

    def infos_of_step(self) -> list[tuple[Any, np.ndarray]]:
        info, valid, ended = self._latest_info, self.host.valid, self.host.terminated | self.host.truncated
        if self.mode is not AutoresetMode.SAME_STEP:
            return [(info, valid)]
        finals = [column(info, "final_info", valid & ended)] if "final_info" in names_in(info) else []
        return [(info, valid & ~ended), *finals]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        members = self.env.unwrapped
        if not isinstance(members, SyncVectorEnv | AsyncVectorEnv):
            return super().call(name, *args, **kwargs)
        if all(members.call("has_wrapper_attr", name)):  # asked first, since an error ends a worker
            with self._naming_failures():
                return list(members.call(name, *args, **kwargs))
        return super().call(name, *args, **kwargs)

    def call_targets(self) -> list[Any]:
        return [layer for layer in all_layers(self.env) if hasattr(layer, "num_envs")]

    def simulator_method(self, name: str) -> Callable[..., Any] | None:
        """Workers may be in the middle of a step when it is called, so it is that of one more copy, made here."""
        if self._local_copy is None and (factories := getattr(self.env.unwrapped, "env_fns", None)):
            self._local_copy = factories[0]()
        has_it = self._local_copy is not None and self._local_copy.has_wrapper_attr(name)
        return self._local_copy.get_wrapper_attr(name) if has_it else None

    def close(self) -> None:
        """Workers that have died or hung, as after a signal to the whole job, would keep an orderly close waiting."""
        workers = [process for layer in all_layers(self.env) for process in vars(layer).get("processes", ())]
        if workers and (self._has_failed or not all(process.is_alive() for process in workers)):
            for process in workers:
                process.kill()
            with suppress(Exception):  # it can only say that they are gone
                self.env.close()
        else:
            self.env.close()
        if self._local_copy is not None:
            self._local_copy.close()
