"""Choosing between the fused kernels and plain torch, for MLPs, Adam's step and advantages."""

import functools
import importlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from hotloop.errors import SettingError, warn
from hotloop.graphs import heartbeat
from hotloop.graphs.flags import products_in
from hotloop.graphs.guard import runs_plainly
from hotloop.graphs.private import is_ordinary
from hotloop.graphs.shortcuts import borrows_a_cards_kernels
from hotloop.kernels.adam import AdamGroup, AdamRule, plain_adam_step
from hotloop.kernels.fused_check import FusedKernels, disagreement, mlp_disagreement
from hotloop.kernels.mlp import MOST_LAYERS, Architecture, fused_mlp, parameter_shapes, plain_mlp
from hotloop.kernels.shortcuts import in_pieces
from hotloop.losses import generalized_advantages

SWITCH, PLAIN = "HOTLOOP_FUSED", "plain torch"
_watchers: list[defaultdict[Architecture, set[str]]] = []


@contextmanager
def noting_paths() -> Iterator[Mapping[Architecture, set[str]]]:
    """For each kind of MLP that is called within this, what has run it. That may depend on the size of a batch."""
    _watchers.append(defaultdict(set))
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def fused_kernels(device: torch.device) -> FusedKernels | None:
    """None where plain torch must do. Unless that was asked for, it brings one warning."""
    return importlib.import_module("hotloop.kernels.fused_cuda") if borrows_a_cards_kernels() else _checked(device)


@functools.cache
def _checked(device: torch.device) -> FusedKernels | None:
    if (wanted := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise SettingError(f"{SWITCH} is {wanted!r}. Set it to 0 for plain torch, or to 1 for the fused kernels.")
    if wanted == "0" or device.type not in ("cpu", "cuda"):
        return None
    name = f"hotloop.kernels.fused_{device.type}"
    works = _passes(lambda: disagreement(importlib.import_module(name), device), "networks and Adam run", device)
    return importlib.import_module(name) if works else None


@functools.cache
def _works_for(architecture: Architecture, device: torch.device) -> bool:
    """Triton builds other code for each network, so each is checked."""
    kernels = fused_kernels(device)
    assert kernels is not None
    check = functools.partial(mlp_disagreement, kernels, architecture, device)
    return _passes(check, f"the network of widths {architecture.widths} runs", device)


def _passes(check: Callable[[], str | None], what_runs: str, device: torch.device) -> bool:
    try:
        # A new thread is outside whatever the first call may be inside: a guard, inference mode or a backward pass.
        with heartbeat.resting(), products_in("ieee"), ThreadPoolExecutor(1) as thread:
            if (wrong := thread.submit(check).result()) is None:
                return True
        problem = f"Their {wrong} differ from torch's."
    except Exception as error:  # a missing package, compiler or driver feature: each has its own error type
        problem = str(error) or type(error).__name__
    warn(
        f"The fused kernels cannot be used on {device}, so {what_runs} on plain torch, with the same results but "
        f"slower. {problem} {SWITCH}=0 chooses plain torch without this message."
    )
    return False


def mlp(
    architecture: Architecture, activation: Callable[[Tensor], Tensor], parameters: Sequence[Tensor], x: Tensor
) -> Tensor:
    kernels = None
    if _is_covered(architecture, parameters, x):
        rows = x.shape[-2] if architecture.members else x.numel() // x.shape[-1]
        kernels = kernels_for_mlp(architecture, rows, x.device)
    for paths in _watchers:
        paths[architecture].add(kernels.NAME if kernels else PLAIN)
    if kernels:
        return fused_mlp(kernels, architecture, parameters, x)
    layers = functools.partial(plain_mlp, architecture, activation, parameters)
    return in_pieces(layers, x, (architecture.members or 1) * max(architecture.widths))


def kernels_for_mlp(architecture: Architecture, rows: int, device: torch.device) -> FusedKernels | None:
    """The fused kernels, if they take a float32 network like this one at this size."""
    if architecture.activation is None or len(architecture.widths) > MOST_LAYERS + 1 or 0 in architecture.widths:
        return None
    kernels = fused_kernels(device)
    if kernels is None or not kernels.suits_mlp(architecture, rows):
        return None
    return kernels if device.type == "cpu" or _works_for(architecture, device) else None


def _is_covered(architecture: Architecture, parameters: Sequence[Tensor], x: Tensor) -> bool:
    """The kernels trust every address and size, so anything unusual goes to torch, which has the error messages."""
    if not (runs_plainly() and is_ordinary(x) and x.dtype is torch.float32 and x.dim() and x.numel()):
        return False
    if x.shape[-1] != architecture.widths[0] or (architecture.members and x.dim() not in (2, 3)):
        return False
    device = x.device
    for each, shape in zip(parameters, parameter_shapes(architecture).values(), strict=True):
        is_dense = type(each) in (torch.nn.Parameter, Tensor) and each.is_contiguous()
        if not (is_dense and each.shape == shape and each.dtype is torch.float32 and each.device == device):
            return False
    return True


def adam_step(
    groups: Sequence[AdamGroup], rule: AdamRule, steps: Tensor, failures: Tensor, unless: Tensor | None
) -> Tensor:
    """See `plain_adam_step`. Gives the gradient's norm."""
    kernels, norm = fused_kernels(steps.device) if runs_plainly() else None, torch.empty_like(steps)
    is_flag = unless is None or (unless.dtype, unless.numel(), unless.device) == (torch.bool, 1, steps.device)
    is_fused = kernels and is_flag and kernels.suits_adam(sum(group.weights.numel() for group in groups))
    (kernels.adam_step if kernels and is_fused else plain_adam_step)(groups, rule, steps, failures, unless, norm)
    return norm


def advantages(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, ended: Tensor, *, gamma: float, lam: float
) -> Tensor:
    """`losses.generalized_advantages`, in one launch."""
    steps, dtypes = (reward, value, next_value, terminated, ended), [torch.float32] * 3 + [torch.bool] * 2
    is_covered = reward.dim() == 2 and all(
        (x.shape, x.dtype, x.device) == (reward.shape, dtype, reward.device) and is_ordinary(x) and not x.requires_grad
        for x, dtype in zip(steps, dtypes, strict=True)
    )
    if not (is_covered and runs_plainly() and (kernels := fused_kernels(reward.device))):
        return generalized_advantages(*steps, gamma=gamma, lam=lam)
    result = reward.new_empty(reward.shape)
    kernels.advantages(result, [x.contiguous() for x in steps], gamma, lam)
    return result
