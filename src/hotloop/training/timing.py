"""Where a run's time goes."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hotloop.envs.host import HostEnv
from hotloop.runtime.graphs import WARM_UP_CALLS
from hotloop.training.trainer import Trainer

PARTS = ("environment", "transfer", "acting", "storing", "update", "other")
_WARM_ROUNDS = 2 * WARM_UP_CALLS


class Timing(NamedTuple):
    steps_per_second: float  # over all ranks, in the loop as it really runs
    updates_per_second: float
    parts: dict[str, float]  # seconds for each step, with every part run by itself and waited for
    one_graph: bool  # whether the real loop joins environment, acting and storing
    overlaps: bool  # whether the real loop updates while the simulators step


def time_pretraining(trainer: Trainer, seconds: float) -> float:
    """Updates a second. This and `time_training` use the trainer up."""
    loop = _Loop(trainer, trainer.engine.pretrain, 1, trainer.pretrain_updates or 1)
    loop.warm_up(seconds)
    count, elapsed = loop.run_for(seconds)
    return count / elapsed


def time_training(trainer: Trainer, seconds: float) -> Timing:
    """Once updates have begun: `seconds` of the real loop, and then `seconds` of its parts in turn."""
    engine, ranks = trainer.engine, trainer.ranks.count
    one_graph, overlaps = bool(engine.env and engine.env.capturable), engine.overlaps
    total = math.ceil((trainer.total_steps or 1) / ranks)
    loop, pretrained = _Loop(trainer, engine.step, trainer.agent.round_steps * engine.num_envs, total), engine.updates
    while engine.updates == pretrained and loop.done < total:
        loop.round()
    loop.warm_up(seconds)
    updates = engine.updates
    steps, elapsed = loop.run_for(seconds)
    speeds = steps * ranks / elapsed, (engine.updates - updates) / elapsed

    watch = _take_apart(trainer)
    loop.warm_up(seconds)
    watch.seconds = dict.fromkeys(PARTS, 0.0)
    watch.switch_to("other", counting=False)
    steps, _ = loop.run_for(seconds)
    engine.check()
    return Timing(
        *speeds, {part: spent / (steps * ranks) for part, spent in watch.seconds.items()}, one_graph, overlaps
    )


class _Loop:
    """Runs in whole rounds, so that a rollout is never timed without its updates."""

    def __init__(self, trainer: Trainer, advance: Callable[[int, int, int], int], size: int, total: int) -> None:
        self.device, self.ranks = trainer.device, trainer.ranks
        self.advance, self.size, self.total, self.done = advance, size, total, 0

    def round(self) -> None:
        end = self.done + self.size
        while self.done < end:
            self.done = self.advance(self.done, end, self.total)

    def warm_up(self, seconds: float) -> None:
        """Until the graphs are captured, and a little longer for work that is only due now and then."""
        for _ in range(_WARM_ROUNDS):
            self.round()
        self.run_for(seconds / 4)

    def run_for(self, seconds: float) -> tuple[int, float]:
        before, start, rounds = self.done, _now(self.device), 1
        while True:
            for _ in range(rounds):
                self.round()
            elapsed = self.ranks.largest(round((_now(self.device) - start) * 1e9)) / 1e9
            if elapsed >= seconds:
                return self.done - before, elapsed
            rounds *= 2 if elapsed < seconds / 8 else 1  # reading the clock waits for the device, so do it seldom


class _Stopwatch:
    """Gives each moment to exactly one part."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.part, self.since = device, "other", _now(device)
        self.seconds = dict.fromkeys(PARTS, 0.0)

    def switch_to(self, part: str, counting: bool = True) -> None:
        now = _now(self.device)
        self.seconds[self.part] += (now - self.since) * counting
        self.part, self.since = part, now

    def charge(self, part: str, owner: Any, *methods: str) -> None:
        def timed(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                outer = self.part
                self.switch_to(part)
                result = method(*args)
                self.switch_to(outer)
                return result

            return call

        for name in methods:
            setattr(owner, name, timed(getattr(owner, name)))


def _take_apart(trainer: Trainer) -> _Stopwatch:
    engine, watch = trainer.engine, _Stopwatch(trainer.device)
    collector: Any = engine.collector
    env, engine.overlaps = collector.env, False
    if env.capturable:  # the task's step becomes a graph of its own
        step = torch.inference_mode()(env.step)
        collector.joins_parts, env.step = False, engine.mode.prepare(lambda action: step(action))
    if isinstance(env, HostEnv):
        watch.charge("environment", env, "_send", "_collect")
    watch.charge("transfer" if isinstance(env, HostEnv) else "environment", env, "send", "collect")
    watch.charge("acting", collector, "captured_decide", "captured_follow")
    watch.charge("storing", collector, "captured_observe")
    watch.charge("update", engine, "_learn")
    return watch


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
