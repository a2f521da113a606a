"""Model-predictive control: learn a world model, and plan through it at every step (Chua et al., 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from hotloop.agents.advice import require_actions, ways_with_a_dataset
from hotloop.agents.common import anneal_lr, checked_optimizer
from hotloop.agents.off_policy import off_policy_defaults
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
    settings_for_run,
)
from hotloop.docstrings import explaining_fields
from hotloop.errors import DatasetError, SettingError, SpaceError
from hotloop.nets.distributions import only_legal
from hotloop.nets.encoders import Encoder, has_image
from hotloop.nets.mlp import HeadFactory
from hotloop.optim import Adam, Optimizer, updates_due
from hotloop.planning.cem import CrossEntropySearch, next_start, require_enough_plans
from hotloop.planning.rollouts import Score, score_plans
from hotloop.planning.shooting import Rule, ShootingSearch, one_hot
from hotloop.planning.world_model import Fit, WorldModel
from hotloop.replay.chunks import ChunkReplay
from hotloop.replay.windows import Chunks
from hotloop.settings import (
    Count,
    DefaultCount,
    DefaultNumber,
    Fraction,
    Positive,
    Range,
    Rate,
    WholeNumber,
    Widths,
    fill_defaults,
    suggesting_names,
)
from hotloop.system.seeds import Rng
from hotloop.trees import Tree, tree_map

PLANS_PER_DIMENSION, DISCRETE_PLANS, PLANS_PER_ELITE = 40, 400, 8


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class MPC(Settings):
    """Model-predictive control: learns an ensemble of dynamics models, and plans through it at every step.

    It plans Box actions by the cross-entropy method, and Discrete ones by random shooting.
    """

    horizon: Count = 25
    """Steps in a plan. A reward further ahead is not seen."""
    population: Count | None = None
    """Plans that are tried at once. By default 40 for each dimension of a Box, or 400 with Discrete actions."""
    elites: Count | None = None
    """How many of the best plans the next draws are fitted to. By default an eighth of the population. Box actions
    only."""
    iterations: Count = 3
    """Rounds of drawing plans and refitting to the best, for each decision. Box actions only."""
    smoothing: Fraction = 0.25
    """The share of the old mean and variance that a refit keeps. Box actions only."""
    warm_start: bool = True
    """Begin each search from the rest of the last plan. Box actions only."""
    rule: Rule = "mean"
    """Whether a first action is valued by the mean or by the best of its plans. Discrete actions only."""
    rollouts: Count | None = None
    """Rollouts that score each plan. By default one by every member of the ensemble, or 1 with Discrete actions."""
    gamma: Fraction = 1.0
    """The discount per step of a plan."""
    hidden: Widths = (64, 64)
    """Layer widths of each member of the ensemble."""
    ensemble: Count = 5
    """The number of networks in the model's ensemble."""
    lr: Rate = 2e-3
    """Adam's learning rate at the start. A function of the run's progress, from 0 to 1, gives a schedule."""
    lr_decay: bool = True
    """Lower the learning rate linearly to 0 over pretraining, and again over the run."""
    batch_size: Count = DefaultCount(64)
    """Transitions per update, for each member of the ensemble. The default grows with more than 16 environments."""
    max_grad_norm: Positive | None = 10.0
    """The gradient is scaled down if its norm is above this. None sets no limit."""
    capacity: Count = DefaultCount(100_000)
    """Transitions that the replay holds. The default grows with more than 16 environments."""
    learning_starts: WholeNumber = DefaultCount(200)
    """Steps before the first update, until which actions are random. The default grows with more than 16
    environments."""
    updates_per_step: Positive = DefaultNumber(2.0)
    """Updates of the model for each transition that is collected. The default falls with more than 16 environments."""
    epsilon: Fraction = 0.05
    """The probability of a random action in training, once there is a model."""
    held_out: Annotated[float, Range(0, 0.5)] = 0.05
    """The share of transitions that is never learned from, on which the log's held_out_error is measured."""
    head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces each member's MLP."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.elites and self.population:
            require_enough_plans(self.elites, self.population)

    def abilities(self, has_rewards: bool) -> Abilities:
        return Abilities(takes_dataset=True, pretrains=True)

    def resolved(self, spec: Spec) -> Any:
        if not isinstance(spec.action_space, Box):
            return fill_defaults(self, {"population": DISCRETE_PLANS, "rollouts": 1})
        population = self.population or PLANS_PER_DIMENSION * spec.action_space.shape[0]
        # If plans met different members, the elites would just be those that met the most optimistic one.
        defaults = {"population": population, "elites": -(-population // PLANS_PER_ELITE), "rollouts": self.ensemble}
        return fill_defaults(self, defaults)

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        return off_policy_defaults(
            num_envs,
            batch_size=MPC.batch_size,
            updates_per_step=MPC.updates_per_step,
            learning_starts=MPC.learning_starts,
            capacity=MPC.capacity,
        )

    def controller(self, spec: Spec) -> "MPCController":
        if has_image(spec.observation_space):
            raise SpaceError(
                "MPC predicts the next observation value by value, and cannot model images. "
                f"Give it a state vector, or use PPO with an environment. {ways_with_a_dataset(spec)}"
            )
        require_actions(spec, "MPC", Box, Discrete)
        if isinstance(spec.action_space, Discrete):
            return DiscreteController(self, spec, int(spec.action_space.n))
        assert isinstance(spec.action_space, Box)
        if not (is_bounded := np.isfinite(spec.action_space.high)).all():
            raise SpaceError(
                f"Action dimension {is_bounded.argmin()} is unbounded, and MPC draws its plans between bounds. "
                "Give the action space finite ones."
            )
        return BoxController(self, spec, len(is_bounded))

    def build(self, spec: Spec, run: Run) -> "MPCAgent":
        return MPCAgent(self, spec, run)


class MPCController(Controller):
    """The model, and what planning through it takes for either kind of action."""

    def __init__(self, settings: MPC, spec: Spec, action_size: int) -> None:
        super().__init__()
        self.settings = settings.resolved(spec)
        self.encoder = Encoder(spec.observation_space)  # without images it has no weights: it joins and one-hots
        self.model = WorldModel(
            self.encoder.features, action_size, settings.hidden, settings.ensemble, head=settings.head
        )

    def export_noise(self, deterministic: bool) -> None:
        raise SettingError(
            "MPC has no policy network to export: it plans anew, with random draws, at every step. Ship it with "
            "policy.save, or imitate it with hl.record and FMQ and export that."
        )

    def model_action(self, action: Tensor) -> Tensor:
        """An action as the model reads it."""
        return action

    def scorer(self, obs: Tree, generator: torch.Generator) -> Score:
        model, s = partial(self.model.forward, generator=generator), self.settings
        return partial(score_plans, model, self.encoder(obs).float(), gamma=s.gamma, rollouts=s.rollouts)

    def acts_at_random(self, first: Tensor, generator: torch.Generator) -> Tensor:
        """[rows, 1]: the share epsilon of them, or all while the model has learned nothing."""
        uniforms = torch.rand(len(first), 1, device=first.device, generator=generator)
        return (uniforms < self.settings.epsilon) | (self.model.states.count == 0)


class BoxController(MPCController):
    """The carry is where the next search starts."""

    high: Tensor

    def __init__(self, settings: MPC, spec: Spec, action_size: int) -> None:
        super().__init__(settings, spec, action_size)
        s = self.settings
        self.search = CrossEntropySearch(s.population, s.elites, s.iterations, s.smoothing, tolerance=0.0)
        self.register_buffer("high", torch.ones(action_size), persistent=False)

    def initial_carry(self, n: int) -> Tree:
        return self._middle(n) if self.settings.warm_start else None

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        plan = self._plan(self.scorer(obs, generator), carry, first, generator)
        action = plan[:, 0].contiguous()
        if explore:
            random = torch.empty_like(action).uniform_(-1, 1, generator=generator)
            action = torch.where(self.acts_at_random(first, generator), random, action)
        return Decision(action, None if carry is None else next_start(plan, -self.high, self.high))

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        generator = Rng(0, first.device).generator
        score = self.scorer(obs, generator)
        return score(self._plan(score, carry, first, generator).transpose(0, 1)[:, None])[0]

    def _plan(self, score: Score, carry: Tree, first: Tensor, generator: torch.Generator) -> Tensor:
        start = self._middle(len(first)) if carry is None else torch.where(first[:, None, None], 0, carry)
        return self.search(score, start, -self.high, self.high, generator)

    def _middle(self, rows: int) -> Tensor:
        return self.high.new_zeros(rows, self.settings.horizon, len(self.high))


class DiscreteController(MPCController):
    """Only the first action of a plan is kept legal: the model does not predict masks."""

    def __init__(self, settings: MPC, spec: Spec, action_size: int) -> None:
        super().__init__(settings, spec, action_size)
        self.search = ShootingSearch(settings.horizon, self.settings.population, settings.rule)

    def model_action(self, action: Tensor) -> Tensor:
        return one_hot(action, self.model.action_size).float()

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        values = self._values(obs, first, generator, legal)
        if explore:
            random = only_legal(torch.empty_like(values).uniform_(generator=generator), legal)
            values = torch.where(self.acts_at_random(first, generator), random, values)
        return Decision(values.argmax(1))

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        return self._values(obs, first, Rng(0, first.device).generator, legal).amax(1)

    def _values(self, obs: Tree, first: Tensor, generator: torch.Generator, legal: Tensor | None) -> Tensor:
        legal = first.new_ones(len(first), self.model.action_size) if legal is None else legal
        return self.search(self.scorer(obs, generator), legal, generator, torch.float32)


def is_held_out(slots: Tensor, share: float) -> Tensor:
    """A hash of the slot, by the golden ratio, whose multiples spread evenly whatever the episodes' length."""
    return (slots + 1) * 0x9E3779B9 % 2**32 < int(share * 2**32)


class MPCAgent(Agent):
    """The agent that `hl.MPC` builds.

    A subclass may replace `loss`, `shape_reward`, `add_networks` or `make_optimizer`.

    Args:
        settings: The `hl.MPC` that builds this agent. `self.settings` holds it with every default filled in.
        spec: The observation and action spaces of one environment, in training units.
        run: The device, the number of environments, the seed and the dataset of this run.
    """

    controller: MPCController
    off_policy = True

    def __init__(self, settings: MPC, spec: Spec, run: Run) -> None:
        super().__init__()
        if run.dataset is not None and run.dataset.reward is None:
            raise DatasetError(f"MPC learns the reward, and this dataset has none. {ways_with_a_dataset(spec)}")
        self.settings = s = settings_for_run(settings, spec, run)
        self.device, self.rows_per_update, self.controller = run.device, s.ensemble * s.batch_size, s.controller(spec)
        self.add_networks(spec)
        self.to(run.device)
        self.optimizer = checked_optimizer(self.make_optimizer())
        self.replay = ChunkReplay(s.capacity, spec, run, gamma=1.0)

    def make_optimizer(self) -> Optimizer:
        """Make the optimiser for all the agent's parameters. Its first rate is where the schedule starts."""
        return Adam(self.named_parameters(), self.settings.lr, max_grad_norm=self.settings.max_grad_norm)

    def observe(self, step: Step) -> None:
        self.replay.store(step._replace(reward=self.reward_to_learn(step)))

    def interrupt(self) -> None:
        self.replay.interrupt()

    def anneal(self, clock: Clock) -> None:
        anneal_lr(self.optimizer, clock, self.settings.lr_decay)

    anneal_offline = anneal

    def due(self, clock: Clock) -> Iterator[Work]:
        for _ in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            yield self.fit_model

    def due_offline(self, clock: Clock) -> Iterator[Work]:
        yield self.fit_model_offline

    def fit_model(self) -> Metrics:
        # The replay draws its rows in storage order, which would give each member one period of the run.
        replay, rows = self.replay, self.rows_per_update
        shuffled = torch.rand(rows, device=replay.device, generator=replay.rng.generator).argsort()
        return self._update(tree_map(lambda x: x[shuffled], replay.draw(rows)))

    def fit_model_offline(self) -> Metrics:
        return self._update(self.replay.draw_offline(self.rows_per_update))

    def loss(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor, terminated: Tensor) -> Fit:
        """Compute the model's loss for each row.

        Args:
            state: The observations as flat vectors, `[rows, state_size]`.
            action: The actions `[rows, action_size]`: from -1 to 1 for a Box, and one-hot for Discrete ones.
            reward: The rewards, `[rows]`.
            next_state: The states that followed, `[rows, state_size]`.
            terminated: Whether the task ended, bool `[rows]`. A time limit is not a termination.

        Returns:
            A pair of tensors `[rows]`: the losses, and the squared errors that the log shows.
        """
        return self.controller.model.fit(state, action, reward, next_state, terminated)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """Each error was averaged over all rows, since one batch may hold none of its kind."""
        if (share := metrics.get("held_out_share")) is None:
            return {}
        shares = {"training_error": 1 - share, "held_out_error": share}
        errors = {name: metrics[name] / part if part else math.nan for name, part in shares.items()}
        return errors | {"lr": float(self.optimizer.lr)}

    def _update(self, batch: Chunks) -> Metrics:
        controller, model, s = self.controller, self.controller.model, self.settings
        state, next_state = controller.encoder(batch.obs).float(), controller.encoder(batch.next_obs).float()
        terminated, held_out = batch.discount == 0, is_held_out(batch.indices, s.held_out)
        model.standardize(state, batch.reward, next_state, terminated, ~held_out)
        losses, errors = self.loss(state, controller.model_action(batch.action), batch.reward, next_state, terminated)
        loss = torch.where(held_out, 0, losses).mean()
        return {
            "loss": loss.detach(),
            "grad_norm": self.optimizer.minimize(loss),
            "training_error": torch.where(held_out, 0, errors).mean(),
            "held_out_error": torch.where(held_out, errors, 0).mean(),
            "held_out_share": held_out.float().mean(),
        }
