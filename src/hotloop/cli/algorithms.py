"""From an algorithm's name to its class, and from plain settings to the algorithm.

A name is a built-in one's, or `module:Class`. Only `algorithm_class` imports, and only what the user has named may
be given to it.
"""

import dataclasses
import inspect
import re
from typing import Any

from hotloop.agents import BUILT_IN
from hotloop.contract import declared
from hotloop.errors import HotloopError, SettingError, warn
from hotloop.io.descriptions import own_objects, setting_from_json
from hotloop.io.own_settings import as_declared, default_of, own_fields, setting_types
from hotloop.io.run_folder import OWN_CODE
from hotloop.settings import require_valid, takes_code
from hotloop.system.own_code import account_of, find_own

ALGORITHMS = {name.lower(): algorithm for name, algorithm in BUILT_IN.items()}
CHOICES = f"one of {', '.join(ALGORITHMS)}, or your own class as module:Class"


def algorithm_name(name: Any) -> str:
    """The canonical name: lower case for a built-in algorithm, and `module:Class` as it is."""
    if isinstance(name, str) and (is_own(name) or name.lower() in ALGORITHMS):
        return name if is_own(name) else name.lower()
    raise SettingError(f"algorithm must be {CHOICES}, not {name!r:.80}.")


def is_own(name: str) -> bool:
    return ":" in name


def is_the_same(named: str, recorded: Any) -> bool:
    """A user's class may have moved, and a script records only the name of its class."""
    if not isinstance(recorded, str) or recorded.lower() in ALGORITHMS or not is_own(named):
        return isinstance(recorded, str) and recorded.lower() == named
    return short_name(named) == short_name(recorded)


def short_name(name: str) -> str:
    return re.split("[:-]", name)[-1].lower()


def is_an_algorithm(thing: Any) -> bool:
    return hasattr(thing, "build") and hasattr(thing, "controller")


def algorithm_class(name: str) -> Any:
    if not is_own(name):
        return ALGORITHMS[name]
    kind = find_own(name, SettingError)
    if not isinstance(kind, type):
        raise SettingError(
            f"{name} is a {type(kind).__name__}, not a class. Name the class of the settings, and give it the "
            "defaults that you want."
        )
    if not is_an_algorithm(kind):
        raise SettingError(
            f"{name} is no algorithm, since it lacks controller(spec) or build(spec, run). Name the class of the "
            "settings, which has both, and after it the environment."
        )
    return kind


def built(kind: Any, settings: dict[str, Any], preset: str | None = None) -> Any:
    """The algorithm with these plain `settings`."""
    hints, presets = setting_types(kind), declared(kind, "presets")
    if (preset := preset and preset.replace("-", "_")) not in (None, *presets):
        remedy = f"Choose {' or '.join(presets)}" if presets else "Leave it out"
        raise SettingError(f"{kind.__name__} has no preset {preset!r}. {remedy}.")
    for name in (name for name, value in settings.items() if value == OWN_CODE):
        raise held_code(name, hints[name])
    settings = {name: setting_from_json(value, hints[name]) for name, value in settings.items()}
    if kind in ALGORITHMS.values():
        return (getattr(kind, preset) if preset else kind)(**settings)
    for name, field in own_fields(kind).items():
        if name in settings:
            require_valid(name, settings[name], hints[name])
        elif not preset and default_of(field) is dataclasses.MISSING:
            remedy = "Give it one, since no flag can give its type" if takes_code(hints[name]) else "Give it as a flag"
            raise SettingError(f"{name} has no default in {kind.__name__}. {remedy}.")
    _warn_of_unread_fields(kind)
    try:
        values = {name: as_declared(kind, name, value) for name, value in settings.items()}
        algorithm = (getattr(kind, preset) if preset else kind)(**values)
    except HotloopError:
        raise
    except Exception as error:  # it is the user's code
        raise SettingError(f"Building {kind.__name__} fails with {account_of(error)}") from error
    for name in own_objects(algorithm) if preset else ():
        raise SettingError(f"The preset sets {name}, which no record can hold. Make it the default of a subclass.")
    return algorithm


def held_code(name: str, hint: Any) -> SettingError:
    otherwise = "" if takes_code(hint) else ", or give a value as its flag"
    return SettingError(
        f"This run's {name} was code of your own, which a file cannot hold. Start it from Python{otherwise}."
    )


def _warn_of_unread_fields(kind: type) -> None:
    """Without the decorator they are mere attributes, and the constructor still sets those of its base."""
    if "__dataclass_fields__" in vars(kind) or "__init__" in vars(kind):
        return
    if names := [name for name, hint in inspect.get_annotations(kind).items() if "ClassVar" not in str(hint)]:
        warn(
            f"{kind.__name__} declares {', '.join(names)}, but is no dataclass itself, so those are not its "
            "settings. Put @dataclass(frozen=True) above it."
        )
