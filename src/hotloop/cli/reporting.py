"""Turning errors and warnings into a line or two, and an exit status."""

import os
import signal
import warnings
from collections.abc import Callable

from hotloop.errors import HotloopError
from hotloop.training.progress import say

WARNING = "warning: "


def exit_status_of(command: Callable[[], int]) -> int:
    rank = int(os.environ.get("RANK", 0))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: None if rank else say(f"{WARNING}{message}")
        try:
            return command()
        except HotloopError as error:  # every rank says its own, which may be the only one to know the cause
            say("\n".join([f"error{f' on rank {rank}' * bool(rank)}: {error}", *getattr(error, "__notes__", [])]))
            return 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
