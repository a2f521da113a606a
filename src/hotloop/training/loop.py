"""The loop round the engine: it counts, logs, evaluates, checkpoints, and stops where it can be saved."""

import math
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hotloop.contract import Clock
from hotloop.errors import CheckpointError, warn
from hotloop.runtime import heartbeat
from hotloop.training.interrupts import leave_for, signals_deferred
from hotloop.training.phase import Phase
from hotloop.training.progress import ProgressBar
from hotloop.training.run_folder import BEST, CHECKPOINT, RunFolder

if TYPE_CHECKING:
    from hotloop.training.trainer import Trainer

_ASKED = 1  # a reason to stop, beside the numbers of the signals
_BATCHES_BETWEEN_VOTES = 32  # how often ranks ask each other whether to stop


class Loop:
    """Only the first rank writes, evaluates and calls `on_log`."""

    def __init__(self, trainer: "Trainer", folder: RunFolder | None, offline: Phase, online: Phase) -> None:
        self.trainer, self.folder, self.offline, self.online = trainer, folder, offline, online
        self.best, self._stopping, self._leads = -math.inf, 0, trainer.ranks.index == 0

    def stop(self, reason: int = _ASKED) -> None:
        self._stopping = max(self._stopping, reason)

    def run(self, phase: Phase, count: int | None, record: Callable[[], dict[str, Any]]) -> dict[str, float]:
        trainer, folder = self.trainer, self.folder
        end, total = phase.plan(count)
        trainer.ranks.require_same({phase.unit: end})
        signals = (signal.SIGINT, signal.SIGTERM) if folder else (signal.SIGINT,)
        self._timed_from, self._row = (time.perf_counter(), phase.done), self._counters()
        try:
            if folder and self._leads:
                folder.open(record(), self.offline.done + self.online.done)
                if trainer.eval_every:
                    folder.claim(BEST)
            with (
                signals_deferred(signals, self.stop),
                ProgressBar(phase, end, trainer.progress) as self._bar,
                trainer.ranks.watched(),
            ):
                self._advance(phase, end, total)
                stop = trainer.ranks.largest(self._stopping)
                if stop > _ASKED and folder:
                    self._checkpoint(folder)
                elif phase.done > phase.logged:
                    self._log(phase)
        finally:
            phase.asked, self._stopping = min(phase.asked, phase.done), 0
            if folder:
                folder.flush()
        leave_for(stop)
        return self._row

    def _advance(self, phase: Phase, end: int, total: int) -> None:
        """The engine counts only its own rank's steps, but every rank takes part in each update of pretraining."""
        trainer, is_online = self.trainer, phase is self.online
        engine, ranks = trainer.engine, trainer.ranks
        advance, sharers = (engine.step, ranks.count) if is_online else (engine.pretrain, 1)
        own_end, own_total = math.ceil(end / sharers), math.ceil(total / sharers)
        between_votes = _BATCHES_BETWEEN_VOTES * (engine.num_envs * sharers if is_online else 1)
        if is_online:
            engine.agent.anneal(clock := Clock(phase.done // sharers, phase.done // sharers, own_total))
            engine.agent.due(clock)  # an agent that cannot learn online says so here, before any step
        intervals = [trainer.log_every or phase.log_interval, trainer.eval_every, trainer.checkpoint_every]
        intervals += [between_votes] * (ranks.count > 1)
        while phase.done < end and not ranks.largest(self._stopping):
            since, pause = phase.done, min([end, *(phase.next_multiple(every) for every in intervals if every)])
            while phase.done < pause and not (self._stopping and ranks.count == 1):
                phase.done = advance(phase.done // sharers, own_end, own_total) * sharers
                heartbeat.beat()
                self._bar.advance()
            self._periodic(phase, since)

    def _periodic(self, phase: Phase, since: int) -> None:
        """Saving comes last, so that a resumed run repeats no row."""
        trainer = self.trainer
        evaluating = phase.passed(trainer.eval_every, since)
        if evaluating or phase.passed(trainer.log_every or phase.log_interval, since):
            self._log(phase, evaluating)
        if self.folder and phase.passed(trainer.checkpoint_every, since):
            try:
                self._checkpoint(self.folder)
            except CheckpointError as error:
                warn(f"{error} Training goes on.")

    @heartbeat.resting()
    def _log(self, phase: Phase, evaluating: bool = False) -> None:
        trainer, (then, done_then) = self.trainer, self._timed_from
        row = self._counters() | trainer.engine.means(with_episodes=phase is self.online)
        row[f"{phase.unit}_per_second"] = (phase.done - done_then) / (time.perf_counter() - then)
        row |= trainer.agent.report(row)
        phase.logged = phase.done
        if evaluating and self._leads:
            row |= self._evaluate_and_keep_the_best()
        if self.folder and self._leads:
            self.folder.write(row)
        trainer.engine.check()
        if trainer.on_log is not None and self._leads:
            trainer.on_log(dict(row))
        self._bar.latest |= row
        self._timed_from, self._row = (time.perf_counter(), phase.done), row

    def _counters(self) -> dict[str, float]:
        pretrained = {"pretrained": float(self.offline.done)} if self.offline.done else {}
        return {"steps": float(self.online.done), "updates": float(self.trainer.updates)} | pretrained

    def _evaluate_and_keep_the_best(self) -> dict[str, float]:
        score = self.trainer.evaluate(self.trainer.eval_episodes)
        if score.mean_return > self.best:
            self.best = score.mean_return
            if self.folder:
                self.trainer.policy.save(self.folder.claim(BEST))
        success = {} if score.success_rate is None else {"eval_success_rate": score.success_rate}
        return {"eval_return": score.mean_return} | success

    @heartbeat.resting()
    def _checkpoint(self, folder: RunFolder) -> None:
        self.trainer.save(folder.claim(CHECKPOINT) if self._leads else folder.path / CHECKPOINT)
