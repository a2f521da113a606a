"""The host side of training: the trainer, its loop, the collector and the updater; and the learner, for your loop."""

from hotloop.training.learner import Learner
from hotloop.training.together import train_together
from hotloop.training.trainer import Trainer

__all__ = ["Learner", "Trainer", "train_together"]
