"""The part of a trainer that works: it builds the agent, steps the environments, and runs what is due."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from hotloop.contract import Algorithm, Clock, Run, Work
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike, TensorEnv, make_env
from hotloop.envs.base import check_start
from hotloop.envs.host import HostEnv
from hotloop.envs.make import can_rebuild
from hotloop.errors import SettingError
from hotloop.runtime import derive_seed
from hotloop.runtime.faults import check_faults
from hotloop.runtime.graphs import Captured
from hotloop.runtime.precision import Precision, using_precision
from hotloop.runtime.ranks import Ranks, building_for
from hotloop.runtime.seeds import seeded
from hotloop.spaces import ImageLayout
from hotloop.training.collector import Collector
from hotloop.training.metrics import Meter, Totals, add_totals
from hotloop.training.records import Task
from hotloop.training.shards import SavedShard, shard_of


class Mode(NamedTuple):
    """How functions over device tensors are run. None of it changes what is saved."""

    graph: type[Captured] | None = Captured
    compiled: bool = False
    precision: Precision = "float32"

    def fused(self, fn: Callable[..., Any], fixed_inputs: bool = False) -> Callable[..., Any]:
        if self.precision != "float32":
            fn = using_precision(self.precision)(fn)
        if self.compiled:
            return _compiler().Compiled(fn, fixed_inputs)
        return fn

    def captured(self, fn: Callable[..., Any], fixed_inputs: bool = False) -> Callable[..., Any]:
        return fn if self.graph is None else self.graph(fn, fixed_inputs=fixed_inputs, borrow_outputs=True)


class Engine:
    """Everything here is this rank's own, and so are the steps that its clocks count."""

    def __init__(
        self,
        env: EnvLike | None,
        num_envs: int | None,
        dataset: OfflineDataset | SavedShard | None,
        algorithm: Algorithm,
        image_layout: ImageLayout,
        seed: int,
        device: torch.device,
        ranks: Ranks,
        mode: Mode,
    ) -> None:
        if mode.compiled:
            _compiler().require_compiler(device)
        self.mode, self.ranks = mode, ranks
        self.seed = derive_seed(seed, "rank", ranks.index) if ranks.index else seed
        self.updates, self.totals, self.mid_step = 0, Totals(), False
        self._work: dict[Work, tuple[Meter, Callable[[], None]]] = {}
        if num_envs is None and env is not None and can_rebuild(env):
            num_envs = getattr(algorithm, "default_num_envs", 1)
        self.env: TensorEnv | None = None if env is None else make_env(env, num_envs, device)
        self.num_envs = self.env.num_envs if self.env else 0
        with ExitStack() as on_failure:
            if env is not None and can_rebuild(env):
                on_failure.callback(self.close)
            start = check_start(self.env, self.env.reset(derive_seed(self.seed, "env", 0))) if self.env else None
            source: Any = self.env or dataset
            self.task = Task(
                source.observation_space,
                source.action_space,
                masked=bool(start and start[1] is not None),
                image_layout=image_layout,
                env_id=os.fspath(env) if isinstance(env, str | os.PathLike) else None,
                has_rewards=dataset is None or dataset.has_rewards,
            )
            shard = None if dataset is None else shard_of(dataset, self.task, ranks)
            self.shard_size = shard and (len(shard.live), int(shard.live.sum()))
            with seeded(derive_seed(seed, "weights")), building_for(ranks):
                self.agent = algorithm.build(self.task.spec(), Run(device, self.num_envs, self.seed, shard)).eval()
            if shard is not None and not any(self.agent.due_offline(Clock(0, 1, 1))):
                raise SettingError(f"{type(algorithm).__name__} cannot learn from a dataset. Use FMQ or MPC.")
            ranks.share_first(self.agent.parameters())
            act_seed = derive_seed(self.seed, "act")
            self.collector = Collector(source, self.agent, self.task, start, act_seed, device, mode) if start else None
            on_failure.pop_all()
        # On CUDA an update is only launched, so it also overlaps with a simulator in this very process.
        on_the_host = isinstance(self.env, HostEnv) and device.type == "cuda"
        self.overlaps = self.env is not None and (self.env.overlaps or on_the_host) and self.agent.off_policy

    def step(self, steps: int, end: int, total: int) -> int:
        """Take a batch of steps, or a whole round if that fits before `end`, and learn. Gives the new count."""
        collector, agent = self.collector, self.agent
        assert collector is not None
        size = agent.round_steps * self.num_envs
        whole_round = collector.round is not None and steps % size == 0 and steps + size <= end
        now = steps + (size if whole_round else self.num_envs)
        clock, self.mid_step = Clock(now - self.num_envs, now, total), True
        if self.overlaps and steps:  # the first step must be stored before anything can be sampled
            collector.step(meanwhile=functools.partial(self._learn, clock))
            self.mid_step = False
            return now
        (collector.round if whole_round and collector.round else collector.step)()
        self.mid_step = False
        self._learn(clock)
        return now

    def pretrain(self, updates: int, end: int, total: int) -> int:
        clock = Clock(updates, updates + 1, total)
        self.agent.anneal_offline(clock)
        self._run(self.agent.due_offline(clock))
        return clock.steps

    def restart_episodes(self, steps: int) -> None:
        assert self.collector is not None
        self.collector.restart(derive_seed(self.seed, "env", steps))
        self.mid_step = False

    def drain_meters(self) -> Totals:
        for meter, _ in self._work.values():
            meter.drain(self.totals)
        return self.totals

    def means(self, with_episodes: bool) -> dict[str, float]:
        """Of every metric since the last call, over all ranks."""
        own, combined = self.drain_meters(), Totals()
        if self.collector is not None and with_episodes:
            own = self.collector.tally.drain(self.collector.env.reports_success) | own
        self.totals = Totals()
        for totals in self.ranks.gather(own):
            add_totals(combined, totals)
        episodes = {"episodes": combined["episode_return"][1]} if with_episodes else {}
        return episodes | {name: total / count for name, (total, count) in combined.items() if count}

    def modules(self) -> dict[str, torch.nn.Module]:
        return {"agent": self.agent} | ({} if self.collector is None else {"collector": self.collector})

    def check(self) -> None:
        check_faults(*self.modules().values())

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def _learn(self, clock: Clock) -> None:
        self.agent.anneal(clock)
        self._run(self.agent.due(clock))

    def _run(self, due: Iterable[Work]) -> None:
        for work in due:
            if work not in self._work:
                self._work[work] = (meter := Meter(work)), self.mode.captured(self.mode.fused(meter))
            meter, run = self._work[work]
            run()
            meter.calls += 1
            self.updates += bool(meter.names)


def _compiler() -> Any:
    return importlib.import_module("hotloop.runtime.compiled")  # torch's compiler takes seconds to import
