"""Flow-map Q-guidance (Ziakas, Russo and Bose), with imitation in the manner of Diffusion Policy (Chi et al., 2023)."""

from hotloop.agents.fmq.agent import FMQAgent
from hotloop.agents.fmq.controller import FMQController
from hotloop.agents.fmq.settings import FMQ

__all__ = ["FMQ", "FMQAgent", "FMQController"]
