"""Checking that a capacity fits in memory, in exact integers and before anything is allocated."""

import gc
from collections.abc import Callable

import torch

from hotloop.errors import CapacityError, warn
from hotloop.settings import given, require_count
from hotloop.system.devices import free_bytes
from hotloop.trees import Tree, tree_leaves


def row_bytes(example: Tree) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(example))


def fit_capacity(
    capacity: int,
    bytes_for: Callable[[int], int],
    device: torch.device,
    max_bytes: int | None = None,
    max_halvings: int = 0,
    setting: str = "capacity",
) -> int:
    """`capacity`, halved as often as is needed and allowed for `bytes_for(capacity)` to fit the budget."""
    require_count(1, **{setting: capacity}, **given(max_bytes=max_bytes))
    require_count(0, max_halvings=max_halvings)
    capacity, free = int(capacity), free_bytes(device)
    if bytes_for(capacity) > free:
        gc.collect()  # a trainer that was dropped, as when a notebook's cell is run again, may still hold its replay
        free = free_bytes(device)
    budget = free if max_bytes is None else min(max_bytes, free)
    source = f"the free memory on {device}" + ", within any limit on this job" * (device.type == "cpu")
    problem = (
        f"A {setting} of {capacity:,} needs {bytes_for(capacity):,} bytes, but the budget is {budget:,} "
        f"({source if budget == free else 'max_bytes'})"
    )
    for halvings in range(min(max_halvings + 1, capacity.bit_length())):
        if bytes_for(capacity >> halvings) <= budget:
            if halvings:
                warn(f"{problem}, so it was halved to {capacity >> halvings:,}.")
            return capacity >> halvings
    fits = 0
    for bit in reversed(range(budget.bit_length())):
        if bytes_for(fits | 1 << bit) <= budget:
            fits |= 1 << bit
    remedy = f"Use a {setting} of {fits:,} or less" if fits else "Not even one row fits: free some memory"
    raise CapacityError(f"{problem}. {remedy}.")
