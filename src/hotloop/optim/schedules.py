"""Schedules are pure functions of a counter, so a resumed run has none to restore."""

from numbers import Real

import torch
from torch import Tensor

from hotloop.contract import Clock
from hotloop.errors import SettingError, warn
from hotloop.graphs.state import DeviceModule
from hotloop.settings import Schedule


class Scheduled(DeviceModule):
    """A setting that is either a number or a function of a run's progress.

    Keep it as an attribute of your agent, and the trainer updates it as the run goes on.

    Args:
        name: The name of the setting, which errors mention.
        setting: A number, or a function from the progress (0 at the start, 1 at the end) to a number of at least 0.
        device: The device of the tensor that holds a function's current value.
        into: An existing scalar tensor to hold a function's value. None makes a new one.

    Attributes:
        value: The current value. For a number it is a float. For a function it is a scalar tensor that changes in
            place, so that the change reaches an update that is captured in a CUDA graph.
    """

    def __init__(self, name: str, setting: float | Schedule, device: torch.device, into: Tensor | None = None) -> None:
        super().__init__()
        self.name, self.function = name, setting if callable(setting) else None
        self.value: float | Tensor = first_value(name, setting)
        if callable(setting):
            self.value = torch.tensor(self.value, device=device) if into is None else into

    def follow(self, progress: float) -> None:
        if self.function is not None and isinstance(self.value, Tensor):
            self.value.fill_(value_at(self.name, self.function, progress))


def value_at(name: str, function: Schedule, progress: float) -> float:
    """Past the end of a run, a schedule holds its last value."""
    progress = min(1.0, max(0.0, progress))
    try:
        value = function(progress)
    except Exception as error:
        raise SettingError(
            f"{name} failed at a progress of {progress:g}: {error!r}. It must take one number, from 0 to 1."
        ) from error
    number = value.item() if getattr(value, "shape", None) == () else value  # type: ignore[attr-defined]
    if not isinstance(number, Real) or not 0 <= float(number) < float("inf"):
        raise SettingError(
            f"{name} gave {value!r:.60} at a progress of {progress:g}. It must give a number of at least 0."
        )
    return float(number)


def first_value(name: str, setting: float | Schedule) -> float:
    """A function is tried over the whole run, so that a fault in it shows before the first step."""
    if not callable(setting):
        return float(setting)
    start, middle, end = (value_at(name, setting, progress) for progress in (0.0, 0.5, 1.0))
    if start < middle < end:
        warn(
            f"{name} rises over the run, from {start:g} to {end:g}. Its function is given the progress made, from 0 "
            "to 1, where Stable-Baselines3 gives what remains. For a falling schedule, use 1 - progress."
        )
    return start


def linear(start: float, end: float, duration: float, now: float) -> float:
    """The current value of a linear schedule.

    Args:
        start: The value when `now` is 0.
        end: The value when `now` reaches `duration`, and from then on.
        duration: How long the change takes, in any unit, such as steps.
        now: The current time, in the same unit.
    """
    return end if now >= duration else start + (end - start) * now / duration


def updates_due(clock: Clock, learning_starts: int, updates_per_step: float) -> range:
    """Work out which updates an off-policy agent should make after the latest batch of steps.

    Args:
        clock: The counts of steps before and after that batch, as the agent's `due` is given them.
        learning_starts: How many steps pass before updates begin.
        updates_per_step: How many updates each later step earns. 0.25 means one update every four steps.

    Returns:
        The numbers of the updates that are due, counted from 0 over the whole run. The range is empty if none is.
    """
    earned_before = max(0, clock.previous - learning_starts) * updates_per_step
    earned_now = max(0, clock.steps - learning_starts) * updates_per_step
    return range(int(earned_before + 1e-9), int(earned_now + 1e-9))
