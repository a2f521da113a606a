"""Flow-map Q-guidance (Ziakas, Russo and Bose): imitate a dataset in one network pass, then follow the critic."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box
from torch import Tensor

from hotloop.agents.advice import require_actions
from hotloop.agents.off_policy import off_policy_defaults
from hotloop.agents.survey import Survey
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
    on_host,
    settings_for_run,
)
from hotloop.errors import SettingError, warn
from hotloop.flow import batches
from hotloop.flow.networks import Actor, Critics
from hotloop.flow.particles import Reward, differentiating, gradient
from hotloop.flow.search import BestOfN, FromNoise, Search
from hotloop.graphs.cuda import concurrently
from hotloop.losses import td_loss, td_target
from hotloop.nets.encoders import EncoderFactory, has_image
from hotloop.nets.mlp import HeadFactory
from hotloop.nets.modes import eval_mode
from hotloop.nets.normalizers import ObservationNormalizer, RunningMoments
from hotloop.optim import Adam, Optimizer, frozen_copy, linear, polyak_update, updates_due
from hotloop.replay.chunks import ChunkReplay
from hotloop.replay.windows import Chunks
from hotloop.settings import (
    Count,
    DefaultCount,
    DefaultNumber,
    Fraction,
    NonNegative,
    Positive,
    WholeNumber,
    Widths,
    fill_defaults,
    require_count,
    suggesting_names,
)
from hotloop.system.ranks import share_among
from hotloop.system.seeds import Rng, derive_seed
from hotloop.trees import Tree
from hotloop.values import soft_value

VECTOR_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "batch_size": 128}
IMAGE_DEFAULTS: dict[str, Any] = {"lr": 3e-4, "batch_size": 64}
PUBLISHED: dict[str, Any] = {
    **{"lr": 3e-4, "lr_decay": False, "batch_size": 256, "hidden": (512,) * 4, "time_features": 64, "chunk": 5},
    **{"target_candidates": 32, "trust_radius": 1.0, "anchor_tau": 0.0, "target_tau": 0.005, "reward_scale": 1.0},
    **{"capacity": 2_000_000, "learning_starts": 5_000, "normalize_observations": False, "gamma": 0.99},
    **{"normalize_gradient": "row", "updates_per_step": 1.0},
}
LONGEST_WARMUP, LONGEST_ANNEALING = 5_000, 50_000  # updates
_ONE_STEP = BestOfN(1)


@suggesting_names
@dataclass(frozen=True, kw_only=True)
class FMQ(Settings):
    """A flow-map policy for bounded Box actions. A setting left at None is chosen to suit the task and the data."""

    lr: NonNegative | None = None
    """Adam's rate at the start of each phase: 1e-3, or 3e-4 with images."""
    lr_decay: bool = True
    """Lower the rate linearly to 0 over each phase."""
    gamma: Fraction = 0.99
    """The discount per step."""
    batch_size: Count | None = None
    """Windows per update: 128, or 64 with images. It grows with many environments."""
    hidden: Widths = (128, 128)
    """Layer widths of the actor and of each critic, after their encoders."""
    time_features: WholeNumber = 0
    """Sines and cosines that stand for each time. 0 gives the actor the raw times."""
    chunk: Count = 1
    """Consecutive actions that the actor gives at once."""
    candidates: Count = 32
    """Actions among which the critics choose when acting."""
    target_candidates: Count | None = None
    """The same for the critics' target, where they are most of an update's cost: at most 4."""
    teacher: batches.Teacher = "eulerian"
    """What the jumps are distilled from."""
    critics: WholeNumber | None = None
    """How many critics: 2, or 0 without rewards. 0 is plain imitation."""
    target_tau: Fraction = 0.01
    """How far the target critics move towards the critics after each update."""
    soft_temperature: Positive | None = None
    """Bootstrap from the candidates' log-mean-exp value at this temperature, in reward units, not from the best."""
    keep_early_terminations: bool = True
    """Let the critics learn from windows that terminate before their last step."""
    trust_radius: NonNegative | None = None
    """How far an online target lies from the anchor's velocity: 3 from a frozen anchor, 0.3 from a moving one."""
    radius_caution: NonNegative = 0.3
    """Shrinks the radius where the critics disagree. 0 keeps it fixed."""
    anchor_tau: Fraction | None = None
    """How far the anchor follows the actor after each online update: 0 with a dataset, 0.01 without."""
    gradient_at_actor: bool = False
    """Take the critic's gradient at the actor's action, not at the anchor's."""
    normalize_gradient: batches.Normalization | None = None
    """Make that gradient's length 1 in each row, or on average over the batch. Row with chunks or a moving anchor."""
    diagonal_weight: NonNegative = 0.0
    """The weight of flow matching in online updates."""
    distillation_weight: NonNegative = 0.0
    """The weight of self-distillation in online updates."""
    reward_scale: Positive | None = None
    """Multiplies rewards for learning: 1 over their root mean square. Values are still reported unscaled."""
    normalize_observations: bool = True
    """Standardise vectors by the dataset, or without one, by the replay as it fills."""
    capacity: Count = DefaultCount(100_000)
    """Online transitions that the replay holds, beside the dataset. It grows with many environments."""
    learning_starts: WholeNumber | None = None
    """Steps before the first online update: 0 with a dataset, and otherwise 1,000 or 10 for each environment."""
    updates_per_step: Positive = DefaultNumber(1.0)
    """Online updates per transition. It falls with many environments."""
    encoder: EncoderFactory | None = None
    """A function from the observation space to a module that gives [batch, features]."""
    actor_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, in the place of the actor's MLP."""
    critic_head: HeadFactory | None = None
    """The same for each critic, which reads the features joined to the chunk."""

    @classmethod
    def published(cls, **changes: Any) -> "FMQ":
        """The settings of Ziakas, Russo and Bose, meant for a million updates in each phase on a GPU."""
        return cls(**PUBLISHED | changes)

    @classmethod
    def upgraded(cls, settings: dict[str, Any], version: int, has_dataset: bool) -> dict[str, Any]:
        """Format 1 left four settings at null. These are the values that it ran with, whatever today's defaults."""
        anchor_tau = settings["anchor_tau"] if settings["anchor_tau"] is not None else 0.0 if has_dataset else 0.01
        ran_with = {
            "learning_starts": 0 if has_dataset else 1_000,
            "anchor_tau": anchor_tau,
            "trust_radius": 0.3 if anchor_tau else 3.0,
            "normalize_gradient": "row" if anchor_tau or settings["chunk"] > 1 else "batch",
        }
        return settings | {name: value for name, value in ran_with.items() if settings[name] is None}

    def abilities(self, has_rewards: bool) -> Abilities:
        return Abilities(learns_online=has_rewards and self.critics != 0, takes_dataset=True, pretrains=True)

    def resolved(self, spec: Spec) -> Any:
        others = {"critics": 2 if spec.has_rewards else 0, "target_candidates": min(self.candidates, 4)}
        return fill_defaults(self, _defaults_of(spec) | others)

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        anchor_tau = 0.0 if has_dataset else 0.01
        anchor_moves = bool(anchor_tau if self.anchor_tau is None else self.anchor_tau)
        return off_policy_defaults(
            num_envs,
            batch_size=_defaults_of(spec)["batch_size"],
            updates_per_step=FMQ.updates_per_step,
            learning_starts=0 if has_dataset else 1_000,
            capacity=FMQ.capacity,
        ) | {
            "anchor_tau": anchor_tau,
            "trust_radius": 0.3 if anchor_moves else 3.0,
            "normalize_gradient": "row" if anchor_moves or self.chunk > 1 else "batch",
        }

    def controller(self, spec: Spec) -> "FMQController":
        require_actions(spec, "FMQ", Box)
        return FMQController(self, spec)

    def build(self, spec: Spec, run: Run) -> "FMQAgent":
        return FMQAgent(self, spec, run)


