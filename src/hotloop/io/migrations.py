"""Manifests of earlier formats, as today's would be.

The tensors are migrated by the modules that own them: see `former_names` and `upgrade_state` in `hotloop.module`.

Format 2 holds an optimiser's moments by parameter name, one store for every replay and dataset, no tree for a uniform
replay, one observation for each row of a rollout, and every setting as it was resolved.
"""

from typing import Any

from hotloop.agents import BUILT_IN

VERSION = 2


def upgrade_manifest(manifest: dict[str, Any], version: int) -> None:
    """Change it in place, one format at a time."""
    for upgrade in _UPGRADES[version - 1 :]:
        upgrade(manifest)


def _from_format_1(manifest: dict[str, Any]) -> None:
    algorithm, trainer = manifest["algorithm"], manifest.get("trainer")
    manifest.setdefault("capture", True)
    if algorithm["built_in"] and algorithm["name"] in BUILT_IN:
        has_dataset = trainer is None or bool(trainer["ranks"][0]["dataset"])
        algorithm["settings"] = BUILT_IN[algorithm["name"]].upgraded(algorithm["settings"], 1, has_dataset)
    if trainer is not None:
        trainer["options"].setdefault("deterministic", False)
        trainer.setdefault("defaults", {})  # which are then those for one environment


_UPGRADES = [_from_format_1]
