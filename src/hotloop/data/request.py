"""What a reader is told, what it answers, and the rules that several formats share."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, cast

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict

from hotloop.data.keys import KeyChoice, require_present
from hotloop.data.slots import Slots
from hotloop.data.target import Target
from hotloop.errors import DatasetError
from hotloop.trees import Tree

EpisodeEnds: TypeAlias = Literal["auto", "terminated", "truncated"]


class Contents(NamedTuple):
    format: str
    slots: Slots
    observation_space: gym.Space | None = None
    action_space: gym.Space | None = None
    env_spec: str | None = None  # Gymnasium's JSON. It is kept as text, and never built
    infers_bounds: bool = False  # whether `action_space` only follows from the data


@dataclass(frozen=True)
class Request:
    """The options of `load_dataset`. A reader adds to `assumptions` whatever it had to guess."""

    target: Target
    obs_keys: KeyChoice | None
    time_limit: int | None
    episode_ends: EpisodeEnds
    split_at_terminals: bool | None
    shifted: bool | None
    subset: str | None
    max_bytes: int | None
    memory: int
    assumptions: list[str] = field(default_factory=list)

    @property
    def chooses_keys(self) -> bool:
        return self.obs_keys is not None or isinstance(self.target.observation_space, Dict)

    def chosen(self, obs: Tree) -> Tree:
        """The wanted keys of an observation, or of the names of its arrays, so that the rest is never read."""
        space = self.target.observation_space
        if self.obs_keys is None and not (self.chooses_keys and isinstance(obs, dict)):
            return obs
        if not isinstance(obs, dict):
            raise DatasetError("Its observations have no keys to choose from. Leave obs_keys out.")
        keys = self.obs_keys.stored_keys(obs) if self.obs_keys else tuple(cast(Dict, space).keys())
        require_present(keys, obs)
        return {key: obs[key] for key in keys}

    def terminated_by_length(self, lengths: np.ndarray) -> np.ndarray:
        """Which episodes terminated, for formats in which a time-out looks the same: those that ended early."""
        if self.episode_ends != "auto":
            return np.full(len(lengths), self.episode_ends == "terminated")
        if self.time_limit:
            return lengths < self.time_limit
        longest, limit = lengths.max(), self.target.time_limit
        early = lengths < longest
        if limit and limit > longest and (~early).sum() == 1:
            return lengths < limit
        if limit != longest:
            self.assumptions.append(
                f"It does not tell time-outs from terminations. The {(~early).sum():,} episode(s) of {longest:,} "
                f"steps were taken as time-outs, and the {early.sum():,} shorter as terminations. To change or "
                "confirm that, give time_limit, or episode_ends='terminated' or 'truncated'."
            )
        return early

    def terminated_without_flags(self, lengths: np.ndarray, has_rewards: bool, unclear: int = 0) -> np.ndarray:
        """Which demonstrations terminated: none, unless an option says so, since they end when the demonstrator stops.

        `unclear` is the number of episodes that the warning names, if that is not all of them.
        """
        if self.episode_ends != "auto" or self.time_limit:
            return self.terminated_by_length(lengths)
        if has_rewards:
            self.assumptions.append(
                f"It does not say that {unclear or len(lengths):,} episode(s) terminated, so they were taken as cut "
                "off, and their last reward is not learned from. To change or confirm that, give time_limit, or "
                "episode_ends='terminated' or 'truncated'."
            )
        return np.zeros(len(lengths), bool)
