"""d3rlpy: flat arrays in the old layout, and arrays for each episode in the current. Neither has final observations."""

from itertools import count, takewhile

from hotloop.data.checks import DAMAGED, column, flags
from hotloop.data.formats.d4rl import flat_rows
from hotloop.data.request import Contents, Request
from hotloop.data.slots import Episode, Slots, slots_from_episodes, slots_from_rows
from hotloop.data.sources import Source, numbered
from hotloop.errors import DatasetError
from hotloop.trees import Tree


def recognises(source: Source) -> bool:
    return source.has("observations", "actions", "terminals", "episode_terminals") or source.has("num_episodes")


def read(source: Source, request: Request) -> Contents:
    return Contents("d3rlpy", (_current if source.has("num_episodes") else _old)(source, request))


def _old(source: Source, request: Request) -> Slots:
    rows = flat_rows(source, request, "rewards", "terminals", "episode_terminals")
    ends = flags("episode_terminals", rows["episode_terminals"])
    ends[-1:] = True
    # The published CartPole files also set `terminals` on the row before a failure.
    terminal = flags("terminals", rows["terminals"]) & ends
    return slots_from_rows(rows["observations"], rows["actions"], rows.get("rewards"), terminal, ends)


def _current(source: Source, request: Request) -> Slots:
    def observations(i: int) -> Tree:
        parts = tuple(map(source.find, takewhile(source.has, (f"observations_{i}_{j}" for j in count()))))
        return request.chosen(parts or source.find(f"observations_{i}"))

    declared = column("num_episodes", source.load(source.find("num_episodes"))).tolist()
    if declared != [found := len(numbered(source.keys, "actions_"))]:
        raise DatasetError(f"'num_episodes' is {declared[:3]}, but it holds the actions of {found:,}. {DAMAGED}")
    keys = "actions", "rewards", "terminated"
    names = [(observations(i), *(source.find(f"{key}_{i}") for key in keys)) for i in range(found)]
    return slots_from_episodes(Episode(f"episode {i}", *arrays) for i, arrays in enumerate(source.load(names)))
