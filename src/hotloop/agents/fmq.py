"""Flow-map Q-guidance: imitate a dataset in one network pass, then follow the critic within a trust region."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from hotloop.agents.scaling import off_policy_defaults
from hotloop.contract import Agent, Clock, Controller, Decision, Metrics, Run, Spec, Step, Work
from hotloop.errors import SettingError
from hotloop.flow import batches
from hotloop.flow.networks import Actor, Critics
from hotloop.flow.particles import Reward, differentiating, gradient
from hotloop.flow.search import BestOfN, Search
from hotloop.nets.encoders import EncoderFactory, has_image
from hotloop.nets.normalizers import ObservationNormalizer, RunningMoments
from hotloop.replay.chunks import ChunkReplay, Chunks
from hotloop.runtime import Adam, Rng, derive_seed, follow, frozen_copy, linear, updates_due
from hotloop.runtime import settings as check
from hotloop.runtime.cuda_graphs import concurrently
from hotloop.trees import Tree
from hotloop.values import soft_value

VECTOR_DEFAULTS = {"lr": 1e-3, "batch_size": 128}
IMAGE_DEFAULTS = {"lr": 3e-4, "batch_size": 64}
FINE_TUNING_DEFAULTS = {"learning_starts": 0, "anchor_tau": 0.0}
ONLINE_DEFAULTS = {"learning_starts": 1_000, "anchor_tau": 0.01}
PUBLISHED: dict[str, Any] = {
    **{"lr": 3e-4, "lr_decay": False, "batch_size": 256, "hidden": (512,) * 4, "time_features": 64, "chunk": 5},
    **{"target_candidates": 32, "trust_radius": 1.0, "anchor_tau": 0.0, "target_tau": 0.005, "reward_scale": 1.0},
    **{"capacity": 2_000_000, "learning_starts": 5_000, "normalize_observations": False, "gamma": 0.99},
    **{"normalize_gradient": "row", "updates_per_step": 1.0},
}
LONGEST_WARMUP, LONGEST_ANNEALING = 5_000, 50_000  # updates


@check.suggesting_names
@dataclass(frozen=True, kw_only=True)
class FMQ:
    """A flow-map policy for bounded Box actions. A setting left at None is chosen to suit the task and the data."""

    lr: float | None = None
    """Adam's rate at the start of each phase: 1e-3, or 3e-4 with images."""
    lr_decay: bool = True
    """Lower the rate linearly to 0 over each phase."""
    gamma: float = 0.99
    """The discount per step."""
    batch_size: int | None = None
    """Windows per update: 128, or 64 with images. It grows with many environments."""
    hidden: tuple[int, ...] = (128, 128)
    """Layer widths of the actor and of each critic, after their encoders."""
    time_features: int = 0
    """Sines and cosines that stand for each time. 0 gives the actor the raw times."""
    chunk: int = 1
    """Consecutive actions that the actor gives at once."""
    candidates: int = 32
    """Actions among which the critics choose when acting."""
    target_candidates: int | None = None
    """The same for the critics' target, where they are most of an update's cost: at most 4."""
    teacher: batches.Teacher = "eulerian"
    """What the jumps are distilled from."""
    critics: int | None = None
    """How many critics: 2, or 0 without rewards. 0 is plain imitation."""
    target_tau: float = 0.01
    """How far the target critics move towards the critics after each update."""
    soft_temperature: float | None = None
    """Bootstrap from the candidates' log-mean-exp value at this temperature, in reward units, not from the best."""
    keep_early_terminations: bool = True
    """Let the critics learn from windows that terminate before their last step."""
    trust_radius: float | None = None
    """How far an online target lies from the anchor's velocity: 3 from a frozen anchor, 0.3 from a moving one."""
    radius_caution: float = 0.3
    """Shrinks the radius where the critics disagree. 0 keeps it fixed."""
    anchor_tau: float | None = None
    """How far the anchor follows the actor after each online update: 0 with a dataset, 0.01 without."""
    gradient_at_actor: bool = False
    """Take the critic's gradient at the actor's action, not at the anchor's."""
    normalize_gradient: batches.Normalization | None = None
    """Make that gradient's length 1 in each row, or on average over the batch. Row with chunks or a moving anchor."""
    diagonal_weight: float = 0.0
    """The weight of flow matching in online updates."""
    distillation_weight: float = 0.0
    """The weight of self-distillation in online updates."""
    reward_scale: float | None = None
    """Multiplies rewards for learning: 1 over their root mean square. Values are still reported unscaled."""
    normalize_observations: bool = True
    """Standardise vectors by the dataset, or without one, by the steps before the first update."""
    capacity: int = check.DefaultCount(100_000)
    """Online transitions that the replay holds, beside the dataset. It grows with many environments."""
    learning_starts: int | None = None
    """Steps before the first online update: 0 with a dataset, and otherwise 1,000 or 10 for each environment."""
    updates_per_step: float = check.DefaultNumber(1.0)
    """Online updates per transition. It falls with many environments."""
    encoder: EncoderFactory | None = None
    """A function from the observation space to a module that gives [batch, features]."""

    default_num_envs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check.require_positive(updates_per_step=self.updates_per_step, **check.given(reward_scale=self.reward_scale))
        check.require_positive(**check.given(soft_temperature=self.soft_temperature))
        check.require_number(0, radius_caution=self.radius_caution, diagonal_weight=self.diagonal_weight)
        check.require_number(0, distillation_weight=self.distillation_weight)
        check.require_number(0, **check.given(lr=self.lr, trust_radius=self.trust_radius))
        check.require_number(0, 1, gamma=self.gamma, target_tau=self.target_tau)
        check.require_number(0, 1, **check.given(anchor_tau=self.anchor_tau))
        check.require_count(0, time_features=self.time_features)
        check.require_count(0, **check.given(critics=self.critics, learning_starts=self.learning_starts))
        check.require_count(1, chunk=self.chunk, candidates=self.candidates, capacity=self.capacity)
        check.require_count(1, **check.given(batch_size=self.batch_size, target_candidates=self.target_candidates))
        check.require_flag(lr_decay=self.lr_decay, keep_early_terminations=self.keep_early_terminations)
        check.require_flag(gradient_at_actor=self.gradient_at_actor, normalize_observations=self.normalize_observations)
        check.require_widths(hidden=self.hidden)
        check.require_choice(get_args(batches.Teacher), teacher=self.teacher)
        check.require_choice(get_args(batches.Normalization), **check.given(normalize_gradient=self.normalize_gradient))

    @classmethod
    def published(cls, **changes: Any) -> "FMQ":
        """The settings of Ziakas, Russo and Bose, meant for a million updates in each phase on a GPU."""
        return cls(**PUBLISHED | changes)

    def resolved(self, spec: Spec) -> Any:
        defaults = IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS
        others = {"critics": 2 if spec.has_rewards else 0, "target_candidates": min(self.candidates, 4)}
        return check.fill_defaults(self, defaults | others)

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        by_observations = IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS
        return off_policy_defaults(
            num_envs,
            batch_size=int(by_observations["batch_size"]),
            updates_per_step=FMQ.updates_per_step,
            learning_starts=int((FINE_TUNING_DEFAULTS if has_dataset else ONLINE_DEFAULTS)["learning_starts"]),
            capacity=FMQ.capacity,
        )

    def controller(self, spec: Spec) -> "FMQController":
        return FMQController(self, spec)

    def build(self, spec: Spec, run: Run) -> "ImitationAgent":
        if self.critics and not spec.has_rewards:
            raise SettingError("The dataset has no rewards for the critics to learn from. Leave critics out.")
        return (FMQAgent if self.resolved(spec).critics else ImitationAgent)(self, spec, run)


