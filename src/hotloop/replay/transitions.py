"""Replay of parallel environments' transitions, with each observation stored once."""

from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor

from hotloop.kernels.layout import MAX_AGE, TERMINAL, Ending, Lanes, tree_bytes
from hotloop.replay.budget import fit_capacity, row_bytes
from hotloop.replay.fields import checked_rows
from hotloop.replay.priorities import Priorities
from hotloop.runtime.devices import DeviceLike, resolve_device
from hotloop.runtime.faults import reward_fault
from hotloop.runtime.settings import require_count, require_number
from hotloop.runtime.state import Buffers
from hotloop.spaces.structure import category_counts, example_of
from hotloop.trees import Tree, tree_leaves, tree_map

MAX_N_STEP = 1000
_LANE_BYTES = 6  # a slot's reward, flags and age


class Transitions(NamedTuple):
    """The learning target is `reward + discount * value(next_obs)`."""

    obs: Tree
    action: Tree
    reward: Tensor  # discounted over up to n steps
    next_obs: Tree
    discount: Tensor  # gamma ** steps, or 0 after a termination
    next_legal: Tensor | None
    indices: Tensor
    weights: Tensor
    heads: Tensor | None = None  # where each environment was writing, which tells what is overwritten since

    @property
    def data(self) -> dict[str, Tree]:
        """The fields by name, as in a `PrioritizedReplay`'s sample."""
        return {name: value for name, value in zip(self._fields[:6], self, strict=False) if value is not None}


