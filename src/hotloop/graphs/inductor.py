"""A recorded call as stretches that Inductor has fused, between the operations that are kernels already."""

import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.utils import clear_caches

from hotloop.errors import CompileError
from hotloop.graphs.private import aten
from hotloop.graphs.products import quickest_form
from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.graphs.stretches import stretches
from hotloop.graphs.tape import Operation, storage, storages
from hotloop.trees import tree_leaves, tree_map

_WORTH_FUSING = 2  # operations
_OPTIONS = {"size_asserts": False, "alignment_asserts": False, "cpp.use_decompose_tanh": True}
# On a card the time goes on launches. So kernels that do not depend on each other share one, a concatenation is one
# kernel however many parts it has, and a short sum is written out in the kernel that uses it.
_FOR_FEWER_LAUNCHES: dict[str, Any] = {
    "combo_kernels": True,
    "combo_kernel_allow_mixed_sizes": 2,
    "combo_kernels_autotune": 0,
    "force_pointwise_cat": True,
    "unroll_reductions_threshold": 17,
}
if hasattr(config, "combo_kernel_peak_memory_pct_threshold"):  # a limit in percent, which tiny tensors exceed
    _FOR_FEWER_LAUNCHES |= {
        "combo_kernel_peak_memory_pct_threshold": None,
        "combo_kernel_peak_memory_increase_gb": 0.05,
    }


def finds_cpp_compiler() -> bool:
    try:
        return bool(get_cpp_compiler())
    except InvalidCxxCompiler:
        return False


class FusedProgram:
    """`needed_later` holds the storages that the caller reads. Other intermediate results need not be written."""

    def __init__(self, name: str, tape: list[Operation], needed_later: set[int], deterministic: bool) -> None:
        self.name, self.options = name, _OPTIONS | {"deterministic": deterministic}
        if not all(
            takes_shortcuts(x.device) for x in tree_leaves([each[1:] for each in tape]) if isinstance(x, Tensor)
        ):
            self.options |= _FOR_FEWER_LAUNCHES
        self.parts: list[Callable[[], object]] = []
        for stretch in reversed(stretches(tape)):
            needed_later |= storages([operation[1:] for operation in stretch.kernels])
            work = [operation for operation in stretch.fused if not operation.is_view]
            if len(work) < _WORTH_FUSING:
                first = [self.leave_unfused(operation) for operation in work]
            else:
                first = [self.fuse(*_as_graph(stretch.fused, needed_later))]
            self.parts[:0] = [*first, *map(self.leave_unfused, stretch.kernels)]
            needed_later |= storages([operation[1:] for operation in work])

    def leave_unfused(self, operation: Operation) -> Callable[[], object]:
        return operation.repeater()

    def fuse(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[[], object]:
        return _fuse(self.name, self.options, graph, inputs)

    def __call__(self, times: int = 1) -> None:
        for _ in range(times):
            for part in self.parts:
                part()


def _fuse(name: str, options: dict[str, Any], graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[[], Any]:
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
        _naming_failures(name),
        torch.no_grad(),
        torch._functorch.config.patch(enable_autograd_cache=False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # `precision` decides that
        wrapped: Any = compile_fx(graph, inputs, compile_inner, options)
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
        function = _add_at_one_place if _scatters_once(operation) else quickest_form(function, args, kwargs)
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


def _scatters_once(operation: Operation) -> bool:
    """As the gradient of choosing one action's value in each row does."""
    if operation.function is not aten.scatter_add.default or operation.kwargs:
        return False
    table, dim, index, source = operation.args
    return table.dim() > 0 and index.shape == source.shape == table.narrow(dim, 0, min(1, table.shape[dim])).shape


def _add_at_one_place(table: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Unlike a scatter, this needs no kernel of its own."""
    places = torch.arange(table.shape[dim], device=table.device)[(None,) * (table.dim() - 1)].movedim(-1, dim)
    return table + torch.where(places == index, source, 0)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _plain_alias(tensor: Tensor) -> Tensor:
    """The same memory, without the marks that autograd and inference mode leave."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
