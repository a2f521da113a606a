"""The imitation library's npz files: final observations are kept, but `terminal` is also true for a time-out."""

import numpy as np

from hotloop.data.checks import DAMAGED, column, count_rows, flags
from hotloop.data.request import Contents, Request
from hotloop.data.slots import Episode, slots_from_episodes
from hotloop.data.sources import Source
from hotloop.errors import DatasetError
from hotloop.trees import tree_map


def recognises(source: Source) -> bool:
    return source.has("obs", "acts", "indices", "terminal")


def read(source: Source, request: Request) -> Contents:
    rows = source.load(
        {"obs": request.chosen(source.find("obs"))} | source.among("acts", "rews", "indices", "terminal")
    )
    steps, seen = count_rows({"acts": rows["acts"], "rews": rows.get("rews")}), count_rows({"obs": rows["obs"]})
    finished = flags("terminal", rows["terminal"])
    edges = np.concatenate([[0], column("indices", rows["indices"]), [steps]]).astype(np.int64)
    lengths = np.diff(edges)
    if len(lengths) != len(finished) or seen != steps + len(finished) or lengths.min() < 0:
        raise DatasetError(
            f"Its {steps:,} 'acts', {seen:,} 'obs', {len(lengths) - 1:,} 'indices' and {len(finished):,} 'terminal' "
            f"flags do not describe the same episodes. {DAMAGED}"
        )
    terminated = finished & request.terminated_by_length(lengths) if finished.any() else finished

    def episode(i: int) -> Episode:
        start, stop = edges[i : i + 2]
        obs = tree_map(lambda x: x[start + i : stop + i + 1], rows["obs"])
        action, reward = tree_map(lambda x: x[start:stop], (rows["acts"], rows.get("rews")))
        return Episode(f"episode {i}", obs, action, reward, np.array(terminated[i]))

    return Contents("imitation", slots_from_episodes(map(episode, range(len(lengths)))))
