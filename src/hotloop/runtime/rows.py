"""Work that only some rows of a batch need."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotloop.runtime.guard import being_compiled, opaque
from hotloop.trees import Tree, tree_map

_CACHED_VALUES = 2**18


def in_pieces(layers: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
    """`layers(x)`, which hold `width` values for each row. On a CPU a large batch is quicker a cacheful at a time."""
    if torch.is_grad_enabled() or x.dim() < 2 or x.shape[-2] * width < 4 * _CACHED_VALUES:
        return layers(x)
    if not x.is_cpu or being_compiled():
        return layers(x)
    return torch.cat([layers(piece) for piece in x.split(max(512, _CACHED_VALUES // width), -2)], -2)


@torch.no_grad()
def replace_rows(
    values: Tensor, wanted: Tensor, fn: Callable[..., Tensor], inputs: tuple[Tree, ...], chunk: int
) -> None:
    """Set `values[wanted] = fn(*inputs)[wanted]` in a capturable way, `chunk` rows at a time.

    A graph has fixed shapes, so it computes every row. On the CPU a host read is free, and only the
    wanted rows are computed.
    """
    (_wanted_rows if values.is_cpu else _all_rows)(values, wanted, fn, inputs, chunk)


@opaque
@torch.no_grad()
def _wanted_rows(
    values: Tensor, wanted: Tensor, fn: Callable[..., Tensor], inputs: tuple[Tree, ...], chunk: int
) -> None:
    for rows in wanted.nonzero()[:, 0].split(chunk):
        if len(rows):
            values[rows] = fn(*_rows_of(inputs, rows))


def _all_rows(values: Tensor, wanted: Tensor, fn: Callable[..., Tensor], inputs: tuple[Tree, ...], chunk: int) -> None:
    results = [fn(*_rows_of(inputs, slice(start, start + chunk))) for start in range(0, len(values), chunk)]
    values.copy_(torch.where(wanted.view(-1, *[1] * (values.dim() - 1)), torch.cat(results), values))


def _rows_of(tree: Tree, rows: Tensor | slice) -> Tree:
    return tree_map(lambda x: x[rows], tree)
