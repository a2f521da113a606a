"""Measuring a policy over whole episodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.docstrings import explaining_fields
from hotloop.envs import DeviceTask, EnvLike, Outcome, TensorEnv
from hotloop.envs.base import check_start, copies_in
from hotloop.envs.border import Border
from hotloop.envs.host import HostEnv
from hotloop.envs.setups import EnvKwargs, Wrappers
from hotloop.envs.sharing import borrowed
from hotloop.envs.variants import is_on_the_device
from hotloop.errors import CaptureError, warn
from hotloop.policies.policy import Policy
from hotloop.settings import require_count
from hotloop.trees import Tree, tree_copy, tree_map

MAX_EPISODE_STEPS = 100_000
_AT_ONCE = 256  # episodes of a task on the device, where they cost hardly more than one
_STEPS_BETWEEN_LOOKS = 32  # at whether those have all ended, which waits for the device


@explaining_fields
@dataclass(frozen=True)
class Evaluation:
    """The scores of an evaluation, as arrays `[episodes]`. Printing it gives a summary in one line."""

    returns: np.ndarray
    """Each episode's undiscounted return, in the environment's reward units. Of several agents, it is their mean."""
    lengths: np.ndarray
    """Each episode's length, in steps."""
    successes: np.ndarray | None
    """Whether each episode's last step had `info["success"]` or `info["is_success"]`. None if neither is reported."""
    successes_once: np.ndarray | None = None
    """Whether any step of each episode reported success. None if `successes` is."""

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    @property
    def success_rate(self) -> float | None:
        """The share of episodes that ended in success, from 0 to 1. None if the environment reports no success."""
        return None if self.successes is None else float(self.successes.mean())

    @property
    def success_once_rate(self) -> float | None:
        """The share of episodes with a success at any step. None if the environment reports no success."""
        return None if self.successes_once is None else float(self.successes_once.mean())

    def __str__(self) -> str:
        success = "" if self.successes is None else f", success {self.success_rate:.0%}"
        if self.success_once_rate not in (None, self.success_rate):
            success += f" at the end and {self.success_once_rate:.0%} at any step"
        return (
            f"return {self.mean_return:.1f} +/- {self.returns.std():.1f} over {len(self.returns)} episodes, "
            f"length {self.lengths.mean():.0f}{success}"
        )


@torch.inference_mode(False)  # an environment that is built here changes its tensors in place
def evaluate(
    policy: Policy,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int = 0,
    max_steps: int = MAX_EPISODE_STEPS,
    env_kwargs: EnvKwargs | None = None,
    wrappers: Wrappers | None = None,
) -> Evaluation:
    """Play whole episodes, and score them.

    An id or a function is made with the arguments and the wrappers that the policy was trained with.

    Args:
        policy: The policy to play, with its options. Its own memory and random numbers are left alone.
        env: A Gymnasium id, a function that makes an environment, or an environment that is built already. The last is
            played as it is, and stays open.
        episodes: How many episodes to play.
        seed: Episode `i` is reset with `seed + i`.
        max_steps: An episode that lasts longer is cut there, with a warning.
        env_kwargs: Arguments of the environment to change. None keeps training's, and `{}` drops them all. In another
            environment than training's, these are the only ones.
        wrappers: The wrappers to use in the place of training's. None keeps those, and `()` drops them.
    """
    require_count(1, episodes=episodes, max_steps=max_steps)
    require_count(0, seed=seed)
    policy, env = policy.with_options(), policy.task.recipe(env, env_kwargs, wrappers)
    count = min(episodes, _AT_ONCE) if is_on_the_device(env) else None
    with borrowed(env, count, policy.device) as batch:
        policy.task.require_same_spaces(batch.observation_space, batch.action_space)
        border = Border(batch.observation_space, batch.num_envs, policy.device)
        try:
            batch.is_evaluated = True
            seeds = range(int(seed), int(seed) + episodes, copies_in(batch))
            rounds = [_play(policy, batch, border, first, max_steps) for first in seeds]
        finally:
            batch.is_evaluated = False
            policy.graphs.clear()
    by_agent = (
        np.concatenate(part).reshape(-1, batch.agents_per_copy)[:episodes] for part in zip(*rounds, strict=True)
    )
    returns, lengths, *successes, unfinished = _of_teams(*by_agent)
    border.check(int(lengths.sum()), episodes)
    if unfinished.any():
        warn(
            f"{unfinished.sum()} episode(s) had not ended after {max_steps:,} steps, and were cut there. "
            "Give the environment a time limit, or change max_steps."
        )
    return Evaluation(returns, lengths, *(successes if batch.reports_success else (None, None)))


def require_playable(policy: Policy, env: EnvLike) -> None:
    """Make `env` once, so that a fault shows before a run and not at its first evaluation."""
    with borrowed(env, None, policy.device) as batch:
        policy.task.require_same_spaces(batch.observation_space, batch.action_space)


def _of_teams(
    returns: np.ndarray, lengths: np.ndarray, successes: np.ndarray, successes_once: np.ndarray, unfinished: np.ndarray
) -> tuple[Any, ...]:
    """From [episodes, agents] to [episodes]. A team succeeds if all of it does. Who never joined does not count."""
    took_part = (lengths > 0) | (lengths.max(1, keepdims=True) == 0)
    succeeded = (flags.all(1, where=took_part) for flags in (successes, successes_once))
    return returns.mean(1, where=took_part), lengths.max(1), *succeeded, unfinished.any(1)


