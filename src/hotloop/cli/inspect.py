"""`hotloop inspect`."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from tyro.conf import Positional

from hotloop.cli.options import Reading
from hotloop.data import OfflineDataset, load_dataset
from hotloop.data.checks import listing
from hotloop.data.fit import has_bounds, require_in_range
from hotloop.errors import DatasetError, HotloopWarning
from hotloop.replay.on_disk import DiskRows, disk_bytes, in_memory
from hotloop.spaces.structure import space_tree
from hotloop.trees import tree_items, tree_leaves

SATURATED = 0.2  # this share of actions on a bound suggests that they were clipped
FAR = 1e4  # networks learn poorly from inputs beyond this
IMAGES_SEEN = 32


@dataclass(frozen=True)
class Inspect(Reading):
    """Show a dataset's format, sizes, returns and ranges, and anything suspicious."""

    path: Positional[str]
    """A file, a Minari, LeRobot or zarr folder, or a local Minari id."""
    env: str | None = None
    """An environment id to check the data against."""

    def run(self) -> int:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", HotloopWarning)  # the assumptions are listed below
            dataset = load_dataset(self.path, self.env, **self.for_loading())
        values = _values(dataset)
        rows = [*_facts(dataset, values), *(("assumed", text) for text in dataset.assumptions)]
        rows += [("suspicious", text) for text in list(_suspicions(dataset, values)) or ["nothing"]]
        width = max(len(name) for name, _ in rows) + 2
        print("\n".join(f"{name:<{width}}{value}" for name, value in rows))
        return 0


def _values(dataset: OfflineDataset) -> dict[str, np.ndarray]:
    """The observations and actions by name. Of images that are on disk, only some evenly spaced ones are read."""
    slots = dataset.slots
    some = np.unique(np.linspace(0, len(slots.live) - 1, IMAGES_SEEN).astype(int))
    parts = tree_items({"observation": slots.obs, "action": slots.action})
    return {name: in_memory(x[some]) if isinstance(x, DiskRows) else x for name, x in parts}


def _facts(dataset: OfflineDataset, values: dict[str, np.ndarray]) -> Iterator[tuple[str, str]]:
    slots, returns = dataset.slots, dataset.episode_returns
    terminated = int((slots.terminal[:-1] & ~slots.live[1:]).sum())
    yield "dataset", dataset.name
    yield "format", dataset.format
    yield "environment", dataset.env_id or "not recorded"
    yield "transitions", f"{len(dataset):,} in {sum(x.nbytes for x in tree_leaves(slots)) / 1e6:,.1f} MB"
    yield "episodes", f"{dataset.num_episodes:,}: {terminated:,} terminated, {dataset.num_episodes - terminated:,} cut"
    if inside := int(slots.terminal.sum()) - terminated:
        yield "goals", f"{inside:,} steps stop the bootstrap while their episode goes on"
    yield "lengths", _spread(dataset.episode_lengths)
    yield "returns", "none: it has no rewards, so it suits imitation only" if returns is None else _spread(returns)
    if slots.reward is not None:
        yield "rewards", _spread(slots.reward[slots.live])
    for name, x in values.items():
        seen = f" in {len(x)} of its frames" * (len(x) < len(slots.live))
        yield name, f"{x.dtype} {x.shape[1:]}, from {x.min():.5g} to {x.max():.5g}{seen}"
    if dataset.infers_bounds and has_bounds(dataset.action_space):
        yield "bounds", f"inferred from the actions, for a run without an environment: {dataset.action_space}"
    if size := disk_bytes(slots.obs):
        how = "streams them, since --memory is less" if dataset.is_streamed else "reads them all into memory"
        yield "images", f"{size / 1e6:,.1f} MB when decoded; a run {how}"


def _spread(values: np.ndarray) -> str:
    return f"mean {values.mean(dtype=float):.5g}, from {values.min():.5g} to {values.max():.5g}"


def _suspicions(dataset: OfflineDataset, values: dict[str, np.ndarray]) -> Iterator[str]:
    _, action, reward, live, terminal = dataset.slots
    lengths = dataset.episode_lengths
    if reward is not None and np.ptp(reward[live]) == 0 and not terminal.any():
        yield f"Every reward is {reward[0]:g} and nothing terminates, so no action is better than another."
    if (single := (lengths == 1).mean()) > 0.5:
        yield f"{single:.0%} of the episodes have one step. Shuffled transitions cannot give action chunks."
    limit = json.loads(dataset.env_spec or "{}").get("max_episode_steps")
    if isinstance(limit, int) and lengths.max() > limit:
        yield f"{(lengths > limit).sum():,} episode(s) outlast the environment's limit of {limit:,} steps."
    for name, x in values.items():
        low, high = x.min(0).astype(float), x.max(0).astype(float)
        if (low == high).all():
            yield f"The {name} never changes."
        elif x.ndim == 2 and (low == high).any():
            yield f"The {name} never changes in dimensions {listing(np.flatnonzero(low == high).tolist())}."
        if (reach := max(-low.min(), high.max())) > FAR:
            yield f"The {name} reaches {reach:.3g}. Check for outliers, or rescale it."
    try:
        require_in_range(action, dataset.action_space, live)
    except DatasetError as error:
        yield str(error)
    for (name, x), leaf in zip(
        tree_items(action, "action"), tree_leaves(space_tree(dataset.action_space)), strict=True
    ):
        if isinstance(leaf, Box) and (share := ((x <= leaf.low) | (x >= leaf.high))[live].mean()) > SATURATED:
            yield f"{share:.0%} of the {name}'s values sit on a bound, so they were probably clipped."