class FMQController(Controller):
    """Searches for a chunk, and plays it open loop. The carry is that chunk, and how much of it is used."""

    reward_scale: Tensor
    pretrained: Tensor
    online: Tensor

    def __init__(self, settings: FMQ, spec: Spec) -> None:
        super().__init__()
        self.settings = s = settings.resolved(spec)
        self.normalizer = ObservationNormalizer(spec.observation_space, vectors=s.normalize_observations, pixels=False)
        self.actor = Actor(spec, s.chunk, s.hidden, s.time_features, s.encoder)
        self.critics: Any = Critics(spec, s.chunk, s.critics, s.hidden, s.encoder) if s.critics else None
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
        check.require_count(1, self.settings.chunk, execute=other.plan_steps)
        if not isinstance(other.search, Search):
            raise SettingError(f"search must be one such as hl.flow.BestOfN(32), not {search!r}.")
        if other.search.needs_diagonal and not self.pretrained and not self.settings.diagonal_weight:
            raise SettingError(
                f"{type(other.search).__name__} needs the flow's velocity field, which this policy has never learned. "
                "Pretrain it, train it with diagonal_weight and distillation_weight, or use Softmax."
            )
        other._guided = other.search.needs_diagonal and self.offline_actor is not None and bool(self.pretrained)
        return other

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
        reads_critics = self.reward is None and self.critics is not None and self.search != BestOfN(1)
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


