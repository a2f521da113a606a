"""Metrics and episodes' returns, summed on the device between two rows of the log."""

import torch
from torch import Tensor

from hotloop.contract import Work
from hotloop.envs import Outcome
from hotloop.graphs.state import DeviceModule

Totals = dict[str, list[float]]  # a sum and a count, by name


class Meter:
    """One piece of an agent's work, with the sums of the metrics that it returns."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.__qualname__ = getattr(work, "__qualname__", repr(work))
        self.names: list[str] = []
        self.sums: Tensor | None = None
        self.calls = 0  # counted by the caller, since a captured call runs no Python

    def __call__(self) -> None:
        if metrics := self.work():
            values = torch.stack(list(metrics.values())).detach()
            if self.sums is None:
                self.names, self.sums = list(metrics), torch.zeros_like(values, dtype=torch.float64)
            self.sums.add_(values)

    def drain(self, totals: Totals) -> None:
        if self.sums is not None and self.calls:
            add_totals(totals, {name: [x, self.calls] for name, x in zip(self.names, self.sums.tolist(), strict=True)})
            self.sums.zero_()
        self.calls = 0


def add_totals(totals: Totals, more: Totals) -> None:
    for name, (total, count) in more.items():
        before = totals.get(name, [0.0, 0])
        totals[name] = [before[0] + total, before[1] + count]


class EpisodeTally(DeviceModule):
    """Each environment keeps running totals of its rewards and steps, and notes them at every episode's end."""

    table: Tensor

    def __init__(self, num_envs: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(6, num_envs, dtype=torch.float64, device=device))
        self._so_far, self._finished = self.table[0:2], self.table[2:4]
        self._rewards, self._steps, _, _, self._episodes, self._successes = self.table.unbind()

    def add(self, outcome: Outcome) -> None:
        self._rewards.add_(outcome.reward)
        self._steps.add_(outcome.valid)
        ended = outcome.terminated | outcome.truncated
        self._finished.copy_(torch.where(ended, self._so_far, self._finished))
        self._episodes.add_(ended)
        if outcome.success is not None:
            self._successes.add_(outcome.success & ended)

    def drop_running(self) -> None:
        self._so_far.copy_(self._finished)

    def drain(self, with_success: bool) -> Totals:
        """Of the episodes that have finished since the last call."""
        rewards, steps, episodes, successes = self.table[2:].sum(1).tolist()
        self._so_far.sub_(self._finished).nan_to_num_(0, 0, 0)
        self.table[2:].zero_()
        sums = {"episode_return": rewards, "episode_length": steps}
        if with_success:
            sums["success_rate"] = successes
        return {name: [total, episodes] for name, total in sums.items()}
