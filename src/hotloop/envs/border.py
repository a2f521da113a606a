"""The one check of the values that pass between environments and an agent, in training and in evaluation.

A step with a value that no agent can take is dropped, and its episode is cut before it. Such steps are counted on the
device, and the host judges the counts when it next looks.
"""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from hotloop.envs.base import Outcome
from hotloop.errors import EnvError, HotloopError, NonFiniteError, SpaceError, warn
from hotloop.graphs.shortcuts import shortcut_of
from hotloop.settings import FEW_ENVS
from hotloop.spaces.structure import Leaf, space_tree
from hotloop.spaces.values import category_bounds, checked_arrays
from hotloop.trees import Tree, tree_copy, tree_items, tree_leaves, tree_map

# Faults "keep happening" once there are this many, and they spoil this share of the steps or of the episodes.
FEWEST_TO_JUDGE, TOLERATED_SHARE = 10, 0.1
BAD_ACTION = (
    "The agent's action came out as NaN or infinite, and was not sent. Check the observations for huge values, "
    "and any network of your own."
)


class Border:
    """Replaces and counts the bad values that pass between one batch of environments and an agent."""

    def __init__(self, observation_space: gym.Space, num_envs: int, device: torch.device) -> None:
        self.num_envs, self._spaces = num_envs, space_tree(observation_space)
        self._parts = tree_map(lambda leaf: _Part(leaf, device), self._spaces)
        checked = [(path, part) for path, part in tree_items(self._parts) if part.is_checked]
        self._causes = [part.cause(path) for path, part in checked] + ["The reward was NaN or infinite."]
        self._errors = [NonFiniteError if part.bounds is None else SpaceError for _, part in checked] + [NonFiniteError]
        # For each cause, and then for dropped steps, dropped endings, and faults in a running episode.
        self._counts = torch.zeros(len(self._causes) + 3, num_envs, dtype=torch.int64, device=device)
        self._bad_actions = torch.zeros((), dtype=torch.int64, device=device)
        self.tainted = torch.zeros(num_envs, dtype=torch.bool, device=device)  # the observation to act on was bad
        self.dropped = 0
        self.has_seen_faults = False  # which the host knows without waiting only if it has read the values itself
        self._was_clean, self._knows_layout, self._has_warned = True, False, False
        self._unjudged, self._steps, self._episodes = np.zeros(len(self._counts), np.int64), 0, 0

    def conformed(self, outcome: Outcome) -> Outcome:
        """A `TensorEnv`'s results in the contract's shapes and types. This reads no value."""
        if not isinstance(outcome, Outcome):
            raise EnvError(f"A TensorEnv's step must return an Outcome, not a {type(outcome).__name__}.")
        if not self._knows_layout:
            for name in ("obs", "next_obs"):
                checked_arrays(self._spaces, getattr(outcome, name), True, f"Outcome's {name}", values=False)
            self._knows_layout = True
        rows, changed = (self.num_envs,), {}
        for name, dtype in _COLUMNS.items():
            x = getattr(outcome, name)
            if (type(x) is Tensor and x.shape == rows and x.dtype == dtype) or (x is None and name == "success"):
                continue
            if not isinstance(x, Tensor) or x.numel() != self.num_envs:
                found = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
                raise EnvError(f"The Outcome's {name} {found}. It must be a tensor of shape {rows}.")
            changed[name] = x.reshape(rows).to(dtype)
        return outcome._replace(**changed) if changed else outcome

    def _screen(self, outcome: Outcome) -> Outcome:
        obs, bad_obs = self._cleaned(outcome.obs)
        next_obs, bad_next = self._cleaned(outcome.next_obs)
        reward = outcome.reward.nan_to_num(0, 0, 0)
        bad_reward, ended = reward != outcome.reward, outcome.terminated | outcome.truncated
        is_tainted, has_bad_end = _any_of(bad_obs, self.tainted), _any_of(bad_next, self.tainted)
        dropped = outcome.valid & (self.tainted | has_bad_end | bad_reward)
        while_running = (dropped & ~ended) | (is_tainted & ~has_bad_end)
        causes = [*map(torch.logical_or, bad_obs, bad_next), bad_reward]
        self._counts.add_(torch.stack([*causes, dropped, dropped & ended, while_running]))
        self.tainted.copy_(is_tainted)
        kept = ~dropped
        flags = outcome.terminated & kept, outcome.truncated | dropped, outcome.valid & kept
        return Outcome(obs, next_obs, reward, *flags, *outcome[6:])

    @shortcut_of(_screen)
    def screen(self, outcome: Outcome) -> Outcome:
        """Zeros in the place of bad values. A dropped step is `truncated` and not `valid`. This can be captured."""
        is_clean = outcome.reward.is_cpu and self.is_clean(outcome)
        return outcome if is_clean else self._screen(outcome)

    def screen_in_place(self, outcome: Outcome) -> None:
        """As `screen`, in the buffers of a host simulator whose step is not clean."""
        screened = self._screen(outcome)
        tree_map(lambda _, x, new: x.copy_(new), self._parts, outcome.obs, screened.obs)
        tree_map(lambda _, x, new: x.copy_(new), self._parts, outcome.next_obs, screened.next_obs)
        tree_copy(outcome[2:6], screened[2:6])

    def is_clean(self, outcome: Outcome, floats: np.ndarray | None = None) -> bool:
        """Whether this step and the one before are free of faults. It takes arrays, or tensors on the CPU.

        `floats` may hold all of both observations and of the reward, so that one look is enough.
        """
        was_clean = self._was_clean
        if floats is not None:
            self._was_clean = _is_finite(floats)
        else:
            parts = [tree_map(_Part.holds, self._parts, obs) for obs in (outcome.obs, outcome.next_obs)]
            self._was_clean = all(tree_leaves(parts)) and _is_finite(outcome.reward)
        self.has_seen_faults |= not self._was_clean
        return was_clean and self._was_clean

    def _safe_action(self, action: Tree) -> Tree:
        def safe(x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return x
            finite = x.nan_to_num(0, 0, 0)
            self._bad_actions.add_((finite != x).any())
            return finite

        return tree_map(safe, action)

    @shortcut_of(_safe_action)
    def safe_action(self, action: Tree) -> Tree:
        """For a simulator on the device, where an error cannot come in time. This can be captured."""
        is_clean = all(x.is_cpu and (not x.is_floating_point() or _is_finite(x)) for x in tree_leaves(action))
        self.has_seen_faults |= not is_clean and self.tainted.is_cpu
        return action if is_clean else self._safe_action(action)

    def restart(self) -> None:
        self.tainted.zero_()

    def count(self) -> None:
        """Bring `dropped` up to date. This waits for the device."""
        counts = self._counts.sum(1).cpu().numpy()
        self._counts.zero_()
        self._unjudged += counts
        self.dropped, self.has_seen_faults = self.dropped + int(counts[-3]), False

    def check(self, steps: int = 0, episodes: int = 0) -> None:
        """Raise or warn. Physics that blow up now and then, in one of many copies, are no reason to stop.

        Their share is judged if the `steps` and finished `episodes` are given, since those were last given.
        """
        self.count()
        self._steps, self._episodes = self._steps + steps, self._episodes + episodes
        if self._bad_actions.item():
            self._bad_actions.zero_()
            raise NonFiniteError(BAD_ACTION)
        *by_cause, dropped, endings, while_running = self._unjudged.tolist()
        if not dropped and not while_running:
            return
        causes = " ".join(cause for cause, count in zip(self._causes, by_cause, strict=True) if count)
        error: type[HotloopError] = next((x for x, n in zip(self._errors, by_cause, strict=True) if n), NonFiniteError)
        is_a_bug = while_running and self.num_envs <= FEW_ENVS
        shares = dropped / max(1, self._steps), endings / (self._episodes + self.num_envs)
        can_judge = dropped >= FEWEST_TO_JUDGE and steps > 0
        if is_a_bug or can_judge:
            self._unjudged[:] = self._steps = self._episodes = 0
        if is_a_bug or (can_judge and max(shares) > TOLERATED_SHARE):
            how_often = "It was in a running episode" if is_a_bug else f"This keeps happening, in {dropped:,} steps"
            raise error(
                f"{causes} {how_often}. Nothing was learned from it. Correct the environment, or replace such values "
                "in a wrapper, and go on."
            )
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{causes} Such steps are left out of learning, and logged as dropped_steps. To learn from an ending "
                "like this, give it finite values. It becomes an error if it keeps happening."
            )

    def _cleaned(self, obs: Tree) -> tuple[Tree, list[Tensor]]:
        """Also gives the bad rows of each part that is checked."""
        bad_rows = []

        def clean(part: _Part, x: Tensor) -> Tensor:
            if not part.is_checked:
                return x
            x = x.float() if part.bounds is None else x
            good = part.nearest(x)
            bad_rows.append((good != x).reshape(len(x), -1).any(1))
            return good

        return tree_map(clean, self._parts, obs), bad_rows


