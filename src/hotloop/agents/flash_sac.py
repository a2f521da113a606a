"""FlashSAC (Kim et al., 2026): soft actor-critic with normalised networks and distributional critics.

`hl.SAC.flash()` chooses it, and `sac.py` declares its settings.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.agents.normalization import NormalizerUpdater, pooled_keys
from hotloop.agents.off_policy import SoftActorCritic
from hotloop.contract import (
    Clock,
    Controller,
    Decision,
    Metrics,
    Run,
    Spec,
    Step,
    Work,
    checked_result,
    settings_for_run,
)
from hotloop.losses import project_distribution, td_target
from hotloop.nets.distributions import bounded_action_size
from hotloop.nets.encoders import Encoder
from hotloop.nets.frames import empty_stacks, join_frames, push_frame, shift_images
from hotloop.nets.normalized import NormalizedResNet
from hotloop.nets.normalizers import ObservationNormalizer, RunningMoments, SparingMoments
from hotloop.optim import polyak_update, updates_due
from hotloop.replay.transitions import Transitions
from hotloop.spaces.structure import example_of, stacked_space
from hotloop.trees import Tree, tree_map

PUBLISHED: dict[str, Any] = {
    "recipe": "flash",
    "lr": 3e-4,
    "hidden": (256, 256),  # two blocks; the actor is half as wide
    "actor_interval": 2,
    "target_tau": 0.01,
    "initial_temperature": 0.01,
    "target_entropy": 0.5 * math.log(math.tau * math.e * 0.15**2),  # that of a Gaussian with deviation 0.15
}
LOG_STD_RANGE = (-10.0, 2.0)
ATOMS, LARGEST_VALUE = 101, 5.0  # a critic's support, in scaled rewards
LONGEST_HOLD = 16  # steps for which exploration keeps its noise
BATCH_NORM_GAIN = 1e-5**-0.5  # what it multiplies a feature by that does not vary


def defaults_for(num_envs: int, sees_images: bool) -> dict[str, Any]:
    """The published values for 1 and for 1,024 environments, and in proportion between and beyond them."""
    capacity = max(100_000, 100 * num_envs) if sees_images else min(max(10**6, 10_000 * num_envs), 10**7)
    return {
        "batch_size": min(max(512, 2 * num_envs), 8192),
        "updates_per_step": min(1.0, 2 / max(1, num_envs)),
        "learning_starts": max(10_000, 100 * num_envs),
        "capacity": capacity,
    }


class FlashSACController(Controller):
    """The carry is the stack of latest observations, the exploration's noise, and the steps for which that is held."""

    has_learned: Tensor
    reward_divisor: Tensor
    atoms: Tensor
    hold_thresholds: Tensor

    def __init__(self, settings: Any, spec: Spec) -> None:
        super().__init__()
        s, space = settings, spec.observation_space
        self.actions, self.frame_stack = bounded_action_size(spec.action_space, "SAC"), s.frame_stack
        self.example, self.distribution = example_of(space), s.make_distribution(spec.action_space)
        # BatchNorm copes with usual scales, but not with a huge offset, a tiny deviation or none.
        self.normalizer = ObservationNormalizer(
            space,
            vectors=s.normalize_observations,
            moments=partial(SparingMoments, still_scale=BATCH_NORM_GAIN),
            pooled=pooled_keys(s.hindsight),
        )
        self.encoder = Encoder(stacked_space(space, s.frame_stack), s.encoder)
        features, width, blocks = self.encoder.features, s.hidden[0], len(s.hidden)
        self.actor = NormalizedResNet(1, features, max(1, width // 2), blocks, self.distribution.size)
        self.critics = NormalizedResNet(s.critics, features + self.actions, width, blocks, ATOMS)
        self.register_buffer("has_learned", torch.tensor(False))
        self.register_buffer("reward_divisor", torch.ones(()))
        self.register_buffer("atoms", torch.linspace(-LARGEST_VALUE, LARGEST_VALUE, ATOMS), persistent=False)
        chances = torch.arange(1.0, LONGEST_HOLD + 1) ** -2
        self.register_buffer("hold_thresholds", chances.cumsum(0)[:-1] / chances.sum(), persistent=False)

    def initial_carry(self, n: int) -> Tree:
        stacks = empty_stacks(self.example, n, self.frame_stack, self.atoms.device)
        return {"noise": self.atoms.new_zeros(n, self.actions), "held": self.atoms.new_zeros(n), "frames": stacks}

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        carry = carry | {"frames": push_frame(carry["frames"], obs, first)}
        outputs = self.actor(self.encoder(self.inputs(obs if self.frame_stack == 1 else carry["frames"])), False)[0]
        if not explore:
            return Decision(self.distribution.mode(outputs), carry)
        carry = carry | self.next_noise(carry["noise"], carry["held"], generator)
        action, _ = self.distribution.sample(outputs, carry["noise"])
        random = torch.empty_like(action).uniform_(-1, 1, generator=generator)
        return Decision(torch.where(self.has_learned, action, random), carry)

    def next_noise(self, noise: Tensor, held: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """Noise is held for k steps, with a chance in proportion to 1 / k². All the environments share k."""
        fresh = torch.empty_like(noise).normal_(generator=generator)
        further_steps = (torch.rand((), device=noise.device, generator=generator) > self.hold_thresholds).sum()
        is_held = held > 0
        return {
            "noise": torch.where(is_held[:, None], noise, fresh),
            "held": torch.where(is_held, held - 1, further_steps),
        }

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        features = self._features(obs, carry, first)
        action = self.distribution.mode(self.actor(features, False)[0])
        return self.q_values(features, action).amin(0) * self.reward_divisor

    def action_values(
        self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None, action: Tree = None
    ) -> Tensor:
        features = self._features(obs, carry, first)
        return self.q_values(features, action).amin(0) * self.reward_divisor

    def inputs(self, obs: Tree) -> Tree:
        return self.normalizer(obs) if self.frame_stack == 1 else join_frames(self.normalizer(obs))

    def q_values(self, features: Tensor, action: Tensor) -> Tensor:
        """[critics, rows], in scaled rewards, by BatchNorm's running statistics."""
        return self.critics(torch.cat([features, action], 1), False).softmax(2) @ self.atoms

    def _features(self, obs: Tree, carry: Tree, first: Tensor) -> Tensor:
        return self.encoder(self.inputs(obs if self.frame_stack == 1 else push_frame(carry["frames"], obs, first)))


class FlashSACAgent(SoftActorCritic):
    """The agent that `hl.SAC.flash()` builds.

    A subclass may replace `actor_loss`, `critic_loss`, `draw`, `shape_reward`, `add_networks`, `actor_parameters` or
    `make_optimizer`.

    Args:
        settings: The `hl.SAC` that builds this agent. `self.settings` holds it with every default filled in.
        spec: The observation and action spaces of one environment, in training units.
        run: The device, the number of environments, the seed and the dataset of this run.
    """

    controller: FlashSACController
    running_return: Tensor
    largest_return: Tensor

    def __init__(self, settings: Any, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings = s = settings_for_run(settings, spec, run)
        self.device, self.ranks, self.controller = run.device, run.ranks, s.controller(spec)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(s.initial_temperature)))
        self.returns = RunningMoments((), eps=1e-8)
        self.register_buffer("running_return", torch.zeros(run.num_envs))
        self.register_buffer("largest_return", torch.zeros(()))
        self._prepare_to_learn(spec, run)
        self.normalizer_updater = NormalizerUpdater(self.controller.normalizer, self.replay.online, self.replay.dataset)
        if self.replay.dataset is not None:  # it may hold returns that the agent has yet to meet
            self.largest_return.copy_(self.replay.dataset.largest_return(s.gamma))

    def observe(self, step: Step) -> None:
        """Rewards are stored as they are. Their scale keeps every discounted return so far within the support."""
        reward = self.reward_to_learn(step)
        self.replay.observe(step._replace(reward=reward))
        counted = step.valid & reward.isfinite()
        so_far = self.settings.gamma * self.running_return + torch.where(counted, reward, 0)
        came_trained = self.controller.has_learned & (self.returns.count == 0)  # it keeps its reward scale
        self.largest_return.clamp_(min=came_trained * LARGEST_VALUE * self.controller.reward_divisor)
        self.returns.update(so_far, counted)
        self.running_return.copy_(torch.where(step.terminated | step.truncated, 0, so_far))
        self.largest_return.clamp_(min=so_far.abs().max())
        largest = self.ranks.all_reduce_mean(self.largest_return.clone())
        self.controller.reward_divisor.copy_(torch.maximum(self.returns.scale, largest / LARGEST_VALUE))

    def interrupt(self) -> None:
        self.replay.interrupt()
        self.running_return.zero_()

    def anneal(self, clock: Clock) -> None:
        s, progress = self.settings, min(1.0, clock.previous / max(1, clock.total))
        for optimizer in (self.actor_optimizer, self.critic_optimizer):
            lr = optimizer.first_lr
            optimizer.lr.fill_(lr * (3 + math.cos(math.pi * progress)) / 4 if s.lr_decay else lr)
        if s.prioritized:
            self.replay.current_beta.fill_(s.beta_start + (1 - s.beta_start) * progress)

    def due(self, clock: Clock) -> Iterator[Work]:
        s = self.settings
        for number in updates_due(clock, s.learning_starts, s.updates_per_step):
            yield from self.normalizer_updater.before_update(number)
            yield from self.replay.before_update(s.batch_size)
            yield self.update if number % s.actor_interval == 0 else self.update_critics

    def update(self) -> Metrics:
        batch = self.draw()
        features = self.controller.encoder(batch.obs)
        return self._train_actor(features.detach()) | self._train_critics(batch, features)

    def update_critics(self) -> Metrics:
        batch = self.draw()
        return self._train_critics(batch, self.controller.encoder(batch.obs))

    def draw(self) -> Transitions:
        """Draw the batch of an update.

        Returns:
            Transitions whose `obs` has twice the rows: the observations, and then their successors, so that BatchNorm
            sees both. `next_obs` is None.
        """
        batch = self.replay.draw(self.settings.batch_size)

        def joined(obs: Tensor, next_obs: Tensor) -> Tensor:
            bootstraps = (batch.discount > 0).view(-1, *[1] * (obs.dim() - 1))
            return torch.cat([obs, torch.where(bootstraps, next_obs, obs)])  # a terminal one may hold anything

        both = self.controller.inputs(tree_map(joined, batch.obs, batch.next_obs))
        return batch._replace(obs=shift_images(both, self.settings.image_shift, self.rng.generator), next_obs=None)

    def actor_loss(self, features: Tensor, action: Tensor, log_prob: Tensor) -> Tensor:
        """Compute the actor's loss for each row.

        Args:
            features: The encoded observations, `[rows, features]`. No gradient flows back through them.
            action: The actions that the actor has just drawn, `[rows, actions]`, with their gradient.
            log_prob: The log-densities of those actions, `[rows]`.

        Returns:
            The losses, `[rows]`.
        """
        return self.log_temperature.detach().exp() * log_prob - self.controller.q_values(features, action).amin(0)

    def critic_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute the critics' cross-entropy for each row, before the importance weights.

        Args:
            logits: Each critic's logits over the return's atoms, `[critics, rows, atoms]`.
            target: The target's probability of each atom, `[rows, atoms]`.

        Returns:
            The losses, `[rows]`.
        """
        return -(target * logits.log_softmax(2)).sum(2).mean(0)

    def _sample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.randn(len(outputs), self.controller.actions, device=self.device, generator=self.rng.generator)
        return self.controller.distribution.sample(outputs, noise)

    def _train_actor(self, features: Tensor) -> Metrics:
        controller, rows = self.controller, len(features) // 2
        action, log_prob = self._sample(controller.actor(features, True)[0, :rows])
        losses = checked_result(self.actor_loss(features[:rows], action, log_prob), log_prob.shape, "actor_loss")
        loss, entropy = losses.mean(), -log_prob.detach().mean()
        wanted_entropy = self.settings.target_entropy * controller.actions
        self.actor_optimizer.minimize(loss + self.log_temperature.exp() * (entropy - wanted_entropy))
        controller.actor.project()
        controller.has_learned.fill_(True)
        return {"actor_loss": loss.detach(), "entropy": entropy}

    def _train_critics(self, batch: Transitions, features: Tensor) -> Metrics:
        controller, s, rows = self.controller, self.settings, len(batch.reward)
        with torch.no_grad():
            next_action, next_log_prob = self._sample(controller.actor(features[rows:], False)[0])
            actions = torch.cat([batch.action, next_action])
            target = self._target_masses(batch, actions, next_log_prob)
        logits = controller.critics(torch.cat([features, actions], 1), True)[:, :rows]
        losses = checked_result(self.critic_loss(logits, target), (rows,), "critic_loss")
        loss = losses.dot(batch.weights) / rows
        self.critic_optimizer.minimize(loss)
        controller.critics.project()
        polyak_update(self.target_critics, controller.critics, s.target_tau)
        polyak_update(self.target_encoder, controller.encoder, s.target_tau)
        q = logits.detach().softmax(2) @ controller.atoms
        if s.prioritized:
            self.replay.write_back(batch.indices, (q - target @ controller.atoms).abs().mean(0))
        return {"critic_loss": loss.detach(), "q_mean": q.mean() * controller.reward_divisor}

    def _target_masses(self, batch: Transitions, actions: Tensor, next_log_prob: Tensor) -> Tensor:
        """The distribution of the target critic with the lowest mean, one soft Bellman step earlier."""
        controller, rows = self.controller, len(batch.reward)
        inputs = torch.cat([self.target_encoder(batch.obs), actions], 1)
        masses = self.target_critics(inputs, True)[:, rows:].softmax(2)
        lowest = (masses @ controller.atoms).argmin(0)
        masses = masses.gather(0, lowest[None, :, None].expand(1, -1, ATOMS))[0]
        next_values = controller.atoms - self.log_temperature.exp() * next_log_prob[:, None]
        values = td_target(batch.reward / controller.reward_divisor, batch.discount, next_values)
        return project_distribution(values, masses, -LARGEST_VALUE, LARGEST_VALUE)
