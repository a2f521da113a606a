"""The loop around the engine: it counts, shows progress, and pauses wherever a run can be logged, saved or stopped."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeAlias, TypeVar

from hotloop.errors import RankError
from hotloop.graphs import heartbeat
from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.training.engine import Engine
from hotloop.training.phase import Phase
from hotloop.training.progress import ProgressBar
from hotloop.training.signals import GivenUp, Signals

# Reasons to stop. Of the ranks' reasons the largest counts, and a signal's is SIGNALLED plus its number.
ASKED, FAILED, SIGNALLED = 1, 2, 128
_BATCHES_BETWEEN_VOTES = 32  # how often ranks ask each other whether to stop
_BATCHES_IN_A_TURN = 16  # if none of them waits for the GPU, since a change of turns costs the host as much as one

Result = TypeVar("Result")
# Work that pauses wherever another run may have a turn. It yields the steps or updates that each turn has added.
Turns: TypeAlias = Generator[int, None, Result]


def without_pause(turns: Turns[Result]) -> Result:
    while True:
        try:
            next(turns)
        except StopIteration as end:
            return end.value


class Loop:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.signals = engine, Signals()
        self._asked_to_stop = self._takes_turns = self._is_in_a_call = False
        self._failure: BaseException | None = None

    @contextmanager
    def among_others(self, signals: Signals) -> Iterator[None]:
        """Within this, the loop takes turns with others. The caller shows progress, and acts on the `signals`."""
        own, self.signals, self._takes_turns = self.signals, signals, True
        try:
            yield
        finally:
            self.signals, self._takes_turns = own, False

    @property
    def is_running(self) -> bool:
        return self._takes_turns or self._is_in_a_call

    def stop(self) -> None:
        self._asked_to_stop = True

    @property
    def reason_to_stop(self) -> int:
        """This rank's own, or 0."""
        if self.signals.received:
            return SIGNALLED + self.signals.received
        return FAILED if self._failure is not None else ASKED if self._asked_to_stop else 0

    @contextmanager
    def running(self, phase: Phase, end: int, saves: bool, shows_progress: bool) -> Iterator[ProgressBar]:
        """Within this, a signal only asks the loop to stop. Only Ctrl-C is caught, unless the run `saves`."""
        bar = ProgressBar(phase, end, shows_progress and not self._takes_turns, self.engine.agent.progress_figures)
        self._failure, self._is_in_a_call, collector = None, True, self.engine.collector
        if collector is not None and self.engine.ranks.count > 1:
            collector.deferring = self.errors_deferred
        try:
            with self.signals.caught(saves), bar, self.engine.ranks.watched():
                yield bar
        finally:
            if collector is not None:
                collector.deferring = None
            phase.asked, self._asked_to_stop, self._is_in_a_call = min(phase.asked, phase.done), False, False

    @contextmanager
    def errors_deferred(self) -> Iterator[None]:
        """For work that no other rank waits for. If it fails or is given up, all ranks stop and save before `leave`."""
        try:
            with self.signals.may_give_up():
                yield
        except GivenUp:
            pass
        except GeneratorExit:  # turns that are abandoned must not go on to log and save
            raise
        except BaseException as error:
            self._failure = self._failure or error

    def advance(
        self,
        phase: Phase,
        end: int,
        intervals: list[int],
        bar: ProgressBar,
        on_pause: Callable[[int], None],
        on_round: Callable[[], object] | None = None,
    ) -> Turns[int]:
        """Run to `end`, and call `on_pause` after each multiple of an interval, with the count at the last pause.

        Before that, `on_round` is called if one of the agent's rounds has just ended.
        Gives the reason for which any rank has stopped, or 0.
        """
        engine, ranks = self.engine, self.engine.ranks
        if ranks.count > 1:
            batch = engine.num_envs * ranks.count if phase.is_online else 1
            intervals = [*intervals, _BATCHES_BETWEEN_VOTES * batch]
        # A rank that left in the middle of a step could not take part in saving.
        with self.errors_deferred() if ranks.count == 1 else nullcontext():
            if phase.is_online:
                engine.anneal(phase.done // ranks.count, math.ceil(phase.horizon / ranks.count))
            while phase.done < end and not ranks.largest(self.reason_to_stop):
                since = phase.done
                round_end = end if on_round is None else engine.end_of_round(since // ranks.count) * ranks.count
                pause = min([end, round_end, *map(phase.next_multiple, intervals)])
                if self._takes_turns:
                    yield from self._take_turns_until(pause, phase, end, bar)
                else:
                    self._run_until(pause, phase, end, bar)
                with self.signals.may_give_up(False):
                    if on_round is not None and phase.done == round_end:
                        with self.errors_deferred():
                            on_round()
                    on_pause(since)
        return ranks.largest(self.reason_to_stop)

    @staticmethod
    def is_signal(reason: int) -> bool:
        return reason > SIGNALLED

    def note(self, message: str) -> bool:
        """Add to the error that ends the run, if there is one."""
        if self._failure is not None and not self.signals.received:
            self._failure.add_note(message)
        return self._failure is not None and not self.signals.received

    def leave(self, reason: int) -> None:
        """Raise whatever ended the run, once it is saved. After a signal, an error is most likely its effect."""
        if reason > SIGNALLED or self.signals.received:
            self._failure = None
        if self._takes_turns and self.signals.received:
            raise GivenUp  # the others must see the signal too
        self.signals.leave(max(0, reason - SIGNALLED))
        self.raise_failure()
        if reason == FAILED:
            raise RankError("Another rank has failed, so this one stops too. That rank's own error names the cause.")

    def raise_failure(self) -> None:
        """Raise the error that was deferred, if there is one."""
        failure, self._failure = self._failure, None
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # or its traceback would keep this frame, and so the whole trainer, in a cycle

    def _take_turns_until(self, pause: int, phase: Phase, end: int, bar: ProgressBar) -> Turns[None]:
        """A turn also ends before each pause, so that a GPU has caught up by the time that the log reads from it."""
        engine = self.engine
        if takes_shortcuts(engine.mode.device):
            length = pause  # there is no GPU to keep busy
        elif phase.is_online:
            only_launches = engine.env is not None and engine.env.capturable and engine.agent.controller.plan_steps == 1
            length = engine.num_envs * (_BATCHES_IN_A_TURN if only_launches else 1)
        else:
            length = _BATCHES_IN_A_TURN
        while phase.done < pause and not self.reason_to_stop:
            before = phase.done
            self._run_until(min(pause, before + length), phase, end, bar)
            with self.signals.may_give_up(False):
                yield phase.done - before

    def _run_until(self, pause: int, phase: Phase, end: int, bar: ProgressBar) -> None:
        engine, is_alone = self.engine, self.engine.ranks.count == 1
        # The engine counts only its own rank's steps, but every rank takes part in each update of pretraining.
        advance, sharers = (engine.step, engine.ranks.count) if phase.is_online else (engine.pretrain, 1)
        own_end, own_total = math.ceil(end / sharers), math.ceil(phase.horizon / sharers)
        with (
            engine.network_rng.as_global(),
            engine.stepping(phase.done // sharers) if phase.is_online else nullcontext(),
        ):
            try:
                while phase.done < pause and not (is_alone and self.reason_to_stop):
                    phase.done = advance(phase.done // sharers, own_end, own_total) * sharers
                    heartbeat.beat()
                    bar.advance()
            finally:
                if phase.is_online:  # steps that were stored count, even if learning from them then failed
                    phase.done = engine.stored_steps * sharers
