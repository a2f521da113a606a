"""A signal first asks the run to stop at the end of its step, from where it can go on exactly.

If that end does not come soon, the work in hand is given up, so that there is still time to save.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hotloop import interrupts

PATIENCE_SECONDS = 5.0
_RETRY_SECONDS = 0.5
# What schedulers, torchrun and a closing terminal send. Windows has only the first.
ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class GivenUp(BaseException):
    """Raised inside work that has kept a signal waiting. Like KeyboardInterrupt, it passes `except Exception`."""


class Signals:
    """`received` is the number of the first signal that was caught, or 0."""

    def __init__(self) -> None:
        self.received = self._presses = 0
        self._may_give_up, self._process = False, os.getpid()
        self._undo: ExitStack | None = None

    @contextmanager
    def caught(self, saves: bool) -> Iterator[None]:
        """Catch Ctrl-C, and the other signals too if the run `saves`. A handler of the user's own is left alone."""
        if self._undo is not None or threading.current_thread() is not threading.main_thread():
            yield
            return
        self.received, self._presses, self._process = 0, 0, os.getpid()
        try:
            with ExitStack() as self._undo:
                for number in [signal.SIGINT, *(ENDING if saves else ())]:
                    if signal.getsignal(number) is _usual_handler(number):
                        self._install(number, self._on_signal)
                yield
        finally:
            self._undo = None

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """A signal takes effect after this, or after whatever was catching them already."""
        is_outermost = self._undo is None
        with self.caught(saves=True):
            yield
        if is_outermost:
            self.leave()

    def leave(self, number: int = 0) -> None:
        """End the program as the signal would have, but by an exception, so that it can still clean up."""
        number, self.received = number or self.received, 0
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if number:
            raise SystemExit(128 + number)

    @contextmanager
    def may_give_up(self, allowed: bool = True) -> Iterator[None]:
        """Within this, work that keeps a signal waiting gets `GivenUp` raised in it."""
        before, self._may_give_up = self._may_give_up, allowed
        try:
            yield
        finally:
            self._may_give_up = before

    def _install(self, number: int, handler: Any) -> None:
        def restore() -> None:
            if signal.getsignal(number) == handler:
                signal.signal(number, before)

        assert self._undo is not None
        before = signal.signal(number, handler)
        self._undo.callback(restore)

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a simulator's process that was forked meanwhile has inherited this
            signal.signal(number, _usual_handler(number))
            signal.raise_signal(number)
            return
        if not self.received:
            self.received = number
            self._start_timer()
        if number == signal.SIGINT:
            self._presses += 1
            if self._presses == 2:
                self._give_up()
            if self._presses > 2:
                raise KeyboardInterrupt

    def _start_timer(self) -> None:
        if hasattr(signal, "setitimer") and self._undo is not None:
            self._install(signal.SIGALRM, self._give_up)
            users_timer = signal.setitimer(signal.ITIMER_REAL, PATIENCE_SECONDS, _RETRY_SECONDS)
            self._undo.callback(signal.setitimer, signal.ITIMER_REAL, *users_timer)

    def _give_up(self, *_: object) -> None:
        if self._may_give_up and not interrupts.are_held():
            raise GivenUp


def _usual_handler(number: int) -> Any:
    return signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
