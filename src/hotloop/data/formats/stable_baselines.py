"""Stable-Baselines' expert files: flat arrays that mark first rows, with no end flags and no final observations."""

import numpy as np

from hotloop.data.checks import count_rows, flags
from hotloop.data.request import Contents, Request
from hotloop.data.slots import EMPTY, episode_lengths, slots_from_rows
from hotloop.data.sources import Source
from hotloop.errors import DatasetError


def recognises(source: Source) -> bool:
    return source.has("obs", "actions", "episode_starts")


def read(source: Source, request: Request) -> Contents:
    rows = source.load(
        {"obs": request.chosen(source.find("obs"))} | source.among("actions", "rewards", "episode_starts")
    )
    if not count_rows(rows):
        raise DatasetError(EMPTY)
    ends = np.append(flags("episode_starts", rows["episode_starts"])[1:], True)
    terminal = np.zeros_like(ends)
    terminal[ends] = request.terminated_by_length(episode_lengths(ends))
    return Contents(
        "Stable-Baselines", slots_from_rows(rows["obs"], rows["actions"], rows.get("rewards"), terminal, ends)
    )
