"""How functions over device tensors are run: captured or not, compiled or not, and with which kernels."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import torch

from hotloop.runtime.determinism import deterministic_kernels
from hotloop.runtime.graphs import Captured
from hotloop.runtime.precision import Precision, using_precision

Capture: TypeAlias = bool | type[Captured]  # a class takes the place of CUDA's graphs, as the checks' stand-in does


def graph_type(capture: Capture) -> type[Captured] | None:
    return capture if isinstance(capture, type) else Captured if capture else None


class Mode:
    """None of it changes what is saved. It keeps the graphs that it has made, so that they can be freed."""

    def __init__(
        self,
        device: torch.device,
        capture: Capture = True,
        compiled: bool = False,
        precision: Precision = "float32",
        deterministic: bool = False,
    ) -> None:
        if compiled:
            _compiler().require_compiler(device)
        self.device, self.graph_type, self.compiled = device, graph_type(capture), compiled
        self.precision, self.deterministic = precision, deterministic
        self.graphs: list[Captured] = []

    def prepare(self, fn: Callable[..., Any], fixed_inputs: bool = False) -> Callable[..., Any]:
        """`fn` as this mode runs it. Each call may overwrite the results of the last."""
        name = getattr(fn, "__qualname__", repr(fn))
        has_flags = self.precision != "float32" or self.deterministic
        if self.compiled:
            fn = _compiler().Compiled(fn, fixed_inputs, self._flags if has_flags else nullcontext, self.deterministic)
        elif has_flags:
            fn = self._flags()(fn)
        if self.graph_type is None:
            return fn
        self.graphs.append(self.graph_type(fn, device=self.device, fixed_inputs=fixed_inputs, borrow_outputs=True))
        self.graphs[-1].name = name
        return self.graphs[-1]

    def release_graphs(self) -> None:
        for graph in self.graphs:
            graph.release()

    @contextmanager
    def _flags(self) -> Iterator[None]:
        with using_precision(self.precision), deterministic_kernels() if self.deterministic else nullcontext():
            yield


def _compiler() -> Any:
    return importlib.import_module("hotloop.runtime.compiled")  # torch's compiler takes seconds to import
