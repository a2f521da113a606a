"""The one store of transitions, for a replay and for a dataset alike. Samplers choose slots; windows read them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop.contract import Offline
from hotloop.graphs.faults import reward_fault
from hotloop.graphs.state import Buffers, DeviceModule
from hotloop.kernels import kernels_for
from hotloop.kernels.layout import LIVE, MAX_AGE, TERMINAL, Ending, Lanes, SumTree
from hotloop.losses import generalized_advantages
from hotloop.replay.budget import fit_capacity, row_bytes
from hotloop.replay.episodes import EpisodeIndex
from hotloop.replay.on_disk import DiskRows, on_disk
from hotloop.replay.resizing import rearranged
from hotloop.replay.stream import Stream
from hotloop.trees import Tree, tree_copy, tree_map

_SLOT_BYTES = 6  # a slot's reward, flags and age
_ROWS_AT_ONCE = 4096  # bounds the memory that moving images takes


class Window(NamedTuple):
    """Consecutive slots of a store around each row of a batch, as `Store.window` gives them.

    It holds no observations or actions. Read those with `store.take`.

    Args:
        store: The store that the slots belong to.
        history: The slots up to and including each row's own, `[rows, before + 1]`. The episode's first slot stands in
            for any earlier ones.
        slots: The slots from each row's own onwards, `[rows, after + 1]`. They may run past the episode's end, which
            `valid` shows.
        reward: The reward of each step from the row's own onwards, `[rows, after]`.
        live: Whether each of those slots holds a transition, bool `[rows, after]`.
        terminal: Whether each of those steps terminated its episode, bool `[rows, after]`.
    """

    store: "Store"
    history: Tensor
    slots: Tensor
    reward: Tensor
    live: Tensor
    terminal: Tensor

    @property
    def valid(self) -> Tensor:
        """Which steps belong to the row's episode, up to its first termination, bool `[rows, after]`."""
        follows_termination = self.terminal.cumsum(1) > self.terminal
        return (~self.live | follows_termination).cumsum(1) == 0


