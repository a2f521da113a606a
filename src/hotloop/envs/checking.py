"""`check_env`: play a few episodes, and say everything that is wrong or doubtful at once."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from hotloop.envs.base import TensorEnv, check_start, random_actions
from hotloop.envs.border import Border
from hotloop.envs.host import MASK_IN_OBSERVATION
from hotloop.envs.ids import imported
from hotloop.envs.make import EnvLike, can_rebuild, is_device_task, is_game, is_single
from hotloop.envs.results import OLD_RESET, OLD_STEP, as_info, is_start, one_for_each, put
from hotloop.envs.setups import EnvKwargs, Setup, Wrappers
from hotloop.envs.sharing import borrowed
from hotloop.envs.singles import silence_checker
from hotloop.envs.variants import Variant, with_setup
from hotloop.envs.wrappers import RunningStatistics
from hotloop.errors import EnvError, HotloopError, HotloopWarning, warn
from hotloop.settings import require_count
from hotloop.spaces import ActionCodec
from hotloop.spaces.images import SMALLEST_PIXELS, white_of
from hotloop.spaces.structure import example_of, space_tree
from hotloop.spaces.values import fault_in
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

_REPEATED_STEPS = 20


def check_env(
    env: EnvLike,
    episodes: int = 3,
    *,
    seed: int = 0,
    max_steps: int = 2000,
    env_kwargs: EnvKwargs | None = None,
    wrappers: Wrappers = (),
) -> list[str]:
    """Play a few episodes of random legal actions, and report everything that is wrong with an environment.

    If there is any fault, this raises one `EnvError` that lists them all. Otherwise it warns of what is only
    suspicious, such as observations outside their bounds or a seed that does not repeat.

    Args:
        env: Anything that a trainer takes, such as an id, a factory or an environment. An object is reset and stepped,
            and stays open.
        episodes: How many episodes to play. The start of the first is then played again, to see whether it repeats.
        seed: Episode i is reset with `seed + i`, which also seeds its actions.
        max_steps: The most steps that are played of each episode.
        env_kwargs: Keyword arguments with which an id or a function makes the environment.
        wrappers: What to wrap it in, from the inside out, as for a trainer. What the outermost gives is checked.

    Returns:
        The text of each suspicion. The list is empty for a sound environment.
    """
    require_count(1, episodes=episodes, max_steps=max_steps)
    require_count(0, seed=seed)
    if setup := Setup.of(env_kwargs, wrappers):
        env = with_setup(env, setup)
    findings = _Findings()
    with warnings.catch_warnings(record=True) as caught, findings.noting("playing"), torch.no_grad():
        warnings.simplefilter("always", HotloopWarning)
        with borrowed(_leniently(env, findings)) as batch:
            _check_spaces(batch, findings)
            _play(batch, episodes, int(seed), max_steps, findings)
    warned = [str(x.message) for x in caught if x.category is HotloopWarning]
    suspicions = list(dict.fromkeys([*findings.suspicions.values(), *warned]))
    listed = "".join(f"\n- {text}" for text in suspicions)
    if findings.faults:
        faults = "".join(f"\n- {fault}" for fault in dict.fromkeys(findings.faults.values()))
        raise EnvError(f"The environment has faults:{faults}" + f"\nAlso doubtful:{listed}" * bool(suspicions))
    if suspicions:
        warn(f"The environment can be trained on, but this is doubtful:{listed}")
    return suspicions


class _Findings:
    """The first finding on each subject. A fault is an error, and a suspicion only a warning."""

    def __init__(self) -> None:
        self.faults: dict[str, str] = {}
        self.suspicions: dict[str, str] = {}

    @contextmanager
    def noting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except HotloopError as error:
            self.faults.setdefault(subject, str(error))
        except Exception as error:  # it is the user's code
            self.faults.setdefault(subject, f"The environment raised {error!r:.300}, so the check ends there.")


def _leniently(env: Any, findings: _Findings) -> Any:
    if isinstance(env, Variant):
        return env if env.is_batched else lambda: _leniently_if_single(env.single(), findings)
    env = imported(env)
    if isinstance(env, str) and not is_device_task(env) and not env.startswith("hotloop/") and not is_game(env):
        return lambda: _Lenient(gym.make(env), findings)
    if callable(env) and can_rebuild(env) and not is_device_task(env):
        return lambda: _leniently_if_single(env(), findings)
    return _leniently_if_single(env, findings)


def _leniently_if_single(env: Any, findings: _Findings) -> Any:
    return _Lenient(env, findings) if is_single(env) else env


class _Lenient(gym.Wrapper):
    """Notes and repairs what the adapter would stop at, so that the play goes on and finds more."""

    def __init__(self, env: gym.Env, findings: _Findings) -> None:
        super().__init__(env)
        self.findings = findings
        silence_checker(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "reset() got an unexpected keyword argument" not in str(error):
                raise
            self.findings.faults["reset"], result = OLD_RESET, self.env.reset()
        if not is_start(result):
            self.findings.faults["reset"], result = OLD_RESET, (result, {})
        return self._observation(result[0]), self._info(result[1])

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) == 4:
            self.findings.faults["step"], result = OLD_STEP, (*result[:3], False, result[3])
        numbers = dict.fromkeys(("reward", "terminated", "truncated"), 0.0)
        for name, value in zip(numbers, result[1:4], strict=True):
            with self.findings.noting(name):
                numbers[name] = one_for_each(value, 1, name)[0]
                if name != "reward" and numbers[name] not in (0, 1):
                    raise EnvError(f"{name} is {value}, not a flag. Check the order of what step returns.")
        return self._observation(result[0]), *numbers.values(), self._info(result[4])

    def _info(self, info: Any) -> Mapping[str, Any]:
        with self.findings.noting("info"):
            return as_info(info)
        return {}

    def _observation(self, obs: Any) -> Tree:
        arrays = tree_map(lambda x: x[None].numpy(), example_of(self.observation_space))
        self._put_each_part(arrays, obs, "observation")
        return tree_map(lambda x: x[0], arrays)

    def _put_each_part(self, arrays: Tree, obs: Any, name: str) -> None:
        if isinstance(arrays, dict) and isinstance(obs, Mapping):
            for key in obs.keys() - arrays.keys():
                self.findings.suspicions[f"{name}{key}"] = (
                    f"The {name} has {key!r}, which its space lacks, so it is unseen."
                )
            for key in arrays:
                if key in obs:
                    self._put_each_part(arrays[key], obs[key], f"{name}[{key!r}]")
            arrays = {key: part for key, part in arrays.items() if key not in obs}
        with self.findings.noting(f"form of {name}"):
            put(arrays, 0, obs, name)


def _check_spaces(env: TensorEnv, findings: _Findings) -> None:
    RunningStatistics(env).warn_of_observations()
    with findings.noting("actions"):
        for path, leaf in tree_items(space_tree(ActionCodec(env.action_space, env.device).space), "action_space"):
            if isinstance(leaf, Box) and not leaf.is_bounded():
                findings.suspicions[path] = f"{path} is unbounded, which SAC and MPC refuse. Give it its true bounds."
    if isinstance(env.observation_space, Dict) and "action_mask" in env.observation_space.spaces:
        findings.suspicions["mask"] = MASK_IN_OBSERVATION


def _play(env: TensorEnv, episodes: int, seed: int, max_steps: int, findings: _Findings) -> None:
    spaces, device = space_tree(env.observation_space), torch.device(env.device)
    border, ranges = Border(env.observation_space, env.num_envs, device), _ObservationRanges(spaces, findings)

    def episode(seed: int, steps: int) -> tuple[list[Tensor], bool | None, int]:
        """Of the first environment: its early observations and rewards, whether it terminated, and its length.

        The second is None if the episode has not ended.
        """
        choose, start = random_actions(env, seed), env.reset(seed)
        with findings.noting("start"):
            check_start(env, start, values=False)
        (obs, legal), history = start, list[Tensor]()
        ranges.add(obs)
        for step in range(1, steps + 1):
            outcome = border.conformed(env.step(choose(legal)))
            legal = outcome.legal
            ranges.add(outcome.next_obs)
            ranges.add(outcome.obs)
            if not outcome.reward.isfinite().all():
                findings.faults.setdefault("rewards", f"The reward was NaN or infinite at step {step}. Correct it.")
            if step <= _REPEATED_STEPS:
                history += [x[0].double().nan_to_num() for x in tree_leaves((outcome.next_obs, outcome.reward))]
            if outcome.terminated[0] or outcome.truncated[0]:
                return history, bool(outcome.terminated[0]), step
        return history, None, steps

    played = [episode(seed + i, max_steps) for i in range(episodes)]
    again = episode(seed, min(max_steps, _REPEATED_STEPS))[0]
    first, endings, lengths = played[0][0], {x[1] for x in played}, {x[2] for x in played}
    ranges.report()
    if len(again) != len(first) or not all(map(torch.equal, again, first)):
        findings.suspicions["seed"] = (
            "The same seed and actions gave another episode, so runs will not repeat. Call super().reset(seed=seed), "
            "draw from self.np_random, and reset all state."
        )
    if endings == {None}:
        findings.suspicions["end"] = f"No episode ended within {max_steps:,} steps. If none ever does, add a TimeLimit."
    if endings == {True} and len(lengths) == 1 and min(lengths) > _REPEATED_STEPS and episodes > 2:
        findings.suspicions["limit"] = (
            f"Every episode terminated at step {min(lengths)}. If that is a time limit, return it as truncated."
        )


class _ObservationRanges:
    """The least and the largest values of each part of the observation, over all the steps that were played."""

    def __init__(self, spaces: Tree, findings: _Findings) -> None:
        self.spaces, self.findings = spaces, findings
        self.parts = {f"observation {path!r}" if path else "observation": leaf for path, leaf in tree_items(spaces)}
        self.least: dict[str, np.ndarray] = {}
        self.largest: dict[str, np.ndarray] = {}

    def add(self, obs: Tree) -> None:
        in_order = tree_leaves(tree_map(lambda _, x: x, self.spaces, obs))
        for (name, leaf), x in zip(self.parts.items(), in_order, strict=True):
            if fault := fault_in(x, leaf, name):
                self.findings.faults.setdefault(f"values of {name}", str(fault))
                continue
            values = x.double().cpu().numpy()
            self.least[name] = np.minimum(values.min(0), self.least.get(name, np.inf))
            self.largest[name] = np.maximum(values.max(0), self.largest.get(name, -np.inf))

    def report(self) -> None:
        suspicions = self.findings.suspicions
        for name, least in self.least.items():
            leaf, largest = self.parts[name], self.largest[name]
            if not isinstance(leaf, Box) or f"form of {name}" in self.findings.faults:
                continue
            slack = 1e-5 * np.maximum(1, np.maximum(abs(least), abs(largest)))  # for float32's rounding
            if (least < leaf.low - slack).any() or (largest > leaf.high + slack).any():
                suspicions[name] = f"The {name} ran from {least.min():g} to {largest.max():g}, outside {leaf!s:.100}."
            elif white_of(leaf) and leaf.low.size >= SMALLEST_PIXELS**2 and 0 < largest.max() <= 1:
                suspicions[name] = f"The {name} declares values up to {white_of(leaf)}, but none was above 1."
        is_whole = not self.findings.faults
        if is_whole and all(np.array_equal(self.least[name], self.largest[name]) for name in self.least):
            suspicions["still"] = "The observation never changed, so an agent cannot tell one state from another."
