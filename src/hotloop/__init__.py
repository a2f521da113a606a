"""hotloop: GPU-first reinforcement learning on PyTorch."""

from hotloop import envs, errors, flow, losses, nets, optim, planning, runtime, spaces, values
from hotloop.agents import BC, DQN, FMQ, MPC, PPO, SAC
from hotloop.data import OfflineDataset, load_dataset
from hotloop.envs.checking import check_env
from hotloop.errors import HotloopError, HotloopWarning
from hotloop.graphs.capture import capture
from hotloop.io.metrics import load_metrics
from hotloop.optim import Adam
from hotloop.policies import Evaluation, Policy, evaluate, import_sample_factory, load_policy, record
from hotloop.replay import Hindsight, PrioritizedReplay, TransitionReplay
from hotloop.training import Learner, Trainer, train_together

__version__ = "0.1.0"

__all__ = [
    "BC",
    "DQN",
    "FMQ",
    "MPC",
    "PPO",
    "SAC",
    "Adam",
    "Evaluation",
    "Hindsight",
    "HotloopError",
    "HotloopWarning",
    "Learner",
    "OfflineDataset",
    "Policy",
    "PrioritizedReplay",
    "Trainer",
    "TransitionReplay",
    "capture",
    "check_env",
    "envs",
    "errors",
    "evaluate",
    "flow",
    "import_sample_factory",
    "load_dataset",
    "load_metrics",
    "load_policy",
    "losses",
    "nets",
    "optim",
    "planning",
    "record",
    "runtime",
    "spaces",
    "train_together",
    "values",
]
