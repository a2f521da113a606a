"""Proximal policy optimisation (Schulman et al., 2017), feed-forward or recurrent, for any action space."""

from hotloop.agents.ppo.agent import Minibatch, PPOAgent, Prediction
from hotloop.agents.ppo.controller import ActorCritic, PPOController
from hotloop.agents.ppo.settings import PPO

__all__ = ["PPO", "ActorCritic", "Minibatch", "PPOAgent", "PPOController", "Prediction"]
