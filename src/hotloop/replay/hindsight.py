"""Hindsight experience replay (Andrychowicz et al., 2017): a failed episode did reach some goal."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import torch
from gymnasium.spaces import Dict
from torch import Tensor

from hotloop.contract import GoalFunction, GoalTask
from hotloop.docstrings import explaining_fields
from hotloop.errors import SettingError, SpaceError, warn
from hotloop.graphs.state import DeviceModule
from hotloop.replay.store import Store, Window
from hotloop.replay.windows import ACHIEVED, DESIRED, relabel
from hotloop.settings import Checked, Fraction, suggesting_names
from hotloop.spaces.structure import Leaf
from hotloop.trees import Tree

_TOLERANCE = 1e-4  # goals are stored in float32, where the environment may have used float64
_PROBE_ROWS, _PROBE_DISTANCES = 32, 41
_ROUNDING_ACCIDENTS = 2  # steps that may lie so near a threshold that float32 puts them on its other side


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class Hindsight(Checked):
    """The settings of hindsight experience replay: how goals are relabelled when a batch is drawn."""

    strategy: Literal["future", "final", "episode"] = "future"
    """Which achieved goal of the same episode becomes the new goal: that of this step or a later one ("future"), that
    of the last step ("final"), or that of any step ("episode").
    """
    share: Fraction = 0.8
    """The share of each batch that is relabelled."""
    reward: GoalFunction | None = None
    """A function from tensors of achieved and desired goals, each `[rows, ...]`, to the rewards, `[rows]`. None takes
    the environment's `compute_reward`.
    """
    terminated: GoalFunction | None = None
    """A function from the same two tensors to whether the goal ends the episode, bool `[rows]`. None takes the
    environment's `compute_terminated`.
    """


def require_goal_keys(space: gym.Space) -> None:
    keys = list(space.spaces) if isinstance(space, Dict) else None
    if not isinstance(space, Dict) or not {ACHIEVED, DESIRED} <= set(space.spaces):
        found = f"the keys {keys}" if keys else f"a {type(space).__name__}"
        raise SpaceError(
            f"hindsight needs Dict observations with the keys {ACHIEVED!r} and {DESIRED!r}, but these have {found}. "
            "Add them with a wrapper, or leave hindsight out."
        )
    achieved, desired = space[ACHIEVED], space[DESIRED]
    if not isinstance(achieved, Leaf) or type(achieved) is not type(desired) or achieved.shape != desired.shape:
        raise SpaceError(f"hindsight needs goals that are arrays of one shape, not {achieved} and {desired}.")


class Relabeller(DeviceModule):
    """Chooses new goals for the rows of a batch, and works out what the steps would have paid."""

    best_running: Tensor  # the highest reward of a real step after which its episode went on
    best_ending: Tensor  # and of one that terminated

    def __init__(
        self, settings: Hindsight, task: GoalTask | None, generator: torch.Generator, device: torch.device
    ) -> None:
        super().__init__()
        self.settings, self.generator = settings, generator
        reward = settings.reward or (task and task.compute_reward)
        if reward is None:
            raise SettingError(
                "hindsight must work out the reward for another goal, and the environment has no compute_reward. "
                "Give a function of tensors as hl.Hindsight(reward=...)."
            )
        self._functions: dict[str, Any] = {"reward": reward, "terminated": settings.terminated}
        self.on_host, self._has_warned = task is not None and task.on_host and settings.reward is None, False
        if settings.terminated is None and task is not None and self._needs_own_ending(task, device):
            self._functions["terminated"], self.on_host = task.compute_terminated, task.on_host
        self.register_buffer("best_running", torch.full((), -math.inf, device=device))
        self.register_buffer("best_ending", torch.full((), -math.inf, device=device))
        if task is not None and device.type != "meta":
            self._require_agreement(task)

    @property
    def ends_on_success(self) -> Tensor:
        """Many tasks end at their goal without a function that says so. Then the best-paid steps all terminate."""
        return self.best_ending > self.best_running

    def relabelled(self, store: Store, indices: Tensor, steps: int) -> tuple[Window, Tensor, Tensor]:
        """The window of `steps` steps from each slot, the new goals, and which rows have taken them."""
        window = store.window(indices, after=steps)
        uniforms = torch.rand(2, len(indices), device=store.device, generator=self.generator)
        chosen, goals = uniforms[0] < self.settings.share, self._goals(store, indices, uniforms[1])
        if self._functions["terminated"] is None:
            self._note_real_endings(window)
        other = relabel(window, goals, self.reward, self.terminated)
        reward = torch.where(chosen[:, None], other.reward, window.reward)
        terminal = torch.where(chosen[:, None], other.terminal, window.terminal)
        return window._replace(reward=reward, terminal=terminal), goals, chosen

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        return self._call("reward", achieved, desired).float()

    def terminated(self, achieved: Tensor, desired: Tensor) -> Tensor:
        if self._functions["terminated"] is None:
            return self.ends_on_success & (self.reward(achieved, desired) > self.best_running)
        return self._call("terminated", achieved, desired).bool()

    def check_stored_rewards(self, store: Store) -> None:
        """Random steps may never have met a bonus for success. So the best and the worst stored steps are compared."""
        live = store.lanes.flags.nonzero()[:, 0]
        if self._has_warned or len(live) < _PROBE_ROWS:
            return
        extremes = (store.lanes.rewards[live].topk(_PROBE_ROWS, largest=largest).indices for largest in (True, False))
        slots = live[torch.cat(list(extremes)).unique()]
        stored, found = store.lanes.rewards[slots], self._real_rewards(store, slots)
        differing = (~torch.isclose(found, stored, rtol=_TOLERANCE, atol=_TOLERANCE)).nonzero()[:, 0]
        if len(differing) > _ROUNDING_ACCIDENTS:
            self._has_warned, row = True, differing[0]
            warn(
                f"A stored step paid {stored[row]:.6g} where hindsight's reward is {found[row]:.6g}, so real and "
                "relabelled rows disagree. Put any bonus or shaping into hl.Hindsight(reward=...), or leave it out."
            )

    def _goals(self, store: Store, indices: Tensor, uniforms: Tensor) -> Tensor:
        before, after = store.index_episodes().steps_around(indices)
        if self.settings.strategy == "final":
            offset = after
        else:
            earliest = -before if self.settings.strategy == "episode" else torch.zeros_like(after)
            offset = torch.minimum(earliest + (uniforms * (after - earliest + 1)).long(), after)
        return store.fields.tensors["obs"][ACHIEVED][store.moved(indices, offset + 1)]

    def _needs_own_ending(self, task: GoalTask, device: torch.device) -> bool:
        """With a reward in tensors, the host's `compute_terminated` is left out if real steps will tell the same."""
        if task.compute_terminated is None or self.on_host or not task.on_host or device.type == "meta":
            return task.compute_terminated is not None
        achieved, desired = _approaching(task.achieved[:_PROBE_ROWS], task.desired[:_PROBE_ROWS])
        ends, pays_most = task.compute_terminated(achieved, desired).bool(), self.reward(desired, desired)
        return bool(ends.any()) and not ends.equal(self.reward(achieved, desired) >= pays_most)

    def _note_real_endings(self, window: Window) -> None:
        reward, terminal = self._real_rewards(window.store, window.slots[:, 0]), window.terminal[:, 0]
        self.best_running.clamp_(min=torch.where(terminal, -math.inf, reward).max())
        self.best_ending.clamp_(min=torch.where(terminal, reward, -math.inf).max())

    def _real_rewards(self, store: Store, slots: Tensor) -> Tensor:
        obs = store.fields.tensors["obs"]
        return self.reward(obs[ACHIEVED][store.moved(slots, torch.ones_like(slots))], obs[DESIRED][slots])

    def _call(self, name: str, achieved: Tensor, desired: Tensor) -> Tensor:
        try:
            result = self._functions[name](achieved, desired)
        except TypeError as error:
            raise SettingError(
                f"hindsight's {name} must take two tensors, the achieved and the desired goals: {error}. "
                "To use the environment's own function, leave it out."
            ) from error
        if not isinstance(result, Tensor) or result.shape != achieved.shape[:1]:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise SettingError(f"hindsight's {name} must give a tensor of {len(achieved)} values, but gave {found}.")
        return result

    def _require_agreement(self, task: GoalTask) -> None:
        """With the rewards of real steps. Random steps seldom come near a goal, so also with made-up ones."""
        self._require_rewards(task.achieved, task.desired, task.reward, "the environment's step paid")
        if self.settings.reward is not None and task.compute_reward is not None:
            achieved, desired = _approaching(task.achieved[:_PROBE_ROWS], task.desired[:_PROBE_ROWS])
            wanted = task.compute_reward(achieved, desired).float()
            self._require_rewards(achieved, desired, wanted, "the environment's compute_reward gives")
        if (self.terminated(task.achieved, task.desired) & ~task.terminated).any():
            raise SettingError(
                "hindsight's terminated ends an episode at a step where the environment did not. "
                "Give a function that agrees with it as hl.Hindsight(terminated=...)."
            )

    def _require_rewards(self, achieved: Tensor, desired: Tensor, wanted: Tensor, source: str) -> None:
        found = self.reward(achieved, desired)
        differs = ~torch.isclose(found, wanted, rtol=_TOLERANCE, atol=_TOLERANCE) & wanted.isfinite()
        if differs.any():
            row = int(differs.nonzero()[0])
            raise SettingError(
                f"hindsight's reward is {found[row]:.6g} where {source} {wanted[row]:.6g}, for the achieved goal "
                f"{achieved[row].flatten()[:8].tolist()} and the desired goal {desired[row].flatten()[:8].tolist()}. "
                "The reward must follow from those two alone: take off any wrapper that changes it, or give the "
                "right function as hl.Hindsight(reward=...)."
            )


def with_goals(obs: Tree, goals: Tensor, chosen: Tensor) -> Tree:
    """The observations, which may be stacks of frames, with `goals` as the desired ones in the `chosen` rows."""
    desired = obs[DESIRED]
    goals = goals if goals.dim() == desired.dim() else goals[:, None]
    return obs | {DESIRED: torch.where(chosen.view(-1, *[1] * (desired.dim() - 1)), goals, desired)}


def _approaching(achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs at every scale of distance down to none. Goals of whole numbers have nothing in between."""
    if achieved.is_floating_point() and not achieved.equal(achieved.round()):
        points = [desired + 0.8**power * (achieved - desired) for power in range(_PROBE_DISTANCES)]
    else:
        points = [achieved]
    return torch.cat([*points, desired]), torch.cat([desired] * (len(points) + 1))
