"""Devices, graph capture, compiling, ranks, the optimiser, schedules and seeds."""

from hotloop.runtime.adam import Adam
from hotloop.runtime.faults import Fault
from hotloop.runtime.graphs import capture
from hotloop.runtime.schedules import linear, updates_due
from hotloop.runtime.seeds import Rng, derive_seed
from hotloop.runtime.targets import follow, frozen_copy

__all__ = ["Adam", "Fault", "Rng", "capture", "derive_seed", "follow", "frozen_copy", "linear", "updates_due"]
