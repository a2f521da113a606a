"""Compiling a whole step, backward pass included: into a native program on a CPU, or else with Inductor.

Like a CUDA graph, the result repeats one recorded call on the same memory. So whatever can be captured can
be compiled, from the same source, and there are no guards to evaluate on each call.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotloop import interrupts
from hotloop.errors import CompileError
from hotloop.graphs import heartbeat
from hotloop.graphs.cuda import NO_TRITON_ON_WINDOWS
from hotloop.graphs.frozen import FrozenValues
from hotloop.graphs.guard import Guard, active_guard, opaque
from hotloop.graphs.native import program as native
from hotloop.graphs.native.cache import cache_folder
from hotloop.graphs.native.compiler import find_compiler, how_to_get_a_compiler
from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.graphs.tape import Operation, Tracer, refill, storages
from hotloop.graphs.undo import Journal
from hotloop.trees import Tree, tree_map

Program: TypeAlias = Callable[[int], None]  # does the recorded work that many times


def require_compiler(device: torch.device) -> None:
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        remedy = NO_TRITON_ON_WINDOWS if sys.platform == "win32" else "Install the triton that your torch asks for."
        raise CompileError(f"compile=True needs Triton on CUDA. {remedy} Or train with compile=False.")
    if device.type == "cpu" and not (
        find_compiler() if _builds_native_code(device) else _inductor().finds_cpp_compiler()
    ):
        raise CompileError(
            f"compile=True needs a C++ compiler, and none works here. {how_to_get_a_compiler()} "
            "Or train with compile=False."
        )


class Compiled:
    """The first call rehearses the function, records it, takes both back, and compiles. So all work is compiled work.

    Each call overwrites the results of the last. With `fixed_inputs` the caller passes the same tensors every time.
    Every call runs inside `flags()`, since the recorded operations read torch's flags, such as TF32, when they
    launch. The compiler runs outside it, since it fails on a TF32 flag that was set in the newer way.
    """

    def __init__(
        self,
        fn: Callable[..., Tree],
        fixed_inputs: bool = False,
        flags: Callable[[], AbstractContextManager[None]] = nullcontext,
        deterministic: bool = False,
    ) -> None:
        self.fn, self.fixed_inputs, self.flags = fn, fixed_inputs, flags
        self.deterministic = deterministic
        self.program: Program | None = None
        self.__qualname__ = getattr(fn, "__qualname__", repr(fn))
        self.frozen = FrozenValues(self.__qualname__, _FusingTracer.way_out)
        self._next: Callable[..., Tree] = opaque(self._first)
        self._seen = Guard(self.__qualname__)

    def __call__(self, *args: Tree) -> Tree:
        outputs = self._next(*args)
        self.frozen.count_call()
        if (guard := active_guard()) is not None:
            guard.include(self._seen)  # a graph must know the device and the generators, and cannot see in
        return outputs

    def repeat(self, times: int) -> None:
        """Call a function that has no arguments `times` times, which a native program does in one go."""
        while times and (self.program is None or active_guard() is not None):
            self()
            times -= 1
        if times:
            self._next(times=times)
            self.frozen.count_call(times)

    def _first(self, *args: Tree) -> Tree:
        """If anything is raised, even by a signal's handler, nothing has changed and the next call starts again."""
        inputs = args if self.fixed_inputs else tree_map(torch.clone, args)
        rehearsal, tracer = _Rehearsal(self.__qualname__), _FusingTracer(self.__qualname__, detect_waits=True)
        try:
            self._watch(rehearsal, inputs)
            rehearsal.journal.undo()
            with self.frozen.recording():
                outputs = self._watch(tracer, inputs)
            first, second = rehearsal.generators.keys(), tracer.generators.keys()
            if first - second and second - first:  # each call has made its own
                tracer.refuse_new_generator()
            with heartbeat.resting(), interrupts.allowed():
                program = self._program(tracer.tape, outputs, tracer.devices)
            launch = self._launcher(program, inputs, outputs)
            _take_back(rehearsal.journal, tracer.journal)
            launch(*args)
        except BaseException:
            _take_back(rehearsal.journal, tracer.journal)
            raise
        self._seen.include(tracer)  # and not the tracer itself, whose tape keeps every intermediate tensor alive
        self.program, self._next = program, opaque(launch)
        return outputs

    def _watch(self, guard: Guard, inputs: tuple[Tree, ...]) -> Tree:
        # Attention's fused kernels keep their seeds on the CPU until they are captured, which a tape cannot follow.
        with self.flags(), sdpa_kernel(SDPBackend.MATH), torch._C._EnableTorchFunction(), guard.watching():
            return self.fn(*inputs)

    def _program(self, tape: list[Operation], outputs: Tree, devices: Iterable[torch.device]) -> Program:
        if all(map(_builds_native_code, devices)) and native.suits(tape):
            try:
                return native.NativeProgram(tape)
            except CompileError as error:
                raise CompileError(
                    f"{self.__qualname__} cannot be compiled. Use compile=False. The cause: {error}"
                ) from error
        return _inductor().FusedProgram(self.__qualname__, tape, storages(outputs), self.deterministic)

    def _launcher(self, program: Program, inputs: Tree, outputs: Tree) -> Callable[..., Tree]:
        copies_inputs = bool(inputs) and not self.fixed_inputs

        def launch(*args: Tree, times: int = 1) -> Tree:
            with torch._C._InferenceMode(True):
                if copies_inputs:
                    tree_map(refill, inputs, args)
                program(times)
            return outputs

        flags = self.flags

        def launch_with_flags(*args: Tree, times: int = 1) -> Tree:
            with flags():
                return launch(*args, times=times)

        return launch if flags is nullcontext else launch_with_flags


def _builds_native_code(device: torch.device) -> bool:
    return takes_shortcuts(device) and sys.platform != "win32"


def _inductor() -> Any:
    """It takes seconds to import. By default it keeps its code under the temporary folder, which all users share."""
    # Torch writes that default into the variable as soon as anything imports its compiler, as torch.optim does.
    default = importlib.import_module("torch._inductor.runtime.cache_dir_utils").default_cache_dir()
    is_chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR", default) != default
    if not is_chosen and (folder := cache_folder()) and os.access(folder, os.W_OK):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    return importlib.import_module("hotloop.graphs.inductor")


class _Undoable(Guard):
    fuses, way_out = True, "capture=False and compile=False"

    def __init__(self, name: str, *, detect_waits: bool = False) -> None:
        super().__init__(name, detect_waits=detect_waits)
        self.journal = Journal()

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.journal.run(operation, args, kwargs, partial(super().run, operation, args, kwargs))


class _Rehearsal(_Undoable):
    """A function may set itself up in its first call, by any means: only the next is repeated."""

    def refuse(self, operation: object, reason: str) -> None:  # type: ignore[override]
        pass


class _FusingTracer(_Undoable, Tracer):
    pass


def _take_back(rehearsal: Journal, recording: Journal) -> None:
    """What the rehearsal made and the recording wrote to again, such as a running sum, starts afresh too."""
    recording.undo()
    rehearsal.undo()
    for address in recording.written & rehearsal.first_values.keys():
        rehearsal.first_values[address]()
