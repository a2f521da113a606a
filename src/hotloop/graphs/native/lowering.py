"""One recorded operation as native work: generated loops, or calls of code that is already built."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hotloop.graphs.native import compiler
from hotloop.graphs.native.compiler import Call
from hotloop.graphs.native.elementwise import EXPRESSIONS, Arguments, elementwise
from hotloop.graphs.native.loops import C_TYPES, Loop
from hotloop.graphs.native.reductions import REDUCTIONS
from hotloop.graphs.private import is_ordinary, is_torch_operation
from hotloop.graphs.tape import Operation, named_arguments
from hotloop.trees import tree_leaves

Work: TypeAlias = Sequence[Loop | Call]

MULTIPLICATIONS_FOR_ONE_CORE = 2**24  # beyond this, torch is quicker if it has several


@functools.cache
def runtime() -> Any:
    return compiler.load((compiler.HEADERS / "program.cpp").read_text())


def lower(operation: Operation) -> Work | None:
    """None for an operation that is left to torch, or to a kernel that Python must call."""
    function, args, kwargs, result = operation
    if describe_call := getattr(function, "describe_call", None):
        return [describe_call(*args, **kwargs)]
    tensors = [x for x in tree_leaves(operation[1:]) if isinstance(x, Tensor)]
    if not is_torch_operation(function) or function.namespace != "aten" or not all(map(_is_plain, tensors)):
        return None
    name, given = function.overloadpacket.__name__.removesuffix("_"), named_arguments(function, args, kwargs)
    if name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):  # views that are not declared as such
        return []
    if name in EXPRESSIONS:
        return elementwise(name, given, result)
    if rule := _RULES.get(name) or REDUCTIONS.get(name):
        return rule(given, result)
    return None


def _is_plain(x: Tensor) -> bool:
    return is_ordinary(x) and x.dtype in C_TYPES and x.is_cpu and x.data_ptr() != 0 and x.numel() > 0


def copy(out: Tensor, source: Tensor | float) -> Loop:
    return Loop("$out = $source;", {"out": out, "source": source})


def _cat(given: Arguments, out: Tensor) -> Work:
    parts, dim = given["tensors"], given["dim"]
    return [copy(*pair) for pair in zip(out.split([x.shape[dim] for x in parts], dim), parts, strict=True)]


def _stack(given: Arguments, out: Tensor) -> Work:
    return [copy(*pair) for pair in zip(out.unbind(given["dim"]), given["tensors"], strict=True)]


def _roll(given: Arguments, out: Tensor) -> Work | None:
    x, shifts, dims = given["self"], given["shifts"], given["dims"] or [0] * (given["self"].dim() == 1)
    if len(dims) != 1:
        return None
    size = x.shape[dims[0]]
    front, back = out.tensor_split([shifts[0] % size], dims[0])
    stays, wraps = x.tensor_split([size - shifts[0] % size], dims[0])
    return [copy(back, stays), copy(front, wraps)]


def _select_backward(given: Arguments, out: Tensor) -> Work:
    return [copy(out, 0), copy(out.select(given["dim"], given["index"]), given["grad_output"])]


def _slice_backward(given: Arguments, out: Tensor) -> Work:
    part = out.movedim(given["dim"], 0)[given["start"] : given["end"] : given["step"]].movedim(0, given["dim"])
    return [copy(out, 0), copy(part, given["grad_output"])]


def _arange(given: Arguments, out: Tensor) -> Work | None:
    numbers = {"start": given.get("start", 0), "step": given.get("step", 1)}
    if not out.is_floating_point() and any(isinstance(x, float) for x in numbers.values()):
        return None
    return [Loop("$each $out = $start + $step * $position;", {"out": out, **numbers}, inner=[0])]


def _foreach(name: str, lists: dict[str, str]) -> Callable[[Arguments, None], Work | None]:
    """The in-place form. `lists` gives the plain operation's name for each argument that is a list."""

    def rule(given: Arguments, result: None) -> Work | None:
        if result is not None or not all(isinstance(given.get(key), list) for key in lists):
            return None
        loops: list[Loop] = []
        for i, out in enumerate(given["self"]):
            own = {lists.get(key, key): x[i] if isinstance(x, list) else x for key, x in given.items()}
            if (found := elementwise(name, own, out)) is None:
                return None
            loops += found
        return loops

    return rule


def _indexed(
    statement: str, table: Tensor, dim: int, index: Tensor, other: Tensor | float, wraps: bool = False
) -> Loop:
    """`statement` joins `$other` with `$entry`, the element of `table` that `index` chooses along `dim`.

    `index` has as many axes as `table`. It is checked as torch checks it, and counts from the end if it `wraps`.
    """
    shape = other.shape if isinstance(other, Tensor) else index.shape
    strides = [0 if axis == dim % table.dim() else stride for axis, stride in enumerate(table.stride())]
    operands = {"other": other, "table": table.as_strided(shape, strides), "index": index}
    code = (
        f"int64_t k = $index{' + ($index < 0 ? $size : 0)' if wraps else ''}; "
        "if (k < 0 || k >= $size) return INDEX_OUT_OF_RANGE; "
        f"$each_at_once {statement.replace('$entry', '(&$table)[k * $stride]')};"
    )
    same_index = [axis for axis, size in enumerate(index.shape) if size == 1]
    return Loop(code, operands | {"size": table.shape[dim], "stride": table.stride(dim)}, same_index, in_order=True)


