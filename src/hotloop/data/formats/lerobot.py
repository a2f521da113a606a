"""LeRobot: a row of Parquet for each step, and a video for each camera. No final observation is kept.

In v2.1 each episode has its own files, and in v3.0 many share one.
"""

from functools import cache
from pathlib import Path

import numpy as np

from hotloop.data.arrow import as_array, read_table, unpacked_size
from hotloop.data.checks import column, flags, listing, parsing
from hotloop.data.embedded import EmbeddedColumn
from hotloop.data.files import PARTIAL, File
from hotloop.data.formats.lerobot_meta import INFO, EpisodeEntry, Meta
from hotloop.data.request import Contents, Request
from hotloop.data.slots import EMPTY, episode_lengths, slots_from_rows
from hotloop.data.sources import Budget
from hotloop.data.video import MOST_DRIFT, Clip, Video, VideoColumn
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import DiskRows

_PLACE = ("episode_index", "frame_index", "timestamp")
_COUNTERS = (*_PLACE, "index", "task_index")
_REWARD, _DONE, _SUCCESS, _TRUNCATED = _OUTCOMES = "next.reward", "next.done", "next.success", "next.truncated"
_LEAVE_OUT = "or leave that episode out with subset, as in subset='0:3,4:10'"


def recognises(folder: Path) -> bool:
    return (folder / INFO).exists() or (folder / INFO).is_symlink()


def read(folder: Path, request: Request) -> Contents:
    meta = Meta(folder)
    actions = _action_keys(meta, request)
    observed = _observation_keys(meta, actions, request)
    cameras, embedded = ([key for key in observed if meta.features[key] == kind] for kind in ("video", "image"))
    if not (episodes := [x for x in meta.episodes(cameras, request.subset) if x.length]):
        raise DatasetError(EMPTY)
    names = dict.fromkeys(episode.data_file for episode in episodes)
    files = [File.inside(folder, name, ", or choose the episodes that you have with subset") for name in names]
    wanted = [*_PLACE, *actions, *(key for key in _OUTCOMES if key in meta.features), *observed]
    table = _columns(files, [key for key in dict.fromkeys(wanted) if key not in cameras + embedded], request)
    rows = _rows_of(episodes, table)
    table = {key: x[rows] for key, x in table.items()}
    ends = np.append(np.diff(table["episode_index"]) != 0, True)

    obs: dict[str, np.ndarray | DiskRows] = {key: _as_vectors(key, table[key]) for key in observed if key in table}
    firsts = _first_frames(episodes, np.split(table["timestamp"], np.flatnonzero(ends) + 1), meta.fps, cameras, request)
    obs |= {key: DiskRows.of(_camera(meta, key, episodes, firsts, list(obs), request)) for key in cameras}
    obs |= {key: DiskRows.of(EmbeddedColumn(files, key))[rows] for key in embedded}
    parts = [_as_vectors(key, table[key]) for key in actions]
    action = parts[0] if len(parts) == 1 else np.column_stack([x.reshape(len(x), -1) for x in parts])
    terminal = np.zeros_like(ends)
    terminal[ends] = _terminated(table, ends, request)
    slots = slots_from_rows({key: obs[key] for key in observed}, action, table.get(_REWARD), terminal, ends)
    return Contents(f"LeRobot {meta.version}", slots)


def _action_keys(meta: Meta, request: Request) -> list[str]:
    for key in ("action", "actions"):
        if key in meta.features:
            return [key]
    if not (keys := [key for key in meta.features if key.startswith(("action.", "actions."))]):
        raise DatasetError(f"It has no actions among its features, {listing(meta.features)}. Name them 'action'.")
    request.assumptions.append(f"It has no feature 'action', so {keys} were joined into one, in that order.")
    return keys


def _observation_keys(meta: Meta, actions: list[str], request: Request) -> list[str]:
    usable = {key: key for key, kind in meta.features.items() if kind != "string" and key not in actions}
    if request.chooses_keys:
        return list(request.chosen(usable))
    others = [key for key in usable if key not in _COUNTERS and not key.startswith("next.")]
    if not others:
        raise DatasetError(f"It has no observations among its features, {listing(meta.features)}.")
    return [key for key in others if key.startswith("observation")] or others


def _columns(files: list[File], keys: list[str], request: Request) -> dict[str, np.ndarray]:
    budget, parts = Budget(sum(file.stamp[0] for file in files), request.max_bytes), []
    for file in files:
        with parsing(f"'{file.name}'"):
            budget.spend(unpacked_size(file.path, keys), file.name)
            table = read_table([file.path], [], keys)
            if missing := [key for key in keys if key not in table.column_names]:
                raise DatasetError(f"'{file.name}' lacks the columns {missing}. Correct the features in {INFO}.")
            parts.append({key: as_array(f"{file.name}: {key}", table[key].combine_chunks()) for key in keys})
        if unlike := [key for key in keys if parts[-1][key].shape[1:] != parts[0][key].shape[1:]]:
            raise DatasetError(
                f"'{unlike[0]}' has another shape in '{file.name}' than in '{files[0].name}'. Make them alike."
            )
    columns = {key: np.concatenate([part.pop(key) for part in parts]) for key in keys}
    return columns | {key: column(key, columns[key]) for key in _PLACE}


