"""Importing what a user names as `module:name`, from the installed packages or else from the working folder."""

import difflib
import importlib
import importlib.util
import linecache
import pkgutil
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from hotloop.errors import HotloopError

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1]), "<frozen")
_added_folders: set[str] = set()


def is_code_name(text: object) -> bool:
    """Whether it has the form `module:name`. An id such as `module:Reach-v0` does not."""
    if not isinstance(text, str):
        return False
    module, _, name = text.partition(":")
    return _is_module_name(module) and name.isidentifier()


def code_name_of(thing: Any) -> str | None:
    """The `module:name` of a class or a function, if another program can import it.

    A script's own have none, since importing a script may run all of it again.
    """
    module, name = getattr(thing, "__module__", "__main__"), getattr(thing, "__qualname__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is thing
    return f"{module}:{name}" if is_importable else None


def import_own(name: str, error_type: type[HotloopError]) -> ModuleType:
    """The module `name`. Whatever goes wrong is raised as an `error_type` that says where."""
    if not _is_module_name(name):
        dotted = name.removesuffix(".py").removeprefix("./").replace("/", ".").replace("\\", ".")
        remedy = f"Write {dotted}" if _is_module_name(dotted) else "Run this in its folder, and write it as for import"
        raise error_type(f"{name!r} is not a module's name. {remedy}.")
    if name not in sys.modules:
        _reach_working_folder(name.partition(".")[0])
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # it is the user's code
        if isinstance(error, ModuleNotFoundError) and error.name and f"{name}.".startswith(f"{error.name}."):
            raise error_type(_about_missing_module(error.name)) from None
        if isinstance(error, SystemExit):
            remedy = "Put what it does as a script below if __name__ == '__main__'."
            raise error_type(f"Importing {name} ends the program. {remedy}{_their_line(error)}") from error
        raise error_type(f"Importing {name} fails with {account_of(error)}") from error


def find_own(name: str, error_type: type[HotloopError]) -> Any:
    """What `module:name` stands for."""
    module_name, _, member = name.rpartition(":")
    module = import_own(module_name, error_type)
    if not hasattr(module, member):
        raise error_type(about_missing_member(module, member, "class or function"))
    return getattr(module, member)


def original_path() -> list[str]:
    """`sys.path` without the working folder that was added to it, from which a new Python would run sitecustomize."""
    return [folder for folder in sys.path if folder not in _added_folders]


def about_missing_member(module: ModuleType, name: str, what: str, others: Iterable[str] = ()) -> str:
    """`others` are more names that may have been meant."""
    place = getattr(module, "__file__", None) or ", ".join(getattr(module, "__path__", ["Python itself"]))
    members = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    remedy = _about_hidden_file(module) or suggestion(name, [*members, *others]) or "Check the name."
    return f"The module {module.__name__}, from {place}, has no {what} {name!r}. {remedy}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that offers the nearest name, or nothing."""
    by_lower_case = {other.lower(): other for other in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, 1)
    return f"Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def account_of(error: BaseException) -> str:
    """An error of the user's code in a sentence, and below that the line of theirs that it came from."""
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {message:.500}".rstrip(":. ") + f".{_their_line(error)}"


def _their_line(error: BaseException) -> str:
    places = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno or 0))
    for file, number in reversed(places):
        if not file.startswith(_LIBRARIES) and (line := linecache.getline(file, number).strip()):
            return f'\n  File "{file}", line {number}\n    {line}'
    return ""


def _is_module_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split(".")) and not name.endswith(".py")


def _reach_working_folder(package: str) -> None:
    """The folder goes last, so that no file in it can take a library's place, and only if it has what is asked for.

    It stays, since the user's code may import its neighbours at any time.
    """
    importlib.invalidate_caches()  # the file may be new
    with suppress(FileNotFoundError):  # the folder may be gone
        folder = str(Path.cwd())
        installed = None if package in sys.modules else importlib.util.find_spec(package)
        is_installed = package in sys.modules or (installed is not None and installed.origin is not None)
        if not is_installed and folder not in sys.path and PathFinder.find_spec(package, [folder]):
            sys.path.append(folder)
            _added_folders.add(folder)


def _about_missing_module(name: str) -> str:
    parent, _, last = name.rpartition(".")
    if parent:
        package = sys.modules[parent]
        inside = [module.name for module in pkgutil.iter_modules(getattr(package, "__path__", []))]
        return about_missing_member(package, last, "module", inside)
    known = [module.name for module in pkgutil.iter_modules([str(Path.cwd()), *sys.path])]
    remedy = suggestion(name, known) or "Run this in the folder that holds it, or install it."
    return (
        f"There is no module {name!r} in the working folder, {Path.cwd()}, or among the packages of "
        f"{sys.executable}. {remedy}"
    )


def _about_hidden_file(module: ModuleType) -> str:
    package = sys.modules[module.__name__.partition(".")[0]]
    own = PathFinder.find_spec(package.__name__, [str(Path.cwd())])
    if own is None or own.origin in (None, getattr(package, "__file__", None)):
        return ""
    return f"It hides {own.origin}, since the working folder is searched last. Rename that."
