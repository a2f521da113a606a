"""One rank's environments, collector and updater, and the order in which they take turns."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import nn

from hotloop import interrupts
from hotloop.contract import Algorithm, Clock, GoalTask, Run, declared
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike, TensorEnv, make_env
from hotloop.envs.base import check_start, copies_in
from hotloop.envs.goals import goal_task_of
from hotloop.envs.host import HostEnv
from hotloop.envs.make import can_rebuild
from hotloop.envs.setups import Setup
from hotloop.envs.sharing import Hold
from hotloop.envs.variants import with_setup
from hotloop.envs.wrappers import RunningStatistics
from hotloop.errors import HotloopError, SpaceError, warn
from hotloop.graphs.faults import check_faults
from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.io.descriptions import Task, input_rules_for
from hotloop.replay.hindsight import require_goal_keys
from hotloop.replay.on_disk import on_disk
from hotloop.replay.rollout import Rollout
from hotloop.spaces.images import ImageLayout, InputRules
from hotloop.system.ranks import Ranks
from hotloop.system.seeds import NetworkRng, derive_seed
from hotloop.training.collector import Collector
from hotloop.training.env_identity import describe_env
from hotloop.training.info_meter import InfoMeter
from hotloop.training.meters import Totals, add_totals
from hotloop.training.mode import Mode
from hotloop.training.named_dataset import NamedDataset
from hotloop.training.shards import SavedShard, shard_of, spaces_without_env
from hotloop.training.streaming import StreamingUpdater
from hotloop.training.updater import Updater

_LONGEST_LOOK_AHEAD = 200_000  # batches of steps


class Engine:
    """Everything here is this rank's own, and so are the steps that its clocks count."""

    def __init__(
        self,
        env: EnvLike | None,
        setup: Setup,
        num_envs: int | None,
        dataset: OfflineDataset | SavedShard | None,
        algorithm: Algorithm,
        image_layout: ImageLayout,
        seed: int,
        ranks: Ranks,
        mode: Mode,
        saved_task: Task | None = None,
        resumes: bool = False,
        log_info: Sequence[str] = (),
    ) -> None:
        """`saved_task` is that of the weights that will be loaded, into a new run unless it `resumes`."""
        self.mode, self.ranks, device = mode, ranks, mode.device
        self.seed = derive_seed(seed, "rank", ranks.index) if ranks.index else seed
        self.mid_step = self._warned_of_drift = False
        self.stored_steps = self.clock_lag = 0  # the agent's clock is that many steps behind the run's
        if num_envs is None and env is not None and can_rebuild(env):
            num_envs = declared(algorithm, "default_num_envs")
        recipe = with_setup(saved_task.meaning_of(env) if saved_task else env, setup)
        self.env: TensorEnv | None = None if recipe is None else make_env(recipe, num_envs, device)
        users_object = None if env is None or can_rebuild(env) else env
        self.hold = None if self.env is None else Hold(self.env, users_object)
        self.statistics = RunningStatistics(self.env)
        self._unchecked_steps = self._unchecked_episodes = 0
        self.num_envs, self.copies = (self.env.num_envs, copies_in(self.env)) if self.env else (0, 0)
        with ExitStack() as on_failure:
            if self.env is not None and users_object is None:
                on_failure.callback(self.env.close)
            self.statistics.warn_of_observations()
            self.env_description = None if self.env is None else describe_env(self.env)
            has_rewards = dataset is None or dataset.has_rewards
            rules = saved_task.input_rules if saved_task else input_rules_for(algorithm)
            self.goals = self._goal_task(algorithm, has_rewards, image_layout, rules)
            start = check_start(self.env, self.env.reset(derive_seed(self.seed, "env", 0))) if self.env else None
            if self.env is not None:
                spaces = self.env.observation_space, self.env.action_space
            else:
                assert dataset is not None
                spaces = spaces_without_env(dataset, saved_task)
            self.task = Task(
                *spaces,
                masked=bool(start and start[1] is not None),
                image_layout=image_layout,
                env_id=os.fspath(env) if isinstance(env, str | os.PathLike) else None,
                has_rewards=has_rewards,
                input_rules=rules,
                has_env=env is not None,
                infers_bounds=env is None and isinstance(dataset, OfflineDataset) and dataset.infers_bounds,
                setup=setup,
            )
            if saved_task is not None:
                self.task = self.task.like(saved_task)
                if resumes and saved_task.has_env and self.env is not None:
                    self.task = _masked_as_before(self.task, saved_task.masked)
            shard = None if dataset is None else shard_of(dataset, self.task, ranks, derive_seed(self.seed, "stream"))
            self.named_dataset = NamedDataset.of(dataset)
            self.shard_size = shard and (len(shard.live), int(shard.live.sum()))
            run = Run(device, self.num_envs, self.seed, shard, ranks, self.goals)
            kind = StreamingUpdater if shard is not None and on_disk(shard.obs) else Updater
            self.updater = kind(algorithm, self.task.spec(), run, derive_seed(seed, "weights"), mode)
            self.agent, self.collector = self.updater.agent, None
            if self.env is not None and start is not None:
                act_seed, info_meter = derive_seed(self.seed, "act"), InfoMeter(log_info) if log_info else None
                self.collector = Collector(self.env, self.agent, self.task, start, act_seed, mode, info_meter)
            on_failure.pop_all()
        self.network_rng = NetworkRng(derive_seed(self.seed, "networks"), device)
        # On CUDA an update is only launched, so it also overlaps with a simulator in this very process.
        on_the_host = isinstance(self.env, HostEnv) and not takes_shortcuts(device)
        self.overlaps = self.env is not None and (self.env.overlaps or on_the_host) and self.agent.off_policy

    @contextmanager
    def stepping(self, steps: int) -> Iterator[None]:
        """Wraps a stretch of steps. Episodes restart first if a step broke off, or other code has stepped them."""
        assert self.hold is not None
        self.stored_steps = steps
        if not self.hold.take_back() or not self.episodes_are_whole:
            self.restart_episodes(steps)
        try:
            yield
        finally:
            self._unchecked_steps += self.stored_steps - steps
            self.hold.leave()

    @property
    def episodes_are_whole(self) -> bool:
        """Whether the environments stand where the last stored step left them."""
        assert self.collector is not None and self.hold is not None
        return not (self.mid_step or self.collector.env_has_failed or self.hold.was_lent)

    def step(self, steps: int, end: int, total: int) -> int:
        """Take a batch of steps, or a whole round if that fits before `end`, and learn. Gives the new count."""
        collector, round_steps = self.collector, self.agent.round_steps
        assert collector is not None
        size, agents_steps = round_steps * self.num_envs, steps - self.clock_lag
        whole_round = collector.env.capturable and agents_steps % size == 0 and steps + size <= end
        now = steps + (size if whole_round else self.num_envs)
        clock, self.mid_step = self.clock(now, total), True
        # The first step must be stored before anything is sampled.
        learns_meanwhile = self.overlaps and agents_steps > 0 and not whole_round
        if learns_meanwhile:
            collector.step(meanwhile=functools.partial(self.updater.learn, clock))
        elif collector.env.capturable:
            with interrupts.held:
                collector.take_steps(round_steps if whole_round else 1)
        else:
            collector.step()
        self.stored_steps, self.mid_step = now, False
        if not learns_meanwhile:
            self.updater.learn(clock)
        if collector.border.has_seen_faults:
            with (collector.deferring or nullcontext)():
                self._check_border()
        return now

    def pretrain(self, updates: int, end: int, total: int) -> int:
        self.updater.pretrain(Clock(updates, updates + 1, total))
        return updates + 1

    def clock(self, steps: int, total: int) -> Clock:
        """The agent's, after the batch that ends at `steps`."""
        lag = self.clock_lag
        return Clock(steps - self.num_envs - lag, steps - lag, max(1, total - lag))

    def anneal(self, steps: int, total: int) -> None:
        """Before the first step of a call."""
        self.agent.anneal(self.clock(steps, total)._replace(previous=steps - self.clock_lag))

    def end_of_round(self, steps: int) -> int:
        """The count at which the round that follows `steps` is over."""
        size = self.agent.round_steps * self.num_envs
        return steps + size - (steps - self.clock_lag) % size

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        assert self.collector is not None
        results = self.collector.env.call(name, *args, **kwargs)
        self.collector.follow_changes_to_env(self.mode)
        return results

    def begin_round(self, steps: int) -> None:
        """Set the agent's clock back to the start of a round, for a rollout that is empty or a batch of a new size."""
        self.clock_lag += (steps - self.clock_lag) % (self.agent.round_steps * self.num_envs)

    def repeat_warm_up_if_missed(self, steps: int) -> None:
        """For a run that has made no online update. New settings may put the first in the past, and it must be made."""
        agents_steps = steps - self.clock_lag
        if self.agent.off_policy and any(self.agent.due(Clock(0, agents_steps, max(1, agents_steps)))):
            self.clock_lag = steps

    def will_learn(self, steps: int, total: int) -> bool:
        """Whether anything is due between here and `total`. It is taken to be so if the look ahead gets long."""
        batches = range(steps + self.num_envs, total + self.num_envs, self.num_envs)
        is_due = (any(self.agent.due(self.clock(now, total))) for now in batches[:_LONGEST_LOOK_AHEAD])
        return any(is_due) or len(batches) > _LONGEST_LOOK_AHEAD

    def restart_episodes(self, steps: int) -> None:
        assert self.collector is not None
        self.mid_step = True
        if self.hold is not None:
            self.hold.take_back()
        for rollout in self.agent.modules():  # a step that broke off may have been stored, though it was not counted
            if isinstance(rollout, Rollout) and rollout.size == self.agent.round_steps * self.num_envs:
                rollout.seek(steps - self.clock_lag)
        self.collector.restart(derive_seed(self.seed, "env", steps * self.ranks.count))
        self.mid_step = False

    def drain_meters(self) -> Totals:
        """All that has been summed since the last row of the log, but for the episodes."""
        totals = self.updater.drain_meters()
        if self.collector is not None and self.collector.info_meter is not None:
            self.collector.info_meter.drain(totals)
        return totals

    def means(self, with_episodes: bool) -> dict[str, float]:
        """Of every metric since the last call, over all ranks."""
        own, combined = self.drain_meters(), Totals()
        if self.collector is not None and with_episodes:
            own = self.collector.tally.drain(self.collector.env.reports_success) | own
            self._unchecked_episodes += int(own["episode_return"][1])
            border = self.collector.border
            border.count()
            own["dropped_steps"], border.dropped = [border.dropped, 0], 0
        self.updater.totals = Totals()
        for totals in self.ranks.gather(own):
            add_totals(combined, totals)
        episodes = {"episodes": combined["episode_return"][1]} if with_episodes else {}
        if dropped := combined.get("dropped_steps", [0])[0]:
            episodes["dropped_steps"] = dropped
        return episodes | {name: total / count for name, (total, count) in combined.items() if count}

    def modules(self) -> nn.ModuleDict:
        """All that has a state to save, but for the environments."""
        parts = {"agent": self.agent, "collector": self.collector, "network_rng": self.network_rng}
        return nn.ModuleDict({name: part for name, part in parts.items() if part is not None})

    def check(self) -> None:
        """Raise what was counted on the device."""
        steps, episodes = self._unchecked_steps, self._unchecked_episodes
        self._unchecked_steps = self._unchecked_episodes = 0
        if self.collector is not None:
            self._check_border(steps, episodes)
        check_faults(self.modules())
        self.mode.warn_of_frozen_values()

    def warn_of_absent_info(self) -> None:
        if self.collector is not None and self.collector.info_meter is not None:
            self.collector.info_meter.warn_of_absent_keys()

    def compare_ranks(self) -> None:
        """Warn if they have stopped sharing one policy."""
        if self.ranks.count > 1 and not self._warned_of_drift:
            total = sum(float(weight.detach().double().sum()) for weight in self.agent.controller.parameters())
            if len(set(self.ranks.gather(repr(total)))) > 1:
                self._warned_of_drift = True
                warn(
                    "The ranks' weights differ, so some gradient is not averaged over them. "
                    "Use hl.Adam, and assign it to the agent in its constructor."
                )

    def close(self) -> None:
        if self.env is not None and self.hold is not None:
            self.hold.release()
            self.env.close()
        for stream in self.updater.streams if isinstance(self.updater, StreamingUpdater) else ():
            stream.close()
        if not self.ranks.lost.is_set():
            self.mode.release_graphs()

    def _check_border(self, steps: int = 0, episodes: int = 0) -> None:
        assert self.collector is not None
        try:
            self.collector.border.check(steps, episodes)
        except HotloopError:
            self.collector.env_has_failed = True  # its state may never recover without a reset
            raise

    def _goal_task(
        self, algorithm: Algorithm, has_rewards: bool, image_layout: ImageLayout, rules: InputRules
    ) -> GoalTask | None:
        if self.env is None or not declared(algorithm, "abilities")(has_rewards).relabels_goals:
            return None
        require_goal_keys(self.env.observation_space)
        return goal_task_of(self.env, derive_seed(self.seed, "goals"), image_layout, rules)


def _masked_as_before(task: Task, was_masked: bool) -> Task:
    """A memory holds masks for all its steps, or for none."""
    if was_masked and not task.masked:
        raise SpaceError(
            "The run has learned with masks of legal actions, and this environment gives none. "
            "Give it the environment that it had, or begin a new run with start_from=."
        )
    if task.masked and not was_masked:
        warn(
            "The run has learned without masks of legal actions, so it goes on without this environment's. "
            "To use them, begin a new run with start_from=."
        )
    return task._replace(masked=was_masked)
