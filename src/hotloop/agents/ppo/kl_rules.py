"""Two rules that hold PPO's step to a KL divergence. Neither reads a value back, so both run inside the graph.

The adaptive rate is that of Rudin et al., 2022, algorithm 1. Early stopping has Stable-Baselines3's margin.
"""

from typing import Any

import torch
from torch import Tensor

from hotloop.contract import Metrics, Run
from hotloop.nets.distributions import ActionDistribution
from hotloop.optim import frozen_copy, polyak_update

RATE_FACTOR, LOWEST_RATE, HIGHEST_RATE = 1.5, 1e-5, 1e-2
STOPPING_MARGIN = 1.5


class KLRules:
    """All that it holds lives only through the updates on one rollout, so none of it is saved."""

    def __init__(self, settings: Any, distribution: Any, run: Run) -> None:
        self.adaptive_kl, self.target_kl, self.ranks = settings.adaptive_kl, settings.target_kl, run.ranks
        self.distribution, self.old_distribution = distribution, frozen_copy(distribution)
        self.has_stopped = torch.zeros((), dtype=torch.bool, device=run.device)
        self.has_moved = torch.zeros_like(self.has_stopped)  # before that, a divergence above 0 is only rounding

    def begin_round(self) -> None:
        self.has_stopped.zero_()
        self.has_moved.zero_()
        polyak_update(self.old_distribution, self.distribution)

    def divergence(self, old_outputs: Tensor, outputs: Tensor, log_ratio: Tensor, weight: Tensor) -> Tensor:
        """The mean over all ranks' rows. It is exact, but for a user's own distribution, where it is estimated."""
        if type(self.distribution) is ActionDistribution:
            each = self.old_distribution.divergence(old_outputs, self.distribution, outputs)
        else:
            each = log_ratio.expm1() - log_ratio
        weighted = torch.where(weight > 0, each * weight, 0)
        total, rows = self.ranks.all_reduce(torch.stack([weighted.sum(), weight.sum()]))
        return torch.where(rows > 0, total / rows, 0)

    def apply(self, kl: Tensor, lr: Tensor) -> Metrics:
        """Set `has_stopped` and `lr` for the update that is about to be made."""
        figures = {"kl": kl}
        if self.adaptive_kl:
            lowered, raised = (lr / RATE_FACTOR).clamp(min=LOWEST_RATE), (lr * RATE_FACTOR).clamp(max=HIGHEST_RATE)
            is_too_small = self.has_moved & (kl > 0) & (kl < self.adaptive_kl / 2)
            adapted = torch.where(kl > 2 * self.adaptive_kl, lowered, torch.where(is_too_small, raised, lr))
            lr.copy_(torch.where(self.has_stopped, lr, adapted))
            self.has_moved.fill_(True)
        if self.target_kl:
            self.has_stopped.logical_or_(kl > STOPPING_MARGIN * self.target_kl)
            figures["stopped_fraction"] = self.has_stopped.float()
        return figures
