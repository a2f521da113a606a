"""Forms of matrix products that the compiler is given on a CPU, where torch's BLAS is not the quickest way."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotloop.graphs.private import aten, onednn_linear
from hotloop.graphs.shortcuts import takes_shortcuts

_SMALL, _LARGE = 2**15, 2**21  # multiplications in one product
_MOST_MEMBERS = 16  # of a batch of products, which becomes one call for each

# Inductor's own use of this kernel needs constant weights, so it gets the kernel under another name.
torch.library.define("hotloop::onednn_linear", "(Tensor x, Tensor weight) -> Tensor")
torch.library.impl("hotloop::onednn_linear", "cpu", onednn_linear)
torch.library.register_fake("hotloop::onednn_linear", lambda x, weight: x.new_empty(len(x), len(weight)))


def quickest_form(function: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Callable[..., Any]:
    """What to compile in the place of one of torch's operations, which may be that operation itself."""
    is_batch = function in (aten.bmm.default, aten.baddbmm.default)
    if options or not (is_batch or function in (aten.mm.default, aten.addmm.default)):
        return function
    left, right = operands[-2:]
    if left.dtype != torch.float32 or not takes_shortcuts(left.device):
        return function
    multiplications = left.shape[-2] * left.shape[-1] * right.shape[-1]
    if multiplications <= _SMALL and not is_batch:
        return product_as_a_sum
    if multiplications < _LARGE or not blas_lacks_wide_vectors():
        return function
    if is_batch:
        return products_by_onednn if 0 < len(left) <= _MOST_MEMBERS else function
    return product_by_onednn


@functools.cache
def blas_lacks_wide_vectors() -> bool:
    """MKL uses AVX-512 only on Intel's processors. oneDNN uses it on AMD's too, and is twice as fast there."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = capabilities.get("sse4a", False)  # which no other maker has
    has_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(is_amd and capabilities.get("avx512_f") and has_libraries)


def product_as_a_sum(*operands: Tensor) -> Tensor:
    """A call into BLAS would take longer than the arithmetic, and split the fused kernel in two."""
    *bias, left, right = operands
    return sum(bias, (left[:, :, None] * right).sum(1))


def product_by_onednn(*operands: Tensor) -> Tensor:
    *bias, left, right = operands
    return sum(bias, torch.ops.hotloop.onednn_linear(left, right.T))


def products_by_onednn(*operands: Tensor) -> Tensor:
    *bias, lefts, rights = operands
    return sum(bias, torch.stack([product_by_onednn(left, right) for left, right in zip(lefts, rights, strict=True)]))
