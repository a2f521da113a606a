"""PPO's settings and their defaults."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import gymnasium as gym
from gymnasium.spaces import Box

from hotloop.agents.common import default_frame_stack
from hotloop.agents.off_policy import growth, power_of_two_below
from hotloop.agents.ppo.agent import PPOAgent
from hotloop.agents.ppo.controller import Activation, PPOController
from hotloop.contract import Run, Settings, Spec
from hotloop.docstrings import explaining_fields
from hotloop.errors import SettingError
from hotloop.nets.distributions import ActionDistribution, StdType
from hotloop.nets.encoders import EncoderFactory, has_image
from hotloop.nets.mlp import HeadFactory
from hotloop.settings import (
    Count,
    DefaultCount,
    DefaultNumber,
    Fraction,
    Keys,
    NonNegative,
    Positive,
    Rate,
    Schedule,
    Widths,
    fill_defaults,
    is_given,
    suggesting_names,
)
from hotloop.spaces.structure import space_tree
from hotloop.trees import tree_leaves

Defaults = dict[str, Any]
VECTOR_DEFAULTS: Defaults = {"lr": 2e-3, "epochs": 10, "hidden": (64, 64), "entropy_bonus": 0.0, "memory_size": 64}
IMAGE_DEFAULTS: Defaults = {"lr": 2.5e-4, "epochs": 3, "hidden": (), "entropy_bonus": 0.01, "memory_size": 512}
# A body with several joints needs less noise, more steps for each round of updates, and smaller updates.
FEWEST_JOINTS, USUAL_JOINTS = 3, 6
JOINTED_SIZE, JOINTED_LAMBDA, JOINTED_STD, JOINTED_CRITIC = 256, 0.93, 0.6, (128, 128)
JOINTED_LR, LOWEST_JOINTED_LR = 4e-4, 1e-4
# The usual settings of rsl_rl (Schwarke et al., 2025) for locomotion, as Isaac Lab and mjlab have them.
RSL_RL: Defaults = {
    "lr": 1e-3,
    "lr_decay": False,
    "adaptive_kl": 0.01,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "rollout_steps": 24,
    "epochs": 5,
    "minibatches": 4,
    "hidden": (512, 256, 128),
    "activation": "elu",
    "orthogonal_init": False,
    "initial_std": 1.0,
    "std_type": "scalar",
    "clip": 0.2,
    "value_clip": 0.2,
    "entropy_bonus": 0.01,
    "value_weight": 1.0,
    "max_grad_norm": 1.0,
    "clip_gradients_separately": True,
    "adam_eps": 1e-8,
    "normalize_returns": False,
}
SHORTEST_ROLLOUT, MINIBATCH_ROWS_PER_ENV, LARGEST_IMAGE_MINIBATCH = 32, 4, 2048  # of the defaults


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class PPO(Settings):
    """Proximal policy optimisation, for any action space. A setting that is left out is chosen to suit the task.

    A task counts as jointed, as a robot's body is, if it has three or more continuous actions and no image.
    """

    lr: Rate | None = None
    """Adam's learning rate at the start. By default 2e-3, 2.5e-4 with images, or at most 4e-4 for a jointed task, and
    higher with many environments. A function of the run's progress, from 0 to 1, gives a schedule."""
    lr_decay: bool = True
    """Lower the learning rate linearly to 0 over the run. It has no effect with adaptive_kl, or if lr is a function."""
    adaptive_kl: Positive | None = None
    """Adapt the learning rate before each update, to keep the KL divergence from the rollout's policy near this. None
    turns that off."""
    target_kl: Positive | None = None
    """Skip the rest of a rollout's updates once the KL divergence from the rollout's policy passes 1.5 times this. None
    never skips."""
    gamma: Fraction = 0.99
    """The discount per step."""
    gae_lambda: Fraction = DefaultNumber(0.95)
    """How far advantages look ahead: 0 is one step, and 1 the whole rollout. The default is 0.93 for a jointed task."""
    rollout_steps: Count = DefaultCount(128)
    """Steps of each environment in a rollout. The default is 256 for a jointed task, and falls to 32 with many
    environments."""
    epochs: Count | None = None
    """Passes over each rollout. By default 10, which falls to 5 with many environments, or 3 with images."""
    minibatch_size: Count = DefaultCount(128)
    """Transitions per update. The default is 256 for a jointed task, and grows to 4 for each environment."""
    minibatches: Count | None = None
    """Split each rollout into this many minibatches, instead of giving minibatch_size."""
    hidden: Widths | None = None
    """Layer widths of the actor and the critic, after the encoder. By default (64, 64), or no layers with images."""
    critic_hidden: Widths | None = None
    """Layer widths of the critic alone. By default those of hidden, or (128, 128) for a jointed task if hidden is left
    out too."""
    activation: Activation | None = None
    """The activation function of the hidden layers. By default tanh."""
    orthogonal_init: bool = True
    """Start with orthogonal weights, and with a small last layer in the actor. False uses torch's initialisation."""
    initial_std: Positive | None = None
    """The standard deviation that continuous actions start with, where their bounds count as -1 and 1. By default 1, or
    0.6 for a jointed task."""
    std_type: StdType | None = None
    """Whether the learned parameter is the log of the actions' standard deviation, which is the default, or that scalar
    itself."""
    frame_stack: Count | None = None
    """How many of the latest observations the networks read. By default 1, or 4 for one greyscale image without a GRU
    or an encoder of your own."""
    clip: Positive | Schedule = 0.2
    """How far from 1 the probability ratio is rewarded for moving. It may be a function of the run's progress."""
    value_clip: Positive | None = None
    """How far a value is rewarded for moving from its old one: in standard deviations of the return, or in reward units
    without normalize_returns. None clips nothing."""
    reward_clip: Positive | None = None
    """Learn from rewards that are clipped to plus or minus this. The log keeps the true ones."""
    entropy_bonus: Rate | None = None
    """The weight of the entropy bonus. By default 0, or 0.01 with images. It may be a function of the run's
    progress."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's squared error in the loss."""
    max_grad_norm: Positive | None = 0.5
    """The gradient is scaled down if its norm is above this. None sets no limit."""
    clip_gradients_separately: bool = False
    """Apply max_grad_norm twice: to the critic's own layers, and to all the others."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, which applies to every parameter."""
    adam_eps: Positive = 1e-5
    """Adam's epsilon, which is added to the root of its running mean square."""
    normalize_observations: bool = True
    """Standardise vector observations by running statistics."""
    normalize_pixels: bool = False
    """Standardise images by running statistics, pixel by pixel."""
    normalize_returns: bool = True
    """Have the critic predict standardised returns, so that the reward's scale does not matter."""
    recurrent: bool = False
    """Put a GRU after the encoder, for tasks that need memory."""
    memory_size: Count | None = None
    """The width of the GRU. By default 64, or 512 with images."""
    sequence_length: Count = 16
    """Steps through which the GRU's gradient flows."""
    actor_keys: Keys | None = None
    """The keys of a Dict observation that the actor sees. None means all."""
    critic_keys: Keys | None = None
    """The keys of a Dict observation that the critic sees. None means all."""
    encoder: EncoderFactory | None = None
    """Your own encoder: a function from the observation space to a module that gives `[batch, features]`."""
    actor_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces the actor's MLP."""
    critic_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces the critic's MLP."""

    default_num_envs: ClassVar[int] = 8
    inputs_of_weights: ClassVar = ("actor_keys", "critic_keys", "activation")
    learning_only: ClassVar = ("lr", "clip", "entropy_bonus")
    only_at_start: ClassVar = ("initial_std", "orthogonal_init")
    units_of_weights: ClassVar = ("initial_std",)
    restarts_parts: ClassVar = {"initial_std": "distribution."}
    presets: ClassVar = ("rsl_rl",)
    settings_of_older_files: ClassVar = {
        "activation": "tanh",
        "initial_std": 1.0,
        "std_type": "log",
        "frame_stack": 1,
        "hidden": None,
        "critic_hidden": None,
    }

    @classmethod
    def rsl_rl(cls, **changes: Any) -> Self:
        """The settings with which rsl_rl usually trains legged robots, for thousands of environments.

        Args:
            **changes: Any settings of `hl.PPO`, which replace the preset's values.
        """
        usual = dict(RSL_RL)
        if "minibatch_size" in changes:
            del usual["minibatches"]
        if not callable(clip := changes.get("clip", usual["clip"])):
            usual["value_clip"] = clip  # rsl_rl has one setting for both
        if callable(changes.get("lr")):
            del usual["adaptive_kl"]
        return cls(**usual | changes)

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.sequence_length if self.minibatches else self.minibatch_size
        if self.recurrent and (self.rollout_steps % self.sequence_length or size % self.sequence_length):
            raise SettingError(
                f"rollout_steps ({self.rollout_steps}) and minibatch_size ({self.minibatch_size}) must be "
                f"multiples of sequence_length ({self.sequence_length}). Change one of the three."
            )

    def require_one_rule_for_each(self) -> None:
        """An agent checks this, since a saved run's settings pass through such states as they are compared."""
        if self.adaptive_kl and callable(self.lr):
            raise SettingError(
                "adaptive_kl sets the rate itself. Give lr as the number to start from, or leave it out."
            )
        if self.minibatches and self.minibatch_size != (unused := type(self).minibatch_size):
            raise SettingError(
                "minibatches and minibatch_size each say how a rollout is split. Give only one. If a saved run has "
                f"the other, set that back too: minibatches to None, or minibatch_size to {unused}."
            )

    def resolved(self, spec: Spec) -> Any:
        space = spec.observation_space
        frames = default_frame_stack(space) if not self.recurrent and self.encoder is None else 1
        others: Defaults = {"activation": "tanh", "initial_std": 1.0, "std_type": "log", "frame_stack": frames}
        if _joints_of(spec):
            others |= {"initial_std": JOINTED_STD, "critic_hidden": JOINTED_CRITIC if self.hidden is None else None}
        return fill_defaults(self, (IMAGE_DEFAULTS if has_image(space) else VECTOR_DEFAULTS) | others)

    def frames_seen(self) -> int:
        return self.frame_stack or 1

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> Defaults:
        """Many environments get shorter rollouts, and fewer passes over them in larger minibatches at a higher rate.

        Each default also fits whichever of the others were given.
        """
        return self._defaults_for(spec, num_envs, _joints_of(spec))

    def unrecorded_defaults(self, spec: Spec, has_dataset: bool) -> Defaults:
        return self._defaults_for(spec, num_envs=1, joints=0)

    def _defaults_for(self, spec: Spec, num_envs: int, joints: int) -> Defaults:
        sees_images = has_image(spec.observation_space)
        few = IMAGE_DEFAULTS if sees_images else VECTOR_DEFAULTS
        rollout, minibatch = self._sizes(num_envs, JOINTED_SIZE if joints else int(PPO.minibatch_size), sees_images)
        # A larger minibatch has a less noisy gradient, but the clip still bounds how far a rollout can move the policy.
        lr_factor = min(2.0, max(1.0, min(growth(num_envs) / 2, minibatch / PPO.minibatch_size)) ** (1 / 3))
        lr = few["lr"] * lr_factor
        if joints:  # a step moves every joint's action about as far, and their divergences add up
            lr_of_few = max(LOWEST_JOINTED_LR, JOINTED_LR * min(1, USUAL_JOINTS / joints))
            lr = min(lr, lr_of_few * math.sqrt(max(1, minibatch / JOINTED_SIZE)))
        return {
            "rollout_steps": rollout,
            "minibatch_size": int(self.minibatch_size) if self.minibatches else minibatch,
            "lr": lr,
            "epochs": few["epochs"] if sees_images else round(few["epochs"] / lr_factor),
            "gae_lambda": JOINTED_LAMBDA if joints else float(PPO.gae_lambda),
        }

    def _sizes(self, num_envs: int, usual: int, sees_images: bool) -> tuple[int, int]:
        """A rollout's steps and a minibatch's rows. Both are `usual` for a few environments."""
        sequence = self.sequence_length if self.recurrent else 1
        rollout = self.rollout_steps if is_given(self.rollout_steps) else usual
        minibatch = self.minibatch_size
        if not is_given(minibatch) and usual <= rollout * num_envs:
            minibatch = usual
        if not is_given(self.rollout_steps):
            shortest = max(SHORTEST_ROLLOUT, rollout // power_of_two_below(math.sqrt(growth(num_envs))))
            while rollout > shortest and rollout // 2 >= sequence and rollout // 2 * num_envs >= minibatch:
                rollout //= 2
        if self.minibatches:
            minibatch = rollout * num_envs // self.minibatches
        elif not is_given(self.minibatch_size):
            wanted = min(MINIBATCH_ROWS_PER_ENV, rollout) * num_envs
            wanted = min(wanted, LARGEST_IMAGE_MINIBATCH) if sees_images else wanted
            minibatch = max(minibatch, wanted // sequence * sequence)
        return int(rollout), int(minibatch)

    def make_distribution(self, action_space: gym.Space) -> ActionDistribution:
        """Make the policy's action distribution. A subclass may replace this.

        Args:
            action_space: The space of one environment's actions, in training units.

        Returns:
            Any module that has the `size`, `choose` and `score` of `hotloop.nets.ActionDistribution`.
        """
        return ActionDistribution(action_space, self.initial_std or 1.0, self.std_type or "log")

    def controller(self, spec: Spec) -> PPOController:
        return PPOController(self, spec)

    def build(self, spec: Spec, run: Run) -> PPOAgent:
        return PPOAgent(self, spec, run)


def _joints_of(spec: Spec) -> int:
    """The number of continuous actions, if the defaults for a body of several joints apply, and otherwise 0."""
    joints = sum(leaf.shape[0] for leaf in tree_leaves(space_tree(spec.action_space)) if isinstance(leaf, Box))
    return joints if joints >= FEWEST_JOINTS and not has_image(spec.observation_space) else 0
