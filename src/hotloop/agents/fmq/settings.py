"""FMQ's settings, their presets, and the defaults that follow the task and the data."""

import functools
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, ClassVar, Literal

from gymnasium.spaces import Box

from hotloop.agents.advice import require_actions
from hotloop.agents.fmq.agent import FMQAgent
from hotloop.agents.fmq.controller import FMQController
from hotloop.agents.off_policy import off_policy_defaults
from hotloop.contract import Abilities, Run, Settings, Spec
from hotloop.docstrings import explaining_fields
from hotloop.errors import SettingError
from hotloop.flow import batches
from hotloop.flow.denoiser import ActorFactory
from hotloop.nets.cameras import BackboneFactory
from hotloop.nets.encoders import EncoderFactory, has_image
from hotloop.nets.mlp import HeadFactory
from hotloop.settings import (
    Count,
    DefaultCount,
    DefaultNumber,
    Fraction,
    NonNegative,
    Positive,
    Range,
    Rate,
    Schedule,
    WholeNumber,
    Widths,
    fill_defaults,
    suggesting_names,
)
from hotloop.spaces.images import SMALLEST_IMAGE

VECTOR_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "batch_size": 128, "teacher_pull": 0.0}
IMAGE_DEFAULTS: dict[str, Any] = {"lr": 3e-4, "batch_size": 64, "teacher_pull": 0.0}
RESIDUAL_VECTOR_DEFAULTS: dict[str, Any] = VECTOR_DEFAULTS | {"lr": 2e-3, "teacher_pull": 0.7}
RESIDUAL_IMAGE_DEFAULTS: dict[str, Any] = IMAGE_DEFAULTS | {"lr": 1e-3}
PUBLISHED: dict[str, Any] = {
    **{"lr": 3e-4, "lr_decay": False, "batch_size": 256, "hidden": (512,) * 4, "time_features": 64, "chunk": 5},
    **{"target_candidates": 32, "trust_radius": 1.0, "anchor_tau": 0.0, "target_tau": 0.005, "reward_scale": 1.0},
    **{"capacity": 2_000_000, "learning_starts": 5_000, "normalize_observations": False, "gamma": 0.99},
    **{"normalize_gradient": "row", "updates_per_step": 1.0, "trials": False, "share_encoder": False},
}
IMITATION: dict[str, Any] = {
    **{"critics": 0, "history": 2, "chunk": 16, "network": "residual", "hidden": (256,) * 3, "weight_decay": 0.01},
    **{"ema": 0.999, "image_size": 96, "crop": 0.875, "resnet": (16, 32)},
}


