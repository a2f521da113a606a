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
    store, slots, valid = window.store, window.slots, window.valid
    chunk, first, length = valid.shape[1], slots[:, 0], valid.sum(1, keepdim=True)
    terminated = (valid & window.terminal).any(1)
    if chunk == 1:
        action = store.take("action", first)
    else:
        steps = torch.minimum(torch.arange(chunk, device=slots.device), length - 1).clamp_(min=0)
        action = tree_map(lambda x: x.flatten(1), store.take("action", slots.gather(1, steps)))
    return Chunks(
        obs=store.take("obs", first),
        action=action,
        reward=_discounted_sum(window.reward, valid, gamma),
        next_obs=store.take("obs", slots.gather(1, length)[:, 0]),
        discount=torch.where(terminated, 0.0, gamma**chunk),
        valid=valid,
        weight=(valid[:, -1] | terminated).float(),
        indices=first,
    )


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
