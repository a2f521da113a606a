"""How functions over device tensors are run: captured or not, compiled or not, and with which kernels."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn

from hotloop.graphs.capture import Capture, Captured, graph_type
from hotloop.graphs.compiled import Compiled, require_compiler
from hotloop.graphs.flags import deterministic_kernels, products_in
from hotloop.graphs.frozen import FrozenValues
from hotloop.graphs.shortcuts import takes_shortcuts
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
            require_compiler(device)
        self.device, self.graph_type, self.compiled = device, graph_type(capture), compiled
        self.precision, self.deterministic = precision, deterministic
        # Whether `repeat` is any quicker than a loop of calls.
        self.joins_calls = compiled or (bool(capture) and not takes_shortcuts(device))
        self.graphs: list[Captured] = []
        self._networks = weakref.WeakSet[Network]()
        self._flags = functools.partial(_flags, precision, deterministic, self._networks)
        self._frozen: dict[Callable[..., Any], list[FrozenValues]] = {}  # by what `prepare` gave

    def adopt(self, agent: nn.Module) -> None:
        """Its networks are those that `precision` applies to."""
        self._networks.update(module for module in agent.modules() if isinstance(module, Network))

    def prepare(self, fn: Callable[..., Any], fixed_inputs: bool = False) -> Callable[..., Any]:
        """`fn` as this mode runs it. Each call may overwrite the results of the last."""
        name = getattr(fn, "__qualname__", repr(fn))
        fn = _without_its_owner(fn) if inspect.ismethod(fn) else fn
        has_flags = self.precision != "float32" or self.deterministic
        frozen = []
        if self.compiled:
            fn = Compiled(fn, fixed_inputs, self._flags if has_flags else nullcontext, self.deterministic)
            frozen.append(fn.frozen)
        elif has_flags:
            fn = self._flags()(fn)
        if self.graph_type is not None:
            fn = graph = self.graph_type(fn, device=self.device, fixed_inputs=fixed_inputs, borrow_outputs=True)
            graph.name = graph.frozen.name = name
            self.graphs.append(graph)
            frozen.append(graph.frozen)
        self._frozen[fn] = frozen
        return fn

    def renewed(self, prepared: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
        """`prepared`, or `fn` prepared again if a Python value that it was recorded with has changed since."""
        if not any(frozen.has_changed() for frozen in self._frozen[prepared]):
            return prepared
        del self._frozen[prepared]
        if isinstance(prepared, Captured):
            prepared.release()
            self.graphs.remove(prepared)
        return self.prepare(fn)

    def warn_of_frozen_values(self) -> None:
        for frozen in itertools.chain(*self._frozen.values()):
            frozen.look()

    def release_graphs(self) -> None:
        for graph in self.graphs:
            graph.release()


def repeat(prepared: Callable[[], Any], times: int) -> None:
    """Call what `Mode.prepare` gave `times` times, in as few launches as it can."""
    if times > 1 and isinstance(prepared, Captured | Compiled):
        prepared.repeat(times)
    else:
        for _ in range(times):
            prepared()


@contextmanager
def _flags(precision: Precision, deterministic: bool, networks: Iterable[Network]) -> Iterator[None]:
    with ExitStack() as flags:
        if precision != "float32":
            flags.enter_context(products_in("tf32") if precision == "tf32" else in_bfloat16(list(networks)))
        if deterministic:
            flags.enter_context(deterministic_kernels())
        yield


def _without_its_owner(method: MethodType) -> Callable[..., Any]:
    """The owner keeps the result, and a cycle would keep a dropped trainer's replay until a garbage collection."""
    function, owner = method.__func__, weakref.ref(method.__self__)
    return functools.wraps(function)(lambda *args: function(owner(), *args))
