"""robomimic: a group for each demonstration. `dones` marks success, or the last step, and never splits one.

LIBERO's files have this layout, but each of their observations was taken after the action in its row.
"""

import math

import numpy as np

from hotloop.data.checks import column, count_rows, flags, listing
from hotloop.data.hdf5 import Hdf5Source
from hotloop.data.request import Contents, Request
from hotloop.data.slots import Episode, slots_from_episodes
from hotloop.data.sources import Source, numbered
from hotloop.errors import DatasetError
from hotloop.trees import Tree, tree_leaves, tree_map

SUCCESS_REWARD = 1.0  # what robosuite's shaped rewards reach only at success
_LIBERO_ATTRIBUTES = {"problem_info", "bddl_file_name"}
_LIBERO_KEYS = {"agentview_rgb", "eye_in_hand_rgb", "ee_states", "joint_states", "gripper_states"}


def recognises(source: Source) -> bool:
    return isinstance(demos := source.keys.get("data"), dict) and bool(numbered(demos, "demo_"))


def read(source: Source, request: Request) -> Contents:
    names = {demo: _names(source, f"data/{demo}", request) for demo in _wanted(source, request.subset)}
    is_shifted = _is_shifted(source, request)
    episodes = [
        _episode(demo, rows) for demo, rows in _loaded(source, names, request).items() if count_rows({demo: rows})
    ]
    if episodes and all(map(_is_converted_from_d4rl, episodes)):
        endings = request.terminated_by_length(np.array([len(episode.terminal) for episode in episodes]))
        episodes = [episode._replace(final_obs=None) for episode in episodes]
    else:
        endings = _successes(episodes, request)
    for episode, is_terminal in zip(episodes, endings, strict=True):
        episode.terminal[-1] &= is_terminal
    return Contents("robomimic", slots_from_episodes(map(_realigned, episodes) if is_shifted else episodes))


def _loaded(source: Source, names: dict[str, Tree], request: Request) -> dict[str, Tree]:
    """Images stay on disk if they are too large for the memory that the dataset may use."""

    def image_bytes(name: str) -> int:
        shape, dtype, _ = source.declared[name]
        return math.prod(shape) if len(shape) == 4 and dtype == np.uint8 else 0

    observed = tree_leaves([demo["obs"] for demo in names.values()])
    if not isinstance(source, Hdf5Source) or sum(map(image_bytes, observed)) <= request.memory:
        return source.load(names)
    source.budget.require_room(max(math.prod(source.declared[name].shape[1:]) for name in observed), "obs")
    arrays = source.load({name: name for name in tree_leaves(names) if not image_bytes(name)})
    return tree_map(lambda name: arrays[name] if name in arrays else source.on_disk(name), names)


def _episode(demo: str, rows: dict[str, Tree]) -> Episode:
    reward = column(f"{demo}/rewards", rows["rewards"]) if "rewards" in rows else None
    dones = flags(f"{demo}/dones", rows["dones"]) if "dones" in rows else np.zeros(count_rows(rows), bool)
    final = tree_map(lambda x: x[np.arange(len(x))[-1:]], rows.pop("next_obs", None))
    return Episode(demo, rows["obs"], rows["actions"], reward, dones, final)


def _successes(episodes: list[Episode], request: Request) -> np.ndarray:
    """Whether a flag on each last step means success. Two of robomimic's three modes flag a failure's end too."""
    follows_success = np.array([episode.terminal[-2:-1].any() for episode in episodes], bool)
    if request.episode_ends != "auto":
        return follows_success | (request.episode_ends == "terminated")
    rewards = [episode.reward for episode in episodes if episode.reward is not None and episode.terminal[-1]]
    if not rewards or len(rewards) < len(episodes):  # nothing to judge by, or the mode that flags only success
        return np.ones(len(episodes), bool)
    last, earlier = np.array([reward[-1] for reward in rewards]), np.concatenate([reward[:-1] for reward in rewards])
    flagged = np.concatenate([episode.terminal[:-1] for episode in episodes])
    best_unflagged, levels = earlier[~flagged].astype(float).max(initial=-np.inf), np.union1d(earlier, last)
    if flagged.any() and earlier[flagged].min() > best_unflagged:  # the file shows what a success earns
        succeeded = (last >= earlier[flagged].min()) | (follows_success & (last > best_unflagged))
    elif len(levels) == 2:  # sparse rewards
        succeeded = follows_success | (last == levels[1])
    else:
        succeeded = follows_success | ((last == SUCCESS_REWARD) & (last >= best_unflagged))
    if failures := [episode.name for episode, success in zip(episodes, succeeded, strict=True) if not success]:
        request.assumptions.append(
            f"In {listing(failures, 3)}, 'dones' marks a last step that does not earn a success's reward, which was "
            "taken as a time-out. To change or confirm that, give episode_ends='terminated' or 'truncated'."
        )
    return succeeded


def _is_converted_from_d4rl(episode: Episode) -> bool:
    """robomimic's converter flags time-outs too, and repeats the last observation in place of the final one."""
    obs, final = episode.obs, episode.final_obs
    is_flat = all(isinstance(x, dict) and isinstance(x.get("flat"), np.ndarray) for x in (obs, final))
    return is_flat and bool(episode.terminal[-1]) and np.array_equal(obs["flat"][-1:], final["flat"])


def _is_shifted(source: Source, request: Request) -> bool:
    if request.shifted is not None:
        return request.shifted
    first = source.keys["data"][numbered(source.keys["data"], "demo_")[0]]
    if not isinstance(first, dict) or "next_obs" in first:  # LIBERO writes none, and robomimic's script does
        return False
    if _LIBERO_ATTRIBUTES & source.attributes("data").keys():
        return True
    if _LIBERO_KEYS & set(first.get("obs", ())):
        request.assumptions.append(
            "It has LIBERO's keys without LIBERO's attributes. LIBERO keeps the observation after each action, and "
            "copies replayed as for OpenVLA keep the one before, which was assumed. To change or confirm that, give "
            "shifted=True or False."
        )
    return False


def _realigned(episode: Episode) -> Episode:
    """Nothing was seen before the first action, so it goes, and the last observation becomes the final one."""
    action, reward, terminal = tree_map(lambda x: x[1:], (episode.action, episode.reward, episode.terminal))
    return Episode(episode.name, episode.obs, action, reward, terminal)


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
