"""PPO's rollout and its update."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Dict
from torch import Tensor

from hotloop.agents.common import checked_optimizer
from hotloop.agents.ppo.controller import Acted, PPOController
from hotloop.agents.ppo.kl_rules import KLRules
from hotloop.contract import Agent, Clock, Metrics, Run, Spec, Step, Work, checked_result, settings_for_run
from hotloop.errors import SettingError, warn
from hotloop.graphs.faults import reward_fault
from hotloop.graphs.state import Buffers
from hotloop.kernels.fused import advantages
from hotloop.kernels.shortcuts import where_wanted
from hotloop.losses import clipped_surrogate, clipped_value_loss, td_loss
from hotloop.nets.distributions import ActionDistribution, only_legal
from hotloop.nets.frames import push_frame
from hotloop.nets.modes import eval_mode
from hotloop.nets.normalizers import masked_moments
from hotloop.optim import Adam, Optimizer, Scheduled, linear
from hotloop.replay.rollout import Rollout
from hotloop.spaces.structure import example_of
from hotloop.system.seeds import Rng, derive_seed
from hotloop.trees import Tree, tree_copy, tree_map


class RolloutStep(NamedTuple):
    """A step as the rollout keeps it. Its successor is the next row's observation, so each is stored once."""

    obs: Tree  # or with `frame_stack`, the stack that ends with it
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
    old_value: Tensor  # in the units of `value_target`


class Prediction(NamedTuple):
    """What the network makes of a minibatch now."""

    features: Tensor  # [rows, features]: what the actor's head reads
    log_prob: Tensor  # [rows], like the next two
    entropy: Tensor
    value: Tensor
    outputs: Tensor  # [rows, size]: the actor's logits, or its means


