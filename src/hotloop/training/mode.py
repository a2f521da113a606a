"""How functions over device tensors are run: captured or not, compiled or not, and with which kernels."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from hotloop.graphs.capture import Capture, Captured, graph_type
from hotloop.graphs.flags import deterministic_kernels, tf32_products
from hotloop.nets.precision import Network, Precision, in_bfloat16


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
        self._networks: list[Network] = []

    def adopt(self, agent: nn.Module) -> None:
        """Its networks are those that `precision` applies to."""
        self._networks = [module for module in agent.modules() if isinstance(module, Network)]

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
        with ExitStack() as flags:
            if self.precision != "float32":
                flags.enter_context(tf32_products() if self.precision == "tf32" else in_bfloat16(self._networks))
            if self.deterministic:
                flags.enter_context(deterministic_kernels())
            yield


def _compiler() -> Any:
    return importlib.import_module("hotloop.graphs.compiled")  # torch's compiler takes seconds to import
