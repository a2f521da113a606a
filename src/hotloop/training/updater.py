"""The updater builds the agent, and runs the work that is due: each kind as one graph."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hotloop.agents import BUILT_IN
from hotloop.agents.advice import warn_of_futile_settings, ways_with_a_dataset
from hotloop.contract import Abilities, Agent, Algorithm, Clock, Run, Spec, Work, declared, runs_on_host
from hotloop.errors import CapacityError, SettingError
from hotloop.graphs import heartbeat
from hotloop.nets.modes import TrainingMode
from hotloop.optim import Optimizer, Scheduled
from hotloop.settings import fill_defaults
from hotloop.system.ranks import share_among
from hotloop.system.seeds import seeded
from hotloop.training.meters import Meter, Totals
from hotloop.training.mode import Mode, repeat
from hotloop.training.torch_optimizers import save_torch_optimizers_with, warn_of_unsaved_optimizers

_LIST_ITERATOR: Any = type(iter([]))


class Updater:
    """`weights_seed` is the same on every rank, and `run.seed` is not."""

    def __init__(self, algorithm: Algorithm, spec: Spec, run: Run, weights_seed: int, mode: Mode) -> None:
        self.ranks, self.mode, self.updates, self.totals = run.ranks, mode, 0, Totals()
        self.defaults = declared(algorithm, "defaults_for")(spec, run.num_envs, run.dataset is not None)
        self.algorithm: Algorithm = fill_defaults(algorithm, self.defaults)  # type: ignore[type-var]
        with seeded(weights_seed), _naming_lack_of_memory("The networks do not fit in memory. Make hidden smaller."):
            self.agent = self.algorithm.build(spec, run)
        save_torch_optimizers_with(self.agent)
        self.agent.eval()
        self.abilities = _abilities(self.algorithm, self.agent, spec.has_rewards)
        if run.dataset is not None and not self.abilities.takes_dataset:
            raise SettingError(f"{type(algorithm).__name__} cannot learn from a dataset. {ways_with_a_dataset(spec)}")
        if isinstance(self.algorithm, tuple(BUILT_IN.values())):
            warn_of_futile_settings(declared(self.algorithm, "resolved")(spec), run)
        self._named_as_unsaved: set[str] = set()
        self.prepared: dict[Work, tuple[Meter, Callable[[], None]]] = {}
        self._round = self.agent.round_steps * run.num_envs
        self._adopt_parts()
        self.ranks.broadcast(self.agent.parameters())

    def learn(self, clock: Clock) -> None:
        self.agent.anneal(clock)
        if self._schedules and clock.steps % self._round == 0:
            self._follow_schedules((clock.steps - self._round) / clock.total)
        self._run(self.agent.due(clock))

    def pretrain(self, clock: Clock) -> None:
        self.agent.anneal_offline(clock)
        self._follow_schedules(clock.previous / clock.total)
        self._run(self.agent.due_offline(clock))

    def drain_meters(self) -> Totals:
        for meter, _ in self.prepared.values():
            meter.drain(self.totals)
        return self.totals

    def _follow_schedules(self, progress: float) -> None:
        """After `anneal`, so that the user's function takes the place of the agent's own decay."""
        for schedule in self._schedules:
            schedule.follow(progress)

    def _run(self, due: Iterable[Work]) -> None:
        for work, times in _in_runs(due):
            if work in self.prepared:
                self._launch(work, times)
                continue
            self._adopt_parts()
            meter = Meter(work, TrainingMode(self.agent))
            launch = meter if runs_on_host(work) else self.mode.prepare(meter)
            self.prepared[work] = meter, launch
            with _naming_lack_of_memory("An update does not fit in memory. Make the batch, or hidden, smaller."):
                self._launch(work, times)
            warn_of_unsaved_optimizers(self.agent, self._named_as_unsaved)

    def _launch(self, work: Work, times: int) -> None:
        meter, launch = self.prepared[work]
        at_once = times if self.mode.joins_calls and not runs_on_host(work) else 1
        for _ in range(times // at_once):
            repeat(launch, at_once)
            heartbeat.beat()
            meter.calls += at_once
            if meter.names:
                self.updates += at_once

    def _adopt_parts(self) -> None:
        """Tell the agent's parts what they cannot know. It is done again for each new kind of work, for later ones."""
        share_among(self.ranks, self.agent)
        self.mode.adopt(self.agent)
        self._schedules = [x for x in self.agent.modules() if isinstance(x, Scheduled) and x.function is not None]
        names = {parameter: name for name, parameter in self.agent.named_parameters()}
        for module in self.agent.modules():
            if isinstance(module, Optimizer):
                module.name_parameters(names)


def _in_runs(due: Iterable[Work]) -> Iterator[tuple[Work, int]]:
    """Each work, and how often in a row. A generator may act between its yields, so only a list is read ahead."""
    if isinstance(due, list | _LIST_ITERATOR):
        return ((work, len(list(run))) for work, run in itertools.groupby(due))
    return zip(due, itertools.repeat(1))


@contextmanager
def _naming_lack_of_memory(message: str) -> Iterator[None]:
    """For what no check could foresee, such as a user's own layers, or a GPU with less memory than the host."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise CapacityError(f"{message} The cause: {error}") from error
        raise


def _abilities(algorithm: Algorithm, agent: nn.Module, has_rewards: bool) -> Abilities:
    """An agent that defines `due_offline` has thereby declared that it pretrains."""
    abilities = declared(algorithm, "abilities")(has_rewards)
    if getattr(type(agent), "due_offline", None) is Agent.due_offline:
        return abilities
    return abilities._replace(takes_dataset=True, pretrains=True)
