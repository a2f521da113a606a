"""The agents. Each file or package holds one algorithm's settings, networks, acting and update, in that order."""

from typing import Any

from hotloop.agents.bc import BC, BCAgent
from hotloop.agents.dqn import DQN, DQNAgent, DQNController
from hotloop.agents.flash_sac import FlashSACAgent
from hotloop.agents.fmq import FMQ, FMQAgent
from hotloop.agents.mpc import MPC, MPCAgent
from hotloop.agents.ppo import PPO, PPOAgent
from hotloop.agents.sac import SAC, SACAgent

# All that the rest of hotloop knows of them by name.
BUILT_IN: dict[str, Any] = {"DQN": DQN, "PPO": PPO, "SAC": SAC, "FMQ": FMQ, "MPC": MPC, "BC": BC}

__all__ = [
    "BC",
    "DQN",
    "FMQ",
    "MPC",
    "PPO",
    "SAC",
    "BCAgent",
    "DQNAgent",
    "DQNController",
    "FMQAgent",
    "FlashSACAgent",
    "MPCAgent",
    "PPOAgent",
    "SACAgent",
]
