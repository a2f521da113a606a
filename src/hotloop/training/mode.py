"""How functions over device tensors are run: captured or not, compiled or not, and with which kernels."""

import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn

from hotloop.graphs.capture import Capture, Captured, graph_type
from hotloop.graphs.flags import deterministic_kernels, tf32_products
from hotloop.graphs.frozen import FrozenValues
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
        self._networks = weakref.WeakSet[Network]()
        self._flags = functools.partial(_flags, precision, deterministic, self._networks)
        self._frozen: list[FrozenValues] = []

    def adopt(self, agent: nn.Module) -> None:
        """Its networks are those that `precision` applies to."""
        self._networks.update(module for module in agent.modules() if isinstance(module, Network))

    def prepare(self, fn: Callable[..., Any], fixed_inputs: bool = False) -> Callable[..., Any]:
        """`fn` as this mode runs it. Each call may overwrite the results of the last."""
        name = getattr(fn, "__qualname__", repr(fn))
        fn = _without_its_owner(fn) if inspect.ismethod(fn) else fn
        has_flags = self.precision != "float32" or self.deterministic
        if self.compiled:
            fn = _compiler().Compiled(fn, fixed_inputs, self._flags if has_flags else nullcontext, self.deterministic)
            self._frozen.append(fn.frozen)
        elif has_flags:
            fn = self._flags()(fn)
        if self.graph_type is None:
            return fn
        self.graphs.append(self.graph_type(fn, device=self.device, fixed_inputs=fixed_inputs, borrow_outputs=True))
        self.graphs[-1].name = self.graphs[-1].frozen.name = name
        self._frozen.append(self.graphs[-1].frozen)
        return self.graphs[-1]

    def warn_of_frozen_values(self) -> None:
        for frozen in self._frozen:
            frozen.look()

    def release_graphs(self) -> None:
        for graph in self.graphs:
            graph.release()


@contextmanager
def _flags(precision: Precision, deterministic: bool, networks: Iterable[Network]) -> Iterator[None]:
    with ExitStack() as flags:
        if precision != "float32":
            flags.enter_context(tf32_products() if precision == "tf32" else in_bfloat16(list(networks)))
        if deterministic:
            flags.enter_context(deterministic_kernels())
        yield


def _without_its_owner(method: MethodType) -> Callable[..., Any]:
    """The owner keeps the result, and a cycle would keep a dropped trainer's replay until a garbage collection."""
    function, owner = method.__func__, weakref.ref(method.__self__)
    return functools.wraps(function)(lambda *args: function(owner(), *args))


def _compiler() -> Any:
    return importlib.import_module("hotloop.graphs.compiled")  # torch's compiler takes seconds to import