class PPOAgent(Agent):
    """The agent that `hl.PPO` builds.

    A subclass may replace `loss`, `draw`, `shape_reward`, `add_networks` or `make_optimizer`.

    Args:
        settings: The `hl.PPO` that builds this agent. `self.settings` holds it with every default filled in.
        spec: The observation and action spaces of one environment, in training units.
        run: The device, the number of environments, the seed and the dataset of this run.
    """

    controller: PPOController
    explained_variance: Tensor

    def __init__(self, settings: Any, spec: Spec, run: Run) -> None:
        super().__init__()
        self.settings = s = settings_for_run(settings, spec, run)
        s.require_one_rule_for_each()
        self.num_envs, self.device, self.ranks, self.round_steps = run.num_envs, run.device, run.ranks, s.rollout_steps
        rows = s.rollout_steps * run.num_envs
        self.sequence_length = s.sequence_length if s.recurrent else 1
        count, self.minibatch_size = self._split(rows)
        if s.actor_keys is None and isinstance(space := spec.observation_space, Dict) and "critic" in space.spaces:
            warn(
                "The actor sees the observation's 'critic' too, which usually holds what a real robot cannot sense. "
                f"Give actor_keys and critic_keys, from among {list(space.spaces)}."
            )
        self.controller = s.controller(spec)
        self.add_networks(spec)
        self.to(run.device)
        self.optimizer = checked_optimizer(self.make_optimizer())
        self.clip = Scheduled("clip", s.clip, run.device)
        self.entropy_bonus = Scheduled("entropy_bonus", s.entropy_bonus, run.device)
        self.kl_rules = KLRules(s, self.controller.distribution, run) if s.adaptive_kl or s.target_kl else None
        example = self._example_step(spec)
        self.rollout = Rollout(s.rollout_steps, run.num_envs, example, run.device)
        self.rows: RolloutStep = self.rollout.rows
        self.last_obs = Buffers.zeros(example.obs, (run.num_envs,), run.device)
        self.rng, self.bad_reward = Rng(derive_seed(run.seed, "shuffle"), run.device), reward_fault(run.device)
        self.register_buffer("explained_variance", torch.zeros((), device=run.device))

        # The rest lives only from `prepare` to the last minibatch, within one step of the clock.
        self.targets = torch.zeros(rows, 6, device=run.device)  # the last six fields of a Minibatch
        self.order = torch.zeros(count, self.minibatch_size, dtype=torch.int64, device=run.device)
        self.position = torch.zeros(1, dtype=torch.int64, device=run.device)

    def make_optimizer(self) -> Optimizer:
        """Make the optimiser for all the agent's parameters. Its first rate is where the schedule starts."""
        s = self.settings
        clipping = {"max_grad_norm": s.max_grad_norm, "clip_each_group": s.clip_gradients_separately}
        return Adam(self.parameter_groups(), s.lr, eps=s.adam_eps, weight_decay=s.weight_decay, **clipping)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Group the parameters for an optimiser. With `clip_gradients_separately`, the critic's are a group apart."""
        network = self.controller.network
        critics = [network.critic, network.critic_encoder] if self.settings.clip_gradients_separately else []
        apart = {parameter for part in critics if part is not None for parameter in part.parameters()}
        return [
            {"params": [(name, x) for name, x in self.named_parameters() if x not in apart]},
            {"params": [(name, x) for name, x in self.named_parameters() if x in apart]},
        ]

    def observe(self, step: Step) -> None:
        obs, next_obs, acted = step.obs, step.next_obs, step.extras
        if acted.frames is not None:
            obs, acted = acted.frames, acted._replace(frames=None)
            next_obs = push_frame(obs, next_obs, torch.zeros_like(step.valid))
        final_value = where_wanted(step.truncated, lambda: self._value_after(next_obs, acted.features))
        ending = step.terminated, step.truncated, step.valid
        reward = self.reward_to_learn(step, self.settings.reward_clip)
        self.rollout.add(RolloutStep(obs, step.action, reward, *ending, final_value, acted))
        tree_copy(self.last_obs.tensors, next_obs)

    @torch.no_grad()
    def interrupt(self) -> None:
        latest = self.rollout.latest_rows()
        self.rows.truncated.index_fill_(0, latest, True)
        self.rows.final_value[latest] = self._value_after(self.last_obs.tensors, self.rows.extras.features[latest])

    def anneal(self, clock: Clock) -> None:
        if self._rollout_is_full(clock) and not self.settings.adaptive_kl:
            lr, began = self.optimizer.first_lr, clock.steps - self.rollout.size
            self.optimizer.lr.fill_(linear(lr, 0, clock.total, began) if self.settings.lr_decay else lr)

    def due(self, clock: Clock) -> Iterator[Work]:
        if not self._rollout_is_full(clock):
            return iter([])
        epoch: list[Work] = [self.shuffle, *[self.update] * len(self.order)]
        work: list[Work] = [self.prepare, *epoch * self.settings.epochs]
        if self.kl_rules is not None:  # afterwards, so that the divergence shows only what the updates have done
            work.append(self.measure_observations)
        return iter(work)

    @torch.no_grad()
    def prepare(self) -> None:
        """Turn the rollout into advantages and value targets, and let the normalisers see it."""
        s, rows, controller = self.settings, self.rows, self.controller
        valid = rows.valid & rows.reward.isfinite()
        self.bad_reward.count.add_((rows.valid & ~valid).sum())
        value, next_value = self._values()
        ended = rows.terminated | rows.truncated | ~valid.roll(-self.num_envs)
        by_time = [x.view(-1, self.num_envs) for x in (rows.reward, value, next_value, rows.terminated, ended)]
        advantage = advantages(*by_time, gamma=s.gamma, lam=s.gae_lambda).flatten()
        target = advantage + value

        old_value = controller.returns(value)  # what the critic itself gave, before its units move
        if s.normalize_returns:
            controller.returns.update(target, valid)
        if self.kl_rules is None:
            self.measure_observations()
        else:
            self.kl_rules.begin_round()
        mean, variance = masked_moments(advantage, valid, self.ranks)
        self.explained_variance.copy_(1 - variance / masked_moments(target, valid, self.ranks)[1])
        old_log_prob, _ = controller.distribution.score(rows.extras.outputs, rows.action)
        weight = (len(valid) / self.minibatch_size / self.ranks.all_reduce_mean(valid.sum().float())).expand_as(value)
        standardized = (advantage - mean) / (variance.sqrt() + 1e-8)
        columns = rows.reward, old_log_prob, standardized, controller.returns(target), weight, old_value
        self.targets.copy_(torch.where(valid[:, None], torch.stack(columns, 1), 0))

    @torch.no_grad()
    def measure_observations(self) -> None:
        rows = self.rows
        newest = rows.obs if self.settings.frame_stack == 1 else tree_map(lambda x: x[:, -1], rows.obs)
        self.controller.normalizer.update(newest, rows.valid & rows.reward.isfinite())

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
        loss, statistics = losses.dot(batch.weight), self._statistics(batch, prediction)
        if self.kl_rules is None:
            return statistics | {"grad_norm": self.optimizer.minimize(loss)}
        statistics |= self.kl_rules.apply(self._divergence(batch, prediction), self.optimizer.lr)
        return statistics | {"grad_norm": self.optimizer.minimize(loss, unless=self.kl_rules.has_stopped)}

    def draw(self) -> Minibatch:
        """Take the next minibatch of the current epoch.

        Returns:
            A named tuple with one entry for each row in each of its fields: `indices` into the rollout, the
            standardised `obs`, `action`, `reward`, `old_log_prob`, the standardised `advantage`, `value_target`,
            `weight` and `old_value`. The weights add up to about 1, and are 0 where a row is no real transition.
        """
        indices = self.order.index_select(0, self.position)[0]
        self.position.add_(1)
        obs, action, targets = tree_map(
            lambda x: x.index_select(0, indices), (self.rows.obs, self.rows.action, self.targets)
        )
        return Minibatch(indices, self.controller.inputs(obs), action, *targets.unbind(1))

    def predict(self, batch: Minibatch) -> Prediction:
        acted, controller, network = self.rows.extras, self.controller, self.controller.network
        legal, first = tree_map(lambda x: x.index_select(0, batch.indices), (acted.legal, acted.first))
        sequences = len(batch.indices) // self.sequence_length
        memory = None if acted.memory is None else acted.memory[batch.indices[:sequences]]
        features = network.features(batch.obs, memory, first)
        outputs = only_legal(network.actor(features), legal)
        log_prob, entropy = controller.distribution.score(outputs, batch.action)
        return Prediction(features, log_prob, entropy, network.value(batch.obs, features), outputs)

    def loss(self, batch: Minibatch, prediction: Prediction) -> Tensor:
        """Compute each row's loss (Schulman et al., 2017, equation 9).

        Args:
            batch: The minibatch that `draw` gave.
            prediction: What the networks make of it now: the actor's `features` and `outputs`, and each row's
                `log_prob`, `entropy` and `value`.

        Returns:
            The losses `[rows]`, which the update sums with the weights `batch.weight`.
        """
        s, ratio = self.settings, (prediction.log_prob - batch.old_log_prob).exp()
        loss = s.value_weight * self._value_loss(batch, prediction)
        loss = loss - clipped_surrogate(ratio, batch.advantage, self.clip.value)
        return loss - self.entropy_bonus.value * prediction.entropy if s.entropy_bonus else loss

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        fit = {"explained_variance": float(self.explained_variance)} if "value_loss" in metrics else {}
        distribution = self.controller.distribution
        deviations = distribution.deviations() if isinstance(distribution, ActionDistribution) else []
        noise = {"action_std": torch.cat(deviations).mean().item()} if deviations else {}
        return fit | noise | {"lr": float(self.optimizer.lr)}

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

    def _split(self, rows: int) -> tuple[int, int]:
        """How many minibatches an epoch has, and the rows of each. Rows that are left over differ in each epoch."""
        s, length = self.settings, self.sequence_length
        size = rows // length // s.minibatches * length if s.minibatches else s.minibatch_size
        if not 0 < size <= rows:
            wanted = f"{s.minibatches} minibatches" if s.minibatches else f"minibatch of {size}"
            raise SettingError(
                f"A rollout of {s.rollout_steps} steps x {self.num_envs} environments holds no {wanted}. "
                f"Lower {'minibatches' if s.minibatches else 'minibatch_size'}, or raise rollout_steps or num_envs."
            )
        return s.minibatches or rows // size, size

    def _value_loss(self, batch: Minibatch, prediction: Prediction) -> Tensor:
        if self.settings.value_clip is None:
            return td_loss(prediction.value, batch.value_target)
        return clipped_value_loss(prediction.value, batch.old_value, batch.value_target, self.settings.value_clip)

    @torch.no_grad()
    def _divergence(self, batch: Minibatch, prediction: Prediction) -> Tensor:
        """The mean KL(rollout's policy || current policy). Rows that a subclass's `draw` has appended are left out."""
        assert self.kl_rules is not None
        drawn = slice(self.minibatch_size)
        old_outputs = self.rows.extras.outputs.index_select(0, batch.indices[drawn])
        log_ratio = (prediction.log_prob - batch.old_log_prob)[drawn]
        return self.kl_rules.divergence(old_outputs, prediction.outputs[drawn], log_ratio, batch.weight[drawn])

    @torch.no_grad()
    def _statistics(self, batch: Minibatch, prediction: Prediction) -> Metrics:
        log_ratio, clip = prediction.log_prob - batch.old_log_prob, self.clip.value
        ratio = log_ratio.exp()
        per_row = {
            "policy_loss": -clipped_surrogate(ratio, batch.advantage, clip),
            "value_loss": self._value_loss(batch, prediction),
            "entropy": prediction.entropy,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": ((ratio - 1).abs() > clip).float(),
        }
        return dict(zip(per_row, torch.stack(list(per_row.values())).mv(batch.weight).unbind(), strict=True))

    def _values(self) -> tuple[Tensor, Tensor]:
        """Of each row's observation and of its true successor, in reward units."""
        rows, controller, features = self.rows, self.controller, self.rows.extras.features
        with eval_mode(controller):
            own_inputs = None if controller.network.critic_encoder is None else controller.inputs(rows.obs)
            value = controller.returns.restore(controller.network.value(own_inputs, features))
            last_value = self._value_after(self.last_obs.tensors, features[-self.num_envs :])
        return value, torch.where(rows.truncated, rows.final_value, torch.cat([value[self.num_envs :], last_value]))

    def _value_after(self, next_obs: Tree, features: Tensor) -> Tensor:
        """Of the observations that followed these features within their episodes."""
        if not self.settings.recurrent:
            return self.controller.value_of(next_obs, None, None)
        return self.controller.value_of(next_obs, features, torch.zeros_like(features[:, 0], dtype=torch.bool))

    def _rollout_is_full(self, clock: Clock) -> bool:
        return clock.steps > clock.previous and clock.steps % self.rollout.size == 0

    def _example_step(self, spec: Spec) -> RolloutStep:
        controller, flag, number = self.controller, torch.zeros((), dtype=torch.bool), torch.zeros(())
        features, outputs = torch.zeros(controller.network.feature_size), torch.zeros(controller.distribution.size)
        memory, first = (features, flag) if self.settings.recurrent else (None, None)
        acted = Acted(features, outputs, outputs.bool() if spec.masked else None, memory, first)
        obs, action = example_of(spec.observation_space), example_of(spec.action_space)
        if (frames := self.settings.frame_stack) > 1:
            obs = tree_map(lambda x: torch.stack([x] * frames), obs)
        return RolloutStep(obs, action, number, flag, flag, flag, number, acted)
