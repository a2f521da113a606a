"""A nest of loops over tensors of known shapes and strides, and its C++.

Addresses and numbers are arguments, so that equal loops share their code, and a new rate or seed builds nothing new.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from string import Template
from typing import NamedTuple

import torch
from torch import Tensor

C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float32: "float",
    torch.float64: "double",
}
_SHORT = 8  # an inner loop of this many turns is written out, and the loop round it is vectorised instead


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor, and then of `$position`


@dataclass
class Loop:
    """`code` runs once for each index of the axes that are not `inner`, with all tensors broadcast together.

    In it, `$name` is a tensor's element or a number. `$each` begins a loop over the inner axes, and `$position` counts
    its turns. `$each_at_once` does the same where the turns are independent. `$add_up` adds what follows, for each
    turn, to a variable `total`.
    """

    code: str
    operands: dict[str, Tensor | float]
    inner: Sequence[int] = ()
    in_order: bool = False  # the outer turns may write to the same place, or fail

    def __post_init__(self) -> None:
        self.tensors = {name: x for name, x in self.operands.items() if isinstance(x, Tensor)}
        self.numbers = {name: x for name, x in self.operands.items() if not isinstance(x, Tensor)}

    def arguments(self) -> bytes:
        kinds = "q" * len(self.tensors) + "".join("d" if isinstance(x, float) else "q" for x in self.numbers.values())
        return struct.pack(kinds, *(x.data_ptr() for x in self.tensors.values()), *self.numbers.values())

    def source(self) -> str:
        """The body of a function of `const void* arguments`."""
        members = [f"{C_TYPES[x.dtype]}* {name}_;" for name, x in self.tensors.items()]
        members += [f"{'double' if isinstance(x, float) else 'int64_t'} {name}_;" for name, x in self.numbers.items()]
        outer, inner = self._axes()
        axes = {f"i{n}": axis for n, axis in enumerate(outer)} | {f"j{n}": axis for n, axis in enumerate(inner)}
        *offsets, position = (
            " + ".join(f"{index} * {axis.strides[n]}" for index, axis in axes.items() if axis.strides[n]) or "0"
            for n in range(len(self.tensors) + 1)
        )
        names = {name: f"{name}_[{offset}]" for name, offset in zip(self.tensors, offsets, strict=True)}
        names |= {name: f"{name}_" for name in self.numbers} | {"position": f"({position})"}

        is_short = math.prod(axis.size for axis in inner) <= _SHORT
        goes_across = is_short or max(inner[-1].strides[:-1]) > 1
        names["each"] = _nest("j", inner, f"GCC unroll {_SHORT}" if is_short else None)
        for name, pragma in ("each_at_once", "omp simd"), ("add_up", "omp simd reduction(+ : total)"):
            names[name] = names["each"] if goes_across else _nest("j", inner, pragma)
        names["add_up"] += "total +="
        loops = _nest("i", outer, "omp simd" if goes_across and not self.in_order else None)
        # Plain local variables, which no store can change.
        variables = "".join(f"const auto {name}_ = given.{name}_; " for name in self.operands)
        declarations = f"struct Given {{ {' '.join(members)} }};\nconst Given& given = *(const Given*)arguments;"
        return f"{declarations}\n{variables}{loops}{{ {Template(self.code).substitute(names)} }}\nreturn DONE;"

    def _axes(self) -> tuple[list[_Axis], list[_Axis]]:
        tensors = torch.broadcast_tensors(*self.tensors.values())
        shape, inner = tensors[0].shape, sorted(self.inner)
        turns = {dim: math.prod(shape[later] for later in inner if later > dim) for dim in inner}
        axes = [_Axis(size, (*(x.stride(dim) for x in tensors), turns.get(dim, 0))) for dim, size in enumerate(shape)]
        outer = [axis for dim, axis in enumerate(axes) if dim not in turns]
        outer.sort(key=lambda axis: -max(axis.strides))  # so that memory is walked in its own order
        return _merged(outer), _merged([axes[dim] for dim in inner])


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Neighbours that are one stretch of memory in every tensor become one axis."""
    merged: list[_Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


def _nest(letter: str, axes: list[_Axis], pragma: str | None) -> str:
    """The heads of the loops. The pragma is for the innermost."""
    heads = [f"for (int64_t {letter}{n} = 0; {letter}{n} < {x.size}; {letter}{n}++)" for n, x in enumerate(axes)]
    if heads and pragma:
        heads.insert(-1, f"#pragma {pragma}")
    return "".join(f"\n{head}" for head in heads) + "\n"