def _rows_of(episodes: list[EpisodeEntry], table: dict[str, np.ndarray]) -> np.ndarray:
    """The episodes' rows in the table, in the order of time."""
    order = np.lexsort((table["frame_index"], table["episode_index"]))
    numbers, parts = table["episode_index"][order], []
    for episode in episodes:
        rows = order[slice(*np.searchsorted(numbers, [episode.number, episode.number + 1]))]
        if len(rows) != episode.length:
            raise DatasetError(
                f"Episode {episode.number} has {len(rows):,} rows in '{episode.data_file}', and meta gives it "
                f"{episode.length:,}. {PARTIAL}, correct its length, {_LEAVE_OUT}."
            )
        if (gaps := np.diff(frames := table["frame_index"][rows]) != 1).any():
            raise DatasetError(
                f"Episode {episode.number} goes from frame {frames[gaps.argmax()]} to frame "
                f"{frames[gaps.argmax() + 1]}, so steps are missing or repeated. Repair it, {_LEAVE_OUT}."
            )
        parts.append(rows)
    return np.concatenate(parts)


def _as_vectors(key: str, rows: np.ndarray) -> np.ndarray:
    """A feature of shape [1] is stored as a scalar. Whole numbers stay so, since they are categories."""
    return rows[:, None] if rows.ndim == 1 and rows.dtype.kind == "f" else rows


def _first_frames(
    episodes: list[EpisodeEntry], timestamps: list[np.ndarray], fps: float, cameras: list[str], request: Request
) -> list[int]:
    """The frame at which each episode's rows begin in its own stretch of video. It is 0 unless it was trimmed."""
    firsts, problems = [], []
    for episode, times in zip(episodes, timestamps, strict=False):
        firsts.append(first := max(0, round(float(times[0]) * fps)))
        expected = (np.arange(len(times)) + float(first)) / fps
        if (drifted := np.abs(times - expected) * fps > MOST_DRIFT).any():
            step = drifted.argmax()
            problems.append(
                f"The timestamps of episode {episode.number} drift: step {step} is at {times[step]:.3f} s, and at "
                f"{fps:g} steps a second it belongs at {expected[step]:.3f} s"
            )
    if problems and cameras:
        raise DatasetError(f"{problems[0]}, so its frames are not known. Correct them or fps in {INFO}, {_LEAVE_OUT}.")
    if problems:
        request.assumptions.append(
            f"{problems[0]}. The steps of {len(problems):,} such episode(s) were taken as evenly spaced. If they are "
            "not, leave those out with subset."
        )
    return firsts


def _camera(
    meta: Meta, key: str, episodes: list[EpisodeEntry], firsts: list[int], vectors: list[str], request: Request
) -> VideoColumn:
    without = f"do without the videos, with obs_keys={vectors or ['observation.state']}"
    if meta.is_depth_map(key):
        raise DatasetError(f"'{key}' is a video of depths, which would be read as colours. Leave it out of obs_keys.")

    @cache
    def video_in(name: str) -> Video:
        return Video.probed(File.inside(meta.folder, name, f", or {without}"), meta.fps)

    clips, longer = [], []
    for episode, first in zip(episodes, firsts, strict=True):
        name, start, stop = episode.videos[key]
        video, offset = video_in(name), round(start * meta.fps)
        if abs(start * meta.fps - offset) > MOST_DRIFT:
            raise DatasetError(
                f"The timestamps of '{name}' drift: episode {episode.number} begins at {start:.3f} s, between two "
                f"frames. Correct its from_timestamp in meta/episodes, {_LEAVE_OUT}."
            )
        frames = min(video.frames, video.frames if stop is None else round(stop * meta.fps)) - offset - first
        if frames < episode.length:
            raise DatasetError(
                f"The video '{name}' is short: it has {max(0, frames):,} frames for episode {episode.number}, which "
                f"has {episode.length:,} steps. {PARTIAL}, {_LEAVE_OUT}."
            )
        longer += [episode.number] * (frames > episode.length)
        clips.append(Clip(video, offset + first, episode.length))
    if longer:
        request.assumptions.append(
            f"The videos of '{key}' have more frames than the episodes {listing(longer, 5)} have steps, and their "
            "last were left out. If steps were cut from elsewhere, the frames do not match: choose a subset."
        )
    return VideoColumn(clips, meta.fps)


def _terminated(table: dict[str, np.ndarray], ends: np.ndarray, request: Request) -> np.ndarray:
    """Only last rows count: PushT flags its last two. LeRobot's recorder sets `next.done` at a time-out too."""
    done, success, truncated = (flags(key, table[key])[ends] if key in table else None for key in _OUTCOMES[1:])
    lengths, has_rewards = episode_lengths(ends), _REWARD in table
    if request.episode_ends != "auto" or (done is None and success is None):
        return request.terminated_without_flags(lengths, has_rewards)
    succeeded = np.zeros(len(lengths), bool) if success is None else success
    if done is None or truncated is not None:
        return succeeded if done is None or truncated is None else succeeded | (done & ~truncated)
    if success is None and has_rewards:
        return done & request.terminated_by_length(lengths)
    if (unclear := done & ~succeeded).any():
        return succeeded | (unclear & request.terminated_without_flags(lengths, has_rewards, int(unclear.sum())))
    return succeeded
