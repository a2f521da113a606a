"""Random numbers for several calls of a program, drawn before it runs, so that it need not return to Python for them.

They come from the same generators in the same order, so they are the very numbers that an eager run gets.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotloop.graphs.guard import generator_id
from hotloop.graphs.native.loops import C_TYPES, Loop
from hotloop.graphs.private import aten
from hotloop.graphs.tape import Operation
from hotloop.trees import tree_leaves

MOST_CALLS, _MOST_VALUES = 128, 2**18
_IN_PLACE = {aten.uniform_, aten.normal_, aten.exponential_, aten.bernoulli_, aten.random_}
_FACTORIES = {aten.rand, aten.randn, aten.randint, aten.randperm}
_UNIFORM = {aten.rand, aten.uniform_}


def is_draw(operation: Operation) -> bool:
    has_generator = any(isinstance(leaf, torch.Generator) for leaf in tree_leaves(operation[1:3]))
    return has_generator or torch.Tag.nondeterministic_seeded in getattr(operation.function, "tags", ())


def can_be_drawn_ahead(draw: Operation) -> bool:
    """Whether it depends on nothing but its generator."""
    kind, tensors = getattr(draw.function, "overloadpacket", None), tree_leaves(draw[1:3])
    if kind not in _IN_PLACE | _FACTORIES or sum(isinstance(x, Tensor) for x in tensors) != (kind in _IN_PLACE):
        return False
    return draw.result.is_contiguous() and draw.result.dtype in C_TYPES


class DrawsAhead:
    """Each draw has a block with a row for each call. A call copies its own rows to where the draws would have gone."""

    def __init__(self, draws: list[Operation]) -> None:
        self.draws = draws
        self.most_calls = max(1, min(MOST_CALLS, _MOST_VALUES // (1 + sum(draw.result.numel() for draw in draws))))
        self.blocks = [draw.result.new_zeros(self.most_calls, *draw.result.shape) for draw in draws]
        self.call = torch.zeros((), dtype=torch.int64)
        self._call = self.call.numpy()
        self._fills: dict[int, list[Callable[[], object]]] = {}

    def loop_for(self, draw: Operation) -> Loop:
        block = next(block for each, block in zip(self.draws, self.blocks, strict=True) if each is draw)
        operands = {"out": draw.result, "block": block[0], "call": self.call, "stride": block.stride(0)}
        return Loop("$out = (&$block)[$call * $stride];", operands)

    def last_loop(self) -> Loop:
        return Loop("$call += 1;", {"call": self.call})

    def draw(self, calls: int) -> None:
        if calls not in self._fills:
            self._fills[calls] = self._fills_for(calls)
        self._call.fill(0)
        for fill in self._fills[calls]:
            fill()

    def _fills_for(self, calls: int) -> list[Callable[[], object]]:
        """Uniform numbers follow each other in their stream, so a generator with no other use fills a block at once."""
        uses = Counter(map(_generator_of, self.draws))
        at_once, in_turn = [], []
        for draw, block in zip(self.draws, self.blocks, strict=True):
            if draw.function.overloadpacket in _UNIFORM and uses[_generator_of(draw)] == 1:
                at_once.append(_fill(draw, block[:calls]))
            else:
                in_turn.append((draw, block))
        return at_once + [_fill(draw, block[call]) for call in range(calls) for draw, block in in_turn]


def _generator_of(draw: Operation) -> int:
    return generator_id(draw.kwargs.get("generator") or torch.default_generator)


def _fill(draw: Operation, place: Tensor) -> Callable[[], Any]:
    if draw.function.overloadpacket in _IN_PLACE:
        return partial(getattr(place, draw.function.overloadpacket.__name__), *draw.args[1:], **draw.kwargs)
    return draw._replace(result=place).repeater()
