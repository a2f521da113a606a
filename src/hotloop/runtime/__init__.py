"""Devices, graph capture, the optimiser, schedules and seeds."""

from hotloop.runtime.adam import Adam
from hotloop.runtime.devices import resolve_device
from hotloop.runtime.faults import Fault
from hotloop.runtime.graphs import Captured, capture, concurrently
from hotloop.runtime.schedules import linear, updates_due
from hotloop.runtime.seeds import Rng, derive_seed
from hotloop.runtime.state import Buffers
from hotloop.runtime.targets import follow, frozen_copy

__all__ = [
    "Adam",
    "Buffers",
    "Captured",
    "Fault",
    "Rng",
    "capture",
    "concurrently",
    "derive_seed",
    "follow",
    "frozen_copy",
    "linear",
    "resolve_device",
    "updates_due",
]
