"""robomimic: a group for each demonstration. `dones` marks success, or the last step, and never splits one."""

import numpy as np

from hotloop.data.checks import count_rows, flags, listing
from hotloop.data.request import Contents, Request
from hotloop.data.slots import Episode, slots_from_episodes
from hotloop.data.sources import Source, numbered
from hotloop.errors import DatasetError
from hotloop.trees import Tree, tree_map


def recognises(source: Source) -> bool:
    return isinstance(demos := source.keys.get("data"), dict) and bool(numbered(demos, "demo_"))


def read(source: Source, request: Request) -> Contents:
    demos = source.load({demo: _names(source, f"data/{demo}", request) for demo in _wanted(source, request.subset)})
    episodes, doubtful = [], []
    for demo, rows in demos.items():
        steps, reward = count_rows({demo: rows}), rows.get("rewards")
        dones = flags(f"{demo}/dones", rows["dones"]) if "dones" in rows else np.zeros(steps, bool)
        # Two of robomimic's three modes flag every last step. One that follows no success and earns nothing is a cut.
        if dones[-1:].any() and not dones[-2:-1].any():
            unrewarded = isinstance(reward, np.ndarray) and not reward[-1].any()
            dones[-1] = not unrewarded if request.episode_ends == "auto" else request.episode_ends == "terminated"
            doubtful += [demo] * (unrewarded and request.episode_ends == "auto")
        final = tree_map(lambda x: x[-1:].copy(), rows.pop("next_obs", None))
        episodes.append(Episode(demo, rows["obs"], rows["actions"], reward, dones, final))
    if doubtful:
        request.assumptions.append(
            f"In {listing(doubtful, 3)}, 'dones' marks a last step that earns no reward, which was taken as a "
            "time-out. To change or confirm that, give episode_ends='terminated' or 'truncated'."
        )
    return Contents("robomimic", slots_from_episodes(episodes))


def _wanted(source: Source, subset: str | None) -> list[str]:
    demos = numbered(source.keys["data"], "demo_")
    if subset is None:
        return demos
    masks = source.keys.get("mask")
    if not isinstance(masks, dict) or not isinstance(name := masks.get(subset), str):
        raise DatasetError(
            f"It has no subset {subset!r}. Choose from {listing(masks if isinstance(masks, dict) else [])}."
        )
    members = set(source.load(name, opaque=[name]).flat)
    return [demo for demo in demos if demo.encode() in members]


def _names(source: Source, demo: str, request: Request) -> dict[str, Tree]:
    actions, group = source.find(f"{demo}/actions"), source.find(demo)
    if "obs" not in group:
        raise DatasetError(
            f"'{demo}' has no 'obs', only {listing(group)}. Raw demonstrations need robomimic's "
            "dataset_states_to_obs.py first."
        )
    observations = {key: request.chosen(group[key]) for key in ("obs", "next_obs") if key in group}
    return observations | {"actions": actions} | {key: group[key] for key in ("rewards", "dones") if key in group}