@explaining_fields
@suggesting_names
@dataclass(frozen=True, kw_only=True)
class FMQ(Settings):
    """Flow map Q-guidance: a one-step generative policy for bounded Box actions, learned offline and then online.

    A setting left at None is chosen to suit the task and the data.
    """

    lr: Rate | None = None
    """Adam's learning rate at the start of each phase. By default 1e-3, or 3e-4 with images. For the residual network
    it is 2e-3, or 1e-3 with images. A function of the run's progress, from 0 to 1, gives a schedule."""
    lr_decay: bool = True
    """Lower the learning rate linearly to 0 over pretraining, and again over the online phase."""
    gamma: Fraction = 0.99
    """The discount per step."""
    batch_size: Count | None = None
    """Action chunks per update. By default 128, or 64 with images, and more with over 16 environments."""
    hidden: Widths = (128, 128)
    """Layer widths of the actor and of each critic, after the encoder."""
    network: Literal["mlp", "residual"] = "mlp"
    """The actor's form: an MLP that predicts a velocity, or a residual network, with a block for each entry of hidden,
    that predicts the clean chunk."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, which applies to every parameter."""
    ema: Annotated[float, Range(0, 0.99999)] = 0.0
    """The decay per update of a moving average of the weights, which the policy then plays. 0 plays the latest
    weights."""
    history: Annotated[int, Range(1, 32)] = 1
    """How many of the latest observations the networks read."""
    time_features: WholeNumber = 0
    """How many sines and cosines stand for each flow time in the MLP. 0 gives it the raw times."""
    chunk: Count = 1
    """How many consecutive actions the actor gives at once."""
    execute: Count | None = None
    """How many actions of a chunk are played before the next is planned. By default all. The critics score only
    those."""
    candidates: Count = 32
    """How many sampled actions the critics choose among when the policy searches. With trials, it searches only while
    that does better."""
    target_candidates: Count | None = None
    """How many sampled actions the critics' target chooses among, which is most of an update's cost. By default 4, or
    candidates if that is less."""
    teacher: batches.Teacher = "eulerian"
    """The self-distillation rule by which the MLP learns its jumps. Other actors follow Euler steps of a second
    network."""
    teacher_pull: NonNegative | None = None
    """A residual network, or your own actor, learns from a teacher network of the same form. Each update of pretraining
    moves its weights towards the teacher's, by this number times the learning rate. By default 0.7 for the residual
    network without images, and otherwise 0."""
    critics: WholeNumber | None = None
    """The number of critics. By default 2, or 0 if the dataset has no rewards. 0 is plain imitation."""
    target_tau: Fraction = 0.01
    """The share of the way that the target critics move towards the critics after each update."""
    soft_temperature: Positive | None = None
    """Bootstrap from the log-mean-exp of the candidates' values at this temperature, in reward units. None bootstraps
    from the best candidate."""
    keep_early_terminations: bool = True
    """Let the critics learn from chunks whose episode terminates before their last step."""
    trials: bool | None = None
    """Keep an online change to the policy only once whole episodes show it to be better. By default it is on with a
    dataset or trained weights, unless anchor_tau is above 0 or the MLP is given a trust_radius."""
    trust_radius: NonNegative | None = None
    """The length of the online step up the critics' gradient. Trials choose a first one and adapt it. Without trials
    the default is 3, or 0.3 if anchor_tau is above 0."""
    radius_caution: NonNegative = 0.3
    """Without trials, how much the step shrinks where the critics disagree. 0 keeps its length fixed."""
    anchor_tau: Fraction | None = None
    """The share of the way that the anchor, the frozen actor that online steps start from, follows the actor after each
    update. By default 0 with a dataset or trials, and otherwise 0.01."""
    gradient_at_actor: bool = False
    """Without trials, take the critic's gradient at the learning actor's action, not at the frozen anchor's."""
    normalize_gradient: batches.Normalization | None = None
    """Without trials, give the critic's gradient the length 1 in each row, or on average over the batch, or leave it.
    By default row with chunks or a moving anchor, and otherwise batch."""
    diagonal_weight: NonNegative = 0.0
    """The weight of the flow-matching loss in online updates."""
    distillation_weight: NonNegative = 0.0
    """The weight of the self-distillation loss in online updates."""
    reward_scale: Positive | None = None
    """Multiplies rewards for learning. By default 1 over their root mean square. Values are still reported unscaled."""
    normalize_observations: bool = True
    """Standardise vector observations by the dataset, or without one, by the replay as it fills."""
    capacity: Count = DefaultCount(100_000)
    """Online transitions that the replay holds, beside the dataset. The default grows with more than 16
    environments."""
    dataset_share: Fraction | None = None
    """The share of each online batch that comes from the dataset. By default half with trials, and otherwise the
    dataset's share of all the transitions."""
    learning_starts: WholeNumber | None = None
    """Steps before the first online update. By default 0 with a dataset that has rewards, and otherwise 1,000, or 10
    for each environment if that is more."""
    updates_per_step: Positive = DefaultNumber(1.0)
    """Online updates for each transition that is collected. The default falls with more than 16 environments."""
    image_size: Annotated[int, Range(SMALLEST_IMAGE)] | None = None
    """An image whose shorter side has more pixels than this shrinks to it, on the device. None keeps the size."""
    crop: Annotated[float, Range(0.5, 1)] = 1.0
    """The share of each side of an image that is kept, after any shrinking."""
    augment: bool | None = None
    """Train on random crops, with slightly changed brightness and contrast. By default it is on if images are cropped
    and the encoder learns."""
    resnet: Widths = ()
    """Stage widths of a small ResNet with a spatial softmax, one for each camera. With no widths, images go through the
    default ConvNet."""
    backbone: BackboneFactory | None = None
    """A function without arguments that makes a pretrained image network. All cameras share it, and it replaces their
    ResNets."""
    encoder: EncoderFactory | None = None
    """Your own encoder: a function from the observation space to a module that gives `[batch, features]`. It replaces
    every built-in one."""
    encoder_lr: Rate | None = None
    """The encoder's own learning rate. By default lr, or a tenth of it with a backbone. 0 freezes the encoder."""
    share_encoder: bool | None = None
    """Use one encoder, which reads each frame alone, for the actor and the critics. By default it is on. With False,
    each has its own."""
    actor: ActorFactory | None = None
    """A function from `(features, chunk, action_size)` to your own actor network, which predicts the clean chunk from a
    noisy one."""
    actor_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces the actor's MLP."""
    critic_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, which replaces each critic's MLP. Its input is the
    features joined to the chunk."""

    settings_of_older_files: ClassVar = {"trials": False, "share_encoder": False, "teacher_pull": 0.0}
    learning_only: ClassVar = ("lr", "encoder_lr")
    presets: ClassVar = ("imitation", "published")
    optional_parts: ClassVar = ("critics", "trials")
    inputs_of_weights: ClassVar = ("image_size", "crop")
    units_of_weights: ClassVar = ("execute", "encoder_lr")

    def __post_init__(self) -> None:
        super().__post_init__()
        for is_wrong, problem in (
            (self.played_steps > self.chunk, f"execute={self.execute} is more than chunk={self.chunk}. Lower it."),
            (self.network == "residual" and not self.hidden, "A residual network needs at least one hidden width."),
            (
                self.teacher_pull and self.network == "mlp" and self.actor is None,
                "teacher_pull needs a second network, and the MLP teaches itself. Leave it out, or give "
                'network="residual".',
            ),
            (self.actor and self.actor_head, "actor and actor_head each replace the actor's network. Give only one."),
            (self.backbone and self.encoder, "backbone and encoder each replace the encoder. Give only one."),
            (
                self.share_encoder is False and (self.backbone or self.resnet or self.encoder_lr is not None),
                "backbone, resnet and encoder_lr are for a shared encoder. Give share_encoder=True too.",
            ),
        ):
            if is_wrong:
                raise SettingError(problem)

    @classmethod
    def imitation(cls, **changes: Any) -> "FMQ":
        """Settings for a robot's demonstrations: it reads 2 observations, predicts 16 actions, and plays half of them.

        Args:
            **changes: Any settings of `hl.FMQ`, which replace the preset's values.
        """
        chunk = changes.get("chunk", IMITATION["chunk"])
        played: dict[str, Any] = {"execute": max(1, int(chunk) // 2)} if isinstance(chunk, Integral) else {}
        own_encoders: dict[str, Any] = {"resnet": ()} if changes.get("share_encoder") is False else {}
        return cls(**IMITATION | played | own_encoders | changes)

    @classmethod
    def published(cls, **changes: Any) -> "FMQ":
        """The settings of Ziakas, Russo and Bose (2026), meant for a million updates in each phase on a GPU.

        Args:
            **changes: Any settings of `hl.FMQ`, which replace the preset's values.
        """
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
        return Abilities(
            learns_online=has_rewards if self.critics is None else self.critics > 0, takes_dataset=True, pretrains=True
        )

    def resolved(self, spec: Spec) -> Any:
        others = {"critics": 2 if spec.has_rewards else 0, "target_candidates": min(self.candidates, 4)}
        filled = fill_defaults(self, self._by_input(spec) | others | {"share_encoder": True})
        return fill_defaults(filled, {"encoder_lr": _a_tenth_of(filled.lr)}) if self.backbone and filled.lr else filled

    @property
    def played_steps(self) -> int:
        return self.execute or self.chunk

    @property
    def only_at_start(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("trust_radius",) if self.trials else ()

    def frames_seen(self) -> int:
        return self.history

    def for_trained_weights(self) -> "FMQ":
        is_the_papers = self.trust_radius is not None and self.network == "mlp" and self.actor is None
        return fill_defaults(self, {"trials": not is_the_papers and not self.anchor_tau})

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        trials = bool((self.for_trained_weights() if has_dataset else self).trials)
        anchor_tau = 0.0 if has_dataset or trials else 0.01
        anchor_moves = bool(anchor_tau if self.anchor_tau is None else self.anchor_tau)
        return off_policy_defaults(
            num_envs,
            batch_size=self._by_input(spec)["batch_size"],
            updates_per_step=FMQ.updates_per_step,
            learning_starts=0 if has_dataset and spec.has_rewards else 1_000,
            capacity=FMQ.capacity,
        ) | {
            "anchor_tau": anchor_tau,
            "trials": trials,
            "trust_radius": None if trials else 0.3 if anchor_moves else 3.0,
            "dataset_share": 0.5 if trials else None,
            "normalize_gradient": "row" if anchor_moves or self.chunk > 1 else "batch",
        }

    def controller(self, spec: Spec) -> FMQController:
        require_actions(spec, "FMQ", Box)
        return FMQController(self, spec)

    def build(self, spec: Spec, run: Run) -> FMQAgent:
        return FMQAgent(self, spec, run)

    def _by_input(self, spec: Spec) -> dict[str, Any]:
        images = has_image(spec.observation_space)
        if self.network == "residual" and self.actor is None:
            return RESIDUAL_IMAGE_DEFAULTS if images else RESIDUAL_VECTOR_DEFAULTS
        return IMAGE_DEFAULTS if images else VECTOR_DEFAULTS


def _a_tenth_of(rate: Rate) -> Rate:
    return functools.partial(_a_tenth_at, rate) if callable(rate) else rate / 10


def _a_tenth_at(schedule: Schedule, progress: float) -> float:
    return schedule(progress) / 10
