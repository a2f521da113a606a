"""The actor and the critics of a flow policy, each behind an encoder of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotloop.contract import Spec
from hotloop.flow.actor import FlowMapActor
from hotloop.kernels.shortcuts import gelu
from hotloop.module import Module
from hotloop.nets.distributions import bounded_action_size
from hotloop.nets.encoders import Encoder, EncoderFactory
from hotloop.nets.mlp import CustomEnsemble, EnsembleMLP, HeadFactory


class Actor(Module):
    """A search asks `flow` many times about one observation, so encoding is a separate step."""

    def __init__(
        self,
        spec: Spec,
        chunk: int,
        hidden: Sequence[int],
        time_features: int,
        encoder: EncoderFactory | None,
        head: HeadFactory | None,
    ) -> None:
        super().__init__()
        size = chunk * bounded_action_size(spec.action_space, "A flow policy")
        self.encoder = Encoder(spec.observation_space, encoder)
        self.flow = FlowMapActor(self.encoder.features, size, hidden=hidden, time_features=time_features, head=head)


class Critics(Module):
    def __init__(
        self,
        spec: Spec,
        chunk: int,
        count: int,
        hidden: Sequence[int],
        encoder: EncoderFactory | None,
        head: HeadFactory | None,
    ) -> None:
        super().__init__()
        self.encoder = Encoder(spec.observation_space, encoder)
        inputs = self.encoder.features + chunk * bounded_action_size(spec.action_space, "A flow policy")
        self.heads = (
            EnsembleMLP(count, inputs, hidden, 1, activation=gelu, layer_norm=True)
            if head is None
            else CustomEnsemble(head, count, inputs, 1, "critic_head")
        )

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[critics, rows], from what `encoder` gave."""
        return self.heads(torch.cat([features, action], 1)).squeeze(2)
