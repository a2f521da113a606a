"""Metrics and episodes' returns, summed on the device between two rows of the log."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.contract import Work
from hotloop.envs import Outcome
from hotloop.envs.host import HostEnv
from hotloop.graphs.state import DeviceModule
from hotloop.nets.modes import TrainingMode

Totals = dict[str, list[float]]  # a sum and a count, by name


class Meter:
    """One piece of an agent's work, with the sums of the metrics that it returns."""

    def __init__(self, work: Work, training_mode: TrainingMode) -> None:
        self.work, self.training_mode = work, training_mode
        self.__qualname__ = getattr(work, "__qualname__", repr(work))
        self.names: list[str] = []
        self.sums: Tensor | None = None
        self.calls = 0  # counted by the caller, since a captured call runs no Python

    def __call__(self) -> None:
        with self.training_mode:  # in here, so that it costs nothing once the work is recorded
            metrics = self.work()
        if metrics:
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
        self.register_buffer("table", torch.zeros(8, num_envs, dtype=torch.float64, device=device))
        self._so_far, self._finished = self.table[0:2], self.table[2:4]
        self._rewards, self._steps = self._so_far.unbind()
        self._episodes, self._successes, self._successes_once, self._has_succeeded = self.table[4:].unbind()

    def add(self, outcome: Outcome) -> None:
        self._rewards.add_(outcome.reward)
        self._steps.add_(outcome.valid)
        ended = outcome.terminated | outcome.truncated
        self._finished.copy_(torch.where(ended, self._so_far, self._finished))
        self._episodes.add_(ended)
        if outcome.success is not None:
            self._successes.add_(outcome.success & ended)
            has_succeeded = self._has_succeeded.bool() | (outcome.success & outcome.valid)
            self._successes_once.add_(has_succeeded & ended)
            self._has_succeeded.copy_(has_succeeded & ~ended)

    def drop_running(self) -> None:
        self._so_far.copy_(self._finished)
        self._has_succeeded.zero_()

    def drain(self, with_success: bool) -> Totals:
        """Of the episodes that have finished since the last call."""
        rewards, steps, episodes, successes, successes_once = self.table[2:7].sum(1).tolist()
        self._so_far.sub_(self._finished).nan_to_num_(0, 0, 0)
        self.table[2:7].zero_()
        sums = {"episode_return": rewards, "episode_length": steps}
        if with_success:
            sums |= {"success_rate": successes, "success_once_rate": successes_once}
        return {name: [total, episodes] for name, total in sums.items()}

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Format 1 noted success only at an episode's end."""
        if len(table := state.get(f"{prefix}table", self.table)) == 6:
            state[f"{prefix}table"] = torch.cat([table, table[5:], torch.zeros_like(table[5:])])


class HostTally(EpisodeTally):
    """For a simulator on the host, whose wrappers may know better than its rewards and flags what was scored."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(num_envs, torch.device("cpu"))
        self._arrays: Any = self.table.numpy()
        self._running_sums = tuple(self._arrays[0:2])

    def add_step_of(self, env: HostEnv, is_clean: bool) -> None:
        """`is_clean` vouches that the rewards are finite."""
        host, endings, (rewards, steps) = env.host, env.endings, self._running_sums
        if endings.has_lives and endings.was_over.any():
            self._finish(endings.was_over.nonzero()[0], endings.success, np.nan)
        rewards += host.reward if is_clean else np.where(np.isfinite(host.reward), host.reward, 0)
        steps += host.valid
        if env.reports_success:
            self._arrays[7, host.success] = 1
        if endings.any_over:
            rows = endings.over.nonzero()[0]
            self._finish(rows, endings.success, endings.reports_of(rows))

    def _finish(self, rows: np.ndarray, success: np.ndarray, reports: np.ndarray | float) -> None:
        table = self._arrays
        reported = table[2:4, rows] + reports
        table[0:2, rows] = table[2:4, rows] = np.where(np.isnan(reported), table[0:2, rows], reported)
        table[4:7, rows] += np.ones(len(rows)), success[rows], table[7, rows]
        table[7, rows] = 0
