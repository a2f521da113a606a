"""D4RL: flat arrays, in which `terminals` stops the bootstrap and `timeouts` is a cut."""

import numpy as np

from hotloop.data.checks import count_rows, flags
from hotloop.data.request import Contents, Request
from hotloop.data.slots import slots_from_rows
from hotloop.data.sources import Source
from hotloop.trees import Tree


def recognises(source: Source) -> bool:
    return source.has("observations", "actions", "terminals")


def read(source: Source, request: Request) -> Contents:
    rows = flat_rows(source, request, "rewards", "terminals", "timeouts")
    terminal, next_obs = flags("terminals", rows["terminals"]), rows.get("next_observations")
    timeouts = flags("timeouts", rows["timeouts"]) if "timeouts" in rows else None
    ends = terminal if _terminals_end_episodes(terminal, timeouts, request) else np.zeros_like(terminal)
    if timeouts is not None:
        ends = ends | timeouts
    elif limit := request.time_limit or (request.target.time_limit if next_obs is None else None):
        ends = _with_time_limit(ends, limit)
    elif next_obs is None:
        request.assumptions.append(
            "It has no 'timeouts', so episodes were taken to end only at 'terminals'. If they also had a time limit, "
            "give it as time_limit, or give env; otherwise some transitions join two episodes."
        )
    slots = slots_from_rows(rows["observations"], rows["actions"], rows.get("rewards"), terminal, ends, next_obs)
    return Contents("D4RL", slots)


def flat_rows(source: Source, request: Request, *others: str) -> dict[str, Tree]:
    """The observations, their successors, the actions and those `others` that exist, all of one length."""
    names = {key: request.chosen(part) for key, part in source.among("observations", "next_observations").items()}
    rows = source.load(names | source.among("actions", *others))
    count_rows(rows)
    return rows


def _terminals_end_episodes(terminal: np.ndarray, timeouts: np.ndarray | None, request: Request) -> bool:
    """AntMaze sets `terminals` on every row near the goal while the trajectory goes on, so they come in runs."""
    if request.split_at_terminals is not None:
        return request.split_at_terminals
    if timeouts is None or not timeouts.any() or 2 * (terminal[1:] & terminal[:-1]).sum() <= terminal.sum():
        return True
    request.assumptions.append(
        "Its 'terminals' come in runs, as AntMaze's do at the goal. They stop the bootstrap, but only 'timeouts' "
        "were taken to end an episode. To change or confirm that, give split_at_terminals=True or False."
    )
    return False


def _with_time_limit(ends: np.ndarray, limit: int) -> np.ndarray:
    ends, start = ends.copy(), 0
    for stop in (*(np.flatnonzero(ends) + 1), len(ends)):
        ends[start + limit - 1 : stop : limit] = True
        start = stop
    return ends
