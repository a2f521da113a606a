"""What `Policy.with_options` has changed, and how that is saved."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hotloop.errors import CheckpointError
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided, Softmax

_SEARCHES: dict[str, Any] = {kind.__name__: kind for kind in (BestOfN, Softmax, BeamSearch, Guided, SMC)}


def is_code(option: object) -> bool:
    """Whether it is the user's own reward or search, which no file and no graph can hold."""
    return callable(option) and type(option) not in _SEARCHES.values()


def options_to_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """`objects` names the options that hold code, which are left out."""
    values = {name: value for name, value in options.items() if not is_code(value)}
    if search := values.get("search"):
        values["search"] = {"name": type(search).__name__, "settings": asdict(search)}
    return {"values": values, "objects": [name for name in options if name not in values]}


def saved_options(manifest: Mapping[str, Any], passed: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `with_options` that were saved, and over them those that the user has `passed`."""
    saved = manifest.get("policy_options", options_to_json({}))  # an earlier file has none
    if missing := [name for name in saved["objects"] if name not in passed]:
        raise CheckpointError(
            f"This policy was saved with your own {' and '.join(missing)}, and a saved policy holds no code. "
            f"Pass it again to load_policy, as {' and '.join(f'{name}=' for name in missing)}."
        )
    values = dict(saved["values"])
    if search := values.get("search"):
        if search["name"] not in _SEARCHES:
            raise CheckpointError(f"This was saved with a {search['name']} that a newer hotloop has. Upgrade hotloop.")
        values["search"] = _SEARCHES[search["name"]](**search["settings"])
    if all(name in saved["objects"] for name, value in passed.items() if is_code(value)):
        values["capture"] = bool(manifest["capture"])  # code that is new to the policy is captured only on request
    return values | dict(passed)
