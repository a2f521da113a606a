"""An agent's `torch.optim` optimisers are no modules, so its `state_dict()` would leave their moments out."""

import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from hotloop.errors import CheckpointError, warn
from hotloop.graphs.state import EXTRA_STATE
from hotloop.io.descriptions import pack, unpack
from hotloop.module import Module
from hotloop.trees import tree_items

_LAYOUT = "layout"


class TorchOptimizers(Module):
    """Saves their moments as one tensor of bytes, since those appear only with the first step.

    Rates and other settings are not saved: they come from the agent's code, as those of `hl.Adam` do.
    """

    def __init__(self, optimizers: dict[str, torch.optim.Optimizer]) -> None:
        super().__init__()
        self.optimizers = optimizers

    def get_extra_state(self) -> Tensor:
        tensors: dict[str, Tensor] = {}
        layout = pack({name: each.state_dict()["state"] for name, each in self.optimizers.items()}, tensors)
        tensors = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        return _as_tensor(safetensors.torch.save(tensors | {_LAYOUT: _as_tensor(json.dumps(layout).encode())}))

    def set_extra_state(self, state: Tensor) -> None:
        try:
            tensors = safetensors.torch.load(state.cpu().numpy().tobytes())
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"The saved state of {', '.join(self.optimizers)} is damaged: {error}") from None
        saved = unpack(json.loads(tensors[_LAYOUT].numpy().tobytes()), tensors)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.get(name, {})})

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        if prefix + EXTRA_STATE not in state:  # format 1 had none
            state[prefix + EXTRA_STATE] = self.get_extra_state()


def save_torch_optimizers_with(agent: nn.Module) -> None:
    """Those that it holds now, right after it was built."""
    if optimizers := _held(agent, torch.optim.Optimizer):
        agent.torch_optimizers = TorchOptimizers(optimizers)


def warn_of_unsaved_optimizers(agent: nn.Module, named: set[str]) -> None:
    """`named` holds those of which it has warned already."""
    saved = [x for part in agent.modules() if isinstance(part, TorchOptimizers) for x in part.optimizers.values()]
    for name, found in _held(agent, (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)).items():
        if found not in saved and name not in named:
            named.add(name)
            is_optimizer = isinstance(found, torch.optim.Optimizer)
            remedy = "Make it in the agent's constructor" if is_optimizer else "Set the rate from the clock in anneal"
            warn(f"No checkpoint holds the state of {name}, so a resumed run would start it afresh. {remedy}.")


def _held(agent: nn.Module, kinds: Any) -> dict[str, Any]:
    """By the path of attributes that leads to each, also through a list or a dict."""
    found: dict[str, Any] = {}
    for prefix, module in agent.named_modules(prefix="agent"):
        if not isinstance(module, TorchOptimizers):
            found |= {f"{prefix}.{path}": x for path, x in tree_items(vars(module)) if isinstance(x, kinds)}
    return found


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
