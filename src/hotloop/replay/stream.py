"""A dataset's images, passing from the disk through a ring of fixed size on the device.

The episodes are laid end to end, in a new random order for each pass. After n updates the ring holds the frames that
end `n * refresh` frames further along that line than at the start, and the episodes that lie wholly among them can
be drawn. So what is drawn follows from the seed and the count of updates, however fast the disk is.
"""

import time
from collections import deque
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop.errors import CapacityError, DatasetError, SettingError
from hotloop.graphs import heartbeat
from hotloop.graphs.faults import Fault
from hotloop.graphs.state import DeviceModule
from hotloop.replay.on_disk import MOST_READERS, ROWS_PER_JOB, DiskRows, Streaming, read_into, reader_pool
from hotloop.system.devices import free_bytes

FEWEST_FRAMES = 128  # that the allowance must hold
_PIECES_IN_RING = 8  # at least
_MOST_BEFORE, _MOST_AFTER = 32, 128


class Piece(NamedTuple):
    """An episode, or a part of a long one. Frames around a part come with it, so its windows are the episode's."""

    start: int
    stop: int
    drawn_start: int
    drawn_stop: int


class Schedule:
    """The endless line of pieces. A piece's number counts from the start of the first pass, and so does a position."""

    def __init__(self, live: np.ndarray, longest: int, seed: int) -> None:
        self.before, self.after = min(longest // 16, _MOST_BEFORE), min(longest // 4, _MOST_AFTER)
        self.pieces: list[Piece] = []
        finals = np.flatnonzero(~live).tolist()
        for first, final in zip([0, *(x + 1 for x in finals)], finals, strict=False):
            size = longest if final - first < longest else longest - self.before - self.after
            for start in range(first, final, size):
                stop = min(start + size, final)
                self.pieces.append(
                    Piece(max(first, start - self.before), min(final + 1, stop + self.after), start, stop)
                )
        self.cuts_episodes = any(live[piece.drawn_stop] for piece in self.pieces)
        sizes = np.array([piece.stop - piece.start for piece in self.pieces])
        self.frames = int(sizes.sum())  # in one pass

        @lru_cache(4)
        def one_pass(number: int) -> tuple[np.ndarray, np.ndarray]:
            order = np.random.default_rng([seed, number]).permutation(len(sizes))
            return order, number * self.frames + sizes[order].cumsum() - sizes[order]

        self._one_pass = one_pass

    def __getitem__(self, number: int) -> tuple[Piece, int]:
        """A piece, and the position of its first frame."""
        (order, positions), place = self._one_pass(number // len(self.pieces)), number % len(self.pieces)
        return self.pieces[order[place]], int(positions[place])

    def number_at(self, position: int) -> int:
        passes = position // self.frames
        return passes * len(self.pieces) + int(np.searchsorted(self._one_pass(passes)[1], position, "right")) - 1

    def wholly_between(self, start: int, stop: int) -> range:
        return range(self.number_at(start - 1) + 1 if start else 0, self.number_at(stop))

    def slots(self, start: int, stop: int) -> np.ndarray:
        """Those whose frames lie between two positions."""
        pieces = [self[number] for number in range(self.number_at(start), self.number_at(stop - 1) + 1)]
        skipped = start - pieces[0][1]
        return np.concatenate([np.arange(x.start, x.stop) for x, _ in pieces])[skipped : skipped + stop - start]


class Stream(DeviceModule):
    """Threads decode jobs of frames into pinned buffers, and `advance` copies them to the ring between two launches.

    No tensor ever moves, so a graph may read them. It has no state to save.
    """

    def __init__(self, images: list[DiskRows], live: np.ndarray, device: torch.device) -> None:
        super().__init__()
        self.images, self.settings, self.device = images, images[0].streaming or Streaming(), device
        frame_bytes = sum(x.nbytes for x in images) // len(live)
        frames = _frames_within(self.settings.memory, frame_bytes, device)
        self.job = min(frames // (8 * MOST_READERS), ROWS_PER_JOB)
        self.capacity = (frames - 1) // self.job * self.job - MOST_READERS * self.job
        self.schedule = Schedule(live, self.capacity // _PIECES_IN_RING, self.settings.seed)

        examples = [torch.from_numpy(np.zeros(x.shape[1:], x.dtype)) for x in images]
        # The ring's last row stays blank, for frames that are absent.
        self.ring = [x.new_zeros(self.capacity + 1, *x.shape, device=device) for x in examples]
        pinned = device.type == "cuda"
        self.staging = [
            torch.zeros(MOST_READERS, self.job, *x.shape, dtype=x.dtype, pin_memory=pinned) for x in examples
        ]
        self.row_of_slot = torch.full((len(live),), self.capacity, device=device)
        self.drawable = torch.zeros(self.capacity, dtype=torch.int64, device=device)  # a ring of slots
        self.span = torch.zeros(2, dtype=torch.int64, device=device)  # where they begin in it, and their count
        self.absent = Fault(DatasetError, f"{{count}} frame(s) that were read lay {self._beyond_reach}", device)
        self.seconds_waited = 0.0  # for the disk, not counting the first filling
        self._pool, self._jobs = reader_pool(), deque[Future[None]]()
        self._end: int | None = None  # the position after the ring's newest frame; None while the ring is not whole
        self._held, self._first_drawable, self._end_drawable = range(0), 0, 0
        self._has_started = False

    def advance(self, updates: int) -> None:
        """Hold the frames for the update that follows that many. This runs on the host, outside any graph."""
        end = self.capacity + updates * self.settings.refresh // self.job * self.job
        if end == self._end or self.device.type == "meta":
            return
        start, self._end = self._end, None
        if start is not None and end - self.capacity <= start < end:
            self.seconds_waited += self._load(start, end)
        else:
            self._restart(end - self.capacity)
            self._load(end - self.capacity, end)
        self._hold(self.schedule.wholly_between(end - self.capacity, end))
        self._end, self._has_started = end, True

    def draw(self, rows: int, generator: torch.Generator | None) -> Tensor:
        if not self._has_started and self.device.type != "meta":
            raise SettingError(
                "A streamed store is empty. Outside a trainer, call store.stream.advance(updates) first."
            )
        uniforms = torch.rand(rows, dtype=torch.float64, device=self.device, generator=generator)
        return self.drawable[(self.span[0] + (uniforms * self.span[1]).long()) % self.capacity]

    def rows_of(self, slots: Tensor) -> Tensor:
        """Their rows in the ring. A whole window may run into another episode, but a slot for each row may not."""
        rows = self.row_of_slot[slots]
        if self.schedule.cuts_episodes and slots.dim() == 1:
            self.absent.count.add_((rows == self.capacity).sum())
        return rows

    def require_reach(self, before: int, after: int) -> None:
        if self.schedule.cuts_episodes and (before > self.schedule.before or after > self.schedule.after):
            raise SettingError(f"A window of {before} steps before and {after} after reaches {self._beyond_reach}")

    def close(self) -> None:
        """Stop reading ahead. A later `advance` starts again."""
        self._end = None
        self._pool.shutdown(cancel_futures=True)
        self._pool, self._jobs = reader_pool(), deque()

    @property
    def _beyond_reach(self) -> str:
        return (
            f"beyond the {self.schedule.before} steps before and {self.schedule.after} after that come with each part "
            "of a long streamed episode. Give load_dataset more memory=, or use a shorter history, chunk or n_step."
        )

    def _restart(self, position: int) -> None:
        self.close()
        self.row_of_slot.fill_(self.capacity)
        self._held, self._first_drawable, self._end_drawable = range(0), 0, 0
        for job in range(MOST_READERS):
            self._submit(position + job * self.job)

    def _submit(self, position: int) -> None:
        slots, buffer = self.schedule.slots(position, position + self.job), position // self.job % MOST_READERS
        targets = [x[buffer].numpy() for x in self.staging]
        self._jobs.append(self._pool.submit(read_into, targets, [x[slots] for x in self.images]))

    def _load(self, start: int, end: int) -> float:
        """Gives the seconds that it waited."""
        waited = 0.0
        for position in range(start, end, self.job):
            began = time.perf_counter()
            self._jobs.popleft().result()
            waited += time.perf_counter() - began
            for ring, staging in zip(self.ring, self.staging, strict=True):
                # The copy waits for the updates that still read these rows, and has ended before the buffer is reused.
                ring.narrow(0, position % self.capacity, self.job).copy_(staging[position // self.job % MOST_READERS])
            self._submit(position + MOST_READERS * self.job)
            heartbeat.beat()
        return waited

    def _hold(self, numbers: range) -> None:
        """Make these pieces the ones that can be drawn. A frame that two of them share is read from the later."""
        for number in range(self._held.start, min(self._held.stop, numbers.start)):
            piece, position = self.schedule[number]
            rows = self.row_of_slot[piece.start : piece.stop]
            rows.masked_fill_(rows == self._wrapped(position, len(rows)), self.capacity)
            self._first_drawable += piece.drawn_stop - piece.drawn_start
        for number in range(max(self._held.stop, numbers.start), numbers.stop):
            piece, position = self.schedule[number]
            self.row_of_slot[piece.start : piece.stop] = self._wrapped(position, piece.stop - piece.start)
            slots = torch.arange(piece.drawn_start, piece.drawn_stop, device=self.device)
            self.drawable[self._wrapped(self._end_drawable, len(slots))] = slots
            self._end_drawable += len(slots)
        self.span.copy_(torch.tensor([self._first_drawable, self._end_drawable - self._first_drawable]))
        self._held = numbers

    def _wrapped(self, start: int, count: int) -> Tensor:
        return torch.arange(start, start + count, device=self.device) % self.capacity


def _frames_within(memory: int, frame_bytes: int, device: torch.device) -> int:
    if memory < FEWEST_FRAMES * frame_bytes:
        raise CapacityError(
            f"Each step's images take {frame_bytes:,} bytes, and streaming needs room for {FEWEST_FRAMES} steps. Give "
            f"load_dataset memory={FEWEST_FRAMES * frame_bytes} or more, or shrink the images with map_observations."
        )
    if memory > (free := free_bytes(device)):
        raise CapacityError(
            f"The dataset may use {memory:,} bytes for its images, but {free:,} are free on {device}. "
            "Give load_dataset a smaller memory=."
        )
    return memory // frame_bytes
