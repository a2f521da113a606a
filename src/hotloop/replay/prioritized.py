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
    """A batch from a `PrioritizedReplay`.

    Args:
        data: The rows of each field by its name, with a first axis of `batch_size`.
        indices: The slot that each row came from, int64 `[batch_size]`.
        weights: The importance weights, `[batch_size]`. They are above 0, and the largest is 1.
        added: How many rows the replay had been given when the batch was drawn. From this, `update_priorities` tells
            which rows have been overwritten since.
    """

    data: dict[str, Tree]
    indices: Tensor
    weights: Tensor
    added: Tensor


class PrioritizedReplay(CheckedReplay):
    """A prioritised replay buffer (Schaul et al., 2016) for rows with any named fields, on one device.

    The rows are independent of each other: for n-step returns or frame stacks, use `TransitionReplay`. `add`, `sample`,
    `update_priorities` and `step` can be captured in a CUDA graph.

    Args:
        capacity: How many rows it holds. After that, new rows overwrite the oldest.
        example: One row of each field, without a batch axis, which sets the shapes and dtypes. An example is `{"obs":
            torch.zeros(4), "action": torch.tensor(0)}`. A field may itself be a dict.
        alpha: The exponent of the priorities. A row is drawn in proportion to `(abs(td_error) + epsilon) ** alpha`.
        beta_start: The first exponent of the importance weights, from 0 (no correction) to 1 (full correction).
        beta_max: The last exponent of the importance weights.
        beta_steps: How many calls of `step` take the exponent from `beta_start` to `beta_max`.
        epsilon: Added to each absolute TD error, so that every row can still be drawn.
        max_bytes: A limit on the replay's memory, in bytes. The device's free memory is always a limit too.
        max_halvings: How many times a capacity that does not fit may be halved, with a warning, before it is refused.
        device: Where the replay lives. "auto" takes a GPU if there is one.
        seed: Seeds the replay's own random generator. None takes a random seed.

    Attributes:
        capacity: The capacity in use, which is less than was asked for if it had to be halved.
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
        """Store any number of rows, with the largest priority seen so far.

        Args:
            rows: A dict with exactly the fields of `example`. Each is a tensor or an array, `[rows, ...]`, so a single
                row needs a first axis too.
        """
        tensors, count = checked_rows(self.example, rows, self.device)
        if count == 0:
            return
        lost = max(0, count - self.capacity)
        slots = (torch.arange(lost, count, device=self.device) + self.added) % self.capacity
        self.kernels.put(self.fields.tensors, slots, tree_map(lambda x: x[lost:], tensors) if lost else tensors)
        self.sampler.give_top_priority(slots)
        self.added.add_(count)

    def sample(self, batch_size: int) -> Sample:
        """Draw a batch. Sampling is stratified, and with replacement.

        Args:
            batch_size: How many rows to draw.
        """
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
        """Set the priorities of rows from their TD errors. If a row comes twice, its larger priority wins.

        Args:
            sample: The result of `sample`, or slots of your own, `[rows]`. Given the sample, rows that have been
                overwritten since are skipped, and nothing waits for the device. Plain slots are checked first, which
                does wait.
            td_errors: One error for each row, `[rows]` or `[rows, 1]`. The sign is ignored. A row whose error is NaN or
                infinite keeps its priority, and `NonFiniteError` is raised, on a GPU a call or two later.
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
