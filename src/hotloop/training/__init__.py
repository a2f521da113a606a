"""The host side of training: the trainer, its loop, the collector and the updater."""

from hotloop.training.trainer import Trainer

__all__ = ["Trainer"]
