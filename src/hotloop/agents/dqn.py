"""Deep Q-learning: double, dueling, n-step, prioritized and distributional, each switchable."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Discrete
from torch import Tensor
from torch.nn import functional

from hotloop.agents.scaling import off_policy_defaults
from hotloop.contract import Agent, Clock, Controller, Decision, Metrics, Run, Spec, Step, Work
from hotloop.errors import SpaceError, warn
from hotloop.module import Module
from hotloop.nets.distributions import only_legal
from hotloop.nets.encoders import Encoder, EncoderFactory, has_image
from hotloop.nets.mlp import MLP
from hotloop.replay.transitions import TransitionReplay, Transitions
from hotloop.runtime import Adam, derive_seed, follow, frozen_copy, linear, updates_due
from hotloop.runtime import settings as check
from hotloop.runtime.cuda_graphs import concurrently
from hotloop.spaces.structure import example_of, is_image, stacked_space
from hotloop.trees import Tree, tree_map

VECTOR_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "batch_size": 128, "hidden": (128, 128)}
IMAGE_DEFAULTS: dict[str, Any] = {"lr": 2.5e-4, "batch_size": 32, "hidden": ()}
DIVERGED = 10  # times the largest value that the rewards allow


@check.suggesting_names
@dataclass(frozen=True, kw_only=True)
class DQN:
    """Deep Q-learning for Discrete actions. A setting left at None is chosen to suit the observations."""

    lr: float | None = None
    """Adam's rate at the start: 1e-3, or 2.5e-4 with images."""
    lr_decay: bool = True
    """Lower the rate linearly to 0 over the run."""
    gamma: float = 0.99
    """The discount per step."""
    batch_size: int | None = None
    """Transitions per update: 128, or 32 with images. It grows with many environments."""
    hidden: tuple[int, ...] | None = None
    """Layer widths after the encoder: (128, 128), or none with images."""
    layer_norm: bool = True
    """Normalise each hidden layer, which keeps Q-values from running away."""
    capacity: int = check.DefaultCount(100_000)
    """Transitions that the replay holds. It grows with many environments."""
    learning_starts: int = check.DefaultCount(1_000)
    """Steps before the first update. It grows with many environments."""
    updates_per_step: float = check.DefaultNumber(0.25)
    """Updates per transition. It falls with many environments."""
    target_interval: int = 100
    """Updates between copies to the target network."""
    n_step: int = 5
    """Rewards summed before bootstrapping."""
    double: bool = True
    """Choose the next action with the online network."""
    dueling: bool = True
    """Predict a state value and advantages."""
    prioritized: bool = True
    """Sample in proportion to the TD error."""
    alpha: float = 0.6
    """The exponent of priorities."""
    beta_start: float = 0.4
    """The exponent of importance weights, which rises to 1 over the run."""
    epsilon_start: float = 1.0
    """The share of random actions at the start."""
    epsilon_end: float = 0.05
    """The share of random actions in the end."""
    epsilon_fraction: float = 0.2
    """The part of the run over which that share falls."""
    huber_delta: float | None = None
    """Where the loss turns from squared to linear. None keeps it squared."""
    max_grad_norm: float | None = 10.0
    """The limit on the gradient's norm."""
    reward_scale: float = 1.0
    """Multiplies rewards for learning. Returns and values are still reported unscaled."""
    quantiles: int | None = None
    """Learn this many quantiles of the return instead of its mean."""
    frame_stack: int | None = None
    """Observations that the network sees at once: 1, or 4 for a lone greyscale image."""
    encoder: EncoderFactory | None = None
    """A function from the observation space to a module that gives [batch, features]."""

    default_num_envs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check.require_positive(updates_per_step=self.updates_per_step, reward_scale=self.reward_scale)
        check.require_positive(**check.given(huber_delta=self.huber_delta, max_grad_norm=self.max_grad_norm))
        check.require_number(0, alpha=self.alpha, **check.given(lr=self.lr))
        check.require_number(0, 1, gamma=self.gamma, beta_start=self.beta_start, epsilon_end=self.epsilon_end)
        check.require_number(0, 1, epsilon_start=self.epsilon_start, epsilon_fraction=self.epsilon_fraction)
        check.require_count(0, learning_starts=self.learning_starts)
        check.require_count(1, capacity=self.capacity, target_interval=self.target_interval, n_step=self.n_step)
        check.require_count(1, **check.given(batch_size=self.batch_size, frame_stack=self.frame_stack))
        check.require_count(1, **check.given(quantiles=self.quantiles))
        check.require_flag(lr_decay=self.lr_decay, layer_norm=self.layer_norm, double=self.double)
        check.require_flag(dueling=self.dueling, prioritized=self.prioritized)
        check.require_widths(**check.given(hidden=self.hidden))

    def resolved(self, spec: Spec) -> Any:
        space = spec.observation_space
        greyscale = is_image(space) and (space.shape or ())[0] == 1
        defaults = IMAGE_DEFAULTS if has_image(space) else VECTOR_DEFAULTS
        return check.fill_defaults(self, defaults | {"frame_stack": 4 if greyscale else 1})

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        return off_policy_defaults(
            num_envs,
            batch_size=(IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS)["batch_size"],
            updates_per_step=DQN.updates_per_step,
            learning_starts=DQN.learning_starts,
            capacity=DQN.capacity,
        )

    def controller(self, spec: Spec) -> "DQNController":
        return DQNController(self, spec)

    def build(self, spec: Spec, run: Run) -> "DQNAgent":
        return DQNAgent(self, spec, run)


