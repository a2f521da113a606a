"""Schedules are pure functions of a counter, so a resumed run has none to restore."""


def linear(start: float, end: float, duration: float, now: float) -> float:
    """From `start` at 0 to `end` at `duration`, and `end` from then on."""
    return end if now >= duration else start + (end - start) * now / duration
