"""Measuring a policy over whole episodes."""

from dataclasses import dataclass

import numpy as np

from hotloop.envs import EnvLike, TensorEnv, make_env
from hotloop.envs.make import can_rebuild, is_device_task
from hotloop.errors import warn
from hotloop.runtime.settings import require_count
from hotloop.training.policy import Policy

MAX_EPISODE_STEPS = 100_000
_AT_ONCE = 256  # episodes of a task on the device, where they cost hardly more than one


@dataclass(frozen=True)
class Evaluation:
    """One entry per episode, in the environment's own reward units."""

    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray | None  # None unless the environment gives info["success"] or info["is_success"]

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else float(self.successes.mean())

    def __str__(self) -> str:
        success = "" if self.successes is None else f", success {self.success_rate:.0%}"
        return (
            f"return {self.mean_return:.1f} +/- {self.returns.std():.1f} over {len(self.returns)} episodes, "
            f"length {self.lengths.mean():.0f}{success}"
        )


def evaluate(
    policy: Policy, env: EnvLike, episodes: int = 10, *, seed: int = 0, max_steps: int = MAX_EPISODE_STEPS
) -> Evaluation:
    """Play `episodes` episodes, episode i from `seed + i`. The policy's own memory and generator are untouched.

    An episode that outlasts `max_steps` is cut there, with a warning. An environment object stays open.
    """
    require_count(1, episodes=episodes, max_steps=max_steps)
    require_count(0, seed=seed)
    batch = make_env(env, min(episodes, _AT_ONCE) if is_device_task(env) else None, policy.device)
    try:
        policy.task.require_same_spaces(batch.observation_space, batch.action_space)
        policy = policy.with_options()
        rounds = [_play(policy, batch, int(seed) + i, max_steps) for i in range(0, episodes, batch.num_envs)]
    finally:
        if can_rebuild(env):
            batch.close()
    returns, lengths, successes, unfinished = (np.concatenate(part)[:episodes] for part in zip(*rounds, strict=True))
    if unfinished.any():
        warn(
            f"{unfinished.sum()} episode(s) had not ended after {max_steps:,} steps, and were cut there. "
            "Give the environment a time limit, or change max_steps."
        )
    return Evaluation(returns, lengths, successes if batch.reports_success else None)


def _play(policy: Policy, env: TensorEnv, seed: int, max_steps: int) -> tuple[np.ndarray, ...]:
    """The first episode of each environment. Counting later ones too would favour the short."""
    returns, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=np.int64)
    successes, playing = np.zeros(env.num_envs, dtype=bool), np.ones(env.num_envs, dtype=bool)
    obs, legal = env.reset(seed)
    policy.reset()
    while playing.any() and lengths.max() < max_steps:
        outcome = env.step(policy.decide(obs, legal))
        obs, legal = outcome.obs, outcome.legal
        returns += np.where(playing, outcome.reward.cpu().numpy(), 0)
        lengths += playing
        ended = playing & (outcome.terminated | outcome.truncated).cpu().numpy()
        if outcome.success is not None and ended.any():
            successes |= ended & outcome.success.cpu().numpy()
        playing &= ~ended
    return returns, lengths, successes, playing
