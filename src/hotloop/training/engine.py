"""The part of a trainer that works: it builds the agent, steps the environments, and runs what is due."""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from hotloop.contract import Algorithm, Clock, Run, Spec, Work
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike, TensorEnv, make_env
from hotloop.envs.base import check_start
from hotloop.envs.host import HostEnv
from hotloop.envs.make import can_rebuild
from hotloop.errors import SettingError
from hotloop.runtime import derive_seed, heartbeat
from hotloop.runtime.faults import check_faults
from hotloop.runtime.ranks import Ranks, building_for
from hotloop.runtime.seeds import seeded
from hotloop.runtime.settings import FEW_ENVS, fill_defaults
from hotloop.runtime.shortcuts import takes_shortcuts
from hotloop.spaces import ImageLayout
from hotloop.training.collector import Collector
from hotloop.training.metrics import Meter, Totals, add_totals
from hotloop.training.mode import Mode
from hotloop.training.records import Task
from hotloop.training.shards import SavedShard, shard_of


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
            spec = self.task.spec()
            self.defaults = scaled_defaults(algorithm, spec, self.num_envs, has_dataset=shard is not None)
            self.algorithm: Algorithm = with_defaults(algorithm, self.defaults, self.num_envs)
            with seeded(derive_seed(seed, "weights")), building_for(ranks):
                self.agent = self.algorithm.build(spec, Run(device, self.num_envs, self.seed, shard)).eval()
            if shard is not None and not any(self.agent.due_offline(Clock(0, 1, 1))):
                raise SettingError(f"{type(algorithm).__name__} cannot learn from a dataset. Use FMQ or MPC.")
            ranks.share_first(self.agent.parameters())
            act_seed = derive_seed(self.seed, "act")
            self.collector = Collector(source, self.agent, self.task, start, act_seed, device, mode) if start else None
            on_failure.pop_all()
        # On CUDA an update is only launched, so it also overlaps with a simulator in this very process.
        on_the_host = isinstance(self.env, HostEnv) and not takes_shortcuts(device)
        self.overlaps = self.env is not None and (self.env.overlaps or on_the_host) and self.agent.off_policy

    def step(self, steps: int, end: int, total: int) -> int:
        """Take a batch of steps, or a whole round if that fits before `end`, and learn. Gives the new count."""
        collector, agent = self.collector, self.agent
        assert collector is not None
        size = agent.round_steps * self.num_envs
        whole_round = collector.joins_parts and steps % size == 0 and steps + size <= end
        now = steps + (size if whole_round else self.num_envs)
        clock, self.mid_step = Clock(now - self.num_envs, now, total), True
        if self.overlaps and steps:  # the first step must be stored before anything can be sampled
            collector.step(meanwhile=functools.partial(self._learn, clock))
            self.mid_step = False
            return now
        collector.take_steps(agent.round_steps if whole_round else 1)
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
        if not self.ranks.lost.is_set():
            self.mode.release_graphs()

    def _learn(self, clock: Clock) -> None:
        self.agent.anneal(clock)
        self._run(self.agent.due(clock))

    def _run(self, due: Iterable[Work]) -> None:
        for work in due:
            if work not in self._work:
                self._work[work] = (meter := Meter(work)), self.mode.prepare(meter)
            meter, run = self._work[work]
            run()
            heartbeat.beat()
            meter.calls += 1
            self.updates += bool(meter.names)


def scaled_defaults(algorithm: Any, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
    """The values of the defaults that follow the number of environments."""
    return algorithm.defaults_for(spec, num_envs, has_dataset) if hasattr(algorithm, "defaults_for") else {}


def with_defaults(algorithm: Any, defaults: dict[str, Any], num_envs: int) -> Any:
    return fill_defaults(algorithm, defaults) if defaults and num_envs > FEW_ENVS else algorithm
