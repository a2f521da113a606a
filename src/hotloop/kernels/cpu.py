"""The kernels in Numba and NumPy, for the CPU. `layout.Kernels` says what each one does.

At small batches one torch operation costs as much as a whole kernel, so nothing here calls one.
"""

import functools
from typing import Any, TypeAlias

import numpy as np
import torch
from numba import njit
from torch import Tensor, from_numpy

from hotloop.graphs.guard import being_compiled, opaque
from hotloop.graphs.shortcuts import shortcut_of, takes_shortcuts
from hotloop.kernels import reference
from hotloop.kernels.layout import (
    BLOCK,
    FAN_OUT,
    LIVE,
    MAX_AGE,
    SMALLEST_WEIGHT,
    TERMINAL,
    Ending,
    Lanes,
    Overwritten,
    SumTree,
)
from hotloop.kernels.views import keep_view, view_of, views_by_id
from hotloop.trees import Tree, tree_map

Array: TypeAlias = np.ndarray
Levels: TypeAlias = tuple[Array, Array, Array, Array]  # a SumTree's members
Rings: TypeAlias = tuple[Array, Array, Array, Array, Array, int]  # a Lanes' members

compiled = functools.partial(njit, cache=True, error_model="numpy")


@opaque
def draw(tree: SumTree, uniforms: Tensor, beta: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
    fractions = uniforms.numpy()
    indices, weights = np.empty(len(fractions), np.int64), np.empty(len(fractions), np.float32)
    if not _draw(_members(tree), fractions, view_of(beta).item(), indices, weights):
        empty.add_(1)
    return from_numpy(indices), from_numpy(weights)


@opaque
def draw_uniform(lanes: Lanes, uniforms: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
    fractions = uniforms.numpy()
    indices, weights = np.empty(len(fractions), np.int64), np.empty(len(fractions), np.float32)
    if not _draw_uniform(_members(lanes), fractions, indices, weights):
        empty.add_(1)
    return from_numpy(indices), from_numpy(weights)


@opaque
def write(
    tree: SumTree, indices: Tensor, values: Tensor, shaping: Tensor | None, stale: Overwritten, bad: Tensor
) -> None:
    epsilon, alpha = (0.0, 1.0) if shaping is None else view_of(shaping).tolist()
    then, now = (0, 0) if stale.then is None or stale.now is None else (stale.then.item(), view_of(stale.now).item())
    if skipped := _write(_members(tree), indices.numpy(), values.numpy(), epsilon, alpha, stale.capacity, then, now):
        bad.add_(skipped)


def _append_when_compiled(
    lanes: Lanes, tree: SumTree | None, ending: Ending, stack: int, bad: Tensor
) -> tuple[Tensor, Tensor]:
    """A compiled step passes the same tensors every time, so their views can last, and no result needs copying."""
    slots = lanes.heads.new_empty(1 + stack, len(lanes.heads))
    _append_into(lanes, tree, (*ending, slots), bad)
    return slots[0], slots[1]


@opaque
def _append_into(lanes: Lanes, tree: SumTree | None, rows: tuple[Tensor, ...], bad: Tensor) -> None:
    if skipped := _append(_members(lanes), tree and _members(tree), *map(view_of, rows)):
        bad.add_(skipped)


def append(lanes: Lanes, tree: SumTree | None, ending: Ending, stack: int, bad: Tensor) -> tuple[Tensor, Tensor]:
    return (_append_when_compiled if being_compiled() else _append_when_eager)(lanes, tree, ending, stack, bad)


@opaque
def _append_when_eager(
    lanes: Lanes, tree: SumTree | None, ending: Ending, stack: int, bad: Tensor
) -> tuple[Tensor, Tensor]:
    reward, terminated, truncated, valid = map(Tensor.numpy, ending)
    slots = np.empty((1 + stack, len(reward)), np.int64)
    if skipped := _append(_members(lanes), tree and _members(tree), reward, terminated, truncated, valid, slots):
        bad.add_(skipped)
    return from_numpy(slots[0]), from_numpy(slots[1])


def look_ahead(lanes: Lanes, indices: Tensor, n_step: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    fuses = being_compiled() and takes_shortcuts(indices.device)  # fused, the reference saves a call
    return (reference.look_ahead if fuses else _look_ahead_kernel)(lanes, indices, n_step, gamma)


@opaque
def _look_ahead_kernel(lanes: Lanes, indices: Tensor, n_step: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    returns, discounts, ends = _look_ahead(_members(lanes), indices.numpy(), n_step, gamma)
    return from_numpy(returns), from_numpy(discounts), from_numpy(ends)


@shortcut_of(reference.take)
def take(fields: Tree, slots: Tensor | None) -> Tree:
    rows = None if slots is None else slots.numpy()

    def taken(field: Tensor) -> Tensor:
        array = view_of(field)
        if array is None:
            return reference.take(field, slots)
        return from_numpy(array.copy() if rows is None else array.take(rows, 0))

    return tree_map(taken, fields)


@shortcut_of(reference.put)
def put(fields: Tree, slots: Tensor, rows: Tree) -> None:
    where = slots.numpy()

    def write_rows(field: Tensor, new: Tensor) -> None:
        if (array := view_of(field)) is None:
            reference.put(field, slots, new)
        else:
            array[where] = new.numpy()

    tree_map(write_rows, fields, rows)


class Direct:
    """A prioritized replay's two steps, each as one call that no guard sees. A small batch costs little but calls."""

    def __init__(self, tree: SumTree, fields: dict[str, Tree], added: Tensor, beta: Tensor, shaping: Tensor) -> None:
        self.levels, self.fields = _members(tree), fields
        self.added, self.beta, self.shaping = added.numpy(), beta.numpy(), shaping.numpy()
        arrays: dict[str, Any] = {
            name: view_of(field) if isinstance(field, Tensor) else None for name, field in fields.items()
        }
        self.arrays = None if any(array is None for array in arrays.values()) else arrays
        self._make_room(0)

    def sample(
        self, rows: int, generator: torch.Generator | None, empty: Tensor
    ) -> tuple[Tree, Tensor, Tensor, Tensor]:
        """The rows that `draw` finds, their indices and weights, and a copy of `added`."""
        if len(self.fractions) != rows:
            self._make_room(rows)
        self.uniforms.uniform_(generator=generator)  # the same numbers as `torch.rand` gives
        indices, weights = np.empty(rows, np.int64), np.empty(rows, np.float32)
        if not _draw(self.levels, self.fractions, self.beta.item(), indices, weights):
            empty.add_(1)
        slots = from_numpy(indices)
        if self.arrays is None:
            data = take(self.fields, slots)
        else:
            data = {name: from_numpy(array.take(indices, 0)) for name, array in self.arrays.items()}
        return data, slots, from_numpy(weights), from_numpy(self.added.copy())

    def write(self, indices: Tensor, td_errors: Tensor, capacity: int, then: Tensor, bad: Tensor) -> None:
        """`write`, but for the slots that were overwritten since `added` was `then`."""
        (epsilon, alpha), counters = self.shaping.tolist(), (then.item(), self.added.item())
        if skipped := _write(self.levels, indices.numpy(), td_errors.numpy(), epsilon, alpha, capacity, *counters):
            bad.add_(skipped)

    def _make_room(self, rows: int) -> None:
        self.fractions = np.empty(rows, np.float64)
        with torch.inference_mode(False):  # or it could not be refilled outside that mode
            self.uniforms = from_numpy(self.fractions)


def _members(state: SumTree | Lanes) -> Any:
    arrays = views_by_id.get(id(state[0]))
    if arrays is None:
        views = (x.numpy() if isinstance(x, Tensor) else np.array(x) if isinstance(x, tuple) else x for x in state)
        arrays = keep_view(state[0], tuple(views))
    return arrays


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
def _draw(tree: Levels, uniforms: Array, beta: float, indices: Array, weights: Array) -> bool:
    leaves, sums, _, starts = tree
    rows, total = len(uniforms), sums[-1]
    indices[:] = 0
    if total <= 0:
        weights[:] = 0
        return False
    masses = (np.arange(rows) + uniforms) * (total / rows)
    for start in starts[-2::-1]:
        _descend(sums[start:], indices, masses)
    for row in range(rows):  # a quick pass that fetches every row's leaves from memory at once
        weights[row] = leaves[indices[row] * FAN_OUT] + leaves[indices[row] * FAN_OUT + FAN_OUT // 2]
    _descend(leaves, indices, masses)
    found = leaves[indices]
    smallest = found.min()
    for row in range(rows):
        weights[row] = max((smallest / found[row]) ** np.float32(beta), SMALLEST_WEIGHT)
    return True


@compiled
def _draw_uniform(lanes: Rings, uniforms: Array, indices: Array, weights: Array) -> bool:
    _, _, flags, _, counts, _ = lanes
    rows, total = len(uniforms), counts.sum()
    indices[:], weights[:] = 0, total > 0
    block = before = 0  # the ranks rise with the rows, so one pass over the blocks serves them all
    for row in range(rows if total else 0):
        rank = min(int((row + uniforms[row]) * (total / rows)), total - 1)
        while before + counts[block] <= rank:
            before += counts[block]
            block += 1
        slot = block * BLOCK + rank - before
        if counts[block] < BLOCK:
            slot, seen = block * BLOCK - 1, before
            while seen <= rank:
                slot += 1
                seen += flags[slot] != 0
        indices[row] = slot
    return total > 0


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
    tree: Levels, indices: Array, values: Array, epsilon: float, alpha: float, capacity: int, then: int, now: int
) -> int:
    leaves, sums, largest, starts = tree
    nodes, new_leaves = np.empty_like(indices), np.empty(len(values), np.float32)
    kept = non_finite = 0
    for row, index in enumerate(indices):
        leaf = np.float32((abs(np.float64(values[row])) + epsilon) ** alpha)
        if not (np.isfinite(values[row]) and np.isfinite(leaf)):
            non_finite += 1
        elif 0 <= index < capacity and (now == then or (index - then) % capacity >= now - then):
            nodes[kept], new_leaves[kept], leaves[index] = index, leaf, 0
            kept += 1
    nodes = nodes[:kept]
    for row, index in enumerate(nodes):
        leaves[index] = max(leaves[index], new_leaves[row])
        largest[0] = max(largest[0], new_leaves[row])
    _sum_up(leaves, sums, nodes)
    for level in range(1, len(starts)):
        _sum_up(sums[starts[level - 1] :], sums[starts[level] :], nodes)
    return non_finite


@compiled
def _append(
    lanes: Rings, tree: Levels | None, reward: Array, terminated: Array, truncated: Array, valid: Array, slots: Array
) -> int:
    heads, rewards, flags, ages, counts, length = lanes
    non_finite = 0
    for lane in range(len(heads)):
        first = lane * length
        here = first + heads[lane] % length
        if valid[lane] and np.isfinite(reward[lane]):
            for ahead in range(len(slots)):
                slots[ahead, lane] = slot = first + (heads[lane] + ahead) % length
                counts[slot // BLOCK] -= flags[slot] != 0
                flags[slot] = 0
            counts[here // BLOCK] += 1
            flags[here], rewards[here] = LIVE + TERMINAL * terminated[lane], reward[lane]
            ages[slots[1, lane]] = min(ages[here] + 1, MAX_AGE)
            heads[lane] += 1
            ended = terminated[lane] or truncated[lane]
        else:
            slots[:, lane] = len(flags) + lane
            non_finite += valid[lane]
            ended = (valid[lane] or truncated[lane]) and ages[here] > 0
        if ended:
            heads[lane] += 1
            ages[first + heads[lane] % length] = 0
    if tree is not None:
        leaves = np.zeros(slots.size, np.float32)
        leaves[: len(heads)] = tree[2][0]
        _write(tree, slots.ravel(), leaves, 0.0, 1.0, len(flags), 0, 0)
    return non_finite


@compiled
def _look_ahead(lanes: Rings, indices: Array, n_step: int, gamma: float) -> tuple[Array, Array, Array]:
    _, rewards, flags, _, _, length = lanes
    returns, discounts, ends = np.zeros(len(indices), np.float32), np.ones(len(indices), np.float32), indices.copy()
    for row in range(len(indices)):
        first = ends[row] - ends[row] % length
        for _ in range(n_step):
            slot = ends[row]
            if not flags[slot]:
                break
            returns[row] += discounts[row] * rewards[slot]
            discounts[row] *= np.float32(gamma if flags[slot] == LIVE else 0)
            ends[row] = first + (slot + 1) % length
    return returns, discounts, ends