class Store(DeviceModule):
    """The storage of transitions: one ring buffer, called a lane, for each environment.

    A slot that is live holds a transition, whose next observation is in the next slot. So each observation is stored
    once, and an episode's final observation takes a slot of its own, which is not live.

    Args:
        example: One row of each named field, such as `{"obs": torch.zeros(4), "action": torch.tensor(0)}`.
        lanes: How many environments write into it.
        length: How many slots each lane has.
        device: The device that holds it.
        history: The most observations that a window will read up to its row, such as the size of a frame stack. That
            many slots ahead of each lane's write position are not live, since their earlier observations are about to
            be overwritten.
    """

    episodes: EpisodeIndex | None = None

    def __init__(
        self, example: Mapping[str, Tree], lanes: int, length: int, *, device: torch.device, history: int = 1
    ) -> None:
        super().__init__()
        # After the last lane comes one spare slot for each, where rows that must not be stored go.
        self.fields = Buffers.zeros(dict(example), (lanes * length + lanes,), device)
        self._set_up(Lanes.zeros(lanes, length, device), history, saved=("heads", "rewards", "flags", "ages"))

    @staticmethod
    def bytes_needed(example: Mapping[str, Tree], lanes: int, length: int) -> int:
        return (lanes * length + lanes) * row_bytes(dict(example)) + lanes * length * _SLOT_BYTES

    @staticmethod
    def from_dataset(dataset: Offline, device: torch.device, *, copy: bool = True) -> "FrozenStore":
        """Make a read-only store with the fields `obs` and `action`. `take`, `window` and `Uniform` work on it as
        usual.

        Args:
            dataset: The recorded transitions, as an agent has them in `run.dataset`. Images that the dataset has left
                on disk are streamed.
            device: The device that holds the store.
            copy: Whether to copy the observations and actions. With False, the store may share the dataset's memory.
        """
        return StreamedStore(dataset, device, copy) if on_disk(dataset.obs) else FrozenStore(dataset, device, copy)

    def __len__(self) -> int:
        """How many transitions it holds. This reads the device."""
        return int(self.lanes.counts.sum())

    def add(
        self,
        now: Mapping[str, Tree],
        successor: Mapping[str, Tree],
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        valid: Tensor,
    ) -> None:
        """Store one step of every lane. Each tensor is on the store's device, and has one row for each lane.

        Args:
            now: The fields to write into the step's own slot, such as its observation and action.
            successor: The fields to write into the next slot, such as the observation that the step led to.
            reward: The rewards, float32 `[lanes]`. A step whose reward is not finite is left out, and counted in
                `bad_reward`.
            terminated: Whether the task ended, so that nothing is bootstrapped, bool `[lanes]`.
            truncated: Whether the episode was cut short, as by a time limit, bool `[lanes]`.
            valid: Which rows to store, bool `[lanes]`. A row that is truncated and not valid ends its lane's episode at
                the step before.
        """
        ending = Ending(reward.contiguous(), terminated.contiguous(), truncated.contiguous(), valid.contiguous())
        slots, next_slots = self.kernels.append(self.lanes, self.sum_tree, ending, self.history, self.bad_reward.count)
        for rows, where in ((now, slots), (successor, next_slots)):
            self.kernels.put({name: self.fields.tensors[name] for name in rows}, where, rows)
        if self.episodes is not None:
            self.episodes.add(slots)

    def interrupt(self, lanes: Tensor | None = None) -> None:
        """End running episodes as if they had been truncated.

        Args:
            lanes: Which lanes' episodes to end, bool `[lanes]`. None ends them all.
        """
        running = self.lanes.ages[self.head_slots()] > 0
        ended = running if lanes is None else running & lanes
        self.lanes.heads.add_(ended)
        heads = self.head_slots()
        self.lanes.ages[heads] = torch.where(ended, 0, self.lanes.ages[heads])

    def take(self, name: str, slots: Tensor) -> Tree:
        """Read one field.

        Args:
            name: The field's key in `example`, such as "obs".
            slots: The slots to read, as an int64 tensor of any shape.

        Returns:
            A copy of the field at those slots, `[*slots.shape, ...]`.
        """
        if slots.dim() == 1:
            return self.kernels.take(self.fields.tensors[name], slots.contiguous())
        return tree_map(lambda x: x.unflatten(0, slots.shape), self.take(name, slots.flatten()))

    def window(self, indices: Tensor, *, before: int = 0, after: int = 0) -> Window:
        """Find the steps around some slots, for `n_step`, `frame_stack`, `action_chunk` or `relabel`.

        Args:
            indices: The slots that a sampler has drawn, int64 `[rows]`.
            before: How many earlier steps to include. A stack of 4 frames needs 3. Keep it below the store's `history`.
            after: How many steps to include from each slot onwards, its own among them. A 3-step return needs 3.
        """
        history = slots = indices[:, None]
        if before:
            back = torch.minimum(torch.arange(before, -1, -1, device=self.device), self.lanes.ages[history])
            history = self.moved(history, -back)
        if not after:
            nothing = slots[:, :0]
            return Window(self, history, slots, nothing, nothing, nothing)
        slots = self.moved(slots, torch.arange(after + 1, device=self.device))
        flags = self.lanes.flags[slots[:, :-1]]
        return Window(self, history, slots, self.lanes.rewards[slots[:, :-1]], flags != 0, flags >= TERMINAL)

    def moved(self, slots: Tensor, steps: Tensor) -> Tensor:
        """The slots that many steps later in the same lanes."""
        position = slots % self.lanes.length
        return slots - position + (position + steps) % self.lanes.length

    def head_slots(self) -> Tensor:
        """Where each lane's current observation belongs."""
        return self.lane_starts + self.lanes.heads % self.lanes.length

    def index_episodes(self) -> EpisodeIndex:
        """From now on, also keep where each episode began and ends. That takes 24 more bytes for each slot."""
        if self.episodes is None:
            self.episodes = EpisodeIndex(self.lanes, self.lane_starts, self.history)
        return self.episodes

    def reindex(self) -> None:
        """Work out again all that follows from the flags, which is not saved."""
        self.lanes.recount()
        if self.episodes is not None:
            self.episodes.rebuild()

    def load_resized(self, saved: Mapping[str, Tensor]) -> str:
        """Fill this empty store with the latest steps in the state of one of another size. Says what is kept."""
        lanes, room = self.lanes, self.lanes.length - self.history
        sources, targets, is_last = rearranged(saved["heads"], saved["flags"], len(lanes.heads), lanes.length, room)
        flags, fields = torch.where(is_last, 0, saved["flags"][sources]), self.fields.same_tree_in(saved, "fields.")
        for part in torch.arange(len(sources)).split(_ROWS_AT_ONCE):
            rows = tree_map(lambda x: x[sources[part]].to(self.device), fields)  # noqa: B023
            self.kernels.put(self.fields.tensors, targets[part].to(self.device), rows)
        for own, values in (
            (lanes.flags, flags),
            (lanes.rewards, saved["rewards"][sources]),
            (lanes.ages, _ages(flags)),
        ):
            own[targets] = values.to(own)
        lanes.heads.copy_(torch.bincount(targets // lanes.length, minlength=len(lanes.heads)))
        self.reindex()
        if self.sum_tree is not None:
            tree_copy(self.sum_tree[:3], SumTree.of((lanes.flags != 0).float())[:3])
        return f"The replay keeps {len(self):,} of its {int(saved['flags'].count_nonzero()):,} transitions."

    def _set_up(self, lanes: Lanes, history: int, saved: tuple[str, ...]) -> None:
        self.lanes, self.history, self.size, self.device = lanes, history, len(lanes.flags), lanes.flags.device
        self.kernels = kernels_for(self.device)
        self.lane_starts = torch.arange(len(lanes.heads), device=self.device) * lanes.length
        self.sum_tree: SumTree | None = None  # a `Prioritized` sampler's, in which new steps get the top priority
        self.bad_reward = reward_fault(self.device)
        for name in saved:
            self.register_buffer(name, getattr(lanes, name))
        self.register_load_state_dict_post_hook(_reindex)


def _reindex(store: Store, keys: Any) -> None:
    store.reindex()


class FrozenStore(Store):
    """A dataset as one lane, which is never written to."""

    def __init__(self, dataset: Offline, device: torch.device, copy: bool) -> None:
        DeviceModule.__init__(self)
        slots = len(dataset.live)
        slot_bytes = row_bytes(tree_map(lambda x: x[:1], (dataset.obs, dataset.action))) + _SLOT_BYTES + 8
        if copy:
            fit_capacity(slots, lambda count: count * slot_bytes, device, setting="dataset")
        fields = {"obs": dataset.obs, "action": dataset.action}
        self.fields = Buffers(tree_map(lambda x: x.to(device, copy=copy), fields))
        self.has_rewards = dataset.reward is not None
        self._set_up(Lanes.zeros(1, slots, device), history=0, saved=("rewards", "flags"))
        self.lanes.heads.fill_(slots)
        self.lanes.flags.copy_(_flags(dataset.live, dataset.terminal))
        if dataset.reward is not None:
            self.lanes.rewards.copy_(dataset.reward)
        self.starts = torch.zeros(int(dataset.live.sum()), dtype=torch.int64, device=device)  # the live slots
        if device.type != "meta":
            self.reindex()

    def add(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A dataset's store is only read. Add steps to a Store of their own.")

    def draw(self, rows: int, generator: torch.Generator | None) -> Tensor:
        """Live slots, each drawn on its own."""
        return self.starts[torch.randint(len(self.starts), (rows,), device=self.device, generator=generator)]

    def reindex(self) -> None:
        self.starts.copy_(self.lanes.flags.nonzero()[:, 0])
        self.lanes.ages.copy_(_ages(self.lanes.flags))
        super().reindex()

    def largest_return(self, gamma: float) -> Tensor:
        """The largest size of the discounted return from any slot."""
        ended = (self.lanes.flags != LIVE) | (self.lanes.flags.roll(-1) == 0)
        nothing = torch.zeros_like(self.lanes.rewards)
        returns = generalized_advantages(self.lanes.rewards, nothing, nothing, ended, ended, gamma=gamma, lam=1.0)
        return returns.abs().max()

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Format 1 held a dataset as the fields of an `Offline`."""
        if (live := state.pop(f"{prefix}fields.tree/live", None)) is not None:
            state[f"{prefix}flags"] = _flags(live, state.pop(f"{prefix}fields.tree/terminal"))
            state[f"{prefix}rewards"] = state.pop(f"{prefix}fields.tree/reward", torch.zeros(live.shape))


class StreamedStore(FrozenStore):
    """A dataset whose images pass through a `Stream`. All else is resident, and the slots are the whole dataset's.

    Only the images of drawn slots, and of their windows, are at hand. In `fields`, an image has no rows.
    """

    def __init__(self, dataset: Offline, device: torch.device, copy: bool) -> None:
        def resident(x: Tensor | DiskRows) -> Tensor:
            return torch.from_numpy(np.empty((0, *x.shape[1:]), x.dtype)) if isinstance(x, DiskRows) else x

        super().__init__(dataset._replace(obs=tree_map(resident, dataset.obs)), device, copy)
        self.stream = Stream(on_disk(dataset.obs), dataset.live.numpy(), device)

    def draw(self, rows: int, generator: torch.Generator | None) -> Tensor:
        return self.stream.draw(rows, generator)

    def take(self, name: str, slots: Tensor) -> Tree:
        if name != "obs":
            return super().take(name, slots)
        rings, rows, flat = iter(self.stream.ring), self.stream.rows_of(slots).flatten(), slots.flatten().contiguous()

        def taken(field: Tensor) -> Tensor:
            values = self.kernels.take(field, flat) if len(field) else self.kernels.take(next(rings), rows)
            return values.unflatten(0, slots.shape)

        return tree_map(taken, self.fields.tensors["obs"])

    def window(self, indices: Tensor, *, before: int = 0, after: int = 0) -> Window:
        self.stream.require_reach(before, after)
        return super().window(indices, before=before, after=after)


def _ages(flags: Tensor) -> Tensor:
    """For slots in the order of time, where an episode begins after each slot that is not live."""
    slots = torch.arange(len(flags), device=flags.device)
    beginnings = torch.where(flags.roll(1) != 0, 0, slots).cummax(0).values
    return (slots - beginnings).clamp_(max=MAX_AGE)


def _flags(live: Tensor, terminal: Tensor) -> Tensor:
    return torch.where(live, LIVE + TERMINAL * terminal, 0).to(torch.uint8)
