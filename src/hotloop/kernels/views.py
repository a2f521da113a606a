"""NumPy views of tensors that never move. Making a view costs as much as a small kernel, so each is kept."""

import weakref
from typing import Any

from torch import Tensor

kept: dict[int, Any] = {}  # by the id of the tensor


def lasting_view(tensor: Tensor) -> Any:
    """None for a dtype that NumPy lacks, such as bfloat16."""
    try:
        return kept[id(tensor)]
    except KeyError:
        try:
            return keep(tensor, tensor.numpy())
        except TypeError:
            return keep(tensor, None)


def keep(owner: Tensor, view: Any) -> Any:
    kept[id(owner)] = view
    weakref.finalize(owner, kept.pop, id(owner))
    return view
