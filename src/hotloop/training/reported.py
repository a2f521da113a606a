"""The steps that a user reports to a learner: checked whole, and copied, before anything is stored."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from hotloop.envs.base import rows_without_legal_action
from hotloop.errors import FieldError, NonFiniteError, SpaceError, Warnings
from hotloop.io.descriptions import Task
from hotloop.spaces.actions import ROUNDING, UNBOUNDED
from hotloop.spaces.structure import Leaf, category_counts, flat_mask, space_tree
from hotloop.spaces.values import as_numbers, checked_arrays
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

SAME_ACTION = 1e-4  # of a coordinate's range: more than rounding does on the way to a robot and back
_FLOAT32 = np.finfo(np.float32)


class Transition(NamedTuple):
    """In the environment's units. Its arrays are its own, and have one row."""

    obs: Tree
    action: Tree
    reward: float
    next_obs: Tree
    terminated: bool
    truncated: bool
    next_legal: np.ndarray | None

    @property
    def ends(self) -> bool:
        return self.terminated or self.truncated


class StepChecker:
    """`action_space` is the user's. The task's is narrower if its bounds were inferred from demonstrations."""

    def __init__(self, task: Task, action_space: gym.Space) -> None:
        self._task, self._warnings = task, Warnings()
        self._limits = space_tree(action_space)
        self._observations, self._actions = space_tree(task.observation_space), space_tree(task.action_space)

    def transition(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any, next_legal: Any
    ) -> Transition:
        terminated, truncated = checked_flag(terminated, "terminated"), checked_flag(truncated, "truncated")
        return Transition(
            own_copy(self._observations, obs, "observation"),
            self._action(action),
            _reward(reward),
            own_copy(self._observations, next_obs, "next observation"),
            terminated,
            truncated,
            self.mask(next_legal, "next_legal", is_final=terminated or truncated),
        )

    def mask(self, legal: Any, name: str, is_final: bool = False) -> np.ndarray | None:
        """An episode's final observation need not have a mask, nor a legal action."""
        if not self._task.masked:
            if legal is not None:
                raise SpaceError(f"This learner keeps no masks. To pass {name}, build it with masked=True.")
            return None
        counts = category_counts(self._task.action_space)
        if legal is None and is_final:
            return np.ones((1, counts.sum()), bool)
        if legal is None or (mask := flat_mask(legal)[None].copy()).shape != (1, counts.sum()):
            raise SpaceError(f"{name} must hold {counts.sum()} flags, as info['action_mask'] does, not {legal!r:.80}.")
        if not is_final and rows_without_legal_action(mask, counts).any():
            raise SpaceError(f"{name} has no legal action. End the episode there, or make one legal.")
        return mask

    def are_same_action(self, first: Tree, second: Tree) -> bool:
        return all(tree_leaves(tree_map(_are_close, self._actions, first, second)))

    def _action(self, action: Any) -> Tree:
        action = own_copy(self._actions, action, "action")
        if problem := _outside(self._limits, action):
            raise SpaceError(f"{problem}. Pass the action as it was executed, after clipping, or widen action_space.")
        if self._task.infers_bounds and (problem := _outside(self._actions, action)):
            self._warnings.once(
                "inferred bounds",
                f"{problem}, which were inferred from the policy's demonstrations. Such actions are stored as the "
                "nearest that the policy could take. If that is often far off, train it with the robot's own bounds.",
            )
        return action


def own_copy(spaces: Tree, value: Any, name: str) -> Tree:
    """A driver may fill the same buffer again for its next reading."""
    return tree_map(lambda x: x.numpy(force=True).copy(), checked_arrays(spaces, value, False, name))


def are_equal(obs: Tree, other: Tree) -> bool:
    """On the parts that `obs` has. Nothing equals an `other` of None."""
    return other is not None and all(tree_leaves(tree_map(np.array_equal, obs, other)))


def checked_flag(value: Any, name: str) -> bool:
    if (number := _one_number(value, name)) not in (0, 1):
        raise FieldError(f"{name} must be True or False, not {value!r:.60}. Check the order of the arguments.")
    return bool(number)


def _reward(value: Any) -> float:
    if not abs(reward := _one_number(value, "reward")) <= float(_FLOAT32.max):
        raise NonFiniteError(f"The reward is {reward}, which is no finite float32. Correct the code that computes it.")
    return reward


def _one_number(value: Any, name: str) -> float:
    try:
        return float(as_numbers(value).item())
    except ValueError:
        raise FieldError(f"{name} must be one value, not {value!r:.60}. Check the order of the arguments.") from None


def _range(box: Box) -> np.ndarray:
    """1 for a coordinate that has none."""
    width = box.high.astype(float) - box.low.astype(float)
    return np.where(width < UNBOUNDED, width, 1)


def _are_close(leaf: Leaf, first: np.ndarray, second: np.ndarray) -> bool:
    if not isinstance(leaf, Box):
        return np.array_equal(first, second)
    return bool((abs(first - second) <= SAME_ACTION * _range(leaf) + _FLOAT32.eps * abs(first)).all())


def _outside(spaces: Tree, action: Tree) -> str | None:
    """Names the first value that passes a bound by more than rounding."""
    in_order = tree_leaves(tree_map(lambda _, x: x[0], spaces, action))
    for (name, box), values in zip(tree_items(spaces, "action"), in_order, strict=True):
        if not isinstance(box, Box):
            continue
        slack = ROUNDING * _range(box) + _FLOAT32.eps * abs(values)
        if (outside := (values + slack < box.low) | (values - slack > box.high)).any():
            at = np.unravel_index(outside.argmax(), outside.shape)
            return (
                f"The {name} holds {values[at]:g} at index {list(map(int, at))}, outside its bounds of "
                f"{box.low[at]:g} to {box.high[at]:g}"
            )
    return None
