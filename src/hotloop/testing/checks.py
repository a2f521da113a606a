"""Five checks that together find what would break a CUDA graph or a resume. None of them is enough alone."""

import dataclasses
import tempfile
import warnings
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotloop.contract import Algorithm, Clock, Run, runs_on_host
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike, Outcome, TensorEnv
from hotloop.envs.make import can_rebuild
from hotloop.errors import CaptureError, CheckpointError, HotloopWarning, SettingError
from hotloop.graphs.capture import WARM_UP_CALLS, Captured
from hotloop.graphs.guard import Guard
from hotloop.graphs.lines import current_line, line_that_sets
from hotloop.graphs.private import FUSED_OPTIMIZER_STEPS
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.nets.modes import TrainingMode
from hotloop.system.seeds import seeded
from hotloop.testing.recorded import Compared, Recorded
from hotloop.training import Trainer
from hotloop.training.collector import Collector
from hotloop.training.mode import Mode
from hotloop.training.shards import shard_of
from hotloop.trees import Tree, tree_items, tree_map

_OFFLINE_UPDATES = 12


class Case(NamedTuple):
    algorithm: Algorithm
    env: EnvLike
    steps: int
    dataset: OfflineDataset | None = None

    def trainer(self, capture: bool | type[Captured]) -> Trainer:
        lengths = {"total_steps": self.steps, "pretrain_updates": self.dataset and _OFFLINE_UPDATES}
        options: dict[str, Any] = lengths | {"device": "cpu", "capture": capture, "progress": False}
        return Trainer(self.env, self.algorithm, dataset=self.dataset, **options)

    def run(self, trainer: Trainer, halfway: bool = False) -> Trainer:
        """To the end of the agent's last phase, or to its middle."""
        abilities = trainer.engine.updater.abilities
        if self.dataset is not None and abilities.pretrains:
            trainer.pretrain(_OFFLINE_UPDATES // 2 if halfway and not abilities.learns_online else None)
        if abilities.learns_online:
            trainer.train(self.steps // 2 if halfway else None)
        return trainer


def check_agent(
    algorithm: Algorithm, env: EnvLike, *, steps: int = 3000, dataset: OfflineDataset | None = None
) -> None:
    """Check on a CPU that an agent would work as CUDA graphs, and that it resumes exactly from a checkpoint.

    It trains several times, with the branches that a GPU would take. It looks for values that are read on the host,
    Python state that changes, stray CPU tensors, Python values that a graph would freeze, and state that no checkpoint
    holds. The first finding is raised as `CaptureError` or `CheckpointError`, with its line if that is known.

    Args:
        algorithm: The settings. Choose them so that every kind of update comes early and often.
        env: A Gymnasium id, or a function that makes an environment.
        steps: How many steps each run takes. An agent that only imitates takes none.
        dataset: Recorded steps for the agent. One that can pretrain on them first makes a few such updates.
    """
    if not can_rebuild(env):
        raise SettingError("check_agent builds several trainers, so env must be an id or a factory.")
    with as_on_a_card():
        for check in CHECKS.values():
            check(Case(algorithm, env, steps, dataset))


def check_guard(case: Case) -> None:
    """Finds host reads and host data."""
    with case.trainer(Captured) as trainer:
        if case.run(trainer).steps and trainer.updates - trainer.pretrained <= WARM_UP_CALLS + 1:
            raise SettingError(f"{case.steps} steps gave {trainer.updates} updates, too few to check. Raise steps.")
        collector: Any = trainer.engine.collector
        act, generator = trainer.agent.controller.act, collector.rng.generator

        @torch.no_grad()
        def act_greedily() -> None:  # as a policy does, which is captured too
            act(collector.obs, collector.carry, collector.first, generator, False, collector.legal)

        Captured(act_greedily)()


def check_host_state(case: Case) -> None:
    """Finds Python counters and rebound tensors, which also betrays rare branches."""

    class Watched(Captured):
        def __call__(self, *args: Tree) -> Tree:
            before = _addresses(trainer.agent)
            outputs = self.fn(*args)
            for member, value in _addresses(trainer.agent).items():
                if before.get(member) != value:
                    raise CaptureError(
                        f"{self.name} changes {member.path} on the host, which a graph would not repeat. "
                        f"Keep it in a buffer, and change that in place.{member.line(trainer.agent)}"
                    )
            return outputs

    with case.trainer(Watched) as trainer:
        case.run(trainer)


def check_meta(case: Case) -> None:
    """Finds stray CPU tensors, by running everything once on the meta device."""
    meta, steps = torch.device("meta"), case.steps
    with case.trainer(False) as trainer:
        collector: Any = trainer.engine.collector
        env = _ConstantEnv(tree_map(lambda x: x.to(meta), collector.env.step(collector.decide()[1])))
    task, start = trainer.policy.task, env.reset(0)
    offline = None if case.dataset is None else shard_of(case.dataset, task, trainer.ranks)
    with seeded(0):
        run = Run(meta, env.num_envs, 0, offline, goals=trainer.engine.goals)
        agent = trainer.policy.algorithm.build(task.spec(), run).eval()
    with _Schedule("anneal"):
        agent.anneal(Clock(0, 0, steps))
    collector = Collector(env, agent, task, start, 0, Mode(meta, _OnMeta))
    collector.step()
    if agent.controller.plan_steps > 1:
        collector.captured_follow()
    with _Schedule("due"):
        due = [list(agent.due(Clock(now, now + env.num_envs, steps))) for now in range(0, steps, env.num_envs)]
    with _Schedule("due_offline"):
        clocks = [Clock(now, now + 1, _OFFLINE_UPDATES) for now in range(_OFFLINE_UPDATES) if offline]
        due += [list(agent.due_offline(clock)) for clock in clocks]
    for work in dict.fromkeys(work for each in due for work in each):
        if not runs_on_host(work):
            with TrainingMode(agent):
                _OnMeta(work)()


def check_replay(case: Case) -> None:
    """Finds frozen Python values: a run on recorded operations must equal an eager one, bit for bit."""
    with case.trainer(False) as eager, case.trainer(Recorded) as replayed, warnings.catch_warnings():
        warnings.simplefilter("ignore", HotloopWarning)  # of a frozen value, whose very line is found below
        name = _first_difference(case.run(eager).agent, case.run(replayed).agent)
    if name is not None:
        with case.trainer(Compared) as compared:  # slower, but it can tell the line
            case.run(compared)
        raise CaptureError(
            f"{name} comes out differently when the steps are replayed as a graph. Something that changes "
            "is a Python value or is rebound: keep it in a tensor, and change that in place."
        )


def check_resume(case: Case) -> None:
    """Finds state that no checkpoint holds: a run that is saved and loaded must go on like the original."""
    with case.trainer(False) as original, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", HotloopWarning)  # that episodes restart, as they do here for both
        case.run(original, halfway=True).save(folder)
        options: dict[str, Any] = {"device": "cpu", "capture": False, "progress": False}
        with Trainer.load(folder, case.env, algorithm=case.algorithm, **options) as resumed:
            for trainer in (original, resumed):
                trainer.engine.restart_episodes(trainer.steps)
            held = _members(resumed.agent)
            lost = [member for member, value in _members(original.agent).items() if not _same(value, held.get(member))]
            name = _first_difference(case.run(original).agent, case.run(resumed).agent)
    if name is not None:
        suspects = " or ".join(member.path for member in lost[:5]) or "a global generator, or an object's own state"
        raise CheckpointError(
            f"After a save and a load, {name} comes out differently. The checkpoint lacks {suspects}. Keep what "
            f"changes in a buffer, an hl.Adam or a hotloop.runtime.Rng.{lost[0].line(original.agent) if lost else ''}"
        )


CHECKS: dict[str, Callable[[Case], None]] = {
    "guard": check_guard,
    "host state": check_host_state,
    "meta": check_meta,
    "replay": check_replay,
    "resume": check_resume,
}


@dataclasses.dataclass(frozen=True)
class _Member:
    module: str
    name: str

    @property
    def path(self) -> str:
        return ".".join(part for part in ("agent", self.module, self.name) if part)

    def line(self, agent: nn.Module) -> str:
        return line_that_sets(type(agent.get_submodule(self.module)), self.name.partition("/")[0])


def _members(agent: nn.Module) -> dict[_Member, Any]:
    """Every number, tensor and generator that the agent's modules hold."""
    found = {}
    for prefix, module in agent.named_modules():
        members = vars(module) | module._parameters | module._buffers
        for name, leaf in tree_items({k: v for k, v in members.items() if k not in ("_parameters", "_buffers")}):
            if isinstance(leaf, Tensor | Number | str | torch.Generator):
                found[_Member(prefix, name)] = leaf
    return found


def _addresses(agent: nn.Module) -> dict[_Member, Any]:
    return {member: x.data_ptr() if isinstance(x, Tensor) else repr(x) for member, x in _members(agent).items()}


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Generator) and isinstance(second, torch.Generator):
        first, second = first.get_state(), second.get_state()
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return repr(first) == repr(second)


def _first_difference(first: nn.Module, second: nn.Module) -> str | None:
    other = second.state_dict()
    return next((name for name, tensor in first.state_dict().items() if not _same(tensor, other[name])), None)


class _MetaGuard(Guard):
    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(operation, "overloadpacket", None) in FUSED_OPTIMIZER_STEPS:
            return super().run(lambda *args, **kwargs: None, args, kwargs)  # it has no meta kernel
        return super().run(operation, args, kwargs)


class _Schedule(TorchFunctionMode):
    """Watches a method that runs on the host at every step. It may write to tensors, but must read none."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except (RuntimeError, TypeError) as error:
            if "meta" not in str(error):
                raise
            raise CaptureError(
                f"The agent's {self.name} reads a tensor on the host, which makes every step wait for the device. "
                f"It must follow from the clock alone: count by clock.steps, or choose with torch.where inside "
                f"the update.{current_line()}"
            ) from None


class _OnMeta(Captured):
    guard_type = _MetaGuard


class _ConstantEnv(TensorEnv):
    """Gives the same outcome for ever."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome, self.num_envs = outcome, len(outcome.reward)

    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        return self.outcome.obs, self.outcome.legal

    def step(self, action: Tree) -> Outcome:
        return self.outcome
