"""The actor and the critics of a flow policy, each behind an encoder of its own."""

from collections.abc import Sequence

import torch
from gymnasium.spaces import Box
from torch import Tensor

from hotloop.contract import Spec
from hotloop.errors import SpaceError
from hotloop.flow.actor import FlowMapActor, gelu
from hotloop.module import Module
from hotloop.nets.encoders import Encoder, EncoderFactory
from hotloop.nets.ensemble import EnsembleMLP


class Actor(Module):
    """A search asks `flow` many times about one observation, so encoding is a separate step."""

    def __init__(
        self, spec: Spec, chunk: int, hidden: Sequence[int], time_features: int, encoder: EncoderFactory | None
    ) -> None:
        super().__init__()
        size = chunk * _action_size(spec)
        self.encoder = Encoder(spec.observation_space, encoder)
        self.flow = FlowMapActor(self.encoder.features, size, hidden=hidden, time_features=time_features)


class Critics(Module):
    def __init__(
        self, spec: Spec, chunk: int, count: int, hidden: Sequence[int], encoder: EncoderFactory | None
    ) -> None:
        super().__init__()
        self.encoder = Encoder(spec.observation_space, encoder)
        inputs = self.encoder.features + chunk * _action_size(spec)
        self.heads = EnsembleMLP(count, inputs, hidden, 1, activation=gelu, layer_norm=True)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[critics, rows], from what `encoder` gave."""
        return self.heads(torch.cat([features, action], 1)).squeeze(2)


def _action_size(spec: Spec) -> int:
    space = spec.action_space
    if not isinstance(space, Box):
        raise SpaceError(f"A flow policy needs Box actions, but these are {type(space).__name__}. Use DQN or PPO.")
    if not space.is_bounded():
        raise SpaceError(
            f"Action dimension {space.bounded_above.argmin()} is unbounded, and a flow policy acts within bounds. "
            "Give the action space finite ones."
        )
    return space.shape[0]
