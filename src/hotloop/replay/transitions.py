"""Replay of parallel environments' transitions, with n-step returns, frame stacks, a dataset and hindsight."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor

from hotloop.contract import GoalTask, Offline, Step, Work, on_host
from hotloop.errors import SettingError
from hotloop.kernels.layout import MAX_AGE, SumTree, tree_bytes
from hotloop.replay.budget import fit_capacity
from hotloop.replay.checked import CheckedReplay
from hotloop.replay.fields import checked_rows
from hotloop.replay.hindsight import Hindsight, Relabeller, require_goal_keys, with_goals
from hotloop.replay.samplers import Draw, Mixture, Prioritized, Uniform
from hotloop.replay.store import FrozenStore, Store
from hotloop.replay.windows import frame_stack, n_step
from hotloop.settings import require_count, require_number
from hotloop.spaces.structure import category_counts, example_of
from hotloop.system.devices import DeviceLike, resolve_device
from hotloop.trees import Tree, tree_copy, tree_leaves, tree_map

MAX_N_STEP = 1000


class Transitions(NamedTuple):
    """A batch from a `TransitionReplay`. The learning target is `reward + discount * value(next_obs)`.

    Args:
        obs: The observations, `[batch, ...]`, or `[batch, frame_stack, ...]` if frames are stacked.
        action: The actions that were taken, `[batch, ...]`.
        reward: The discounted sum of up to `n_step` rewards, `[batch]`.
        next_obs: The observations after those steps, shaped like `obs`.
        discount: `gamma` to the power of the number of those steps, or 0 after a termination, `[batch]`.
        next_legal: Which actions are legal at `next_obs`, bool `[batch, actions]`. None unless the replay is `masked`.
        indices: The slot of each row, or -1 for a row of the dataset, int64 `[batch]`.
        weights: The importance weights, `[batch]`. Without priorities they are all 1.
        heads: Each environment's write position when the batch was drawn. From this, `update_priorities` tells which
            rows have been overwritten since. None in a batch from `draw`.
    """

    obs: Tree
    action: Tree
    reward: Tensor
    next_obs: Tree
    discount: Tensor
    next_legal: Tensor | None
    indices: Tensor
    weights: Tensor
    heads: Tensor | None = None

    @property
    def data(self) -> dict[str, Tree]:
        """The fields by name, as in a `PrioritizedReplay`'s sample."""
        return {name: value for name, value in zip(self._fields[:6], self, strict=False) if value is not None}


