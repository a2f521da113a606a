"""Writing one step of every environment into a rollout."""

from torch import Tensor

from hotloop.graphs.shortcuts import shortcut_of
from hotloop.kernels.views import view_of
from hotloop.trees import Tree, tree_map


def _write_by_index(fields: Tree, cursor: Tensor, size: int, rows: Tree) -> None:
    tree_map(lambda field, new: field.index_copy_(0, cursor, new), fields, rows)
    cursor.add_(len(cursor)).remainder_(size)


@shortcut_of(_write_by_index)
def write_and_advance(fields: Tree, cursor: Tensor, size: int, rows: Tree) -> None:
    """`cursor` holds consecutive slots of the `size` that each field has. Torch would copy images byte by byte."""
    if not cursor.is_cpu:
        return _write_by_index(fields, cursor, size, rows)
    slots = view_of(cursor)
    where = slice(first := slots.item(0), first + len(slots))

    def write(field: Tensor, new: Tensor) -> None:
        array = view_of(field)
        if array is not None and new.dtype is field.dtype and not new.requires_grad:
            target, source = array[where], new.numpy()
            if target.shape == source.shape:
                target[...] = source
                return
        field.index_copy_(0, cursor, new)  # which also says what is wrong with a row that does not fit

    tree_map(write, fields, rows)
    slots += where.stop % size - first
