"""Choosing actions by trying plans in a model, and a model that is learned from transitions."""

from hotloop.planning.cem import CEM
from hotloop.planning.shooting import RandomShooting
from hotloop.planning.world_model import WorldModel

__all__ = ["CEM", "RandomShooting", "WorldModel"]
