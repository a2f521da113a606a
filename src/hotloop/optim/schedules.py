"""Schedules are pure functions of a counter, so a resumed run has none to restore."""

from hotloop.contract import Clock


def linear(start: float, end: float, duration: float, now: float) -> float:
    """From `start` at 0 to `end` at `duration`, and `end` from then on."""
    return end if now >= duration else start + (end - start) * now / duration


def updates_due(clock: Clock, learning_starts: int, updates_per_step: float) -> range:
    """The numbers, counted from 0, of the updates that the clock's latest steps have earned."""
    return range(*(int(max(0, steps - learning_starts) * updates_per_step + 1e-9) for steps in clock[:2]))
