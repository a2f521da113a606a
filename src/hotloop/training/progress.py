"""The progress bar. Outside a terminal it prints a line now and then instead."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from hotloop.training.phase import Phase

_SHOWN = {
    "episode_return": "return {:.1f}",
    "success_rate": "success {:.0%}",
    "eval_return": "evaluation {:.1f}",
}
_SPEEDS = {"steps_per_second": "{:,.0f} steps/s", "updates_per_second": "{:,.0f} updates/s"}


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal or a full disk must not end the run
        print(f"{message}\n", end="", file=sys.stderr, flush=True)  # in one write, or two ranks' lines could join


class ProgressBar:
    def __init__(self, phase: Phase, end: int, enabled: bool, figures: Mapping[str, str]) -> None:
        # Imported here, to keep `import hotloop` quick.
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(stderr=True)
        self.enabled, self.live = enabled, enabled and (console.is_interactive or console.is_jupyter)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        # No refresh thread: it would compete with the training loop for the interpreter.
        self.bar = Progress(*columns, console=console, auto_refresh=False, disable=not self.live)
        self.task = self.bar.add_task("", total=end, completed=phase.done)
        self.phase, self.end, self.formats = phase, end, {**_SHOWN, **figures, **_SPEEDS}
        self.latest: dict[str, float] = {}
        self.interval = 0.1 if self.live else 10.0
        self.next_time = time.monotonic() + self.interval

    def __enter__(self) -> Self:
        with suppress(OSError):
            self.bar.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._show()
        if self.live:
            with suppress(OSError):
                self.bar.stop()

    def advance(self) -> None:
        if self.enabled and time.monotonic() > self.next_time:
            self._show()

    def _show(self) -> None:
        self.next_time = time.monotonic() + self.interval
        figures = "  ".join(
            text.format(self.latest[name]) for name, text in self.formats.items() if name in self.latest
        )
        if self.live:
            with suppress(OSError):
                self.bar.update(self.task, completed=self.phase.done, description=figures, refresh=True)
        elif self.enabled:
            say(f"{self.phase.done:,}/{self.end:,} {self.phase.unit}  {figures}")
