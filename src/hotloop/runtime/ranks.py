"""The processes that `torchrun` started, and the few things that they tell each other."""

import atexit
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from hotloop.errors import RankError
from hotloop.runtime import neighbours
from hotloop.runtime.guard import opaque
from hotloop.trees import tree_items

TIMEOUT_SECONDS = 300  # how long a rank waits for another that is alive but silent


@dataclass(frozen=True)
class Ranks:
    """Every method is collective: all ranks must call it, in the same order. Alone, each does nothing."""

    index: int = 0
    count: int = 1
    device_group: Any = None
    host_group: Any = None
    nearby: neighbours.Neighbours | None = None

    def __deepcopy__(self, memo: Any) -> "Ranks":
        return self

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add up a contiguous tensor in place. This can be captured."""
        if self.count > 1:
            _all_reduce(tensor, self)
        return tensor

    def mean_(self, tensor: Tensor) -> Tensor:
        return tensor if self.count == 1 else self.sum_(tensor).div_(self.count)

    @torch.no_grad()
    def share_first(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the first one's values."""
        for tensor in tensors if self.count > 1 else ():
            tensor.copy_(self.sum_(tensor.contiguous() * (self.index == 0)))

    def require_same(self, settings: dict[str, Any]) -> None:
        first, *others = (dict(tree_items(own)) for own in self.gather(settings))
        for rank, other in enumerate(others, 1):
            for name in sorted(first.keys() | other.keys()):
                if first.get(name) != other.get(name):
                    raise RankError(
                        f"The ranks disagree: {name} is {first.get(name)!r} on rank 0 and {other.get(name)!r} on "
                        f"rank {rank}. Give them all the same settings; each derives its own seeds."
                    )

    def largest(self, number: int) -> int:
        if self.count == 1:
            return number
        numbers = torch.zeros(self.count, dtype=torch.int64, device="cpu")
        numbers[self.index] = number
        return int(self.sum_(numbers).max())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        if self.count == 1:
            return [value]
        text = json.dumps(value, default=lambda number: number.item()).encode()
        own = torch.frombuffer(bytearray(text.ljust(self.largest(len(text)))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.count)]
        _talk(distributed.all_gather, texts, own, self.host_group)
        return [json.loads(text.numpy().tobytes()) for text in texts]


ALONE = Ranks()
_building = ContextVar("ranks", default=ALONE)


def current_ranks() -> Ranks:
    """The ranks of the trainer that is building its agent. Anything built elsewhere works alone."""
    return _building.get()


@contextmanager
def building_for(ranks: Ranks) -> Iterator[None]:
    token = _building.set(ranks)
    try:
        yield
    finally:
        _building.reset(token)


def is_other_rank() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0


@functools.cache
def join_ranks(device_type: str) -> Ranks:
    """Meet the other processes, if `torchrun` started any: over NCCL for CUDA, and Gloo for the host."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return ALONE
    timeout = timedelta(seconds=float(os.environ.get("HOTLOOP_RANK_TIMEOUT", TIMEOUT_SECONDS)))
    if not distributed.is_initialized():
        _talk(functools.partial(distributed.init_process_group, "gloo", timeout=timeout))
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    host = distributed.new_group(backend="gloo", timeout=timeout)
    device = distributed.new_group(backend="nccl", timeout=timeout) if device_type == "cuda" else host
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size(), device, host)
    if all(ranks.gather(os.environ.get("LOCAL_WORLD_SIZE") == str(ranks.count) and neighbours.can_connect())):
        nearby = _talk(neighbours.Neighbours, ranks.index, ranks.count, ranks.gather, timeout.total_seconds())
        return replace(ranks, nearby=nearby)
    return ranks


@opaque
def _all_reduce(tensor: Tensor, ranks: Ranks) -> None:
    if ranks.nearby and tensor.is_cpu and tensor.nbytes <= neighbours.LARGEST_BYTES:
        _talk(ranks.nearby.sum_, tensor)
    else:
        group = ranks.host_group if tensor.is_cpu else ranks.device_group
        _talk(distributed.all_reduce, tensor, distributed.ReduceOp.SUM, group)


def _talk(collective: Callable[..., Any], *args: Any) -> Any:
    try:
        return collective(*args)
    except (RuntimeError, OSError) as error:
        raise RankError(
            "Another rank has died or stopped answering, so this one stops too. The last checkpoint is whole: "
            f"resume from it. The cause: {error}"
        ) from error
