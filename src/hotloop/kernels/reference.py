"""The kernels in plain torch: the reference for the other two, and the back end for other devices."""

import torch
from torch import Tensor

from hotloop.kernels.layout import FAN_OUT, LIVE, MAX_AGE, SMALLEST_WEIGHT, TERMINAL, Lanes, Overwritten, SumTree


def draw(tree: SumTree, uniforms: Tensor, beta: Tensor, indices: Tensor, weights: Tensor, empty: Tensor) -> None:
    *levels, total = _levels(tree)
    rows = len(uniforms)
    mass = (torch.arange(rows, device=uniforms.device) + uniforms) * (total / rows)
    child = torch.arange(FAN_OUT, device=uniforms.device)
    node = torch.zeros_like(indices)
    for level in reversed(levels):
        children = level.view(-1, FAN_OUT)[node].double()
        running = children.cumsum(1)
        # Rounding can leave the mass at or past the end. It then belongs to the last child that has any.
        last = torch.where(children > 0, child, 0).amax(1, keepdim=True)
        chosen = torch.where((running > mass[:, None]) & (children > 0), child, last).amin(1, keepdim=True)
        mass = mass - (running - children).gather(1, chosen)[:, 0]
        node = node * FAN_OUT + chosen[:, 0]
    leaves = tree.leaves[node]
    indices.copy_(node)
    weights.copy_(torch.where(leaves > 0, ((leaves.min() / leaves) ** beta).clamp(min=SMALLEST_WEIGHT), 0))
    empty.add_(total[0] <= 0)


def write(tree: SumTree, indices: Tensor, values: Tensor, stale: Overwritten, non_finite: Tensor) -> None:
    finite = values.isfinite()
    non_finite.add_((~finite).sum())
    fresh = (indices - stale.then) % stale.capacity >= stale.now - stale.then
    kept = finite & fresh & (indices >= 0) & (indices < stale.capacity)
    node = torch.where(kept, indices, 0)
    tree.leaves.scatter_reduce_(0, node, torch.where(kept, 0, torch.inf).to(values.dtype), "amin")
    values = torch.where(kept, values, 0)
    tree.leaves.scatter_reduce_(0, node, values, "amax")
    tree.largest.clamp_(min=values.max())
    levels = _levels(tree)
    for children, parents in zip(levels, levels[1:], strict=False):
        node = node // FAN_OUT
        parents[node] = children.view(-1, FAN_OUT)[node].sum(1, dtype=torch.float64)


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
    lane = torch.arange(len(reward), device=reward.device)
    ahead = torch.arange(len(slots), device=reward.device)[:, None]
    ring = lane * lanes.length + (lanes.heads + ahead) % lanes.length
    stored, broken = valid & reward.isfinite(), valid & ~reward.isfinite()
    non_finite.add_(broken.sum())
    slots.copy_(torch.where(stored, ring, len(lanes.flags) + lane))
    leaves.copy_(torch.where(ahead == 0, largest, 0).expand_as(leaves))

    age = lanes.ages[ring[0]]
    flags = torch.where(ahead == 0, LIVE + TERMINAL * terminated, 0).to(torch.uint8)
    lanes.flags[ring] = torch.where(stored, flags, lanes.flags[ring])
    lanes.rewards[ring[0]] = torch.where(stored, reward, lanes.rewards[ring[0]])
    lanes.ages[ring[1]] = torch.where(stored, age.clamp(max=MAX_AGE - 1) + 1, lanes.ages[ring[1]])
    ended = (stored & (terminated | truncated)) | (broken & (age > 0))
    lanes.heads.add_(stored).add_(ended)
    head = lane * lanes.length + lanes.heads % lanes.length
    lanes.ages[head] = torch.where(ended, 0, lanes.ages[head])


def look_ahead(
    lanes: Lanes, indices: Tensor, n_step: int, gamma: float, returns: Tensor, discounts: Tensor, ends: Tensor
) -> None:
    first = indices - indices % lanes.length
    slot, going = indices, torch.ones_like(indices, dtype=torch.bool)
    total, discount = torch.zeros_like(returns), torch.ones_like(discounts)
    for _ in range(n_step):
        flags = lanes.flags[slot]
        going = going & (flags != 0)
        total = torch.where(going, total + discount * lanes.rewards[slot], total)
        discount = torch.where(going, torch.where(flags == LIVE, discount * gamma, 0), discount)
        slot = torch.where(going, first + (slot + 1) % lanes.length, slot)
    returns.copy_(total)
    discounts.copy_(discount)
    ends.copy_(slot)


def _levels(tree: SumTree) -> list[Tensor]:
    return [tree.leaves, *tree.sums.tensor_split(tree.starts[1:])]
