"""Target networks: slow copies of a network."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from hotloop.graphs.private import foreach_copy_, foreach_lerp_

Network = TypeVar("Network", bound=nn.Module)

_STATISTICS = "running_mean", "running_var", "._u", "._v", "weight_u", "weight_v"  # of BatchNorm and spectral norms


def frozen_copy(network: Network) -> Network:
    """A copy that learns nothing, and that a trainer therefore keeps in `eval()` mode."""
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def polyak_update(follower: nn.Module, leader: nn.Module, tau: float = 1.0) -> None:
    """Move a copy towards its original (Lillicrap et al., 2016).

    Args:
        follower: The copy, whose weights and running statistics change.
        leader: The original.
        tau: The fraction of the way to go. 1 copies.
    """
    slow, current = _followed(follower), _followed(leader)
    if not slow:  # as for the encoder of a plain vector
        return
    if tau == 1:
        foreach_copy_(slow, current)
    else:
        foreach_lerp_(slow, current, tau)


def _followed(network: nn.Module) -> list[Tensor]:
    statistics = (x for name, x in network.named_buffers() if name.endswith(_STATISTICS))
    return [*network.parameters(), *statistics]
