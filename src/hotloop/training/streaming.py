"""Moving a streamed dataset along between updates, and saying when it holds a run back."""

import time
from functools import cached_property

from hotloop.contract import Clock
from hotloop.errors import warn
from hotloop.replay.stream import Stream
from hotloop.training.updater import Updater

_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE = 30.0, 0.25  # of waiting


class StreamingUpdater(Updater):
    """The updater of a run whose dataset's images stay on disk."""

    _began: float | None = None
    _has_warned_of_waiting = False

    @cached_property
    def streams(self) -> list[Stream]:
        return [module for module in self.agent.modules() if isinstance(module, Stream)]

    def learn(self, clock: Clock) -> None:
        self._advance()
        super().learn(clock)

    def pretrain(self, clock: Clock) -> None:
        if clock.previous == 0:
            self._warn_of_unseen_frames(clock.total)
        self._advance()
        super().pretrain(clock)

    def _advance(self) -> None:
        for stream in self.streams:
            stream.advance(self.updates)
            self._began = self._began or time.perf_counter()
            if stream.seconds_waited > _NOTICEABLE_SECONDS and not self._has_warned_of_waiting:
                self._warn_of_waiting(stream, stream.seconds_waited / (time.perf_counter() - self._began))

    def _warn_of_waiting(self, stream: Stream, share: float) -> None:
        if share > _NOTICEABLE_SHARE:
            self._has_warned_of_waiting = True
            warn(
                f"The run has spent {share:.0%} of its time waiting for the dataset's images. Give load_dataset a "
                f"refresh= below {stream.settings.refresh}, or more cores, or a memory= that holds them all."
            )

    def _warn_of_unseen_frames(self, updates: int) -> None:
        for stream in self.streams:
            if (seen := stream.capacity + updates * stream.settings.refresh) < stream.schedule.frames:
                needed = -(-(stream.schedule.frames - stream.capacity) // updates)
                warn(
                    f"These {updates:,} updates will see only {seen / stream.schedule.frames:.0%} of the streamed "
                    f"dataset. Pretrain for longer, or give load_dataset refresh={needed} or more. If more calls of "
                    "pretrain() follow, give their whole length as pretrain_updates."
                )
