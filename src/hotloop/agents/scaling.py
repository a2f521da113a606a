"""Defaults that follow the number of environments.

A card takes about as long for an update of thousands of rows as for one of a hundred, and about as long for a step
of thousands of environments as for one. So more environments get larger updates, not more of them.
"""

import math
from typing import Any

from hotloop.runtime.settings import FEW_ENVS

_LARGEST_BATCH_GROWTH = 32
_WARM_UP_STEPS, _REPLAYED_STEPS = 10, 100  # of each environment, at the least


def growth(num_envs: int) -> float:
    """How many times the few environments that the plain defaults are for, and at least 1."""
    return max(1.0, num_envs / FEW_ENVS)


def power_of_two_below(number: float) -> int:
    return 2 ** math.floor(math.log2(number))


def off_policy_defaults(
    num_envs: int, *, batch_size: int, updates_per_step: float, learning_starts: int, capacity: int
) -> dict[str, Any]:
    """From the values for a few environments. A `learning_starts` of 0, as with a dataset, stays 0."""
    times = growth(num_envs)
    return {
        "batch_size": batch_size * min(power_of_two_below(math.sqrt(times)), _LARGEST_BATCH_GROWTH),
        "updates_per_step": updates_per_step / times,
        "learning_starts": int(max(learning_starts, _WARM_UP_STEPS * num_envs)) if learning_starts else 0,
        "capacity": int(max(capacity, _REPLAYED_STEPS * num_envs)),
    }
