"""Config files, and the run.toml of a run, which has the same form."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import NoneType
from typing import Any, TypeAlias, get_args, get_origin

from hotloop.cli.algorithms import algorithm_class, algorithm_name, held_code, is_the_same
from hotloop.cli.options import Options
from hotloop.envs.literals import PYTHON_OBJECT, from_record, is_recordable, to_record, too_long
from hotloop.envs.wrapper_calls import WrapperCall
from hotloop.errors import SettingError, warn
from hotloop.io.descriptions import setting_from_json
from hotloop.io.own_settings import as_plain, default_of, is_plain, own_fields, setting_types
from hotloop.io.paths import user_path
from hotloop.io.run_folder import OWN_CODE
from hotloop.io.toml_files import read_toml
from hotloop.reports.text import printable
from hotloop.settings import (
    alternatives,
    declarations,
    fits,
    is_name,
    plain_type,
    require_valid,
    takes_code,
    unknown_name,
)

Config: TypeAlias = dict[str, Any]  # some of the options, the algorithm's name, and some of its "settings"

ARGUMENTS, WRAPPERS = ("env_kwargs", "eval_env_kwargs"), ("wrappers", "eval_wrappers")


def read_config(path: Path, algorithm: str | None = None) -> Config:
    """`algorithm` is the one that the command names, if it names one."""
    table = read_toml(path)
    with naming(path):
        return checked(table, algorithm)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's path before the message of any `SettingError` that is raised within this."""
    try:
        yield
    except SettingError as error:
        raise type(error)(f"{path}: {error}") from None


def algorithm_in(table: dict[str, Any]) -> str:
    """The name of the config's algorithm. Nothing is imported."""
    if "vary" in table:
        raise SettingError("A file with a [vary] table describes a sweep. Give it to hotloop sweep.")
    if table.get("algorithm") is None:
        raise SettingError('No algorithm is named. Add a line such as algorithm = "dqn", or name one in the command.')
    return algorithm_name(table["algorithm"])


def checked(table: dict[str, Any], algorithm: str | None) -> Config:
    """Known names only, each with a value of its type.

    This imports `algorithm`, or without one the table's, which the user must then have chosen. It imports nothing else.
    """
    options = {key: value for key, value in table.items() if key not in ("algorithm", "settings", "origin", "machine")}
    name, settings = algorithm_in(table | {"algorithm": algorithm} if algorithm else table), table.get("settings", {})
    if not is_the_same(name, table.get("algorithm", name)):
        own = printable(str(table["algorithm"]))
        raise SettingError(f"This is for {own:.80}, but the command says {name}. Leave the command's out.")
    if not isinstance(settings, dict):
        raise SettingError("settings must be a table. Begin it with the line [settings].")
    kind = algorithm_class(name)
    option_types, hints = declarations(Options), setting_types(kind)
    for key in options.keys() & hints.keys() - option_types.keys():
        raise SettingError(f"{key} is a setting of {name}. Move it below the line [settings].")
    for key in settings.keys() & option_types.keys() - hints.keys():
        raise SettingError(f"{key} is an option of the run. Move it above the line [settings].")
    for key in options.keys() - option_types.keys():
        raise unknown_name(key, [*option_types, *hints, "algorithm", "settings"], "A run")
    for key in settings.keys() - hints.keys():
        raise unknown_name(key, hints, kind.__name__)
    return {"algorithm": name, **_typed_options(options), "settings": _typed_settings(settings, kind)}


def saved_settings(saved: dict[str, Any], kind: type) -> dict[str, Any]:
    """Those in a manifest's entry for the algorithm, for its class `kind`, which the user may have edited since."""
    known = {name: value for name, value in saved["settings"].items() if name in setting_types(kind)}
    if dropped := [f"{name} = {value!r:.40}" for name, value in saved["settings"].items() if name not in known]:
        warn(f"The run had {', '.join(dropped)}, which {kind.__name__} no longer takes. It may not behave as it did.")
    return _typed_settings(known, kind)


