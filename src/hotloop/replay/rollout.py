"""On-policy storage, and advantage estimation over it."""

import torch
from torch import Tensor

from hotloop.replay.budget import fit_capacity, row_bytes
from hotloop.runtime.state import Buffers, Resident
from hotloop.trees import Tree, tree_map


class Rollout(Resident):
    """The latest `steps` steps of `num_envs` environments: `rows` is the example as [steps * num_envs, ...]."""

    cursor: Tensor  # the rows that the next step goes into

    def __init__(self, steps: int, num_envs: int, example: Tree, device: torch.device) -> None:
        super().__init__()
        fit_capacity(steps, lambda n: n * num_envs * row_bytes(example), device, setting="rollout_steps")
        self.num_envs, self.size = num_envs, steps * num_envs
        self.fields = Buffers.zeros(example, (self.size,), device)
        self.rows = self.fields.tree
        self.register_buffer("cursor", torch.arange(num_envs, device=device))

    def add(self, step: Tree) -> None:
        cursor = self.cursor
        tree_map(lambda field, new: field.index_copy_(0, cursor, new), self.rows, step)
        cursor.add_(self.num_envs).remainder_(self.size)

    def latest_rows(self) -> Tensor:
        return (self.cursor - self.num_envs) % self.size


def generalized_advantages(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, ended: Tensor, *, gamma: float, lam: float
) -> Tensor:
    """GAE over [time, ...]. `next_value` is that of each step's true successor; `ended` covers both kinds of end."""
    advantage = reward + gamma * torch.where(terminated, 0, next_value) - value
    carried = torch.where(ended, 0, gamma * lam).to(advantage.dtype)
    # Each round doubles the number of steps summed, so 128 steps take 7 rounds instead of 128.
    for shift in (2**k for k in range((len(reward) - 1).bit_length())):
        advantage[:-shift] += torch.where(carried[:-shift] > 0, carried[:-shift] * advantage[shift:], 0)
        carried[:-shift] = carried[:-shift] * carried[shift:]
    return advantage
