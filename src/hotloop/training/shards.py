"""Each rank's part of a dataset."""

from typing import NamedTuple

import gymnasium as gym
import torch

from hotloop.contract import Offline
from hotloop.data import OfflineDataset
from hotloop.errors import DatasetError
from hotloop.io.descriptions import Task
from hotloop.spaces.structure import example_of
from hotloop.system.ranks import Ranks
from hotloop.trees import tree_map


class SavedShard(NamedTuple):
    """Stands for a dataset while a trainer is built, until a checkpoint fills it in."""

    observation_space: gym.Space
    action_space: gym.Space
    has_rewards: bool
    slots: int
    transitions: int


def shard_of(dataset: OfflineDataset | SavedShard, task: Task, ranks: Ranks) -> Offline:
    """Equal runs of transitions. Neighbours share one observation, so no transition is lost."""
    if isinstance(dataset, SavedShard):
        return _blank(dataset, task)
    whole = dataset.for_training(task.observation_space, task.action_space, task.image_layout, task.input_rules)
    if ranks.count == 1:
        return whole
    if len(dataset) < ranks.count:
        raise DatasetError(f"The dataset has {len(dataset)} transition(s), too few for {ranks.count} ranks.")
    own = whole.live.nonzero()[:, 0].tensor_split(ranks.count)[ranks.index]
    part = tree_map(lambda x: x[own[0] : own[-1] + 2], whole)
    return part._replace(live=torch.cat([part.live[:-1], part.live.new_zeros(1)]))


def _blank(saved: SavedShard, task: Task) -> Offline:
    spec, flag = task.spec(), torch.tensor(False)
    reward = torch.tensor(0.0) if saved.has_rewards else None
    row = Offline(example_of(spec.observation_space), example_of(spec.action_space), reward, flag, flag)
    blank = tree_map(lambda x: x.expand(saved.slots, *x.shape), row)
    return blank._replace(live=torch.arange(saved.slots) < saved.transitions)
