"""An actor and a critic, each reading its own keys of the observation, with an optional memory."""

from collections.abc import Sequence

import gymnasium as gym
import torch
from gymnasium.spaces import Dict
from torch import Tensor, nn

from hotloop.errors import SettingError
from hotloop.module import Module
from hotloop.nets.encoders import Encoder, EncoderFactory
from hotloop.nets.mlp import MLP
from hotloop.trees import Tree


class ActorCritic(Module):
    """Encoder, then GRU if `memory_size` is given, then one MLP for the actor and one for the critic.

    With the same keys, both read the same features. With different keys the critic has an encoder of
    its own, and also reads the GRU.
    """

    def __init__(
        self,
        space: gym.Space,
        outputs: int,
        hidden: Sequence[int],
        memory_size: int | None,
        actor_keys: Sequence[str] | None,
        critic_keys: Sequence[str] | None,
        encoder: EncoderFactory | None,
    ) -> None:
        super().__init__()
        actor_space, critic_space = (
            _part_of(space, actor_keys, "actor_keys"),
            _part_of(space, critic_keys, "critic_keys"),
        )
        self.encoder = Encoder(actor_space, encoder)
        self.gru = None if memory_size is None else nn.GRUCell(self.encoder.features, memory_size)
        self.feature_size = memory_size or self.encoder.features
        self.critic_encoder = None if critic_space == actor_space else Encoder(critic_space, encoder)
        critic_inputs = self.critic_encoder.features + (memory_size or 0) if self.critic_encoder else self.feature_size
        self.actor = MLP(self.feature_size, hidden, outputs, activation=torch.tanh_, output_gain=0.01)
        self.critic = MLP(critic_inputs, hidden, 1, activation=torch.tanh_, output_gain=1.0)

    def features(self, obs: Tree, memory: Tensor | None, first: Tensor | None) -> Tensor:
        """What the actor reads; with a GRU, that is its new state.

        There may be several steps of each row of `memory`, time first. The memory is cleared where `first`.
        """
        x = self.encoder(obs)
        if self.gru is None:
            return x
        assert memory is not None and first is not None
        states = []
        for inputs, begins in zip(x.split(len(memory)), first[:, None].split(len(memory)), strict=True):
            states.append(memory := self.gru(inputs, torch.where(begins, 0, memory)))
        return states[0] if len(states) == 1 else torch.cat(states)

    def value(self, obs: Tree, features: Tensor) -> Tensor:
        if self.critic_encoder is not None:
            own = self.critic_encoder(obs)
            features = own if self.gru is None else torch.cat([own, features], 1)
        return self.critic(features).squeeze(1)


def _part_of(space: gym.Space, keys: Sequence[str] | None, setting: str) -> gym.Space:
    if keys is None:
        return space
    if not isinstance(space, Dict):
        raise SettingError(f"{setting} needs a Dict observation space, not {space}. Leave it out.")
    if unknown := [key for key in keys if key not in space.spaces]:
        raise SettingError(f"{setting} names {unknown}, but the observation's keys are {list(space.spaces)}.")
    return Dict([(key, part) for key, part in space.items() if key in keys])
