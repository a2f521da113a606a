"""The agents. Each file holds one algorithm's settings, acting, losses and update, in that order."""

from hotloop.agents.dqn import DQN, DQNAgent
from hotloop.agents.fmq import FMQ
from hotloop.agents.mpc import MPC
from hotloop.agents.ppo import PPO

__all__ = ["DQN", "FMQ", "MPC", "PPO", "DQNAgent"]
