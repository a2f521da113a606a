"""Soft actor-critic (Haarnoja et al., 2018), with LayerNorm critics. With a dataset it is RLPD (Ball et al., 2023)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import gymnasium as gym
import torch
from torch import Tensor, nn

from hotloop.agents import flash_sac
from hotloop.agents.advice import require_actions
from hotloop.agents.normalization import pooled_keys
from hotloop.agents.off_policy import SoftActorCritic, off_policy_defaults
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
from hotloop.errors import SettingError
from hotloop.losses import td_loss, td_target
from hotloop.nets.distributions import SquashedGaussian, bounded_action_size
from hotloop.nets.encoders import Encoder, EncoderFactory, has_image
from hotloop.nets.frames import empty_stacks, join_frames, push_frame, shift_images
from hotloop.nets.mlp import MLP, CustomEnsemble, CustomHead, EnsembleMLP, HeadFactory
from hotloop.nets.modes import eval_mode
from hotloop.nets.normalizers import ObservationNormalizer
from hotloop.optim import linear, polyak_update, updates_due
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
    WholeNumber,
    Widths,
    fill_defaults,
    suggesting_names,
)
from hotloop.spaces.structure import example_of, stacked_space
from hotloop.system.ranks import share_among
from hotloop.trees import Tree

VECTOR_DEFAULTS: dict[str, Any] = {"lr": 2e-3, "batch_size": 128, "capacity": 1_000_000}
IMAGE_DEFAULTS: dict[str, Any] = {"lr": 2.5e-4, "batch_size": 64, "capacity": 100_000}


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class SAC(Settings):
    """Soft actor-critic for bounded Box actions. A setting left at None is chosen to suit the task."""

    lr: Rate | None = None
    """Adam's learning rate at the start. By default 2e-3, or 2.5e-4 with images. A function of the run's progress, from
    0 to 1, gives a schedule."""
    lr_decay: bool = True
    """Lower the learning rate to 0 over the last quarter of the run. FlashSAC instead halves it along a cosine."""
    gamma: Fraction = 0.99
    """The discount per step."""
    hidden: Widths = (256, 256)
    """Layer widths of the actor and of each critic, after the encoder. FlashSAC has one residual block for each."""
    layer_norm: bool = True
    """Put LayerNorm in each hidden layer, which keeps Q-values from diverging."""
    batch_size: Count | None = None
    """Transitions per update. By default 128, or 64 with images, and more with over 16 environments."""
    capacity: Count | None = None
    """Transitions that the replay holds. By default a million, or 100,000 with images, and at least 100 for each
    environment."""
    learning_starts: WholeNumber = DefaultCount(5_000)
    """Steps before the first update, until which actions are random. The default grows with more than 16
    environments."""
    updates_per_step: Positive = DefaultNumber(1.0)
    """Updates of the critics for each transition that is collected. The default falls with more than 16
    environments."""
    actor_interval: Count = 2
    """Updates of the critics for each update of the actor and the temperature."""
    critics: Count = 2
    """The number of critics. With more than two, the target takes the lower of two random ones, and the actor maximises
    the mean of all. FlashSAC always takes the lowest."""
    target_tau: Fraction = 0.02
    """The share of the way that the target critics move towards the critics after each update."""
    initial_temperature: Positive = 1.0
    """The weight of the entropy bonus at the start. It is then tuned to reach target_entropy."""
    target_entropy: float = -0.5
    """The entropy that the policy is steered to, for each dimension of the action."""
    n_step: Count = 1
    """How many rewards are summed before bootstrapping."""
    prioritized: bool = False
    """Use prioritised replay, which draws transitions with a large TD error more often."""
    alpha: NonNegative = 0.6
    """Prioritised replay's exponent on the TD errors. 0 draws uniformly."""
    beta_start: Fraction = 0.4
    """Prioritised replay's exponent on the importance weights at the start. It rises to 1 over the run."""
    dataset_share: Fraction = 0.5
    """The share of each batch that comes from the dataset, if there is one."""
    hindsight: bool | Hindsight = False
    """Relabel goals by hindsight experience replay: True, or an `hl.Hindsight`. The observations need the keys
    achieved_goal and desired_goal."""
    normalize_observations: bool = True
    """Standardise vector observations by running statistics. FlashSAC does so only for badly scaled features."""
    frame_stack: Count = 1
    """How many of the latest observations the networks read."""
    image_shift: WholeNumber = 4
    """Shift each image of a batch at random, by up to this many pixels."""
    encoder: EncoderFactory | None = None
    """Your own encoder: a function from the observation space to a module that gives `[batch, features]`. The critics
    train it."""
    actor_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces the actor's MLP."""
    critic_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces each critic's MLP. Its input is the
    features joined to the action."""
    recipe: Literal["plain", "flash"] = "plain"
    """Which networks and update to use: plain SAC's, or FlashSAC's. `hl.SAC.flash()` also sets FlashSAC's published
    values."""

    learning_only: ClassVar = ("lr", "hindsight")
    only_at_start: ClassVar = ("initial_temperature",)

    presets: ClassVar = ("flash",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recipe == "flash" and (self.actor_head or self.critic_head or len(set(self.hidden)) != 1):
            raise SettingError(
                "The flash recipe has networks of its own, with one block for each entry of hidden. "
                "Give hidden equal widths, such as (256, 256), and leave actor_head and critic_head out."
            )

    @classmethod
    def flash(cls, **changes: Any) -> "SAC":
        """FlashSAC (Kim et al., 2026) with its published settings, for a GPU and a massively parallel simulator.

        Args:
            **changes: Any settings of `hl.SAC`, which replace the preset's values.
        """
        return cls(**flash_sac.PUBLISHED | changes)

    def abilities(self, has_rewards: bool) -> Abilities:
        return Abilities(takes_dataset=True, relabels_goals=bool(self.hindsight))

    def resolved(self, spec: Spec) -> Any:
        return fill_defaults(self, {"lr": _defaults_of(spec)["lr"]})

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        if self.recipe == "flash":
            return flash_sac.defaults_for(num_envs, has_image(spec.observation_space))
        return off_policy_defaults(
            num_envs,
            batch_size=_defaults_of(spec)["batch_size"],
            updates_per_step=SAC.updates_per_step,
            learning_starts=SAC.learning_starts,
            capacity=_defaults_of(spec)["capacity"],
        )

    def frames_seen(self) -> int:
        return self.frame_stack

    def make_distribution(self, action_space: gym.Space) -> SquashedGaussian:
        """Make the policy's action distribution. A subclass may replace this.

        Args:
            action_space: The space of one environment's actions, in training units.

        Returns:
            Any module that has the `size`, `mode` and `sample` of `hotloop.nets.SquashedGaussian`.
        """
        return SquashedGaussian(action_space, flash_sac.LOG_STD_RANGE if self.recipe == "flash" else (-5.0, 2.0))

    def controller(self, spec: Spec) -> Controller:
        require_actions(spec, "SAC", gym.spaces.Box)
        return (flash_sac.FlashSACController if self.recipe == "flash" else SACController)(self, spec)

    def build(self, spec: Spec, run: Run) -> Agent:
        return (flash_sac.FlashSACAgent if self.recipe == "flash" else SACAgent)(self, spec, run)


def _defaults_of(spec: Spec) -> dict[str, Any]:
    return IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS


class SACController(Controller):
    """The actor and the critics read the same features. The carry is the stack of latest observations."""

    has_learned: Tensor

    def __init__(self, settings: SAC, spec: Spec) -> None:
        super().__init__()
        s, space = settings, spec.observation_space
        self.actions, self.frame_stack = bounded_action_size(spec.action_space, "SAC"), s.frame_stack
        self.example, self.distribution = example_of(space), s.make_distribution(spec.action_space)
        self.normalizer = ObservationNormalizer(
            space, vectors=s.normalize_observations, pooled=pooled_keys(s.hindsight)
        )
        self.encoder = Encoder(stacked_space(space, s.frame_stack), s.encoder)
        features, outputs = self.encoder.features, self.distribution.size
        self.actor = (
            MLP(features, s.hidden, outputs, layer_norm=s.layer_norm)
            if s.actor_head is None
            else CustomHead(s.actor_head, features, outputs, "actor_head")
        )
        self.critics = (
            EnsembleMLP(s.critics, features + self.actions, s.hidden, 1, layer_norm=s.layer_norm, norm_first=True)
            if s.critic_head is None
            else CustomEnsemble(s.critic_head, s.critics, features + self.actions, 1, "critic_head")
        )
        self.register_buffer("has_learned", torch.tensor(False))

    def initial_carry(self, n: int) -> Tree:
        return empty_stacks(self.example, n, self.frame_stack, self.has_learned.device)

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        carry = push_frame(carry, obs, first)
        features = self.encoder(self.inputs(obs if carry is None else carry))
        if not explore:
            return Decision(self.distribution.mode(self.actor(features)), carry)
        action, _ = self.sample(features, generator)
        random = torch.empty_like(action).uniform_(-1, 1, generator=generator)
        return Decision(torch.where(self.has_learned, action, random), carry)

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        """The lowest critic's value of the greedy action. It includes the entropy's bonus for the later steps."""
        features = self._features(obs, carry, first)
        return q_values(self.critics, features, self.distribution.mode(self.actor(features))).amin(0)

    def action_values(
        self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None, action: Tree = None
    ) -> Tensor:
        features = self._features(obs, carry, first)
        return q_values(self.critics, features, action).amin(0)

    def inputs(self, obs: Tree) -> Tree:
        """What the encoder reads, from observations or from stacks of them."""
        return self.normalizer(obs) if self.frame_stack == 1 else join_frames(self.normalizer(obs))

    def sample(self, features: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Actions [rows, actions], through which gradients flow, and their log-densities [rows]."""
        noise = torch.randn(len(features), self.actions, device=features.device, generator=generator)
        return self.distribution.sample(self.actor(features), noise)

    def _features(self, obs: Tree, carry: Tree, first: Tensor) -> Tensor:
        return self.encoder(self.inputs(obs if carry is None else push_frame(carry, obs, first)))


