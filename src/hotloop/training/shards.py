"""Each rank's part of a dataset."""

from dataclasses import replace
from typing import NamedTuple

import gymnasium as gym
import torch

from hotloop.contract import Offline
from hotloop.data import OfflineDataset
from hotloop.data.fit import CHECK_OR_CLIP, inferred_observation_space
from hotloop.errors import DatasetError
from hotloop.io.descriptions import Task
from hotloop.replay.on_disk import DiskRows, as_tensors, disk_bytes, in_memory
from hotloop.spaces.structure import example_of
from hotloop.system.ranks import Ranks
from hotloop.trees import tree_map

_BEYOND_THE_POLICY = (
    "Those are the bounds of the saved policy, which cannot act outside them. To clip the new actions to them, use "
    "dataset.with_clipped_actions(), or --clip-actions. To widen them, train a new policy on all the demonstrations."
)


class SavedShard(NamedTuple):
    """Stands for a dataset while a trainer is built, until a checkpoint fills it in."""

    observation_space: gym.Space
    action_space: gym.Space
    has_rewards: bool
    slots: int
    transitions: int


def shard_of(dataset: OfflineDataset | SavedShard, task: Task, ranks: Ranks, seed: int = 0) -> Offline:
    """Its images are in memory if they fit in what the dataset may use, and are otherwise streamed by `seed`."""
    if isinstance(dataset, SavedShard):
        return _blank(dataset, task)
    if task.infers_bounds and task.has_env:  # then they are a saved policy's, and not the environment's
        dataset.fitted(task.observation_space, task.action_space, _BEYOND_THE_POLICY)
    whole = dataset.encoded(task.observation_space, task.action_space, task.image_layout, task.input_rules)
    shard, streaming = _own_part(whole, ranks), dataset.streaming._replace(seed=seed)
    if not dataset.is_streamed or disk_bytes(shard.obs) <= streaming.memory:
        return as_tensors(in_memory(shard))
    return tree_map(lambda x: replace(x, streaming=streaming) if isinstance(x, DiskRows) else x, shard)


def _own_part(whole: Offline, ranks: Ranks) -> Offline:
    """Equal runs of transitions. Neighbours share one observation, so no transition is lost."""
    if ranks.count == 1:
        return whole
    if len(starts := whole.live.nonzero()[:, 0]) < ranks.count:
        raise DatasetError(f"The dataset has {len(starts)} transition(s), too few for {ranks.count} ranks.")
    own = starts.tensor_split(ranks.count)[ranks.index]
    part = tree_map(lambda x: x[int(own[0]) : int(own[-1]) + 2], whole)
    return part._replace(live=torch.cat([part.live[:-1], part.live.new_zeros(1)]))


def spaces_without_env(dataset: OfflineDataset | SavedShard, saved: Task | None) -> tuple[gym.Space, gym.Space]:
    """A dataset's own, but those that were only inferred give way to the spaces of saved weights."""
    if saved is None or isinstance(dataset, SavedShard):
        return dataset.observation_space, dataset.action_space
    infers_observations = dataset.observation_space == inferred_observation_space(dataset.slots.obs)
    spaces = (
        saved.observation_space if infers_observations else dataset.observation_space,
        saved.action_space if dataset.infers_bounds else dataset.action_space,
    )
    dataset.fitted(*spaces, _BEYOND_THE_POLICY if dataset.infers_bounds else CHECK_OR_CLIP)
    return spaces


def _blank(saved: SavedShard, task: Task) -> Offline:
    spec, flag = task.spec(), torch.tensor(False)
    reward = torch.tensor(0.0) if saved.has_rewards else None
    row = Offline(example_of(spec.observation_space), example_of(spec.action_space), reward, flag, flag)
    blank = tree_map(lambda x: x.expand(saved.slots, *x.shape), row)
    return blank._replace(live=torch.arange(saved.slots) < saved.transitions)
