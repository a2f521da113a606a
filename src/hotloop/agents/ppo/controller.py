"""PPO's networks, and how it acts."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.nn import functional

from hotloop.contract import Controller, Decision, Spec
from hotloop.module import Module
from hotloop.nets.distributions import only_legal
from hotloop.nets.encoders import Encoder
from hotloop.nets.frames import empty_stacks, join_frames, push_frame
from hotloop.nets.mlp import MLP, CustomHead
from hotloop.nets.normalizers import ObservationNormalizer, RunningMoments
from hotloop.nets.sizes import require_room_for_layers
from hotloop.spaces.structure import example_of, space_with_keys, stacked_space
from hotloop.trees import Tree

Activation: TypeAlias = Literal["tanh", "relu", "elu", "selu", "silu", "gelu"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "elu": functional.elu_,
    "selu": torch.selu_,
    "silu": functional.silu,
    "gelu": functional.gelu,
}


class ActorCritic(Module):
    """Encoder, then a GRU if `recurrent`, then one head for the actor and one for the critic.

    With the same keys, both read the same features. With different keys the critic has an encoder of
    its own, and also reads the GRU.
    """

    def __init__(self, settings: Any, space: gym.Space, outputs: int) -> None:
        super().__init__()
        s, memory_size = settings, settings.memory_size if settings.recurrent else 0
        actor_space = space_with_keys(space, s.actor_keys, "actor_keys")
        critic_space = space_with_keys(space, s.critic_keys, "critic_keys")
        self.encoder = Encoder(actor_space, s.encoder)
        require_room_for_layers([self.encoder.features + memory_size, 3 * memory_size], setting="memory_size")
        self.gru = nn.GRUCell(self.encoder.features, memory_size) if memory_size else None
        self.feature_size = memory_size or self.encoder.features
        self.critic_encoder = None if critic_space == actor_space else Encoder(critic_space, s.encoder)
        critic_inputs = self.critic_encoder.features + memory_size if self.critic_encoder else self.feature_size

        def head(setting: str, inputs: int, hidden: tuple[int, ...], outputs: int, gain: float) -> nn.Module:
            if (factory := getattr(s, setting)) is not None:
                return CustomHead(factory, inputs, outputs, setting)
            activation = ACTIVATIONS[s.activation]
            return MLP(inputs, hidden, outputs, activation=activation, output_gain=gain if s.orthogonal_init else None)

        critic_hidden = s.hidden if s.critic_hidden is None else s.critic_hidden
        self.actor = head("actor_head", self.feature_size, s.hidden, outputs, gain=0.01)
        self.critic = head("critic_head", critic_inputs, critic_hidden, 1, gain=1.0)

    def features(self, obs: Tree, memory: Tensor | None, first: Tensor | None) -> Tensor:
        """What the actor reads; with a GRU, that is its new state.

        There may be several steps of each row of `memory`, time first. The memory is cleared where `first`.
        """
        x = self.encoder(obs)
        if self.gru is None:
            return x
        assert memory is not None and first is not None
        rows = memory.shape[0]
        if x.shape[0] == rows:
            return self.gru(x, torch.where(first[:, None], 0, memory))
        states = []
        for inputs, begins in zip(x.split(rows), first[:, None].split(rows), strict=True):
            states.append(memory := self.gru(inputs, torch.where(begins, 0, memory)))
        return torch.cat(states)

    def value(self, obs: Tree, features: Tensor) -> Tensor:
        if self.critic_encoder is not None:
            own = self.critic_encoder(obs)
            features = own if self.gru is None else torch.cat([own, features], 1)
        return self.critic(features).squeeze(1)


class Acted(NamedTuple):
    """What acting keeps. Log-probabilities and values follow from it later, in one batch."""

    features: Tensor
    outputs: Tensor
    legal: Tensor | None
    memory: Tensor | None
    first: Tensor | None
    frames: Tree = None  # the stack that ends with this step's observation


class PPOController(Controller):
    """The carry is the GRU's state. With a stack of frames, it is a dict of that `memory` and the `frames`."""

    def __init__(self, settings: Any, spec: Spec) -> None:
        super().__init__()
        s, space = settings.resolved(spec), spec.observation_space
        self.actor_keys, self.memory_size = s.actor_keys, s.memory_size if s.recurrent else None
        self.normalizer = ObservationNormalizer(space, vectors=s.normalize_observations, pixels=s.normalize_pixels)
        self.returns = RunningMoments((), eps=1e-5)
        self.distribution = s.make_distribution(spec.action_space)
        self.frame_stack, self.example = s.frame_stack, example_of(space)
        self.network = ActorCritic(s, stacked_space(space, s.frame_stack), self.distribution.size)

    def initial_carry(self, n: int) -> Tree:
        memory = None if self.memory_size is None else self.returns.shift.new_zeros(n, self.memory_size)
        return self._carry(memory, empty_stacks(self.example, n, self.frame_stack, self.returns.shift.device))

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        acted = self._run_actor(obs, carry, first, legal)
        action = self.distribution.choose(acted.outputs, generator if explore else None)
        return Decision(action, self._carry(None if acted.memory is None else acted.features, acted.frames), acted)

    def action_probabilities(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tree:
        return self.distribution.probabilities(self._run_actor(obs, carry, first, legal).outputs)

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        if self.frame_stack == 1:
            return self.value_of(obs, carry, first)
        return self.value_of(self._pushed(carry["frames"], obs, first), carry["memory"], first)

    def value_of(self, seen: Tree, memory: Tensor | None, first: Tensor | None) -> Tensor:
        """In reward units. `seen` is observations, or with `frame_stack`, stacks of them."""
        inputs = self.inputs(seen)
        return self.returns.restore(self.network.value(inputs, self.network.features(inputs, memory, first)))

    def inputs(self, seen: Tree) -> Tree:
        """What the encoders read."""
        return self.normalizer(seen) if self.frame_stack == 1 else join_frames(self.normalizer(seen))

    def _run_actor(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None) -> Acted:
        memory, frames = carry, None
        if self.frame_stack > 1:
            memory, frames = carry["memory"], self._pushed(carry["frames"], obs, first)
        features = self.network.features(self.inputs(obs if frames is None else frames), memory, first)
        outputs = only_legal(self.network.actor(features), legal)
        return Acted(features, outputs, legal, memory, None if memory is None else first, frames)

    def _pushed(self, frames: Tree, obs: Tree, first: Tensor) -> Tree:
        """A deployed policy is given only the actor's keys, and then the stacks of the others stay as they are."""
        if self.actor_keys is None:
            return push_frame(frames, obs, first)
        return frames | {key: push_frame(frames[key], obs[key], first) for key in frames if key in obs}

    def _carry(self, memory: Tensor | None, frames: Tree) -> Tree:
        return memory if frames is None else {"memory": memory, "frames": frames}
