"""Deep Q-learning (Mnih et al., 2015): double, dueling, n-step, prioritized and distributional, each switchable.

On a dataset alone it adds the penalty of conservative Q-learning (Kumar et al., 2020).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from hotloop.agents.advice import require_actions
from hotloop.agents.common import anneal_lr, checked_optimizer, default_frame_stack
from hotloop.agents.normalization import NormalizerUpdater, pooled_keys
from hotloop.agents.off_policy import off_policy_defaults, transition_replay
from hotloop.contract import (
    Abilities,
    Agent,
    Clock,
    Controller,
    Decision,
    Metrics,
    Run,
    Settings,
    Spec,
    Step,
    Work,
    checked_result,
    settings_for_run,
)
from hotloop.docstrings import explaining_fields
from hotloop.errors import SettingError, warn
from hotloop.graphs.cuda import concurrently
from hotloop.losses import conservative_penalty, quantile_loss, td_loss, td_target
from hotloop.module import Module
from hotloop.nets.distributions import only_legal
from hotloop.nets.encoders import Encoder, EncoderFactory, has_image
from hotloop.nets.frames import empty_stacks, join_frames, push_frame
from hotloop.nets.mlp import MLP, CustomHead, HeadFactory
from hotloop.nets.modes import eval_mode
from hotloop.nets.normalizers import FeatureMoments, ObservationNormalizer, SparingMoments
from hotloop.optim import Adam, Optimizer, frozen_copy, linear, polyak_update, updates_due
from hotloop.optim.schedules import first_value, value_at
from hotloop.replay.hindsight import Hindsight
from hotloop.replay.transitions import Transitions
from hotloop.settings import (
    Count,
    DefaultCount,
    DefaultNumber,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Schedule,
    WholeNumber,
    Widths,
    fill_defaults,
    suggesting_names,
)
from hotloop.spaces.structure import category_counts, example_of, stacked_space
from hotloop.trees import Tree

VECTOR_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "batch_size": 128, "hidden": (128, 128)}
IMAGE_DEFAULTS: dict[str, Any] = {"lr": 2.5e-4, "batch_size": 32, "hidden": ()}
DIVERGED = 10  # times the largest value that the rewards allow


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class DQN(Settings):
    """Deep Q-learning for Discrete actions. A setting left at None is chosen to suit the observations."""

    lr: Rate | None = None
    """Adam's learning rate at the start. By default 1e-3, or 2.5e-4 with images. A function of the run's progress, from
    0 to 1, gives a schedule."""
    lr_decay: bool = True
    """Lower the learning rate linearly to 0 over pretraining, and again over the run."""
    gamma: Fraction = 0.99
    """The discount per step."""
    batch_size: Count | None = None
    """Transitions per update. By default 128, or 32 with images, and more with over 16 environments."""
    hidden: Widths | None = None
    """Layer widths after the encoder. By default (128, 128), or no layers with images."""
    layer_norm: bool = True
    """Put LayerNorm in each hidden layer, which keeps Q-values from diverging."""
    capacity: Count = DefaultCount(100_000)
    """Transitions that the replay holds. The default grows with more than 16 environments."""
    learning_starts: WholeNumber = DefaultCount(1_000)
    """Steps before the first update. The default grows with more than 16 environments."""
    updates_per_step: Positive = DefaultNumber(0.25)
    """Updates for each transition that is collected, which may be a fraction. The default falls with more than 16
    environments."""
    target_interval: Count = 100
    """Updates between two copies of the network to the target network."""
    n_step: Count = DefaultCount(5)
    """How many rewards are summed before bootstrapping. With hindsight the default is 1."""
    double: bool = True
    """Use double Q-learning: the online network chooses the next action, and the target network values it."""
    dueling: bool = True
    """Use the duelling architecture, which predicts a state value and each action's advantage."""
    prioritized: bool = True
    """Use prioritised replay, which draws transitions with a large TD error more often."""
    alpha: NonNegative = 0.6
    """Prioritised replay's exponent on the TD errors. 0 draws uniformly."""
    beta_start: Fraction = 0.4
    """Prioritised replay's exponent on the importance weights at the start. It rises to 1 over the run."""
    epsilon_start: Fraction = 1.0
    """The probability of a random action at the start of the run."""
    epsilon_end: Fraction = 0.05
    """The probability of a random action once exploration has finished falling."""
    epsilon_fraction: Fraction = 0.2
    """The share of the run over which epsilon falls from epsilon_start to epsilon_end."""
    epsilon: Schedule | None = None
    """A function from the run's progress, from 0 to 1, to the probability of a random action. It replaces
    epsilon_start, epsilon_end and epsilon_fraction."""
    huber_delta: Positive | None = None
    """The TD error at which the loss turns from squared to linear. None keeps it squared, or means 1 with quantiles."""
    max_grad_norm: Positive | None = 10.0
    """The gradient is scaled down if its norm is above this. None sets no limit."""
    reward_scale: Positive = 1.0
    """Multiplies rewards for learning. Returns and values are still reported unscaled."""
    reward_clip: Positive | None = None
    """Learn from rewards that are clipped to plus or minus this, before reward_scale. The log keeps the true ones."""
    quantiles: Count | None = None
    """Learn this many quantiles of the return, as in QR-DQN. None learns its mean."""
    normalize_observations: bool | None = None
    """Standardise vector observations. None standardises only badly scaled features, and none if you give an
    encoder."""
    frame_stack: Count | None = None
    """How many of the latest observations the network reads. By default 1, or 4 if the observation is one greyscale
    image."""
    dataset_share: Fraction = 0.5
    """The share of each online batch that comes from the dataset, if there is one."""
    cql_weight: NonNegative = 1.0
    """The weight of the conservative Q-learning (CQL) penalty in pretraining, which keeps the policy near the
    dataset's. 0 is plain Q-learning."""
    online_cql_weight: NonNegative = 0.0
    """The weight of the CQL penalty once the agent takes steps of its own."""
    hindsight: bool | Hindsight = False
    """Relabel goals by hindsight experience replay: True, or an `hl.Hindsight`. The observations need the keys
    achieved_goal and desired_goal."""
    encoder: EncoderFactory | None = None
    """Your own encoder: a function from the observation space to a module that gives `[batch, features]`."""
    head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces the MLP after the encoder."""

    pretrains_unasked: ClassVar = False
    learning_only: ClassVar = ("lr", "epsilon", "hindsight")
    units_of_weights: ClassVar = ("reward_scale",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hindsight and self.reward_clip:
            raise SettingError("reward_clip does not reach the rewards that hindsight computes. Clip in its reward=.")

    def abilities(self, has_rewards: bool) -> Abilities:
        return Abilities(takes_dataset=True, pretrains=True, relabels_goals=bool(self.hindsight))

    def resolved(self, spec: Spec) -> Any:
        frames, n_step = default_frame_stack(spec.observation_space), 1 if self.hindsight else int(DQN.n_step)
        return fill_defaults(self, _defaults_of(spec) | {"frame_stack": frames, "n_step": n_step})

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        return off_policy_defaults(
            num_envs,
            batch_size=_defaults_of(spec)["batch_size"],
            updates_per_step=DQN.updates_per_step,
            learning_starts=DQN.learning_starts,
            capacity=DQN.capacity,
        )

    def frames_seen(self) -> int:
        return self.frame_stack or 1

    def controller(self, spec: Spec) -> "DQNController":
        return DQNController(self, spec)

    def build(self, spec: Spec, run: Run) -> "DQNAgent":
        return DQNAgent(self, spec, run)


def _defaults_of(spec: Spec) -> dict[str, Any]:
    return IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS


class QNetwork(Module):
    """Gives [batch, actions], or [batch, actions, quantiles]. The dueling form is that of Wang et al., 2016."""

    def __init__(self, settings: DQN, spec: Spec) -> None:
        super().__init__()
        require_actions(spec, "DQN", Discrete)
        s = settings.resolved(spec)
        self.actions, self.dueling, self.quantiles = int(category_counts(spec.action_space)[0]), s.dueling, s.quantiles
        self.is_stacked = s.frame_stack > 1
        self.is_sparing = s.normalize_observations is None
        self.normalizer = ObservationNormalizer(
            spec.observation_space,
            vectors=s.encoder is None if self.is_sparing else s.normalize_observations,
            moments=SparingMoments if self.is_sparing else FeatureMoments,
            pooled=pooled_keys(s.hindsight),
        )
        self.encoder = Encoder(stacked_space(spec.observation_space, s.frame_stack), s.encoder)
        features, outputs = self.encoder.features, (self.actions + self.dueling) * (self.quantiles or 1)
        self.head = (
            MLP(features, s.hidden, outputs, layer_norm=s.layer_norm)
            if s.head is None
            else CustomHead(s.head, features, outputs, "head")
        )

    def forward(self, obs: Tree) -> Tensor:
        obs = self.normalizer(obs)
        q = self.head(self.encoder(join_frames(obs) if self.is_stacked else obs))
        if self.quantiles:
            q = q.unflatten(1, (-1, self.quantiles))
        if self.dueling:
            value, advantage = q.split_with_sizes([1, self.actions], 1)
            q = advantage + (value - advantage.mean(1, keepdim=True))
        return q

    def expected(self, q: Tensor) -> Tensor:
        return q.mean(-1) if self.quantiles else q

    def make_target(self) -> "QNetwork":
        """A frozen copy that reads this network's normaliser, and so saves none of its own."""
        target = frozen_copy(self)
        del target.normalizer
        vars(target)["normalizer"] = self.normalizer
        return target

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Format 1 had no normaliser. Its networks get one that changes nothing, and never measures."""
        if self.is_sparing and "normalizer" in self._modules:
            for name, part in self.normalizer.named_modules(prefix=f"{prefix}normalizer"):
                if isinstance(part, SparingMoments) and f"{name}.count" not in state:
                    state |= SparingMoments(tuple(part.mean.shape)).state_dict(prefix=f"{name}.")
                    state[f"{name}.in_format_1"] = torch.tensor(True)


class DQNController(Controller):
    """DQN's controller, which is epsilon-greedy among the legal actions. Its carry is the stack of frames.

    Args:
        settings: The `hl.DQN` that describes the network.
        spec: The observation and action spaces of one environment, in training units.
    """

    epsilon: Tensor

    def __init__(self, settings: DQN, spec: Spec) -> None:
        super().__init__()
        self.network = QNetwork(settings, spec)
        self.frame_stack, self.reward_scale = settings.resolved(spec).frame_stack, settings.reward_scale
        self.example = example_of(spec.observation_space)
        self.register_buffer("epsilon", torch.tensor(float(settings.epsilon_start)))

    def initial_carry(self, n: int) -> Tree:
        return empty_stacks(self.example, n, self.frame_stack, self.epsilon.device)

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        q, carry = self._q_values(obs, carry, first)
        scores = self.explore(q, generator) if explore else q
        return Decision(only_legal(scores, legal).argmax(1), carry)

    def explore(self, q: Tensor, generator: torch.Generator) -> Tensor:
        """Add exploration to the Q-values. A subclass may replace this epsilon-greedy rule.

        Args:
            q: The Q-values, `[rows, actions]`.
            generator: The source of every random number.

        Returns:
            Scores `[rows, actions]`. In each row, the legal action with the highest score is played.
        """
        at_random = torch.rand(q.shape[0], 1, device=q.device, generator=generator) < self.epsilon
        return torch.where(at_random, torch.rand(q.shape, device=q.device, generator=generator), q)

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        return only_legal(self._q_values(obs, carry, first)[0], legal).amax(1) / self.reward_scale

    def action_values(
        self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None, action: Tree = None
    ) -> Tensor:
        q = self._q_values(obs, carry, first)[0] / self.reward_scale
        q = q if legal is None else torch.where(legal, q, -math.inf)
        return q if action is None else _of_action(q, action)

    def action_probabilities(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tree:
        if type(self).explore is not DQNController.explore:
            raise SettingError("This policy explores by a rule of its own. Define action_probabilities beside explore.")
        q = self.action_values(obs, carry, first, legal)
        allowed = torch.ones_like(q) if legal is None else legal.float()
        greedy = torch.zeros_like(q).scatter(1, q.argmax(1, keepdim=True), 1.0)
        return torch.lerp(greedy, allowed / allowed.sum(1, keepdim=True), self.epsilon.clamp(max=1))

    def _q_values(self, obs: Tree, carry: Tree, first: Tensor) -> tuple[Tensor, Tree]:
        if carry is not None:
            obs = carry = push_frame(carry, obs, first)
        return self.network.expected(self.network(obs)), carry


class DQNAgent(Agent):
    """The agent that `hl.DQN` builds.

    A subclass may replace `loss`, `q_target`, `draw`, `draw_offline`, `shape_reward`, `add_networks` or
    `make_optimizer`.

    Args:
        settings: The `hl.DQN` that builds this agent. `self.settings` holds it with every default filled in.
        spec: The observation and action spaces of one environment, in training units.
        run: The device, the number of environments, the seed and the dataset of this run.
    """

    controller: DQNController
    off_policy = True

    def __init__(self, settings: DQN, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings, self.device = settings_for_run(settings, spec, run), run.device
        self.controller = self.settings.controller(spec)
        self.add_networks(spec)
        self.to(run.device)
        self.target = self.controller.network.make_target()
        self.optimizer = checked_optimizer(self.make_optimizer())
        self.replay = transition_replay(self.settings, spec, _with_clipped_rewards(run, self.settings.reward_clip))
        normalizer = self.controller.network.normalizer
        self.normalizer_updater = NormalizerUpdater(normalizer, self.replay.online, self.replay.dataset)
        self._warned_of_divergence = False
        if self.settings.epsilon is not None:
            self.controller.epsilon.fill_(first_value("epsilon", self.settings.epsilon))

    def make_optimizer(self) -> Optimizer:
        """Make the optimiser for all the agent's parameters. Its first rate is where the schedule starts."""
        return Adam(self.named_parameters(), self.settings.lr, max_grad_norm=self.settings.max_grad_norm)

    def observe(self, step: Step) -> None:
        self.replay.observe(step._replace(reward=self.reward_to_learn(step, self.settings.reward_clip)))

    def interrupt(self) -> None:
        self.replay.interrupt()

    def anneal(self, clock: Clock) -> None:
        s = self.settings
        if s.epsilon is None:
            epsilon = linear(s.epsilon_start, s.epsilon_end, s.epsilon_fraction * clock.total, clock.steps)
        else:
            epsilon = value_at("epsilon", s.epsilon, clock.steps / clock.total)
        self.controller.epsilon.fill_(epsilon)
        if updates_due(clock, s.learning_starts, s.updates_per_step):
            anneal_lr(self.optimizer, clock, s.lr_decay)
            if s.prioritized:
                self.replay.current_beta.fill_(linear(s.beta_start, 1, clock.total, clock.steps))

    def due(self, clock: Clock) -> Iterator[Work]:
        for number in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            yield from self._work_of_update(number, offline=False)

    def anneal_offline(self, clock: Clock) -> None:
        anneal_lr(self.optimizer, clock, self.settings.lr_decay)

    def due_offline(self, clock: Clock) -> Iterator[Work]:
        return self._work_of_update(clock.previous, offline=True)

    def _work_of_update(self, number: int, offline: bool) -> Iterator[Work]:
        yield from self.normalizer_updater.before_update(number)
        yield from self.replay.before_update(self.settings.batch_size, offline=offline)
        yield self.update_offline if offline else self.update
        if (number + 1) % self.settings.target_interval == 0:
            yield self.sync_target

    def update(self) -> Metrics:
        return self._learn(self.draw(), self.settings.online_cql_weight)

    def update_offline(self) -> Metrics:
        return self._learn(self.draw_offline(), self.settings.cql_weight)

    def _learn(self, batch: Transitions, cql_weight: float) -> Metrics:
        network, penalties = self.controller.network, {}
        every_q, target = concurrently(self.device, lambda: network(batch.obs), lambda: self.q_target(batch).detach())
        predicted = _of_action(every_q, batch.action)
        losses = checked_result(self.loss(predicted, target), batch.weights.shape, "loss")
        if cql_weight:
            legal = self.replay.legal_actions(batch.indices)
            penalty = conservative_penalty(network.expected(every_q), batch.action, legal)
            losses, penalties = losses + cql_weight * penalty, {"cql_penalty": penalty.detach().mean()}
        loss = losses.dot(batch.weights) / len(predicted)

        def update_priorities() -> Metrics:
            q = network.expected(predicted.detach())
            self.replay.write_back(batch.indices, q - network.expected(target))
            return {"q_mean": q.mean(), "q_largest": q.abs().max()}

        grad_norm, statistics = concurrently(self.device, lambda: self.optimizer.minimize(loss), update_priorities)
        return {"loss": loss.detach(), "grad_norm": grad_norm, **statistics, **penalties}

    def draw(self) -> Transitions:
        """Draw the batch of an online update, from the replay and from any dataset."""
        return self.replay.draw(self.settings.batch_size)

    def draw_offline(self) -> Transitions:
        """Draw the batch of an update of pretraining, from the dataset alone."""
        return self.replay.draw_offline(self.settings.batch_size)

    @torch.no_grad()
    def q_target(self, batch: Transitions) -> Tensor:
        """Compute the n-step target. With `double`, the online network chooses the action (van Hasselt et al., 2016).

        Args:
            batch: The transitions that `draw` or `draw_offline` gave.

        Returns:
            The targets `[rows]`, or `[rows, quantiles]`, multiplied by `reward_scale`.
        """
        network, s = self.controller.network, self.settings
        with eval_mode(network):
            next_q = self.target(batch.next_obs)
            scores = network.expected(network(batch.next_obs) if s.double else next_q)
        next_value = _of_action(next_q, only_legal(scores, batch.next_legal).argmax(1))
        reward = batch.reward if s.reward_scale == 1 else batch.reward * s.reward_scale
        return td_target(reward, batch.discount, next_value)

    def loss(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Compute each row's loss, before the importance weights.

        Args:
            predicted: The Q-values of the actions that were taken: `[rows]`, or `[rows, quantiles]`.
            target: What `q_target` gave, in the same shape.

        Returns:
            The losses, `[rows]`.
        """
        if self.settings.quantiles:
            return quantile_loss(predicted, target, self.settings.huber_delta or 1.0)
        return td_loss(predicted, target, self.settings.huber_delta)

    def sync_target(self) -> None:
        polyak_update(self.target, self.controller.network)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        s = self.settings
        q = {name: metrics[name] / s.reward_scale for name in ("q_mean", "q_largest") if name in metrics}
        if q and s.gamma < 1 and not self._warned_of_divergence:
            possible = max(1 / s.reward_scale, self.replay.largest_reward()) / (1 - s.gamma)
            if q["q_largest"] > DIVERGED * possible:
                self._warned_of_divergence = True
                warn(
                    f"Q-values are diverging: they reach {q['q_largest']:.3g}, where the rewards allow {possible:.3g}. "
                    "Lower lr or gamma, raise target_interval, and keep double and layer_norm on."
                )
        self.replay.check_goal_rewards()
        schedules = {"epsilon": float(self.controller.epsilon), "lr": float(self.optimizer.lr)}
        return q | schedules | ({"beta": self.replay.beta} if s.prioritized else {})


def _with_clipped_rewards(run: Run, clip: float | None) -> Run:
    if clip is None or run.dataset is None or run.dataset.reward is None:
        return run
    return replace(run, dataset=run.dataset._replace(reward=run.dataset.reward.clamp(-clip, clip)))


def _of_action(q: Tensor, action: Tensor) -> Tensor:
    index = action[:, None] if q.dim() == 2 else action[:, None, None].expand(-1, 1, q.shape[2])
    return q.gather(1, index).squeeze(1)
