"""Slow copies of a network."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(follower: nn.Module, leader: nn.Module, tau: float = 1.0) -> None:
    """Move a copy's weights the fraction `tau` of the way to the original's."""
    weights: tuple[list[Tensor], list[Tensor]] = list(follower.parameters()), list(leader.parameters())
    if tau == 1:
        torch._foreach_copy_(*weights)
    else:
        torch._foreach_lerp_(*weights, tau)
