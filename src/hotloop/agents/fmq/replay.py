"""What FMQ draws from its replay: only what it will read, and with a frozen encoder, features instead of images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotloop.agents.fmq.trials import RETURN_STEPS
from hotloop.contract import Run, Spec
from hotloop.replay.chunks import ChunkReplay
from hotloop.replay.samplers import Draw
from hotloop.replay.store import Store
from hotloop.replay.windows import Chunks, chunk_without_observations
from hotloop.trees import Tree, tree_leaves

_FRAMES_AT_ONCE = 64


class FMQReplay(ChunkReplay):
    """A window's rewards are those of the `execute` steps that a policy plays, and online, of up to `return_steps`.

    Args:
        s: FMQ's settings.
        encode: Gives `features` numbers for each single observation, and always the same. If it is given, each frame
            meets it once, and a batch holds those numbers in the place of observations.
    """

    def __init__(
        self, s: Any, spec: Spec, run: Run, encode: Callable[[Tree], Tensor] | None = None, features: int = 0
    ) -> None:
        vars(self).update(_encode=encode, _features=features)  # `_row` reads them, before this is a module
        options = {"chunk": s.chunk, "gamma": s.gamma, "dataset_share": s.dataset_share, "history": s.history}
        super().__init__(s.capacity, spec, run, **options)
        self.execute, self.has_critics, self._has_rewards = s.played_steps, bool(s.critics), spec.has_rewards
        self._longest_return = max(s.played_steps, RETURN_STEPS)
        self.return_steps: Tensor | None = None  # its owner's, which may change it in place
        self._cache: Tensor | None = None
        if encode is not None and self.dataset is not None and self._is_resident(self.dataset):
            self._cache = torch.zeros(self.dataset.size, features, device=run.device)
        self.cache_is_stale = self._cache is not None
        self.register_load_state_dict_post_hook(FMQReplay._note_loading)

    @property
    def gives_features(self) -> bool:
        return self._encode is not None

    @torch.no_grad()
    def fill_cache(self, after_each_part: Callable[[], None]) -> None:
        """It follows from the dataset and the encoder, and so is not saved."""
        assert self.dataset is not None and self._cache is not None
        for slots in torch.arange(self.dataset.size, device=self.device).split(_FRAMES_AT_ONCE):
            self._cache[slots] = self._encode(self.dataset.take("obs", slots))
            after_each_part()
        self.cache_is_stale = False

    def draw_offline(self, batch_size: int) -> Chunks:
        assert self.dataset is not None
        slots = self.dataset_sampler.draw(batch_size).indices
        return self.windows(self.dataset, slots, successors=self.has_critics and self._has_rewards)

    def draw_states(self, rows: int, generator: torch.Generator) -> Chunks:
        """Windows without successors: the dataset's, drawn by `generator`, or without one, the replay's."""
        if self.dataset is not None:
            return self.windows(self.dataset, self.dataset.draw(rows, generator), successors=False)
        assert self.online is not None
        return self.windows(self.online, self.online_sampler.draw(rows).indices, successors=False)

    def windows(self, store: Store, slots: Tensor, *, successors: bool, steps: Tensor | None = None) -> Chunks:
        """Of any store. The rewards are summed over `execute` steps, or over `steps` if that is more."""
        reach = max(self.chunk, self.execute if steps is None else self._longest_return)
        most = steps.clamp(min=self.execute) if steps is not None else self.execute if self.execute < reach else None
        window = store.window(slots, after=reach)
        chunks, next_slots = chunk_without_observations(window, self.gamma, self.chunk, self.execute, most)
        next_obs = self._observations(store, next_slots) if successors else None
        return chunks._replace(obs=self._observations(store, slots), next_obs=next_obs)

    def _read(self, store: Store, draw: Draw) -> Chunks:
        chunks = self.windows(store, draw.indices, successors=True, steps=self.return_steps)
        if store is self.dataset and not self._has_rewards:
            return chunks._replace(weight=torch.zeros_like(chunks.weight))
        return chunks

    def _take(self, store: Store, slots: Tensor) -> Tree:
        if self._encode is None:
            return store.take("obs", slots)
        if store is self.online:
            return store.take("features", slots)
        if store is self.dataset and self._cache is not None:
            return self._cache[slots]
        return self._encode(store.take("obs", slots.flatten())).unflatten(0, slots.shape)

    def _row(self, spec: Spec) -> dict[str, Tree]:
        return super()._row(spec) | ({"features": torch.zeros(self._features)} if self.gives_features else {})

    def _fields_of(self, obs: Tree) -> dict[str, Tree]:
        return {"obs": obs} | ({"features": self._encode(obs)} if self.gives_features else {})

    def _note_loading(self, keys: Any) -> None:
        self.cache_is_stale = self._cache is not None

    @staticmethod
    def _is_resident(store: Store) -> bool:
        return all(len(x) for x in tree_leaves(store.fields.tensors["obs"]))
