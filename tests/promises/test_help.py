"""`help()` explains every public name and each of its arguments. The site is made from the same docstrings."""

import functools
import importlib
import inspect
import pydoc
import re
import runpy
from pathlib import Path

import pytest

import hotloop as hl

API = runpy.run_path(str(Path(__file__).with_name("public_api.py")))


def public_callables():
    for full_name in dict.fromkeys(API["documented"]()):
        module, _, path = full_name.partition(":")
        name, _, member = path.partition(".")
        found = getattr(importlib.import_module(module), name)
        found = getattr(found, member, None) if member else found
        if inspect.isclass(found) or (inspect.isroutine(found) and not isinstance(found, functools.cached_property)):
            yield pytest.param(found, id=full_name)


def arguments_of(thing):
    """Without the catch-alls of a constructor that hotloop did not write."""
    if inspect.isclass(thing) and not hasattr(thing, "_fields"):
        constructor = thing.__init__
        if not getattr(constructor, "__module__", "").startswith("hotloop") or "_no_init" in constructor.__name__:
            return set()
    return set(inspect.signature(thing).parameters) - {"self", "cls"}


def explained_in(thing):
    """The names under `Args:` that have at least two words beside them."""
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", inspect.getdoc(thing) or "", re.M)
    return set(re.findall(r"^ {4}\*{0,2}(\w+): \S+ \S", section[1], re.M)) if section else set()


@pytest.mark.parametrize("thing", list(public_callables()))
def test_a_public_name_explains_itself_and_exactly_its_arguments(thing):
    assert inspect.getdoc(thing)
    assert explained_in(thing) == arguments_of(thing)


def test_an_argument_that_is_only_mentioned_is_not_explained():
    def scale(x, factor, offset):
        """Multiply by `factor`.

        Args:
            x: A tensor.
            offset:
        """

    assert arguments_of(scale) - explained_in(scale) == {"factor", "offset"}


def test_help_shows_the_settings_meanings():
    assert "gamma: The discount per step." in pydoc.plain(pydoc.render_doc(hl.DQN))
