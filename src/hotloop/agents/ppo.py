"""Proximal policy optimisation, feed-forward or recurrent, for any action space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hotloop.agents.scaling import growth, power_of_two_below
from hotloop.contract import Agent, Clock, Controller, Decision, Metrics, Run, Spec, Step, Work
from hotloop.errors import SettingError
from hotloop.nets.actor_critic import ActorCritic
from hotloop.nets.distributions import ActionDistribution, only_legal
from hotloop.nets.encoders import EncoderFactory, has_image
from hotloop.nets.normalizers import ObservationNormalizer, RunningMoments
from hotloop.replay.rollout import Rollout, generalized_advantages
from hotloop.runtime import Adam, Rng, derive_seed, linear
from hotloop.runtime import settings as check
from hotloop.runtime.faults import reward_fault
from hotloop.runtime.ranks import Ranks, current_ranks
from hotloop.runtime.rows import replace_rows
from hotloop.spaces.structure import example_of
from hotloop.trees import Tree, tree_map

Defaults = dict[str, Any]
VECTOR_DEFAULTS: Defaults = {"lr": 2e-3, "epochs": 10, "hidden": (64, 64), "entropy_bonus": 0.0, "memory_size": 64}
IMAGE_DEFAULTS: Defaults = {"lr": 2.5e-4, "epochs": 3, "hidden": (), "entropy_bonus": 0.01, "memory_size": 512}
SHORTEST_ROLLOUT, MINIBATCH_ROWS_PER_ENV, LARGEST_IMAGE_MINIBATCH = 32, 4, 2048  # of the defaults


@check.suggesting_names
@dataclass(frozen=True, kw_only=True)
class PPO:
    """Proximal policy optimisation. A setting left at None is chosen to suit the observations."""

    lr: float | None = None
    """Adam's rate at the start: 2e-3, or 2.5e-4 with images. Up to twice that with many environments."""
    lr_decay: bool = True
    """Lower the rate linearly to 0 over the run."""
    gamma: float = 0.99
    """The discount per step."""
    gae_lambda: float = 0.95
    """How far advantages look ahead: 0 is one step, 1 the whole rollout."""
    rollout_steps: int = check.DefaultCount(128)
    """Steps of each environment between rounds of updates. It falls to 32 with many environments."""
    epochs: int | None = None
    """Passes over each rollout: 10, or 3 with images. The 10 falls to 5 with many environments."""
    minibatch_size: int = check.DefaultCount(128)
    """Transitions per update. It grows to 4 for each environment."""
    hidden: tuple[int, ...] | None = None
    """Layer widths of the actor and of the critic, after the encoder: (64, 64), or none with images."""
    clip: float = 0.2
    """How far the probability ratio may move from 1."""
    entropy_bonus: float | None = None
    """The weight of the entropy: 0, or 0.01 with images."""
    value_weight: float = 0.5
    """The weight of the critic's squared error."""
    max_grad_norm: float | None = 0.5
    """The limit on the gradient's norm."""
    normalize_observations: bool = True
    """Standardise vector observations by running statistics."""
    normalize_pixels: bool = False
    """Standardise images too, pixel by pixel."""
    normalize_returns: bool = True
    """Have the critic predict standardised returns, so that the reward's scale does not matter."""
    recurrent: bool = False
    """Put a GRU after the encoder."""
    memory_size: int | None = None
    """The GRU's width: 64, or 512 with images."""
    sequence_length: int = 16
    """Steps through which the GRU's gradient flows."""
    actor_keys: tuple[str, ...] | None = None
    """The keys of a Dict observation that the actor sees. None means all."""
    critic_keys: tuple[str, ...] | None = None
    """The keys that the critic sees. None means all."""
    encoder: EncoderFactory | None = None
    """A function from the observation space to a module that gives [batch, features]."""

    default_num_envs: ClassVar[int] = 8

    def __post_init__(self) -> None:
        check.require_positive(clip=self.clip, **check.given(max_grad_norm=self.max_grad_norm))
        check.require_number(0, value_weight=self.value_weight)
        check.require_number(0, **check.given(lr=self.lr, entropy_bonus=self.entropy_bonus))
        check.require_number(0, 1, gamma=self.gamma, gae_lambda=self.gae_lambda)
        check.require_count(1, rollout_steps=self.rollout_steps, minibatch_size=self.minibatch_size)
        check.require_count(1, sequence_length=self.sequence_length)
        check.require_count(1, **check.given(epochs=self.epochs, memory_size=self.memory_size))
        check.require_flag(lr_decay=self.lr_decay, recurrent=self.recurrent, normalize_pixels=self.normalize_pixels)
        check.require_flag(normalize_observations=self.normalize_observations, normalize_returns=self.normalize_returns)
        check.require_widths(**check.given(hidden=self.hidden))
        check.require_keys(**check.given(actor_keys=self.actor_keys, critic_keys=self.critic_keys))
        if self.recurrent and (self.rollout_steps % self.sequence_length or self.minibatch_size % self.sequence_length):
            raise SettingError(
                f"rollout_steps ({self.rollout_steps}) and minibatch_size ({self.minibatch_size}) must be "
                f"multiples of sequence_length ({self.sequence_length}). Change one of the three."
            )

    def resolved(self, spec: Spec) -> Any:
        return check.fill_defaults(self, IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS)

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> Defaults:
        """Many environments get shorter rollouts, and fewer passes over them in larger and bolder steps.

        Each default also fits whichever of the others were given.
        """
        sees_images = has_image(spec.observation_space)
        few = IMAGE_DEFAULTS if sees_images else VECTOR_DEFAULTS
        sequence = self.sequence_length if self.recurrent else 1
        rollout, minibatch = self.rollout_steps, self.minibatch_size
        if not check.is_given(rollout):
            shortest = max(SHORTEST_ROLLOUT, rollout // power_of_two_below(math.sqrt(growth(num_envs))))
            while rollout > shortest and rollout // 2 >= sequence and rollout // 2 * num_envs >= minibatch:
                rollout //= 2
        if not check.is_given(minibatch):
            wanted = min(MINIBATCH_ROWS_PER_ENV, rollout) * num_envs
            wanted = min(wanted, LARGEST_IMAGE_MINIBATCH) if sees_images else wanted
            minibatch = max(minibatch, wanted // sequence * sequence)
        # A larger minibatch has a less noisy gradient, but the clip still bounds how far a rollout can move the policy.
        boldness = min(2.0, max(1.0, min(growth(num_envs) / 2, minibatch / PPO.minibatch_size)) ** (1 / 3))
        return {
            "rollout_steps": int(rollout),
            "minibatch_size": int(minibatch),
            "lr": few["lr"] * boldness,
            "epochs": few["epochs"] if sees_images else round(few["epochs"] / boldness),
        }

    def controller(self, spec: Spec) -> "PPOController":
        return PPOController(self, spec)

    def build(self, spec: Spec, run: Run) -> "PPOAgent":
        return PPOAgent(self, spec, run)


class Acted(NamedTuple):
    """What acting keeps. Log-probabilities and values follow from it later, in one batch."""

    features: Tensor
    outputs: Tensor
    legal: Tensor | None
    memory: Tensor | None
    first: Tensor | None


class PPOController(Controller):
    """The carry is the GRU's state."""

    def __init__(self, settings: PPO, spec: Spec) -> None:
        super().__init__()
        s, space = settings.resolved(spec), spec.observation_space
        self.actor_keys, self.memory_size = s.actor_keys, s.memory_size if s.recurrent else None
        self.normalizer = ObservationNormalizer(space, vectors=s.normalize_observations, pixels=s.normalize_pixels)
        self.returns = RunningMoments((), eps=1e-5)
        self.distribution = ActionDistribution(spec.action_space)
        self.network = ActorCritic(
            space, self.distribution.size, s.hidden, self.memory_size, s.actor_keys, s.critic_keys, s.encoder
        )

    def initial_carry(self, n: int) -> Tree:
        return None if self.memory_size is None else self.returns.shift.new_zeros(n, self.memory_size)

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        network, recurrent = self.network, carry is not None
        features = network.features(self.normalizer(obs), carry, first)
        outputs = only_legal(network.actor(features), legal)
        action = self.distribution.choose(outputs, generator if explore else None)
        acted = Acted(features, outputs, legal, carry, first if recurrent else None)
        return Decision(action, features if recurrent else None, acted)

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        obs = self.normalizer(obs)
        return self.returns.restore(self.network.value(obs, self.network.features(obs, carry, first)))


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Each row's objective, which stops rewarding a ratio once it is `clip` away from 1."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


class PPOAgent(Agent):
    controller: PPOController
    explained_variance: Tensor

    def __init__(self, settings: PPO, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings = s = settings.resolved(spec)
        self.num_envs, self.device, self.round_steps = run.num_envs, run.device, s.rollout_steps
        rows = s.rollout_steps * run.num_envs
        if s.minibatch_size > rows:
            raise SettingError(
                f"A rollout of {s.rollout_steps} steps x {run.num_envs} environments holds no minibatch of "
                f"{s.minibatch_size}. Lower minibatch_size, or raise rollout_steps or num_envs."
            )
        self.controller = s.controller(spec)
        self.rollout = Rollout(s.rollout_steps, run.num_envs, self._example_step(spec), run.device)
        self.rows: Step = self.rollout.rows
        self.controller.to(run.device)
        self.optimizer = Adam(self.controller.parameters(), s.lr, eps=1e-5, max_grad_norm=s.max_grad_norm)
        self.rng = Rng(derive_seed(run.seed, "shuffle"), run.device)
        self.bad_reward, self.ranks = reward_fault(run.device), current_ranks()
        self.register_buffer("explained_variance", torch.zeros((), device=run.device))

        # The rest lives only from `prepare` to the last minibatch, within one step of the clock.
        self.lessons = torch.zeros(rows, 4, device=run.device)  # log-probability, advantage, value target, weight
        self.order = torch.zeros(rows // s.minibatch_size, s.minibatch_size, dtype=torch.int64, device=run.device)
        self.position = torch.zeros(1, dtype=torch.int64, device=run.device)
        self.sequence_length = s.sequence_length if s.recurrent else 1

    def observe(self, step: Step) -> None:
        self.rollout.add(step)

    def interrupt(self) -> None:
        self.rows.truncated.index_fill_(0, self.rollout.latest_rows(), True)

    def anneal(self, clock: Clock) -> None:
        if self._rollout_is_full(clock):
            s, began = self.settings, clock.steps - self.rollout.size
            self.optimizer.lr.fill_(linear(s.lr, 0, clock.total, began) if s.lr_decay else s.lr)

    def due(self, clock: Clock) -> Iterator[Work]:
        if self._rollout_is_full(clock):
            yield self.prepare
            for _ in range(self.settings.epochs):
                yield self.shuffle
                yield from [self.minibatch] * len(self.order)

    @torch.no_grad()
    def prepare(self) -> None:
        """Turn the rollout into advantages and value targets, and let the normalisers see it."""
        s, rows, controller = self.settings, self.rows, self.controller
        valid = rows.valid & rows.reward.isfinite()
        self.bad_reward.count.add_((rows.valid ^ valid).sum())
        value, next_value = self._values()
        ended = rows.terminated | rows.truncated | ~valid.roll(-self.num_envs)
        by_time = [x.view(-1, self.num_envs) for x in (rows.reward, value, next_value, rows.terminated, ended)]
        advantage = generalized_advantages(*by_time, gamma=s.gamma, lam=s.gae_lambda).flatten()
        target = advantage + value

        if s.normalize_returns:
            controller.returns.update(target, valid)
        controller.normalizer.update(rows.obs, valid)
        mean, variance = _moments(advantage, valid, self.ranks)
        self.explained_variance.copy_(1 - variance / _moments(target, valid, self.ranks)[1])
        log_prob, _ = controller.distribution.score(rows.extras.outputs, rows.action)
        weight = (len(valid) / s.minibatch_size / self.ranks.mean_(valid.sum().float())).expand_as(value)
        columns = log_prob, (advantage - mean) / (variance.sqrt() + 1e-8), controller.returns(target), weight
        self.lessons.copy_(torch.where(valid[:, None], torch.stack(columns, 1), 0))

    def shuffle(self) -> None:
        """Deal whole sequences into minibatches, time first within each."""
        length, device = self.sequence_length, self.device
        keys = torch.rand(self.rollout.size // length, dtype=torch.float64, device=device, generator=self.rng.generator)
        sequences = keys.argsort()[: self.order.numel() // length].view(len(self.order), 1, -1)
        times = sequences // self.num_envs * length + torch.arange(length, device=device)[:, None]
        self.order.copy_((times * self.num_envs + sequences % self.num_envs).flatten(1))
        self.position.zero_()

    def minibatch(self) -> Metrics:
        s, rows, controller, network = self.settings, self.rows, self.controller, self.controller.network
        chosen = self.order.index_select(0, self.position)[0]
        self.position.add_(1)
        wanted = rows.obs, rows.action, rows.extras.legal, rows.extras.first, self.lessons
        obs, action, legal, first, lessons = tree_map(lambda x: x.index_select(0, chosen), wanted)
        memory = tree_map(lambda x: x[chosen[: len(chosen) // self.sequence_length]], rows.extras.memory)
        old_log_prob, advantage, target, weight = lessons.unbind(1)

        obs = controller.normalizer(obs)
        features = network.features(obs, memory, first)
        log_prob, entropy = controller.distribution.score(only_legal(network.actor(features), legal), action)
        log_ratio = log_prob - old_log_prob
        ratio = log_ratio.exp()
        surrogate = clipped_surrogate(ratio, advantage, s.clip)
        error = network.value(obs, features) - target
        value_loss = error * error
        objective = surrogate.add(entropy, alpha=s.entropy_bonus) if s.entropy_bonus else surrogate
        grad_norm = self.optimizer.minimize(objective.sub(value_loss, alpha=s.value_weight).dot(-weight))

        with torch.no_grad():
            change = ratio - 1
            per_row = -surrogate, value_loss, entropy, change - log_ratio, change.abs().gt_(s.clip)
            means = torch.stack(per_row).mv(weight).unbind()
        names = "policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction"
        return dict(zip(names, means, strict=True), grad_norm=grad_norm)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        fit = {"explained_variance": float(self.explained_variance)} if "value_loss" in metrics else {}
        return fit | {"lr": float(self.optimizer.lr)}

    def _values(self) -> tuple[Tensor, Tensor]:
        """Of each row's observation and of its true successor, in reward units."""
        rows, controller = self.rows, self.controller
        features = rows.extras.features
        own_inputs = None if controller.network.critic_encoder is None else controller.normalizer(rows.obs)
        value = controller.returns.restore(controller.network.value(own_inputs, features))
        # The successor is the next row's observation, except at a time limit and at the rollout's end.
        next_value, elsewhere = value.roll(-self.num_envs), rows.truncated.clone()
        elsewhere[-self.num_envs :].fill_(True)
        inputs = rows.next_obs, features if self.settings.recurrent else None, torch.zeros_like(elsewhere)
        replace_rows(next_value, elsewhere, controller.value, inputs, usual_count=4 * self.num_envs)
        return value, next_value

    def _rollout_is_full(self, clock: Clock) -> bool:
        return clock.steps > clock.previous and clock.steps % self.rollout.size == 0

    def _example_step(self, spec: Spec) -> Step:
        controller, flag = self.controller, torch.zeros((), dtype=torch.bool)
        obs, outputs = example_of(spec.observation_space), torch.zeros(controller.distribution.size)
        features, recurrent = torch.zeros(controller.network.feature_size), self.settings.recurrent
        legal = outputs.bool() if spec.masked else None
        acted = Acted(features, outputs, legal, *((features, flag) if recurrent else (None, None)))
        return Step(obs, example_of(spec.action_space), torch.zeros(()), obs, flag, flag, flag, None, acted)


def _moments(x: Tensor, valid: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    total, count = ranks.sum_(torch.stack([torch.where(valid, x, 0).sum(), valid.sum()]))
    mean = total / count
    return mean, ranks.sum_(torch.where(valid, x - mean, 0).square().sum()) / count
