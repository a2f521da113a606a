"""Graphs for a policy that acts outside training."""

from collections.abc import Callable, Hashable

import torch
from torch import nn

from hotloop.errors import CaptureError, warn
from hotloop.graphs.capture import Captured
from hotloop.graphs.guard import inside_graph
from hotloop.trees import Tree

MOST_GRAPHS = 16  # each holds memory, so a caller whose batch size keeps changing does not get one for every size


class ActingGraphs:
    """One graph for each kind of call, such as each batch size. On a CPU, calls run as they are.

    A policy may hold code that breaks a graph's rules. That is no error here: it runs uncaptured, with a warning.
    """

    def __init__(self, graph_type: type[Captured] | None, device: torch.device) -> None:
        self.graph_type, self.device = graph_type, device
        self.graphs: dict[Hashable, Callable[..., Tree]] = {}
        self._addresses: list[int] = []

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A deep copy starts without graphs, which would go on reading the original's weights."""
        return ActingGraphs, (self.graph_type, self.device)

    @property
    def records(self) -> bool:
        return self.graph_type is not None and self.device.type in self.graph_type.recorded_on

    def empty_copy(self) -> "ActingGraphs":
        return ActingGraphs(self.graph_type, self.device)

    def keep_current(self, controller: nn.Module) -> None:
        """Start afresh if the weights have moved, as `vector_to_parameters` and a new `hl.Adam` make them do."""
        if self.records and not inside_graph():
            addresses = [x.data_ptr() for x in (*controller.parameters(), *controller.buffers())]
            if addresses != self._addresses:
                self.graphs, self._addresses = {}, addresses

    def call(self, kind: Hashable, fn: Callable[..., Tree], *args: Tree) -> Tree:
        """`fn(*args)`, where `fn` changes nothing but a generator. Calls of one `kind` share `fn` and shapes."""
        if not self.records or inside_graph():
            return fn(*args)
        if kind not in self.graphs:
            # The first call runs as it is, so that it can warn of what only the host can see.
            if len(self.graphs) < MOST_GRAPHS:
                self.graphs[kind] = self.prepare(fn)
            return fn(*args)
        try:
            return self.graphs[kind](*args)
        except CaptureError as error:
            self.give_up(error)
            return fn(*args)

    def prepare(self, fn: Callable[..., Tree]) -> Callable[..., Tree]:
        return self.graph_type(fn, device=self.device) if self.graph_type and self.records else fn

    def clear(self) -> None:
        self.graphs = {}

    def give_up(self, error: CaptureError) -> None:
        self.graph_type, self.graphs = None, {}
        warn(f"The policy acts uncaptured, which is slower. {error}")