class QNetwork(Module):
    """Gives [batch, actions], or [batch, actions, quantiles]."""

    def __init__(self, settings: DQN, spec: Spec) -> None:
        super().__init__()
        if not isinstance(spec.action_space, Discrete):
            raise SpaceError(
                f"DQN needs Discrete actions, but these are {type(spec.action_space).__name__}. "
                "Use PPO, or discretise them with a wrapper."
            )
        settings = settings.resolved(spec)
        assert settings.hidden is not None and settings.frame_stack is not None
        self.actions, self.dueling, self.quantiles = int(spec.action_space.n), settings.dueling, settings.quantiles
        self.is_stacked = settings.frame_stack > 1
        self.encoder = Encoder(stacked_space(spec.observation_space, settings.frame_stack), settings.encoder)
        outputs = (self.actions + self.dueling) * (self.quantiles or 1)
        self.head = MLP(self.encoder.features, settings.hidden, outputs, layer_norm=settings.layer_norm)

    def forward(self, obs: Tree) -> Tensor:
        if self.is_stacked:
            obs = tree_map(lambda x: x.flatten(1, 2) if x.dim() > 2 else x, obs)
        q = self.head(self.encoder(obs))
        if self.quantiles:
            q = q.unflatten(1, (-1, self.quantiles))
        if self.dueling:
            value, advantage = q.split_with_sizes([1, self.actions], 1)
            q = advantage + (value - advantage.mean(1, keepdim=True))
        return q

    def expected(self, q: Tensor) -> Tensor:
        return q.mean(-1) if self.quantiles else q


class DQNController(Controller):
    """Epsilon-greedy among the legal actions. The carry is the stack of latest observations."""

    epsilon: Tensor

    def __init__(self, settings: DQN, spec: Spec) -> None:
        super().__init__()
        self.network = QNetwork(settings, spec)
        self.frame_stack, self.reward_scale = settings.resolved(spec).frame_stack, settings.reward_scale
        self.example = example_of(spec.observation_space)
        self.register_buffer("epsilon", torch.tensor(float(settings.epsilon_start)))

    def initial_carry(self, n: int) -> Tree:
        if self.frame_stack == 1:
            return None
        return tree_map(lambda x: self.epsilon.new_zeros(n, self.frame_stack, *x.shape, dtype=x.dtype), self.example)

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        scores, carry = self._scores(obs, carry, first)
        if explore:
            (rows, actions), device = scores.shape, scores.device
            at_random = torch.rand(rows, 1, device=device, generator=generator) < self.epsilon
            scores = torch.where(at_random, torch.rand(rows, actions, device=device, generator=generator), scores)
        return Decision(only_legal(scores, legal).argmax(1), carry)

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        return only_legal(self._scores(obs, carry, first)[0], legal).amax(1) / self.reward_scale

    def _scores(self, obs: Tree, carry: Tree, first: Tensor) -> tuple[Tensor, Tree]:
        def push(stack: Tensor, frame: Tensor) -> Tensor:
            moved = torch.cat([stack[:, 1:], frame[:, None]], 1)
            return torch.where(first.view(-1, *[1] * frame.dim()), frame[:, None], moved)

        if carry is not None:
            obs = carry = tree_map(push, carry, obs)
        network = self.network
        return network.expected(network(obs)), carry


def td_loss(errors: Tensor, huber_delta: float | None) -> Tensor:
    if huber_delta is None:
        return errors * errors
    return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=huber_delta)


def quantile_loss(predicted: Tensor, target: Tensor, huber_delta: float) -> Tensor:
    """Each row's quantile regression loss, for [batch, quantiles] and [batch, samples]."""
    count = predicted.shape[1]
    levels = (torch.arange(count, device=predicted.device)[:, None] + 0.5) / count
    errors = target[:, None, :] - predicted[:, :, None]
    slopes = torch.where(errors < 0, 1 - levels, levels)
    return (slopes * td_loss(errors, huber_delta)).mean((1, 2)) * (count / huber_delta)


