"""Proximal policy optimisation (Schulman et al., 2017), feed-forward or recurrent, for any action space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor, nn

from hotloop.agents.off_policy import growth, power_of_two_below
from hotloop.contract import (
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
from hotloop.errors import SettingError
from hotloop.graphs.faults import reward_fault
from hotloop.graphs.state import Buffers
from hotloop.kernels.shortcuts import where_wanted
from hotloop.losses import clipped_surrogate, generalized_advantages, td_loss
from hotloop.module import Module
from hotloop.nets.distributions import ActionDistribution, only_legal
from hotloop.nets.encoders import Encoder, EncoderFactory, has_image
from hotloop.nets.mlp import MLP, CustomHead, HeadFactory
from hotloop.nets.modes import eval_mode
from hotloop.nets.normalizers import ObservationNormalizer, RunningMoments, masked_moments
from hotloop.nets.sizes import require_room_for_layers
from hotloop.optim import Adam, Optimizer, linear
from hotloop.replay.rollout import Rollout
from hotloop.settings import (
    Count,
    DefaultCount,
    Fraction,
    Keys,
    NonNegative,
    Positive,
    Widths,
    fill_defaults,
    is_given,
    suggesting_names,
)
from hotloop.spaces.structure import example_of, space_with_keys
from hotloop.system.seeds import Rng, derive_seed
from hotloop.trees import Tree, tree_copy, tree_map

Defaults = dict[str, Any]
VECTOR_DEFAULTS: Defaults = {"lr": 2e-3, "epochs": 10, "hidden": (64, 64), "entropy_bonus": 0.0, "memory_size": 64}
IMAGE_DEFAULTS: Defaults = {"lr": 2.5e-4, "epochs": 3, "hidden": (), "entropy_bonus": 0.01, "memory_size": 512}
SHORTEST_ROLLOUT, MINIBATCH_ROWS_PER_ENV, LARGEST_IMAGE_MINIBATCH = 32, 4, 2048  # of the defaults


@suggesting_names
@dataclass(frozen=True, kw_only=True)
class PPO(Settings):
    """Proximal policy optimisation. A setting left at None is chosen to suit the observations."""

    lr: NonNegative | None = None
    """Adam's rate at the start: 2e-3, or 2.5e-4 with images. Up to twice that with many environments."""
    lr_decay: bool = True
    """Lower the rate linearly to 0 over the run."""
    gamma: Fraction = 0.99
    """The discount per step."""
    gae_lambda: Fraction = 0.95
    """How far advantages look ahead: 0 is one step, 1 the whole rollout."""
    rollout_steps: Count = DefaultCount(128)
    """Steps of each environment between rounds of updates. It falls to 32 with many environments."""
    epochs: Count | None = None
    """Passes over each rollout: 10, or 3 with images. The 10 falls to 5 with many environments."""
    minibatch_size: Count = DefaultCount(128)
    """Transitions per update. It grows to 4 for each environment."""
    hidden: Widths | None = None
    """Layer widths of the actor and of the critic, after the encoder: (64, 64), or none with images."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1."""
    entropy_bonus: NonNegative | None = None
    """The weight of the entropy: 0, or 0.01 with images."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's squared error."""
    max_grad_norm: Positive | None = 0.5
    """The limit on the gradient's norm."""
    normalize_observations: bool = True
    """Standardise vector observations by running statistics."""
    normalize_pixels: bool = False
    """Standardise images too, pixel by pixel."""
    normalize_returns: bool = True
    """Have the critic predict standardised returns, so that the reward's scale does not matter."""
    recurrent: bool = False
    """Put a GRU after the encoder."""
    memory_size: Count | None = None
    """The GRU's width: 64, or 512 with images."""
    sequence_length: Count = 16
    """Steps through which the GRU's gradient flows."""
    actor_keys: Keys | None = None
    """The keys of a Dict observation that the actor sees. None means all."""
    critic_keys: Keys | None = None
    """The keys that the critic sees. None means all."""
    encoder: EncoderFactory | None = None
    """A function from the observation space to a module that gives [batch, features]."""
    actor_head: HeadFactory | None = None
    """A function from the numbers of features and outputs to a module, in the place of the actor's MLP."""
    critic_head: HeadFactory | None = None
    """The same for the critic."""

    default_num_envs: ClassVar[int] = 8
    inputs_of_weights: ClassVar = ("actor_keys", "critic_keys")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent and (self.rollout_steps % self.sequence_length or self.minibatch_size % self.sequence_length):
            raise SettingError(
                f"rollout_steps ({self.rollout_steps}) and minibatch_size ({self.minibatch_size}) must be "
                f"multiples of sequence_length ({self.sequence_length}). Change one of the three."
            )

    def resolved(self, spec: Spec) -> Any:
        return fill_defaults(self, IMAGE_DEFAULTS if has_image(spec.observation_space) else VECTOR_DEFAULTS)

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> Defaults:
        """Many environments get shorter rollouts, and fewer passes over them in larger and bolder steps.

        Each default also fits whichever of the others were given.
        """
        sees_images = has_image(spec.observation_space)
        few = IMAGE_DEFAULTS if sees_images else VECTOR_DEFAULTS
        sequence = self.sequence_length if self.recurrent else 1
        rollout, minibatch = self.rollout_steps, self.minibatch_size
        if not is_given(rollout):
            shortest = max(SHORTEST_ROLLOUT, rollout // power_of_two_below(math.sqrt(growth(num_envs))))
            while rollout > shortest and rollout // 2 >= sequence and rollout // 2 * num_envs >= minibatch:
                rollout //= 2
        if not is_given(minibatch):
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

    def make_distribution(self, action_space: gym.Space) -> ActionDistribution:
        """A subclass may give any module that has the `size`, `choose` and `score` of this one."""
        return ActionDistribution(action_space)

    def controller(self, spec: Spec) -> "PPOController":
        return PPOController(self, spec)

    def build(self, spec: Spec, run: Run) -> "PPOAgent":
        return PPOAgent(self, spec, run)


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

        def head(setting: str, inputs: int, outputs: int, gain: float) -> nn.Module:
            if (factory := getattr(s, setting)) is not None:
                return CustomHead(factory, inputs, outputs, setting)
            return MLP(inputs, s.hidden, outputs, activation=torch.tanh_, output_gain=gain)

        self.actor = head("actor_head", self.feature_size, outputs, gain=0.01)
        self.critic = head("critic_head", critic_inputs, 1, gain=1.0)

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


class PPOController(Controller):
    """The carry is the GRU's state."""

    def __init__(self, settings: PPO, spec: Spec) -> None:
        super().__init__()
        s, space = settings.resolved(spec), spec.observation_space
        self.actor_keys, self.memory_size = s.actor_keys, s.memory_size if s.recurrent else None
        self.normalizer = ObservationNormalizer(space, vectors=s.normalize_observations, pixels=s.normalize_pixels)
        self.returns = RunningMoments((), eps=1e-5)
        self.distribution = s.make_distribution(spec.action_space)
        self.network = ActorCritic(s, space, self.distribution.size)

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

    def value(self, obs: Tree, carry: Tree, first: Tensor | None, legal: Tensor | None = None) -> Tensor:
        obs = self.normalizer(obs)
        return self.returns.restore(self.network.value(obs, self.network.features(obs, carry, first)))


class RolloutStep(NamedTuple):
    """A step as the rollout keeps it. Its successor is the next row's observation, so each is stored once."""

    obs: Tree
    action: Tree
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    final_value: Tensor  # at a time limit, the value of the final observation
    extras: Acted


class Minibatch(NamedTuple):
    """Each field has one entry for each row. A recurrent agent's rows are sequences, time first."""

    indices: Tensor  # into the agent's `rows`
    obs: Tree  # standardised
    action: Tree
    reward: Tensor
    old_log_prob: Tensor
    advantage: Tensor  # standardised
    value_target: Tensor
    weight: Tensor  # 0 for a filler row; a minibatch's weights add up to about 1


class Prediction(NamedTuple):
    """What the network makes of a minibatch now."""

    features: Tensor  # [rows, features]: what the actor's head reads
    log_prob: Tensor  # [rows], like the other two
    entropy: Tensor
    value: Tensor


class PPOAgent(Agent):
    """A subclass may replace `loss`, `shape_reward`, `add_networks` or `make_optimizer`."""

    controller: PPOController
    explained_variance: Tensor

    def __init__(self, settings: PPO, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings = s = settings_for_run(settings, spec, run)
        self.num_envs, self.device, self.ranks, self.round_steps = run.num_envs, run.device, run.ranks, s.rollout_steps
        rows = s.rollout_steps * run.num_envs
        if s.minibatch_size > rows:
            raise SettingError(
                f"A rollout of {s.rollout_steps} steps x {run.num_envs} environments holds no minibatch of "
                f"{s.minibatch_size}. Lower minibatch_size, or raise rollout_steps or num_envs."
            )
        self.controller = s.controller(spec)
        self.add_networks(spec)
        self.to(run.device)
        self.optimizer = self.make_optimizer()
        self.rollout = Rollout(s.rollout_steps, run.num_envs, self._example_step(spec), run.device)
        self.rows: RolloutStep = self.rollout.rows
        self.last_obs = Buffers.zeros(example_of(spec.observation_space), (run.num_envs,), run.device)
        self.rng, self.bad_reward = Rng(derive_seed(run.seed, "shuffle"), run.device), reward_fault(run.device)
        self.register_buffer("explained_variance", torch.zeros((), device=run.device))

        # The rest lives only from `prepare` to the last minibatch, within one step of the clock.
        self.targets = torch.zeros(rows, 5, device=run.device)  # the last five fields of a Minibatch
        self.order = torch.zeros(rows // s.minibatch_size, s.minibatch_size, dtype=torch.int64, device=run.device)
        self.position = torch.zeros(1, dtype=torch.int64, device=run.device)
        self.sequence_length = s.sequence_length if s.recurrent else 1

    def make_optimizer(self) -> Optimizer:
        return Adam(self.named_parameters(), self.settings.lr, eps=1e-5, max_grad_norm=self.settings.max_grad_norm)

    def observe(self, step: Step) -> None:
        final_value = where_wanted(step.truncated, lambda: self._value_after(step.next_obs, step.extras.features))
        ending = step.terminated, step.truncated, step.valid
        reward = self.reward_to_learn(step)
        self.rollout.add(RolloutStep(step.obs, step.action, reward, *ending, final_value, step.extras))
        tree_copy(self.last_obs.tensors, step.next_obs)

    @torch.no_grad()
    def interrupt(self) -> None:
        latest = self.rollout.latest_rows()
        self.rows.truncated.index_fill_(0, latest, True)
        self.rows.final_value[latest] = self._value_after(self.last_obs.tensors, self.rows.extras.features[latest])

    def anneal(self, clock: Clock) -> None:
        if self._rollout_is_full(clock):
            lr, began = self.optimizer.first_lr, clock.steps - self.rollout.size
            self.optimizer.lr.fill_(linear(lr, 0, clock.total, began) if self.settings.lr_decay else lr)

    def due(self, clock: Clock) -> Iterator[Work]:
        if self._rollout_is_full(clock):
            yield self.prepare
            for _ in range(self.settings.epochs):
                yield self.shuffle
                yield from [self.update] * len(self.order)

    @torch.no_grad()
    def prepare(self) -> None:
        """Turn the rollout into advantages and value targets, and let the normalisers see it."""
        s, rows, controller = self.settings, self.rows, self.controller
        valid = rows.valid & rows.reward.isfinite()
        self.bad_reward.count.add_((rows.valid & ~valid).sum())
        value, next_value = self._values()
        ended = rows.terminated | rows.truncated | ~valid.roll(-self.num_envs)
        by_time = [x.view(-1, self.num_envs) for x in (rows.reward, value, next_value, rows.terminated, ended)]
        advantage = generalized_advantages(*by_time, gamma=s.gamma, lam=s.gae_lambda).flatten()
        target = advantage + value

        if s.normalize_returns:
            controller.returns.update(target, valid)
        controller.normalizer.update(rows.obs, valid)
        mean, variance = masked_moments(advantage, valid, self.ranks)
        self.explained_variance.copy_(1 - variance / masked_moments(target, valid, self.ranks)[1])
        old_log_prob, _ = controller.distribution.score(rows.extras.outputs, rows.action)
        weight = (len(valid) / s.minibatch_size / self.ranks.all_reduce_mean(valid.sum().float())).expand_as(value)
        standardized = (advantage - mean) / (variance.sqrt() + 1e-8)
        columns = rows.reward, old_log_prob, standardized, controller.returns(target), weight
        self.targets.copy_(torch.where(valid[:, None], torch.stack(columns, 1), 0))

    def shuffle(self) -> None:
        """Deal whole sequences into minibatches, time first within each."""
        length, device = self.sequence_length, self.device
        keys = torch.rand(self.rollout.size // length, dtype=torch.float64, device=device, generator=self.rng.generator)
        sequences = keys.argsort()[: self.order.numel() // length].view(len(self.order), 1, -1)
        times = sequences // self.num_envs * length + torch.arange(length, device=device)[:, None]
        self.order.copy_((times * self.num_envs + sequences % self.num_envs).flatten(1))
        self.position.zero_()

    def update(self) -> Metrics:
        batch = self.draw()
        prediction = self.predict(batch)
        losses = checked_result(self.loss(batch, prediction), batch.weight.shape, "loss")
        grad_norm = self.optimizer.minimize(losses.dot(batch.weight))
        return self._statistics(batch, prediction) | {"grad_norm": grad_norm}

    def draw(self) -> Minibatch:
        indices = self.order.index_select(0, self.position)[0]
        self.position.add_(1)
        obs, action, targets = tree_map(
            lambda x: x.index_select(0, indices), (self.rows.obs, self.rows.action, self.targets)
        )
        return Minibatch(indices, self.controller.normalizer(obs), action, *targets.unbind(1))

    def predict(self, batch: Minibatch) -> Prediction:
        acted, controller, network = self.rows.extras, self.controller, self.controller.network
        legal, first = tree_map(lambda x: x.index_select(0, batch.indices), (acted.legal, acted.first))
        sequences = len(batch.indices) // self.sequence_length
        memory = None if acted.memory is None else acted.memory[batch.indices[:sequences]]
        features = network.features(batch.obs, memory, first)
        log_prob, entropy = controller.distribution.score(only_legal(network.actor(features), legal), batch.action)
        return Prediction(features, log_prob, entropy, network.value(batch.obs, features))

    def loss(self, batch: Minibatch, prediction: Prediction) -> Tensor:
        """Each row's loss (Schulman et al., 2017, equation 9)."""
        s, ratio = self.settings, (prediction.log_prob - batch.old_log_prob).exp()
        loss = s.value_weight * td_loss(prediction.value, batch.value_target)
        loss = loss - clipped_surrogate(ratio, batch.advantage, s.clip)
        return loss - s.entropy_bonus * prediction.entropy if s.entropy_bonus else loss

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        fit = {"explained_variance": float(self.explained_variance)} if "value_loss" in metrics else {}
        return fit | {"lr": float(self.optimizer.lr)}

    @torch.no_grad()
    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Format 1 held the successor of every row. A checkpoint's weights are read before this is called."""
        rows = f"{prefix}rollout.fields.tree/"
        successors = {
            name: state.pop(name).to(self.device) for name in list(state) if name.startswith(f"{rows}next_obs")
        }
        if successors:
            last = self.last_obs.state_dict(prefix=f"{prefix}last_obs.")
            next_obs = [successors[name.replace(f"{prefix}last_obs.tree", f"{rows}next_obs")] for name in last]
            latest = (state[f"{prefix}rollout.cursor"].to(self.device) - self.num_envs) % self.rollout.size
            state |= {name: x[latest] for name, x in zip(last, next_obs, strict=True)}
            in_order, features = iter(next_obs), state[f"{rows}extras/features"].to(self.device)
            values = self._value_after(tree_map(lambda _: next(in_order), self.last_obs.tensors), features)
            state[f"{rows}final_value"] = torch.where(state[f"{rows}truncated"].to(self.device), values, 0)

    @torch.no_grad()
    def _statistics(self, batch: Minibatch, prediction: Prediction) -> Metrics:
        log_ratio, clip = prediction.log_prob - batch.old_log_prob, self.settings.clip
        ratio = log_ratio.exp()
        per_row = {
            "policy_loss": -clipped_surrogate(ratio, batch.advantage, clip),
            "value_loss": td_loss(prediction.value, batch.value_target),
            "entropy": prediction.entropy,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": ((ratio - 1).abs() > clip).float(),
        }
        return dict(zip(per_row, torch.stack(list(per_row.values())).mv(batch.weight).unbind(), strict=True))

    def _values(self) -> tuple[Tensor, Tensor]:
        """Of each row's observation and of its true successor, in reward units."""
        rows, controller, features = self.rows, self.controller, self.rows.extras.features
        with eval_mode(controller):
            own_inputs = None if controller.network.critic_encoder is None else controller.normalizer(rows.obs)
            value = controller.returns.restore(controller.network.value(own_inputs, features))
            last_value = self._value_after(self.last_obs.tensors, features[-self.num_envs :])
        return value, torch.where(rows.truncated, rows.final_value, torch.cat([value[self.num_envs :], last_value]))

    def _value_after(self, next_obs: Tree, features: Tensor) -> Tensor:
        """Of the observations that followed these features within their episodes."""
        if not self.settings.recurrent:
            return self.controller.value(next_obs, None, None)
        return self.controller.value(next_obs, features, torch.zeros_like(features[:, 0], dtype=torch.bool))

    def _rollout_is_full(self, clock: Clock) -> bool:
        return clock.steps > clock.previous and clock.steps % self.rollout.size == 0

    def _example_step(self, spec: Spec) -> RolloutStep:
        controller, flag, number = self.controller, torch.zeros((), dtype=torch.bool), torch.zeros(())
        features, outputs = torch.zeros(controller.network.feature_size), torch.zeros(controller.distribution.size)
        memory, first = (features, flag) if self.settings.recurrent else (None, None)
        acted = Acted(features, outputs, outputs.bool() if spec.masked else None, memory, first)
        obs, action = example_of(spec.observation_space), example_of(spec.action_space)
        return RolloutStep(obs, action, number, flag, flag, flag, number, acted)
