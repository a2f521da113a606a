"""The learner builds the agent, and runs the work that is due: each kind as one graph."""

from collections.abc import Callable, Iterable

from torch import nn

from hotloop.agents import BUILT_IN
from hotloop.contract import Abilities, Agent, Algorithm, Clock, Run, Spec, Work, declared, runs_on_host
from hotloop.errors import SettingError
from hotloop.graphs import heartbeat
from hotloop.nets.modes import TrainingMode
from hotloop.optim import Optimizer
from hotloop.settings import fill_defaults
from hotloop.system.ranks import share_among
from hotloop.system.seeds import seeded
from hotloop.training.meters import Meter, Totals
from hotloop.training.mode import Mode


class Learner:
    """`weights_seed` is the same on every rank, and `run.seed` is not."""

    def __init__(self, algorithm: Algorithm, spec: Spec, run: Run, weights_seed: int, mode: Mode) -> None:
        self.ranks, self.mode, self.updates, self.totals = run.ranks, mode, 0, Totals()
        self.defaults = declared(algorithm, "defaults_for")(spec, run.num_envs, run.dataset is not None)
        self.algorithm: Algorithm = fill_defaults(algorithm, self.defaults)  # type: ignore[type-var]
        with seeded(weights_seed):
            self.agent = self.algorithm.build(spec, run).eval()
        self.abilities = _abilities(self.algorithm, self.agent, spec.has_rewards)
        if run.dataset is not None and not self.abilities.takes_dataset:
            able = ", ".join(name for name, kind in BUILT_IN.items() if kind().abilities(True).takes_dataset)
            raise SettingError(f"{type(algorithm).__name__} cannot learn from a dataset. Use one of {able}.")
        self.prepared: dict[Work, tuple[Meter, Callable[[], None], TrainingMode]] = {}
        self._adopt_parts()
        self.ranks.broadcast(self.agent.parameters())

    def learn(self, clock: Clock) -> None:
        self.agent.anneal(clock)
        self._run(self.agent.due(clock))

    def pretrain(self, clock: Clock) -> None:
        self.agent.anneal_offline(clock)
        self._run(self.agent.due_offline(clock))

    def drain_meters(self) -> Totals:
        for meter, _, _ in self.prepared.values():
            meter.drain(self.totals)
        return self.totals

    def _run(self, due: Iterable[Work]) -> None:
        for work in due:
            if work not in self.prepared:
                self._adopt_parts()
                meter = Meter(work)
                self.prepared[work] = (
                    meter,
                    meter if runs_on_host(work) else self.mode.prepare(meter),
                    TrainingMode(self.agent),
                )
            meter, launch, training_mode = self.prepared[work]
            with training_mode:
                launch()
            heartbeat.beat()
            meter.calls += 1
            if meter.names:
                self.updates += 1

    def _adopt_parts(self) -> None:
        """Tell the agent's parts what they cannot know. It is done again for each new kind of work, for later ones."""
        share_among(self.ranks, self.agent)
        self.mode.adopt(self.agent)
        names = {parameter: name for name, parameter in self.agent.named_parameters()}
        for module in self.agent.modules():
            if isinstance(module, Optimizer):
                module.name_parameters(names)


def _abilities(algorithm: Algorithm, agent: nn.Module, has_rewards: bool) -> Abilities:
    """An agent that defines `due_offline` has thereby declared that it pretrains."""
    abilities = declared(algorithm, "abilities")(has_rewards)
    if getattr(type(agent), "due_offline", None) is Agent.due_offline:
        return abilities
    return abilities._replace(takes_dataset=True, pretrains=True)
