"""Sums of small host tensors between the ranks of one machine.

Gloo hands each exchange through its own threads, which takes longer than a small update when every core is
training. Here the training threads write to each other directly, over Unix sockets.
"""

import socket
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LARGEST_BYTES = 2**18  # the first rank does all the adding, so large tensors are better off in Gloo's ring
_LONGEST_TEMPORARY_PATH = 80  # a socket's path has at most 104 bytes


def can_connect() -> bool:
    return hasattr(socket, "AF_UNIX") and len(tempfile.gettempdirb()) <= _LONGEST_TEMPORARY_PATH


class Neighbours:
    """The first rank adds in rank order and answers with the total, so all get the same bits on every run."""

    def __init__(self, index: int, count: int, gather: Callable[[Any], list[Any]], timeout: float) -> None:
        self.leads, self.links = index == 0, list[socket.socket]()
        # Only this user can enter the folder, and it is gone once the ranks have met.
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(timeout)
            listener.bind(f"{folder}/rank")
            listener.listen()
            addresses = gather(listener.getsockname())
            if self.leads:
                for address in addresses[1:]:
                    self.links.append(socket.socket(socket.AF_UNIX))
                    self.links[-1].connect(address)
            else:
                self.links.append(listener.accept()[0])
        for link in self.links:
            link.settimeout(timeout)

    def sum_(self, tensor: Tensor) -> None:
        own = _bytes_of(tensor)
        if not self.leads:
            self.links[0].sendall(own)
            return _receive(self.links[0], own)
        other = torch.empty_like(tensor)
        for link in self.links:
            _receive(link, _bytes_of(other))
            tensor.add_(other)
        for link in self.links:
            link.sendall(own)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


def _receive(link: socket.socket, into: memoryview) -> None:
    while into:
        if not (count := link.recv_into(into)):
            raise ConnectionResetError("It closed the connection.")
        into = into[count:]
