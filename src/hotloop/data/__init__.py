"""Offline datasets, and a reader for each common file format."""

from hotloop.data.dataset import OfflineDataset, TransitionTable
from hotloop.data.loading import load_dataset

__all__ = ["OfflineDataset", "TransitionTable", "load_dataset"]
