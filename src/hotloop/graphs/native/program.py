"""A recorded call as one native program, which can also repeat itself without returning to Python.

Small tensors stay in the cache, so their time goes on Python and torch's dispatcher, and not on memory. Each operation
therefore stays a loop of its own, on the memory that it was recorded with, and that takes only seconds to build.
"""

import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hotloop.graphs.native import compiler
from hotloop.graphs.native.compiler import Call
from hotloop.graphs.native.draws import DrawsAhead, can_be_drawn_ahead, is_draw
from hotloop.graphs.native.loops import Loop
from hotloop.graphs.native.lowering import lower, runtime
from hotloop.graphs.tape import Operation, storage, storages
from hotloop.trees import tree_leaves

_LARGE, _TOO_MUCH = 2**20, 2**24  # bytes: of one intermediate tensor, and of all such tensors


def suits(tape: list[Operation]) -> bool:
    """Where large tensors take the time, fusing their operations gains more, and Inductor does that."""
    made = (
        leaf.nbytes
        for operation in tape
        if operation.is_fusable
        for leaf in tree_leaves(operation.result)
        if isinstance(leaf, Tensor) and leaf.nbytes >= _LARGE and storage(leaf) not in storages(operation[1:3])
    )
    return sum(made) <= _TOO_MUCH


class NativeProgram:
    def __init__(self, tape: list[Operation]) -> None:
        self.operations = [operation for operation in tape if not operation.is_view]  # they keep the memory alive
        draws = [operation for operation in self.operations if is_draw(operation)]
        self.ahead = DrawsAhead(draws) if draws and all(map(can_be_drawn_ahead, draws)) else None
        work = [part for operation in self.operations for part in self._work_of(operation)]
        work += [self.ahead.last_loop()] if self.ahead else []
        self.left_to_python = [part for part in work if isinstance(part, Operation)]
        self.parts: list[Callable[[], object]] = []
        for is_native, run in itertools.groupby(_built(work), lambda part: isinstance(part, Call)):
            parts: list[Any] = list(run)
            self.parts += [_Calls(parts)] if is_native else [part.repeater() for part in parts]

    def __call__(self, times: int = 1) -> None:
        while times:
            count = times
            if self.ahead is not None:
                self.ahead.draw(count := min(times, self.ahead.most_calls))
            if len(self.parts) == 1 and isinstance(self.parts[0], _Calls):
                self.parts[0](count)
            else:
                for _ in range(count):
                    for part in self.parts:
                        part()
            times -= count

    def _work_of(self, operation: Operation) -> list[Loop | Call | Operation]:
        if self.ahead is not None and is_draw(operation):
            return [self.ahead.loop_for(operation)]
        return [operation] if (work := lower(operation)) is None else list(work)


def _built(work: list[Loop | Call | Operation]) -> list[Call | Operation]:
    """With each loop turned into a call. All of them go into one library."""
    bodies = {id(part): part.source() for part in work if isinstance(part, Loop)}
    names = {body: f"loop{number}" for number, body in enumerate(dict.fromkeys(bodies.values()))}
    functions = [f"EXPORT {name}(const void* arguments) {{\n{body}\n}}" for body, name in names.items()]
    library = compiler.load("\n\n".join(['#include "elementwise.h"', *functions])) if functions else None
    return [Call(getattr(library, names[bodies[id(x)]]), x.arguments()) if isinstance(x, Loop) else x for x in work]


class _Calls:
    """A table of calls, which `run` in program.cpp goes through."""

    def __init__(self, calls: list[Call]) -> None:
        self.length, self._run = len(calls), runtime().run
        self._arguments = [ctypes.create_string_buffer(call.arguments) for call in calls]
        functions = [ctypes.cast(call.function, ctypes.c_void_p).value or 0 for call in calls]
        entries = zip(functions, map(ctypes.addressof, self._arguments), strict=True)
        self._table = (ctypes.c_int64 * (2 * len(calls)))(*itertools.chain(*entries))
        self._once = self._call(1)

    def __call__(self, times: int = 1) -> None:
        (self._once if times == 1 else self._call(times)).run()

    def _call(self, times: int) -> Call:
        return Call(self._run, struct.pack("3q", ctypes.addressof(self._table), self.length, times))
