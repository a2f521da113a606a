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


def is_torch_operation(function: object) -> bool:
    """Whether it is one of the dispatcher's operations, and not a kernel of ours."""
    return isinstance(function, torch._ops.OpOverload)
