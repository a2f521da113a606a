"""A flag that the device computes and the host acts on."""

import torch
from torch import Tensor


class HostFlag:
    """`send` starts copying `value` to the host. `read` waits for that copy alone, not for work launched since.

    So the device stays busy with that later work while the host decides what comes next.
    """

    def __init__(self, device: torch.device) -> None:
        on_cuda = device.type == "cuda"
        self.value: Tensor = torch.ones((), dtype=torch.bool, device=device)
        self._copy = torch.ones((), dtype=torch.bool, pin_memory=on_cuda)
        self._arrived = torch.cuda.Event() if on_cuda else None

    def send(self) -> None:
        if not self.value.is_meta:
            self._copy.copy_(self.value, non_blocking=True)
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(self.value.device))

    def read(self) -> bool:
        if self._arrived is not None:
            self._arrived.synchronize()
        return bool(self._copy)