def merged(*layers: Config) -> Config:
    """Each layer overrides those before it, setting by setting and argument by argument."""
    config: Config = {"settings": {}}
    for layer in layers:
        if "seed" in layer and layer.get("seeds"):
            raise SettingError("Both seed and seeds are given. Leave one out.")
        if "seed" in layer:
            config.pop("seeds", None)
        arguments = {name: config[name] | layer[name] for name in ARGUMENTS if config.get(name) and layer.get(name)}
        config |= layer | arguments | {"settings": config["settings"] | layer.get("settings", {})}
    return config


def _typed_options(options: dict[str, Any]) -> dict[str, Any]:
    typed = _typed(options, declarations(Options))
    for name in (name for name in ARGUMENTS if typed.get(name)):
        typed[name] = {key: _checked_argument(name, key, value) for key, value in options[name].items()}
    for name in (name for name in WRAPPERS if typed.get(name)):
        typed[name] = tuple(text if text == PYTHON_OBJECT else str(WrapperCall.parse(text)) for text in typed[name])
    return typed


def _checked_argument(table: str, name: str, value: Any) -> Any:
    """The argument in its canonical form, so that equal values compare equal."""
    if not name.isidentifier():
        raise SettingError(f"{name!r:.80} in {table} cannot be an argument's name. Write it as in Python.")
    if not is_recordable(from_record(value)):
        raise too_long(f"{table}.{name}")
    return value if value == PYTHON_OBJECT else to_record(from_record(value))


def _typed_settings(settings: dict[str, Any], kind: type) -> dict[str, Any]:
    """Where a record says that a setting was code, that stays, so that a flag may still replace it."""
    hints = setting_types(kind)
    values = {name: value for name, value in settings.items() if not _is_an_odd_default(kind, name, value)}
    for name, value in values.items():
        if takes_code(hints[name]) and value not in (None, "None"):
            raise held_code(name, hints[name])
    held = {name: value for name, value in values.items() if value == OWN_CODE}
    return _typed({name: value for name, value in values.items() if name not in held}, hints) | held


def _is_an_odd_default(kind: type, name: str, value: Any) -> bool:
    """A default of the user's own is recorded even if no file could give it, and is then left to their class."""
    if name not in own_fields(kind) or not is_plain(default := default_of(own_fields(kind)[name])):
        return False
    return as_plain(value) == as_plain(default) and not fits(as_plain(default), setting_types(kind)[name])


def _typed(values: dict[str, Any], hints: dict[str, Any]) -> dict[str, Any]:
    typed = {name: setting_from_json(_converted(value, hints[name]), hints[name]) for name, value in values.items()}
    for name, value in typed.items():
        require_valid(name, value, hints[name])
        kinds = [plain_type(kind) for kind in alternatives(hints[name])]
        if bool in kinds and type(value) in {int, float} - {*kinds}:  # which Python would take for a flag
            raise SettingError(f"{name} must be true or false, not {value}.")
    return typed


def _converted(value: Any, hint: Any) -> Any:
    """TOML's way of writing a value, in the type that is declared. Anything else is left for the check to name."""
    kinds = [plain_type(kind) for kind in alternatives(hint)]
    if value == "None" and NoneType in kinds:
        return None
    if isinstance(value, dict):
        return {name: None if part == "None" else part for name, part in value.items()}
    for kind in kinds:
        if isinstance(value, list) and get_origin(kind) is tuple:
            return [_converted(part, get_args(kind)[0]) for part in value]
    if type(value) is float and int in kinds and float not in kinds and value.is_integer():  # as in steps = 1e6
        return int(value)
    if type(value) is int and float in kinds and int not in kinds and abs(value) < 2**63:
        return float(value)
    return user_path(value) if Path in kinds and is_name(value) else value
