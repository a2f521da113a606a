"""A camera's frames in MP4 files. A frame is known by its number, so that no rounding adds up along a file."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hotloop.data.checks import DAMAGED, parsing
from hotloop.data.files import PARTIAL, File
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import Column, Cursor, Reading
from hotloop.system.extras import import_extra
from hotloop.trees import Tree

MOST_DRIFT = 0.25  # of the time between two frames
_WORTH_SEEKING = 8  # frames; fewer are quicker to decode


class Video(NamedTuple):
    file: File
    frames: int
    shape: tuple[int, int, int]

    @classmethod
    def probed(cls, file: File, fps: float) -> "Video":
        """Reads only the file's index and its last frames."""
        with parsing(str(file.path)), _opened(file) as (container, stream):
            count, shape = stream.frames, (stream.height, stream.width, 3)
            container.seek((stream.start_time or 0) + (stream.duration or 0), stream=stream)
            packets = [(x.pts, x.is_corrupt) for x in container.demux(stream) if x.size]
            if not packets or any(is_corrupt for _, is_corrupt in packets):
                raise DatasetError(f"The video '{file.name}' is cut off. {PARTIAL}.")
            last = float(max(time for time, _ in packets) * stream.time_base)
        if count and abs(count - 1 - last * fps) > MOST_DRIFT:  # a fragmented file does not count its frames
            raise DatasetError(
                f"The timestamps of '{file.name}' drift: the last of its {count:,} frames comes at {last:.3f} s, and "
                f"at the dataset's {fps:g} frames a second it belongs at {(count - 1) / fps:.3f} s. If the file is "
                "whole, correct fps in meta/info.json, or encode the video again at that constant rate."
            )
        return cls(file, round(last * fps) + 1, shape)


class Clip(NamedTuple):
    """One episode's frames."""

    video: Video
    first: int
    length: int


class VideoColumn(Column):
    def __init__(self, clips: list[Clip], fps: float) -> None:
        self.clips, self.fps, self.starts = clips, fps, np.cumsum([0, *(clip.length for clip in clips)])
        self.shape, self.dtype = (int(self.starts[-1]), *clips[0].video.shape), np.dtype(np.uint8)
        if video := next((clip.video for clip in clips if clip.video.shape != self.shape[1:]), None):
            raise DatasetError(
                f"'{video.file.name}' has frames of {video.shape[:2]}, and '{clips[0].video.file.name}' of "
                f"{self.shape[1:3]}. Encode one camera's videos at one size."
            )

    def open(self, reading: Reading) -> Cursor:
        decoder = reading.enter_context(closing(_Decoder(self.fps)))

        def read(start: int, stop: int) -> np.ndarray:
            images = np.empty((stop - start, *self.shape[1:]), np.uint8)
            rows = np.arange(start, stop)
            for i, number in enumerate((np.searchsorted(self.starts, rows, "right") - 1).tolist()):
                clip = self.clips[number]
                images[i] = decoder.frame(clip.video, clip.first + start + i - int(self.starts[number]))
            return images

        return read

    def fingerprint(self) -> Tree:
        files = dict.fromkeys(clip.video.file for clip in self.clips)
        return [file.digest() for file in files], np.array([clip[1:] for clip in self.clips])


class _Decoder:
    """Keeps one file open, and seeks only if the frame that is wanted is not just ahead."""

    def __init__(self, fps: float) -> None:
        self.fps, self.number = fps, -1
        self.video: Video | None = None
        self.frames: Any = None
        self.image = np.empty(0)

    def frame(self, video: Video, number: int) -> np.ndarray:
        if video is not self.video or not 0 <= number - self.number < _WORTH_SEEKING:
            self.close()
            self.video, self.number, self.frames = video, number - 1, _frames_from(video, number, self.fps)
        while self.number < number:
            self.image, self.number = next(self.frames), self.number + 1
        return self.image

    def close(self) -> None:
        if self.frames is not None:
            self.frames.close()


def _frames_from(video: Video, number: int, fps: float) -> Iterator[np.ndarray]:
    where = str(video.file.path)
    with parsing(where), _opened(video.file) as (container, stream):
        # Threads decode whole jobs side by side, which scales better than the codec's own.
        av, stream.thread_count = _import_av(), 1
        threads = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 18 else {}
        to_rgb = partial(av.video.reformatter.VideoReformatter().reformat, format="rgb24", **threads)
        frames_per_tick = float(stream.time_base * fps)
        for frame in _decoded_from(container, stream, int((number + MOST_DRIFT) / frames_per_tick)):
            if (time := frame.pts * frames_per_tick) < number - 0.5:
                continue
            if abs(time - number) > MOST_DRIFT:
                raise DatasetError(
                    f"The timestamps of {where} drift: frame {number:,} belongs at {number / fps:.3f} s, and the next "
                    f"comes at {time / fps:.3f} s. Encode the video again at a constant {fps:g} frames a second."
                )
            if frame.is_corrupt or (frame.height, frame.width, 3) != video.shape:
                break
            yield to_rgb(frame).to_ndarray()
            number += 1
    raise DatasetError(f"Frame {number:,} of {where} cannot be decoded. {DAMAGED}")


def _decoded_from(container: Any, stream: Any, tick: int) -> Iterator[Any]:
    """From a frame at or before `tick`. A seek goes by the order of decoding, and so can land after the one wanted."""
    lead = 0
    while True:
        container.seek(max(0, tick - lead), stream=stream)
        first = next(frames := container.decode(stream), None)
        if first is None or first.pts <= tick or lead >= tick:
            return chain([first] if first else [], frames)
        lead = 2 * lead + first.pts - tick


@contextmanager
def _opened(file: File) -> Iterator[tuple[Any, Any]]:
    """The format is fixed, or a playlist with this name could have other files and addresses opened."""
    with _import_av().open(f"file:{file.unchanged()}", format="mp4") as container:
        if not container.streams.video:
            raise DatasetError(f"'{file.name}' holds no video. {DAMAGED}")
        yield container, container.streams.video[0]


def _import_av() -> Any:
    return import_extra("av", "robot", "A dataset with videos")
