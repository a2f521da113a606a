"""Devices, graph capture, the optimiser, schedules and seeds."""

from hotloop.runtime.adam import Adam
from hotloop.runtime.devices import resolve_device
from hotloop.runtime.faults import Fault
from hotloop.runtime.graphs import Captured, capture, concurrently
from hotloop.runtime.schedules import linear
from hotloop.runtime.seeds import Rng, derive_seed
from hotloop.runtime.state import Buffers

__all__ = [
    "Adam",
    "Buffers",
    "Captured",
    "Fault",
    "Rng",
    "capture",
    "concurrently",
    "derive_seed",
    "linear",
    "resolve_device",
]
