"""Fusing a whole step, backward pass included, with Inductor.

Like a CUDA graph, the result repeats one recorded call on the same memory. So whatever can be captured can
be compiled, from the same source, and there are no guards to evaluate on each call.
"""

import importlib.util
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.utils import clear_caches
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotloop import interrupts
from hotloop.errors import CompileError
from hotloop.graphs import heartbeat
from hotloop.graphs.cuda import NO_TRITON_ON_WINDOWS
from hotloop.graphs.frozen import FrozenValues
from hotloop.graphs.guard import Guard, active_guard, opaque
from hotloop.graphs.private import aten
from hotloop.graphs.products import quickest_form
from hotloop.graphs.tape import Operation, Tracer, refill, storage, storages, stretches
from hotloop.graphs.undo import Journal
from hotloop.trees import Tree, tree_map

_WORTH_FUSING = 4  # operations
_INDUCTOR = {"size_asserts": False, "alignment_asserts": False, "cpp.use_decompose_tanh": True}


def require_compiler(device: torch.device) -> None:
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        remedy = NO_TRITON_ON_WINDOWS if sys.platform == "win32" else "Install the triton that your torch asks for."
        raise CompileError(f"compile=True needs Triton on CUDA. {remedy} Or train with compile=False.")
    try:
        if device.type == "cpu":
            get_cpp_compiler()
    except InvalidCxxCompiler:
        raise CompileError(
            "compile=True needs a C++ compiler, and none works here. Install g++ or clang++, or name one in the "
            "CXX environment variable, or train with compile=False."
        ) from None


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
        self.options = _INDUCTOR | {"deterministic": deterministic}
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

    def _first(self, *args: Tree) -> Tree:
        """If anything is raised, even by a signal's handler, nothing has changed and the next call starts again."""
        inputs = args if self.fixed_inputs else tree_map(torch.clone, args)
        rehearsal, tracer = _Rehearsal(self.__qualname__), _FusingTracer(self.__qualname__, detect_waits=True)
        try:
            self._watch(rehearsal, inputs)
            rehearsal.journal.undo()
            with self.frozen.recording():
                outputs = self._watch(tracer, inputs)
            with heartbeat.resting(), interrupts.allowed():
                launch = self._launcher(self._program(tracer.tape, storages(outputs)), inputs, outputs)
            _take_back(rehearsal.journal, tracer.journal)
            launch(*args)
        except BaseException:
            _take_back(rehearsal.journal, tracer.journal)
            raise
        self._seen.include(tracer)  # and not the tracer itself, whose tape keeps every intermediate tensor alive
        self._next = opaque(launch)
        return outputs

    def _watch(self, guard: Guard, inputs: tuple[Tree, ...]) -> Tree:
        # Attention's fused kernels keep their seeds on the CPU until they are captured, which a tape cannot follow.
        with self.flags(), sdpa_kernel(SDPBackend.MATH), torch._C._EnableTorchFunction(), guard.watching():
            return self.fn(*inputs)

    def _launcher(self, program: list[Callable[[], object]], inputs: Tree, outputs: Tree) -> Callable[..., Tree]:
        copies_inputs = bool(inputs) and not self.fixed_inputs

        def launch(*args: Tree) -> Tree:
            with torch._C._InferenceMode(True):
                if copies_inputs:
                    tree_map(refill, inputs, args)
                for part in program:
                    part()
            return outputs

        flags = self.flags

        def launch_with_flags(*args: Tree) -> Tree:
            with flags():
                return launch(*args)

        return launch if flags is nullcontext else launch_with_flags

    def _program(self, tape: list[Operation], needed_later: set[int]) -> list[Callable[[], object]]:
        program: list[Callable[[], object]] = []
        for stretch in reversed(stretches(tape)):
            needed_later |= storages([operation[1:] for operation in stretch.after])
            work = [operation for operation in stretch.fused if not operation.is_view]
            if len(work) < _WORTH_FUSING:
                middle = [operation.repeater() for operation in work]
            else:
                middle = [self._fuse(*_as_graph(stretch.fused, needed_later))]
            program[:0] = [*(x.repeater() for x in stretch.before), *middle, *(x.repeater() for x in stretch.after)]
            needed_later |= storages([operation[1:] for operation in stretch.before + work])
        return program

    def _fuse(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[[], Any]:
        """Torch wraps Inductor's function to sort out aliases on every call. Ours never change, so the first
        call notes what reaches the function, and later ones go straight there.
        """
        direct: list[Callable[[], Any]] = []

        def compile_inner(*args: Any, **kwargs: Any) -> Any:
            inner: Any = compile_fx_inner(*args, **kwargs)
            function = inner.current_callable

            def noting(tensors: list[Tensor]) -> Any:
                noted = list(tensors)
                if not (results := function(tensors)):  # otherwise the wrapper has results to write back
                    direct.append(lambda: function(noted.copy()))
                return results

            inner.current_callable = noting
            return inner

        with (
            _naming_failures(self.__qualname__),
            torch.no_grad(),
            torch._functorch.config.patch(enable_autograd_cache=False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # `precision` decides that
            wrapped: Any = compile_fx(graph, inputs, compile_inner, self.options)
        return lambda: direct[0]() if direct else wrapped(*inputs)


@contextmanager
def _naming_failures(name: str) -> Iterator[None]:
    """The compiler has error types without number. An interruption is none of them, even if it comes wrapped in one."""
    handled_outside = sys.exception()
    try:
        yield
    except BaseException as error:
        clear_caches()  # they would remember a build that was cut short as one that cannot succeed
        cause: BaseException | None = error
        while isinstance(cause, Exception) and cause is not handled_outside:
            cause = cause.__cause__ or cause.__context__
        if cause is error:
            raise
        if cause is not None and cause is not handled_outside:
            raise cause from None
        raise CompileError(f"{name} cannot be compiled. Use compile=False. The cause: {error}") from error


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


def _as_graph(operations: list[Operation], needed_later: set[int]) -> tuple[fx.GraphModule, list[Tensor]]:
    """A function of the memory that existed before. It returns nothing: results go into their pinned tensors."""
    graph, inputs = fx.Graph(), list[Tensor]()
    nodes: dict[Any, fx.Node] = {}
    made: dict[int, tuple[Tensor, fx.Node]] = {}  # by storage

    def placeholder(tensor: Tensor) -> fx.Node:
        inputs.insert(0, _plain_alias(tensor))
        with graph.inserting_before(None):
            return graph.placeholder(f"x{len(inputs)}")

    def node_of(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if _identity(leaf) not in nodes:
            if storage(leaf) in made:  # a view that was taken outside torch's dispatcher
                layout = leaf.shape, leaf.stride(), leaf.storage_offset()
                return graph.call_function(aten.as_strided.default, (made[storage(leaf)][1], *layout))
            nodes[_identity(leaf)] = placeholder(leaf)
        return nodes[_identity(leaf)]

    for operation in operations:
        function, args, kwargs, result = operation
        if operation.is_view and storage(args[0]) not in made:
            continue  # it is pinned like its base, and becomes an input if it is used
        if torch.Tag.inplace_view in function.tags:
            function = getattr(getattr(aten, function.overloadpacket.__name__[:-1]), function._overloadname)
        function = quickest_form(function, args, kwargs)
        given = storages((args, kwargs))
        node = graph.call_function(function, *tree_map(node_of, (args, kwargs)))
        for i, leaf in enumerate([result] if isinstance(result, Tensor) else result or ()):
            if isinstance(leaf, Tensor) and (operation.is_view or _identity(leaf) not in nodes):
                part = node if leaf is result else graph.call_function(operator.getitem, (node, i))
                nodes[_identity(leaf)] = part
                if storage(leaf) not in given and leaf.numel():
                    made[storage(leaf)] = leaf, part
    for address, (tensor, node) in made.items():
        if address in needed_later:
            graph.call_function(aten.copy_.default, (placeholder(tensor), node))
    graph.output(())
    return fx.GraphModule(torch.nn.Module(), graph), inputs


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _plain_alias(tensor: Tensor) -> Tensor:
    """The same memory, without the marks that autograd and inference mode leave."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
