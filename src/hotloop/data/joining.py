"""Several datasets as one."""

import gymnasium as gym

from hotloop.data.fit import clipped, conformed, inferred_observation_space, require_in_range
from hotloop.data.request import Contents
from hotloop.data.slots import Slots, joined, require_same_outline
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import on_disk
from hotloop.trees import tree_items


def joined_contents(parts: list[Contents], clips_actions: list[bool], rewards: bool) -> Contents:
    """A space that is only inferred gives way to one that a file or an environment has given."""
    slots = [part.slots if rewards else part.slots._replace(reward=None) for part in parts]
    for number, other in enumerate(slots[1:], 1):
        _require_alike(number, other, slots[0])
    observation_space = next((part.observation_space for part in parts if not infers_observations(part)), None)
    action_space = _known_action_space(parts)
    if action_space is not None:
        slots = [
            x._replace(action=clipped(x.action, action_space)) if clips else x
            for x, clips in zip(slots, clips_actions, strict=True)
        ]
    whole = joined(slots)
    if action_space is not None:
        action = conformed("actions", whole.action, action_space, whole.live)
        require_in_range(action, action_space, whole.live, "Check their units, or use with_clipped_actions().")
    specs = {part.env_spec for part in parts} - {None}
    return Contents(
        " + ".join(dict.fromkeys(part.format for part in parts)),
        whole,
        observation_space,
        action_space,
        specs.pop() if len(specs) == 1 else None,
    )


def infers_observations(contents: Contents) -> bool:
    """Whether its space says no more than its arrays do."""
    return contents.observation_space == inferred_observation_space(contents.slots.obs)


def _known_action_space(parts: list[Contents]) -> gym.Space | None:
    spaces = [part.action_space for part in parts if not part.infers_bounds]
    if others := [space for space in spaces if space != spaces[0]]:
        raise DatasetError(
            f"Their action spaces differ, {spaces[0]} against {others[0]}, so their actions may be in other units. "
            "If they are not, load each with the same env and clip_actions=True."
        )
    return next(iter(spaces), None)


def _require_alike(number: int, slots: Slots, first: Slots) -> None:
    if (slots.reward is None) != (first.reward is None):
        raise DatasetError(
            f"Dataset {number if slots.reward is None else 0} has no rewards, and others have. Give it some with "
            "relabel(reward=...), or drop them all with rewards=False."
        )
    rows = [{"observations": x.obs, "actions": x.action} for x in (slots, first)]
    require_same_outline(f"Dataset {number}", rows[0], "dataset 0", rows[1])
    theirs = dict(tree_items(rows[1]))
    for path, x in tree_items(rows[0]):
        if on_disk(pair := [x, theirs[path]]) and x.dtype != pair[1].dtype:
            raise DatasetError(
                f"'{path}' is {x.dtype} in dataset {number}, and {pair[1].dtype} in dataset 0. Convert one."
            )
