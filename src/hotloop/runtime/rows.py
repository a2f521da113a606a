"""Large batches a piece at a time, and work that only some rows of a batch need."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotloop.runtime.guard import guarded
from hotloop.runtime.shortcuts import takes_eager_shortcuts, takes_shortcuts
from hotloop.trees import Tree, tree_leaves, tree_map

_CACHED_VALUES = 2**18
_PIECE_BYTES = 2**28  # of a piece's rows as floats, which bounds the memory that a network needs for them
_NARROWEST_ROW = 256  # values: a small observation still fills a hidden layer


def in_pieces(layers: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
    """`layers(x)`, which hold `width` values for each row. On a CPU a large batch is quicker a cacheful at a time."""
    if torch.is_grad_enabled() or x.dim() < 2 or x.shape[-2] * width < 4 * _CACHED_VALUES:
        return layers(x)
    if not takes_eager_shortcuts(x.device):
        return layers(x)
    return torch.cat([layers(piece) for piece in x.split(max(512, _CACHED_VALUES // width), -2)], -2)


@torch.no_grad()
def replace_rows(
    values: Tensor, wanted: Tensor, fn: Callable[..., Tensor], inputs: tuple[Tree, ...], usual_count: int
) -> None:
    """Set `values[wanted] = fn(*inputs)[wanted]` in a capturable way, for `values` and `wanted` of shape [rows].

    A graph has fixed shapes, so it computes every row. The wanted ones go first, and the first piece has room for
    `usual_count` of them. So an eager CPU, which can look for free, skips the rest and gets the very same values.
    """
    row_values = sum(x[0].numel() for x in tree_leaves(inputs))
    piece_rows = max(1, _PIECE_BYTES // (4 * max(row_values, _NARROWEST_ROW)))
    order = wanted.to(torch.uint8).argsort(descending=True, stable=True)
    first = min(usual_count, piece_rows)
    may_skip = takes_shortcuts(values.device) and not guarded()
    for rows in (order[:first], *order[first:].split(piece_rows)):
        if not len(rows) or (may_skip and not wanted[rows[0]]):
            return
        values[rows] = torch.where(wanted[rows], fn(*_rows_of(inputs, rows)), values[rows])


def _rows_of(tree: Tree, rows: Tensor) -> Tree:
    return tree_map(lambda x: x.index_select(0, rows), tree)
