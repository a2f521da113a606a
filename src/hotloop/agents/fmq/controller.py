"""The part of FMQ that acts: it encodes the latest observations, plans a chunk of actions, and plays some of it."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from hotloop.agents.fmq.trials import ARMS, CHALLENGER, SEARCH
from hotloop.contract import Controller, Decision, Spec
from hotloop.errors import SettingError, SpaceError
from hotloop.flow.networks import Actor, Critics
from hotloop.flow.particles import Reward
from hotloop.flow.search import BestOfN, FromNoise, Search
from hotloop.nets.cameras import CameraEncoder
from hotloop.nets.distributions import bounded_action_size
from hotloop.nets.encoders import Encoder
from hotloop.nets.frames import empty_stacks, join_frames, push_frame
from hotloop.nets.framing import Framing, has_camera
from hotloop.nets.normalizers import ObservationNormalizer
from hotloop.optim import frozen_copy
from hotloop.settings import require_count
from hotloop.spaces.structure import example_of, stacked_space
from hotloop.system.seeds import Rng
from hotloop.trees import Tree, tree_map

ONE_STEP = BestOfN(1)
_OF_TRIALS = "search_is_earned", "spread", "arms"


class FMQController(Controller):
    """Its carry is the planned chunk, how much of that is used, and with a `history`, the latest observations.

    `actor` is the one that a policy plays. With `trials`, the `challenger` is the one that learns.
    """

    reward_scale: Tensor
    pretrained: Tensor
    online: Tensor
    search_is_earned: Tensor
    spread: Tensor
    arms: Tensor

    def __init__(self, settings: Any, spec: Spec) -> None:
        super().__init__()
        self.settings = s = settings.resolved(spec)
        self.normalizer = ObservationNormalizer(spec.observation_space, vectors=s.normalize_observations)
        self.framing = Framing(spec.observation_space, s.image_size, s.crop)
        self.encoder: Any = _shared_encoder(s, self.framing.space) if s.share_encoder else None
        space: gym.Space
        if self.encoder is not None:
            space, own_encoder = Box(-np.inf, np.inf, (s.history * self.encoder.features,)), None
        else:
            space, own_encoder = stacked_space(self.framing.space, s.history), s.encoder
        size = bounded_action_size(spec.action_space, "A flow policy")
        self.actor = Actor(space, size, s, own_encoder)
        self.critics: Any = Critics(space, s.played_steps * size, s, own_encoder) if s.critics else None
        # Online updates train only the jump to the end, so guidance needs the actor as pretraining left it.
        self.offline_actor: Any = frozen_copy(self.actor) if s.critics else None
        self.challenger: Any = copy.deepcopy(self.actor) if s.critics and s.trials else None
        self.search: Search = BestOfN(s.candidates) if s.critics and not s.trials else ONE_STEP
        self.plan_steps, self.exported_history, self.reward, self._guided = s.played_steps, s.history, None, False
        self._example, self._follows_trials = example_of(spec.observation_space), self.challenger is not None
        self._was_given_search = False
        self.register_buffer("reward_scale", torch.tensor(float(s.reward_scale or 1)))
        self.register_buffer("pretrained", torch.tensor(False))
        self.register_buffer("online", torch.tensor(False))
        if self._follows_trials:
            self.register_buffer("search_is_earned", torch.tensor(False))
            self.register_buffer("spread", torch.zeros(()))  # of its actions within a state, in pretraining
            self.register_buffer("arms", torch.zeros(ARMS, dtype=torch.int64))  # what each environment plays, in turn

    def with_options(self, search: Any = None, execute: int | None = None, reward: Any = None) -> "FMQController":
        other = copy.copy(self)
        if reward is not None and not self._was_given_search:
            search = search or BestOfN(self.settings.candidates)  # without a search, the reward would never be read
        other.search, other.reward = search or self.search, reward or self.reward
        other._follows_trials = self._follows_trials and search is None
        other._was_given_search = self._was_given_search or search is not None
        other.plan_steps = self.plan_steps if execute is None else execute
        require_count(1, self.settings.chunk, execute=other.plan_steps)
        if not isinstance(other.search, Search):
            raise SettingError(f"search must be one such as hl.flow.BestOfN(32), not {search!r}.")
        if other.search.needs_diagonal and not self.pretrained and not self.settings.diagonal_weight:
            raise SettingError(
                f"{type(other.search).__name__} needs the flow's velocity field, which this policy has never learned. "
                "Pretrain it, train it with diagonal_weight and distillation_weight, or use Softmax."
            )
        other._guided = other.search.needs_diagonal and self.offline_actor is not None and bool(self.pretrained)
        return other

    def way_of_acting(self) -> Search:
        if self._follows_trials:
            self.search = BestOfN(self.settings.candidates) if self.search_is_earned else ONE_STEP
        return self.search

    def ways_to_score(self) -> dict[str, dict[str, Any]]:
        """A searched score comes with the one-step score."""
        search, one_step = self.way_of_acting(), {"one-step": {"search": ONE_STEP}}
        return one_step if search == ONE_STEP else {search.label: dict[str, Any]()} | one_step

    def export_noise(self, deterministic: bool) -> tuple[int, ...]:
        search = self.way_of_acting()
        if type(search) is not BestOfN:
            raise SettingError(
                f"{type(search).__name__} cannot be exported: it takes gradients or random draws as it "
                "goes. Export policy.with_options(search=hl.flow.BestOfN(n)), where n = 1 is the one-step policy."
            )
        return search.n, self.actor.flow.action_dim

    def act_from_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        chunks = self.with_options(search=FromNoise(self.search, noise)).plan(obs, None)
        return chunks.unflatten(1, (self.settings.chunk, -1))

    def state_from(self, saved: Controller) -> dict[str, Tensor]:
        """Critics that the saved policy lacks start afresh, and every other actor starts as the one that it played."""
        own, state = self.state_dict(), saved.state_dict()
        if not isinstance(saved, FMQController):
            return state
        played = {name.removeprefix("actor."): x for name, x in state.items() if name.startswith("actor.")}
        for part in ("challenger", "offline_actor") if saved.offline_actor is None else ("challenger",):
            state |= {f"{part}.{name}": x for name, x in played.items()}
        is_new: tuple[str, ...] = _OF_TRIALS if saved.challenger is None else ("arms",)
        if saved.critics is None:
            is_new += ("critics.", "reward_scale")
        state |= {name: x for name, x in own.items() if name.startswith(is_new)}
        is_optional = ("critics.", "challenger.", "offline_actor.", *_OF_TRIALS)
        return {name: x for name, x in state.items() if name in own or not name.startswith(is_optional)}

    def initial_carry(self, n: int) -> Tree:
        plan = self.reward_scale.new_zeros(n, self.actor.flow.action_dim)
        used = plan.new_zeros(n, dtype=torch.int64)
        if self.settings.history > 1:
            return plan, used, empty_stacks(self._example, n, self.settings.history, plan.device)
        return None if self.settings.chunk == 1 else (plan, used)

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        latest = self._latest(obs, carry, first)
        chunk = (
            self.plan_on_trial(latest, generator) if explore and self._follows_trials else self.plan(latest, generator)
        )
        if carry is None:
            return Decision(chunk)
        renewed = self.needs_plan(carry, first)
        carry = torch.where(renewed[:, None], chunk, carry[0]), torch.where(renewed, 0, carry[1])
        return self.follow_plan((*carry, latest) if self.settings.history > 1 else carry)

    def needs_plan(self, carry: Tree, first: Tensor) -> Tensor:
        used = carry[1]
        return first | (used == 0) | (used >= self.plan_steps)

    def follow_plan(self, carry: Tree, obs: Tree = None) -> Decision:
        plan, used, *history = carry
        if history and obs is not None:
            history = [self._latest(obs, carry, torch.zeros_like(used, dtype=torch.bool))]
        action = self.whole_plan(carry).take_along_dim(used[:, None, None], 1)[:, 0]
        return Decision(action, (plan, used + 1, *history))

    def whole_plan(self, carry: Tree) -> Tensor:
        if carry is None:
            return super().whole_plan(carry)
        return carry[0].unflatten(1, (self.settings.chunk, -1))

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        critics, seen = self._critics(), self.perceive(self._latest(obs, carry, first))
        return self._q(critics.encoder(seen), self._searched(self.search, seen, None, Rng(0, first.device).generator))

    def action_values(
        self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None, action: Tree = None
    ) -> Tensor:
        """The critics judge the steps that are played of a chunk together, so `action` is those, time first."""
        critics, steps = self._critics(), self.settings.played_steps
        if (given := len(action) // len(first)) not in (steps, self.settings.chunk):
            raise SpaceError(f"The critics judge {steps} action(s) together, but got {given}. Give a plan(obs).")
        played = action.view(len(first), given, -1)[:, :steps].flatten(1)
        return self._q(critics.encoder(self.perceive(self._latest(obs, carry, first))), played)

    def plan(self, obs: Tree, generator: torch.Generator | None) -> Tensor:
        """A chunk for each row. With a `history`, `obs` is [rows, history, ...], oldest first."""
        newest = obs if self.settings.history == 1 else tree_map(lambda x: x[:, -1], obs)
        return self._searched(self.search, self.perceive(obs), newest, generator)

    def plan_on_trial(self, obs: Tree, generator: torch.Generator) -> Tensor:
        """Each row's chunk comes from its own arm of the trial. A graph cannot choose, so all of them are run."""
        seen = self.perceive(obs)
        plain = self.actor.flow.sample(self.actor.encoder(seen), generator=generator)
        arm = self.arms[torch.arange(plain.shape[0], device=plain.device) % ARMS, None]
        challenging = self.challenger.flow.sample(self.challenger.encoder(seen), generator=generator)
        searched = self._searched(BestOfN(self.settings.candidates), seen, None, generator)
        return torch.where(arm == CHALLENGER, challenging, torch.where(arm == SEARCH, searched, plain))

    def perceive(self, obs: Tree, encoder: Any = None, augmenting: torch.Generator | None = None) -> Tree:
        """What the actor and the critics read: the `encoded` frames of each row's history, side by side."""
        history = self.settings.history
        if history == 1:
            return self.encoded(obs, encoder, augmenting)
        frames = self.encoded(tree_map(lambda x: x.flatten(0, 1), obs), encoder, augmenting)
        return join_frames(tree_map(lambda x: x.unflatten(0, (-1, history)), frames))

    def encoded(self, frames: Tree, encoder: Any = None, augmenting: torch.Generator | None = None) -> Tree:
        """Single observations, standardised, framed, and through the shared encoder, or `encoder` in its place."""
        framed = self.framing(self.normalizer(frames), augmenting)
        return framed if self.encoder is None else (encoder or self.encoder)(framed)

    def combined(self, q: Tensor) -> Tensor:
        """One value from [critics, ...]: their mean offline, and their minimum online."""
        return torch.where(self.online, q.amin(0), q.mean(0))

    def _latest(self, obs: Tree, carry: Tree, first: Tensor) -> Tree:
        return obs if self.settings.history == 1 else push_frame(carry[2], obs, first)

    def _searched(self, search: Search, seen: Tree, newest: Tree, generator: torch.Generator | None) -> Tensor:
        """A user's reward reads the `newest` observation. Without that, the critics give the reward."""
        actor = self.offline_actor if self._guided else self.actor
        reward: Reward = self.reward if self.reward and newest is not None else self._q
        reads_critics = reward is not self.reward and self.critics is not None and search != ONE_STEP
        reward_obs = self.critics.encoder(seen) if reads_critics else newest
        return search(actor.flow, reward, actor.encoder(seen), generator=generator, reward_obs=reward_obs)

    def _q(self, features: Tensor, action: Tensor) -> Tensor:
        q = self._critics()(features, action)
        return (q.amin(0) if self.search.pessimistic else self.combined(q)) / self.reward_scale

    def _critics(self) -> Critics:
        if self.critics is None:
            raise SettingError(
                "This policy only imitates, and has no critic to give values. Search with "
                "with_options(reward=...), or train on data with rewards."
            )
        return self.critics


def _shared_encoder(s: Any, space: gym.Space) -> Encoder | CameraEncoder:
    if s.backbone and not has_camera(space):
        raise SettingError(f"backbone reads a camera's images, and {space} has none. Leave it out.")
    has_camera_encoder = (s.backbone or s.resnet) and not s.encoder and has_camera(space)
    encoder = CameraEncoder(space, s.resnet, s.backbone) if has_camera_encoder else Encoder(space, s.encoder)
    return encoder.requires_grad_(False) if s.encoder_lr == 0 else encoder
