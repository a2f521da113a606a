"""Choosing a device, and asking how much memory it has."""

import os
from typing import TypeAlias

import torch

from hotloop.errors import DeviceError, SettingError
from hotloop.system.cgroups import rooms_under_limits

DeviceLike: TypeAlias = str | torch.device


def resolve_device(device: DeviceLike = "auto") -> torch.device:
    """`"auto"` prefers CUDA. Any other device must be present. Under `torchrun`, each rank takes its own GPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise DeviceError(f"{device!r} is not a device. Use 'auto', 'cpu', 'cuda' or 'cuda:1'.") from None
    if chosen.type in ("cpu", "meta"):
        return torch.device(chosen.type)
    if chosen.type == "mps":
        raise DeviceError(
            "Apple's MPS is not supported: it has no float64, which the replay and the normalisers need. "
            "Use device 'cpu'."
        )
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == chosen.type else 0
    if chosen.index is None and count and "LOCAL_RANK" in os.environ:
        # A scheduler may show each rank only its own GPU, which is then number 0 for all of them.
        chosen = torch.device(chosen.type, int(os.environ["LOCAL_RANK"]) % count)
    if (chosen.index or 0) >= count:
        raise DeviceError(
            f"Device '{chosen}' is absent: torch {torch.__version__} sees {count} of type {chosen.type}. "
            "Use device 'auto' or 'cpu', or check the driver and the build of torch."
        )
    index = torch.accelerator.current_device_index() if chosen.index is None else chosen.index
    return torch.device(chosen.type, index)


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def require_float32() -> None:
    if (dtype := torch.get_default_dtype()) != torch.float32:
        raise SettingError(
            f"torch's default dtype is {dtype}, and hotloop computes in float32. Call torch.set_default_dtype("
            "torch.float32) first, and give your simulator's own tensors their dtype explicitly."
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # here, to keep `import hotloop` quick

    # A job's limit can be far below the machine's memory, and passing it kills the process.
    return min([psutil.virtual_memory().available, *rooms_under_limits()])
