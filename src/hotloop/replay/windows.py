"""What agents learn from, as functions of a store's `Window` that keep no state."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.contract import GoalFunction
from hotloop.replay.store import Window
from hotloop.trees import Tree, tree_map

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Chunks(NamedTuple):
    """Windows of `chunk` steps. The critic's target is `reward + discount * value(next_obs)`."""

    obs: Tree
    action: Tree  # [batch, chunk * size], time first; past an episode's end the last action repeats
    reward: Tensor  # discounted over the valid steps
    next_obs: Tree  # the successor of the last valid step
    discount: Tensor  # gamma ** chunk, or 0 after a termination
    valid: Tensor  # bool [batch, chunk]: the steps that belong to the window's episode
    weight: Tensor  # for the critic: 0 if the window was cut short by anything but a termination, else 1
    indices: Tensor  # the slot of each window's first step


def n_step(window: Window, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """The n-step return of each row, over as many steps of the window as its episode has.

    Returns:
        The discounted rewards; `gamma ** steps`, or 0 after a termination; and the slot to bootstrap from. Each is
        [rows]. The kernel `look_ahead` gives the same in one launch.
    """
    valid = window.valid
    steps = valid.sum(1)
    discount = torch.where((valid & window.terminal).any(1), 0, gamma**steps)
    return _discounted_sum(window.reward, valid, gamma), discount, window.slots.gather(1, steps[:, None])[:, 0]


def frame_stack(window: Window) -> Tree:
    """The observations up to each row, [rows, frames, ...], oldest first."""
    return window.store.take("obs", window.history)


def action_chunk(window: Window, gamma: float) -> Chunks:
    """Each row's actions over the whole window, as one long action with its reward (Li et al., 2025)."""
    chunks, next_slots = chunk_without_observations(window, gamma)
    return chunks._replace(obs=window.store.take("obs", chunks.indices), next_obs=window.store.take("obs", next_slots))


def chunk_without_observations(
    window: Window, gamma: float, chunk: int | None = None, played: int | None = None, steps: Tensor | int | None = None
) -> tuple[Chunks, Tensor]:
    """The rest of `action_chunk`, and the slot [rows] of each successor.

    Args:
        window: It reaches at least as far as each of the three counts, which default to its whole length.
        gamma: The discount per step.
        chunk: The steps whose actions are given.
        played: The steps that the critic needs. A window that is cut short of them has the weight 0.
        steps: The most steps whose rewards are summed. At least `played`.
    """
    store, slots, valid = window.store, window.slots, window.valid
    chunk, played = chunk or valid.shape[1], played or valid.shape[1]
    if chunk == 1:
        action = store.take("action", slots[:, 0])
    else:
        last = valid.sum(1, keepdim=True) - 1
        positions = torch.minimum(torch.arange(chunk, device=slots.device), last).clamp_(min=0)
        action = tree_map(lambda x: x.flatten(1), store.take("action", slots.gather(1, positions)))
    summed = valid if steps is None else valid & (torch.arange(valid.shape[1], device=slots.device) < steps)
    length, terminated = summed.sum(1), (summed & window.terminal).any(1)
    discount = gamma**played if steps is None else gamma ** length.clamp(min=played)
    chunks = Chunks(
        obs=None,
        action=action,
        reward=_discounted_sum(window.reward, summed, gamma),
        next_obs=None,
        discount=torch.where(terminated, 0.0, discount),
        valid=valid[:, :chunk],
        weight=(valid[:, played - 1] | terminated).float(),
        indices=slots[:, 0],
    )
    return chunks, slots.gather(1, length[:, None])[:, 0]


def relabel(
    window: Window, goals: Tensor, reward_fn: GoalFunction, terminated_fn: GoalFunction | None = None
) -> Window:
    """The window as it would have been, had each row pursued another goal (Andrychowicz et al., 2017).

    An ending that the old goal caused becomes a truncation. Any other termination, such as a fall, stays.

    Args:
        window: Of a store whose observations have the keys `achieved_goal` and `desired_goal`.
        goals: [rows, ...].
        reward_fn: From achieved and desired goals, each [n, ...], to the rewards [n].
        terminated_fn: From the same to whether the goal ends the episode, [n]. None if no goal does.
    """
    obs, shape = window.store.fields.tensors["obs"], window.reward.shape
    achieved, new_goals = obs[ACHIEVED][window.slots[:, 1:].flatten()], goals.repeat_interleave(shape[1], 0)
    window = window._replace(reward=reward_fn(achieved, new_goals).view(shape))
    if terminated_fn is None:
        return window
    by_old_goal = terminated_fn(achieved, obs[DESIRED][window.slots[:, :-1].flatten()]).view(shape)
    by_new_goal = terminated_fn(achieved, new_goals).view(shape)
    return window._replace(terminal=window.live & (by_new_goal | (window.terminal & ~by_old_goal)))


def _discounted_sum(reward: Tensor, valid: Tensor, gamma: float) -> Tensor:
    return torch.where(valid, reward * gamma ** torch.arange(reward.shape[1], device=reward.device), 0).sum(1)
