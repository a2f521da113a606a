"""Parsing the command line."""

import argparse
import functools
import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import fields, make_dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import tyro

from hotloop import docstrings
from hotloop.cli.algorithms import ALGORITHMS, CHOICES, is_an_algorithm, is_own
from hotloop.cli.bench import Bench
from hotloop.cli.config import algorithm_in, naming
from hotloop.cli.doctor import Doctor
from hotloop.cli.evaluate import Eval
from hotloop.cli.export import Export
from hotloop.cli.flags import settings_flags, typed_names
from hotloop.cli.inspect import Inspect
from hotloop.cli.options import flag
from hotloop.cli.plot import Plot
from hotloop.cli.reporting import exit_status_of
from hotloop.cli.resuming import holds_run, holds_sweep, trusted_algorithm
from hotloop.cli.sweep import Sweep, first_algorithm
from hotloop.cli.table import Table
from hotloop.cli.train import Train
from hotloop.cli.trust import UntrustedError
from hotloop.errors import SettingError, warn
from hotloop.io.paths import user_path
from hotloop.io.toml_files import read_toml
from hotloop.settings import NAMES_ELSEWHERE, any_of, fits
from hotloop.system.own_code import import_own, is_code_name
from hotloop.training.progress import say

_DESCRIPTION = "GPU-first reinforcement learning."
_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.OmitSubcommandPrefixes)
_WITH_AN_ALGORITHM: dict[str, Any] = {"train": Train, "sweep": Sweep, "bench": Bench}


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status_of(lambda: _run(list(sys.argv[1:] if argv is None else argv)))


def _run(args: list[str]) -> int:
    _require_no_lost_flags(args)
    try:
        if args and args[0] in _WITH_AN_ALGORITHM and not {*args[1:2]} <= {"-h", "--help"}:
            algorithm, rest = _split_off_algorithm(args[0], args[1:])
            kind, settings = _WITH_AN_ALGORITHM[args[0]], settings_flags(algorithm)
            _explain_foreign_flags(rest, settings)
            rest = _with_counts_written_out(rest, kind, settings)
            command = _parsed(kind[settings], f"hotloop {args[0]} {algorithm}", kind.__doc__, rest)
            return int(command.run(typed_names(rest, [field.name for field in fields(settings)])))
        command = _parsed(_commands(), "hotloop", _DESCRIPTION, args)
        return int(command.run(typed_names(args)) if isinstance(command, Eval) else command.run())
    except UntrustedError as error:
        raise error.with_command(args) from None


def _parsed(kind: Any, program: str, description: str, args: list[str]) -> Any:
    command = tyro.cli(kind, prog=program, args=args, config=_STYLE, description=description)
    return replace(command, **{k: user_path(v) for k, v in vars(command).items() if isinstance(v, Path)})


@functools.cache
def _commands() -> Any:
    """Those that take an algorithm are here only to be listed, since their flags depend on it."""

    def one_of(*commands: tuple[str, Any, str | None]) -> Any:
        return any_of(Annotated[kind, tyro.conf.subcommand(name, description=about)] for name, kind, about in commands)

    def algorithms() -> Any:
        about = {name: docstrings.description(kind) for name, kind in ALGORITHMS.items()}
        about["module:Class"] = "An algorithm of your own, from the working folder or an installed package."
        return one_of(*((name, make_dataclass(name, []), text) for name, text in about.items()))

    return one_of(
        *((name, algorithms(), command.__doc__) for name, command in _WITH_AN_ALGORITHM.items()),
        *((command.__name__.lower(), command, None) for command in (Eval, Export, Table, Plot, Inspect, Doctor)),
    )


def _explain_foreign_flags(args: list[str], settings: type) -> None:
    """The parser goes on to refuse them, but knows no remedy."""
    known = {field.name for field in fields(settings)}
    for name in sorted(typed_names(args) - known):
        if (ours := NAMES_ELSEWHERE.get(name, "")) in known:
            say(f"There is no flag {flag(name)}. Did you mean {flag(ours)}?")


def _with_counts_written_out(args: list[str], *owners: type) -> list[str]:
    """As in --steps 1e6, which the parser takes for no whole number."""
    hints = {flag(field.name): field.type for owner in owners for field in fields(owner)}
    words = list(args)
    for place, (name, word) in enumerate(itertools.pairwise(args), start=1):
        if name in hints and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", word):
            count = Fraction(word)
            if count.denominator == 1 and fits(int(count), hints[name]):
                words[place] = str(count)
    return words


def _require_no_lost_flags(args: list[str]) -> None:
    """A later flag replaces an earlier one, which suits scripts. With these, the user more likely wants both."""
    names = [word.partition("=")[0].replace("_", "-") for word in args if word.startswith("--")]
    if names.count("--dataset") > 1:
        raise SettingError("--dataset is given twice, and a run learns from one. Leave one out, or join them first.")
    for name in ("--config", "--metric", "--obs-keys", "--seeds", "--log-info"):
        if names.count(name) > 1:
            remedy = "Merge the files" if name == "--config" else "List all the values after one"
            warn(f"{name} is given twice, and only the last counts. {remedy}.")


def _split_off_algorithm(command: str, args: list[str]) -> tuple[str, list[str]]:
    """--vary, a config file or a run's folder can name it instead. A first word is then the environment."""
    first, *rest = args
    if first in ALGORITHMS:
        return first, rest
    parser = argparse.ArgumentParser(f"hotloop {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=user_path)
    parser.add_argument("--run-dir", "--run_dir", type=user_path)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--vary", action="append", nargs="*", default=[])
    parser.add_argument("--trust", action="extend", nargs="*", default=[])
    found, _ = parser.parse_known_args(args)
    resumed = found.run_dir if found.resume else None
    may_be_the_env = bool(found.config or found.vary or resumed) and all(word[:1] == "-" for word in rest[:1])
    if is_own(first) and not first.startswith("-") and (not may_be_the_env or _names_an_algorithm(first)):
        return first, rest
    if command == "sweep":
        name = first_algorithm(found.vary, found.config, resumed, found.trust)
    else:
        name = _algorithm_of_run(found.config, resumed, found.trust)
    if name:
        return name, args
    if resumed and (holds_sweep(resumed) or (command == "sweep" and holds_run(resumed))):
        what, command = ("a sweep", "sweep") if holds_sweep(resumed) else ("a run", "train")
        raise SettingError(f"{resumed} holds {what}. Carry on with hotloop {command} --resume.")
    if is_own(first) and not first.startswith("-"):
        return first, rest  # whose error says what is wrong with it
    dotted = ":".join(first.rsplit(".", 1))
    raise SettingError(
        f"{resumed} holds no run to resume. " * bool(resumed)
        + f"Begin with {CHOICES}, or give --config FILE, or --resume --run-dir FOLDER."
        + f" Did you mean {dotted}?" * is_code_name(dotted)
    )


def _names_an_algorithm(word: str) -> bool:
    module, _, name = word.partition(":")
    return is_code_name(word) and is_an_algorithm(getattr(import_own(module, SettingError), name, None))


def _algorithm_of_run(config: Path | None, resumed: Path | None, trusted: list[str]) -> str | None:
    table, is_saved = read_toml(config) if config else {}, resumed and holds_run(resumed)
    if config and ("algorithm" in table or not is_saved):
        with naming(config):
            return algorithm_in(table)
    return trusted_algorithm(resumed, trusted) if resumed and is_saved else None
