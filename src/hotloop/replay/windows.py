"""What agents learn from, as functions of a store's `Window` that keep no state."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.contract import GoalFunction
from hotloop.replay.store import Window
from hotloop.trees import Tree, tree_map

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Chunks(NamedTuple):
    """A batch of action chunks, each made of `chunk` consecutive steps of one episode.

    The critic's target is `reward + discount * value(next_obs)`.

    Args:
        obs: The observation at each chunk's first step, `[batch, ...]`.
        action: The actions end to end, `[batch, chunk * action_size]`. Past an episode's end, the last one repeats.
        reward: The discounted sum of the rewards of the valid steps, `[batch]`.
        next_obs: The observation after the last valid step, shaped like `obs`.
        discount: `gamma ** chunk`, or 0 after a termination, `[batch]`.
        valid: Which steps belong to the chunk's episode, bool `[batch, chunk]`.
        weight: The row's weight in a critic's loss, `[batch]`. It is 0 if the chunk was cut short by anything but a
            termination, and otherwise 1.
        indices: The slot of each chunk's first step, int64 `[batch]`.
    """

    obs: Tree
    action: Tree
    reward: Tensor
    next_obs: Tree
    discount: Tensor
    valid: Tensor
    weight: Tensor
    indices: Tensor


def n_step(window: Window, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the parts of an n-step target. A row whose episode ends sooner gets fewer steps.

    Args:
        window: The result of `store.window(slots, after=n)`.
        gamma: The discount per step.

    Returns:
        Three tensors, each `[rows]`: the discounted sum of the rewards; the discount of the bootstrapped value, which
        is `gamma ** steps`, or 0 after a termination; and the slot of the observation to bootstrap from.
    """
    valid = window.valid
    steps = valid.sum(1)
    discount = torch.where((valid & window.terminal).any(1), 0, gamma**steps)
    return _discounted_sum(window.reward, valid, gamma), discount, window.slots.gather(1, steps[:, None])[:, 0]


def frame_stack(window: Window) -> Tree:
    """Stack the observations that lead up to each row. An episode's first frame stands in for earlier ones.

    Args:
        window: The result of `store.window(slots, before=frames - 1)`, on a store with the field `obs`.

    Returns:
        The stacks, `[rows, frames, ...]`, oldest first.
    """
    return window.store.take("obs", window.history)


def action_chunk(window: Window, gamma: float) -> Chunks:
    """Join each row's consecutive actions into one long action, with its reward (Li et al., 2025).

    Args:
        window: The result of `store.window(slots, after=chunk)`, on a store with the fields `obs` and `action`.
        gamma: The discount per step.
    """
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
    """Give the window as it would have been if each row had pursued another goal (Andrychowicz et al., 2017).

    A termination that the old goal caused becomes a truncation. Any other termination, such as a fall, stays.

    Args:
        window: The result of `store.window(slots, after=n)`, on a store whose `obs` has the keys `achieved_goal` and
            `desired_goal`.
        goals: The new goal of each row, `[rows, ...]`.
        reward_fn: A function from achieved and desired goals, each `[count, ...]`, to the rewards, `[count]`.
        terminated_fn: A function from the same to whether the goal ends the episode, bool `[count]`. None means that no
            goal does.

    Returns:
        The window with new `reward` and `terminal`. The observations in the store keep their old goals.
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
