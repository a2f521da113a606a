"""One rank's environments, collector and learner, and the order in which they take turns."""

import functools
import os
from contextlib import ExitStack

from torch import nn

from hotloop.contract import Algorithm, Clock, GoalTask, Run, declared
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike, TensorEnv, make_env
from hotloop.envs.base import check_start
from hotloop.envs.goals import goal_task_of
from hotloop.envs.host import HostEnv
from hotloop.envs.make import can_rebuild
from hotloop.errors import warn
from hotloop.graphs.faults import check_faults
from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.io.descriptions import Task
from hotloop.replay.hindsight import require_goal_keys
from hotloop.spaces import ImageLayout
from hotloop.system.ranks import Ranks
from hotloop.system.seeds import NetworkRng, derive_seed
from hotloop.training.collector import Collector
from hotloop.training.learner import Learner
from hotloop.training.meters import Totals, add_totals
from hotloop.training.mode import Mode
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
        ranks: Ranks,
        mode: Mode,
    ) -> None:
        self.mode, self.ranks, device = mode, ranks, mode.device
        self.seed = derive_seed(seed, "rank", ranks.index) if ranks.index else seed
        self.mid_step = self._warned_of_drift = False
        if num_envs is None and env is not None and can_rebuild(env):
            num_envs = declared(algorithm, "default_num_envs")
        self.env: TensorEnv | None = None if env is None else make_env(env, num_envs, device)
        self.num_envs = self.env.num_envs if self.env else 0
        with ExitStack() as on_failure:
            if self.env is not None and env is not None and can_rebuild(env):
                on_failure.callback(self.env.close)
            has_rewards = dataset is None or dataset.has_rewards
            self.goals = self._goal_task(algorithm, has_rewards, image_layout)
            start = check_start(self.env, self.env.reset(derive_seed(self.seed, "env", 0))) if self.env else None
            source = self.env or dataset
            assert source is not None
            self.task = Task(
                source.observation_space,
                source.action_space,
                masked=bool(start and start[1] is not None),
                image_layout=image_layout,
                env_id=os.fspath(env) if isinstance(env, str | os.PathLike) else None,
                has_rewards=has_rewards,
            )
            shard = None if dataset is None else shard_of(dataset, self.task, ranks)
            self.shard_size = shard and (len(shard.live), int(shard.live.sum()))
            run = Run(device, self.num_envs, self.seed, shard, ranks, self.goals)
            self.learner = Learner(algorithm, self.task.spec(), run, derive_seed(seed, "weights"), mode)
            self.agent, self.collector = self.learner.agent, None
            if self.env is not None and start is not None:
                self.collector = Collector(self.env, self.agent, self.task, start, derive_seed(self.seed, "act"), mode)
            on_failure.pop_all()
        self.network_rng = NetworkRng(derive_seed(self.seed, "networks"), device)
        # On CUDA an update is only launched, so it also overlaps with a simulator in this very process.
        on_the_host = isinstance(self.env, HostEnv) and not takes_shortcuts(device)
        self.overlaps = self.env is not None and (self.env.overlaps or on_the_host) and self.agent.off_policy

    def step(self, steps: int, end: int, total: int) -> int:
        """Take a batch of steps, or a whole round if that fits before `end`, and learn. Gives the new count."""
        collector, round_steps = self.collector, self.agent.round_steps
        assert collector is not None
        size = round_steps * self.num_envs
        whole_round = collector.env.capturable and steps % size == 0 and steps + size <= end
        now = steps + (size if whole_round else self.num_envs)
        clock, self.mid_step = Clock(now - self.num_envs, now, total), True
        if self.overlaps and steps and not whole_round:  # the first step must be stored before anything is sampled
            collector.step(meanwhile=functools.partial(self.learner.learn, clock))
            self.mid_step = False
            return now
        collector.take_steps(round_steps if whole_round else 1)
        self.mid_step = False
        self.learner.learn(clock)
        return now

    def pretrain(self, updates: int, end: int, total: int) -> int:
        self.learner.pretrain(Clock(updates, updates + 1, total))
        return updates + 1

    def restart_episodes(self, steps: int) -> None:
        assert self.collector is not None
        self.collector.restart(derive_seed(self.seed, "env", steps))
        self.mid_step = False

    def means(self, with_episodes: bool) -> dict[str, float]:
        """Of every metric since the last call, over all ranks."""
        own, combined = self.learner.drain_meters(), Totals()
        if self.collector is not None and with_episodes:
            own = self.collector.tally.drain(self.collector.env.reports_success) | own
        self.learner.totals = Totals()
        for totals in self.ranks.gather(own):
            add_totals(combined, totals)
        episodes = {"episodes": combined["episode_return"][1]} if with_episodes else {}
        return episodes | {name: total / count for name, (total, count) in combined.items() if count}

    def modules(self) -> nn.ModuleDict:
        """All that has a state to save, but for the environments."""
        parts = {"agent": self.agent, "collector": self.collector, "network_rng": self.network_rng}
        return nn.ModuleDict({name: part for name, part in parts.items() if part is not None})

    def check(self) -> None:
        """Raise what was counted on the device, and warn if the ranks have stopped sharing one policy."""
        check_faults(self.modules())
        if self.ranks.count > 1 and not self._warned_of_drift:
            total = sum(float(weight.detach().double().sum()) for weight in self.agent.controller.parameters())
            if len(set(self.ranks.gather(repr(total)))) > 1:
                self._warned_of_drift = True
                warn(
                    "The ranks' weights differ, so some gradient is not averaged over them. "
                    "Use hl.Adam, and assign it to the agent in its constructor."
                )

    def close(self) -> None:
        if self.env is not None:
            self.env.close()
        if not self.ranks.lost.is_set():
            self.mode.release_graphs()

    def _goal_task(self, algorithm: Algorithm, has_rewards: bool, image_layout: ImageLayout) -> GoalTask | None:
        if self.env is None or not declared(algorithm, "abilities")(has_rewards).relabels_goals:
            return None
        require_goal_keys(self.env.observation_space)
        return goal_task_of(self.env, derive_seed(self.seed, "goals"), image_layout)
