"""Where a CPU may do something else than a card would, and the switch that makes it do the same."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch

from hotloop.graphs.guard import being_compiled, guarded

P = ParamSpec("P")
R = TypeVar("R")

_rehearsing = ContextVar("rehearsing", default=False)
_borrowing_kernels = ContextVar("borrowing kernels", default=False)


@contextmanager
def as_on_a_card() -> Iterator[None]:
    """Within this, a CPU takes every branch that a card takes. Build and run a trainer inside it."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


@contextmanager
def with_a_cards_kernels() -> Iterator[None]:
    """The same, and it even gets the Triton kernels. The caller must keep them from being launched."""
    token = _borrowing_kernels.set(True)
    try:
        with as_on_a_card():
            yield
    finally:
        _borrowing_kernels.reset(token)


def borrows_a_cards_kernels() -> bool:
    return _borrowing_kernels.get()


def takes_shortcuts(device: torch.device) -> bool:
    """Whether work on `device` may take a form that suits only a CPU, and that may round differently."""
    return device.type == "cpu" and not _rehearsing.get()


def takes_eager_shortcuts(device: torch.device) -> bool:
    """The same for a form that only makes up for the lack of a compiler."""
    return takes_shortcuts(device) and not being_compiled()


def is_unwatched() -> bool:
    """Whether the running code is outside every check, recording and rehearsal."""
    return not (guarded() or _rehearsing.get())


def shortcut_of(plain: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function that gives exactly what `plain` gives, but sooner on a CPU.

    The guard, the replay check and the compiler all get `plain`, so nothing hides from them.
    """

    def mark(quick: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(quick)
        def either(*args: P.args, **kwargs: P.kwargs) -> R:
            return (plain if guarded() or _rehearsing.get() else quick)(*args, **kwargs)

        return either

    return mark
