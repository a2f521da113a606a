"""What training changes in a trainer, carried from a forked copy back into the original.

That is exact only for code that hotloop knows. Any other might change the caller's objects, or talk to another process.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from hotloop.envs.classic import TASKS
from hotloop.envs.singles import SingleEnvs
from hotloop.envs.task import DeviceTask
from hotloop.envs.wrappers import KNOWN_WRAPPERS, all_layers
from hotloop.training.checkpoint import dataset_prefixes
from hotloop.training.streaming import StreamingUpdater
from hotloop.training.trainer import Trainer
from hotloop.trees import tree_leaves

_KNOWN_PACKAGES = ("hotloop", "torch", "gymnasium")
# These keep all their state in their attributes.
_KNOWN_SIMULATORS = tuple(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "mujoco"))
_DATA = (type(None), int, float, str, bytes, Path, np.generic, np.ndarray, np.random.Generator)


def obstacle_to_handover(trainer: Trainer) -> str | None:
    """The part of the trainer whose changes a `Handover` would miss, if it has one."""
    engine, algorithm = trainer.engine, trainer.policy.to_json()["algorithm"]
    evaluation = trainer._evaluator.recorded_options()
    if hook := next((name for name in ("on_log", "on_rollout") if getattr(trainer, name) is not None), None):
        return f"its {hook}"
    if not algorithm["built_in"] or algorithm["objects"] or _has_own_code([trainer, *trainer.agent.modules()]):
        return "your own code in its agent"
    if not _is_known(engine.env) or _has_own_code(all_layers(engine.env)):
        return "its environment"
    if trainer.eval_every and (engine.task.env_id is None or evaluation["eval_env"] or evaluation["eval_wrappers"]):
        return "its environment for evaluation"
    return "its streamed dataset" if isinstance(engine.updater, StreamingUpdater) else None


class Handover(NamedTuple):
    """It holds arrays, since torch would send tensors through shared memory, of which a container has little."""

    modules: dict[str, np.ndarray]
    tensors: list[np.ndarray]
    attributes: list[dict[str, Any]]
    statistics: dict[str, np.ndarray]
    best: dict[str, np.ndarray] | None

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        trainer.engine.drain_meters()
        modules, best = _modules(trainer), trainer._best._weights
        datasets = tuple(f"{prefix}fields." for prefix in dataset_prefixes(modules))
        return cls(
            {name: x.numpy() for name, x in modules.state_dict().items() if not name.startswith(datasets)},
            [x.numpy() for x in _loose_tensors(trainer)],
            [{name: getattr(owner, name) for name in names or _data_in(owner)} for owner, *names in _owners(trainer)],
            trainer.engine.statistics.state_dict(),
            None if best is None else {name: x.numpy() for name, x in best.items()},
        )

    @torch.no_grad()
    def put_into(self, trainer: Trainer) -> None:
        """In place, so that the trainer's graphs and its policy stay valid."""
        engine, modules = trainer.engine, _modules(trainer)
        engine.drain_meters()  # the copy has counted these
        modules.load_state_dict(modules.state_dict() | _as_tensors(self.modules))
        for tensor, array in zip(_loose_tensors(trainer), self.tensors, strict=True):
            tensor.copy_(torch.from_numpy(array))
        assert engine.hold is not None
        engine.hold.take_back()
        for (owner, *_), attributes in zip(_owners(trainer), self.attributes, strict=True):
            vars(owner).update(attributes)
        engine.hold.leave()
        engine.statistics.load_state_dict(self.statistics)
        trainer._best._weights = None if self.best is None else _as_tensors(self.best)


def _modules(trainer: Trainer) -> nn.ModuleDict:
    modules = trainer.engine.modules()
    if isinstance(trainer.env, DeviceTask):
        modules["task"] = trainer.env._rng
    return modules


def _loose_tensors(trainer: Trainer) -> list[Tensor]:
    env, collector = trainer.env, trainer.engine.collector
    assert collector is not None and isinstance(env, DeviceTask | SingleEnvs)
    of_env = tree_leaves((env.elapsed, env.state)) if isinstance(env, DeviceTask) else [env._staged]
    return [*of_env, *(x for x in vars(collector.border).values() if isinstance(x, Tensor))]


def _owners(trainer: Trainer) -> list[tuple[Any, ...]]:
    """Each object, followed by the attributes that change. Where none is named, all that are plain data are taken."""
    engine, env, collector, folder = trainer.engine, trainer.env, trainer.engine.collector, trainer._folder
    assert collector is not None
    named: list[tuple[Any, ...]] = [
        (trainer, "_row", "_warnings"),
        (trainer._best, "score"),
        (engine.hold, "was_lent"),
        (engine.updater, "updates", "totals"),
        (collector, "env_has_failed"),
    ]
    whole = [trainer._online, engine, collector.border, collector.info_meter]
    whole += [folder, folder._metrics, folder._events] if folder else []
    if isinstance(env, SingleEnvs):
        named.append((env, "_began_from", "reports_success"))
        whole += [env.endings, *list(all_layers(env))[1:]]
    return named + [(owner,) for owner in whole if owner is not None]


def _data_in(owner: object) -> list[str]:
    return [name for name, value in vars(owner).items() if _is_data(value)]


def _is_data(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _DATA) or type(value).__name__ == "MjData"  # all of MuJoCo's state


def _is_known(env: object) -> bool:
    if type(env) is not SingleEnvs:
        return type(env) in TASKS.values()
    return all(
        type(layer) in KNOWN_WRAPPERS
        or (type(layer).__module__.startswith(_KNOWN_SIMULATORS) and not layer.render_mode)
        for layer in list(all_layers(env))[1:]
    )


def _has_own_code(objects: Iterable[object]) -> bool:
    """As a class, as a method that was replaced, or in a table of hooks."""
    for each in objects:
        values = list(vars(each).values())
        values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
        for code in filter(callable, [type(each), *values]):
            if (getattr(code, "__module__", None) or "").partition(".")[0] not in _KNOWN_PACKAGES:
                return True
    return False


def _as_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
