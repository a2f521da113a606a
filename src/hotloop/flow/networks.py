"""The actor and the critics of a flow policy. Each has an encoder, which does nothing if FMQ shares one."""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from hotloop.flow.actor import FlowMapActor
from hotloop.flow.denoiser import Denoiser
from hotloop.kernels.shortcuts import gelu
from hotloop.module import Module
from hotloop.nets.encoders import Encoder, EncoderFactory
from hotloop.nets.mlp import CustomEnsemble, EnsembleMLP


class Actor(Module):
    """A search asks `flow` many times about one observation, so encoding is a separate step.

    Args:
        space: The space of its inputs.
        size: The size of one step's action.
        s: FMQ's settings.
        encoder: Makes a user's own encoder.
    """

    def __init__(self, space: gym.Space, size: int, s: Any, encoder: EncoderFactory | None) -> None:
        super().__init__()
        self.encoder = Encoder(space, encoder)
        features = self.encoder.features
        self.flow: FlowMapActor | Denoiser
        if s.network == "residual" or s.actor is not None:
            self.flow = Denoiser(features, s.chunk, size, s.hidden, s.actor_head, s.actor)
            if s.teacher_pull:  # a blend of two unrelated networks would be like neither
                self.flow.net.load_state_dict(self.flow.teacher.state_dict())
        else:
            self.flow = FlowMapActor(
                features, s.chunk * size, hidden=s.hidden, time_features=s.time_features, head=s.actor_head
            )


class Critics(Module):
    """They read the first `played` entries of a chunk, since the rest of it is never executed."""

    def __init__(self, space: gym.Space, played: int, s: Any, encoder: EncoderFactory | None) -> None:
        super().__init__()
        self.encoder, self.played = Encoder(space, encoder), played
        inputs = self.encoder.features + played
        self.heads = (
            EnsembleMLP(s.critics, inputs, s.hidden, 1, activation=gelu, layer_norm=True)
            if s.critic_head is None
            else CustomEnsemble(s.critic_head, s.critics, inputs, 1, "critic_head")
        )

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[critics, rows], from what `encoder` gave."""
        played = action if action.shape[1] == self.played else action[:, : self.played]
        return self.heads(torch.cat([features, played], 1)).squeeze(2)
