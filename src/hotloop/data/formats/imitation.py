"""The imitation library: final observations are kept, but `terminal` is also true for a time-out.

Its older releases write flat arrays in an npz file, and its newer a Hugging Face table with a row for each episode.
"""

import json
from pathlib import Path

import numpy as np

from hotloop.data.arrow import as_array, read_table, unpacked_size
from hotloop.data.checks import DAMAGED, column, count_rows, flags, parsing
from hotloop.data.request import Contents, Request
from hotloop.data.slots import Episode, slots_from_episodes
from hotloop.data.sources import Budget, Source
from hotloop.errors import DatasetError
from hotloop.trees import tree_map

STATE = "state.json"  # lists the parts of a Hugging Face table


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

    def episode(i: int) -> Episode:
        start, stop = edges[i : i + 2]
        obs = tree_map(lambda x: x[start + i : stop + i + 1], rows["obs"])
        action, reward = tree_map(lambda x: x[start:stop], (rows["acts"], rows.get("rews")))
        return Episode(f"episode {i}", obs, action, reward, np.array(finished[i]))

    return _contents([episode(i) for i in range(len(lengths))], request)


def table_files(folder: Path) -> list[Path]:
    """The parts of the table that `save_to_disk` wrote in `folder`, or those of a download from Hugging Face's hub."""
    if not (folder / STATE).is_file():
        return sorted(folder.glob("data/train-*.parquet"))
    with parsing(STATE):
        names = [part["filename"] for part in json.loads((folder / STATE).read_bytes()).get("_data_files", ())]
        if missing := [name for name in names if Path(name).name != name or not (folder / name).is_file()]:
            raise DatasetError(f"{STATE} names {missing[0]!r}, which is not in the folder. {DAMAGED}")
    return [folder / name for name in names]


def read_files(files: list[Path], request: Request) -> Contents:
    request.chosen(None)  # the library saves no Dict observations, so there are no keys to choose
    episodes = []
    with parsing("The table"):
        budget = Budget(sum(file.stat().st_size for file in files), request.max_bytes)
        budget.spend(sum(map(unpacked_size, files)), files[0].name)
        table = read_table(files, ["obs", "acts", "terminal"], ["rews"])
        per_step = [key for key in table.column_names if key != "terminal"]
        for i, finished in enumerate(flags("terminal", as_array("terminal", table["terminal"].combine_chunks()))):
            rows = {key: as_array(f"episode {i}/{key}", table[key][i].values) for key in per_step}
            episodes.append(Episode(f"episode {i}", rows["obs"], rows["acts"], rows.get("rews"), np.array(finished)))
    return _contents(episodes, request)


def _contents(episodes: list[Episode], request: Request) -> Contents:
    """An episode comes with `terminal` set if the environment ended it in either way."""
    if any(episode.terminal for episode in episodes):
        early = request.terminated_by_length(np.array([count_rows({e.name: e.action}) for e in episodes]))
        episodes = [
            e._replace(terminal=np.array(e.terminal & is_early)) for e, is_early in zip(episodes, early, strict=True)
        ]
    return Contents("imitation", slots_from_episodes(episodes))
