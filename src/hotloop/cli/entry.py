"""Parsing the command line, and turning errors into a line or two."""

import argparse
import functools
import operator
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from dataclasses import make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

from hotloop.cli.bench import Bench
from hotloop.cli.config import ALGORITHMS, read_config
from hotloop.cli.doctor import Doctor
from hotloop.cli.evaluate import Eval
from hotloop.cli.inspect import Inspect
from hotloop.cli.plot import Plot
from hotloop.cli.resuming import Saved, holds_run
from hotloop.cli.train import Train
from hotloop.errors import HotloopError, SettingError, warn
from hotloop.io.paths import user_path
from hotloop.settings import DefaultCount, DefaultNumber, alternatives, declarations, without_code
from hotloop.training.progress import say

_DESCRIPTION = "GPU-first reinforcement learning."
_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.OmitSubcommandPrefixes, tyro.conf.SuppressFixed)
_WITH_AN_ALGORITHM: dict[str, Any] = {"train": Train, "bench": Bench}


def main(argv: Sequence[str] | None = None) -> int:
    rank = int(os.environ.get("RANK", 0))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: None if rank else say(f"warning: {message}")
        try:
            args = _with_algorithm(list(sys.argv[1:] if argv is None else argv))
            _require_no_lost_flags(args)
            command = tyro.cli(_commands(), prog="hotloop", args=args, config=_STYLE, description=_DESCRIPTION)
            command = replace(command, **{k: user_path(v) for k, v in vars(command).items() if isinstance(v, Path)})
            return int(command.run(_typed(args)) if isinstance(command, Train | Eval) else command.run())
        except HotloopError as error:  # every rank says its own, which may be the only one to know the cause
            say("\n".join([f"error{f' on rank {rank}' * bool(rank)}: {error}", *getattr(error, "__notes__", [])]))
            return 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT


@functools.cache
def _commands() -> Any:
    def one_of(*commands: tuple[str, Any, str | None]) -> Any:
        named = (Annotated[kind, tyro.conf.subcommand(name, description=about)] for name, kind, about in commands)
        return functools.reduce(operator.or_, named)

    def for_each_algorithm(command: Any) -> Any:
        return one_of(*((name, command[_unchecked(kind)], kind.__doc__) for name, kind in ALGORITHMS.items()))

    return one_of(
        *((name, for_each_algorithm(command), command.__doc__) for name, command in _WITH_AN_ALGORITHM.items()),
        *((command.__name__.lower(), command, None) for command in (Eval, Plot, Inspect, Doctor)),
    )


def _unchecked(algorithm: type) -> type:
    """The flags alone may be only some of the settings, so they are checked later, with the rest.

    A setting that is a flag or else settings of its own, as hindsight is, is only the flag here.
    """
    hints = declarations(algorithm)
    flags: list[tuple[str, Any, Any]] = []
    for name, hint in hints.items():
        default = getattr(algorithm, name, None)
        if without_code(hint) is not hint:
            flags.append((name, without_code(hint), default))
        elif hint is not bool and bool in alternatives(hint):
            flags.append((name, bool, False))
        elif isinstance(default, DefaultCount | DefaultNumber):  # tyro's cache would confuse it with an equal number
            flags.append((name, hint, default.real))
    members = {"__post_init__": lambda _: None, "__doc__": algorithm.__doc__}
    return make_dataclass(algorithm.__name__, flags, bases=(algorithm,), namespace=members, frozen=True, kw_only=True)


def _typed(args: list[str]) -> set[str]:
    """The fields whose flags appear, even with their default values."""
    flags = (word[2:].partition("=")[0] for word in args if word.startswith("--"))
    return {name.replace("-", "_").removeprefix("no_") for name in flags}


def _require_no_lost_flags(args: list[str]) -> None:
    """A later flag replaces an earlier one, which suits scripts. With these, the user more likely wants both."""
    names = [word.partition("=")[0].replace("_", "-") for word in args if word.startswith("--")]
    if names.count("--dataset") > 1:
        raise SettingError("--dataset is given twice, and a run learns from one. Leave one out, or join them first.")
    for name in ("--config", "--metric", "--obs-keys", "--seeds"):
        if names.count(name) > 1:
            remedy = "Merge the files" if name == "--config" else "List all the values after one"
            warn(f"{name} is given twice, and only the last counts. {remedy}.")


def _with_algorithm(args: list[str]) -> list[str]:
    """A config file or a run's folder can name the algorithm instead of the command."""
    if not args or args[0] not in _WITH_AN_ALGORITHM or {*args[1:2]} <= {*ALGORITHMS, "-h", "--help"}:
        return args
    parser = argparse.ArgumentParser(f"hotloop {args[0]}", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=user_path)
    parser.add_argument("--run-dir", "--run_dir", type=user_path)
    parser.add_argument("--resume", action="store_true")
    found, _ = parser.parse_known_args(args[1:])
    saved = Saved(found.run_dir).config if found.resume and found.run_dir and holds_run(found.run_dir) else {}
    if name := saved.get("algorithm") or (found.config and read_config(found.config)["algorithm"]):
        return [args[0], name, *args[1:]]
    raise SettingError(
        f"{found.run_dir} holds no run to resume. " * bool(found.resume and found.run_dir)
        + f"Begin with one of {', '.join(ALGORITHMS)}, or give --config FILE, or --resume --run-dir FOLDER."
    )
