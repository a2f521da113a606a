"""How an algorithm's settings differ from those that some weights were saved with, and whether the weights allow it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from hotloop.contract import Spec, declared
from hotloop.errors import SettingError
from hotloop.io.descriptions import algorithm_to_json, setting_from_json
from hotloop.io.own_settings import as_declared, setting_types
from hotloop.settings import unknown_name
from hotloop.system.seeds import seeded


class Change(NamedTuple):
    """Both values are as JSON holds them."""

    name: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.name} from {self.before!r} to {self.now!r}"


def with_changes(algorithm: Any, changes: Mapping[str, Any]) -> Any:
    if not changes:
        return algorithm
    name = type(algorithm).__name__
    if not dataclasses.is_dataclass(algorithm) or isinstance(algorithm, type):
        raise SettingError(f"changes= needs settings that are a dataclass. Pass the changed {name} as algorithm=.")
    known = [field.name for field in dataclasses.fields(algorithm)]
    for setting in changes.keys() - known:
        raise unknown_name(str(setting), known, name)
    return dataclasses.replace(algorithm, **changes)


def changes_since(saved: Mapping[str, Any], algorithm: Any, spec: Spec) -> list[Change]:
    """`saved` is the manifest's entry for the algorithm."""
    before, now = (_as_json(entry["settings"]) for entry in (saved, algorithm_to_json(algorithm, spec)))
    return [Change(name, before[name], now[name]) for name in now if name in before and before[name] != now[name]]


def reshaping(changes: list[Change], algorithm: Any, spec: Spec) -> list[Change]:
    """Those of the changes after which a policy's saved tensors would not fit."""
    if not changes:
        return []
    as_saved = undone(changes, algorithm)
    saved_shapes = _shapes(as_saved, spec)

    def reshapes(change: Change) -> bool:
        try:
            changed = dataclasses.replace(as_saved, **{change.name: getattr(algorithm, change.name)})
            return _shapes(changed, spec) != saved_shapes
        except SettingError:  # it is allowed only together with another change
            return _shapes(algorithm, spec) != saved_shapes

    return [x for x in changes if x.name in declared(algorithm, "inputs_of_weights") or reshapes(x)]


def undone(changes: list[Change], algorithm: Any) -> Any:
    kind: Any = type(algorithm)
    values = {x.name: setting_from_json(x.before, setting_types(kind)[x.name]) for x in changes}
    return with_changes(algorithm, {name: as_declared(kind, name, value) for name, value in values.items()})


def _shapes(algorithm: Any, spec: Spec) -> dict[str, Any]:
    with seeded(0):
        return {name: tensor.shape for name, tensor in algorithm.controller(spec).state_dict().items()}


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda number: number.item()))
