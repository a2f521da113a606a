"""How widely a policy's actions spread. Before any episode, that is the evidence of what its critics have seen."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.flow.networks import Actor
from hotloop.trees import Tree

BROAD = 0.35  # a spread within a state from which data count as exploring; uniform actions have 0.58
_DRAWS = 4  # for each state


class Spread(NamedTuple):
    """Deviations of the actions that a policy plays, on a scale where their bounds are -1 and 1."""

    within: float  # a typical state
    overall: float

    @property
    def is_broad(self) -> bool:
        """Whether the data hold every kind of action, so that the critics have seen all that a search can choose."""
        return self.within > BROAD


@torch.no_grad()
def spread_of(actor: Actor, seen: Tree, entries: int, roughness: Tensor | float, generator: torch.Generator) -> Tensor:
    """The two numbers of a `Spread`, over the first `entries` of a chunk.

    An actor that fits badly is noisier than its data, so the first is at most their `roughness`.
    """
    features = actor.encoder(seen).repeat_interleave(_DRAWS, 0)
    actions = actor.flow.sample(features, generator=generator)[:, :entries]
    within = actions.unflatten(0, (-1, _DRAWS)).var(1).mean(1).sqrt()
    return torch.stack([within.median().clamp(max=roughness), actions.var(0).mean().sqrt()])


def roughness_of(action: Tensor, live: Tensor) -> Tensor:
    """The deviation that independent noise would need, to change the data's actions as much from step to step."""
    if not (follows := live[1:] & live[:-1]).any():
        return action.new_ones(())
    return (action.diff(dim=0)[follows].square().mean() / 2).sqrt()
