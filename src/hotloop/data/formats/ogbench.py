"""OGBench: flat arrays, in which `terminals` is only a cut, and `masks` of 0 stop the bootstrap in mid-trajectory."""

import importlib
from typing import Any

import numpy as np

from hotloop.data.checks import flags
from hotloop.data.formats.d4rl import flat_rows
from hotloop.data.request import Contents, Request
from hotloop.data.slots import slots_from_rows
from hotloop.data.sources import Source
from hotloop.errors import DatasetError


def recognises(source: Source) -> bool:
    is_d4rl = not source.has("masks") and (source.has("rewards") or source.has("timeouts"))
    return source.has("observations", "actions", "terminals") and not is_d4rl


def read(source: Source, request: Request) -> Contents:
    """The published files, and what `ogbench.load_dataset` makes of them, compact or not."""
    spec = request.target.spec
    task = spec.id if spec and "singletask" in spec.id and not source.has("rewards") else None
    states = ("qpos", "button_states") if task else ()
    rows = flat_rows(source, request, "terminals", "valids", "rewards", "masks", *states)
    if task:
        _add_rewards(rows, task, request.target.env)
    ends = ~flags("valids", rows["valids"]) if "valids" in rows else flags("terminals", rows["terminals"])
    terminal = ~flags("masks", rows["masks"]) if "masks" in rows else np.zeros_like(ends)
    if (next_obs := rows.get("next_observations")) is None:
        terminal &= ~ends  # a last row is only an observation, even at the goal
        terminal[-1:] = False
    slots = slots_from_rows(rows["observations"], rows["actions"], rows.get("rewards"), terminal, ends, next_obs)
    if slots.reward is not None:
        slots.reward[~slots.live] = 0
    return Contents("OGBench", slots)


def _add_rewards(rows: dict[str, Any], task: str, env: Any) -> None:
    """The package's own rule, which knows each task's goal. It resets the environment."""
    relabel = importlib.import_module("ogbench.relabel_utils").relabel_dataset
    outer_state = np.random.get_state()  # a maze's reset draws on NumPy's global generator
    try:
        relabel(task, env, rows)
    except (KeyError, IndexError, ValueError) as error:
        raise DatasetError(
            f"The rewards of {task} cannot be computed from its 'qpos' and 'button_states' ({error!r}). "
            "Give the environment that it came from; ogbench.load_dataset keeps those arrays with add_info=True."
        ) from None
    finally:
        np.random.set_state(outer_state)
