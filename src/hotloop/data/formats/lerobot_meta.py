"""What a LeRobot dataset's `meta` folder says: its features, its episodes, and the files that hold them."""

import json
import math
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from hotloop.data.arrow import import_arrow, unpacked_size
from hotloop.data.checks import DAMAGED, listing, parsing
from hotloop.data.files import PARTIAL, File
from hotloop.data.sources import Budget
from hotloop.errors import DatasetError

INFO, _EPISODES = "meta/info.json", "meta/episodes.jsonl"
VERSIONS = ("v2.0", "v2.1", "v3.0")
_MAX_TEXT_BYTES = 256 * 2**20
_RANGES = re.compile(r"\s*\d{1,9}\s*(:\s*\d{1,9}\s*)?(,\s*\d{1,9}\s*(:\s*\d{1,9}\s*)?)*")
_WIDTH = re.compile(r"(0?\d{1,2})?[ds]?")
_CORRECT = "Correct it, or download it again."


class VideoPlace(NamedTuple):
    file: str
    start: float = 0.0  # seconds
    stop: float | None = None  # None if the episode has the file to itself


class EpisodeEntry(NamedTuple):
    number: int
    length: int
    tasks: list[str]
    data_file: str
    videos: dict[str, VideoPlace]


class Meta:
    """`features` gives each feature's type: `video`, `image`, `string`, or that of its numbers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = info = _parsed(INFO, self._text(INFO))
        self.version = _field(INFO, info, "codebase_version", str)
        if self.version not in VERSIONS:
            raise DatasetError(
                f"This is LeRobot {self.version}, and only {', '.join(VERSIONS)} are read. Convert it with the lerobot "
                "package, or upgrade hotloop."
            )
        self.fps = _field(INFO, info, "fps", float)
        if not self.fps:
            raise DatasetError(f"{INFO} has an fps of 0. {_CORRECT}")
        features = _field(INFO, info, "features", dict)
        # Sorted, so that a tool which writes the file again in another order changes nothing.
        self.features = {key: _kind(f"The feature '{key}' in {INFO}", features[key]) for key in sorted(features)}

    def is_depth_map(self, key: str) -> bool:
        details = self.info["features"][key].get("info")
        return isinstance(details, dict) and bool(details.get("video.is_depth_map") or details.get("is_depth_map"))

    def episodes(self, cameras: list[str], subset: str | None) -> list[EpisodeEntry]:
        """In the order of their numbers, with the places of those cameras' videos."""
        entries = self._from_tables(cameras) if self.version == "v3.0" else self._from_lines(cameras)
        episodes = sorted(entries, key=lambda episode: episode.number)
        for one, other in pairwise(episodes):
            if one.number == other.number:
                raise DatasetError(f"meta lists episode {one.number} twice. Remove one of the two.")
        if subset is not None:
            return self._subset(episodes, subset)
        if len(episodes) != (total := _field(INFO, self.info, "total_episodes", int)):
            raise DatasetError(
                f"{INFO} counts {total:,} episodes, and meta lists {len(episodes):,}. {PARTIAL}. If you removed some "
                "on purpose, correct total_episodes."
            )
        return episodes

    def _subset(self, episodes: list[EpisodeEntry], subset: str) -> list[EpisodeEntry]:
        splits = self.info["splits"] if isinstance(self.info.get("splits"), dict) else {}
        if of_task := [episode for episode in episodes if normalize("NFC", subset) in episode.tasks]:
            return of_task
        if not _RANGES.fullmatch(ranges := str(splits.get(subset, subset))):
            tasks = dict.fromkeys(task for episode in episodes for task in episode.tasks)
            raise DatasetError(
                f"It has no subset {subset!r}. Choose from the splits {listing(splits)}, from the tasks "
                f"{listing(tasks)}, or give the episodes' numbers, as in '0:10,12'."
            )
        chosen, by_number = {}, {episode.number: episode for episode in episodes}
        for start, _, stop in (part.partition(":") for part in ranges.split(",")):
            for number in range(int(start), int(stop) if stop else int(start) + 1):
                if number not in by_number:
                    raise DatasetError(f"The subset {subset!r} has episode {number}, which meta does not list.")
                chosen[number] = by_number[number]
        return [chosen[number] for number in sorted(chosen)]

    def _from_lines(self, cameras: list[str]) -> Iterator[EpisodeEntry]:
        chunk_size = max(1, _field(INFO, self.info, "chunks_size", int))
        # Not splitlines(), since a task's text may hold other kinds of line break.
        for line, text in enumerate(self._text(_EPISODES).split("\n"), 1):
            if text.strip():
                record = _parsed(where := f"Line {line} of {_EPISODES}", text)
                number = _field(where, record, "episode_index", int)
                fields = {"episode_index": number, "episode_chunk": number // chunk_size}
                videos = {key: VideoPlace(self._path("video_path", video_key=key, **fields)) for key in cameras}
                length = _field(where, record, "length", int)
                yield EpisodeEntry(number, length, _tasks(record), self._path("data_path", **fields), videos)

    def _from_tables(self, cameras: list[str]) -> Iterator[EpisodeEntry]:
        names = sorted(x.relative_to(self.folder).as_posix() for x in self.folder.glob("meta/episodes/*/*.parquet"))
        if not names:
            raise DatasetError(f"'meta/episodes' holds no tables. {PARTIAL}, or finalize() a recording of your own.")
        for file in (File.inside(self.folder, name) for name in names):
            with parsing(f"'{file.name}'"), import_arrow("pyarrow.parquet").ParquetFile(file.path) as parquet:
                columns = [name for name in parquet.schema_arrow.names if not name.startswith("stats/")]
                Budget(file.stamp[0], None).spend(unpacked_size(file.path, columns), file.name)
                records = parquet.read(columns, use_threads=False).to_pylist()
            for record in records:
                yield self._table_entry(f"A row of {file.name}", record, cameras)

    def _table_entry(self, where: str, record: dict[str, Any], cameras: list[str]) -> EpisodeEntry:
        def indices(prefix: str) -> dict[str, int]:
            return {name: _field(where, record, f"{prefix}/{name}", int) for name in ("chunk_index", "file_index")}

        def place(key: str) -> VideoPlace:
            start, stop = (_field(where, record, f"videos/{key}/{end}_timestamp", float) for end in ("from", "to"))
            return VideoPlace(self._path("video_path", video_key=key, **indices(f"videos/{key}")), start, stop)

        number, length = (_field(where, record, name, int) for name in ("episode_index", "length"))
        data_file = self._path("data_path", **indices("data"))
        return EpisodeEntry(number, length, _tasks(record), data_file, {key: place(key) for key in cameras})

    def _path(self, name: str, **fields: object) -> str:
        """Python's own formatting would follow attributes, and pad to any width."""
        template = _field(INFO, self.info, name, str)
        with suppress(ValueError):
            parts = (part[1:] for part in string.Formatter().parse(template) if part[1] is not None)
            if all(field in fields and _WIDTH.fullmatch(spec or "") and not how for field, spec, how in parts):
                return template.format(**fields)
        raise DatasetError(
            f"{INFO} has the {name} {template!r:.200}, which may hold only the fields {list(fields)}, each with a "
            f"width such as :03d. {_CORRECT}"
        )

    def _text(self, name: str) -> str:
        file = File.inside(self.folder, name)
        if file.stamp[0] > _MAX_TEXT_BYTES:
            raise DatasetError(f"{name} is larger than the limit of {_MAX_TEXT_BYTES:,} bytes. {DAMAGED}")
        with parsing(name):
            try:
                return file.path.read_text("utf-8-sig")
            except UnicodeError:
                raise DatasetError(f"{name} is not UTF-8 text. Save it again as UTF-8.") from None


def _parsed(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{where} is not JSON ({error}). {_CORRECT}") from None


def _field(where: str, record: Any, key: str, kind: type) -> Any:
    """No number may be negative. A whole number may be written as 3.0, as pandas does."""
    if not isinstance(record, dict) or key not in record:
        raise DatasetError(f"{where} lacks '{key}'. {_CORRECT}")
    value = record[key]
    if kind in (int, float):
        fits = type(value) in (int, float) and 0 <= value < 2**53 and (kind is float or value == math.floor(value))
    else:
        fits = isinstance(value, kind)
    if not fits:
        wanted = {int: "a whole number", float: "a number", str: "a text", dict: "a table"}[kind]
        raise DatasetError(f"{where} has {key} = {value!r:.80}, where {wanted} belongs. {_CORRECT}")
    return kind(value)


def _kind(where: str, feature: Any) -> str:
    if not re.fullmatch("[a-z0-9_]+", kind := _field(where, feature, "dtype", str)):
        raise DatasetError(f"{where} has the dtype {kind!r:.80}, and not one such as 'video' or 'float32'. {_CORRECT}")
    return kind


def _tasks(record: dict[str, Any]) -> list[str]:
    tasks = record.get("tasks")
    return [normalize("NFC", x) for x in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(x, str)]
