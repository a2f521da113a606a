"""The kernels in Numba, for the CPU. `layout.Kernels` says what each one does."""

import functools
from typing import TypeAlias

import numpy as np
from numba import njit
from torch import Tensor

from hotloop.kernels.layout import FAN_OUT, LIVE, MAX_AGE, SMALLEST_WEIGHT, TERMINAL, Lanes, Overwritten, SumTree
from hotloop.runtime.guard import opaque

Array: TypeAlias = np.ndarray

compiled = functools.partial(njit, cache=True, error_model="numpy")
_starts = functools.cache(np.array)  # an array needs one compilation, where a tuple needs one per length


@opaque
def draw(tree: SumTree, uniforms: Tensor, beta: Tensor, indices: Tensor, weights: Tensor, empty: Tensor) -> None:
    levels = tree.leaves.numpy(), tree.sums.numpy(), _starts(tree.starts)
    if not _draw(*levels, uniforms.numpy(), beta.item(), indices.numpy(), weights.numpy()):
        empty.add_(1)


@opaque
def write(tree: SumTree, indices: Tensor, values: Tensor, stale: Overwritten, non_finite: Tensor) -> None:
    levels = tree.leaves.numpy(), tree.sums.numpy(), _starts(tree.starts)
    ring = stale.then.item(), stale.now.item(), stale.capacity
    if skipped := _write(*levels, tree.largest.numpy(), indices.numpy(), values.numpy(), *ring):
        non_finite.add_(skipped)


@opaque
def append(
    lanes: Lanes,
    reward: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    valid: Tensor,
    largest: Tensor,
    slots: Tensor,
    leaves: Tensor,
    non_finite: Tensor,
) -> None:
    state = lanes.heads.numpy(), lanes.rewards.numpy(), lanes.flags.numpy(), lanes.ages.numpy(), lanes.length
    step = reward.numpy(), terminated.numpy(), truncated.numpy(), valid.numpy()
    if skipped := _append(*state, *step, largest.item(), slots.numpy(), leaves.numpy()):
        non_finite.add_(skipped)


@opaque
def look_ahead(
    lanes: Lanes, indices: Tensor, n_step: int, gamma: float, returns: Tensor, discounts: Tensor, ends: Tensor
) -> None:
    state = lanes.rewards.numpy(), lanes.flags.numpy(), lanes.length
    _look_ahead(*state, indices.numpy(), n_step, gamma, returns.numpy(), discounts.numpy(), ends.numpy())


@compiled
def _descend(level: Array, nodes: Array, masses: Array) -> None:
    """Move every row down one level. Rows are independent, so their cache misses overlap."""
    for row in range(len(nodes)):
        first, mass = nodes[row] * FAN_OUT, masses[row]
        chosen, before, running = first, 0.0, 0.0
        for child in range(first, first + FAN_OUT):
            value = level[np.uint64(child)]
            if value > 0:
                chosen, before = child, running
                running += value
                if running > mass:
                    break
        nodes[row], masses[row] = chosen, mass - before


@compiled
def _draw(
    leaves: Array, sums: Array, starts: Array, uniforms: Array, beta: float, indices: Array, weights: Array
) -> bool:
    rows, total = len(uniforms), sums[-1]
    indices[:] = 0
    if total <= 0:
        weights[:] = 0
        return False
    masses = (np.arange(rows) + uniforms) * (total / rows)
    for start in starts[-2::-1]:
        _descend(sums[start:], indices, masses)
    _descend(leaves, indices, masses)
    found = leaves[indices]
    smallest = found.min()
    for row in range(rows):
        weights[row] = max((smallest / found[row]) ** np.float32(beta), SMALLEST_WEIGHT)
    return True


@compiled(fastmath={"reassoc"})
def _sum_up(children: Array, parents: Array, nodes: Array) -> None:
    previous = -1
    for row in range(len(nodes)):
        parent = nodes[row] = nodes[row] // FAN_OUT
        if parent != previous:  # stratified indices are sorted, so near the root most rows repeat
            total = 0.0
            for child in range(FAN_OUT):
                total += children[np.uint64(parent * FAN_OUT + child)]
            parents[parent], previous = total, parent


@compiled
def _write(
    leaves: Array,
    sums: Array,
    starts: Array,
    largest: Array,
    indices: Array,
    values: Array,
    then: int,
    now: int,
    capacity: int,
) -> int:
    nodes, kept_values = np.empty_like(indices), np.empty_like(values)
    kept = non_finite = 0
    for row, index in enumerate(indices):
        if not np.isfinite(values[row]):
            non_finite += 1
        elif 0 <= index < capacity and (now == then or (index - then) % capacity >= now - then):
            nodes[kept], kept_values[kept], leaves[index] = index, values[row], 0
            kept += 1
    nodes = nodes[:kept]
    for row, index in enumerate(nodes):
        leaves[index] = max(leaves[index], kept_values[row])
        largest[0] = max(largest[0], kept_values[row])
    _sum_up(leaves, sums, nodes)
    for level in range(1, len(starts)):
        _sum_up(sums[starts[level - 1] :], sums[starts[level] :], nodes)
    return non_finite


@compiled
def _append(
    heads: Array,
    rewards: Array,
    flags: Array,
    ages: Array,
    length: int,
    reward: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    largest: float,
    slots: Array,
    leaves: Array,
) -> int:
    non_finite = 0
    leaves[0], leaves[1:] = largest, 0
    for lane in range(len(heads)):
        first = lane * length
        here = first + heads[lane] % length
        if valid[lane] and np.isfinite(reward[lane]):
            for ahead in range(len(slots)):
                slots[ahead, lane] = first + (heads[lane] + ahead) % length
                flags[slots[ahead, lane]] = 0
            flags[here], rewards[here] = LIVE + TERMINAL * terminated[lane], reward[lane]
            ages[slots[1, lane]] = min(ages[here] + 1, MAX_AGE)
            heads[lane] += 1
            ended = terminated[lane] or truncated[lane]
        else:
            slots[:, lane] = len(flags) + lane
            non_finite += valid[lane]
            ended = valid[lane] and ages[here] > 0
        if ended:
            heads[lane] += 1
            ages[first + heads[lane] % length] = 0
    return non_finite


@compiled
def _look_ahead(
    rewards: Array,
    flags: Array,
    length: int,
    indices: Array,
    n_step: int,
    gamma: float,
    returns: Array,
    discounts: Array,
    ends: Array,
) -> None:
    for row, slot in enumerate(indices):
        first = slot - slot % length
        total, discount = np.float32(0), np.float32(1)
        for _ in range(n_step):
            if not flags[slot]:
                break
            total += discount * rewards[slot]
            discount *= np.float32(gamma if flags[slot] == LIVE else 0)
            slot = first + (slot + 1) % length
        returns[row], discounts[row], ends[row] = total, discount, slot
