"""Marks the short stretches of code that a signal must not cut in two, such as writing a step into a replay."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Holds(threading.local):
    """A context manager that costs little, since every step enters it."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


held = _Holds()


def are_held() -> bool:
    return held.depth > 0


@contextmanager
def allowed() -> Iterator[None]:
    """For long work inside such a stretch that can be given up without harm, as compiling can."""
    depth, held.depth = held.depth, 0
    try:
        yield
    finally:
        held.depth = depth
