"""The processes that `torchrun` started, and the few things that they tell each other."""

import atexit
import functools
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from hotloop.errors import RankError
from hotloop.graphs import heartbeat
from hotloop.graphs.cuda import reset_all_graphs
from hotloop.graphs.guard import opaque
from hotloop.trees import tree_items, tree_leaves

TIMEOUT_SECONDS = 300  # how long a rank waits for another that is alive but silent
GRACE_SECONDS = 5  # for an orderly exit after that, before the process is ended

_RESUME = "The last checkpoint is whole: resume from it."


@dataclass(frozen=True)
class Ranks:
    """Every method is collective: all ranks must call it, in the same order. Alone, each does nothing."""

    index: int = 0
    count: int = 1
    device_group: Any = None
    host_group: Any = None
    # Once a rank is lost, a collective may hold this one's device for ever, so nothing may wait for the device.
    lost: threading.Event = field(default_factory=threading.Event, repr=False)

    def __deepcopy__(self, memo: Any) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Ranks, ()  # a network that is sent to another process works alone there

    def watched(self) -> AbstractContextManager[None]:
        """Within this, a rank whose heartbeat stops is ended, whether it hangs or waits for one that does."""
        if self.count == 1:
            return nullcontext()
        seconds = _timeout_seconds()
        message = (
            f"RankError on rank {self.index}: training has made no progress for {seconds:g} seconds, so this rank or "
            f"another has hung. {_RESUME} If one step can take that long, raise HOTLOOP_RANK_TIMEOUT."
        )
        return heartbeat.watched(seconds + GRACE_SECONDS, message)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Add up a contiguous tensor in place. This can be captured."""
        if self.count > 1:
            _all_reduce(tensor, self)
        return tensor

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        return tensor if self.count == 1 else self.all_reduce(tensor).div_(self.count)

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the first one's values."""
        for tensor in tensors if self.count > 1 else ():
            tensor.copy_(
                self.all_reduce(tensor.contiguous() if self.index == 0 else torch.zeros_like(tensor).contiguous())
            )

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
        return int(self.all_reduce(numbers).max())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        if self.count == 1:
            return [value]
        text = json.dumps(value, default=lambda number: number.item()).encode()
        own = torch.frombuffer(bytearray(text.ljust(self.largest(len(text)))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.count)]
        self.talk(distributed.all_gather, texts, own, self.host_group)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def talk(self, collective: Callable[..., Any], *args: Any) -> Any:
        try:
            return collective(*args)
        except (RuntimeError, OSError) as error:
            self.lost.set()
            raise RankError(
                f"Another rank has died or stopped answering, so this one stops too. {_RESUME} The cause: {error}"
            ) from error


ALONE = Ranks()


class SharedByRanks:
    """A module that sums something over the ranks. It works alone until `share_among` gives it a trainer's."""

    ranks: Ranks = ALONE


def share_among(ranks: Ranks, root: nn.Module) -> None:
    """Reach the modules inside `root`, also those that are only kept in a list or a dict."""
    for module in root.modules():
        for member in (module, *tree_leaves(vars(module))):
            if isinstance(member, SharedByRanks):
                member.ranks = ranks


def is_other_rank() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0


@functools.cache
def join_ranks(device: torch.device) -> Ranks:
    """Meet the other processes, if `torchrun` started any: over NCCL for CUDA, and Gloo for the host."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return ALONE
    timeout, on_cuda = timedelta(seconds=_timeout_seconds()), device.type == "cuda"
    if on_cuda:
        _require_nccl()
        torch.cuda.set_device(device)  # NCCL, pinned memory and torch.cuda.synchronize() use the current device
    owns_group = not distributed.is_initialized()
    if owns_group:
        Ranks().talk(functools.partial(distributed.init_process_group, "gloo", timeout=timeout))
    host = distributed.new_group(backend="gloo", timeout=timeout)
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size(), host, host)
    atexit.register(_leave, ranks, owns_group, on_cuda)
    if on_cuda:
        _require_own_gpus(ranks, device)
        ranks = replace(ranks, device_group=distributed.new_group(backend="nccl", timeout=timeout))
    return ranks


def _timeout_seconds() -> float:
    text = os.environ.get("HOTLOOP_RANK_TIMEOUT", TIMEOUT_SECONDS)
    try:
        if 0 < (seconds := float(text)) < 10**9:
            return seconds
    except ValueError:
        pass
    raise RankError(f"HOTLOOP_RANK_TIMEOUT must be a number of seconds above 0, such as 600, not {text!r}.")


def _require_nccl() -> None:
    if sys.platform == "win32" or not distributed.is_nccl_available():
        raise RankError(
            "Ranks on CUDA talk over NCCL, which this build of torch lacks; on Windows, every build does. "
            "Use Linux or WSL 2, or train on one GPU without torchrun."
        )


def _require_own_gpus(ranks: Ranks, device: torch.device) -> None:
    gpus = ranks.gather(f"GPU {torch.cuda.get_device_properties(device).uuid} of {socket.gethostname()}")
    for rank, gpu in enumerate(gpus):
        if gpus.index(gpu) != rank:
            raise RankError(
                f"Ranks {gpus.index(gpu)} and {rank} both have {gpu}, and NCCL needs one for each. "
                "Start no more ranks than there are GPUs, and use device 'auto' or 'cuda'."
            )


def _leave(ranks: Ranks, owns_group: bool, on_cuda: bool) -> None:
    if ranks.lost.is_set():
        if on_cuda:  # torch's own clean-up may yet wait for the device, and by then no Python runs
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(GRACE_SECONDS)
        return
    reset_all_graphs()
    if owns_group and distributed.is_initialized():
        distributed.destroy_process_group()


@opaque
def _all_reduce(tensor: Tensor, ranks: Ranks) -> None:
    group = ranks.host_group if tensor.is_cpu else ranks.device_group
    ranks.talk(distributed.all_reduce, tensor, distributed.ReduceOp.SUM, group)
