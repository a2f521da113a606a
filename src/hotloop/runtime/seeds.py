"""One seed covers everything, and torch's global generators are left alone."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def derive_seed(*parts: object) -> int:
    """An independent 31-bit seed for one purpose, such as `derive_seed(seed, "replay")`."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, which initialises networks, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Rng(nn.Module):
    """A private generator that is saved with the module that owns it."""

    def __init__(self, seed: int | None, device: torch.device) -> None:
        super().__init__()
        self.generator = torch.Generator("cpu" if device.type == "meta" else device)
        self.generator.manual_seed(secrets.randbits(63) if seed is None else int(seed))

    def get_extra_state(self) -> Tensor:
        return self.generator.get_state()

    def set_extra_state(self, state: Tensor) -> None:
        if state.shape == self.generator.get_state().shape:
            self.generator.set_state(state.cpu().clone())
        else:
            # CPU and CUDA generators are different algorithms. The old state still stands for seed and step.
            self.generator.manual_seed(derive_seed(state.tolist()))