class TransitionReplay(Priorities):
    """One ring per environment. n-step returns and frame stacks are built when sampling.

    Neither ever crosses the end of an episode or the write position. Each finished episode takes one of
    the `capacity` slots for its final observation. With `frame_stack` above 1, sampled observations are
    [batch, frame_stack, ...], oldest first, and an episode's first frame stands in for earlier ones.
    With `masked`, `add` takes the legal actions after each step.
    """

    def __init__(
        self,
        capacity: int,
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        prioritized: bool = True,
        masked: bool = False,
        alpha: float = 0.6,
        beta_start: float = 0.4,
        beta_max: float = 1.0,
        beta_steps: int = 100_000,
        epsilon: float = 1e-6,
        max_bytes: int | None = None,
        max_halvings: int = 0,
        device: DeviceLike = "auto",
        seed: int | None = None,
    ) -> None:
        require_count(1, num_envs=num_envs)
        require_count(1, MAX_N_STEP, n_step=n_step)
        require_count(1, MAX_AGE, frame_stack=frame_stack)
        require_number(0, 1, gamma=gamma)
        device = resolve_device(device)
        row = {"obs": example_of(observation_space), "action": example_of(action_space)}
        if masked:
            row["next_legal"] = torch.zeros(int(category_counts(action_space).sum()), dtype=torch.bool)

        def length_for(capacity: int) -> int:
            return -(-capacity // num_envs) + frame_stack

        def bytes_for(capacity: int) -> int:
            slots = length_for(capacity) * num_envs
            return (slots + num_envs) * row_bytes(row) + slots * _LANE_BYTES + tree_bytes(slots)

        capacity = fit_capacity(capacity, bytes_for, device, max_bytes, max_halvings)
        slots = length_for(capacity) * num_envs
        super().__init__(slots, alpha, beta_start, beta_max, beta_steps, epsilon, device, seed)
        self.capacity, self.num_envs, self.prioritized = capacity, num_envs, prioritized
        self.n_step, self.gamma, self.frame_stack = int(n_step), float(gamma), frame_stack
        self.fields = Buffers.zeros(row, (slots + num_envs,), device)
        self.lanes = Lanes.zeros(num_envs, length_for(capacity), device)
        for name in ("heads", "rewards", "flags", "ages"):
            self.register_buffer(name, getattr(self.lanes, name))
        self.bad_reward = reward_fault(device)

        flag = torch.zeros((), dtype=torch.bool)
        self._example = row | {"reward": torch.zeros((), dtype=torch.float32), "next_obs": row["obs"]}
        self._example |= {"terminated": flag, "truncated": flag, "valid": flag}
        self._firsts = torch.arange(num_envs, device=device) * self.lanes.length
        self._frames_back = torch.arange(frame_stack - 1, -1, -1, device=device)

    def __len__(self) -> int:
        return int(self.lanes.flags.count_nonzero())

    def can_sample(self, batch_size: int) -> bool:
        # Counting takes a pass over the flags, and the leading ones usually settle it.
        return int(self.lanes.flags[: 2 * batch_size].count_nonzero()) >= batch_size or len(self) >= batch_size

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        valid: Any = None,
        *,
        next_legal: Any = None,
    ) -> None:
        """Store one step of every environment; `next_obs` is the true successor, also at an episode's end.

        Rows that are not `valid` are ignored. An `obs` that differs from its environment's last
        `next_obs` begins a new episode, as after a truncation.
        """
        if valid is None:
            valid = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        step |= {"terminated": terminated, "truncated": truncated, "valid": valid}
        if next_legal is not None:
            step["next_legal"] = next_legal
        step, _ = checked_rows(self._example, step, self.device, self.num_envs)
        heads = self._head_slots()
        changes = tree_map(lambda field, new: field[heads] != new, self.fields.tree["obs"], step["obs"])
        jumped = torch.cat([x.reshape(self.num_envs, -1) for x in tree_leaves(changes)], 1).any(1)
        self.interrupt(jumped & step["valid"])
        self.store(**step)
        self.bad_reward.poll()

    def store(
        self,
        obs: Tree,
        action: Tree,
        reward: Tensor,
        next_obs: Tree,
        terminated: Tensor,
        truncated: Tensor,
        valid: Tensor,
        next_legal: Tensor | None = None,
    ) -> None:
        """`add` without its checks, for device tensors of the right dtypes that continue each episode."""
        kernels, fields = self.kernels, self.fields.tree
        ending = Ending(reward.contiguous(), terminated.contiguous(), truncated.contiguous(), valid.contiguous())
        slots, next_slots = kernels.append(self.lanes, self.tree, ending, self.frame_stack, self.bad_reward.count)
        kernels.put((fields["obs"], fields["action"]), slots, (obs, action))
        kernels.put((fields["obs"], fields.get("next_legal")), next_slots, (next_obs, next_legal))

    def interrupt(self, envs: Tensor | None = None) -> None:
        """End the running episodes, or those where `envs` is set, as if they had been truncated."""
        running = self.lanes.ages[self._head_slots()] > 0
        ended = running if envs is None else running & envs
        self.lanes.heads.add_(ended)
        heads = self._head_slots()
        self.lanes.ages[heads] = torch.where(ended, 0, self.lanes.ages[heads])

    def sample(self, batch_size: int) -> Transitions:
        """A stratified sample, with replacement. Without `prioritized` it is uniform, with weights of 1."""
        self._require_rows(batch_size)
        batch = self.draw(batch_size)
        if not self.epsilon:
            self.empty_draw.poll()
        return batch._replace(heads=self.lanes.heads.clone())

    def draw(self, batch_size: int) -> Transitions:
        """`sample` without its checks, for an update that writes priorities back before the next `add`."""
        kernels, fields = self.kernels, self.fields.tree
        indices, weights = self._draw(batch_size)
        reward, discount, ends = kernels.look_ahead(self.lanes, indices, self.n_step, self.gamma)
        obs, action = self._observations(indices), kernels.take(fields["action"], indices)
        next_legal = kernels.take(fields["next_legal"], ends) if "next_legal" in fields else None
        return Transitions(obs, action, reward, self._observations(ends), discount, next_legal, indices, weights)

    def draw_windows(self, batch_size: int, steps: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Runs of `steps` + 1 slots, and for all but the last: the reward, whether it is live, and terminal."""
        first, length = self._draw(batch_size)[0][:, None], self.lanes.length
        window = first - first % length + (first + torch.arange(steps + 1, device=self.device)) % length
        flags = self.lanes.flags[window[:, :-1]]
        return window, self.lanes.rewards[window[:, :-1]], flags != 0, flags >= TERMINAL

    def update_priorities(self, sample: Transitions | Any, td_errors: Any) -> None:
        """As `PrioritizedReplay.update_priorities`. Without `prioritized` it changes nothing."""
        indices = self._still_stored(sample) if isinstance(sample, Transitions) else self._checked_indices(sample)
        self.write_back(indices, self._checked_errors(td_errors, indices))
        self.bad_priority.poll()

    def write_back(self, indices: Tensor, td_errors: Tensor) -> None:
        """`update_priorities` without its checks, for the indices of the latest `draw`."""
        if self.prioritized:
            self._write_errors(indices, td_errors, self.nothing_stale)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if not self.prioritized:  # the state may come from a prioritized run
            live = self.lanes.flags.nonzero()[:, 0]
            self.tree.largest.fill_(1)
            if len(live):
                ones = self.tree.largest.repeat(len(live))
                self.kernels.write(self.tree, live, ones, None, self.nothing_stale, self.bad_priority.count)

    def _head_slots(self) -> Tensor:
        return self._firsts + self.lanes.heads % self.lanes.length

    def _observations(self, slots: Tensor) -> Tree:
        if self.frame_stack == 1:
            return self.kernels.take(self.fields.tree["obs"], slots)
        back = torch.minimum(self._frames_back, self.lanes.ages[slots][:, None])
        position = (slots % self.lanes.length)[:, None]
        frames = slots[:, None] - position + (position - back) % self.lanes.length
        return tree_map(
            lambda x: x.unflatten(0, frames.shape), self.kernels.take(self.fields.tree["obs"], frames.view(-1))
        )

    def _holds(self, indices: Tensor) -> Tensor:
        inside = indices.clamp(0, len(self.lanes.flags) - 1)
        return (inside == indices) & (self.lanes.flags[inside] != 0)

    def _still_stored(self, sample: Transitions) -> Tensor:
        """The sample's indices, with -1 for each row that has been overwritten."""
        if sample.heads is None:
            return sample.indices
        indices, length = sample.indices, self.lanes.length
        lane = indices // length
        then, now = sample.heads[lane], self.lanes.heads[lane]
        untouched = (indices - then) % length >= now - then
        return torch.where(untouched & (self.lanes.flags[indices] != 0), indices, -1)
