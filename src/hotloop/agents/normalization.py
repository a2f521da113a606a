"""Updates an off-policy agent's observation normaliser from its replay now and then, instead of at every step."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hotloop.contract import Work, on_host
from hotloop.nets.normalizers import ObservationNormalizer
from hotloop.replay.store import Store
from hotloop.replay.windows import ACHIEVED, DESIRED

UPDATE_INTERVAL, SAMPLED_ROWS = 100, 1024
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples spread evenly, whatever the episodes' length


def pooled_keys(hindsight: object) -> tuple[str, ...]:
    """Hindsight puts achieved goals in the place of desired ones, so the two must have the same units."""
    return (ACHIEVED, DESIRED) if hindsight else ()


class NormalizerUpdater:
    """Gives the normaliser evenly spaced rows of each store. It has no state, and draws no random numbers."""

    def __init__(self, normalizer: ObservationNormalizer, *stores: Store | None) -> None:
        self.normalizer, self.stores = normalizer, [store for store in stores if store is not None]

    def before_update(self, number: int) -> Iterator[Work]:
        """What an agent's `due` yields before the update of that number."""
        if self.normalizer.is_used and number % UPDATE_INTERVAL == 0:
            yield self.measure if number else self.begin

    @on_host
    def begin(self) -> None:
        """Statistics that came with trained weights are kept, since the warm-up's steps would only make them worse."""
        if self.normalizer.is_blank():
            self.measure()

    @on_host
    def measure(self) -> None:
        for store in self.stores:
            self.normalizer.follow(store.fields.tensors["obs"], *_spread_over(store))


def _spread_over(store: Store) -> tuple[Tensor, Tensor]:
    """One slot from each equal share of the transitions, and whether there is any."""
    within_share = torch.arange(SAMPLED_ROWS, dtype=torch.float64, device=store.device) * _GOLDEN_RATIO % 1
    slots, weights = store.kernels.draw_uniform(store.lanes, within_share, store.lanes.heads.new_zeros(()))
    return slots, weights > 0
