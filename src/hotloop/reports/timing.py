"""Where a run's time goes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from hotloop.contract import Clock
from hotloop.envs.host import HostEnv
from hotloop.graphs.capture import WARM_UP_CALLS
from hotloop.training.engine import Engine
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
    loop, pretrained = _Loop(trainer, engine.step, trainer.agent.round_steps * engine.num_envs, total), trainer.updates
    while trainer.updates == pretrained and loop.done < total:
        loop.round()
    loop.warm_up(seconds)
    updates = trainer.updates
    steps, elapsed = loop.run_for(seconds)
    speeds = steps * ranks / elapsed, (trainer.updates - updates) / elapsed

    in_parts = _StepsInParts(engine)
    loop.advance = in_parts.advance
    loop.warm_up(seconds)
    in_parts.seconds = dict.fromkeys(PARTS, 0.0)
    steps, elapsed = loop.run_for(seconds)
    in_parts.seconds["other"] = elapsed - sum(in_parts.seconds.values())
    engine.check()
    parts = {part: spent / (steps * ranks) for part, spent in in_parts.seconds.items()}
    return Timing(*speeds, parts, one_graph, overlaps)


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


class _StepsInParts:
    """The engine's step, with each part run by itself, waited for and timed."""

    def __init__(self, engine: Engine) -> None:
        assert engine.collector is not None
        self.engine, self.collector, env = engine, engine.collector, engine.collector.env
        self.seconds = dict.fromkeys(PARTS, 0.0)
        step = torch.inference_mode()(env.step)
        self.step_task = engine.mode.prepare(lambda action: step(action)) if env.capturable else env.step

    def advance(self, steps: int, end: int, total: int) -> int:
        collector, env = self.collector, self.collector.env
        with self._timing("acting"):
            decision, action = collector.act()
        if isinstance(env, HostEnv):
            with self._timing("transfer"):
                arrays = env.download(action)
            with self._timing("environment"):
                env.simulate(arrays)
            with self._timing("transfer"):
                outcome = env.upload()
        else:
            with self._timing("environment"):
                outcome = self.step_task(action)
        with self._timing("storing"):
            collector.store(decision, outcome)
        with self._timing("update"):
            self.engine.updater.learn(Clock(steps, steps + env.num_envs, total))
        return steps + env.num_envs

    @contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        start = _now(self.engine.mode.device)
        yield
        self.seconds[part] += _now(self.engine.mode.device) - start


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
