"""A stand-in for a CUDA graph on the CPU: it repeats recorded operations, and never the Python around them."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from hotloop.errors import CaptureError
from hotloop.graphs.capture import WARM_UP_CALLS, Captured
from hotloop.graphs.guard import Guard, guarded
from hotloop.graphs.lines import current_line
from hotloop.graphs.private import is_torch_operation
from hotloop.graphs.tape import Operation, Tracer
from hotloop.trees import Tree, tree_leaves


class Recorded(Captured):
    """It shares all of `Captured` but the recording itself, so it misses and refuses what a real capture would."""

    recorded_on = ("cpu",)

    def _record(self, work: Callable[[], Tree]) -> "Replay":
        tracer = Tracer(self.name)
        outputs = self._watch(tracer, work)
        return Replay(tracer.tape, outputs)


class Replay:
    def __init__(self, tape: list[Operation], outputs: Tree) -> None:
        self.outputs = outputs
        self.operations = [operation for operation in tape if not operation.is_view]
        self._launches = [operation.repeater() for operation in self.operations]

    @torch.inference_mode()
    def replay(self) -> None:
        for launch in self._launches:
            launch()

    def reset(self) -> None:
        self._launches = []


class Compared(Captured):
    """Runs eagerly, and names the first line whose operations change from one call to the next."""

    recorded_on = ()
    _last: list[tuple[str, str]] | None = None

    def __call__(self, *args: Tree) -> Tree:
        if guarded():
            return self.fn(*args)
        describer = _Describer(self.name)
        with describer.watching():
            outputs = self.fn(*args)
        self.warm_calls += 1
        if self._last is not None and self.warm_calls > WARM_UP_CALLS + 1:
            for (was, _), (now, line) in zip(self._last, describer.operations, strict=False):
                if was != now:
                    raise CaptureError(
                        f"{self.name} ran {was} and later {now}, but a graph would repeat the first. "
                        f"Keep a value that changes in a tensor, and change that in place.{line}"
                    )
        self._last = describer.operations
        return outputs


class _Describer(Guard):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.operations: list[tuple[str, str]] = []

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_torch_operation(operation):
            numbers = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Number)]
            self.operations.append((f"{operation.__name__} with {numbers}", current_line()))
        return super().run(operation, args, kwargs)
