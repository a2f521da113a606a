"""A manifest may declare anything. This holds it to what its files could contain, before anything is built."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hotloop.contract import declared
from hotloop.errors import CheckpointError
from hotloop.io.descriptions import Task, algorithm_from_json
from hotloop.system.seeds import seeded

SPARE_VALUES = 2**24  # what a policy may declare beyond one value for each byte of its files
PIXELS_PER_VALUE = 8  # cameras may be far larger than a network that shrinks their images
_FACTORIES = (torch.empty, torch.zeros, torch.ones)


class ImplausibleError(Exception):
    """Says what a manifest declares that cannot be so."""


def require_plausible(manifest: dict[str, Any], bytes_on_disk: Callable[[str], int]) -> None:
    limit, task, algorithm = SPARE_VALUES + bytes_on_disk("policy"), manifest["task"], None
    with suppress(CheckpointError):  # the user's own algorithm is built from the user's own settings
        algorithm = algorithm_from_json(manifest["algorithm"], for_policy=True)
    frames = declared(algorithm, "frames_seen")()
    values = _values(task["observation_space"]) * frames + _values(task["action_space"])
    if values > limit:
        raise ImplausibleError(f"its spaces declare {values:,} values, and its size allows {limit:,}")
    if algorithm is not None:
        with seeded(0), _CountingAllocations(limit):
            algorithm.controller(Task.from_json(task).spec()).initial_carry(1)
    if "trainer" in manifest:
        _require_plausible_run(manifest["trainer"], manifest["groups"], bytes_on_disk)


def _values(space: dict[str, Any]) -> int:
    """Each category counts, since it becomes an input or an output."""
    if "parts" in space:
        return sum(_values(part[1] if space["kind"] == "Dict" else part) for part in space["parts"])
    if space["kind"] == "Box" and space["dtype"] == "uint8" and len(space["shape"]) == 3:
        return math.prod(map(_whole, space["shape"])) // PIXELS_PER_VALUE
    return math.prod(map(_whole, space["shape"])) + sum(map(_whole, space.get("n", ())))


def _require_plausible_run(state: dict[str, Any], groups: dict[str, Any], bytes_on_disk: Callable[[str], int]) -> None:
    """Every environment and every slot of a dataset leaves a flag on the disk."""
    copies = _whole(state["options"]["num_envs"] or 0)
    num_envs = _whole(state.get("rows", copies))
    _whole(state["updates"])
    if any(max(map(_whole, state[phase].values())) > state[phase]["done"] for phase in ("offline", "online")):
        raise ImplausibleError("its counters run ahead of the work that it has done")
    for rank, own in enumerate(state["ranks"]):
        sizes = {size for tensor in groups[f"rank{rank}"]["tensors"].values() for size in tensor["shape"]}
        slots, transitions = own["dataset"] or (2, 1)
        fits = 0 < transitions < slots and max(num_envs, slots) <= bytes_on_disk(f"rank{rank}")
        if not fits or copies > num_envs or num_envs not in {0, *sizes}:
            raise ImplausibleError("it declares environments or rows of a dataset that its files do not hold")
        if not all({type(total), type(count)} <= {int, float} for total, count in own["totals"].values()):
            raise ImplausibleError("its running metrics are not numbers")


def _whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**62:
        raise ImplausibleError(f"it has {value!r:.80} where a whole number belongs")
    return value


class _CountingAllocations(TorchFunctionMode):
    """Counts the values that building a network asks for. Its weights get neither memory nor initial values."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit, self.values = limit, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            count = torch.empty(*args, device="meta").numel()
            self.values += count // PIXELS_PER_VALUE if kwargs.get("dtype") == torch.uint8 else count
        elif func is torch.Tensor.new_zeros:
            self.values += torch.empty(*args[1:], device="meta").numel()
        elif func is torch.linspace:
            self.values += args[2]
        if self.values > self.limit:
            raise ImplausibleError(f"it declares a network of more than the {self.limit:,} values its size allows")
        return func(*args, **kwargs | {"device": "meta"} if func is torch.empty else kwargs)
