"""Every fast path, each beside its plain-torch reference.

The replay's kernels are written three times: in Triton for CUDA, in Numba for the CPU, and in plain torch.
So are those for networks, Adam and advantages, with C++ for the CPU. `fused.py` chooses among those.
"""

import functools
import importlib
import sys

import torch

from hotloop.errors import warn
from hotloop.graphs.cuda import NO_TRITON_ON_WINDOWS
from hotloop.graphs.shortcuts import borrows_a_cards_kernels
from hotloop.kernels import reference
from hotloop.kernels.layout import Kernels
from hotloop.kernels.selfcheck import disagreement

_NAMES = {"cuda": "Triton", "cpu": "Numba", "reference": "plain torch"}


def kernels_for(device: torch.device) -> Kernels:
    """The fastest back end that works on `device`. Falling back to plain torch brings one warning."""
    return importlib.import_module("hotloop.kernels.cuda") if borrows_a_cards_kernels() else _checked_kernels(device)


@functools.cache
def _checked_kernels(device: torch.device) -> Kernels:
    if device.type not in ("cuda", "cpu"):
        return reference
    try:
        kernels: Kernels = importlib.import_module(f"hotloop.kernels.{device.type}")
        wrong = disagreement(kernels, device) if device.type == "cuda" else None
        if wrong is None:
            return kernels
        problem = f"their {wrong} differ from the reference's"
    except Exception as error:  # a missing package, compiler or driver feature: each has its own error type
        problem = f"{type(error).__name__}: {error}"
    lacks_triton = device.type == "cuda" and sys.platform == "win32"
    remedy = NO_TRITON_ON_WINDOWS if lacks_triton else "`hotloop doctor` shows the versions in use."
    warn(
        f"The {_NAMES[device.type]} kernels cannot be used on {device} ({problem}). The replay runs on "
        f"plain torch instead, with the same results but slower. {remedy}"
    )
    return reference


def kernel_name(kernels: Kernels) -> str:
    return _NAMES[kernels.__name__.rpartition(".")[2]]
