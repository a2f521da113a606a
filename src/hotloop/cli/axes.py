"""What a sweep varies: from the words of --vary to values, and from those to a run's config."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args, get_origin

from hotloop.cli.algorithms import algorithm_class
from hotloop.cli.config import ARGUMENTS, WRAPPERS, checked
from hotloop.cli.options import Options, label_of_setting
from hotloop.cli.resuming import PATHS
from hotloop.envs.literals import typed_value
from hotloop.envs.wrapper_calls import split_wrappers
from hotloop.errors import SettingError
from hotloop.io.own_settings import setting_types
from hotloop.io.toml_files import Table, dotted_items
from hotloop.reports.grid import Axes, Combination, combination_folder
from hotloop.reports.text import value_text
from hotloop.settings import Checked, alternatives, declarations, plain_type, unknown_name

_HOW = "Write a name and then its values, as in --vary lr 1e-3 3e-4, or --vary hidden 64,64 256,256."


def typed_axes(flags: Sequence[Sequence[str]], algorithm: str) -> Axes:
    """Parse the words after each --vary into a name and its values."""
    hints = _hints(algorithm)
    axes: Axes = {}
    for words in flags:
        if len(words) < 2 or "=" in words[0]:
            raise SettingError(f"--vary {' '.join(words):.80} gives no values. {_HOW}")
        name = _label(words[0].replace("-", "_"))
        if name in axes:
            raise SettingError(f"--vary {name} is given twice. List all its values after one.")
        if name in ARGUMENTS:
            raise SettingError(f"Vary one argument at a time, as in --vary {words[0]}.g 1.6 3.7.")
        if name.partition(".")[0] in ARGUMENTS:
            axes[name] = [typed_value(name, word) for word in words[1:]]
        elif name in WRAPPERS:
            axes[name] = [_wrappers(name, word) for word in words[1:]]
        else:
            axes[name] = [_value(word, hints.get(name)) for word in words[1:]]
    return axes


def checked_axes(axes: Axes, algorithm: str) -> Axes:
    """Check the axes, and give each value as a record holds it, so that 1e3 and 1000 are one."""
    axes = {_label(name): values for name, values in axes.items()}
    for name in axes.keys() & {"seed", "seeds"}:
        raise SettingError(f"{name} is not for --vary. Give the seeds as --seeds 0 1 2.")
    for name in axes.keys() & {"run_dir", "resume", "config", "trust", "jobs"}:
        raise SettingError(f"{name} is the same for a whole sweep. Take it out of --vary.")
    known = ["algorithm", *_hints(algorithm)]
    for name in axes:
        key, dot, _ = _split(name)
        if key not in known:
            raise unknown_name(key, known, f"A run of {algorithm}")
        if dot and key in axes:
            raise SettingError(f"Both {key} and {name} vary, and the one would replace the other. Leave one out.")
    axes = {name: [_checked_value(name, value, algorithm) for value in values] for name, values in axes.items()}
    for name, values in axes.items():
        require_distinct(name, values)
    return axes


def require_distinct(name: str, values: Sequence[Any]) -> None:
    """Some file systems take two names for one if they differ only in their capitals."""
    seen: set[str] = set()
    for value in values:
        if (folder := combination_folder({name: value}).lower()) in seen:
            remedy = " Write a list with commas, as in 64,64." if isinstance(value, list) else ""
            raise SettingError(f"The values of {name} hold {value_text(value)!r:.80} twice. Leave one out.{remedy}")
        seen.add(folder)


def with_values(shared: Table, combination: Combination) -> Table:
    """`shared`, with each value in its place. A name such as hindsight.share is an entry of a table."""
    config = shared | {"settings": dict(shared.get("settings", {}))}
    for name, value in combination.items():
        label, dot, entry = _split(name)
        owner, key = _place(config, label)
        if dot:
            value = (owner[key] if isinstance(owner.get(key), dict) else {}) | {entry: value}
        owner[key] = value
    return config


def labelled_items(config: Table) -> Iterator[tuple[str, Any]]:
    """Its values under the names that --vary has for them."""
    return ((_label(name), value) for name, value in dotted_items(config))


def plain(value: Any, name: str = "") -> Any:
    """A config or one of its values as TOML holds it. A file is named in full, so that any working folder will do."""
    if isinstance(value, Checked):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(part, f"{name}.{key}" if name else key) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [plain(part, f"{name}[]") for part in value]
    if name in PATHS and isinstance(value, str | Path):
        with suppress(OSError):
            value = Path(value).absolute() if Path(value).exists() else value
    return str(value) if value is None or isinstance(value, Path) else value


def _hints(algorithm: str) -> dict[str, Any]:
    settings = setting_types(algorithm_class(algorithm))
    return declarations(Options) | {label_of_setting(name): hint for name, hint in settings.items()}


def _label(name: str) -> str:
    """`settings.` stays before a name only if an option has it too."""
    if not name.startswith("settings."):
        return name
    key, dot, entry = name.removeprefix("settings.").partition(".")
    return label_of_setting(key) + dot + entry


def _split(name: str) -> tuple[str, str, str]:
    """Into an option's or a setting's label, a dot, and the entry of its table."""
    key, dot, entry = name.removeprefix("settings.").partition(".")
    return "settings." * name.startswith("settings.") + key, dot, entry


def _place(config: Table, label: str) -> tuple[Table, str]:
    """The table that holds an option or a setting, and its key there."""
    is_an_option = label == "algorithm" or label in declarations(Options)
    return (config, label) if is_an_option else (config["settings"], label.removeprefix("settings."))


def _checked_value(name: str, value: Any, algorithm: str) -> Any:
    try:
        config = checked(with_values({"algorithm": algorithm}, {name: value}), None)
    except SettingError as error:
        has_several = re.search(r"\d(, ?|[ x])\d", value_text(value))
        raise type(error)(f"{error} {_HOW}" if has_several else str(error)) from None
    label, dot, _ = _split(name)
    owner, key = _place(config, label)
    return value if dot else plain(owner.get(key, value), label)


def _wrappers(name: str, word: str) -> Any:
    """For evaluation, None means those of training."""
    if word == "None" and name.startswith("eval_"):
        return word
    return [] if word in ("None", "[]", "") else split_wrappers(word)


def _value(word: str, hint: Any) -> Any:
    """As a config file would have it. A word that does not fit its declaration is left for the check to name."""
    kinds = [plain_type(kind) for kind in alternatives(hint)]
    if word == "None" or Path in kinds or (str in kinds and {int, float}.isdisjoint(kinds)):
        return word
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    for parse in (int, float, _toml_value):
        with suppress(ValueError, RecursionError):
            if isinstance(value := parse(word), list) or get_origin(kinds[0]) is not tuple:
                return value
    if get_origin(kinds[0]) is not tuple:
        return word
    inside = word[1:-1] if word[:1] + word[-1:] in ("()", "[]") else word
    return [_value(part, get_args(kinds[0])[0]) for part in inside.replace(",", " ").split()]


def _toml_value(word: str) -> Any:
    return tomllib.loads(f"value = {word}")["value"]
