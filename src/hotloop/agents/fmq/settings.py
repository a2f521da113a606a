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
from hotloop.contract import (
    Abilities,
    Run,
    Settings,
    Spec,
)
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

VECTOR_DEFAULTS: dict[str, Any] = {"lr": 1e-3, "batch_size": 128}
IMAGE_DEFAULTS: dict[str, Any] = {"lr": 3e-4, "batch_size": 64}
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
    """A flow-map policy for bounded Box actions. A setting left at None is chosen to suit the task and the data."""

    lr: Rate | None = None
    """Adam's rate at the start of each phase: 1e-3, or 3e-4 with images. A residual network has 2e-3, or 1e-3."""
    lr_decay: bool = True
    """Lower the rate linearly to 0 over each phase."""
    gamma: Fraction = 0.99
    """The discount per step."""
    batch_size: Count | None = None
    """Windows per update: 128, or 64 with images. It grows with many environments."""
    hidden: Widths = (128, 128)
    """Layer widths of the actor and of each critic, after their encoders."""
    network: Literal["mlp", "residual"] = "mlp"
    """The actor: an MLP that gives a velocity, or a block for each entry of hidden, which predicts the clean chunk."""
    weight_decay: NonNegative = 0.0
    """AdamW's."""
    ema: Annotated[float, Range(0, 0.99999)] = 0.0
    """A policy plays a moving average of the weights, of which each update keeps this share. 0 plays the latest."""
    history: Annotated[int, Range(1, 32)] = 1
    """How many of the latest observations the networks read."""
    time_features: WholeNumber = 0
    """Sines and cosines that stand for each time in the MLP. 0 gives it the raw times."""
    chunk: Count = 1
    """Consecutive actions that the actor gives at once."""
    execute: Count | None = None
    """How many of them are played before the next plan: all. The critics score only those."""
    candidates: Count = 32
    """Actions among which the critics choose when acting. With trials, only while that is the better way."""
    target_candidates: Count | None = None
    """The same for the critics' target, where they are most of an update's cost: at most 4."""
    teacher: batches.Teacher = "eulerian"
    """What the MLP's jumps are distilled from. Other actors follow Euler steps of a second network."""
    critics: WholeNumber | None = None
    """How many critics: 2, or 0 if the dataset has no rewards. 0 is plain imitation."""
    target_tau: Fraction = 0.01
    """How far the target critics move towards the critics after each update."""
    soft_temperature: Positive | None = None
    """Bootstrap from the candidates' log-mean-exp value at this temperature, in reward units, not from the best."""
    keep_early_terminations: bool = True
    """Let the critics learn from windows that terminate before their last step."""
    trials: bool | None = None
    """Keep online steps only on episodes' evidence. On after data, unless anchor_tau or an MLP's radius is set."""
    trust_radius: NonNegative | None = None
    """How far an online target lies from the anchor: 3, or 0.3 if that moves. Trials measure a first, and adapt it."""
    radius_caution: NonNegative = 0.3
    """Without trials: shrinks the radius where the critics disagree. 0 keeps it fixed."""
    anchor_tau: Fraction | None = None
    """How far the anchor follows the actor after each online update: 0 with a dataset, 0.01 without."""
    gradient_at_actor: bool = False
    """Without trials: take the critic's gradient at the actor's action, not at the anchor's."""
    normalize_gradient: batches.Normalization | None = None
    """Without trials: make its length 1 in each row, or on average. Row with chunks or a moving anchor."""
    diagonal_weight: NonNegative = 0.0
    """The weight of flow matching in online updates."""
    distillation_weight: NonNegative = 0.0
    """The weight of self-distillation in online updates."""
    reward_scale: Positive | None = None
    """Multiplies rewards for learning: 1 over their root mean square. Values are still reported unscaled."""
    normalize_observations: bool = True
    """Standardise vectors by the dataset, or without one, by the replay as it fills."""
    capacity: Count = DefaultCount(100_000)
    """Online transitions that the replay holds, beside the dataset. It grows with many environments."""
    dataset_share: Fraction | None = None
    """The dataset's share of each online batch: half in trials, and otherwise its share of all the transitions."""
    learning_starts: WholeNumber | None = None
    """Steps before the first online update: 0 with a dataset of rewards, or else 1,000 or 10 for each environment."""
    updates_per_step: Positive = DefaultNumber(1.0)
    """Online updates per transition. It falls with many environments."""
    image_size: Annotated[int, Range(SMALLEST_IMAGE)] | None = None
    """Images whose shorter side is longer than this shrink to it, on the device."""
    crop: Annotated[float, Range(0.5, 1)] = 1.0
    """The share of each side of an image that is then kept."""
    augment: bool | None = None
    """Train on crops from anywhere, in slightly changed light. On if images are cropped and the encoder learns."""
    resnet: Widths = ()
    """Stage widths of a ResNet with spatial softmax for each camera. Without any, images meet the ConvNet."""
    backbone: BackboneFactory | None = None
    """A function that makes a pretrained network, which all cameras share in the place of those."""
    encoder: EncoderFactory | None = None
    """A function from the observation space to a module that gives [batch, features], in the place of them all."""
    encoder_lr: Rate | None = None
    """The encoder's own rate: lr, or a tenth of it with a backbone. 0 freezes the encoder."""
    share_encoder: bool | None = None
    """One encoder serves the actor and the critics, and reads each frame alone. On, but for the paper's settings."""
    actor: ActorFactory | None = None
    """A function from (features, chunk, action_size) to your own network, which predicts the clean chunk."""
    actor_head: HeadFactory | None = None
    """A function from the numbers of inputs and outputs to a module, in the place of the actor's MLP."""
    critic_head: HeadFactory | None = None
    """The same for each critic, which reads the features joined to the chunk."""

    settings_of_older_files: ClassVar = {"trials": False, "share_encoder": False}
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
        """Settings for demonstrations: it reads 2 observations, predicts 16 actions in one pass, and plays half."""
        chunk = changes.get("chunk", IMITATION["chunk"])
        played: dict[str, Any] = {"execute": max(1, int(chunk) // 2)} if isinstance(chunk, Integral) else {}
        own_encoders: dict[str, Any] = {"resnet": ()} if changes.get("share_encoder") is False else {}
        return cls(**IMITATION | played | own_encoders | changes)

    @classmethod
    def published(cls, **changes: Any) -> "FMQ":
        """The settings of Ziakas, Russo and Bose, meant for a million updates in each phase on a GPU."""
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
        defaults = IMAGE_DEFAULTS if images else VECTOR_DEFAULTS
        is_built_in_residual = self.network == "residual" and self.actor is None
        return defaults | {"lr": 1e-3 if images else 2e-3} if is_built_in_residual else defaults


def _a_tenth_of(rate: Rate) -> Rate:
    return functools.partial(_a_tenth_at, rate) if callable(rate) else rate / 10


def _a_tenth_at(schedule: Schedule, progress: float) -> float:
    return schedule(progress) / 10
