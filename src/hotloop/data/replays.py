"""A replay's contents as slots, oldest first."""

from typing import TypeAlias

import gymnasium as gym
import torch

from hotloop.data.arrays import Rows
from hotloop.data.checks import as_arrays
from hotloop.data.slots import EMPTY, Slots, joined
from hotloop.errors import DatasetError, warn
from hotloop.kernels.layout import TERMINAL
from hotloop.replay.chunks import ChunkReplay
from hotloop.replay.prioritized import PrioritizedReplay
from hotloop.replay.store import FrozenStore, Store, StreamedStore
from hotloop.replay.transitions import TransitionReplay
from hotloop.spaces import ActionCodec
from hotloop.trees import tree_map

Replay: TypeAlias = TransitionReplay | ChunkReplay | PrioritizedReplay


def slots_from_replay(replay: Replay, action_space: gym.Space | None) -> Slots:
    if isinstance(replay, PrioritizedReplay):
        return _from_fields(replay)
    if isinstance(replay, TransitionReplay):
        return _from_lanes(replay.online)
    if not isinstance(replay, ChunkReplay):
        raise DatasetError(
            f"A {type(replay).__name__} is not one of hotloop's replays. Give its arrays to from_transitions."
        )
    parts = [_from_lanes(replay.online)] if replay.online is not None and len(replay.online) else []
    if replay.dataset is not None:
        offline = _from_dataset(replay.dataset)
        parts = [offline, *(part._replace(reward=None) if offline.reward is None else part for part in parts)]
    if not parts:
        raise DatasetError(EMPTY)
    slots = joined(parts)
    if action_space is None:
        warn("The replay's actions stay in training units, -1 to 1. For the environment's, give its action_space.")
        return slots
    decoded = ActionCodec(action_space, torch.device("cpu")).decode(tree_map(torch.from_numpy, slots.action))
    return slots._replace(action=as_arrays("action", decoded))


def _from_fields(replay: PrioritizedReplay) -> Slots:
    fields, added = replay.fields.tensors, int(replay.added)
    if not {"obs", "action", "next_obs"} <= fields.keys():
        raise DatasetError(
            f"It has the fields {list(fields)}, but needs obs, action and next_obs, and may have reward, "
            "terminated (or done) and truncated. For other names, use from_transitions."
        )
    order = torch.arange(added - len(replay), added, device=replay.device) % replay.capacity
    names = "obs", "action", "reward", "next_obs", "terminated" if "terminated" in fields else "done", "truncated"
    return Rows.checked(*(tree_map(lambda x: x[order], fields.get(name)) for name in names)).slots()


def _from_dataset(store: FrozenStore) -> Slots:
    if isinstance(store, StreamedStore):
        raise DatasetError("Its dataset is streamed from disk. Use that dataset itself.")
    fields, flags = store.fields.tensors, store.lanes.flags
    slots = (
        fields["obs"],
        fields["action"],
        store.lanes.rewards if store.has_rewards else None,
        flags != 0,
        flags >= TERMINAL,
    )
    return Slots(*tree_map(lambda x: x.numpy(force=True), slots))


def _from_lanes(store: Store) -> Slots:
    lanes, fields = store.lanes, store.fields.tensors
    ring = store.moved(store.head_slots()[:, None], torch.arange(lanes.length, device=store.device))
    live = lanes.flags[ring] != 0
    now, after = ring[live], ring.roll(-1, 1)[live]
    return Rows.checked(
        tree_map(lambda x: x[now], fields["obs"]),
        tree_map(lambda x: x[now], fields["action"]),
        lanes.rewards[now],
        tree_map(lambda x: x[after], fields["obs"]),
        lanes.flags[now] >= TERMINAL,
        lanes.flags[after] == 0,
    ).slots()