def _along(index: Tensor, dim: int, dims: int) -> Tensor:
    return index[(None,) * (dims - index.dim())].movedim(-1, dim)


def _index_select(given: Arguments, out: Tensor) -> Work | None:
    x, dim = given["self"], given["dim"]
    return [_indexed("$other = $entry", x, dim, _along(given["index"], dim, x.dim()), out)] if x.dim() else None


def _gather(given: Arguments, out: Tensor) -> Work | None:
    x, index = given["self"], given["index"]
    return [_indexed("$other = $entry", x, given["dim"], index, out)] if x.dim() == index.dim() > 0 else None


def _index(given: Arguments, out: Tensor) -> Work | None:
    """Only x[index], where the index may have any shape."""
    x, (index, *others) = given["self"], given["indices"]
    if others or index is None or index.dtype not in (torch.int32, torch.int64) or not index.dim():
        return None
    table = x[(slice(None), *[None] * (index.dim() - 1))].expand(-1, *index.shape[1:], *x.shape[1:])
    return [_indexed("$other = $entry", table, 0, index[(..., *[None] * (x.dim() - 1))], out, wraps=True)]


def _started(given: Arguments, out: Tensor) -> list[Loop]:
    """For an operation that has a form in place, and one that works on a copy."""
    return [] if out.data_ptr() == given["self"].data_ptr() else [copy(out, given["self"])]


def _index_copy(given: Arguments, out: Tensor) -> Work | None:
    source, dim = given["source"], given["dim"]
    if not source.dim() == out.dim() > 0:
        return None
    return [
        *_started(given, out),
        _indexed("$entry = $other", out, dim, _along(given["index"], dim, out.dim()), source),
    ]


def _scatter(sign: str) -> Callable[[Arguments, Tensor], Work | None]:
    def rule(given: Arguments, out: Tensor) -> Work | None:
        index, source = given["index"], given["src" if "src" in given else "value"]
        if "reduce" in given or not index.dim() == out.dim() > 0:
            return None
        if isinstance(source, Tensor):
            source = source[tuple(slice(size) for size in index.shape)]
        return [*_started(given, out), _indexed(f"$entry {sign} $other", out, given["dim"], index, source)]

    return rule


def _product(left_name: str, right_name: str, has_bias: bool) -> Callable[[Arguments, Tensor], Work | None]:
    def rule(given: Arguments, out: Tensor) -> Work | None:
        left, right = (x if x.dim() == 3 else x[None] for x in (given[left_name], given[right_name]))
        members, rows, depth = left.shape
        is_large = out.numel() * depth > MULTIPLICATIONS_FOR_ONE_CORE and torch.get_num_threads() > 1
        is_scaled = given.get("alpha", 1) != 1 or given.get("beta", 1) != 1
        if {left.dtype, out.dtype} != {torch.float32} or not out.is_contiguous() or is_large or is_scaled:
            return None
        sizes = members, rows, depth, right.shape[2], has_bias
        matrices = out.data_ptr(), left.data_ptr(), *left.stride()[1:], right.data_ptr(), *right.stride()[1:]
        product = Call(runtime().products, struct.pack("14q", *sizes, *matrices, left.stride(0), right.stride(0)))
        return [copy(out, given["self"]), product] if has_bias else [product]

    return rule


def _sort(given: Arguments, results: tuple[Tensor, Tensor]) -> Work | None:
    x = given["self"]
    if x.dim() != 1 or x.dtype != torch.float64 or not x.is_contiguous() or given["descending"] or "values" in given:
        return None
    return [Call(runtime().sort, struct.pack("4q", *(each.data_ptr() for each in (x, *results)), len(x)))]


_RULES: dict[str, Callable[[Arguments, Any], Work | None]] = {
    "cat": _cat,
    "stack": _stack,
    "roll": _roll,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "arange": _arange,
    "sort": _sort,
    "_foreach_copy": _foreach("copy", {"self": "self", "src": "src"}),
    "_foreach_lerp": _foreach("lerp", {"self": "self", "tensors1": "end"}),
    "index_select": _index_select,
    "gather": _gather,
    "index": _index,
    "index_copy": _index_copy,
    "scatter": _scatter("="),
    "scatter_add": _scatter("+="),
    "mm": _product("self", "mat2", has_bias=False),
    "bmm": _product("self", "mat2", has_bias=False),
    "addmm": _product("mat1", "mat2", has_bias=True),
    "baddbmm": _product("batch1", "batch2", has_bias=True),
}
