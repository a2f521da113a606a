"""Returns and lengths of the episodes that finish during training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.envs import Outcome
from hotloop.runtime.state import Resident
from hotloop.training.metrics import Totals


class EpisodeTally(Resident):
    """Each environment keeps running totals, and notes them at every end.

    It counts where the environment runs: in tensors on `device`, or in NumPy on the host if that is None.
    """

    table: Tensor

    def __init__(self, num_envs: int, device: torch.device | None) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(6, num_envs, dtype=torch.float64, device=device or "cpu"))
        table: Any = self.table if device else self.table.numpy()
        self._where: Any = torch.where if device else np.where
        self._so_far, self._finished, self._counters = table[0:2], table[2:4], tuple(table[i] for i in (0, 1, 4, 5))

    def add(self, outcome: Outcome) -> None:
        rewards, steps, episodes, successes = self._counters
        rewards += outcome.reward
        steps += outcome.valid
        ended = outcome.terminated | outcome.truncated
        if isinstance(ended, Tensor) or np.count_nonzero(ended):
            self._finished[:] = self._where(ended, self._so_far, self._finished)
            episodes += ended
            if outcome.success is not None:
                successes += outcome.success & ended

    def drop_running(self) -> None:
        self._so_far[:] = self._finished

    def drain(self, with_success: bool) -> Totals:
        """Of the episodes that have finished since the last call."""
        rewards, steps, episodes, successes = self.table[2:].sum(1).tolist()
        self.table[:2].sub_(self.table[2:4]).nan_to_num_(0, 0, 0)
        self.table[2:].zero_()
        sums = {"episode_return": rewards, "episode_length": steps} | (
            {"success_rate": successes} if with_success else {}
        )
        return {name: [total, episodes] for name, total in sums.items()}