def q_values(critics: nn.Module, features: Tensor, action: Tensor) -> Tensor:
    """[critics, rows]."""
    return critics(torch.cat([features, action], 1)).squeeze(2)


class SACAgent(SoftActorCritic):
    """The agent that `hl.SAC` builds with the plain recipe.

    A subclass may replace `actor_loss`, `critic_loss`, `q_target`, `draw`, `shape_reward`, `add_networks`,
    `actor_parameters` or `make_optimizer`.

    Args:
        settings: The `hl.SAC` that builds this agent. `self.settings` holds it with every default filled in.
        spec: The observation and action spaces of one environment, in training units.
        run: The device, the number of environments, the seed and the dataset of this run.
    """

    controller: SACController

    def __init__(self, settings: SAC, spec: Spec, run: Run) -> None:
        super().__init__()
        if settings.recipe == "flash":
            raise SettingError("The flash recipe has an agent of its own. Subclass FlashSACAgent, not SACAgent.")
        self.settings = s = settings_for_run(settings, spec, run)
        self.device, self.controller = run.device, s.controller(spec)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(s.initial_temperature)))
        self._prepare_to_learn(spec, run)
        if (dataset := self.replay.dataset) is not None:
            share_among(run.ranks, self.controller)
            self.controller.normalizer.update(dataset.fields.tensors["obs"], dataset.lanes.flags != 0)

    def observe(self, step: Step) -> None:
        self.replay.observe(step._replace(reward=self.reward_to_learn(step)))
        # Statistics that came with trained weights wait for this run's first update.
        may_move = ~self.controller.has_learned | (self.critic_optimizer.steps > 0)
        self.controller.normalizer.update(step.obs, step.valid & may_move)

    def interrupt(self) -> None:
        self.replay.interrupt()

    def anneal(self, clock: Clock) -> None:
        s = self.settings
        into_decay = max(0, clock.previous - clock.total * 3 / 4) if s.lr_decay else 0
        for optimizer in (self.actor_optimizer, self.critic_optimizer):
            optimizer.lr.fill_(linear(optimizer.first_lr, 0, clock.total / 4, into_decay))
        if s.prioritized:
            self.replay.current_beta.fill_(linear(s.beta_start, 1, clock.total, clock.steps))

    def due(self, clock: Clock) -> Iterator[Work]:
        s = self.settings
        for number in updates_due(clock, s.learning_starts, s.updates_per_step):
            yield from self.replay.before_update(s.batch_size)
            yield self.update if number % s.actor_interval == 0 else self.update_critics

    def update(self) -> Metrics:
        features, metrics = self._train_critics(self.draw())
        action, log_prob = self.controller.sample(features, self.rng.generator)
        actor_losses = checked_result(self.actor_loss(features, action, log_prob), log_prob.shape, "actor_loss")
        actor_loss, entropy = actor_losses.mean(), -log_prob.detach().mean()
        wanted_entropy = self.settings.target_entropy * action.shape[1]
        self.actor_optimizer.minimize(actor_loss + self.log_temperature * (entropy - wanted_entropy))
        self.controller.has_learned.fill_(True)
        return metrics | {"actor_loss": actor_loss.detach(), "entropy": entropy}

    def update_critics(self) -> Metrics:
        return self._train_critics(self.draw())[1]

    def draw(self) -> Transitions:
        """Draw the batch of an update. Its observations are standardised and shifted, as the encoder reads them."""
        batch, pixels = self.replay.draw(self.settings.batch_size), self.settings.image_shift
        obs, next_obs = (
            shift_images(self.controller.inputs(x), pixels, self.rng.generator) for x in (batch.obs, batch.next_obs)
        )
        return batch._replace(obs=obs, next_obs=next_obs)

    @torch.no_grad()
    def q_target(self, batch: Transitions) -> Tensor:
        """Compute the soft Bellman target (Haarnoja et al., 2018, equations 3 and 6).

        Args:
            batch: The transitions that `draw` gave.

        Returns:
            The targets, `[rows]`.
        """
        controller, generator = self.controller, self.rng.generator
        with eval_mode(controller):
            action, log_prob = controller.sample(controller.encoder(batch.next_obs), generator)
        q = q_values(self.target_critics, self.target_encoder(batch.next_obs), action)
        if len(q) > 2:  # REDQ (Chen et al., 2021): the minimum over all of them would be far too low
            q = q[torch.rand(len(q), device=q.device, generator=generator).argsort()[:2]]
        return td_target(batch.reward, batch.discount, q.amin(0) - self.log_temperature.exp() * log_prob)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Compute the critics' loss for each row, before the importance weights.

        Args:
            q: Each critic's value of the action that was taken, `[critics, rows]`.
            target: What `q_target` gave, `[rows]`.

        Returns:
            The losses, `[rows]`.
        """
        return td_loss(q, target).mean(0)

    def actor_loss(self, features: Tensor, action: Tensor, log_prob: Tensor) -> Tensor:
        """Compute the actor's loss for each row (Haarnoja et al., 2018, equation 9).

        Args:
            features: The encoded observations, `[rows, features]`. No gradient flows back through them.
            action: The actions that the actor has just drawn, `[rows, actions]`, with their gradient.
            log_prob: The log-densities of those actions, `[rows]`.

        Returns:
            The losses, `[rows]`.
        """
        with eval_mode(self.controller.critics):
            q = q_values(self.controller.critics, features, action)
        return self.log_temperature.detach().exp() * log_prob - (q.mean(0) if len(q) > 2 else q.amin(0))

    def _train_critics(self, batch: Transitions) -> tuple[Tensor, Metrics]:
        """Also gives the batch's features, which the actor reads but does not train."""
        controller, tau, target = self.controller, self.settings.target_tau, self.q_target(batch).detach()
        features = controller.encoder(batch.obs)
        q = q_values(controller.critics, features, batch.action)
        loss = checked_result(self.critic_loss(q, target), target.shape, "critic_loss").dot(batch.weights) / len(target)
        self.critic_optimizer.minimize(loss)
        if self.settings.prioritized:
            self.replay.write_back(batch.indices, (q.detach() - target).abs().mean(0))
        polyak_update(self.target_critics, controller.critics, tau)
        polyak_update(self.target_encoder, controller.encoder, tau)
        return features.detach(), {"critic_loss": loss.detach(), "q_mean": q.detach().mean()}
