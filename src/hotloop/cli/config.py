"""Config files, and the run.toml of a run, which has the same form."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import NoneType
from typing import Any, TypeAlias, get_args, get_origin

from hotloop.agents import BUILT_IN
from hotloop.cli.options import Options
from hotloop.errors import SettingError
from hotloop.io.descriptions import setting_from_json
from hotloop.io.paths import user_path
from hotloop.io.run_folder import OWN_CODE
from hotloop.io.toml_files import read_toml
from hotloop.settings import (
    alternatives,
    declarations,
    is_name,
    plain_type,
    require_choice,
    require_valid,
    takes_code,
    unknown_name,
)

Config: TypeAlias = dict[str, Any]  # some of the options, the algorithm's name, and some of its "settings"

ALGORITHMS = {name.lower(): algorithm for name, algorithm in BUILT_IN.items()}


def read_config(path: Path, algorithm: str | None = None) -> Config:
    """`algorithm` is the one that the command names, if it names one."""
    table = read_toml(path)
    with naming(path):
        return checked(table, algorithm)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error within this is one of that file's."""
    try:
        yield
    except SettingError as error:
        raise type(error)(f"{path}: {error}") from None


def checked(table: dict[str, Any], algorithm: str | None) -> Config:
    """Known names only, each with a value of its type."""
    options = {key: value for key, value in table.items() if key not in ("algorithm", "settings", "origin", "machine")}
    name, settings = table.get("algorithm", algorithm), table.get("settings", {})
    if "vary" in table:
        raise SettingError("A file with a [vary] table describes a sweep. Give it to hotloop sweep.")
    if name is None:
        raise SettingError('No algorithm is named. Add a line such as algorithm = "dqn", or name one in the command.')
    require_choice(tuple(ALGORITHMS), algorithm=(name := name.lower() if isinstance(name, str) else name))
    if algorithm not in (None, name):
        raise SettingError(f"This is for {name}, but the command says {algorithm}. Leave the command's out.")
    if not isinstance(settings, dict):
        raise SettingError("settings must be a table. Begin it with the line [settings].")
    option_types, setting_types = declarations(Options), declarations(ALGORITHMS[name])
    for key in settings.keys() & setting_types.keys():
        if settings[key] == OWN_CODE or (takes_code(setting_types[key]) and settings[key] not in (None, "None")):
            raise SettingError(
                f"This run's {key} was code of your own, which a file cannot hold. Start it from Python."
            )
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


def _typed(values: dict[str, Any], hints: dict[str, Any]) -> dict[str, Any]:
    typed = {name: setting_from_json(_converted(value, hints[name]), hints[name]) for name, value in values.items()}
    for name, value in typed.items():
        require_valid(name, value, hints[name])
        if bool in alternatives(hints[name]) and type(value) in (int, float):  # which Python would take for a flag
            raise SettingError(f"{name} must be true or false, not {value}.")
    return typed


def _converted(value: Any, hint: Any) -> Any:
    """TOML's way of writing a value, in the type that is declared. Anything else is left for the check to name."""
    kinds = [plain_type(kind) for kind in alternatives(hint)]
    if value == "None" and NoneType in kinds:
        return None
    if isinstance(value, dict):
        return {name: None if part == "None" else part for name, part in value.items()}
    if isinstance(value, list) and get_origin(kinds[0]) is tuple:
        return [_converted(part, get_args(kinds[0])[0]) for part in value]
    if type(value) is float and int in kinds and value.is_integer():  # as in steps = 1e6
        return int(value)
    if type(value) is int and float in kinds and abs(value) < 2**63:
        return float(value)
    return user_path(value) if Path in kinds and is_name(value) else value
