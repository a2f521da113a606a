"""How far a run has come, in environment steps or in updates of pretraining."""

from dataclasses import dataclass

from hotloop.errors import SettingError, warn
from hotloop.settings import require_count

_LOGS_PER_RUN = 100
_SETTINGS = {"steps": ("train", "total_steps", 1000), "updates": ("pretrain", "pretrain_updates", 100)}


@dataclass
class Phase:
    unit: str
    total: int | None  # the length that schedules follow
    done: int = 0
    asked: int = 0  # by the calls so far, which a batch of steps may overshoot
    logged: int = 0
    warned_of_end: bool = False

    def plan(self, count: int | None) -> tuple[int, int]:
        """Where a call for `count` more ends, and the total."""
        method, setting, _ = _SETTINGS[self.unit]
        if count is not None:
            require_count(0, **{self.unit: count})
            self.total = self.total or count or None
        if self.total is None:
            raise SettingError(f"The run has no length. Call {method}({self.unit}), or give the trainer {setting}.")
        end = max(self.asked, self.total) if count is None else self.asked + count
        if end > max(self.total, self.asked) and not self.warned_of_end:
            self.warned_of_end = True
            warn(
                f"Training goes past {setting} ({self.total:,}), where schedules hold their last value and a "
                f"decaying learning rate is 0. Give the whole length as {setting}, to Trainer or to Trainer.load."
            )
        self.asked = end
        return end, self.total

    @property
    def log_interval(self) -> int:
        return max((self.total or 0) // _LOGS_PER_RUN, _SETTINGS[self.unit][2])

    def counters(self) -> dict[str, int]:
        return {"done": self.done, "asked": min(self.asked, self.done), "logged": self.logged}

    def next_multiple(self, interval: int) -> int:
        return (self.done // interval + 1) * interval

    def passed(self, interval: int | None, since: int) -> bool:
        return interval is not None and self.done // interval > since // interval
