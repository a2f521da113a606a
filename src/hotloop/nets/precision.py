"""Reduced precision applies inside networks only, so that all that is computed from their outputs stays float32."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from hotloop.module import Module
from hotloop.trees import tree_leaves, tree_map

Precision: TypeAlias = Literal["float32", "tf32", "bfloat16"]
Forward = TypeVar("Forward", bound=Callable[..., Any])


class Network(Module):
    """A module whose methods that are marked `reduced_precision` compute in bfloat16 while `autocasts` is set."""

    autocasts = False


@contextmanager
def in_bfloat16(networks: Sequence[Network]) -> Iterator[None]:
    """Only for a while, because a trainer's policy acts in float32 on the same networks."""
    for network in networks:
        vars(network)["autocasts"] = True  # a module's own way of setting attributes is slow
    try:
        yield
    finally:
        for network in networks:
            vars(network)["autocasts"] = False


def reduced_precision(forward: Forward) -> Forward:
    """Mark a network's method as one that may compute in bfloat16. Its results are float32 all the same."""

    @functools.wraps(forward)
    def run(self: Network, *inputs: Any) -> Any:
        if not self.autocasts:
            return forward(self, *inputs)
        # A cached cast would outlive the update that changes its weight.
        with torch.autocast(tree_leaves(inputs)[0].device.type, torch.bfloat16, cache_enabled=False):
            return tree_map(Tensor.float, forward(self, *inputs))

    return cast(Forward, run)
