"""Choosing a device, and asking how much memory it has."""

import os
from pathlib import Path
from typing import TypeAlias

import torch

from hotloop.errors import DeviceError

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


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # here, to keep `import hotloop` quick

    available = psutil.virtual_memory().available
    # A container's limit can be far below the machine's memory, and passing it kills the process.
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        return min(available, int(text) - psutil.Process().memory_info().rss)
    return available
