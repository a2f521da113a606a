"""Parsing the command line."""

import argparse
import functools
import operator
import sys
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
from hotloop.cli.reporting import exit_status_of
from hotloop.cli.resuming import Saved, holds_run, holds_sweep
from hotloop.cli.sweep import Sweep, first_algorithm
from hotloop.cli.table import Table
from hotloop.cli.train import Train
from hotloop.errors import SettingError, warn
from hotloop.io.paths import user_path
from hotloop.settings import DefaultCount, DefaultNumber, alternatives, declarations, without_code

_DESCRIPTION = "GPU-first reinforcement learning."
_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.OmitSubcommandPrefixes, tyro.conf.SuppressFixed)
_WITH_AN_ALGORITHM: dict[str, Any] = {"train": Train, "sweep": Sweep, "bench": Bench}


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status_of(lambda: _run(list(sys.argv[1:] if argv is None else argv)))


def _run(args: list[str]) -> int:
    args = _with_algorithm(args)
    _require_no_lost_flags(args)
    command = tyro.cli(_commands(), prog="hotloop", args=args, config=_STYLE, description=_DESCRIPTION)
    command = replace(command, **{k: user_path(v) for k, v in vars(command).items() if isinstance(v, Path)})
    return int(command.run(_typed(args)) if isinstance(command, Train | Eval) else command.run())


@functools.cache
def _commands() -> Any:
    def one_of(*commands: tuple[str, Any, str | None]) -> Any:
        named = (Annotated[kind, tyro.conf.subcommand(name, description=about)] for name, kind, about in commands)
        return functools.reduce(operator.or_, named)

    def for_each_algorithm(command: Any) -> Any:
        return one_of(*((name, command[_unchecked(kind)], kind.__doc__) for name, kind in ALGORITHMS.items()))

    return one_of(
        *((name, for_each_algorithm(command), command.__doc__) for name, command in _WITH_AN_ALGORITHM.items()),
        *((command.__name__.lower(), command, None) for command in (Eval, Table, Plot, Inspect, Doctor)),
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
    """A config file, a run's folder or --vary can name the algorithm instead of the command."""
    if not args or args[0] not in _WITH_AN_ALGORITHM or {*args[1:2]} <= {*ALGORITHMS, "-h", "--help"}:
        return args
    parser = argparse.ArgumentParser(f"hotloop {args[0]}", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=user_path)
    parser.add_argument("--run-dir", "--run_dir", type=user_path)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--vary", action="append", nargs="*", default=[])
    found, _ = parser.parse_known_args(args[1:])
    resumed = found.run_dir if found.resume else None
    if args[0] == "sweep":
        name = first_algorithm(found.vary, found.config, resumed)
    else:
        saved = Saved(resumed).config if resumed and holds_run(resumed) else {}
        name = saved.get("algorithm") or (found.config and read_config(found.config)["algorithm"])
    if name:
        return [args[0], name, *args[1:]]
    if resumed and (holds_sweep(resumed) or (args[0] == "sweep" and holds_run(resumed))):
        what, command = ("a sweep", "sweep") if holds_sweep(resumed) else ("a run", "train")
        raise SettingError(f"{resumed} holds {what}. Carry on with hotloop {command} --resume.")
    raise SettingError(
        f"{resumed} holds no run to resume. " * bool(resumed)
        + f"Begin with one of {', '.join(ALGORITHMS)}, or give --config FILE, or --resume --run-dir FOLDER."
    )
