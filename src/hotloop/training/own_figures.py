"""The figures that a user gives to `Trainer.log`. They are summed beside the run's, under names that cannot clash."""

import math
from collections.abc import Mapping
from typing import Any

from hotloop.errors import FieldError, Warnings
from hotloop.settings import is_name
from hotloop.spaces.values import as_numbers
from hotloop.training.meters import Totals

_PREFIX = "user/"
_POSITIONS = ("steps", "updates", "pretrained")  # by which the rows of a log are put in order
# A run logs these only in some rows, so a clash with one would not show in the row at hand.
_OCCASIONAL = {
    *("episodes", "episode_return", "episode_length", "success_rate", "success_once_rate", "dropped_steps"),
    *("eval_return", "eval_success_rate", "eval_success_once_rate", "validation_loss"),
}


def own_totals(figures: Mapping[str, Any]) -> Totals:
    """A value that is NaN or infinite, such as the mean of no episodes, counts as not given."""
    totals = Totals()
    for name, value in figures.items():
        if not is_name(name) or name in _POSITIONS:
            raise FieldError(f"A figure cannot be called {name!r}. Give it a name other than {', '.join(_POSITIONS)}.")
        try:
            number = float(as_numbers(value).item())
        except ValueError:
            raise FieldError(f"The figure {name} must be one number, not {value!r:.60}. Log its mean.") from None
        if math.isfinite(number):
            totals[_PREFIX + name] = [number, 1]
    return totals


def split_own(means: dict[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """The run's figures, and the user's."""
    own = {name.removeprefix(_PREFIX): x for name, x in means.items() if name.startswith(_PREFIX)}
    return {name: x for name, x in means.items() if not name.startswith(_PREFIX)}, own


def joined_with_own(row: dict[str, float], own: dict[str, float], warnings: Warnings) -> dict[str, float]:
    for name in own.keys() & {*row, *_OCCASIONAL}:
        warnings.once(
            _PREFIX + name, f"The run logs a figure {name!r} itself, so yours is called {_PREFIX + name!r}. Rename it."
        )
    return row | {(_PREFIX + name if _PREFIX + name in warnings else name): x for name, x in own.items()}
