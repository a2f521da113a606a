"""Prioritized replay over any named fields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop.errors import FieldError
from hotloop.graphs.shortcuts import is_unwatched
from hotloop.graphs.state import Buffers
from hotloop.kernels.layout import Overwritten, tree_bytes
from hotloop.replay.budget import fit_capacity, row_bytes
from hotloop.replay.checked import CheckedReplay
from hotloop.replay.fields import as_tensor, checked_rows
from hotloop.replay.samplers import Priorities
from hotloop.system.devices import DeviceLike, resolve_device
from hotloop.trees import Tree, tree_leaves, tree_map


class Sample(NamedTuple):
    data: dict[str, Tree]
    indices: Tensor  # slots
    weights: Tensor  # in (0, 1], and the largest is 1
    added: Tensor  # the replay's row counter at the time, which tells what has been overwritten since


class PrioritizedReplay(CheckedReplay):
    """A ring of rows shaped like `example`, on one device. Every method but `len` can be captured.

    Its rows belong to no episode, so it needs only a store's fields and a sampler's priorities.

    Args:
        capacity: How many rows it holds.
        example: One row of each named field.
        alpha: A row is drawn in proportion to (|TD error| + `epsilon`) ** `alpha`.
        beta_start: The exponent of the importance weights, which `beta_steps` calls of `step` take to `beta_max`.
        max_bytes: Limits the memory below what is free.
        max_halvings: How often a capacity that does not fit is halved, with a warning, before it is refused.
    """

    added: Tensor

    def __init__(
        self,
        capacity: int,
        example: Mapping[str, Any],
        *,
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
        device = resolve_device(device)
        if not isinstance(example, Mapping) or not tree_leaves(dict(example)):
            raise FieldError('example must be a dict that holds one row of each field: {"obs": torch.zeros(4)}.')
        row = {name: _example_row(value, name) for name, value in example.items()}
        capacity = fit_capacity(capacity, lambda n: n * row_bytes(row) + tree_bytes(n), device, max_bytes, max_halvings)
        super().__init__(beta_start, beta_max, beta_steps, device, seed)
        self.capacity, self.example, self.alpha, self.epsilon = capacity, row, alpha, epsilon
        self.sampler = Priorities(capacity, self.current_beta, self.generator, alpha, epsilon)
        self.kernels = self.sampler.kernels
        self.fields = Buffers.zeros(row, (capacity,), device)
        self.register_buffer("added", torch.zeros(1, dtype=torch.int64, device=device))
        state = self.sampler.sum_tree, self.fields.tensors, self.added, self.current_beta, self.sampler.shaping
        self._direct = self.kernels.Direct(*state) if hasattr(self.kernels, "Direct") else None  # Numba's has it

    def __len__(self) -> int:
        return min(int(self.added), self.capacity)

    def add(self, rows: Mapping[str, Any]) -> None:
        """Store any number of rows over the oldest ones, at the largest priority seen so far."""
        tensors, count = checked_rows(self.example, rows, self.device)
        if count == 0:
            return
        lost = max(0, count - self.capacity)
        slots = (torch.arange(lost, count, device=self.device) + self.added) % self.capacity
        self.kernels.put(self.fields.tensors, slots, tree_map(lambda x: x[lost:], tensors) if lost else tensors)
        self.sampler.give_top_priority(slots)
        self.added.add_(count)

    def sample(self, batch_size: int) -> Sample:
        """A stratified sample, with replacement."""
        self._require_rows(batch_size)
        sampler = self.sampler
        if self._direct is not None and is_unwatched():
            sample = Sample(*self._direct.sample(batch_size, sampler.generator, sampler.empty_draw.count))
        else:
            (indices, weights), take = sampler.draw(batch_size), self.kernels.take
            sample = Sample(take(self.fields.tensors, indices), indices, weights, take(self.added, None))
        if not self.epsilon:
            sampler.empty_draw.poll()
        return sample

    def update_priorities(self, sample: Sample | Any, td_errors: Any) -> None:
        """Set priorities from TD errors. Of repeated rows the largest wins.

        Given a sample, this skips the rows overwritten since and reads nothing on the host. Plain
        indices are checked first, which waits for the device.
        """
        sampler, is_sample = self.sampler, isinstance(sample, Sample)
        indices = sample.indices.contiguous() if is_sample else self._checked_indices(sample)
        errors = self._checked_errors(td_errors, indices)
        if not is_sample:
            sampler.update(indices, errors)
        elif self._direct is not None and is_unwatched():
            self._direct.write(indices, errors, self.capacity, sample.added, sampler.bad_priority.count)
        else:
            sampler.update(indices, errors, Overwritten(self.capacity, sample.added, self.added))
        sampler.bad_priority.poll()

    def load_resized(self, saved: Mapping[str, Tensor]) -> str:
        """Fill this empty replay with the latest rows in the state of one of another capacity. Says what is kept."""
        for name in ("current_beta", "beta_clock"):
            getattr(self, name).copy_(saved[name])
        fields, added = self.fields.same_tree_in(saved, "fields."), int(saved["added"])
        capacity = len(tree_leaves(fields)[0])
        slots = torch.arange(max(0, added - min(capacity, self.capacity)), added) % capacity
        self.add(tree_map(lambda x: x[slots], fields))
        return f"The replay keeps {len(self):,} of its {min(added, capacity):,} rows."

    def _holds(self, indices: Tensor) -> Tensor:
        return (indices >= 0) & (indices < self.added.clamp(max=self.capacity))


def _example_row(value: Any, name: str) -> Tree:
    if isinstance(value, Mapping):
        return {key: _example_row(part, f"{name}/{key}") for key, part in value.items()}
    if isinstance(value, float):
        return torch.zeros((), dtype=torch.float32)
    return as_tensor(value, f"The example of {name!r}")
