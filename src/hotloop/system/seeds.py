"""One seed covers everything, and torch's global generators are left alone."""

import hashlib
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hotloop.errors import warn
from hotloop.module import Module


def derive_seed(*parts: object) -> int:
    """An independent 31-bit seed for one purpose, such as `derive_seed(run.seed, "replay")`.

    Args:
        *parts: Usually the run's seed and a name. They are hashed as text, so the result is the same on any machine.
    """
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, which initialises networks, and put it back afterwards. Threads take turns."""
    with _one_thread, torch.random.fork_rng(devices=[]):
        _note_other_threads(_stand_ins[torch.device("cpu")])
        torch.default_generator.manual_seed(seed)
        yield


class Rng(Module):
    """A random generator whose state is saved with the module that holds it.

    Args:
        seed: Its seed, such as `derive_seed(run.seed, "noise")`. None takes one from the operating system.
        device: Where its numbers are drawn.

    Attributes:
        generator: The `torch.Generator`, to pass to torch's functions as `generator=`.
    """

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

    _has_warned = False

    @contextmanager
    def as_global(self) -> Iterator[None]:
        """Trainers in other threads may do this at the same time, which matters only if one of them draws."""
        device, before = self.generator.device, self.generator.get_state()
        own, stack = _StandIn(self.generator), _stand_ins[device]
        with _one_thread:
            own.is_shared = _note_other_threads(stack)
            if not stack:
                stack.append(_StandIn(_global_generator(device), thread=None))
            _hand_over(device, stack[-1].generator, self.generator)
            stack.append(own)
        try:
            yield
        finally:
            with _one_thread:
                current = stack[-1]
                stack.remove(own)
                _hand_over(device, current.generator, stack[-1].generator)
                if len(stack) == 1:
                    stack.clear()
        if own.is_shared and not self._has_warned and not torch.equal(before, self.generator.get_state()):
            self._has_warned = True
            warn(
                "Something drew from torch's global generator, as dropout does, while trainers ran in several threads. "
                "Threads share that generator, so these runs will not repeat. Give each trainer its own process."
            )

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        state.setdefault(f"{prefix}_extra_state", self.get_extra_state())  # format 1 had none


@dataclass(eq=False)
class _StandIn:
    generator: torch.Generator
    thread: int | None = field(default_factory=threading.get_ident)
    is_shared: bool = False


_one_thread = threading.RLock()
# For each device, the user's own generator and then those that stand in for it. Only the last one is drawn from.
_stand_ins: defaultdict[torch.device, list[_StandIn]] = defaultdict(list)


def _note_other_threads(stack: list[_StandIn]) -> bool:
    others = [other for other in stack if other.thread not in (None, threading.get_ident())]
    for other in others:
        other.is_shared = True
    return bool(others)


def _global_generator(device: torch.device) -> torch.Generator:
    """One that keeps the global state while another stands in."""
    if device.type == "cuda":
        return _cuda_default(device).graphsafe_get_state()
    return torch.default_generator.clone_state()


def _hand_over(device: torch.device, current: torch.Generator, following: torch.Generator) -> None:
    if device.type == "cuda":
        # This swaps the state object, to which the graphs that are captured meanwhile stay tied.
        _cuda_default(device).graphsafe_set_state(following)
    else:
        current.set_state(torch.get_rng_state())
        torch.set_rng_state(following.get_state())


def _cuda_default(device: torch.device) -> Any:
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]
