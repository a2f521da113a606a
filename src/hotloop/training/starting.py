"""Beginning a new run from saved weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotloop.contract import Agent, Controller, declared
from hotloop.errors import CheckpointError, SettingError
from hotloop.graphs.state import require_same_layout
from hotloop.io.archive import Archive, PathLike
from hotloop.io.descriptions import Task, as_saved
from hotloop.io.own_settings import fields_of
from hotloop.io.paths import real_path
from hotloop.policies import Policy
from hotloop.policies.policy import new_policy, read_weights
from hotloop.training.changes import changes_since, reshaping, undone, with_changes
from hotloop.training.options import PYTHON_OBJECT


class SavedWeights:
    """What `start_from` names: a policy, or the folder of a policy, a checkpoint or a run. It is only ever read."""

    def __init__(self, source: Policy | PathLike, run_dir: Path | None) -> None:
        self.source: Policy | Archive
        self._restarted: tuple[str, ...] = ()  # the prefixes of the weights that are not taken over
        if isinstance(source, Policy):
            self.source, self.task, self._algorithm = source, source.task, source.to_json()["algorithm"]
            return
        if not isinstance(source, str) and not hasattr(source, "__fspath__"):
            raise SettingError(f"start_from must be a policy or a saved folder, not a {type(source).__name__}.")
        self.source = archive = Archive(source)
        if run_dir in (real_path(archive.folder), real_path(archive.folder.parent)):
            raise SettingError(f"The new run would write over its source in {run_dir}. Give it another run_dir.")
        with archive.interpreting():
            self.task, self._algorithm = Task.from_json(archive.manifest["task"]), archive.manifest["algorithm"]

    @property
    def name(self) -> str:
        return PYTHON_OBJECT if isinstance(self.source, Policy) else str(real_path(self.source.folder))

    def fitted(self, algorithm: Any) -> Any:
        """`algorithm`, in which a setting that decides the networks' shapes takes the saved value for its default."""
        spec, optional = self.task.spec(), declared(algorithm, "optional_parts")
        algorithm = as_saved(declared(algorithm, "for_trained_weights")(), self._algorithm)
        if self._algorithm["name"] not in (kind.__name__ for kind in type(algorithm).__mro__):
            return algorithm  # it may still fit, which loading will show
        changes = changes_since(self._algorithm, algorithm, spec)
        added_or_dropped = [
            x
            for x in changes
            if x.name in optional and bool(x.before) != bool(x.now) and not _is_left_out(algorithm, x.name)
        ]
        misfits = [x for x in reshaping(changes, algorithm, spec) if x not in added_or_dropped]
        units = declared(algorithm, "units_of_weights")
        for change in misfits:
            if not _is_left_out(algorithm, change.name) or isinstance(change.now, str):  # text selects a preset
                remedy = "Give the same" if isinstance(change.now, str) else f"Leave {change.name} out"
                raise SettingError(
                    f"The weights of start_from have {change.name} = {change.before!r}, and do not fit {change.now!r}. "
                    f"{remedy}."
                )
        taken_over = misfits + [x for x in changes if x.name in units and _is_left_out(algorithm, x.name)]
        restarts = declared(algorithm, "restarts_parts")
        self._restarted = tuple(restarts[x.name] for x in changes if x.name in restarts and x not in taken_over)
        return undone(taken_over, algorithm)

    def load_into(self, agent: Agent, algorithm: Any) -> None:
        """Target networks begin as copies of the saved weights too."""
        copies = _copies_of_controller(agent)
        try:
            state = agent.controller.state_from(self._controller(algorithm))
            require_same_layout(agent.controller.state_dict(), {name: x.shape for name, x in state.items()})
        except CheckpointError as error:
            own_code = "".join(f" and your own {name}" for name in self._algorithm["objects"])
            error.add_note(f"The weights of start_from were trained with {self._algorithm['name']}{own_code}.")
            raise
        fresh = {name: x for name, x in agent.controller.state_dict().items() if name.startswith(self._restarted)}
        agent.controller.load_state_dict(state | fresh)
        for copy, original in copies:
            state = original.state_dict()
            copy.load_state_dict({name: state[name] for name in copy.state_dict()})

    def _controller(self, algorithm: Any) -> Controller:
        if isinstance(self.source, Policy):
            return self.source.controller
        saved = declared(algorithm, "settings_of_older_files") | self._algorithm["settings"]
        parts = {name: saved[name] for name in declared(algorithm, "optional_parts") if name in saved}
        controller = new_policy(with_changes(algorithm, parts), self.task, "cpu").controller
        with self.source.interpreting():
            read_weights(self.source, controller)
        return controller


def _is_left_out(algorithm: Any, name: str) -> bool:
    """Widths that the user has typed are another object than the default, even if they are equal."""
    value, default = getattr(algorithm, name), getattr(type(algorithm), name, None)
    if callable(make_default := fields_of(algorithm)[name].default_factory):  # whose result is a new object each time
        return value == make_default()
    if name not in declared(algorithm, "optional_parts") and (preset := _preset_of(algorithm)) is not None:
        default = getattr(preset, name)
    return value is default if isinstance(value, tuple | list) else value == default


def _preset_of(algorithm: Any) -> Any:
    """The preset that `algorithm` comes from, which is known by its text settings, such as `recipe`."""
    for name in declared(algorithm, "presets"):
        preset = getattr(type(algorithm), name)()
        older = declared(preset, "settings_of_older_files")
        usual = {key: getattr(type(preset), key, None) or older.get(key) for key in vars(preset)}
        words = {key: x for key, x in vars(preset).items() if isinstance(x, str) and usual[key] not in (None, x)}
        if words and all(getattr(algorithm, key) == word for key, word in words.items()):
            return preset
    return None


def _copies_of_controller(agent: Agent) -> list[tuple[nn.Module, nn.Module]]:
    """In an agent that has just been built, a target network is known by being equal to its original."""
    originals, pairs = list(agent.controller.modules()), []

    def search(module: nn.Module) -> None:
        if (original := next((other for other in originals if _are_equal(module, other)), None)) is not None:
            pairs.append((module, original))
        else:
            for child in module.children():
                if child not in originals:
                    search(child)

    search(agent)
    return pairs


def _are_equal(first: nn.Module, second: nn.Module) -> bool:
    if type(first) is not type(second):
        return False
    ones, others = list(first.parameters()), list(second.parameters())
    is_random = any(x.numel() > 1 and x.min() < x.max() for x in ones)  # any two new LayerNorms are equal
    return is_random and len(ones) == len(others) and all(map(torch.equal, ones, others))