class DQNAgent(Agent):
    controller: DQNController
    off_policy = True

    def __init__(self, settings: DQN, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings = settings = settings.resolved(spec)
        self.device = run.device
        self.controller = settings.controller(spec).to(run.device)
        self.target = frozen_copy(self.controller.network)
        assert settings.lr is not None and settings.frame_stack is not None
        self.optimizer = Adam(self.controller.parameters(), settings.lr, max_grad_norm=settings.max_grad_norm)
        self.replay = TransitionReplay(
            settings.capacity,
            spec.observation_space,
            spec.action_space,
            num_envs=run.num_envs,
            n_step=settings.n_step,
            gamma=settings.gamma,
            frame_stack=settings.frame_stack,
            prioritized=settings.prioritized,
            masked=spec.masked,
            alpha=settings.alpha,
            beta_start=settings.beta_start,
            device=run.device,
            seed=derive_seed(run.seed, "replay"),
        )
        self._warned_of_divergence = False

    def observe(self, step: Step) -> None:
        self.replay.store(*step[:-1])

    def interrupt(self) -> None:
        self.replay.interrupt()

    def anneal(self, clock: Clock) -> None:
        s = self.settings
        epsilon = linear(s.epsilon_start, s.epsilon_end, s.epsilon_fraction * clock.total, clock.steps)
        self.controller.epsilon.fill_(epsilon)
        if updates_due(clock, s.learning_starts, s.updates_per_step):
            self.optimizer.lr.fill_(linear(s.lr, 0, clock.total, clock.previous) if s.lr_decay else s.lr)
            if s.prioritized:
                self.replay.current_beta.fill_(linear(s.beta_start, 1, clock.total, clock.steps))

    def due(self, clock: Clock) -> Iterator[Work]:
        for number in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            yield self.update
            if (number + 1) % self.settings.target_interval == 0:
                yield self.sync_target

    def loss(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Each row's loss, before the importance weights."""
        if self.settings.quantiles:
            return quantile_loss(predicted, target, self.settings.huber_delta or 1.0)
        return td_loss(predicted - target, self.settings.huber_delta)

    def update(self) -> Metrics:
        network, replay = self.controller.network, self.replay
        batch = replay.draw(self.settings.batch_size)
        predicted, target = self._predicted_and_target(batch)
        loss = self.loss(predicted, target).dot(batch.weights) / len(predicted)

        def review() -> Metrics:
            q = network.expected(predicted.detach())
            replay.write_back(batch.indices, q - network.expected(target))
            return {"q_mean": q.mean(), "q_largest": q.abs().max()}

        grad_norm, statistics = concurrently(self.device, lambda: self.optimizer.minimize(loss), review)
        return {"loss": loss.detach(), "grad_norm": grad_norm, **statistics}

    def sync_target(self) -> None:
        follow(self.target, self.controller.network)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        s = self.settings
        q = {name: metrics[name] / s.reward_scale for name in ("q_mean", "q_largest") if name in metrics}
        if q and s.gamma < 1 and not self._warned_of_divergence:
            possible = max(1 / s.reward_scale, float(self.replay.lanes.rewards.abs().max())) / (1 - s.gamma)
            if q["q_largest"] > DIVERGED * possible:
                self._warned_of_divergence = True
                warn(
                    f"Q-values are diverging: they reach {q['q_largest']:.3g}, where the rewards allow {possible:.3g}. "
                    "Lower lr or gamma, raise target_interval, and keep double and layer_norm on."
                )
        schedules = {"epsilon": float(self.controller.epsilon), "lr": float(self.optimizer.lr)}
        return q | schedules | ({"beta": self.replay.beta} if s.prioritized else {})

    def _predicted_and_target(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        network, s = self.controller.network, self.settings

        def best(q: Tensor) -> Tensor:
            return only_legal(network.expected(q), batch.next_legal).argmax(1)

        @torch.no_grad()
        def online_choice() -> Tensor | None:
            return best(network(batch.next_obs)) if s.double else None

        predicted, next_q, choice = concurrently(
            self.device,
            lambda: _of_action(network(batch.obs), batch.action),
            lambda: self.target(batch.next_obs),
            online_choice,
        )
        next_value = _of_action(next_q, best(next_q) if choice is None else choice)
        reward = batch.reward if s.reward_scale == 1 else batch.reward * s.reward_scale
        reward, discount = (reward[:, None], batch.discount[:, None]) if s.quantiles else (reward, batch.discount)
        # A terminal observation may hold anything, and 0 times NaN is NaN.
        return predicted, torch.where(discount > 0, torch.addcmul(reward, discount, next_value), reward)


def _of_action(q: Tensor, action: Tensor) -> Tensor:
    index = action[:, None] if q.dim() == 2 else action[:, None, None].expand(-1, 1, q.shape[2])
    return q.gather(1, index).squeeze(1)
