"""PettingZoo's parallel environments, for one policy that all their agents share.

Each copy of the environment has a row for every agent that it may have. A row whose agent has left, or has yet to join,
is a filler row, from which nothing is learned.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Dict

from hotloop.envs.base import call_outermost
from hotloop.envs.endings import as_success
from hotloop.envs.host import HostEnv, require_distinct
from hotloop.envs.origin import is_a
from hotloop.envs.results import is_start, one_for_each, put
from hotloop.errors import EnvError, SpaceError
from hotloop.trees import Tree, tree_map


def is_pettingzoo(env: object) -> bool:
    return is_a(env, "pettingzoo", "ParallelEnv") or is_a(env, "pettingzoo", "AECEnv")


class ParallelEnvs(HostEnv):
    """Resets a copy within the step in which its last agent leaves."""

    def __init__(self, envs: Sequence[Any], device: torch.device) -> None:
        if is_a(envs[0], "pettingzoo", "AECEnv"):
            raise EnvError(
                "This PettingZoo environment has its agents take turns, and only parallel ones can be trained on. "
                "Make it with its module's parallel_env(), or wrap it in pettingzoo.utils.aec_to_parallel."
            )
        require_distinct(envs)
        self.envs, self.names = list(envs), list(getattr(envs[0], "possible_agents", None) or ())
        if not self.names:
            raise EnvError("The environment has no possible_agents. List there every agent that it may have.")
        self.agents_per_copy = len(self.names)
        space, actions = (self._shared(kind) for kind in ("observation_space", "action_space"))
        self._has_mask_in_obs = isinstance(space, Dict) and "action_mask" in space.spaces
        if self._has_mask_in_obs:
            space = _without_mask(space.spaces)
            space = Dict(space) if isinstance(space, dict) else space
        super().__init__(len(envs) * len(self.names), space, actions, device)
        self._rows = [
            {name: number * len(self.names) + i for i, name in enumerate(self.names)} for number in range(len(envs))
        ]
        self._is_playing, self._has_joined = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        self._infos: list[Mapping[str, Any]] = [{}] * self.num_envs
        example = copy.deepcopy(space)
        example.seed(0)
        for row in range(self.num_envs):  # a filler row must hold an observation of the space too
            put(self.host.obs, row, example.sample())
        put(self.host.next_obs, slice(None), self.host.obs)

    def _shared(self, kind: str) -> Any:
        first, *others = self.names
        space: gym.Space = getattr(self.envs[0], kind)(first)
        for name in others:
            if (other := getattr(self.envs[0], kind)(name)) != space:
                remedy = "pad_observations_v0" if kind == "observation_space" else "pad_action_space_v0"
                raise SpaceError(
                    f"The agents share one policy, so they need one {kind}, but {first!r} has {space} and {name!r} "
                    f"has {other}. Make them equal with a wrapper, such as SuperSuit's {remedy}."
                )
        return space

    def _reset(self, seed: int) -> None:
        for number in range(len(self.envs)):
            self._begin(number, int(seed) + number)

    def _begin(self, number: int, seed: int | None = None) -> None:
        env, rows = self.envs[number], list(self._rows[number].values())
        if not is_start(start := env.reset(seed=seed)) or not env.agents:
            raise EnvError("A parallel environment's reset must set its agents, and return (observations, infos).")
        self._is_playing[rows] = self._has_joined[rows] = False
        self.host.legal[rows] = True
        if seed is not None and not self.masked:
            first_info = (start[1] or {}).get(env.agents[0]) or {}
            self.masked = self._offers_mask({"action_mask": None} if self._has_mask_in_obs else first_info)
        self._let_join(number, start[0], start[1] or {})

    def _let_join(self, number: int, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        for name in self.envs[number].agents:
            if name not in self._rows[number]:
                raise EnvError(f"The agent {name!r} is not among the environment's possible_agents. List it there.")
            if not self._has_joined[row := self._rows[number][name]]:
                self._is_playing[row] = self._has_joined[row] = True
                self._show(name, row, observations, infos.get(name) or {}, self.host.obs, self.host.legal)

    def _show(
        self,
        name: Any,
        row: int,
        observations: Mapping[Any, Any],
        info: Mapping[str, Any],
        obs: Tree,
        legal: np.ndarray,
    ) -> None:
        """Write one agent's observation and mask into its row of `obs` and `legal`."""
        if name not in observations:
            raise EnvError(f"The environment gave no observation for {name!r}. An agent gets one in its last step too.")
        seen = observations[name]
        put(obs, row, _without_mask(seen) if self._has_mask_in_obs else seen, f"observation of {name!r}")
        if self.masked:
            mask = seen["action_mask"] if self._has_mask_in_obs else info.get("action_mask")
            legal[row] = self._checked_mask(mask, final=not self._is_playing[row])

    def _send(self, action: Tree) -> None:
        self._action = action

    def _collect(self) -> None:
        host = self.host
        host.valid[:] = self._is_playing
        host.reward[:] = host.terminated[:] = host.truncated[:] = host.success[:] = self.endings.was_over[:] = 0
        for number, env in enumerate(self.envs):
            rows = {name: row for name, row in self._rows[number].items() if self._is_playing[row]}
            actions = {name: tree_map(lambda x: x[row], self._action) for name, row in rows.items()}  # noqa: B023
            observations, *outcomes, infos = env.step(actions)
            for name, row in rows.items():
                self._infos[row] = info = dict(infos.get(name) or {})
                self._note_outcome(name, row, outcomes, info, is_listed=name in env.agents)
                self._show(name, row, observations, info, host.next_obs, host.next_legal)
                put(host.obs, row, tree_map(lambda x: x[row], host.next_obs))  # noqa: B023
                host.legal[row] = host.next_legal[row] if self._is_playing[row] else True
            self._let_join(number, observations, infos)
            if not self._is_playing[own := list(self._rows[number].values())].any():
                self.endings.was_over[own] = ~self._has_joined[own]  # an evaluation must not wait for these
                self._begin(number)

    def _note_outcome(
        self, name: Any, row: int, outcomes: list[Mapping[Any, Any]], info: Mapping[str, Any], is_listed: bool
    ) -> None:
        host = self.host
        for label, values in zip(("reward", "terminated", "truncated"), outcomes, strict=True):
            getattr(host, label)[row] = one_for_each(values.get(name, 0), 1, f"{label} of {name!r}")[0]
        self._is_playing[row] = not (host.terminated[row] or host.truncated[row])
        if self._is_playing[row] and not is_listed:
            raise EnvError(f"{name!r} has left the environment's agents unannounced. Terminate or truncate it then.")
        if (success := as_success(info.get("success", info.get("is_success")))) is not None:
            host.success[row], self.reports_success = success, True

    def infos_of_step(self) -> list[tuple[Any, np.ndarray]]:
        return [(self._infos, self.host.valid)]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return [call_outermost([env, env.unwrapped], name, args, kwargs) for env in self.envs]

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


def _without_mask(parts: Mapping[str, Any]) -> Any:
    """PettingZoo's games put what an agent sees under "observation", beside its "action_mask"."""
    rest = {key: part for key, part in parts.items() if key != "action_mask"}
    return rest["observation"] if rest.keys() == {"observation"} else rest