class ImitationAgent(Agent):
    """The actor's half of FMQ, which is all there is without critics."""

    controller: FMQController
    progress: Tensor

    def __init__(self, settings: FMQ, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings = s = settings.resolved(spec)
        self.controller = s.controller(spec).to(run.device)
        self.optimizer = Adam(self.controller.parameters(), s.lr)
        self.replay = ChunkReplay(s.capacity, spec, run, chunk=s.chunk, gamma=s.gamma)
        self.rewards = RunningMoments((), eps=0.0).to(run.device)
        self.rng = Rng(derive_seed(run.seed, "noise"), run.device)
        self.register_buffer("progress", torch.zeros((), device=run.device))
        if run.dataset is not None:
            self._calibrate()

    def observe(self, step: Step) -> None:
        self.replay.store(step)

    def interrupt(self) -> None:
        self.replay.interrupt()

    def anneal_offline(self, clock: Clock) -> None:
        warmup, end = min(clock.total // 20, LONGEST_WARMUP), min(clock.total // 4, LONGEST_ANNEALING)
        self.progress.fill_(batches.curriculum(clock.steps, warmup, end))
        self._anneal_lr(clock)

    def due(self, clock: Clock) -> Iterator[Work]:
        raise SettingError("Without critics FMQ only imitates: use pretrain(), or a dataset that has rewards.")

    def due_offline(self, clock: Clock) -> Iterator[Work]:
        yield self.offline_update

    def offline_update(self) -> Metrics:
        controller, batch = self.controller, self._standardized(self.replay.draw_offline(self.settings.batch_size))
        diagonal, distillation = self._flow_losses(controller.actor.encoder(batch.obs), batch, self.progress)
        distillation = torch.where(self.progress > 0, distillation, 0)
        metrics = self._descend(batch, diagonal + distillation)
        controller.pretrained.fill_(True)
        return metrics | {"diagonal_loss": diagonal.detach(), "distillation_loss": distillation.detach()}

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        q = {"q_mean": metrics["q_mean"] / float(self.controller.reward_scale)} if "q_mean" in metrics else {}
        return q | {"lr": float(self.optimizer.lr)}

    def _flow_losses(self, features: Tensor, batch: Chunks, progress: float | Tensor) -> tuple[Tensor, Tensor]:
        flow, generator = self.controller.actor.flow, self.rng.generator
        diagonal = batches.diagonal_batch(features, batch.action, generator=generator)
        esd = batches.esd_batch(features, batch.action, progress, generator=generator)
        distillation = batches.distillation_loss(flow, esd, self.settings.teacher, batch.valid)
        return batches.diagonal_loss(flow, diagonal, batch.valid), distillation

    def _descend(self, batch: Chunks, actor_loss: Tensor) -> Metrics:
        return {"grad_norm": self.optimizer.minimize(actor_loss)}

    def _standardized(self, batch: Chunks) -> Chunks:
        normalizer = self.controller.normalizer
        return batch._replace(obs=normalizer(batch.obs), next_obs=normalizer(batch.next_obs))

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Measure the observations and rewards at hand, once, so that the networks' units never move."""
        obs, reward, live = self.replay.contents()
        self.controller.normalizer.update(obs, live)
        if reward is not None and self.settings.reward_scale is None:
            self.rewards.update(reward, live)
            size = (self.rewards.variance + self.rewards.mean.square()).sqrt()
            self.controller.reward_scale.copy_(torch.where(size > 0, 1 / size, 1))

    def _anneal_lr(self, clock: Clock) -> None:
        s = self.settings
        self.optimizer.lr.fill_(linear(s.lr, 0, clock.total, clock.previous) if s.lr_decay else s.lr)


class FMQAgent(ImitationAgent):
    off_policy = True

    def __init__(self, settings: FMQ, spec: Spec, run: Run) -> None:
        s = check.fill_defaults(settings, ONLINE_DEFAULTS if run.dataset is None else FINE_TUNING_DEFAULTS)
        normalization = "row" if s.anchor_tau or s.chunk > 1 else "batch"
        s = check.fill_defaults(s, {"trust_radius": 0.3 if s.anchor_tau else 3.0, "normalize_gradient": normalization})
        super().__init__(s, spec, run)
        self.target, self.anchor = frozen_copy(self.controller.critics), frozen_copy(self.controller.actor)

    def anneal(self, clock: Clock) -> None:
        self._anneal_lr(clock)

    def due(self, clock: Clock) -> Iterator[Work]:
        for number in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            if number == 0:
                yield self.freeze_anchor
            yield self.online_update

    def offline_update(self) -> Metrics:
        metrics = super().offline_update()
        follow(self.controller.offline_actor, self.controller.actor)
        return metrics

    def freeze_anchor(self) -> None:
        follow(self.anchor, self.controller.actor)
        self.controller.online.fill_(True)
        if self.replay.dataset is None:
            self._calibrate()

    def online_update(self) -> Metrics:
        s, actor = self.settings, self.controller.actor
        batch = self._standardized(self.replay.draw(s.batch_size))
        features = actor.encoder(batch.obs)
        _, x, r, _, _ = batches.diagonal_batch(features, batch.action, generator=self.rng.generator)
        u = actor.flow(features, x, r, 1.0)
        loss = batches.masked_mse(u - self._improved_velocity(batch.obs, x, r, u.detach()), batch.valid)
        if s.diagonal_weight or s.distillation_weight:
            diagonal, distillation = self._flow_losses(features, batch, 1.0)
            loss = loss + s.diagonal_weight * diagonal + s.distillation_weight * distillation
        metrics = self._descend(batch, loss)
        if s.anchor_tau:
            follow(self.anchor, actor, s.anchor_tau)
        return metrics | {"actor_loss": loss.detach()}

    @torch.no_grad()
    def _improved_velocity(self, obs: Tree, x: Tensor, r: Tensor, current: Tensor) -> Tensor:
        """The anchor's jump to the end, moved up the first critic's gradient."""
        s, critics = self.settings, self.controller.critics
        anchored, features = self.anchor.flow(self.anchor.encoder(obs), x, r, 1.0), critics.encoder(obs)
        with differentiating(x.addcmul(1 - r, current if s.gradient_at_actor else anchored).clamp(-1, 1)) as action:
            q = critics(features, action)
            slope = gradient(q[0], action)
        return anchored + batches.trust_region_shift(slope, q, s.trust_radius, s.radius_caution, s.normalize_gradient)

    def _descend(self, batch: Chunks, actor_loss: Tensor) -> Metrics:
        """One step on the actor's loss plus the critics'."""
        s, critics = self.settings, self.controller.critics
        q, target = concurrently(
            self.replay.device, lambda: critics(critics.encoder(batch.obs), batch.action), lambda: self._q_target(batch)
        )
        counted = batch.weight > 0 if s.keep_early_terminations else batch.valid[:, -1]
        critic_loss = torch.where(counted, q - target, 0).square().mean()
        grad_norm = self.optimizer.minimize(actor_loss + critic_loss)
        follow(self.target, critics, s.target_tau)
        return {"critic_loss": critic_loss.detach(), "q_mean": q.detach().mean(), "grad_norm": grad_norm}

    @torch.no_grad()
    def _q_target(self, batch: Chunks) -> Tensor:
        """The current networks choose the next chunk, and the target critics only evaluate it."""
        s, controller, obs = self.settings, self.controller, batch.next_obs
        actor, critics, count = controller.actor, controller.critics, s.target_candidates
        rows = actor.flow.sample(actor.encoder(obs).repeat_interleave(count, 0), generator=self.rng.generator)

        def scores(network: Critics) -> Tensor:
            return controller.combined(network(network.encoder(obs).repeat_interleave(count, 0), rows)).view(-1, count)

        if s.soft_temperature:
            value = soft_value(scores(self.target), s.soft_temperature * controller.reward_scale)
        else:
            best = rows.unflatten(0, (-1, count)).take_along_dim(scores(critics).argmax(1)[:, None, None], 1)[:, 0]
            value = controller.combined(self.target(self.target.encoder(obs), best))
        # A terminal observation may hold anything, and 0 times NaN is NaN.
        return batch.reward * controller.reward_scale + torch.where(batch.discount > 0, batch.discount * value, 0)
