"""What FMQ tells its user when a run cannot go well, though nothing in it is an error."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hotloop.agents.advice import window_setting
from hotloop.agents.fmq.controller import FMQController
from hotloop.flow.denoiser import Denoiser

LONGEST_EPISODE = 10_000  # steps, past which a trial seems to wait in vain
MOST_JITTER, LEAST_JITTER = 1.5, 0.01  # a ratio to the data's roughness, and a spread that is too small to matter


def on_starting(s: Any, controller: FMQController) -> Iterator[str]:
    """Before the first update of either phase."""
    is_built_in = s.backbone is None and s.encoder is None and controller.encoder is not None
    is_frozen = is_built_in and s.encoder_lr == 0 and any(True for _ in controller.encoder.parameters())
    if is_frozen and not (controller.pretrained or controller.online):
        yield (
            "encoder_lr=0 freezes an encoder that has never been trained, so it stays random. Leave encoder_lr out, "
            "or give a pretrained backbone or start_from."
        )


def on_imitation(s: Any, flow: Any, action_range: tuple[Tensor, ...]) -> Iterator[str]:
    """What the actor cannot fit. `action_range` holds the dataset's lowest and highest actions."""
    if isinstance(flow, Denoiser):
        if beyond := flow.beyond_range(*action_range):
            yield (
                f"These demonstrations move the action's entries {beyond} far more than those that the weights began "
                "with, so they will be learned badly. Train a new policy on all of them, without start_from."
            )
    elif s.actor_head is None and flow.action_dim > min(s.hidden, default=math.inf):
        yield (
            f"A chunk has {flow.action_dim} numbers, and a layer of {min(s.hidden)} cannot take that much noise out "
            "of it, so the actions will stay noisy. Use network='residual', wider layers, or a shorter chunk."
        )


def on_jitter(spread: float, roughness: float) -> Iterator[str]:
    """After an MLP's pretraining. `spread` is that of its next action within a state."""
    if spread > max(MOST_JITTER * roughness, LEAST_JITTER):
        yield (
            f"In one state the policy's actions vary by {spread / 2:.1%} of their range, and from step to step the "
            f"data's vary by only {roughness / 2:.1%}, so it will jitter. An MLP is too coarse for smooth actions, "
            "such as joint targets. Use hl.FMQ.imitation(), with critics=2 for practice, or pretrain for longer."
        )


def on_critics(s: Any, critic_loss: float) -> Iterator[str]:
    if critic_loss == 0 and s.played_steps > 1:
        yield (
            "The critics have had no window to learn from: every episode ends before "
            f"{window_setting(s)}={s.played_steps} steps. Lower {window_setting(s)}."
        )


def on_trials(episode_lengths: Tensor, shares_a_rate: bool) -> Iterator[str]:
    if episode_lengths.max() > LONGEST_EPISODE:
        yield (
            f"An episode has run for over {LONGEST_EPISODE:,} steps, and the policy changes only on the evidence of "
            "whole episodes. Give the environment a time limit, or use trials=False."
        )
    if shares_a_rate:
        yield (
            "Your optimiser has the actor or the encoder in one group with other networks, so trials can neither "
            "slow the actor nor hold the encoder still. In make_optimizer, give it self.parameter_groups()."
        )