class TransitionReplay(CheckedReplay):
    """A replay buffer for the steps of parallel environments, as DQN and SAC use it.

    Each observation is stored once. n-step returns and frame stacks are built when sampling, and never cross the end of
    an episode or the write position.

    Args:
        capacity: How many slots it has, over all the environments. A step takes one, and each finished episode takes
            one more for its final observation.
        observation_space: The space of one environment's observations. uint8 is stored as uint8, categories as int64,
            and all else as float32.
        action_space: The space of one environment's actions.
        num_envs: How many environments add a row at each step.
        n_step: How many rewards are summed before bootstrapping, up to 1,000.
        gamma: The discount per step.
        frame_stack: How many observations are stacked, up to 255. Above 1, sampled observations are `[batch,
            frame_stack, ...]`, oldest first, and an episode's first frame stands in for earlier ones.
        prioritized: Whether to sample by priority. False samples uniformly, with weights of 1.
        masked: Whether `add` takes the legal actions after each step, as `next_legal`.
        alpha: The exponent of the priorities. A row is drawn in proportion to `(abs(td_error) + epsilon) ** alpha`.
        beta_start: The first exponent of the importance weights, from 0 (no correction) to 1 (full correction).
        beta_max: The last exponent of the importance weights.
        beta_steps: How many calls of `step` take the exponent from `beta_start` to `beta_max`.
        epsilon: Added to each absolute TD error, so that every row can still be drawn.
        max_bytes: A limit on the replay's memory, in bytes. The device's free memory is always a limit too.
        max_halvings: How many times a capacity that does not fit may be halved, with a warning, before it is refused.
        dataset: Recorded transitions to mix into each batch, as an agent has them in `run.dataset`. None mixes in
            nothing.
        dataset_share: The share of each batch that comes from the dataset, from 0 to 1.
        hindsight: How to relabel goals when sampling. None does not relabel.
        goals: The environment's own goal functions for `hindsight`, as an agent has them in `run.goals`. With None,
            `hindsight` must have its own `reward`.
        device: Where the replay lives. "auto" takes a GPU if there is one.
        seed: Seeds the replay's own random generator. None takes a random seed.

    Attributes:
        capacity: The capacity in use, which is less than was asked for if it had to be halved.
    """

    former_names: ClassVar = CheckedReplay.former_names | {
        name: f"online.{name}" for name in ("heads", "rewards", "flags", "ages", "fields")
    }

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
        dataset: Offline | None = None,
        dataset_share: float = 0.5,
        hindsight: Hindsight | None = None,
        goals: GoalTask | None = None,
        device: DeviceLike = "auto",
        seed: int | None = None,
    ) -> None:
        require_count(1, num_envs=num_envs)
        require_count(1, MAX_N_STEP, n_step=n_step)
        require_count(1, MAX_AGE, frame_stack=frame_stack)
        require_number(0, 1, gamma=gamma)
        require_number(0, alpha=alpha, epsilon=epsilon)
        device = resolve_device(device)
        super().__init__(beta_start, beta_max, beta_steps, device, seed)
        self.num_envs, self.prioritized, self.alpha, self.epsilon = num_envs, prioritized, alpha, epsilon
        self.n_step, self.gamma, self.frame_stack, self.masked = int(n_step), float(gamma), frame_stack, masked
        self._row = {"obs": example_of(observation_space), "action": example_of(action_space)}
        if masked:
            self._row["next_legal"] = torch.zeros(int(category_counts(action_space).sum()), dtype=torch.bool)
        self._example_step = self._row | {"reward": torch.zeros((), dtype=torch.float32), "next_obs": self._row["obs"]}
        self._example_step |= dict.fromkeys(("terminated", "truncated", "valid"), torch.zeros((), dtype=torch.bool))

        self.capacity = fit_capacity(capacity, self._bytes_for, device, max_bytes, max_halvings)
        self.online = Store(self._row, num_envs, self._length_for(self.capacity), device=device, history=frame_stack)
        self.sampler: Uniform | Prioritized = (
            Prioritized(self.online, self.generator, alpha=alpha, beta=self.current_beta, epsilon=epsilon)
            if prioritized
            else Uniform(self.online, self.generator)
        )
        self.dataset = None if dataset is None else Store.from_dataset(dataset, device)
        self.mixture = None
        if self.dataset is not None:
            self.mixture = Mixture(Uniform(self.dataset, self.generator), self.sampler, dataset_share)
        self.relabeller = None
        if hindsight is not None:
            require_goal_keys(observation_space)
            self.relabeller = Relabeller(hindsight, goals, self.generator, device)
            for store in (self.online, self.dataset):
                if store is not None:
                    store.index_episodes()
        self._drawn_ahead: Transitions | None = None

    def __len__(self) -> int:
        return len(self.online)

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
        """Store one step of every environment. Each argument is a tensor or an array with `num_envs` rows.

        Args:
            obs: The observations that were acted on, `[num_envs, ...]`. One that differs from its environment's last
                `next_obs` begins a new episode, as after a truncation.
            action: The actions that were taken, `[num_envs, ...]`.
            reward: The rewards, `[num_envs]`. A step whose reward is NaN or infinite is left out, and `NonFiniteError`
                is raised, on a GPU a call or two later.
            next_obs: The observations that the actions led to. At an episode's end this is its final observation, not
                the first of the next episode.
            terminated: Whether the task ended, so that nothing is bootstrapped, bool `[num_envs]`.
            truncated: Whether the episode was cut short, as by a time limit, bool `[num_envs]`.
            valid: Which rows are real transitions, bool `[num_envs]`. The others, such as the step that an autoreset
                takes, are ignored. None means all of them.
            next_legal: Which actions are legal at `next_obs`, bool `[num_envs, actions]`. Give it if, and only if, the
                replay is `masked`.
        """
        if valid is None:
            valid = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        step |= {"terminated": terminated, "truncated": truncated, "valid": valid}
        if next_legal is not None:
            step["next_legal"] = next_legal
        step, _ = checked_rows(self._example_step, step, self.device, self.num_envs)
        changes = tree_map(torch.ne, self.online.take("obs", self.online.head_slots()), step["obs"])
        jumped = torch.cat([x.reshape(self.num_envs, -1) for x in tree_leaves(changes)], 1).any(1)
        self.interrupt(jumped & step["valid"])
        self.store(**step | {"truncated": step["truncated"] & step["valid"]})
        self.online.bad_reward.poll()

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
        """`add` without its checks and conversions. Each tensor must be on the replay's device, in the stored dtype.

        Args:
            obs: The observations that were acted on, `[num_envs, ...]`. Within an episode, each must be its
                environment's last `next_obs`.
            action: The actions that were taken, `[num_envs, ...]`.
            reward: The rewards, float32 `[num_envs]`.
            next_obs: The observations that the actions led to, which at an episode's end are the final ones.
            terminated: Whether the task ended, bool `[num_envs]`.
            truncated: Whether the episode was cut short, bool `[num_envs]`.
            valid: Which rows to store, bool `[num_envs]`. A row that is truncated and not valid, as a step that the
                trainer has dropped is, ends its episode at the step before.
            next_legal: Which actions are legal at `next_obs`, bool `[num_envs, actions]`. None unless the replay is
                `masked`.
        """
        successor = {"obs": next_obs, "next_legal": next_legal} if self.masked else {"obs": next_obs}
        self.online.add({"obs": obs, "action": action}, successor, reward, terminated, truncated, valid)

    def observe(self, step: Step) -> None:
        """Call `store` with the fields of a `Step`.

        Args:
            step: One step of every environment, as the trainer gives it to the agent's `observe`.
        """
        ending = step.terminated, step.truncated, step.valid
        self.store(step.obs, step.action, step.reward, step.next_obs, *ending, next_legal=step.next_legal)

    def interrupt(self, envs: Tensor | None = None) -> None:
        """End running episodes as if they had been truncated, such as when you reset the environments early.

        Args:
            envs: Which environments' episodes to end, bool `[num_envs]`. None ends them all.
        """
        self.online.interrupt(envs)

    def sample(self, batch_size: int) -> Transitions:
        """Draw a batch. Sampling is stratified, and with replacement.

        Args:
            batch_size: How many transitions to draw.
        """
        self._require_rows(batch_size)
        batch = self._draw(batch_size)
        if not self.epsilon:
            self.sampler.empty_draw.poll()
        return batch._replace(heads=self.online.lanes.heads.clone())

    def draw(self, batch_size: int) -> Transitions:
        """`sample` without its checks, for an update that writes its priorities back before the next step is stored.

        Args:
            batch_size: How many transitions to draw.
        """
        return self._draw(batch_size) if self._drawn_ahead is None else self._drawn_ahead

    def draw_offline(self, batch_size: int) -> Transitions:
        """`draw` from the dataset alone, for pretraining.

        Args:
            batch_size: How many transitions to draw.
        """
        return self._draw_offline(batch_size) if self._drawn_ahead is None else self._drawn_ahead

    def legal_actions(self, indices: Tensor) -> Tensor | None:
        """Which actions were legal in the rows of the latest `draw`, bool [rows, actions]. None without masks.

        A mask arrives with the step that leads to it. So all count as legal in an episode's first step, and in the
        dataset.
        """
        if not self.masked:
            return None
        slots = indices.clamp(min=0)
        is_unknown = (indices < 0) | (self.online.lanes.ages[slots] == 0)
        return self.online.take("next_legal", slots) | is_unknown[:, None]

    def before_update(self, batch_size: int, *, offline: bool = False) -> Iterator[Work]:
        """What an agent's `due` yields before each update that draws. It is nothing, unless hindsight needs the host.

        A graph cannot call the host. So the batch is then drawn uncaptured, into tensors that the update reads.
        `offline` is for an update that calls `draw_offline`.
        """
        if self.relabeller is not None and self.relabeller.on_host:
            if self._drawn_ahead is None:
                self._drawn_ahead = self._blank_batch(batch_size)
            yield self._draw_offline_ahead if offline else self._draw_ahead

    def update_priorities(self, sample: Transitions | Any, td_errors: Any) -> None:
        """Set the priorities of rows from their TD errors. If a row comes twice, its larger priority wins.

        If the replay is not `prioritized`, this changes nothing.

        Args:
            sample: The result of `sample`, or slots of your own, `[rows]`. Given the sample, rows that have been
                overwritten since are skipped, and nothing waits for the device. Plain slots are checked first, which
                does wait.
            td_errors: One error for each row, `[rows]` or `[rows, 1]`. The sign is ignored. A row whose error is NaN or
                infinite keeps its priority, and `NonFiniteError` is raised, on a GPU a call or two later.
        """
        indices = self._still_stored(sample) if isinstance(sample, Transitions) else self._checked_indices(sample)
        self.write_back(indices, self._checked_errors(td_errors, indices))
        if isinstance(self.sampler, Prioritized):
            self.sampler.bad_priority.poll()

    def write_back(self, indices: Tensor, td_errors: Tensor) -> None:
        """`update_priorities` without its checks.

        Args:
            indices: The `indices` of the latest `draw`, int64 `[batch]`. An index of -1 is skipped.
            td_errors: One error for each row, float32 `[batch]`, on the replay's device.
        """
        if isinstance(self.sampler, Prioritized):
            self.sampler.update(indices, td_errors)

    def largest_reward(self) -> float:
        """The largest size of any stored reward. This reads the device."""
        stores = (self.online,) if self.dataset is None else (self.online, self.dataset)
        return max(float(store.lanes.rewards.abs().max()) for store in stores)

    def check_goal_rewards(self) -> None:
        """With hindsight, warn if stored rewards are not those of its function. This reads the device."""
        for store in (self.online, self.dataset):
            if self.relabeller is not None and store is not None:
                self.relabeller.check_stored_rewards(store)

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """A run may go on with priorities switched on or off. In format 1, a uniform replay had a tree too."""
        names = [f"{prefix}sampler.{name}" for name in ("leaves", "sums", "largest")]
        if not self.prioritized:
            for name in names:
                state.pop(name, None)
        elif names[0] not in state and (flags := state.get(f"{prefix}online.flags")) is not None:
            state |= dict(zip(names, SumTree.of((flags != 0).float())[:3], strict=True))

    def _draw(self, batch_size: int) -> Transitions:
        if self.mixture is None or self.dataset is None:
            return self._read(self.online, self.sampler.draw(batch_size))
        return self.mixture.read(batch_size, partial(self._read, self.dataset), partial(self._read, self.online))

    def _draw_offline(self, batch_size: int) -> Transitions:
        if self.mixture is None or self.dataset is None:
            raise SettingError("There is no dataset to draw from. Give the replay dataset=run.dataset.")
        return self._read(self.dataset, self.mixture.dataset.draw(batch_size))

    def _read(self, store: Store, draw: Draw) -> Transitions:
        indices, weights = draw
        if self.relabeller is None:
            reward, discount, ends = store.kernels.look_ahead(store.lanes, indices, self.n_step, self.gamma)
            obs, next_obs = self._observations(store, indices), self._observations(store, ends)
        else:
            window, goals, chosen = self.relabeller.relabelled(store, indices, self.n_step)
            reward, discount, ends = n_step(window, self.gamma)
            obs, next_obs = (with_goals(self._observations(store, x), goals, chosen) for x in (indices, ends))
        action = store.take("action", indices)
        if isinstance(store, FrozenStore):  # a dataset has no priorities, and does not say which actions were legal
            next_legal = self._blank_rows("next_legal", len(indices)).fill_(True) if self.masked else None
            indices = torch.full_like(indices, -1)
        else:
            next_legal = store.take("next_legal", ends) if self.masked else None
        return Transitions(obs, action, reward, next_obs, discount, next_legal, indices, weights)

    def _observations(self, store: Store, slots: Tensor) -> Tree:
        if self.frame_stack == 1:
            return store.take("obs", slots)
        return frame_stack(store.window(slots, before=self.frame_stack - 1))

    @on_host
    def _draw_ahead(self) -> None:
        assert self._drawn_ahead is not None
        tree_copy(self._drawn_ahead, self._draw(len(self._drawn_ahead.reward)))

    @on_host
    def _draw_offline_ahead(self) -> None:
        assert self._drawn_ahead is not None
        tree_copy(self._drawn_ahead, self._draw_offline(len(self._drawn_ahead.reward)))

    def _blank_batch(self, rows: int) -> Transitions:
        stacks = (rows,) if self.frame_stack == 1 else (rows, self.frame_stack)
        obs, next_obs = self._blank_rows("obs", *stacks), self._blank_rows("obs", *stacks)
        reward, discount, weights = (torch.zeros(rows, device=self.device) for _ in range(3))
        next_legal = self._blank_rows("next_legal", rows) if self.masked else None
        indices = torch.zeros(rows, dtype=torch.int64, device=self.device)
        return Transitions(
            obs, self._blank_rows("action", rows), reward, next_obs, discount, next_legal, indices, weights
        )

    def _blank_rows(self, name: str, *rows: int) -> Tree:
        return tree_map(lambda x: torch.zeros(*rows, *x.shape, dtype=x.dtype, device=self.device), self._row[name])

    def _length_for(self, capacity: int) -> int:
        return (capacity + self.num_envs - 1) // self.num_envs + self.frame_stack

    def _bytes_for(self, capacity: int) -> int:
        length = self._length_for(capacity)
        priorities = tree_bytes(length * self.num_envs) if self.prioritized else 0
        return Store.bytes_needed(self._row, self.num_envs, length) + priorities

    def _holds(self, indices: Tensor) -> Tensor:
        inside = indices.clamp(0, self.online.size - 1)
        return (inside == indices) & (self.online.lanes.flags[inside] != 0)

    def _still_stored(self, sample: Transitions) -> Tensor:
        """The sample's indices, with -1 for each row that has been overwritten."""
        if sample.heads is None:
            return sample.indices
        indices, lanes = sample.indices, self.online.lanes
        lane = indices // lanes.length
        then, now = sample.heads[lane], lanes.heads[lane]
        untouched = (indices - then) % lanes.length >= now - then
        return torch.where(untouched & (lanes.flags[indices] != 0), indices, -1)
