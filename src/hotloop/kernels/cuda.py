"""The kernels in Triton, for CUDA. `layout.Kernels` says what each one does.

A batch is a few hundred rows, so time goes on launches and on the latency of dependent loads. Each row's
32 children are one warp-wide load, and programs are small so that a batch spreads over the whole card.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.graphs.guard import opaque
from hotloop.kernels import layout, reference
from hotloop.kernels.layout import Ending, Lanes, Overwritten, SumTree

FAN_OUT = tl.constexpr(layout.FAN_OUT)
BLOCK = tl.constexpr(layout.BLOCK)
LIVE = tl.constexpr(layout.LIVE)
TERMINAL = tl.constexpr(layout.TERMINAL)
MAX_AGE = tl.constexpr(layout.MAX_AGE)
SMALLEST_WEIGHT = tl.constexpr(layout.SMALLEST_WEIGHT)
INFINITY = tl.constexpr(float("inf"))

# The interpreter's cost is per program, so it gets few large ones.
TREE_ROWS = 128 if triton.knobs.runtime.interpret else 4  # rows per program, where a row reads 32 children
FLAT_ROWS = 256  # rows per program, where a row is one value
ONE_PROGRAM_ROWS = 128  # a write this small does all its phases in one launch, with a warp for every eight rows


take, put = reference.take, reference.put  # each field is already one launch


def draw(tree: SumTree, uniforms: Tensor, beta: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(uniforms)
    indices, weights = uniforms.new_empty(rows, dtype=torch.int64), tree.leaves.new_empty(rows)
    _launch(_find, rows, TREE_ROWS, tree.leaves, tree.sums, uniforms, indices, weights, len(tree.starts), tree.starts)
    # The interpreter cannot loop to a run-time bound, so the bound is the batch's next power of two.
    padded = triton.next_power_of_2(rows)
    _launch(_weigh, 1, min(padded, 4096), weights, beta, empty, rows, padded)
    return indices, weights


def draw_uniform(lanes: Lanes, uniforms: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
    rows, running = len(uniforms), lanes.counts.cumsum(0)
    results = uniforms.new_empty(rows, dtype=torch.int64), lanes.rewards.new_empty(rows)
    sizes = len(lanes.flags), len(running), len(running).bit_length()
    _launch(_find_live, rows, TREE_ROWS, lanes.flags, running, uniforms, *results, empty, *sizes)
    return results


def write(
    tree: SumTree, indices: Tensor, values: Tensor, shaping: Tensor | None, stale: Overwritten, bad: Tensor
) -> None:
    rows, phases = len(indices), 2 + len(tree.starts)
    shared = (*tree[:3], indices, values, shaping, *stale, bad, tree.starts)
    if rows <= ONE_PROGRAM_ROWS:
        padded = triton.next_power_of_2(rows)
        _launch(_write, rows, padded, *shared, 0, phases, warps=max(4, padded // 8))
        return
    # Programs cannot wait for each other, so each phase that depends on the last is a launch of its own.
    for first, last in ((0, 2),) if rows <= FLAT_ROWS else ((0, 1), (1, 2)):
        _launch(_write, rows, FLAT_ROWS, *shared, first, last)
    for phase in range(2, phases - 2):
        _launch(_write, rows, TREE_ROWS, *shared, phase, phase + 1)
    _launch(_sum_top, 1, layout.FAN_OUT, tree.leaves, tree.sums, len(tree.leaves), len(tree.starts), tree.starts)


def append(lanes: Lanes, tree: SumTree | None, ending: Ending, stack: int, bad: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(lanes.heads)
    slots, leaves = lanes.heads.new_empty((1 + stack) * rows), lanes.rewards.new_empty((1 + stack) * rows)
    largest = None if tree is None else tree.largest
    _launch(_append, rows, FLAT_ROWS, *lanes, *ending, largest, slots, leaves, bad, 1 + stack)
    if tree is not None:
        write(tree, slots, leaves, None, Overwritten(len(lanes.flags)), bad)
    return slots[:rows], slots[rows : 2 * rows]


def look_ahead(lanes: Lanes, indices: Tensor, n_step: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    rows = len(indices)
    results = lanes.rewards.new_empty(rows), lanes.rewards.new_empty(rows), torch.empty_like(indices)
    _launch(_look_ahead, rows, FLAT_ROWS, lanes.rewards, lanes.flags, lanes.length, indices, gamma, *results, n_step)
    return results


def _launch(kernel: Any, rows: int, rows_per_program: int, *args: Any, warps: int = 4) -> None:
    """Only the launch is opaque. Results are allocated outside it, so a compiled step need not copy them."""

    def launch(*args: Any) -> None:
        with torch.cuda.device_of(args[0]):
            # Fused multiply-adds would round differently from the other back ends.
            grid = (triton.cdiv(rows, rows_per_program),)
            kernel[grid](*args, rows, rows_per_program, num_warps=warps, enable_fp_fusion=False)

    opaque(launch)(*args)


@triton.jit
def _my_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def _descend(level: tl.tensor, node: tl.tensor, mass: tl.tensor) -> tuple:
    child = tl.arange(0, FAN_OUT)[None, :]
    children = tl.load(level + node[:, None] * FAN_OUT + child).to(tl.float64)
    running = tl.cumsum(children, 1)
    # One reduction finds the first child past the mass or, failing that, the last child with any mass.
    rank = tl.where(children > 0, tl.where(running > mass[:, None], 2 * FAN_OUT - child, child), 0)
    best = tl.max(rank, 1)
    chosen = tl.where(best > FAN_OUT, 2 * FAN_OUT - best, best)
    before = tl.sum(tl.where(child == chosen[:, None] - 1, running, 0.0), 1)
    return node * FAN_OUT + chosen, mass - before


@triton.jit
def _find(
    leaves: tl.tensor,
    sums: tl.tensor,
    uniforms: tl.tensor,
    indices: tl.tensor,
    found: tl.tensor,
    DEPTH: tl.constexpr,
    STARTS: tl.constexpr,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    row = _my_rows(ROWS)
    total = tl.load(sums + STARTS[DEPTH - 1])
    mass = (row.to(tl.float64) + tl.load(uniforms + row, row < rows, 0.0)) * (total / rows)
    node = tl.zeros([ROWS], tl.int64)
    for level in tl.static_range(DEPTH - 2, -1, -1):
        node, mass = _descend(sums + STARTS[level], node, mass)
    node, mass = _descend(leaves, node, mass)
    tl.store(indices + row, node, row < rows)
    tl.store(found + row, tl.load(leaves + node), row < rows)


@triton.jit
def _find_live(
    flags: tl.tensor,
    running: tl.tensor,
    uniforms: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    empty: tl.tensor,
    slots: tl.int64,
    blocks: tl.int64,
    BITS: tl.constexpr,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """A binary search of the blocks' running counts, and then a scan of one block."""
    row = _my_rows(ROWS)
    total = tl.load(running + blocks - 1)
    mass = (row.to(tl.float64) + tl.load(uniforms + row, row < rows, 0.0)) * (total.to(tl.float64) / rows)
    rank = tl.minimum(mass.to(tl.int64), total - 1)
    block, before = tl.zeros([ROWS], tl.int64), tl.zeros([ROWS], tl.int64)
    for bit in tl.static_range(BITS - 1, -1, -1):
        further = block + (1 << bit)
        passed = tl.load(running + further - 1, further <= blocks, 0)
        moves = (further <= blocks) & (passed <= rank)
        block, before = tl.where(moves, further, block), tl.where(moves, passed, before)
    slot = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (tl.load(flags + slot, slot < slots, 0) != 0).to(tl.int32)
    earlier = tl.sum((tl.cumsum(live, 1) <= (rank - before)[:, None]).to(tl.int32), 1)
    tl.store(indices + row, block * BLOCK + earlier, row < rows)
    tl.store(weights + row, tl.zeros([ROWS], tl.float32) + (total > 0).to(tl.float32), row < rows)
    tl.atomic_add(empty, 1, (total == 0) & (tl.program_id(0) == 0), sem="relaxed")


