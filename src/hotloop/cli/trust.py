"""Code runs only if the user names it: in the command, or in a file that they give as --config.

A record that is merely found in a folder may ask for code too. The user then names that again, or after --trust.
"""

import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from tyro.conf import UseAppendAction, arg

from hotloop.envs.setups import is_own_wrapper, names_a_file
from hotloop.errors import CheckpointError
from hotloop.io.descriptions import names_code
from hotloop.reports.text import printable, value_text

Trust: TypeAlias = Annotated[
    tuple[tuple[str, ...], ...],
    UseAppendAction,
    arg(
        metavar="NAME [NAME ...]",
        help="Code that the saved run names, such as my_agents:TD3, and that may run. An error lists what is needed.",
        help_behavior_hint="",
    ),
]


class UntrustedError(CheckpointError):
    def __init__(self, folder: Path, names: list[str]) -> None:
        self.names = names
        self.fact = printable(f"The record in {folder} asks for what the command does not name: {', '.join(names)}.")
        super().__init__(f"{self.fact} If you trust that, name it after --trust.")

    def with_command(self, args: Iterable[str]) -> CheckpointError:
        """`args` are those of the command that was refused."""
        if any(name.startswith("-") or not name.isprintable() for name in self.names):  # it would not stay a name
            return CheckpointError(f"{self.fact} Not all of these can be names. Read its files before you use it.")
        return CheckpointError(f"{self.fact} If you trust that, run: {command_line(args, self.names)}")


def code_named_in(table: Mapping[str, Any], axes: Mapping[str, list[Any]] | None = None) -> list[str]:
    """Of a config and what a sweep varies. They need not have been checked, and nothing is imported."""
    entries = [*table.items(), *((name, value) for name, values in (axes or {}).items() for value in values)]
    return list(dict.fromkeys(name for key, value in entries for name in _code_in(key, value)))


def require_trusted(folder: Path, found: Iterable[str], named: Collection[str]) -> None:
    named = set(named)

    def is_named(name: str) -> bool:
        """The bare name of a wrapper stands for it with any arguments."""
        return name in named or (name.partition("(")[0] in named and is_own_wrapper(name))

    if untrusted := [name for name in dict.fromkeys(found) if not is_named(name)]:
        raise UntrustedError(folder, untrusted)


def command_line(args: Iterable[str], trusted: Collection[str] = ()) -> str:
    """For the user to paste. It starts as many ranks as this one has, if they are all on this machine."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
    launcher = ["torchrun", "--nproc-per-node", ranks, "--no-python"] * (os.environ.get("WORLD_SIZE") == ranks != "1")
    return shlex.join([*launcher, "hotloop", *args, *["--trust", *trusted] * bool(trusted)])


def _code_in(name: str, value: Any) -> Iterator[str]:
    key, dot, entry = name.removeprefix("eval_").partition(".")
    value = {entry: value} if dot else value
    if key in ("algorithm", "env") and isinstance(value, str) and names_code(value):
        yield value
    elif key == "wrappers" and isinstance(value, list | tuple):
        yield from (wrapper for wrapper in value if isinstance(wrapper, str) and is_own_wrapper(wrapper))
    elif key == "env_kwargs" and isinstance(value, dict):
        yield from (f"{argument}={value_text(x)}" for argument, x in value.items() if names_a_file(x))
