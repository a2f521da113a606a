"""Logged transitions, from an environment's units to a training batch."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from hotloop.errors import FieldError, SpaceError
from hotloop.spaces.actions import rescale
from hotloop.spaces.structure import Leaf, category_counts, space_tree
from hotloop.trees import Tree, tree_items, tree_map


class PolicyBatch(NamedTuple):
    """What `policy_batch` returns: tensors with one row for each transition.

    Args:
        obs: The observations as they were logged, with the candidates' features appended if that was asked for.
        action: `[batch, size]`. A Box's actions run from -1 to 1, a Discrete space's are one-hot, and a MultiDiscrete
            space's count from 0.
        reward: The rewards as they were logged, `[batch]`.
        next_obs: The observations that the actions led to, in the form of `obs`.
        next_action: The actions taken at `next_obs`, in the form of `action`, with zeros on terminal rows. None if they
            were not logged.
        not_terminal: float32 `[batch]`: 0 where the episode terminated, and otherwise 1.
        probability: The probability that the behaviour policy gave its action, `[batch]`. None without `log_prob`.
        legal: bool `[batch, actions]`: which actions were allowed at `obs`. None unless the actions are Discrete or
            MultiDiscrete.
        next_legal: Which actions were allowed at `next_obs`, in the form of `legal`.
        candidates: The features of the items on offer at `obs`, `[batch, items, features]`. None if they were not
            logged.
        next_candidates: The features of the items on offer at `next_obs`, or None.
    """

    obs: Tree
    action: Tree
    reward: Tensor
    next_obs: Tree
    next_action: Tree
    not_terminal: Tensor
    probability: Tensor | None
    legal: Tensor | None
    next_legal: Tensor | None
    candidates: Tensor | None
    next_candidates: Tensor | None


def policy_batch(
    obs: Any,
    action: Any,
    reward: Any,
    next_obs: Any,
    terminated: Any,
    action_space: gym.Space,
    *,
    next_action: Any = None,
    log_prob: Any = None,
    legal: Any = None,
    next_legal: Any = None,
    candidates: Any = None,
    next_candidates: Any = None,
    join_candidates: bool = False,
) -> PolicyBatch:
    """Convert logged transitions from an environment's units into a batch for a training loop of your own.

    Box actions become flat rows from -1 to 1, and Discrete ones become one-hot. `extract_action` is the inverse. An
    action outside its space raises `SpaceError`, and that check waits for the device. Each value may be a tensor, an
    array or a list.

    Args:
        obs: `[batch, ...]`, or a dict or a tuple of such values. They are not scaled.
        action: `[batch, *action_space.shape]` in the environment's units, nested as the space is.
        reward: One number for each transition, `[batch]`. The whole batch is put on its device.
        next_obs: The observations that the actions led to, in the form of `obs`.
        terminated: `[batch]` flags, which are set where the task ended, but not at a time limit.
        action_space: The action space of one environment. A Box must have finite bounds.
        next_action: The actions taken at `next_obs`, as SARSA needs them. A terminal row may hold anything, and becomes
            zeros.
        log_prob: The log-probability of each action under the policy that was logged, `[batch]`.
        legal: `[batch, actions]` flags of the actions that were allowed at `obs`. A MultiDiscrete space's lie side by
            side. None allows every action.
        next_legal: The actions that were allowed at `next_obs`, in the form of `legal`.
        candidates: The features of the items on offer at `obs`, as in a recommender, `[batch, items, features]`.
        next_candidates: The features of the items on offer at `next_obs`.
        join_candidates: Whether to flatten the observations and append the candidates' features to them. This needs
            both `candidates` and `next_candidates`.
    """
    reward = _as_tensor(reward, "reward")
    if reward.dim() != 1:
        raise FieldError(f"reward has shape {tuple(reward.shape)}, but needs one number for each row.")

    def rows(value: Any, name: str, shape: tuple[int, ...] | None = None) -> Any:
        if value is None:
            return None
        tensor = _as_tensor(value, name).to(reward.device)
        if tensor.shape[:1] != reward.shape or shape not in (None, tensor.shape[1:]):
            needed = [len(reward), *(["..."] if shape is None else shape)]
            raise FieldError(f"{name} has shape {tuple(tensor.shape)}, but needs [{', '.join(map(str, needed))}].")
        return tensor

    def observations(value: Any, name: str, features: Tensor | None) -> Tree:
        if isinstance(value, dict | tuple):
            if join_candidates:
                raise FieldError(f"Candidates can only be joined to vectors, and {name} is a {type(value).__name__}.")
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            converted = {key: observations(part, f"{name}[{key!r}]", None) for key, part in parts}
            return converted if isinstance(value, dict) else tuple(converted.values())
        if not join_candidates:
            return rows(value, name)
        if features is None:
            raise FieldError("join_candidates needs both candidates and next_candidates.")
        return torch.cat([x.reshape(len(x), -1) for x in (rows(value, name), features)], 1)

    def actions(values: Any, name: str, wanted: Tensor) -> Tree:
        leaves = space_tree(action_space, "action_space")
        paths = (path for path, _ in tree_items(leaves, name))

        def convert(leaf: Leaf, value: Any) -> Tensor:
            return _training_actions(leaf, rows(value, path := next(paths), leaf.shape), path, wanted)

        try:
            return tree_map(convert, leaves, values)
        except (KeyError, IndexError, TypeError):
            raise FieldError(f"{name} must be nested as {action_space} is, with a batch at each leaf.") from None

    def mask(value: Any, name: str) -> Tensor | None:
        if not isinstance(action_space, Discrete | MultiDiscrete):
            if value is not None:
                raise SpaceError(f"{name} needs Discrete or MultiDiscrete actions, not {action_space}.")
            return None
        size = int(category_counts(action_space).sum())
        return goes_on.new_ones(len(reward), size) if value is None else rows(value, name, (size,)).bool()

    goes_on = ~rows(terminated, "terminated", ()).bool()
    candidates, next_candidates = rows(candidates, "candidates"), rows(next_candidates, "next_candidates")
    return PolicyBatch(
        obs=observations(obs, "obs", candidates),
        action=actions(action, "action", torch.ones_like(goes_on)),
        reward=reward,
        next_obs=observations(next_obs, "next_obs", next_candidates),
        next_action=None if next_action is None else actions(next_action, "next_action", goes_on),
        not_terminal=goes_on.float(),
        probability=None if log_prob is None else rows(log_prob, "log_prob", ()).exp(),
        legal=mask(legal, "legal"),
        next_legal=mask(next_legal, "next_legal"),
        candidates=candidates,
        next_candidates=next_candidates,
    )


def _as_tensor(value: Any, name: str) -> Tensor:
    """Tensors and arrays keep their dtype. Python's floats become float32."""
    if isinstance(value, Tensor):
        return value
    try:
        tensor = torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise FieldError(f"{name} must be a tensor or an array of numbers.") from None
    return tensor.float() if tensor.is_floating_point() and not isinstance(value, np.ndarray) else tensor


def _training_actions(leaf: Leaf, logged: Tensor, name: str, wanted: Tensor) -> Tensor:
    """Rows that are not wanted are never read, and come out as zeros."""
    values = logged[wanted].reshape(-1, int(np.prod(leaf.shape or ())))
    if isinstance(leaf, Box):
        try:
            values = rescale(values, leaf.low.ravel(), leaf.high.ravel()).float()
        except SpaceError as error:
            raise SpaceError(f"{name} cannot be rescaled. {error}") from None
    else:
        bounds = (0, 2) if isinstance(leaf, MultiBinary) else (np.ravel(leaf.start), category_counts(leaf))
        start, counts = (torch.tensor(x, dtype=torch.int64, device=values.device) for x in bounds)
        index = values.long() - start
        if (is_outside := (index < 0) | (index >= counts) | (values.long() != values)).any():
            raise SpaceError(f"{name} holds {values[is_outside][0].item()}, which is not an action of {leaf}.")
        values = index if isinstance(leaf, MultiDiscrete) else index.float()
        if isinstance(leaf, Discrete):
            values = (index == torch.arange(int(leaf.n), device=index.device)).float()
    return values.new_zeros(len(logged), values.shape[1]).index_put_((wanted,), values)
