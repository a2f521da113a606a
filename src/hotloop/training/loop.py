"""The loop round the engine: it counts, shows progress, and pauses wherever a run can be logged, saved or stopped."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hotloop.contract import Clock
from hotloop.graphs import heartbeat
from hotloop.training.engine import Engine
from hotloop.training.phase import Phase
from hotloop.training.progress import ProgressBar
from hotloop.training.signals import signals_deferred

ASKED = 1  # a reason to stop, beside the numbers of the signals
_BATCHES_BETWEEN_VOTES = 32  # how often ranks ask each other whether to stop


class Loop:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.stopping = engine, 0

    def stop(self, reason: int = ASKED) -> None:
        self.stopping = max(self.stopping, reason)

    @contextmanager
    def running(self, phase: Phase, end: int, saves: bool, shows_progress: bool) -> Iterator[ProgressBar]:
        """Within this, a signal only asks the loop to stop. SIGTERM is left alone unless the run `saves`."""
        signals = (signal.SIGINT, signal.SIGTERM) if saves else (signal.SIGINT,)
        bar = ProgressBar(phase, end, shows_progress, self.engine.agent.progress_figures)
        try:
            with signals_deferred(signals, self.stop), bar, self.engine.ranks.watched():
                yield bar
        finally:
            phase.asked, self.stopping = min(phase.asked, phase.done), 0

    def advance(
        self,
        phase: Phase,
        end: int,
        total: int,
        intervals: list[int],
        bar: ProgressBar,
        on_pause: Callable[[int], None],
    ) -> int:
        """Run to `end`, and call `on_pause` after each multiple of an interval, with the count at the last pause.

        Gives the reason for which any rank has asked to stop, or 0.
        """
        engine, ranks, is_online = self.engine, self.engine.ranks, phase.unit == "steps"
        # The engine counts only its own rank's steps, but every rank takes part in each update of pretraining.
        advance, sharers = (engine.step, ranks.count) if is_online else (engine.pretrain, 1)
        own_end, own_total = math.ceil(end / sharers), math.ceil(total / sharers)
        if ranks.count > 1:
            intervals = [*intervals, _BATCHES_BETWEEN_VOTES * (engine.num_envs * sharers if is_online else 1)]
        if is_online:
            engine.agent.anneal(Clock(phase.done // sharers, phase.done // sharers, own_total))
        while phase.done < end and not ranks.largest(self.stopping):
            since, pause = phase.done, min([end, *map(phase.next_multiple, intervals)])
            with engine.network_rng.as_global():
                while phase.done < pause and not (self.stopping and ranks.count == 1):
                    phase.done = advance(phase.done // sharers, own_end, own_total) * sharers
                    heartbeat.beat()
                    bar.advance()
            on_pause(since)
        return ranks.largest(self.stopping)
