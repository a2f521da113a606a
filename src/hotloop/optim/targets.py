"""Target networks: slow copies of a network."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from hotloop.graphs.private import foreach_add_, foreach_copy_, foreach_lerp_, foreach_mul_, foreach_sub

Network = TypeVar("Network", bound=nn.Module)

_STATISTICS = "running_mean", "running_var", "._u", "._v", "weight_u", "weight_v"  # of BatchNorm and spectral norms


def frozen_copy(network: Network) -> Network:
    """Make a target network: a deep copy that needs no gradients, which a trainer therefore keeps in `eval()` mode.

    Args:
        network: The module to copy. It is not changed.
    """
    return copy.deepcopy(network).requires_grad_(False)


def learning_copy(network: Network) -> Network:
    """A copy that shares the weights which do not learn, so that a frozen backbone is held once."""
    return copy.deepcopy(network, {id(x): x for x in network.parameters() if not x.requires_grad})


@torch.no_grad()
def polyak_update(follower: nn.Module, leader: nn.Module, tau: float | Tensor = 1.0) -> None:
    """Move a target network towards the network that it was copied from, in place (Lillicrap et al., 2016).

    Args:
        follower: The target network, whose weights and running statistics change.
        leader: The network that learns, with the same architecture.
        tau: The fraction of the way to move, so 1 copies. Give a scalar tensor if it must change between the launches
            of a CUDA graph.
    """
    pairs = [
        (own, other) for own, other in zip(_followed(follower), _followed(leader), strict=True) if own is not other
    ]
    if not pairs:  # as for the encoder of a plain vector
        return
    slow, current = map(list, zip(*pairs, strict=True))
    if isinstance(tau, Tensor):
        moves = foreach_sub(current, slow)
        foreach_mul_(moves, tau)
        foreach_add_(slow, moves)
    elif tau == 1:
        foreach_copy_(slow, current)
    else:
        foreach_lerp_(slow, current, tau)


def _followed(network: nn.Module) -> list[Tensor]:
    statistics = (x for name, x in network.named_buffers() if name.endswith(_STATISTICS))
    return [*network.parameters(), *statistics]
