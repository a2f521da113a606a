"""Behaviour cloning (Pomerleau, 1988): supervised learning of a dataset's actions, for any action space."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium as gym
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from hotloop.agents.common import anneal_lr, checked_optimizer, default_frame_stack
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
from hotloop.docstrings import explaining_fields
from hotloop.errors import SettingError
from hotloop.nets.distributions import ActionDistribution, only_legal
from hotloop.nets.encoders import Encoder, EncoderFactory, has_image
from hotloop.nets.frames import empty_stacks, join_frames, push_frame
from hotloop.nets.mlp import MLP, CustomHead, HeadFactory
from hotloop.nets.normalizers import FeatureMoments, ObservationNormalizer
from hotloop.optim import Adam, Optimizer
from hotloop.replay.samplers import Uniform
from hotloop.replay.store import FrozenStore, Store
from hotloop.replay.windows import frame_stack
from hotloop.settings import Count, NonNegative, Positive, Rate, Widths, fill_defaults, suggesting_names
from hotloop.spaces.structure import example_of, space_tree, stacked_space
from hotloop.system.seeds import Rng, derive_seed
from hotloop.trees import Tree, tree_leaves, tree_map

VECTOR_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "batch_size": 256, "hidden": (128, 128)}
IMAGE_DEFAULTS: dict[str, Any] = {"lr": 3e-4, "batch_size": 32, "hidden": ()}
MEASURED_ROWS = 8192  # drawn to estimate the statistics of observations and actions


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class BC(Settings):
    """Behaviour cloning, for any action space. A setting left at None is chosen to suit the observations."""

    lr: Rate | None = None
    """Adam's learning rate at the start. By default 1e-3, or 3e-4 with images. A function of the run's progress, from 0
    to 1, gives a schedule."""
    lr_decay: bool = True
    """Lower the learning rate linearly to 0 over pretraining."""
    batch_size: Count | None = None
    """Steps of the dataset per update. By default 256, or 32 with images."""
    hidden: Widths | None = None
    """Layer widths after the encoder. By default (128, 128), or no layers with images."""
    layer_norm: bool = False
    """Put LayerNorm in each hidden layer."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay: each update shrinks the weights by this times the learning rate."""
    max_grad_norm: Positive | None = 10.0
    """The gradient is scaled down if its norm is above this. None sets no limit."""
    normalize_observations: bool = True
    """Standardise vector observations by the dataset's statistics."""
    frame_stack: Count | None = None
    """How many of the latest observations the network reads. By default 1, or 4 if the observation is one greyscale
    image."""
    encoder: EncoderFactory | None = None
    """Your own encoder: a function from the observation space to a module that gives `[batch, features]`."""
    head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces the MLP after the encoder."""

    def abilities(self, has_rewards: bool) -> Abilities:
        return Abilities(learns_online=False, takes_dataset=True, pretrains=True)

    def resolved(self, spec: Spec) -> Any:
        space = spec.observation_space
        defaults = IMAGE_DEFAULTS if has_image(space) else VECTOR_DEFAULTS
        return fill_defaults(self, defaults | {"frame_stack": default_frame_stack(space)})

    def frames_seen(self) -> int:
        return self.frame_stack or 1

    def controller(self, spec: Spec) -> "BCController":
        return BCController(self, spec)

    def build(self, spec: Spec, run: Run) -> "BCAgent":
        return BCAgent(self, spec, run)


class ActionUnits(nn.Module):
    """Standardises each Box that lacks a bound, and so may have any scale. Other actions are already of size 1."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__()

        def part(leaf: gym.Space) -> nn.Module:
            is_unbounded = isinstance(leaf, Box) and not leaf.is_bounded()
            return FeatureMoments(leaf.shape or (), clip=None) if is_unbounded else nn.Identity()

        self._tree = [tree_map(part, space_tree(space))]  # in a list, or a lone module would be registered twice
        self.parts = nn.ModuleList(tree_leaves(self._tree[0]))

    def forward(self, action: Tree) -> Tree:
        return tree_map(lambda part, x: part(x), self._tree[0], action)

    def restore(self, standard: Tree) -> Tree:
        return tree_map(
            lambda part, x: x if isinstance(part, nn.Identity) else part.restore(x), self._tree[0], standard
        )

    def update(self, action: Tree, valid: Tensor) -> None:
        tree_map(lambda part, x: isinstance(part, nn.Identity) or part.update(x, valid), self._tree[0], action)


