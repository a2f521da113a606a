"""hotloop: GPU-first reinforcement learning on PyTorch."""

from hotloop import envs, errors, nets, spaces
from hotloop.agents import DQN, PPO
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
)

__version__ = "0.1.0"

__all__ = [
    "DQN",
    "PPO",
    "Adam",
    "Evaluation",
    "HotloopError",
    "HotloopWarning",
    "Policy",
    "PrioritizedReplay",
    "Trainer",
    "TransitionReplay",
    "capture",
    "envs",
    "errors",
    "evaluate",
    "import_sample_factory",
    "load_metrics",
    "load_policy",
    "nets",
    "spaces",
]
