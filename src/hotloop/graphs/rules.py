"""The operations that a CUDA graph cannot repeat, each with the reason.

Many of them wait for a card only inside their CUDA kernel, so on a CPU nothing but their name gives them away.
"""

from typing import Any

import torch
from torch import Tensor

from hotloop.graphs.private import aten, is_torch_operation

_HOST_READ = "copies a tensor to the host"
_HOST_DATA = "makes a tensor from host data, which a graph would freeze"
_CHECKS_RESULT = "checks its result on the host"
_READS_DEVIATION = "checks the deviation on the host; write mean + std * torch.randn_like(mean)"
_READS_VALUE = "reads its fill value on the host; use torch.where"


def _each(reason: str, *operations: Any) -> dict[Any, str]:
    return dict.fromkeys(operations, reason)


def _each_named(reason: str, *names: str) -> dict[Any, str]:
    """The same by name. An operation that this torch lacks needs no rule: 2.14 has no `cholesky`."""
    return {getattr(aten, name): reason for name in names if hasattr(aten, name)}


# Functions are refused first, since they have the names that the user wrote.
_FUNCTIONS = {
    **_each(_HOST_READ, Tensor.numpy, Tensor.tolist, Tensor.cpu, Tensor.__array__, Tensor.__repr__),
    **_each(f"{_CHECKS_RESULT}; use torch.linalg.solve_ex", torch.linalg.solve),
    **_each(f"{_CHECKS_RESULT}; use torch.linalg.inv_ex", torch.linalg.inv, torch.inverse, Tensor.inverse),
    **_each(f"{_CHECKS_RESULT}; use torch.linalg.cholesky_ex", torch.linalg.cholesky),
    **_each(f"{_CHECKS_RESULT}; use torch.linalg.lu_factor_ex", torch.linalg.lu_factor),
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_FACTORIES = {
    getattr(torch, name)
    for names in (
        ("zeros", "ones", "empty", "full", "arange", "linspace", "logspace", "eye", "tril_indices", "triu_indices"),
        ("rand", "randn", "randint", "randperm", "normal"),
    )
    for name in names
}

# A key is one overload of an operation, or all of them.
_OPERATIONS = {
    **_each_named(_HOST_DATA, "lift_fresh"),
    **_each(_READS_DEVIATION, aten.normal.Tensor_Tensor, aten.normal.Tensor_Tensor_out),
    **_each(_READS_DEVIATION, aten.normal.float_Tensor, aten.normal.float_Tensor_out),
    **_each(_READS_VALUE, aten.masked_fill.Tensor, aten.masked_fill_.Tensor),
    **_each(_READS_VALUE, aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor),
    **_each_named(_CHECKS_RESULT, "_linalg_check_errors", "cholesky", "cholesky_inverse", "linalg_lstsq"),
    **_each_named(_CHECKS_RESULT, "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_eigvals"),
    **_each_named(_CHECKS_RESULT, "_linalg_svd", "linalg_pinv"),
    **_each_named("chooses its number of terms on the host", "linalg_matrix_exp"),
    **_each_named("moves the weights; leave flatten_parameters() out", "_cudnn_rnn_flatten_weight"),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def broken_by_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why a graph cannot repeat this call of one of torch's Python functions, or None if it can."""
    if function in _FROM_DATA and args and not isinstance(args[0], Tensor):
        return _HOST_DATA
    if function in _FACTORIES and not _names_a_device(function, args, kwargs):
        return "has no device=, so it makes its tensor on the CPU"
    return _FUNCTIONS.get(function)


def _names_a_device(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    follows_a_tensor = factory is torch.normal and any(isinstance(x, Tensor) for x in (*args, *kwargs.values()))
    return follows_a_tensor or kwargs.get("device") is not None or kwargs.get("out") is not None


def broken_by_operation(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The same for an operation that reaches torch's dispatcher."""
    if reason := _OPERATIONS.get(operation) or _OPERATIONS.get(operation.overloadpacket):
        return reason
    if operation.overloadpacket in _INDEXING:
        has_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        return "selects rows with a boolean mask; torch.where keeps the shape" if has_mask else None
    if torch.Tag.data_dependent_output in operation.tags:
        return "reads a tensor on the host, as .item() and `if tensor:` do"
    if torch.Tag.dynamic_output_shape in operation.tags:
        return "gives a shape that depends on the data"
    if operation is aten._to_copy.default and kwargs.get("device") == torch.device("cpu") and not args[0].is_cpu:
        return _HOST_READ
    if operation is aten.histc.default and not any(args[2:4]):
        return "reads the data's range on the host; give min and max"
    return None


def reads(operation: Any, tensor: Tensor) -> bool:
    """Whether this argument tells where the work is done. A CPU tensor may pass through a graph unread.

    Outside a capture, attention's forward pass leaves its random seeds on the CPU for its backward pass.
    """
    if not tensor.is_cpu or not is_torch_operation(operation):
        return True
    is_attention_seed = "attention" in operation.__name__ and not tensor.is_floating_point() and tensor.numel() <= 2
    return not (operation.is_view or is_attention_seed)