@triton.jit
def _weigh(
    weights: tl.tensor,
    beta: tl.tensor,
    empty: tl.tensor,
    count: tl.int64,
    PADDED: tl.constexpr,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """One program turns the batch's leaves into weights, in place."""
    least = tl.full([ROWS], INFINITY, tl.float32)
    for start in range(0, PADDED, ROWS):
        row = start + tl.arange(0, ROWS)
        least = tl.minimum(least, tl.load(weights + row, row < count, INFINITY))
    smallest = tl.min(least, 0)
    tl.atomic_add(empty, 1, smallest <= 0, sem="relaxed")
    tl.debug_barrier()
    for start in range(0, PADDED, ROWS):
        row = start + tl.arange(0, ROWS)
        leaf = tl.load(weights + row, row < count, 1.0)
        ratio = tl.where(leaf > smallest, smallest / tl.where(leaf > 0, leaf, 1.0), 1.0)
        weight = tl.exp2(tl.load(beta) * tl.log2(tl.maximum(ratio, SMALLEST_WEIGHT)))
        weight = tl.minimum(tl.maximum(weight, SMALLEST_WEIGHT), 1.0)
        tl.store(weights + row, tl.where(leaf > 0, weight, 0.0), row < count)


@triton.jit
def _sum_children(children: tl.tensor, parents: tl.tensor, parent: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    # Volatile, because this same program may just have written the children.
    where = children + parent[:, None] * FAN_OUT + tl.arange(0, FAN_OUT)[None, :]
    total = tl.sum(tl.load(where, wanted[:, None], 0.0, volatile=True).to(tl.float64), 1)
    tl.store(parents + parent, total, wanted)
    return total


@triton.jit
def _write(
    leaves: tl.tensor,
    sums: tl.tensor,
    largest: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    shaping: tl.tensor,
    capacity: tl.int64,
    then: tl.tensor,
    now: tl.tensor,
    non_finite: tl.tensor,
    STARTS: tl.constexpr,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """Phase 0 clears the leaves, phase 1 raises them to the largest value, and each later one sums a level."""
    row = _my_rows(ROWS)
    index = tl.load(indices + row, row < rows, -1)
    kept = (index >= 0) & (index < capacity)
    if FIRST < 2:
        value = tl.load(values + row, row < rows, 0.0)
        finite = tl.abs(value) < INFINITY
        if shaping is not None:
            priority, alpha = (
                tl.abs(tl.where(finite, value, 0.0)).to(tl.float64) + tl.load(shaping),
                tl.load(shaping + 1),
            )
            power = tl.exp2(alpha * tl.log2(tl.where(priority > 0, priority, 1.0)))
            value = tl.where(priority > 0, power, tl.where(alpha > 0, 0.0, 1.0)).to(tl.float32)
            finite &= value < INFINITY
        kept &= finite
        if then is not None:
            since = tl.load(then)
            behind = index - since % capacity
            kept &= tl.where(behind < 0, behind + capacity, behind) >= tl.load(now) - since
    for phase in tl.static_range(FIRST, LAST):
        if phase > FIRST:
            tl.debug_barrier()
        if phase == 0:
            tl.store(leaves + index, 0.0, kept)
            skipped = tl.sum(tl.where(finite, 0, 1), 0).to(tl.int64)
            tl.atomic_add(non_finite, skipped, skipped > 0, sem="relaxed")
        elif phase == 1:
            tl.atomic_max(leaves + index, value, kept)
            tl.atomic_max(largest, tl.max(tl.where(kept, value, 0.0), 0), sem="relaxed")
        elif phase == 2:
            _sum_children(leaves, sums, index // FAN_OUT, kept)
        else:
            parent = index // FAN_OUT ** (phase - 1)
            _sum_children(sums + STARTS[phase - 3], sums + STARTS[phase - 2], parent, kept)


@triton.jit
def _sum_top(
    leaves: tl.tensor,
    sums: tl.tensor,
    LEAVES: tl.constexpr,
    DEPTH: tl.constexpr,
    STARTS: tl.constexpr,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """One program recomputes the root and all its children."""
    node = tl.arange(0, ROWS)
    if DEPTH <= 2:
        totals = _sum_children(leaves, sums, node, node < LEAVES // FAN_OUT)
    else:
        wanted = node < (STARTS[DEPTH - 2] - STARTS[DEPTH - 3]) // FAN_OUT
        totals = _sum_children(sums + STARTS[DEPTH - 3], sums + STARTS[DEPTH - 2], node, wanted)
    if DEPTH > 1:
        tl.store(sums + STARTS[DEPTH - 1], tl.sum(totals, 0))


@triton.jit
def _append(
    heads: tl.tensor,
    rewards: tl.tensor,
    flags: tl.tensor,
    ages: tl.tensor,
    counts: tl.tensor,
    length: tl.int64,
    new_rewards: tl.tensor,
    new_terminated: tl.tensor,
    new_truncated: tl.tensor,
    new_valid: tl.tensor,
    largest: tl.tensor,
    slots: tl.tensor,
    leaves: tl.tensor,
    non_finite: tl.tensor,
    SPAN: tl.constexpr,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    lane = _my_rows(ROWS)
    real = lane < rows
    first, head = lane * length, tl.load(heads + lane, real, 0)
    reward = tl.load(new_rewards + lane, real, 0.0)
    terminated = tl.load(new_terminated + lane, real, 0) != 0
    truncated = tl.load(new_truncated + lane, real, 0) != 0
    valid = real & (tl.load(new_valid + lane, real, 0) != 0)
    stored = valid & (tl.abs(reward) < INFINITY)
    broken = valid ^ stored
    skipped = tl.sum(broken.to(tl.int64), 0)
    tl.atomic_add(non_finite, skipped, skipped > 0, sem="relaxed")

    here = first + head % length
    age = tl.load(ages + here, real, 0).to(tl.int32)
    tl.debug_barrier()
    tl.store(rewards + here, reward, stored)
    for ahead in tl.static_range(SPAN):
        slot = first + (head + ahead) % length
        tl.store(slots + ahead * rows + lane, tl.where(stored, slot, lane + rows * length), real)
        was_live = tl.load(flags + slot, stored, 0) != 0
        tl.debug_barrier()
        if ahead == 0:
            tl.atomic_add(counts + slot // BLOCK, 1, stored & ~was_live, sem="relaxed")  # lanes may share a block
            tl.store(flags + slot, tl.where(terminated, LIVE + TERMINAL, LIVE).to(tl.uint8), stored)
            if largest is not None:
                tl.store(leaves + lane, tl.load(largest), real)
        else:
            tl.atomic_add(counts + slot // BLOCK, -1, was_live, sem="relaxed")
            tl.store(flags + slot, 0, stored)
            tl.store(leaves + ahead * rows + lane, 0.0, real)
    tl.store(ages + first + (head + 1) % length, tl.minimum(age + 1, MAX_AGE).to(tl.uint8), stored)
    ended = (stored & (terminated | truncated)) | ((broken | (truncated & ~valid)) & (age > 0))
    head += stored.to(tl.int64) + ended.to(tl.int64)
    tl.store(heads + lane, head, real)
    tl.store(ages + first + head % length, 0, ended)


@triton.jit
def _look_ahead(
    rewards: tl.tensor,
    flags: tl.tensor,
    length: tl.int64,
    indices: tl.tensor,
    gamma: tl.float32,
    returns: tl.tensor,
    discounts: tl.tensor,
    ends: tl.tensor,
    N_STEP: tl.constexpr,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    row = _my_rows(ROWS)
    going = row < rows
    slot = tl.load(indices + row, going, 0)
    first = slot - slot % length
    total, discount = tl.zeros([ROWS], tl.float32), tl.full([ROWS], 1.0, tl.float32)
    for _ in range(N_STEP):
        flag, reward = tl.load(flags + slot), tl.load(rewards + slot)
        going &= flag != 0
        total = tl.where(going, total + discount * reward, total)
        discount = tl.where(going, tl.where(flag == LIVE, discount * gamma, 0.0), discount)
        slot = tl.where(going, tl.where(slot + 1 - first == length, first, slot + 1), slot)
    tl.store(returns + row, total, row < rows)
    tl.store(discounts + row, discount, row < rows)
    tl.store(ends + row, slot, row < rows)