def _defaults_of(spec: Spec) -> dict[str, Any]:
    return IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS


class FMQController(Controller):
    """Searches for a chunk, and plays it open loop. The carry is that chunk, and how much of it is used."""

    reward_scale: Tensor
    pretrained: Tensor
    online: Tensor

    def __init__(self, settings: FMQ, spec: Spec) -> None:
        super().__init__()
        self.settings = s = settings.resolved(spec)
        self.normalizer = ObservationNormalizer(spec.observation_space, vectors=s.normalize_observations)
        self.actor = Actor(spec, s.chunk, s.hidden, s.time_features, s.encoder, s.actor_head)
        self.critics: Any = Critics(spec, s.chunk, s.critics, s.hidden, s.encoder, s.critic_head) if s.critics else None
        # Online updates train only the jump to the end, so guidance needs the actor as pretraining left it.
        self.offline_actor: Any = frozen_copy(self.actor) if s.critics else None
        self.search: Search = BestOfN(s.candidates if s.critics else 1)
        self.plan_steps, self.reward, self._guided = s.chunk, None, False
        self.register_buffer("reward_scale", torch.tensor(float(s.reward_scale or 1)))
        self.register_buffer("pretrained", torch.tensor(False))
        self.register_buffer("online", torch.tensor(False))

    def with_options(self, search: Any = None, execute: int | None = None, reward: Any = None) -> "FMQController":
        other = copy.copy(self)
        other.search, other.reward = search or self.search, reward or self.reward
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

    def ways_to_score(self) -> dict[str, dict[str, Any]]:
        """A searched score comes with the one-step score."""
        one_step: dict[str, dict[str, Any]] = {"one-step": {"search": _ONE_STEP}}
        return one_step if self.search == _ONE_STEP else {self.search.label: {}} | one_step

    def export_noise(self, deterministic: bool) -> tuple[int, ...]:
        if type(self.search) is not BestOfN:
            raise SettingError(
                f"{type(self.search).__name__} cannot be exported: it takes gradients or random draws as it "
                "goes. Export policy.with_options(search=hl.flow.BestOfN(n)), where n = 1 is the one-step policy."
            )
        return self.search.n, self.actor.flow.action_dim

    def act_from_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        chunks = self.with_options(search=FromNoise(self.search, noise)).plan(obs, None)
        return chunks.unflatten(1, (self.settings.chunk, -1))

    def initial_carry(self, n: int) -> Tree:
        plan = self.reward_scale.new_zeros(n, self.actor.flow.action_dim)
        return None if self.settings.chunk == 1 else (plan, plan.new_zeros(n, dtype=torch.int64))

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        if carry is None:
            return Decision(self.plan(obs, generator))
        (plan, used), renewed = carry, self.needs_plan(carry, first)
        plan = torch.where(renewed[:, None], self.plan(obs, generator), plan)
        return self.follow_plan((plan, torch.where(renewed, 0, used)))

    def needs_plan(self, carry: Tree, first: Tensor) -> Tensor:
        _, used = carry
        return first | (used == 0) | (used >= self.plan_steps)

    def follow_plan(self, carry: Tree) -> Decision:
        plan, used = carry
        steps = plan.view(len(plan), self.settings.chunk, -1)
        return Decision(steps.take_along_dim(used[:, None, None], 1)[:, 0], (plan, used + 1))

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        chunk = self.plan(obs, Rng(0, first.device).generator)
        return self._q(self._critics().encoder(self.normalizer(obs)), chunk)

    def plan(self, obs: Tree, generator: torch.Generator | None) -> Tensor:
        actor = self.offline_actor if self._guided else self.actor
        standard = self.normalizer(obs)
        reward: Reward = self.reward or self._q
        reads_critics = self.reward is None and self.critics is not None and self.search != _ONE_STEP
        reward_obs = self._critics().encoder(standard) if reads_critics else obs
        return self.search(actor.flow, reward, actor.encoder(standard), generator=generator, reward_obs=reward_obs)

    def combined(self, q: Tensor) -> Tensor:
        """One value from [critics, ...]: their mean offline, and their minimum online."""
        return torch.where(self.online, q.amin(0), q.mean(0))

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


