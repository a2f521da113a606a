"""NumPy views of tensors that never move. Making a view costs as much as a small kernel, so each is kept."""

import weakref
from typing import Any

from torch import Tensor

views_by_id: dict[int, Any] = {}


def view_of(tensor: Tensor) -> Any:
    """None for a dtype that NumPy lacks, such as bfloat16."""
    try:
        return views_by_id[id(tensor)]
    except KeyError:
        try:
            return keep_view(tensor, tensor.numpy())
        except TypeError:
            return keep_view(tensor, None)


def keep_view(owner: Tensor, view: Any) -> Any:
    views_by_id[id(owner)] = view
    weakref.finalize(owner, views_by_id.pop, id(owner))
    return view
