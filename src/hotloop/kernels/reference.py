"""The kernels in plain torch: the reference for the other two, and the back end for other devices."""

from itertools import pairwise

import torch
from torch import Tensor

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
from hotloop.trees import Tree, tree_map


def draw(tree: SumTree, uniforms: Tensor, beta: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
    *levels, total = _levels(tree)
    rows = len(uniforms)
    mass = (torch.arange(rows, device=uniforms.device) + uniforms) * (total / rows)
    child = torch.arange(FAN_OUT, device=uniforms.device)
    node = torch.zeros_like(uniforms, dtype=torch.int64)
    for level in reversed(levels):
        children = level.view(-1, FAN_OUT)[node].double()
        running = children.cumsum(1)
        # Rounding can leave the mass at or past the end. It then belongs to the last child that has any.
        last = torch.where(children > 0, child, 0).amax(1, keepdim=True)
        chosen = torch.where((running > mass[:, None]) & (children > 0), child, last).amin(1, keepdim=True)
        mass = mass - (running - children).gather(1, chosen)[:, 0]
        node = node * FAN_OUT + chosen[:, 0]
    empty.add_(total[0] <= 0)
    leaves = tree.leaves[node]
    return node, torch.where(leaves > 0, ((leaves.min() / leaves) ** beta).clamp(min=SMALLEST_WEIGHT), 0)


def draw_uniform(lanes: Lanes, uniforms: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
    rows, device, running = len(uniforms), uniforms.device, lanes.counts.cumsum(0)
    total = running[-1]
    rank = ((torch.arange(rows, device=device) + uniforms) * (total.double() / rows)).long().clamp(max=total - 1)
    block = torch.searchsorted(running, rank, right=True)
    rank = rank - (running[block] - lanes.counts[block])  # among the live slots of its block
    slots = (block[:, None] * BLOCK + torch.arange(BLOCK, device=device)).clamp(max=len(lanes.flags) - 1)
    earlier = ((lanes.flags[slots] != 0).cumsum(1) <= rank[:, None]).sum(1)
    empty.add_(total == 0)
    return block * BLOCK + earlier, (total > 0).float().repeat(rows)


def write(
    tree: SumTree, indices: Tensor, values: Tensor, shaping: Tensor | None, stale: Overwritten, bad: Tensor
) -> None:
    leaves = values if shaping is None else ((values.double().abs() + shaping[0]) ** shaping[1]).float()
    finite = values.isfinite() & leaves.isfinite()
    bad.add_((~finite).sum())
    kept = finite & (indices >= 0) & (indices < stale.capacity)
    if stale.then is not None and stale.now is not None:
        kept &= (indices - stale.then) % stale.capacity >= stale.now - stale.then
    node, leaves = torch.where(kept, indices, 0), torch.where(kept, leaves, 0)
    tree.leaves.scatter_reduce_(0, node, torch.where(kept, leaves * 0, torch.inf), "amin")
    tree.leaves.scatter_reduce_(0, node, leaves, "amax")
    tree.largest.clamp_(min=leaves.max())
    for children, parents in pairwise(_levels(tree)):
        node = node // FAN_OUT
        parents[node] = children.view(-1, FAN_OUT)[node].sum(1, dtype=torch.float64)


def append(lanes: Lanes, tree: SumTree | None, ending: Ending, stack: int, bad: Tensor) -> tuple[Tensor, Tensor]:
    reward, terminated, truncated, valid = ending
    lane = torch.arange(len(reward), device=reward.device)
    ahead = torch.arange(1 + stack, device=reward.device)[:, None]
    ring = lane * lanes.length + (lanes.heads + ahead) % lanes.length
    stored, broken = valid & reward.isfinite(), valid & ~reward.isfinite()
    bad.add_(broken.sum())

    age = lanes.ages[ring[0]]
    flags = torch.where(ahead == 0, LIVE + TERMINAL * terminated, 0).to(torch.uint8)
    before = lanes.flags[ring]
    after = torch.where(stored, flags, before)
    lanes.flags[ring] = after
    lanes.counts.index_add_(0, ring.flatten() // BLOCK, ((after != 0).int() - (before != 0).int()).flatten())
    lanes.rewards[ring[0]] = torch.where(stored, reward, lanes.rewards[ring[0]])
    lanes.ages[ring[1]] = torch.where(stored, age.clamp(max=MAX_AGE - 1) + 1, lanes.ages[ring[1]])
    ended = (stored & (terminated | truncated)) | (~stored & (valid | truncated) & (age > 0))
    lanes.heads.add_(stored).add_(ended)
    head = lane * lanes.length + lanes.heads % lanes.length
    lanes.ages[head] = torch.where(ended, 0, lanes.ages[head])

    slots = torch.where(stored, ring, len(lanes.flags) + lane)
    if tree is not None:
        leaves = torch.where(ahead == 0, tree.largest, 0).expand_as(slots)
        write(tree, slots.flatten(), leaves.flatten(), None, Overwritten(len(lanes.flags)), bad)
    return slots[0], slots[1]


def look_ahead(lanes: Lanes, indices: Tensor, n_step: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    first = indices - indices % lanes.length
    slot, going = indices, torch.ones_like(indices, dtype=torch.bool)
    total, discount = torch.zeros_like(slot, dtype=torch.float32), torch.ones_like(slot, dtype=torch.float32)
    for _ in range(n_step):
        flags = lanes.flags[slot]
        going = going & (flags != 0)
        total = torch.where(going, total + discount * lanes.rewards[slot], total)
        discount = torch.where(going, torch.where(flags == LIVE, discount * gamma, 0), discount)
        slot = torch.where(going, first + (slot + 1) % lanes.length, slot)
    return total, discount, slot


def take(fields: Tree, slots: Tensor | None) -> Tree:
    return tree_map(lambda field: field.clone() if slots is None else field.index_select(0, slots), fields)


def put(fields: Tree, slots: Tensor, rows: Tree) -> None:
    tree_map(lambda field, new: field.index_copy_(0, slots, new.to(field.dtype)), fields, rows)


def _levels(tree: SumTree) -> list[Tensor]:
    return [tree.leaves, *tree.sums.tensor_split(tree.starts[1:])]
