"""Schedules are pure functions of a counter, so a resumed run has none to restore."""

from hotloop.contract import Clock


def linear(start: float, end: float, duration: float, now: float) -> float:
    """From `start` at 0 to `end` at `duration`, and `end` from then on."""
    return end if now >= duration else start + (end - start) * now / duration


def updates_due(clock: Clock, learning_starts: int, updates_per_step: float) -> range:
    """The numbers, counted from 0, of the updates that the clock's latest steps have earned."""
    earned_before = max(0, clock.previous - learning_starts) * updates_per_step
    earned_now = max(0, clock.steps - learning_starts) * updates_per_step
    return range(int(earned_before + 1e-9), int(earned_now + 1e-9))
