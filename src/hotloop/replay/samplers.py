"""Samplers choose slots of a store, and weight them. They read no field."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.errors import EmptyReplayError, NonFiniteError, SettingError
from hotloop.graphs.faults import Fault
from hotloop.graphs.state import DeviceModule
from hotloop.kernels import kernels_for
from hotloop.kernels.layout import Overwritten, SumTree
from hotloop.replay.store import FrozenStore, Store
from hotloop.settings import given, require_number
from hotloop.trees import Tree, tree_map


class Draw(NamedTuple):
    """The slots that a sampler has chosen.

    Args:
        indices: The slots of the store, int64 `[rows]`.
        weights: The importance weights, float32 `[rows]`. The largest is 1.
    """

    indices: Tensor
    weights: Tensor


class Uniform(DeviceModule):
    """A sampler for which every transition of a store is equally likely. It keeps no state.

    Draws from a replay are stratified, and so come in the order of their slots. Those from a dataset are independent.

    Args:
        store: The store to draw from.
        generator: The source of random numbers, on the store's device. None takes torch's global generator.
    """

    def __init__(self, store: Store, generator: torch.Generator | None = None) -> None:
        super().__init__()
        vars(self)["store"] = store  # not as a submodule, since its owner saves it
        self.generator, self.empty_draw = generator, _empty_draw_fault(store.device)

    def draw(self, rows: int) -> Draw:
        """Choose slots, with replacement.

        Args:
            rows: How many slots to choose.
        """
        store: Store = vars(self)["store"]
        if isinstance(store, FrozenStore):
            return Draw(store.draw(rows, self.generator), torch.ones(rows, device=store.device))
        uniforms = torch.rand(rows, dtype=torch.float64, device=store.device, generator=self.generator)
        return Draw(*store.kernels.draw_uniform(store.lanes, uniforms, self.empty_draw.count))


class Priorities(DeviceModule):
    """A priority for each of `slots` rows, in a sum tree (Schaul et al., 2016). Draws are stratified.

    A row is drawn in proportion to (|TD error| + epsilon) ** alpha. `beta`, the exponent of the importance weights,
    is a scalar tensor that its owner may change in place.
    """

    def __init__(
        self, slots: int, beta: Tensor, generator: torch.Generator | None, alpha: float, epsilon: float
    ) -> None:
        super().__init__()
        require_number(0, alpha=alpha, epsilon=epsilon)
        device = beta.device
        self.beta, self.generator, self.kernels = beta, generator, kernels_for(device)
        self.sum_tree, self.nothing_stale = SumTree.zeros(slots, device), Overwritten(slots)
        for name in ("leaves", "sums", "largest"):
            self.register_buffer(name, getattr(self.sum_tree, name))
        self.shaping = torch.tensor([epsilon, alpha], dtype=torch.float64, device=device)
        self.empty_draw = _empty_draw_fault(device)
        self.bad_priority = Fault(
            NonFiniteError,
            "{count} TD error(s) were NaN or infinite. Those rows keep their old priorities, and the rest "
            "were updated. Look for NaN observations or rewards, or a loss that has diverged.",
            device,
        )

    def draw(self, rows: int) -> Draw:
        """Choose slots, with replacement.

        Args:
            rows: How many slots to choose.
        """
        uniforms = torch.rand(rows, dtype=torch.float64, device=self.beta.device, generator=self.generator)
        return Draw(*self.kernels.draw(self.sum_tree, uniforms, self.beta, self.empty_draw.count))

    def update(self, indices: Tensor, td_errors: Tensor, stale: Overwritten | None = None) -> None:
        """Set the priorities of slots from their TD errors. If a slot comes twice, its larger priority wins.

        Args:
            indices: The slots, int64 `[rows]`. An index of -1 is skipped.
            td_errors: One error for each slot, float32 `[rows]`. The sign is ignored.
            stale: The slots that have been overwritten since they were drawn, which are skipped. None skips none.
        """
        if indices.numel():
            stale = stale or self.nothing_stale
            self.kernels.write(self.sum_tree, indices, td_errors, self.shaping, stale, self.bad_priority.count)

    def load_resized(self, saved: Mapping[str, Tensor]) -> str:
        """Nothing is taken from priorities of another size: the rows that their store keeps get new ones."""
        return ""

    def give_top_priority(self, indices: Tensor) -> None:
        leaves = self.sum_tree.largest.repeat(len(indices))
        self.kernels.write(self.sum_tree, indices, leaves, None, self.nothing_stale, self.bad_priority.count)


class Prioritized(Priorities):
    """A sampler that draws a store's transitions by priority (Schaul et al., 2016). Draws are stratified.

    Each new transition gets the largest priority seen so far. A store can have only one such sampler.

    Args:
        store: The store to draw from.
        generator: The source of random numbers, on the store's device. None takes torch's global generator.
        alpha: The exponent of the priorities. A slot is drawn in proportion to `(abs(td_error) + epsilon) ** alpha`.
        beta: The exponent of the importance weights. To anneal it, give a scalar tensor on the store's device, and
            change that in place.
        epsilon: Added to each absolute TD error, so that every slot can still be drawn.
    """

    def __init__(
        self,
        store: Store,
        generator: torch.Generator | None = None,
        *,
        alpha: float = 0.6,
        beta: float | Tensor = 0.4,
        epsilon: float = 1e-6,
    ) -> None:
        super().__init__(store.size, torch.as_tensor(beta, device=store.device), generator, alpha, epsilon)
        store.sum_tree = self.sum_tree
        if store.device.type != "meta" and len(store):
            self.give_top_priority(store.lanes.flags.nonzero()[:, 0])


class Mixture:
    """Rows from a dataset beside rows from a replay.

    Args:
        dataset: The sampler of the dataset's store.
        online: The sampler of the replay's store.
        share: The dataset's share of each batch, as in RLPD (Ball et al., 2023). With None, every transition is as
            likely as any other, so that the share falls as the replay fills.
    """

    def __init__(self, dataset: Uniform, online: Uniform | Prioritized, share: float | None = 0.5) -> None:
        require_number(0, 1, **given(share=share))
        if share is None and not isinstance(online, Uniform):
            raise SettingError("Priorities and a dataset need a fixed share for the dataset. Give one, such as 0.5.")
        self.dataset, self.online, self.share = dataset, online, share

    def read(self, rows: int, from_dataset: Callable[[Draw], Tree], from_online: Callable[[Draw], Tree]) -> Tree:
        """Draw one batch from the two stores.

        Args:
            rows: How many rows the batch has.
            from_dataset: A function that reads a `Draw` from the dataset's store. It gives a tensor, or a dict or a
                tuple of tensors, with one row for each slot.
            from_online: The same for the replay's store. Its result must have the same structure.

        Returns:
            The rows of both, in that structure. With a fixed `share`, the replay's rows come first.
        """
        if self.share is not None:
            offline_rows = round(self.share * rows)
            sources = (from_online, self.online, rows - offline_rows), (from_dataset, self.dataset, offline_rows)
            parts = [read(sampler.draw(count)) for read, sampler, count in sources if count]
            return tree_map(lambda *pieces: torch.cat(pieces), *parts)
        # A graph's shapes are fixed, so both stores give a whole batch, and each row takes one of the two.
        fresh = from_online(self.online.draw(rows))
        online_count, dataset_count = self.online.store.lanes.counts.sum(), len(self.dataset.store.starts)
        uniforms = torch.rand(rows, dtype=torch.float64, device=online_count.device, generator=self.dataset.generator)
        is_fresh = uniforms * (online_count + dataset_count) < online_count
        return tree_map(
            lambda new, old: torch.where(is_fresh.view(-1, *[1] * (new.dim() - 1)), new, old),
            fresh,
            from_dataset(self.dataset.draw(rows)),
        )


def _empty_draw_fault(device: torch.device) -> Fault:
    message = "The replay was sampled while no row had a priority above 0. Add rows first, or use epsilon > 0."
    return Fault(EmptyReplayError, message, device)
