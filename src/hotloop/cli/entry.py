"""Parsing the command line, and turning errors into a line or two."""

import io
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Annotated, Any

import tyro

from hotloop.cli.doctor import Doctor
from hotloop.cli.run import Eval, Train
from hotloop.errors import HotloopError
from hotloop.training.progress import say
from hotloop.training.records import BUILT_IN

_DESCRIPTION = "GPU-first reinforcement learning."
_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.OmitSubcommandPrefixes, tyro.conf.SuppressFixed)


def main(argv: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            return int(_parse(argv).run())
        except HotloopError as error:
            say("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
            return 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT


def _parse(argv: Sequence[str] | None) -> Any:
    def one_of(commands: dict[str, Any]) -> Any:
        union: Any = None
        for name, command in commands.items():
            option = Annotated[command, tyro.conf.subcommand(name)]  # type: ignore[valid-type]
            union = option if union is None else union | option
        return union

    train = one_of({name.lower(): Train[algorithm] for name, algorithm in BUILT_IN.items()})  # type: ignore[valid-type]
    train = Annotated[train, tyro.conf.subcommand("train", description="Train an agent, save it and evaluate it.")]
    commands = train | one_of({"eval": Eval, "doctor": Doctor})
    complaints = io.StringIO()
    try:
        with redirect_stderr(complaints):
            return tyro.cli(commands, prog="hotloop", args=argv, config=_STYLE, description=_DESCRIPTION)
    except SystemExit as leaving:
        # tyro wraps an error from a constructor in a box of its own. Ours are complete as they are.
        cause: BaseException | None = leaving
        while cause := cause and cause.__context__:
            if isinstance(cause, HotloopError):
                raise cause from None
        sys.stderr.write(complaints.getvalue())
        raise
