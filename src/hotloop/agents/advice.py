"""What to tell a user whose task or settings leave a built-in agent nothing to learn, before the first step."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete

from hotloop.contract import Offline, Run, Spec
from hotloop.errors import SpaceError, warn
from hotloop.nets.encoders import has_image


def require_actions(spec: Spec, agent: str, *kinds: type) -> None:
    if not isinstance(spec.action_space, kinds):
        needed, found = " or ".join(kind.__name__ for kind in kinds), type(spec.action_space).__name__
        with_env = {"Box": "SAC or PPO", "Discrete": "DQN or PPO"}.get(found, "PPO")
        raise SpaceError(
            f"{agent} needs {needed} actions, but these are {found}. "
            f"Use {with_env} with an environment, or convert the actions with a wrapper. {ways_with_a_dataset(spec)}"
        )


def ways_with_a_dataset(spec: Spec) -> str:
    """A sentence that names only the agents that take a dataset of this kind."""
    is_box = isinstance(spec.action_space, Box)
    if not spec.has_rewards:
        return f"{'FMQ and BC imitate' if is_box else 'BC imitates'} a dataset that has no rewards."
    if not isinstance(spec.action_space, Box | Discrete):
        return "BC imitates a dataset of these actions."
    alone = ("FMQ" if is_box else "DQN") + ", MPC" * (not has_image(spec.observation_space))
    beside = ", and SAC from one beside an environment" * is_box
    return f"{alone} and BC learn from a dataset of these actions alone{beside}."


def warn_of_futile_settings(settings: Any, run: Run) -> None:
    """`settings` are a built-in algorithm's, with every default filled in. A name means the same in all of them."""
    for problem in _problems(settings, run):
        warn(problem)


def _problems(s: Any, run: Run) -> Iterator[str]:
    has_critics = getattr(s, "critics", 1) != 0
    if getattr(s, "lr", None) == 0:
        yield "lr is 0, so no weight will change. Raise it, or leave it out."
    if getattr(s, "target_tau", None) == 0 and has_critics and s.gamma:
        yield "target_tau is 0, so the target critics stay random, and later rewards never count. Raise it above 0."
    if getattr(s, "rollout_steps", 0) * run.num_envs * run.ranks.count == 1:
        yield "A rollout of one transition has no advantage to learn from. Raise rollout_steps or num_envs."
    if hasattr(s, "capacity") and run.num_envs and has_critics:
        held, window = -(-s.capacity // run.num_envs), window_setting(s)
        if held < (needed := max(2, steps := getattr(s, window, 1))):
            lacks = f"a window of {window}={steps}" if steps > 1 else "a step beside an episode's last observation"
            yield (
                f"A capacity of {s.capacity:,} holds {held} step(s) of each of {run.num_envs:,} environment(s), which "
                f"is too few for {lacks}. Raise capacity well above {needed * run.num_envs:,}, or leave it out."
            )
    has_chunks = getattr(s, "played_steps", 1) > 1 and has_critics
    if has_chunks and run.dataset and not run.dataset.terminal.any() and _longest_episode(run.dataset) < s.played_steps:
        yield (
            f"{window_setting(s)} is {s.played_steps}, but the dataset's longest episode has "
            f"{_longest_episode(run.dataset)} step(s), so the critics learn nothing from it. "
            f"Lower {window_setting(s)}."
        )


def window_setting(s: Any) -> str:
    """The one that says how many steps a critic's window needs."""
    if not hasattr(s, "chunk"):
        return "n_step"
    return "chunk" if s.played_steps == s.chunk else "execute"


def _longest_episode(dataset: Offline) -> int:
    ends = (~dataset.live).nonzero()[:, 0]
    return int(ends.diff(prepend=torch.tensor([-1])).max()) - 1
