"""One seed covers everything, and torch's global generators are left alone."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hotloop.module import Module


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


class Rng(Module):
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


class NetworkRng(Rng):
    """Takes the place of torch's global generator while a trainer runs, so that dropout follows the seed too."""

    @contextmanager
    def as_global(self) -> Iterator[None]:
        device = self.generator.device
        if device.type == "cuda":
            # This swaps the state object, to which the graphs that are captured meanwhile stay tied.
            torch.cuda.init()
            default: Any = torch.cuda.default_generators[device.index]
            outer = default.graphsafe_get_state()
            default.graphsafe_set_state(self.generator)
            try:
                yield
            finally:
                default.graphsafe_set_state(outer)
            return
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator.get_state())
            try:
                yield
            finally:
                self.generator.set_state(torch.get_rng_state())

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        state.setdefault(f"{prefix}_extra_state", self.get_extra_state())  # format 1 had none
