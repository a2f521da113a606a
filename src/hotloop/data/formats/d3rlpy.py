"""d3rlpy: flat arrays before its release 2, and arrays for each episode since.

Before 1.1, a row holds the reward and the flag of the step into it, and an episode's last row is its final observation.
Later files have no final observations.
"""

from itertools import count, takewhile

import numpy as np

from hotloop.data.checks import DAMAGED, column, flags
from hotloop.data.formats.d4rl import flat_rows
from hotloop.data.request import Contents, Request
from hotloop.data.slots import Episode, Slots, episode_lengths, slots_from_episodes, slots_from_rows
from hotloop.data.sources import Source, numbered
from hotloop.errors import DatasetError
from hotloop.trees import Tree


def recognises(source: Source) -> bool:
    is_marked = source.has("episode_terminals") or source.has("discrete_action")
    return (source.has("observations", "actions", "terminals") and is_marked) or source.has("num_episodes")


def read(source: Source, request: Request) -> Contents:
    return Contents("d3rlpy", (_current if source.has("num_episodes") else _flat)(source, request))


def _flat(source: Source, request: Request) -> Slots:
    rows = flat_rows(source, request, "rewards", "terminals", "episode_terminals")
    reward = column("rewards", rows["rewards"]) if "rewards" in rows else None
    terminal = flags("terminals", rows["terminals"])
    ends = flags("episode_terminals", rows["episode_terminals"]) if "episode_terminals" in rows else terminal.copy()
    ends[-1] = True
    terminal &= ends  # the published CartPole files also flag the row before a failure
    is_shifted = _is_shifted(source, reward, ends, request)
    if "episode_terminals" not in rows and terminal.any():  # the earliest releases have one flag for every end
        terminal[ends] &= request.terminated_by_length(episode_lengths(ends) - is_shifted)
    if is_shifted:
        terminal = np.roll(terminal, -1) & ~ends
        reward = None if reward is None else np.where(ends, 0, np.roll(reward, -1))
    return slots_from_rows(rows["observations"], rows["actions"], reward, terminal, ends)


def _is_shifted(source: Source, reward: np.ndarray | None, ends: np.ndarray, request: Request) -> bool:
    if request.shifted is not None or source.has("version"):
        return bool(request.shifted)
    is_own_file = source.has("discrete_action")  # as against arrays that someone took out of one
    starts_with_zero_reward = reward is not None and not reward[np.roll(ends, 1)].any()
    if is_own_file != starts_with_zero_reward:
        request.assumptions.append(
            "It has no 'version', and before 1.1 d3rlpy kept each reward one row after its action. The rewards were "
            "taken to be in their actions' rows. To change or confirm that, give shifted=True or False."
        )
    return is_own_file and starts_with_zero_reward


def _current(source: Source, request: Request) -> Slots:
    if request.shifted:
        raise DatasetError("d3rlpy's files with arrays for each episode are never shifted. Leave shifted out.")

    def observations(i: int) -> Tree:
        parts = tuple(map(source.find, takewhile(source.has, (f"observations_{i}_{j}" for j in count()))))
        return request.chosen(parts or source.find(f"observations_{i}"))

    declared = column("num_episodes", source.load(source.find("num_episodes"))).tolist()
    if declared != [found := len(numbered(source.keys, "actions_"))]:
        raise DatasetError(f"'num_episodes' is {declared[:3]}, but it holds the actions of {found:,}. {DAMAGED}")
    keys = "actions", "rewards", "terminated"
    names = [(observations(i), *(source.find(f"{key}_{i}") for key in keys)) for i in range(found)]
    return slots_from_episodes(Episode(f"episode {i}", *arrays) for i, arrays in enumerate(source.load(names)))