class _Scores:
    """Of the first episode of each environment. Counting later ones too would favour the short."""

    def __init__(self, num_envs: int, device: torch.device | str) -> None:
        self.returns = torch.zeros(num_envs, dtype=torch.float64, device=device)
        self.lengths = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.successes = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.successes_once = torch.zeros_like(self.successes)
        self.playing = torch.ones(num_envs, dtype=torch.bool, device=device)

    def add(self, reward: Tensor, valid: Tensor, over: Tensor, success: Tensor | None) -> None:
        self.returns.add_(torch.where(self.playing, reward, 0))
        self.lengths.add_(self.playing & valid)
        ended = self.playing & over
        if success is not None:
            self.successes.logical_or_(ended & success)
            self.successes_once.logical_or_(self.playing & success)
        self.playing.logical_xor_(ended)

    def add_outcome(self, outcome: Outcome, border: Border) -> Outcome:
        """Gives what may be acted on."""
        outcome = border.conformed(outcome)
        screened = border.screen(outcome)
        self.add(screened.reward, outcome.valid, outcome.terminated | outcome.truncated, outcome.success)
        return screened

    def add_step_of(self, env: HostEnv) -> None:
        """A recording wrapper's report takes the place of the sums."""
        host, endings = env.host, env.endings
        playing = self.playing.numpy()
        self.successes.numpy()[playing & endings.was_over & endings.success] = True
        playing &= ~endings.was_over
        ended, reward = np.flatnonzero(playing & endings.over), np.where(np.isfinite(host.reward), host.reward, 0)
        self.add(*map(torch.from_numpy, (reward, host.valid, endings.over, host.success)))
        for own, reported in zip((self.returns.numpy(), self.lengths.numpy()), endings.reports_of(ended), strict=True):
            own[ended] = np.where(np.isnan(reported), own[ended], reported)

    def arrays(self) -> tuple[np.ndarray, ...]:
        columns = self.returns, self.lengths, self.successes, self.successes_once, self.playing
        return tuple(x.cpu().numpy() for x in columns)


@torch.no_grad()
def _play(policy: Policy, env: TensorEnv, border: Border, seed: int, max_steps: int) -> tuple[np.ndarray, ...]:
    if not env.capturable:
        return _play_step_by_step(policy, env, border, seed, max_steps).arrays()
    try:
        return _play_on_device(policy, env, border, seed, max_steps).arrays()
    except CaptureError as error:
        policy.graphs.give_up(error)
        return _play_on_device(policy, env, border, seed, max_steps).arrays()


def _start(policy: Policy, env: TensorEnv, border: Border, seed: int) -> tuple[Tree, Tensor | None]:
    obs, legal = check_start(env, env.reset(seed))
    border.restart()
    policy.warn_if_mask_is_missing(legal)
    return obs, legal


def _play_step_by_step(policy: Policy, env: TensorEnv, border: Border, seed: int, max_steps: int) -> _Scores:
    """A simulator on the host has its results there already, so reading them does not wait for the device."""
    scores = _Scores(env.num_envs, "cpu" if isinstance(env, HostEnv) else env.device)
    (obs, legal), first = _start(policy, env, border, seed), None
    policy.reset()
    for _ in range(max_steps):
        action = policy.decide(obs, legal, first)
        if isinstance(env, HostEnv):
            outcome = env.step(action)
            scores.add_step_of(env)
            if not border.is_clean(env.host, env.floats):
                border.screen_in_place(outcome)
            # A game goes on after a lost life, and an agent may join late, but the policy begins an episode there.
            first = outcome.terminated | ~outcome.valid
        else:
            outcome = scores.add_outcome(env.step(border.safe_action(action)), border)
        obs, legal = outcome.obs, outcome.legal
        if border.has_seen_faults:
            border.check()
        if not scores.playing.any():
            break
    return scores


def _play_on_device(policy: Policy, env: TensorEnv, border: Border, seed: int, max_steps: int) -> _Scores:
    """Acting, stepping and scoring are one graph. The episodes begin together, so the host knows when to plan."""
    scores, controller = _Scores(env.num_envs, env.device), policy.controller
    obs, legal = tree_map(torch.clone, _start(policy, env, border, seed))
    carry, first = controller.initial_carry(env.num_envs), torch.ones_like(scores.playing)

    def finish_step(action: Tree, next_carry: Tree) -> None:
        outcome = scores.add_outcome(env.step(border.safe_action(action)), border)
        tree_map(lambda new, own: own.copy_(new), outcome.obs, obs)
        tree_copy((legal, carry), (outcome.legal, next_carry))
        first.fill_(False)

    def evaluation_step() -> None:
        finish_step(*policy.choose(obs, carry, first, legal))

    def planned_evaluation_step() -> None:
        finish_step(*policy.follow_plan(obs, carry))

    plan, follow = (policy.graphs.prepare(step) for step in (evaluation_step, planned_evaluation_step))
    time_limit = env.time_limit if isinstance(env, DeviceTask) else None
    for step in range(1, max_steps + 1):
        (plan if (step - 1) % controller.plan_steps == 0 else follow)()
        if (step % _STEPS_BETWEEN_LOOKS == 0 or step == time_limit) and not scores.playing.any():
            break
    return scores