_COLUMNS = {"reward": torch.float32} | dict.fromkeys(("terminated", "truncated", "valid", "success"), torch.bool)


class _Part:
    """One array of an observation. Floats must be finite, and categories within their space."""

    nearest: Callable[[Tensor], Tensor]

    def __init__(self, leaf: Leaf, device: torch.device) -> None:
        self.leaf, self.is_checked = leaf, not isinstance(leaf, Box) or leaf.dtype != np.uint8
        self.bounds = None if isinstance(leaf, Box) else category_bounds(leaf)
        if self.bounds is None:
            self.nearest = lambda x: x.nan_to_num(0, 0, 0)
        else:
            least, largest = (torch.from_numpy(bound).to(device) for bound in self.bounds)
            self.nearest = lambda x: x.long().clamp(least, largest)

    def holds(self, x: Tensor | np.ndarray) -> bool:
        if self.bounds is None:
            return not self.is_checked or _is_finite(x)
        x = x.numpy(force=True) if isinstance(x, Tensor) else x
        is_whole = x.dtype.kind != "f" or (x == x.round()).all()
        return bool(is_whole and (x >= self.bounds[0]).all() and (x <= self.bounds[1]).all())

    def cause(self, path: str) -> str:
        name = f"The observation {path!r}" if path else "The observation"
        return f"{name} held NaN or an infinity." if self.bounds is None else f"{name} lay outside {self.leaf}."


def _is_finite(x: Tensor | np.ndarray) -> bool:
    array = x if isinstance(x, np.ndarray) else x.float().numpy(force=True)
    return np.count_nonzero(np.isfinite(array)) == array.size  # `all` takes twice as long for a few values


def _any_of(flags: list[Tensor], like: Tensor) -> Tensor:
    if len(flags) == 1:
        return flags[0]
    return torch.stack(flags).any(0) if flags else torch.zeros_like(like)
