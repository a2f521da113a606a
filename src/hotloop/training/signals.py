"""A signal waits for the end of the step, because half a step can be neither saved nor continued."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@contextmanager
def signals_deferred(numbers: tuple[signal.Signals, ...], note: Callable[[int], None]) -> Iterator[None]:
    """Each of these signals only calls `note`. A second Ctrl-C is raised at once.

    A handler that the user has installed is left alone.
    """

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        note(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = [number for number in numbers if in_main_thread and signal.getsignal(number) is _DEFAULTS[number]]
    for number in ours:
        signal.signal(number, defer)
    try:
        yield
    finally:
        for number in ours:
            if signal.getsignal(number) is defer:
                signal.signal(number, _DEFAULTS[number])  # type: ignore[arg-type]


def leave_for(number: int) -> None:
    """What the signal would have done, if `number` is one."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    if number == signal.SIGTERM:
        raise SystemExit(128 + number)
