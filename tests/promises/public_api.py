"""The public names and flags, one on each line. Run this to add the new ones to public_api.txt."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import re
from pathlib import Path

from hotloop import cli

PINNED = Path(__file__).with_suffix(".txt")
PAGE = Path(__file__).parents[2] / "docs" / "api.md"
COMMANDS = [
    "sweep dqn",
    "table",
    "export",
    "train dqn",
    "train ppo",
    "train sac",
    "train fmq",
    "train mpc",
    "bench dqn",
    "eval",
    "plot",
    "inspect",
    "doctor",
]


def documented():
    """Each name on the API page, in full."""
    for module, body in re.findall(r"^## `(hotloop[\w.]*)`\n(.*?)(?=^## |\Z)", PAGE.read_text("utf-8"), re.M | re.S):
        for row in re.findall(r"^\| (`.*?) \|(.*)\|.*\|$", body, re.M):
            names, members = (re.findall(r"`(\w+)`", cell) for cell in row)
            yield from (f"{module}:{name}" for name in names)
            yield from (f"{module}:{name}.{member}" for name in names for member in members)


def promises_of(full_name):
    """A line for the name, and one for each argument: its position, or that it is a keyword, and its default."""
    module, _, path = full_name.partition(":")
    name, _, member = path.partition(".")
    found = getattr(importlib.import_module(module), name)
    yield full_name
    if member and not hasattr(found, member):
        fields = [field.name for field in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
        source = "".join(inspect.getsource(cls) for cls in found.__mro__ if cls.__module__.startswith("hotloop"))
        assert member in fields or re.search(rf"self\.{member}\b|^    {member}:", source, re.M), full_name
        return
    found = getattr(found, member) if member else found
    if isinstance(found, functools.cached_property):
        return
    if (inspect.isroutine(found) or inspect.isclass(found)) and not module.endswith("errors") and "Hotloop" not in name:
        for position, argument in enumerate(inspect.signature(found).parameters.values()):
            place = "keyword" if argument.kind in (argument.KEYWORD_ONLY, argument.VAR_KEYWORD) else position
            default = getattr(argument.default, "__name__", repr(argument.default)).replace("_empty", "required")
            yield f"{full_name}({argument.name}) {place}, {default}"


def flags_of(command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        cli.main([*command.split(), "--help"])
    for line in re.findall(r"^[│|]? {0,2}(--.*)", text.getvalue(), re.M):
        yield from (f"hotloop {command} {flag}" for flag in re.findall(r"(?:^|, )(--\w[\w-]*)", line))


def promises():
    names = (line for name in documented() for line in promises_of(name))
    return {*names, *(line for command in COMMANDS for line in flags_of(command))}


if __name__ == "__main__":
    PINNED.touch()
    PINNED.write_text("\n".join(sorted({*PINNED.read_text().splitlines(), *promises()})) + "\n")