class BCController(Controller):
    """Plays the most likely legal action, or else draws one. The carry is the stack of latest observations."""

    is_measured: Tensor

    def __init__(self, settings: BC, spec: Spec) -> None:
        super().__init__()
        s, space = settings.resolved(spec), spec.observation_space
        self.frame_stack, self.example = s.frame_stack, example_of(space)
        self.normalizer = ObservationNormalizer(space, vectors=s.normalize_observations)
        self.action_units = ActionUnits(spec.action_space)
        self.register_buffer("is_measured", torch.tensor(False))  # whether those two have their statistics
        self.distribution = ActionDistribution(spec.action_space)
        self.encoder = Encoder(stacked_space(space, s.frame_stack), s.encoder)
        features, outputs = self.encoder.features, self.distribution.size
        self.head = (
            MLP(features, s.hidden, outputs, layer_norm=s.layer_norm)
            if s.head is None
            else CustomHead(s.head, features, outputs, "head")
        )

    def forward(self, obs: Tree) -> Tensor:
        """The distribution's inputs, [rows, size]: logits, and the means of a Box."""
        obs = self.normalizer(obs)
        return self.head(self.encoder(join_frames(obs) if self.frame_stack > 1 else obs))

    def initial_carry(self, n: int) -> Tree:
        return empty_stacks(self.example, n, self.frame_stack, self.is_measured.device)

    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        if carry is not None:
            obs = carry = push_frame(carry, obs, first)
        action = self.distribution.choose(only_legal(self(obs), legal), generator if explore else None)
        return Decision(self.action_units.restore(action), carry)

    def action_probabilities(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tree:
        outputs = self(obs if carry is None else push_frame(carry, obs, first))
        return self.distribution.probabilities(only_legal(outputs, legal))

    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        raise SettingError("A cloned policy has no critic, and so no value. Use hl.evaluate to measure its return.")


class BCAgent(Agent):
    """The agent that `hl.BC` builds. A subclass may replace `loss`, `add_networks` or `make_optimizer`.

    Args:
        settings: The `hl.BC` that builds this agent. `self.settings` holds it with every default filled in.
        spec: The observation and action spaces of one environment, in training units.
        run: The device, the number of environments, the seed and the dataset of this run.
    """

    controller: BCController
    progress_figures: ClassVar = {"loss": "loss {:.3g}", "validation_loss": "validation {:.3g}"}

    def __init__(self, settings: BC, spec: Spec, run: Run) -> None:
        super().__init__()
        if run.dataset is None:
            raise SettingError("BC imitates a dataset, and has none. Give the trainer dataset=hl.load_dataset(path).")
        self.settings = settings_for_run(settings, spec, run)
        self.controller = self.settings.controller(spec)
        self.add_networks(spec)
        self.to(run.device)
        self.optimizer = checked_optimizer(self.make_optimizer())
        self.dataset = Store.from_dataset(run.dataset, run.device)
        self.rng = Rng(derive_seed(run.seed, "rows"), run.device)
        self.sampler = Uniform(self.dataset, self.rng.generator)
        self._has_deviations = any(True for _ in self.controller.distribution.parameters())

    def make_optimizer(self) -> Optimizer:
        """Make the optimiser for all the agent's parameters. Its first rate is where the schedule starts."""
        s = self.settings
        return Adam(self.named_parameters(), s.lr, weight_decay=s.weight_decay, max_grad_norm=s.max_grad_norm)

    def observe(self, step: Step) -> None:
        """It learns nothing from its own steps."""

    def interrupt(self) -> None:
        """It keeps no episode."""

    def due(self, clock: Clock) -> tuple[()]:
        return ()

    def anneal_offline(self, clock: Clock) -> None:
        anneal_lr(self.optimizer, clock, self.settings.lr_decay)

    def due_offline(self, clock: Clock) -> Iterator[Work]:
        if clock.previous == 0:
            yield self.measure
        yield self.update

    @on_host
    def measure(self) -> None:
        """Weights that come from another run keep the units in which they were trained."""
        controller, rows = self.controller, self.settings.batch_size
        for _ in range(0, 0 if controller.is_measured else MEASURED_ROWS, rows):
            slots, weights = self.sampler.draw(rows)
            if controller.normalizer.is_used:
                controller.normalizer.update(self.dataset.take("obs", slots), weights > 0)
            controller.action_units.update(self.dataset.take("action", slots), weights > 0)
        controller.is_measured.fill_(True)

    def update(self) -> Metrics:
        slots = self.sampler.draw(self.settings.batch_size).indices
        outputs, action = self._predict(self.dataset, slots)
        loss = objective = checked_result(self.loss(outputs, action), slots.shape, "loss").mean()
        if self._has_deviations:
            # The standard deviations are fitted with the means held fixed. In a joint likelihood, a coordinate
            # that never changes would get a tiny one, and its gradient would swamp those of the others.
            objective = loss - self.controller.distribution.score(outputs.detach(), action)[0].mean()
        return {"loss": loss.detach(), "grad_norm": self.optimizer.minimize(objective)}

    def loss(self, outputs: Tensor, action: Tree) -> Tensor:
        """Compute each row's loss, for training and for validation.

        Args:
            outputs: The network's outputs `[rows, size]`: the logits of categories, and the means of a Box.
            action: The dataset's actions `[rows, ...]`, in training units. An unbounded Box is standardised.

        Returns:
            The losses, `[rows]`.
        """
        return self.controller.distribution.imitation_loss(outputs, action)

    def validation_loss(self, store: FrozenStore, slots: Tensor, generator: torch.Generator) -> Tensor:
        return self.loss(*self._predict(store, slots))

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        return {"lr": float(self.optimizer.lr)}

    def _predict(self, store: FrozenStore, slots: Tensor) -> tuple[Tensor, Tree]:
        before = self.settings.frame_stack - 1
        obs = frame_stack(store.window(slots, before=before)) if before else store.take("obs", slots)
        return self.controller(obs), self.controller.action_units(store.take("action", slots))
