"""Runs of consecutive actions, drawn uniformly from a dataset and from a replay together."""

import math
from functools import partial
from typing import ClassVar

from torch import Tensor

from hotloop.contract import Run, Spec, Step
from hotloop.errors import SettingError
from hotloop.graphs.state import DeviceModule
from hotloop.replay.budget import fit_capacity
from hotloop.replay.samplers import Draw, Mixture, Uniform
from hotloop.replay.store import Store
from hotloop.replay.windows import Chunks, chunk_without_observations
from hotloop.spaces.structure import example_of
from hotloop.system.seeds import Rng, derive_seed
from hotloop.trees import Tree, tree_map

# Format 1 held the dataset's live slots, and a tree and a beta for the ring, none of which is kept now.
_DROPPED = "starts", "online.leaves", "online.sums", "online.largest", "online.current_beta", "online.beta_clock"


class ChunkReplay(DeviceModule):
    """A replay for an agent that learns from action chunks. It draws uniformly from the run's dataset and its steps.

    The dataset is never overwritten. A chunk never crosses an episode's end or the write position.

    Args:
        capacity: How many online steps it holds, over all the environments.
        spec: The observation and action spaces, as the algorithm's `build` is given them.
        run: The device, the seed, the number of environments and any dataset, as `build` is given them.
        chunk: How many consecutive steps each chunk has.
        gamma: The discount per step within a chunk.
        dataset_share: The dataset's share of each batch, from 0 to 1. With None, every transition is equally likely.
        history: How many observations each row has. Above 1, they are `[batch, history, ...]`: the latest ones of the
            episode, oldest first.
    """

    former_names: ClassVar = {"offline": "dataset.fields", "online.rng": "online_rng"}

    def __init__(
        self,
        capacity: int,
        spec: Spec,
        run: Run,
        *,
        chunk: int = 1,
        gamma: float = 0.99,
        dataset_share: float | None = None,
        history: int = 1,
    ) -> None:
        super().__init__()
        self.chunk, self.gamma, self.history, self.device = chunk, gamma, history, run.device
        self.rng = Rng(derive_seed(run.seed, "dataset"), run.device)
        self.dataset = None if run.dataset is None else Store.from_dataset(run.dataset, run.device)
        self.online = _ring(capacity, self._row(spec), run, history) if run.num_envs else None
        if self.dataset is not None:
            self.dataset_sampler = Uniform(self.dataset, self.rng.generator)
        if self.online is not None:
            self.online_rng = Rng(derive_seed(run.seed, "replay"), run.device)
            self.online_sampler = Uniform(self.online, self.online_rng.generator)
        if self.dataset is not None and self.online is not None:
            self.mixture = Mixture(self.dataset_sampler, self.online_sampler, dataset_share)

    def store(self, step: Step) -> None:
        """Store one step of every environment.

        Args:
            step: One step of every environment, as the trainer gives it to the agent's `observe`.
        """
        if self.online is None:
            raise SettingError(
                "This agent keeps no steps: its run has no environment, or it only imitates. "
                "Give the trainer an environment, and FMQ its critics."
            )
        now, successor = self._fields_of(step.obs) | {"action": step.action}, self._fields_of(step.next_obs)
        self.online.add(now, successor, step.reward, step.terminated, step.truncated, step.valid)

    def interrupt(self) -> None:
        """End all the running episodes, as if they had been truncated."""
        if self.online is not None:
            self.online.interrupt()

    def contents(self) -> tuple[Tree, Tensor, Tensor]:
        """Each slot's observation and reward, and whether it is live: the dataset's, or without one, the ring's."""
        store = self.online if self.dataset is None else self.dataset
        assert store is not None
        obs = tree_map(lambda x: x[: store.size], store.fields.tensors["obs"])
        return obs, store.lanes.rewards, store.lanes.flags != 0

    def draw_offline(self, batch_size: int) -> Chunks:
        """Draw a batch from the dataset alone, for pretraining.

        Args:
            batch_size: How many chunks to draw.
        """
        assert self.dataset is not None
        return self._read(self.dataset, self.dataset_sampler.draw(batch_size))

    def draw(self, batch_size: int) -> Chunks:
        """Draw a batch from the dataset and the online steps, or from whichever of them the run has.

        Args:
            batch_size: How many chunks to draw.
        """
        if self.online is None:
            return self.draw_offline(batch_size)
        if self.dataset is None:
            return self._read(self.online, self.online_sampler.draw(batch_size))
        return self.mixture.read(batch_size, partial(self._read, self.dataset), partial(self._read, self.online))

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        for name in _DROPPED:
            state.pop(prefix + name, None)

    def _read(self, store: Store, draw: Draw) -> Chunks:
        chunks, next_slots = chunk_without_observations(store.window(draw.indices, after=self.chunk), self.gamma)
        return chunks._replace(
            obs=self._observations(store, draw.indices), next_obs=self._observations(store, next_slots)
        )

    def _observations(self, store: Store, slots: Tensor) -> Tree:
        return self._take(store, slots if self.history == 1 else store.window(slots, before=self.history - 1).history)

    def _take(self, store: Store, slots: Tensor) -> Tree:
        return store.take("obs", slots)

    def _row(self, spec: Spec) -> dict[str, Tree]:
        return {"obs": example_of(spec.observation_space), "action": example_of(spec.action_space)}

    def _fields_of(self, obs: Tree) -> dict[str, Tree]:
        return {"obs": obs}


def _ring(capacity: int, row: dict[str, Tree], run: Run, history: int) -> Store:
    def length_for(capacity: int) -> int:
        return math.ceil(capacity / run.num_envs) + history

    fit_capacity(capacity, lambda count: Store.bytes_needed(row, run.num_envs, length_for(count)), run.device)
    return Store(row, run.num_envs, length_for(capacity), device=run.device, history=history)
