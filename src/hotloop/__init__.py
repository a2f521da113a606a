"""hotloop: GPU-first reinforcement learning on PyTorch."""

from hotloop import envs, errors, flow, nets, planning, spaces, values
from hotloop.agents import DQN, FMQ, MPC, PPO
from hotloop.data import OfflineDataset, load_dataset
from hotloop.errors import HotloopError, HotloopWarning
from hotloop.replay import PrioritizedReplay, TransitionReplay
from hotloop.runtime import Adam, capture
from hotloop.training import (
    Evaluation,
    Policy,
    Trainer,
    evaluate,
    import_sample_factory,
    load_metrics,
    load_policy,
    record,
)

__version__ = "0.1.0"

__all__ = [
    "DQN",
    "FMQ",
    "MPC",
    "PPO",
    "Adam",
    "Evaluation",
    "HotloopError",
    "HotloopWarning",
    "OfflineDataset",
    "Policy",
    "PrioritizedReplay",
    "Trainer",
    "TransitionReplay",
    "capture",
    "envs",
    "errors",
    "evaluate",
    "flow",
    "import_sample_factory",
    "load_dataset",
    "load_metrics",
    "load_policy",
    "nets",
    "planning",
    "record",
    "spaces",
    "values",
]
