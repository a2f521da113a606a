"""D4RL: flat arrays, in which `terminals` stops the bootstrap and `timeouts` is a cut."""

import numpy as np

from hotloop.data.checks import count_rows, flags
from hotloop.data.plausibility import next_obs_warnings
from hotloop.data.request import Contents, Request
from hotloop.data.slots import EMPTY, jumps, slots_from_rows
from hotloop.data.sources import Source
from hotloop.errors import DatasetError
from hotloop.trees import Tree

_STATE = ("infos/qpos", "infos/qvel")


def recognises(source: Source) -> bool:
    return source.has("observations", "actions", "terminals")


def read(source: Source, request: Request) -> Contents:
    """The published files, and what D4RL's `qlearning_dataset` makes of them."""
    rows = flat_rows(source, request, "rewards", "terminals", "timeouts")
    obs, next_obs = rows["observations"], rows.get("next_observations")
    terminal, has_timeouts = flags("terminals", rows["terminals"]), "timeouts" in rows
    timeouts = flags("timeouts", rows["timeouts"]) if has_timeouts else np.zeros_like(terminal)
    if next_obs is None:
        obs, cuts = _without_stale_rows(obs, terminal, timeouts, source, request), timeouts
    else:
        cuts = timeouts | jumps(obs, next_obs)  # `qlearning_dataset` drops a time-out's row, which leaves a jump
        request.assumptions.extend(next_obs_warnings(obs, next_obs, timeouts & ~terminal, cuts | terminal))
    # Successors that were copied from the next row, even across a reset, say nothing about where episodes end.
    shows_cuts = has_timeouts or (next_obs is not None and bool(cuts.any() or terminal[-1]))
    ends = cuts | terminal if _terminals_end_episodes(terminal, cuts, request) else cuts
    limit = request.time_limit or (None if shows_cuts else request.target.time_limit)
    if limit and not has_timeouts:
        ends = _with_time_limit(ends, limit)
    elif not shows_cuts:
        request.assumptions.append(
            "It has no 'timeouts', so nothing shows where episodes were cut. If they had a time limit, give it as "
            "time_limit, or give env; otherwise some transitions join two episodes."
        )
    if request.episode_ends == "truncated" and not timeouts.any():  # `terminals` then stand for every kind of end
        terminal = np.zeros_like(terminal)
    lost = None if shows_cuts else np.append(ends[:-1], False)
    return Contents("D4RL", slots_from_rows(obs, rows["actions"], rows.get("rewards"), terminal, ends, next_obs, lost))


def flat_rows(source: Source, request: Request, *others: str) -> dict[str, Tree]:
    """The observations, their successors, the actions and those `others` that exist, all of one length."""
    names = {key: request.chosen(part) for key, part in source.among("observations", "next_observations").items()}
    rows = source.load(names | source.among("actions", *others))
    if not count_rows(rows):
        raise DatasetError(EMPTY)
    return rows


def _without_stale_rows(
    obs: Tree, terminal: np.ndarray, timeouts: np.ndarray, source: Source, request: Request
) -> Tree:
    """Maze2D's recorder repeats its last observation after each end, while the ball rolls on. `infos` has the truth."""
    firsts = np.flatnonzero((terminal | timeouts)[:-1]) + 1
    has_state = isinstance(obs, np.ndarray) and all(name in source.declared for name in _STATE)
    if not (has_state and len(firsts) and np.array_equal(obs[firsts], obs[firsts - 1])):
        return obs
    parts = source.load(_STATE)
    if any(part.ndim != 2 or len(part) != len(obs) for part in parts):
        return obs
    state = np.hstack(parts)
    if not np.array_equal(np.delete(state, firsts, 0), np.delete(obs, firsts, 0)):
        return obs
    if not timeouts.any() and request.episode_ends == "auto":
        request.assumptions.append(
            "Its simulator runs on after each of the 'terminals', as Maze2D's does when the planner picks a new goal. "
            "They were kept as terminations. To change or confirm that, give episode_ends='truncated' or 'terminated'."
        )
    return state


def _terminals_end_episodes(terminal: np.ndarray, cuts: np.ndarray, request: Request) -> bool:
    """AntMaze sets `terminals` on every row near the goal while the trajectory goes on, so they come in runs."""
    if request.split_at_terminals is not None:
        return request.split_at_terminals
    in_runs = (terminal[1:] & terminal[:-1] & ~cuts[:-1]).sum()
    if 2 * in_runs <= terminal.sum() or (terminal.all() and not cuts.any()):
        return True
    request.assumptions.append(
        "Its 'terminals' come in runs, as AntMaze's do at the goal. They stop the bootstrap, but only time-outs "
        "were taken to end an episode. To change or confirm that, give split_at_terminals=True or False."
    )
    return False


def _with_time_limit(ends: np.ndarray, limit: int) -> np.ndarray:
    ends, start = ends.copy(), 0
    for stop in (*(np.flatnonzero(ends) + 1), len(ends)):
        ends[start + limit - 1 : stop : limit] = True
        start = stop
    return ends
