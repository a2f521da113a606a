"""Faults are contained and counted on the device, and raised when the host next looks."""

import torch
from torch import Tensor, nn

from hotloop.errors import HotloopError, NonFiniteError
from hotloop.graphs.guard import inside_graph
from hotloop.graphs.state import DeviceModule


class Fault(DeviceModule):
    """A count of one kind of fault, kept on the device, since nothing can raise inside a graph.

    Add to `count` in place. The trainer checks each `Fault` of its agent at every row of the log.

    Args:
        error: The type of error that `check` raises.
        message: That error's text, in which `{count}` stands for the number of faults.
        device: Where the count is kept.

    Attributes:
        count: The faults since the last check, as an int64 scalar.
    """

    count: Tensor

    def __init__(self, error: type[HotloopError], message: str, device: torch.device) -> None:
        super().__init__()
        self.error, self.message = error, message
        self.register_buffer("count", torch.zeros((), dtype=torch.int64, device=device), persistent=False)
        # What the host can see without waiting: the count itself on the CPU, and a lagging copy on CUDA.
        self._mirror = torch.zeros((), dtype=torch.int64, pin_memory=True) if self.count.is_cuda else None
        self._seen = self.count.numpy() if self.count.is_cpu else None if self._mirror is None else self._mirror.numpy()

    def check(self) -> None:
        """Raise if the fault has happened since the last check. This waits for the device."""
        if count := self.count.item():
            self.count.zero_()
            if self._mirror is not None:
                self._mirror.zero_()
            raise self.error(self.message.format(count=count))

    def poll(self) -> None:
        """Like `check`, but never waits: on CUDA a fault shows a call or two late, and not inside a graph."""
        if (self._seen is None or self._seen) and not inside_graph():
            self.check()
        if self._mirror is not None and not inside_graph():
            self._mirror.copy_(self.count, non_blocking=True)


def reward_fault(device: torch.device) -> Fault:
    return Fault(
        NonFiniteError,
        "{count} reward(s) were NaN or infinite. Those steps were left out of learning. "
        "Fix the environment's reward, or replace such values in a wrapper.",
        device,
    )


def check_faults(*modules: nn.Module) -> None:
    """Raise the first fault counted anywhere in the modules, with the others as notes."""
    errors = []
    for fault in nn.ModuleList(modules).modules():
        if isinstance(fault, Fault):
            try:
                fault.check()
            except HotloopError as error:
                errors.append(error)
    if errors:
        for other in errors[1:]:
            errors[0].add_note(str(other))
        raise errors[0]
