"""Pointing at the line of a user's code that an error is about."""

import contextlib
import inspect
import linecache
import re
import sys
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))


def current_line() -> str:
    """The innermost running line outside torch and hotloop, below the call that is being captured."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name == "__call__" and hasattr(frame.f_locals.get("self"), "warm_calls"):
            return ""
        frame = frame.f_back
    return "" if frame is None else _quote(frame.f_code.co_filename, frame.f_lineno)


def line_that_sets(owner: type, attribute: str) -> str:
    """The last line of a user's class that assigns to an attribute, which is seldom the constructor's."""
    assignment = re.compile(rf"self\.{re.escape(attribute)}\b[\w.\[\], ]*[-+*/|&]?=(?!=)")
    for cls in owner.__mro__:
        functions = [x for x in vars(cls).values() if inspect.isfunction(x)]
        for function in reversed(functions):
            code = inspect.unwrap(function).__code__
            with contextlib.suppress(OSError):  # code typed at a prompt has no source
                lines, start = inspect.getsourcelines(code)
                found = [start + i for i, line in enumerate(lines) if assignment.search(line)]
                if found and not code.co_filename.startswith(_LIBRARIES):
                    return _quote(code.co_filename, found[-1])
    return ""


def _quote(file: str, number: int) -> str:
    return f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'
