"""How far a run has come, in environment steps or in updates of pretraining."""

from dataclasses import dataclass

from hotloop.errors import SettingError, warn
from hotloop.settings import require_count

_LOGS_PER_RUN = 100
_SETTINGS = {"steps": ("train", "total_steps", 1000), "updates": ("pretrain", "pretrain_updates", 100)}


@dataclass
class Phase:
    """A run that was given no `total` is open-ended: each call that goes past its end makes it longer."""

    unit: str
    total: int | None
    done: int = 0
    asked: int = 0  # by the calls so far, which a batch of steps may overshoot
    logged: int = 0
    open_horizon: int | None = None  # where an open-ended run's schedules end, once it has begun
    warned_of_end: bool = False

    @property
    def is_online(self) -> bool:
        return self.unit == "steps"

    @property
    def horizon(self) -> int:
        """The length that schedules follow."""
        return self.open_horizon or self.total or 0

    def plan(self, count: int | None) -> int:
        """Where a call for `count` more ends."""
        method, setting, _ = _SETTINGS[self.unit]
        if count is not None:
            require_count(0, **{self.unit: count})
            end = self.asked + count
            if (self.total is None or self.open_horizon) and end > (self.total or 0):
                # Whoever has come back for more may do so again, so the schedules leave room for as much again.
                self.total, self.open_horizon = end, end + self.asked
        if self.total is None:
            raise SettingError(f"The run has no length. Call {method}({self.unit}), or give the trainer {setting}.")
        end = max(self.asked, self.total) if count is None else self.asked + count
        if end > max(self.total, self.asked) and not self.warned_of_end:
            self.warned_of_end = True
            warn(
                f"Training goes past {setting} ({self.total:,}), where schedules hold their last value and a "
                f"decaying learning rate is 0. Give the whole length as {setting}, when you build or load the run."
            )
        self.asked = end
        return end

    @property
    def log_interval(self) -> int:
        return max((self.total or 0) // _LOGS_PER_RUN, _SETTINGS[self.unit][2])

    def counters(self) -> dict[str, int]:
        return {"done": self.done, "asked": min(self.asked, self.done), "logged": self.logged}

    def next_multiple(self, interval: int) -> int:
        return (self.done // interval + 1) * interval

    def passed(self, interval: int | None, since: int) -> bool:
        return interval is not None and self.done // interval > since // interval
