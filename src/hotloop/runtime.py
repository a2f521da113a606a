"""The small parts that an agent of your own needs, in one place."""

from hotloop.graphs.capture import capture
from hotloop.graphs.faults import Fault
from hotloop.optim import Adam, frozen_copy, linear, polyak_update, updates_due
from hotloop.system.seeds import Rng, derive_seed

follow = polyak_update  # its name in the first release

__all__ = ["Adam", "Fault", "Rng", "capture", "derive_seed", "follow", "frozen_copy", "linear", "updates_due"]
