"""How FMQ learns: it imitates a dataset in one network pass, and then follows the critics' gradient."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hotloop.agents.common import anneal_lr, checked_optimizer
from hotloop.agents.fmq import advice
from hotloop.agents.fmq.controller import FMQController
from hotloop.agents.fmq.replay import FMQReplay
from hotloop.agents.fmq.spread import Spread, roughness_of, spread_of
from hotloop.agents.fmq.trials import Trials
from hotloop.agents.normalization import NormalizerUpdater
from hotloop.contract import (
    Agent,
    Clock,
    Metrics,
    Offline,
    Run,
    Spec,
    Step,
    Work,
    checked_result,
    on_host,
    settings_for_run,
)
from hotloop.errors import SettingError, Warnings
from hotloop.flow import batches
from hotloop.flow.denoiser import Denoiser
from hotloop.flow.networks import Actor, Critics
from hotloop.flow.particles import differentiating, gradient
from hotloop.graphs import heartbeat
from hotloop.graphs.cuda import concurrently
from hotloop.losses import td_loss, td_target
from hotloop.nets.modes import eval_mode
from hotloop.nets.normalizers import RunningMoments
from hotloop.optim import Adam, Optimizer, frozen_copy, polyak_update, updates_due
from hotloop.optim.targets import learning_copy
from hotloop.replay.windows import Chunks
from hotloop.settings import given
from hotloop.system.ranks import share_among
from hotloop.system.seeds import Rng, derive_seed
from hotloop.trees import tree_map
from hotloop.values import soft_value

LONGEST_WARMUP, LONGEST_ANNEALING = 5_000, 50_000  # updates
DENOISER_ADAM: dict[str, Any] = {"betas": (0.9, 0.98), "max_grad_norm": 1.0}  # its gradients come in bursts
SHORTEST_JUDGED = 1_000  # updates; a shorter pretraining is only a try, and its actor is not expected to fit
FROM_NOISE = 0.75  # the share of a trial's rows that fit the very jump which a policy takes
SPREAD_EVERY, SPREAD_BATCHES = 250, 4  # updates of pretraining between two measurements, and the batches in each


class FMQAgent(Agent):
    """The agent that `hl.FMQ` builds. Without critics it only imitates.

    Its `actor` and `encoder` are the networks that learn. They are the controller's own, unless the policy plays a
    moving average of them, or changes only by trials.

    A subclass may replace `imitation_losses`, `improvement_loss`, `critic_loss`, `q_target`, `shape_reward`,
    `add_networks` or `make_optimizer`.

    Args:
        settings: The `hl.FMQ` that builds this agent. `self.settings` holds it with every default filled in.
        spec: The observation and action spaces of one environment, in training units.
        run: The device, the number of environments, the seed and the dataset of this run.
    """

    controller: FMQController
    actor: Actor
    encoder: Any
    progress: Tensor
    averaging: Tensor
    roughness: Tensor
    off_policy = True
    progress_figures: ClassVar = {"diagonal_loss": "flow loss {:.3f}", "validation_loss": "validation {:.3g}"}

    def __init__(self, settings: Any, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings = s = settings_for_run(settings, spec, run)
        if s.trials and s.anchor_tau:
            raise SettingError("In trials the anchor moves only on evidence. Leave out anchor_tau, or trials.")
        if s.critics and not spec.has_rewards and not run.num_envs:
            raise SettingError(
                "The dataset has no rewards for the critics to learn from. Leave critics out, or give an environment."
            )
        self.device, self.has_rewards, self.controller = run.device, spec.has_rewards, s.controller(spec)
        self.rewards = RunningMoments((), eps=0.0)
        self.register_buffer("progress", torch.zeros(()))
        self.register_buffer("averaging", torch.ones(()), persistent=False)
        self._choose_networks_that_learn(run)
        self.add_networks(spec)
        self.to(run.device)
        self.optimizer = checked_optimizer(self.make_optimizer())
        owner_of = self._owner_of_each_parameter()
        self._owners = [{owner_of.get(x, "rest") for x in group.members} for group in self.optimizer.groups]
        self.replay = self._make_replay(spec, run)
        self._warnings, self._target_candidates = Warnings(), s.target_candidates
        self.normalizer_updater = NormalizerUpdater(self.controller.normalizer, self.replay.online)
        self.rng = Rng(derive_seed(run.seed, "noise"), run.device)
        if s.critics:
            # The anchor is the policy that online updates stay near.
            self.target, self.anchor = frozen_copy(self.controller.critics), frozen_copy(self.controller.actor)
        self.trials: Any = Trials(run.num_envs, run.device) if s.critics and s.trials and run.num_envs else None
        if self.controller.challenger is not None:
            self.register_buffer("roughness", _roughness(run.dataset).to(run.device))
        self.judges_episodes = self.trials is not None
        if self.trials is not None:
            self.former_actor, self.replay.return_steps = frozen_copy(self.controller.actor), self.trials.return_steps
        if run.dataset is not None:
            share_among(run.ranks, self)
            self._measure_units()

    def make_optimizer(self) -> Optimizer:
        """Make the optimiser for all the agent's parameters. Its first rate is where the schedule starts."""
        steadier = DENOISER_ADAM if isinstance(self.actor.flow, Denoiser) else {}
        return Adam(self.parameter_groups(), self.settings.lr, weight_decay=self.settings.weight_decay, **steadier)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Group the parameters for an optimiser, so that each network can keep its own learning rate.

        The encoder is a group apart if `encoder_lr` is set. With trials, the encoder and the actor each are.
        """
        owner_of, groups = self._owner_of_each_parameter(), dict[str, list[tuple[str, nn.Parameter]]]()
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                groups.setdefault(owner_of.get(parameter, "rest"), []).append((name, parameter))
        rates = {"encoder": given(lr=self.settings.encoder_lr)}
        return [{"params": members, **rates.get(owner, {})} for owner, members in groups.items()]

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """In format 1, imitation with an environment had a replay too, which stayed empty."""
        for name in [name for name in state if name.startswith(f"{prefix}replay.online") and not self.settings.critics]:
            del state[name]

    def observe(self, step: Step) -> None:
        self.replay.store(step._replace(reward=self.reward_to_learn(step)))
        if self.trials is not None:
            self.trials.observe(step)

    def interrupt(self) -> None:
        self.replay.interrupt()
        if self.trials is not None:
            self.trials.interrupt()

    def anneal(self, clock: Clock) -> None:
        s = self.settings
        anneal_lr(self.optimizer, clock, s.lr_decay)
        if s.ema:  # early weights are soon forgotten, as in Diffusion Policy
            self.averaging.fill_(max(1 - s.ema, (1 + max(0, clock.previous)) ** -0.75))

    def anneal_offline(self, clock: Clock) -> None:
        warmup, end = min(clock.total // 20, LONGEST_WARMUP), min(clock.total // 4, LONGEST_ANNEALING)
        self.progress.fill_(batches.curriculum(clock.steps, warmup, end))
        self.anneal(clock)

    def due(self, clock: Clock) -> Iterator[Work]:
        if self.trials is not None and clock.steps > self.settings.learning_starts:
            self._target_candidates = 1  # the critics then judge the challenger, and no search
            yield self.judge
        for number in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            if self.replay.cache_is_stale:
                yield self.encode_dataset
            if number == 0:
                yield self.begin_online
            if self.replay.dataset is None and self.trials is None:  # otherwise a frozen actor relies on the units
                yield from self.normalizer_updater.before_update(number)
            yield self.online_update

    def due_offline(self, clock: Clock) -> Iterator[Work]:
        self._target_candidates = self.settings.target_candidates
        if self.replay.cache_is_stale:
            yield self.encode_dataset
        if clock.previous == 0:
            self._advise(advice.on_starting(self.settings, self.controller))
        yield self.offline_update
        may_search = self.controller.challenger is not None and self.has_rewards
        if may_search and (clock.steps % SPREAD_EVERY == 0 or clock.steps == clock.total):
            yield self.search_if_data_are_broad
        if clock.steps == clock.total >= SHORTEST_JUDGED and not isinstance(self.actor.flow, Denoiser):
            yield self.warn_of_jitter

    def offline_update(self) -> Metrics:
        s, controller, flow = self.settings, self.controller, self.actor.flow
        batch = self._perceived(self.replay.draw_offline(s.batch_size), self.encoder)
        diagonal, distillation = self.imitation_losses(self.actor.encoder(batch.obs), batch, self.progress)
        teaches_critics = s.critics and self.has_rewards
        critic_loss, metrics = self._critic_terms(batch) if teaches_critics else (0.0, {})
        grad_norm = self.optimizer.minimize(diagonal + distillation + critic_loss)
        if s.teacher_pull and isinstance(flow, Denoiser):
            polyak_update(flow.net, flow.teacher, (s.teacher_pull * self.optimizer.lr).clamp(max=1))
        self._update_played_networks()
        if s.critics:
            polyak_update(self.target, controller.critics, s.target_tau)
            polyak_update(controller.offline_actor, controller.actor)
        controller.pretrained.fill_(True)
        losses = {"diagonal_loss": diagonal.detach(), "distillation_loss": distillation.detach()}
        return metrics | {"grad_norm": grad_norm} | losses

    def online_update(self) -> Metrics:
        s, controller, trials = self.settings, self.controller, self.trials
        batch = self.replay.draw(s.batch_size)
        if trials is not None:  # the encoder holds still, since the trusted actor reads it
            with torch.no_grad(), eval_mode(controller):
                batch = self._perceived(batch, controller.encoder)
        else:
            batch = self._perceived(batch, self.encoder)
        # The critics alone shape a shared encoder online (Yarats et al., 2022).
        features = self.actor.encoder(tree_map(Tensor.detach, batch.obs))
        actor_loss = self.improvement_loss(features, batch)
        if s.diagonal_weight or s.distillation_weight:
            diagonal, distillation = self.imitation_losses(features, batch, 1.0)
            actor_loss = actor_loss + s.diagonal_weight * diagonal + s.distillation_weight * distillation
        critic_loss, metrics = self._critic_terms(batch)
        if trials is not None:
            grad_norm = self.optimizer.minimize(actor_loss + critic_loss, self._shares_of_rate())
            trials.fitting.add_(1)
        else:
            grad_norm = self.optimizer.minimize(actor_loss + critic_loss)
            self._update_played_networks()
        polyak_update(self.target, controller.critics, s.target_tau)
        if s.anchor_tau:
            polyak_update(self.anchor, self.actor, s.anchor_tau)
        return metrics | {"grad_norm": grad_norm, "actor_loss": actor_loss.detach()}

    def imitation_losses(self, features: Tensor, batch: Chunks, progress: float | Tensor) -> tuple[Tensor, Tensor]:
        """Compute the two losses by which the actor imitates a batch.

        Args:
            features: What the actor reads of the batch's observations, `[rows, features]`.
            batch: The action chunks that were drawn, with their `valid` flags.
            progress: How long the MLP's self-distilled jumps are, from 0 to 1.

        Returns:
            Two scalars: the flow-matching loss, and the distillation loss.
        """
        flow, generator = self.actor.flow, self.rng.generator
        if isinstance(flow, Denoiser):  # past an episode's end it learns to repeat the last action
            return flow.losses(features, batch.action, generator, mixes=not self._augments)
        diagonal = batches.diagonal_batch(features, batch.action, generator=generator)
        jumps = batches.esd_batch(features, batch.action, progress, generator=generator)
        distillation = batches.distillation_loss(flow, jumps, self.settings.teacher, batch.valid)
        if isinstance(progress, Tensor):
            distillation = torch.where(progress > 0, distillation, 0)
        return batches.diagonal_loss(flow, diagonal, batch.valid), distillation

    def improvement_loss(self, features: Tensor, batch: Chunks) -> Tensor:
        """Compute the actor's online loss.

        The actor's jump to time 1 is fitted to that of a frozen copy, the anchor, plus a step up the critics' gradient.

        Args:
            features: What the actor reads of the batch's observations, `[rows, features]`.
            batch: The action chunks that were drawn, with their `valid` flags.

        Returns:
            A scalar mean squared error.
        """
        s, critics, trials = self.settings, self.controller.critics, self.trials
        r, x = batches.starts_of_jumps(batch.action, FROM_NOISE if trials else 0.0, self.rng.generator)
        velocity = self.actor.flow(features, x, r, 1.0)
        with torch.no_grad(), eval_mode(critics):
            anchored = self.anchor.flow(self.anchor.encoder(batch.obs), x, r, 1.0)
            critic_features = critics.encoder(batch.obs)
            landing = x.addcmul(1 - r, velocity if s.gradient_at_actor or trials else anchored).clamp(-1, 1)
            with differentiating(landing) as action:
                q = critics(critic_features, action)
                slope = gradient(q if trials else q[0], action)
            if trials is not None:
                shift = batches.bounded_shift(slope, landing, trials.radius)
            else:
                shift = batches.trust_region_shift(slope, q, s.trust_radius, s.radius_caution, s.normalize_gradient)
        error = velocity - (anchored + shift)
        # A denoiser's velocity has no bound near time 1, so its error is taken where the jump lands.
        return batches.masked_mse(error * (1 - r) if isinstance(self.actor.flow, Denoiser) else error, batch.valid)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Compute each critic's loss on each row.

        Args:
            q: Each critic's value of the chunk that was played, `[critics, rows]`.
            target: What `q_target` gave, `[rows]`.

        Returns:
            The losses, `[critics, rows]`.
        """
        return td_loss(q, target)

    @torch.no_grad()
    def q_target(self, batch: Chunks) -> Tensor:
        """Compute the critics' target. The current networks choose the next chunk, and the target critics value it.

        Args:
            batch: The action chunks that were drawn, with their observations as the networks read them.

        Returns:
            The targets `[rows]`, multiplied by the reward scale.
        """
        s, controller, obs = self.settings, self.controller, batch.next_obs
        actor, count = self.actor, self._target_candidates

        def scores(critics: Critics) -> Tensor:
            q = critics(critics.encoder(obs).repeat_interleave(count, 0), chunks)
            return controller.combined(q).view(-1, count)

        with eval_mode(controller), eval_mode(actor):
            chunks = actor.flow.sample(actor.encoder(obs).repeat_interleave(count, 0), generator=self.rng.generator)
            if s.soft_temperature:
                value = soft_value(scores(self.target), s.soft_temperature * controller.reward_scale)
            else:
                if count > 1:
                    best = scores(controller.critics).argmax(1)
                    chunks = chunks.unflatten(0, (-1, count)).take_along_dim(best[:, None, None], 1)[:, 0]
                value = controller.combined(self.target(self.target.encoder(obs), chunks))
        return td_target(batch.reward * controller.reward_scale, batch.discount, value)

    def validation_loss(self, store: Any, slots: Tensor, generator: torch.Generator) -> Tensor:
        """The mean squared error of the actions that the one-step policy would play, with their bounds at -1 and 1."""
        played, actor = self.settings.played_steps, self.controller.actor
        batch = self._perceived(self.replay.windows(store, slots, successors=False), self.controller.encoder, False)
        error = actor.flow.sample(actor.encoder(batch.obs), generator=generator) - batch.action
        each_step = error.unflatten(1, (self.settings.chunk, -1))[:, :played].square().mean(2)
        return torch.where(batch.valid[:, :played], each_step, 0).sum(1) / batch.valid[:, :played].sum(1)

    @on_host
    def encode_dataset(self) -> None:
        if self.replay.cache_is_stale:
            self.replay.fill_cache(heartbeat.beat)

    @on_host
    def search_if_data_are_broad(self) -> None:
        spread = self._spread(self.controller.critics.played, self.roughness)
        self.controller.spread.fill_(spread.within)
        self.controller.search_is_earned.fill_(spread.is_broad)

    @on_host
    def warn_of_jitter(self) -> None:
        store = self.replay.dataset
        assert store is not None
        actions = store.fields.tensors["action"]
        roughness = self.optimizer.ranks.all_reduce_mean(roughness_of(actions, store.lanes.flags != 0))
        self._advise(advice.on_jitter(self._spread(actions.shape[1], math.inf).within, float(roughness)))

    @on_host
    def begin_online(self) -> None:
        controller = self.controller
        self._advise(advice.on_starting(self.settings, controller))
        # Weights that were trained in another run keep the units that they came with.
        if self.replay.dataset is None and not (controller.pretrained or controller.online):
            self._measure_units()
        elif not controller.online and self.rewards.count == 0 and controller.reward_scale == 1:
            assert self.replay.online is not None
            self._measure_rewards(self.replay.online.lanes.rewards, self.replay.online.lanes.flags != 0)
        polyak_update(self.anchor, controller.actor)
        controller.online.fill_(True)
        if self.trials is not None:
            polyak_update(self.actor, controller.actor)
            is_searching, size = bool(controller.search_is_earned), controller.critics.played
            self.trials.begin(self._spread(size, self.roughness), size, self.settings.trust_radius, is_searching)

    @on_host
    def judge(self) -> None:
        """Once every environment has played its episode, keep or drop what was on trial, and begin the next round."""
        controller, trials = self.controller, self.trials
        if not trials.round_is_over():
            return
        ruling = trials.close_round(controller.arms.tolist(), bool(controller.search_is_earned))
        if ruling.promote:
            polyak_update(self.former_actor, controller.actor)
            polyak_update(controller.actor, self.actor)
        elif ruling.undo:
            polyak_update(controller.actor, self.former_actor)
        if ruling.promote or ruling.undo:
            polyak_update(self.anchor, controller.actor)
        if ruling.undo or ruling.fall:
            polyak_update(self.actor, controller.actor)
        if ruling.fall:
            self._warnings.once(
                "undo" if ruling.undo else "fall",
                f"{ruling.fall} The step is undone, and the next is smaller. See `falls` in the log for any more.",
            )
        controller.search_is_earned.fill_(ruling.search_is_earned)
        controller.arms.copy_(torch.tensor(trials.next_arms(can_search=self.settings.candidates > 1)))

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        s, figures = self.settings, {"lr": float(self.optimizer.lr)}
        if "diagonal_loss" in metrics:
            self._advise(advice.on_imitation(s, self.actor.flow, self._action_range))
        if "q_mean" in metrics:
            self._advise(advice.on_critics(s, metrics["critic_loss"]))
            figures["q_mean"] = metrics["q_mean"] / float(self.controller.reward_scale)
        if self.trials is not None and self.controller.online:
            self._advise(advice.on_trials(self.trials.lengths, any(len(owners) > 1 for owners in self._owners)))
            figures |= self.trials.figures() | {"searching": float(self.controller.search_is_earned)}
        return figures

    def _advise(self, messages: Iterator[str]) -> None:
        for message in messages:
            self._warnings.once(message, message)

    def _owner_of_each_parameter(self) -> dict[Tensor, str]:
        """For the networks that have a rate of their own."""
        is_on_trial = self.controller.challenger is not None
        apart = {"actor": self.actor} if is_on_trial else {}
        if _learns(self.encoder) and (is_on_trial or self.settings.encoder_lr is not None):
            apart["encoder"] = self.encoder
        return {parameter: name for name, network in apart.items() for parameter in network.parameters()}

    def _shares_of_rate(self) -> list[float | Tensor]:
        """For each of the optimiser's groups, in trials."""
        return [
            self.trials.share_of_rate() if owners == {"actor"} else 0.0 if owners == {"encoder"} else 1.0
            for owners in self._owners
        ]

    def _critic_terms(self, batch: Chunks) -> tuple[Tensor, Metrics]:
        s, critics = self.settings, self.controller.critics
        q, target = concurrently(
            self.device,
            lambda: critics(critics.encoder(batch.obs), batch.action),
            lambda: self.q_target(batch).detach(),
        )
        counted = (
            batch.weight > 0 if s.keep_early_terminations else (batch.weight > 0) & batch.valid[:, s.played_steps - 1]
        )
        losses = checked_result(self.critic_loss(q, torch.where(counted, target, 0)), q.shape, "critic_loss")
        loss = torch.where(counted, losses, 0).mean()
        return loss, {"critic_loss": loss.detach(), "q_mean": q.detach().mean()}

    def _perceived(self, batch: Chunks, encoder: Any, may_augment: bool = True) -> Chunks:
        """With the observations as the actor and the critics read them. No gradient comes from the successors."""
        if self.replay.gives_features:
            return batch._replace(obs=batch.obs.flatten(1), next_obs=tree_map(lambda x: x.flatten(1), batch.next_obs))
        perceive, augmenting = self.controller.perceive, self.rng.generator if self._augments and may_augment else None
        with torch.no_grad():
            next_obs = None if batch.next_obs is None else perceive(batch.next_obs, encoder, augmenting)
        return batch._replace(obs=perceive(batch.obs, encoder, augmenting), next_obs=next_obs)

    def _update_played_networks(self) -> None:
        for played, learning in ((self.controller.actor, self.actor), (self.controller.encoder, self.encoder)):
            if played is not learning:
                polyak_update(played, learning, self.averaging if self.settings.ema else 1.0)

    @torch.no_grad()
    def _spread(self, entries: int, roughness: Tensor | float) -> Spread:
        """Over all ranks. It has its own random numbers, so pretraining is the same with and without trials."""
        controller, generator, found = self.controller, Rng(0, self.device).generator, []
        with eval_mode(controller):
            for _ in range(SPREAD_BATCHES):
                batch = self.replay.draw_states(self.settings.batch_size, generator)
                seen = self._perceived(batch, controller.encoder, False).obs
                found.append(spread_of(controller.actor, seen, entries, roughness, generator))
        return Spread(*self.optimizer.ranks.all_reduce_mean(torch.stack(found).mean(0)).tolist())

    def _choose_networks_that_learn(self, run: Run) -> None:
        s, controller = self.settings, self.controller
        self._action_range: tuple[Tensor, ...] = ()
        if run.dataset is not None:
            extremes = run.ranks.gather([x.tolist() for x in run.dataset.action.aminmax(dim=0)])
            self._action_range = tuple(torch.tensor(extremes).flatten(0, 1).aminmax(dim=0))
            for flow in (module for module in controller.modules() if isinstance(module, Denoiser)):
                flow.set_range(*self._action_range)
        actor, encoder = controller.challenger or controller.actor, controller.encoder
        if s.ema and controller.challenger is None:
            self.learning_actor = actor = learning_copy(controller.actor)
        if s.ema and _learns(encoder):
            self.learning_encoder = encoder = learning_copy(controller.encoder)
        for played, learning in ((controller.actor, actor), (controller.encoder, encoder)):
            if played is not learning:
                played.requires_grad_(False)
        vars(self).update(actor=actor, encoder=encoder)  # not as submodules, since they have owners already
        self._augments = (s.crop < 1 and _learns(encoder)) if s.augment is None else s.augment

    def _make_replay(self, spec: Spec, run: Run) -> FMQReplay:
        s, encoder = self.settings, self.encoder
        stored = run if s.critics else replace(run, num_envs=0)  # imitation keeps none of an environment's steps
        is_frozen = encoder is not None and any(True for _ in encoder.parameters()) and not _learns(encoder)
        if is_frozen and not self._augments and run.dataset is not None:  # a dataset fixes the units that it reads
            return FMQReplay(s, spec, stored, self.controller.encoded, encoder.features)
        return FMQReplay(s, spec, stored)

    @torch.no_grad()
    def _measure_units(self) -> None:
        """Measure the observations and rewards at hand. The rewards' unit never moves after that."""
        obs, reward, live = self.replay.contents()
        self.controller.normalizer.update(obs, live)
        if self.has_rewards:
            self._measure_rewards(reward, live)

    def _measure_rewards(self, reward: Tensor, live: Tensor) -> None:
        if self.settings.reward_scale is None:
            self.rewards.update(reward, live)
            size = (self.rewards.variance + self.rewards.mean.square()).sqrt()
            self.controller.reward_scale.copy_(torch.where(size > 0, 1 / size, 1))


def _roughness(dataset: Offline | None) -> Tensor:
    return torch.tensor(1.0) if dataset is None else roughness_of(dataset.action, dataset.live)


def _learns(network: nn.Module | None) -> bool:
    return network is not None and any(parameter.requires_grad for parameter in network.parameters())
