"""Config files, and the records of runs, which have the same form."""

import tomllib
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints

from hotloop.cli.options import Options
from hotloop.errors import SettingError
from hotloop.runtime.settings import require_choice, unknown_name
from hotloop.training.records import BUILT_IN

Config: TypeAlias = dict[str, Any]  # some of the options, the algorithm's name, and some of its "settings"

ALGORITHMS = {name.lower(): algorithm for name, algorithm in BUILT_IN.items()}
MAX_BYTES = 32 * 1024
MAX_LINE = 2_000  # a dotted key takes the parser a time that grows with the square of its length
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name", Path: "a path"}


def read_config(path: Path, algorithm: str | None = None) -> Config:
    """`algorithm` is the one that the command names, if it names one."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES or any(len(line) > MAX_LINE for line in data.split(b"\n")):
            raise SettingError(f"A config file may have {MAX_BYTES:,} bytes, and {MAX_LINE:,} on a line. Shorten it.")
        return checked(tomllib.loads(data.decode("utf-8-sig")), algorithm)
    except SettingError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}. Give a TOML file.") from None
    except UnicodeError:
        raise SettingError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        remedy = "Put a path with backslashes in single quotes." if b"\\" in data else "Correct that line."
        raise SettingError(f"{path} is not TOML: {error}. {remedy}") from None


def checked(table: dict[str, Any], algorithm: str | None) -> Config:
    """Known names only, each with a value of its type."""
    options = {key: value for key, value in table.items() if key not in ("algorithm", "settings", "machine")}
    name, settings = table.get("algorithm", algorithm), table.get("settings", {})
    if name is None:
        raise SettingError('No algorithm is named. Add a line such as algorithm = "dqn", or name one in the command.')
    require_choice(tuple(ALGORITHMS), algorithm=(name := name.lower() if isinstance(name, str) else name))
    if algorithm not in (None, name):
        raise SettingError(f"This is for {name}, but the command says {algorithm}. Leave the command's out.")
    if not isinstance(settings, dict):
        raise SettingError("settings must be a table. Begin it with the line [settings].")
    if settings.get("encoder") not in (None, "None"):
        raise SettingError("This run had an encoder of your own, which a file cannot hold. Start it from Python.")
    settings = {key: value for key, value in settings.items() if key != "encoder"}
    option_types, setting_types = _types(Options), _types(ALGORITHMS[name])
    for key in options.keys() & setting_types.keys():
        raise SettingError(f"{key} is a setting of {name}. Move it below the line [settings].")
    for key in settings.keys() & option_types.keys():
        raise SettingError(f"{key} is an option of the run. Move it above the line [settings].")
    for key in options.keys() - option_types.keys():
        raise unknown_name(key, [*option_types, *setting_types, "algorithm", "settings"], "A run")
    for key in settings.keys() - setting_types.keys():
        raise unknown_name(key, setting_types, ALGORITHMS[name].__name__)
    return {"algorithm": name, **_typed(options, option_types), "settings": _typed(settings, setting_types)}


def merged(*layers: Config) -> Config:
    """Each layer overrides those before it."""
    config: Config = {"settings": {}}
    for layer in layers:
        if "seed" in layer and layer.get("seeds"):
            raise SettingError("Both seed and seeds are given. Leave one out.")
        if "seed" in layer:
            config.pop("seeds", None)
        config |= layer | {"settings": config["settings"] | layer.get("settings", {})}
    return config


def _types(owner: type) -> dict[str, Any]:
    hints = get_type_hints(owner)
    return {field.name: hints[field.name] for field in fields(owner) if field.name != "encoder"}


def _typed(values: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    typed = {}
    for name, value in values.items():
        hint = types[name]
        kind, *rest = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        try:
            typed[name] = None if NoneType in rest and value in (None, "None") else _converted(value, kind)
        except (TypeError, OverflowError):
            raise SettingError(f"{name} must be {_described(kind)}, not {value!r:.80}.") from None
    return typed


def _converted(value: Any, kind: Any) -> Any:
    if get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_converted(part, get_args(kind)[0]) for part in value)
    if kind is int and type(value) is float and value.is_integer():  # as in steps = 1e6
        value = int(value)
    if (type(value) is int and abs(value) >= 2**63) or (type(value) is str and (not value or "\0" in value)):
        raise TypeError
    if type(value) is kind or (type(value), kind) in ((int, float), (str, Path)):
        return kind(value)
    if get_origin(kind) is Literal and value in get_args(kind):
        return value
    raise TypeError


def _described(kind: Any) -> str:
    if get_origin(kind) is tuple:
        return f"a list, each item {_described(get_args(kind)[0])}"
    return _WORDS.get(kind) or f"one of {get_args(kind)}"
