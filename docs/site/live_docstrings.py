"""Gives the site the docstrings that `help()` shows. The source alone lacks inherited ones, and the settings' lists."""

import inspect
import pkgutil
from typing import Any

import griffe

# tests/promises/test_help.py compares the arguments, also of named tuples, which griffe cannot.
OPTIONS = {"warn_unknown_params": False, "warn_missing_types": False}


class LiveDocstrings(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        self._replace_docstring(cls)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.docstring is None and func.parent is not None and func.parent.is_class and func.name != "__init__":
            self._replace_docstring(func)

    def _replace_docstring(self, parsed: griffe.Object) -> None:
        try:
            text = inspect.getdoc(pkgutil.resolve_name(parsed.path))
        except (ImportError, AttributeError):  # a module that needs an optional package has nothing public
            return
        if text:
            parsed.docstring = griffe.Docstring(text, parent=parsed, parser="google", parser_options=OPTIONS)
