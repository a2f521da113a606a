"""Reduced precision applies inside networks only, so that all that is computed from their outputs stays float32."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from hotloop.trees import tree_leaves, tree_map

Precision: TypeAlias = Literal["float32", "tf32", "bfloat16"]
Forward = TypeVar("Forward", bound=Callable[..., Any])

_bfloat16 = ContextVar("bfloat16", default=False)


@contextmanager
def using_precision(precision: Precision) -> Iterator[None]:
    """`"float32"` leaves torch's own settings as they are."""
    matmul = torch.backends.cuda.matmul
    token, before = _bfloat16.set(precision == "bfloat16"), matmul.fp32_precision
    if precision == "tf32":
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        _bfloat16.reset(token)
        if precision == "tf32":
            matmul.fp32_precision = before


def reduced_precision(forward: Forward) -> Forward:
    """Mark a network's method as one that may compute in bfloat16. Its results are float32 all the same."""

    @functools.wraps(forward)
    def run(self: Any, *inputs: Any) -> Any:
        if not _bfloat16.get():
            return forward(self, *inputs)
        # A cached cast would outlive the update that changes its weight.
        with torch.autocast(tree_leaves(inputs)[0].device.type, torch.bfloat16, cache_enabled=False):
            return tree_map(Tensor.float, forward(self, *inputs))

    return cast(Forward, run)
