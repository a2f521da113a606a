"""Where a simulator's episodes really end, and what they really scored, whatever wrappers have made of them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop.errors import warn
from hotloop.spaces.values import as_numbers

NO_REPORT = math.nan, math.nan


class Endings:
    """Of the latest step. The adapter writes `reports` for each episode that ends, and `lives` if the game has any.

    Atari's wrappers end an episode at each lost life. That is a termination for learning, but no end of the game.
    """

    def __init__(self, num_envs: int) -> None:
        self.over, self.success = np.zeros(num_envs, bool), np.zeros(num_envs, bool)
        self.any_over = False
        self.was_over = np.zeros(num_envs, bool)  # at the step before, which looked like a lost life
        self.goes_on: np.ndarray | None = None  # from an adapter that knows which of its ends are only lost lives
        self.reports = np.full((2, num_envs), math.nan)  # a recording wrapper's return and length
        self.lives, self.has_lives = np.zeros(num_envs), False
        self._lives_before, self._lost_a_life = np.zeros(num_envs), np.zeros(num_envs, bool)
        self._restarts_with_each_life, self._were_reported = False, set[bool]()

    def restart(self) -> None:
        self.over[:] = self.was_over[:] = self._lost_a_life[:] = self.any_over = False
        self.lives[:] = self._lives_before[:] = 0

    def update(self, terminated: np.ndarray, truncated: np.ndarray, success: np.ndarray) -> None:
        np.logical_or(terminated, truncated, out=self.over)
        if self.goes_on is not None:
            self.over &= ~self.goes_on
        self.any_over = bool(np.count_nonzero(self.over))
        if self.any_over:
            np.copyto(self.success, success, where=self.over)
        if not self.has_lives:
            return
        self.was_over[:] = self._lost_a_life & (self.lives > self._lives_before)
        self._restarts_with_each_life |= bool(self.was_over.any())
        fell = (self.lives > 0) & (self.lives < self._lives_before) & (not self._restarts_with_each_life)
        goes_on = terminated & ~truncated & fell & np.isnan(self.reports[0])
        self._lost_a_life = goes_on | (self._lost_a_life & ~self.was_over & ~self.over)
        self.over &= ~goes_on
        self.any_over = bool(self.over.any())
        self._lives_before[:] = self.lives

    def reports_of(self, rows: np.ndarray) -> np.ndarray:
        """[2, rows], with NaN where there is none."""
        reports = self.reports[:, rows]
        if len(self._were_reported) < 2:
            self._were_reported.update(np.isfinite(reports[0]).tolist())
            if len(self._were_reported) == 2:
                warn(
                    "Only some episodes end with info['episode'], so the others are scored by the rewards that the "
                    "agent gets. Put the recording wrapper outside any that ends episodes, such as TimeLimit."
                )
        return reports


def report_in(info: Mapping[str, Any]) -> tuple[float, float]:
    """What Gymnasium's `RecordEpisodeStatistics` or Stable-Baselines3's `Monitor` has written of one episode."""
    report = info.get("episode")
    return (as_figure(report.get("r")), as_figure(report.get("l"))) if isinstance(report, Mapping) else NO_REPORT


def as_figure(value: Any) -> float:
    """NaN for anything but one number."""
    try:
        return float(as_numbers(value).item())
    except ValueError:
        return math.nan


def as_success(value: Any) -> bool | None:
    """A share of progress below 1 is no success, and several flags must all be set."""
    if value is None or type(value) is bool:
        return value
    try:
        return bool((as_numbers(value) >= 1).all())
    except ValueError:
        warn(f"info's success is a {type(value).__name__}, so it is not counted. Make it True or False.")
        return None
