"""The host side: the trainer, policies, evaluation, metrics and checkpoints."""

from hotloop.training.evaluation import Evaluation, evaluate
from hotloop.training.metrics import load_metrics
from hotloop.training.policy import Policy, load_policy
from hotloop.training.recording import record
from hotloop.training.sample_factory import import_sample_factory
from hotloop.training.trainer import Trainer

__all__ = [
    "Evaluation",
    "Policy",
    "Trainer",
    "evaluate",
    "import_sample_factory",
    "load_metrics",
    "load_policy",
    "record",
]
