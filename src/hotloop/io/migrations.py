"""Manifests of earlier formats, as today's would be.

The tensors are migrated by the modules that own them: see `former_names` and `upgrade_state` in `hotloop.module`.

Format 2 holds an optimiser's moments by parameter name, one store for every replay and dataset, no tree for a uniform
replay, one observation for each row of a rollout, every setting as it was resolved, the rules by which
observations are converted, and a policy's options.
"""

from typing import Any

from hotloop.agents import BUILT_IN
from hotloop.trees import Tree, tree_items

VERSION = 2


def upgrade_manifest(manifest: dict[str, Any], version: int) -> None:
    """Change it in place, one format at a time."""
    for upgrade in _UPGRADES[version - 1 :]:
        upgrade(manifest)


def _from_format_1(manifest: dict[str, Any]) -> None:
    algorithm, trainer = manifest["algorithm"], manifest.get("trainer")
    manifest.setdefault("capture", True)
    manifest["task"]["input_rules"] = "format-1"
    if algorithm["built_in"] and algorithm["name"] in BUILT_IN:
        has_dataset = trainer is None or bool(trainer["ranks"][0]["dataset"])
        algorithm["settings"] = BUILT_IN[algorithm["name"]].upgraded(algorithm["settings"], 1, has_dataset)
    if trainer is not None:
        unrecorded = {"deterministic": False, "compile": False, "capture": True, "tensorboard": None, "progress": True}
        trainer["options"] = unrecorded | {"device": "auto", "eval_env": None} | trainer["options"]
        trainer |= {"env_description": None, "origin": {}, "open_horizons": [None, None]}
        for rank in trainer["ranks"]:
            rank |= {"clock_lag": 0, "first_rates": None, "env_statistics": ["dict", []]}
        trainer.setdefault("defaults", {})  # which are then those for one environment
        manifest["task"]["has_env"] = bool(trainer["options"]["num_envs"])
        for rank in trainer["ranks"]:
            _name_observations(rank["env"], manifest["task"]["observation_space"])


def _name_observations(env_state: Any, space: dict[str, Any]) -> None:
    """The state of Gymnasium environments held the parts of their observation in the space's order, with no names."""
    match env_state:
        case ["dict", [["envs", _], ["obs", _]] as entries]:
            entries.append(["obs_names", ["list", [name for name, _ in tree_items(_nesting(space))]]])


def _nesting(space: dict[str, Any]) -> Tree:
    if space["kind"] == "Dict":
        return {str(key): _nesting(part) for key, part in space["parts"]}
    return tuple(map(_nesting, space["parts"])) if space["kind"] == "Tuple" else 0


_UPGRADES = [_from_format_1]
