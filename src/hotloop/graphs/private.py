"""The private names of torch that code outside this package needs, under names of our own."""

import functools
from typing import Any

import torch

aten: Any = torch.ops.aten

# The public `torch.inference_mode()` takes longer to enter than a small operation takes to run.
inference_mode = functools.partial(torch._C._InferenceMode, True)

fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_
FUSED_OPTIMIZER_STEPS = {aten._fused_adam_, aten._fused_adamw_}  # as the dispatcher names them
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_
foreach_sub, foreach_mul_, foreach_add_ = torch._foreach_sub, torch._foreach_mul_, torch._foreach_add_


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def is_torch_operation(function: object) -> bool:
    """Whether it is one of the dispatcher's operations, and not a kernel of ours."""
    return isinstance(function, torch._ops.OpOverload)


def is_ordinary(x: object) -> bool:
    """Whether it is a dense tensor whose memory holds its values, and not a subclass, a wrapper or a stand-in."""
    if type(x) is not torch.Tensor or not torch._C._has_storage(x):
        return False
    return not (x.is_nested or x.is_neg() or x._is_zerotensor())


def backward_pass_wants(node: Any) -> bool:
    """Whether the backward pass that is running has any use for the gradient that would go to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # which is how it answers for a leaf that `autograd.grad` was asked about
        return True


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` on a CPU, with no gradient."""
    if not (weight.is_contiguous() or weight.T.is_contiguous()):  # oneDNN is slow or fails on other layouts
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
