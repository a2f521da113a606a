"""On-policy storage."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hotloop.graphs.state import Buffers, DeviceModule
from hotloop.kernels.ring import write_and_advance
from hotloop.replay.budget import fit_capacity, row_bytes
from hotloop.trees import Tree


class Rollout(DeviceModule):
    """Storage for an on-policy agent: the latest `steps` steps of `num_envs` environments.

    Args:
        steps: How many steps of each environment it holds.
        num_envs: How many environments add a row at each step.
        example: One row of all that is stored, without a batch axis: a tensor, or a dict or a tuple of tensors.
        device: The device that holds it.

    Attributes:
        rows: The stored steps in the structure of `example`, each tensor `[steps * num_envs, ...]`. Step `t` of
            environment `i` is in row `t * num_envs + i`.
    """

    cursor: Tensor  # the rows that the next step goes into

    def __init__(self, steps: int, num_envs: int, example: Tree, device: torch.device) -> None:
        super().__init__()
        fit_capacity(steps, lambda n: n * num_envs * row_bytes(example), device, setting="rollout_steps")
        self.num_envs, self.size = num_envs, steps * num_envs
        self.fields = Buffers.zeros(example, (self.size,), device)
        self.rows = self.fields.tensors
        self.register_buffer("cursor", torch.arange(num_envs, device=device))

    def add(self, step: Tree) -> None:
        """Store one step of every environment. Once it is full, writing starts again at the first row.

        Args:
            step: The tensors in the structure of `example`, each `[num_envs, ...]`.
        """
        write_and_advance(self.rows, self.cursor, self.size, step)

    def seek(self, steps: int) -> None:
        """Write next where a run that has taken `steps` environment steps must."""
        self.cursor.copy_(torch.arange(self.num_envs) + steps % self.size)

    def load_resized(self, saved: Mapping[str, Tensor]) -> str:
        """Nothing is taken from the state of a rollout of another size."""
        return "The unfinished rollout is dropped."

    def latest_rows(self) -> Tensor:
        return (self.cursor - self.num_envs) % self.size
