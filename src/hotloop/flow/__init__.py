"""Flow-map policies: the actor, its training batches, value estimators, searches and guidance."""

from hotloop.flow.actor import FlowMapActor
from hotloop.flow.batches import (
    DiagonalBatch,
    ESDBatch,
    curriculum,
    diagonal_batch,
    diagonal_loss,
    distillation_loss,
    esd_batch,
)
from hotloop.flow.estimators import Estimate, glass_value, weighted_value
from hotloop.flow.guidance import SMC, Guided
from hotloop.flow.search import BeamSearch, BestOfN, Search, Softmax

__all__ = [
    "SMC",
    "BeamSearch",
    "BestOfN",
    "DiagonalBatch",
    "ESDBatch",
    "Estimate",
    "FlowMapActor",
    "Guided",
    "Search",
    "Softmax",
    "curriculum",
    "diagonal_batch",
    "diagonal_loss",
    "distillation_loss",
    "esd_batch",
    "glass_value",
    "weighted_value",
]
