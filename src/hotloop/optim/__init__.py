"""Optimisers, schedules and target networks."""

from hotloop.optim.adam import Adam, Optimizer
from hotloop.optim.schedules import Scheduled, linear, updates_due
from hotloop.optim.targets import frozen_copy, polyak_update

__all__ = ["Adam", "Optimizer", "Scheduled", "frozen_copy", "linear", "polyak_update", "updates_due"]