class FMQAgent(Agent):
    """Without critics it only imitates.

    A subclass may replace `imitation_losses`, `improvement_loss`, `critic_loss`, `shape_reward`, `add_networks` or
    `make_optimizer`.
    """

    controller: FMQController
    progress: Tensor
    off_policy = True
    progress_figures: ClassVar = {"diagonal_loss": "flow loss {:.3f}"}

    def __init__(self, settings: FMQ, spec: Spec, run: Run) -> None:
        super().__init__()
        if settings.critics and not spec.has_rewards:
            raise SettingError("The dataset has no rewards for the critics to learn from. Leave critics out.")
        self.settings = s = settings_for_run(settings, spec, run)
        self.device, self.has_rewards, self.controller = run.device, spec.has_rewards, s.controller(spec)
        self.rewards = RunningMoments((), eps=0.0)
        self.register_buffer("progress", torch.zeros(()))
        self.add_networks(spec)
        self.to(run.device)
        self.optimizer = self.make_optimizer()
        stored = run if s.critics else replace(run, num_envs=0)  # imitation keeps none of an environment's steps
        self.replay = ChunkReplay(s.capacity, spec, stored, chunk=s.chunk, gamma=s.gamma)
        self._warned_of_idle_critics = False
        self.survey = Survey(self.controller.normalizer, self.replay.online)
        self.rng = Rng(derive_seed(run.seed, "noise"), run.device)
        if s.critics:
            # The anchor is the policy that online updates stay near.
            self.target, self.anchor = frozen_copy(self.controller.critics), frozen_copy(self.controller.actor)
        if run.dataset is not None:
            share_among(run.ranks, self)
            self._measure_units()

    def make_optimizer(self) -> Optimizer:
        return Adam(self.named_parameters(), self.settings.lr)

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """In format 1, imitation with an environment had a replay too, which stayed empty."""
        for name in [name for name in state if name.startswith(f"{prefix}replay.online") and not self.settings.critics]:
            del state[name]

    def observe(self, step: Step) -> None:
        self.replay.store(step._replace(reward=self.reward_to_learn(step)))

    def interrupt(self) -> None:
        self.replay.interrupt()

    def anneal(self, clock: Clock) -> None:
        lr = self.optimizer.first_lr
        self.optimizer.lr.fill_(linear(lr, 0, clock.total, clock.previous) if self.settings.lr_decay else lr)

    def anneal_offline(self, clock: Clock) -> None:
        warmup, end = min(clock.total // 20, LONGEST_WARMUP), min(clock.total // 4, LONGEST_ANNEALING)
        self.progress.fill_(batches.curriculum(clock.steps, warmup, end))
        self.anneal(clock)

    def due(self, clock: Clock) -> Iterator[Work]:
        for number in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            if number == 0:
                yield self.begin_online
            if self.replay.dataset is None:  # a dataset fixes the units, on which the frozen actors rely
                yield from self.survey.before_update(number)
            yield self.online_update

    def due_offline(self, clock: Clock) -> Iterator[Work]:
        yield self.offline_update

    def offline_update(self) -> Metrics:
        s, controller = self.settings, self.controller
        batch = self._standardized(self.replay.draw_offline(s.batch_size))
        diagonal, distillation = self.imitation_losses(controller.actor.encoder(batch.obs), batch, self.progress)
        distillation = torch.where(self.progress > 0, distillation, 0)
        critic_loss, metrics = self._critic_terms(batch) if s.critics else (0.0, {})
        grad_norm = self.optimizer.minimize(diagonal + distillation + critic_loss)
        if s.critics:
            polyak_update(self.target, controller.critics, s.target_tau)
            polyak_update(controller.offline_actor, controller.actor)
        controller.pretrained.fill_(True)
        losses = {"diagonal_loss": diagonal.detach(), "distillation_loss": distillation.detach()}
        return metrics | {"grad_norm": grad_norm} | losses

    @on_host
    def begin_online(self) -> None:
        controller = self.controller
        if self.replay.dataset is None and not (controller.pretrained or controller.online):
            self._measure_units()  # weights that were trained in another run keep the units that they came with
        polyak_update(self.anchor, controller.actor)
        controller.online.fill_(True)

    def online_update(self) -> Metrics:
        s, controller = self.settings, self.controller
        batch = self._standardized(self.replay.draw(s.batch_size))
        features = controller.actor.encoder(batch.obs)
        actor_loss = self.improvement_loss(features, batch)
        if s.diagonal_weight or s.distillation_weight:
            diagonal, distillation = self.imitation_losses(features, batch, 1.0)
            actor_loss = actor_loss + s.diagonal_weight * diagonal + s.distillation_weight * distillation
        critic_loss, metrics = self._critic_terms(batch)
        grad_norm = self.optimizer.minimize(actor_loss + critic_loss)
        polyak_update(self.target, controller.critics, s.target_tau)
        if s.anchor_tau:
            polyak_update(self.anchor, controller.actor, s.anchor_tau)
        return metrics | {"grad_norm": grad_norm, "actor_loss": actor_loss.detach()}

    def imitation_losses(self, features: Tensor, batch: Chunks, progress: float | Tensor) -> tuple[Tensor, Tensor]:
        """Two scalars: flow matching, and the self-distillation of jumps whose length grows with `progress`."""
        flow, generator = self.controller.actor.flow, self.rng.generator
        diagonal = batches.diagonal_batch(features, batch.action, generator=generator)
        jumps = batches.esd_batch(features, batch.action, progress, generator=generator)
        distillation = batches.distillation_loss(flow, jumps, self.settings.teacher, batch.valid)
        return batches.diagonal_loss(flow, diagonal, batch.valid), distillation

    def improvement_loss(self, features: Tensor, batch: Chunks) -> Tensor:
        """A scalar: how far the actor's jump to the end is from the anchor's, moved up the first critic's gradient."""
        s, critics = self.settings, self.controller.critics
        _, x, r, _, _ = batches.diagonal_batch(features, batch.action, generator=self.rng.generator)
        velocity = self.controller.actor.flow(features, x, r, 1.0)
        with torch.no_grad(), eval_mode(critics):
            anchored = self.anchor.flow(self.anchor.encoder(batch.obs), x, r, 1.0)
            critic_features = critics.encoder(batch.obs)
            landing = x.addcmul(1 - r, velocity if s.gradient_at_actor else anchored).clamp(-1, 1)
            with differentiating(landing) as action:
                q = critics(critic_features, action)
                slope = gradient(q[0], action)
            shift = batches.trust_region_shift(slope, q, s.trust_radius, s.radius_caution, s.normalize_gradient)
        return batches.masked_mse(velocity - (anchored + shift), batch.valid)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Each critic's loss on each row, from their values [critics, rows] and the target [rows]."""
        return td_loss(q, target)

    @torch.no_grad()
    def q_target(self, batch: Chunks) -> Tensor:
        """The current networks choose the next chunk, and the target critics only evaluate it."""
        s, controller, obs = self.settings, self.controller, batch.next_obs
        actor, count = controller.actor, s.target_candidates

        def scores(critics: Critics) -> Tensor:
            q = critics(critics.encoder(obs).repeat_interleave(count, 0), candidates)
            return controller.combined(q).view(-1, count)

        with eval_mode(controller):
            candidates = actor.flow.sample(actor.encoder(obs).repeat_interleave(count, 0), generator=self.rng.generator)
            if s.soft_temperature:
                value = soft_value(scores(self.target), s.soft_temperature * controller.reward_scale)
            else:
                best = scores(controller.critics).argmax(1)
                chunk = candidates.unflatten(0, (-1, count)).take_along_dim(best[:, None, None], 1)[:, 0]
                value = controller.combined(self.target(self.target.encoder(obs), chunk))
        return td_target(batch.reward * controller.reward_scale, batch.discount, value)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        if metrics.get("critic_loss") == 0 and self.settings.chunk > 1 and not self._warned_of_idle_critics:
            self._warned_of_idle_critics = True
            warn(
                f"The critics have had no window to learn from: every episode ends before chunk={self.settings.chunk} "
                "steps. Lower chunk."
            )
        q = {"q_mean": metrics["q_mean"] / float(self.controller.reward_scale)} if "q_mean" in metrics else {}
        return q | {"lr": float(self.optimizer.lr)}

    def _critic_terms(self, batch: Chunks) -> tuple[Tensor, Metrics]:
        critics = self.controller.critics
        q, target = concurrently(
            self.device,
            lambda: critics(critics.encoder(batch.obs), batch.action),
            lambda: self.q_target(batch).detach(),
        )
        counted = batch.weight > 0 if self.settings.keep_early_terminations else batch.valid[:, -1]
        losses = checked_result(self.critic_loss(q, torch.where(counted, target, 0)), q.shape, "critic_loss")
        loss = torch.where(counted, losses, 0).mean()
        return loss, {"critic_loss": loss.detach(), "q_mean": q.detach().mean()}

    def _standardized(self, batch: Chunks) -> Chunks:
        normalizer = self.controller.normalizer
        return batch._replace(obs=normalizer(batch.obs), next_obs=normalizer(batch.next_obs))

    @torch.no_grad()
    def _measure_units(self) -> None:
        """Measure the observations and rewards at hand. The rewards' unit never moves after that."""
        obs, reward, live = self.replay.contents()
        self.controller.normalizer.update(obs, live)
        if self.has_rewards and self.settings.reward_scale is None:
            self.rewards.update(reward, live)
            size = (self.rewards.variance + self.rewards.mean.square()).sqrt()
            self.controller.reward_scale.copy_(torch.where(size > 0, 1 / size, 1))
