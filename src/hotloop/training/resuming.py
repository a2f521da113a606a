"""What a checkpoint says of its run, and how that combines with what the user passes to `Trainer.load`."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from hotloop.contract import declared
from hotloop.envs import EnvLike
from hotloop.envs.make import can_rebuild
from hotloop.envs.setups import Setup, are_alike
from hotloop.errors import ChangeError, CheckpointError, DeviceError, RankError, SettingError, warn
from hotloop.io.archive import Archive, PathLike
from hotloop.io.descriptions import Task, algorithm_from_json, as_saved, names_code
from hotloop.io.run_folder import run_dir_of
from hotloop.settings import fill_defaults
from hotloop.spaces.structure import space_from_json
from hotloop.system.devices import resolve_device
from hotloop.system.ranks import Ranks
from hotloop.training.changes import Change, changes_since, reshaping, with_changes
from hotloop.training.engine import Engine
from hotloop.training.env_identity import are_other_tasks
from hotloop.training.named_dataset import dataset_named_in, named_dataset_of
from hotloop.training.options import (
    LATER_OPTIONS,
    PYTHON_OBJECT,
    OnLoading,
    options_that_are,
    recorded_env,
    recorded_eval_setup,
)
from hotloop.training.phase import Phase
from hotloop.training.shards import SavedShard

ASK_FOR_EVAL_ENV = (
    "The run was evaluated in an eval_env that loading does not rebuild. Pass it to Trainer.load again as eval_env=, "
    "or pass eval_env=None to evaluate in the training task."
)


class SavedRun:
    """`state` is the trainer's part of the manifest, and `given` the options that the user has passed."""

    def __init__(self, path: PathLike, given: Mapping[str, Any]) -> None:
        self.archive, self.given = Archive(path), given
        if "trainer" not in self.archive.manifest:
            raise CheckpointError(
                f"{path} holds only a policy, so its run cannot go on. To play it, use hl.load_policy. "
                "To train it further, give it to a new trainer as start_from=."
            )
        for name in given.keys() & options_that_are(OnLoading.REFUSED):
            if given[name] is not None:
                raise SettingError(f"{name} begins a new run. Give it to hl.Trainer, not to Trainer.load.")
        self.state, self.defaults = self.archive.manifest["trainer"], dict[str, Any]()
        self.changes: list[Change] = []
        with self.archive.interpreting():
            self.task = Task.from_json(self.archive.manifest["task"])
            self.state["options"] = LATER_OPTIONS | self.state["options"]
            self.num_envs = self.state.get("rows", self.state["options"]["num_envs"] or 0)  # one for each agent
            self.device = given.get("device") or _if_present(self.state["options"]["device"])

    def algorithm(self, given: Any, changes: Mapping[str, Any]) -> Any:
        """The settings to go on with. What was not given stays as the run had it."""
        if not isinstance(changes, Mapping):
            raise SettingError(f"changes must be a dict, such as {{'lr': 1e-4}}, not {changes!r:.80}.")
        saved, spec = self.archive.manifest["algorithm"], self.task.spec()
        with self.archive.interpreting():
            still_lacking = {"objects": [name for name in saved["objects"] if name not in changes]}
            given = as_saved(given, saved) if given else algorithm_from_json(saved | still_lacking)
            algorithm, self.defaults = with_saved_defaults(given, self.task, self.state)
        algorithm = with_changes(algorithm, changes)
        self.defaults = {name: value for name, value in self.defaults.items() if name not in changes}
        with self.archive.interpreting():
            self.changes = changes_since(saved, algorithm, spec)
        is_same_kind = saved["name"] == type(algorithm).__name__
        for change in reshaping(self.changes, algorithm, spec) if is_same_kind else ():
            raise ChangeError(
                f"The run cannot go on with a change of {change}, which does not fit the saved networks. "
                f"Leave {change.name} as it was, or begin a new run."
            )
        for change in self.changes:
            if change.name in declared(algorithm, "only_at_start"):
                raise ChangeError(
                    f"A change of {change} would do nothing, since it only says where a learned value starts. "
                    f"Leave {change.name} as it was, or begin a new run with start_from=."
                )
        return algorithm

    def env(self, given: EnvLike | None) -> EnvLike | None:
        return self.task.saved_env() if given is None and self.had_env else given

    def options(self, env: Any, ranks: Ranks) -> dict[str, Any]:
        """All that the trainer's constructor is to be given, but for the environment and the algorithm."""
        with self.archive.interpreting():
            if (count := len(self.state["ranks"])) != ranks.count:
                raise RankError(
                    f"{self.archive.folder} was saved by {count} rank(s), each with its own replay and environments, "
                    f"and cannot be resumed by {ranks.count}. Start that many, or begin a new run with start_from=."
                )
            options = {name: self.state["options"][name] for name in options_that_are(OnLoading.RESTORED)}
            options |= {"run_dir": run_dir_of(self.archive), "device": self.device}
            if sizes := self.state["ranks"][ranks.index]["dataset"]:
                options["dataset"] = SavedShard(*self.task[:2], self.task.has_rewards, *self.archive.counts(sizes))
            if not self.lacks_eval_env:
                options["eval_env"] = self.state["options"]["eval_env"]
            eval_setup = self._eval_setup()
        if "dataset" in options and self.given.get("dataset", True) is None:
            raise SettingError("The run cannot go on without its dataset. Leave dataset out, or use start_from=.")
        options |= {**self.given, **eval_setup}
        if env is not None:
            setup = self.task.setup_for(env, self.given.get("env_kwargs"), self.given.get("wrappers"))
            options |= {"env_kwargs": setup.kwargs, "wrappers": setup.wrappers}
        for name in set(options_that_are(OnLoading.MISSED)) - self.given.keys():
            if self.state.get(name) == PYTHON_OBJECT:
                warn(f"The run had an {name}, which a checkpoint cannot hold. Pass it again, or pass {name}=None.")
        if self.names_dataset:
            options["dataset"] = dataset_named_in(self.archive, self.given.get("dataset"))
        if self.lacks_eval_env and options["eval_every"]:
            raise CheckpointError(ASK_FOR_EVAL_ENV)
        options["num_envs"] = self.given.get("num_envs", options["num_envs"] if can_rebuild(env) else None)
        if options["run_dir"] is None:
            options["checkpoint_every"] = self.given.get("checkpoint_every")
        return options

    def _eval_setup(self) -> dict[str, Any]:
        """The saved one, changed by what is given. `eval_env=None` asks for the training task, and so drops it."""
        saved = {name: self.state["options"][name] for name in ("eval_env_kwargs", "eval_wrappers")}
        if self.given.get("eval_env", True) is None:
            saved = dict.fromkeys(saved)
        is_same_env = recorded_env(self.given.get("eval_env")) in (None, self.state["options"]["eval_env"])
        setup = Setup.found(saved["eval_env_kwargs"] or {}, saved["eval_wrappers"] or []).changed(
            self.given.get("eval_env_kwargs"), self.given.get("eval_wrappers"), is_same_env, "eval_"
        )
        parts = {"eval_env_kwargs": setup.kwargs, "eval_wrappers": setup.wrappers}
        return {name: None if self.given.get(name, saved[name]) is None else part for name, part in parts.items()}

    def restore_phases(self, offline: Phase, online: Phase) -> None:
        """A length that is given ends an open-ended run's stretching of its schedules."""
        phases = {"offline": (offline, "pretrain_updates"), "online": (online, "total_steps")}
        for (name, (phase, length)), horizon in zip(phases.items(), self.state["open_horizons"], strict=True):
            phase.done, phase.asked, phase.logged = self.archive.counts(self.state[name].values())
            if horizon is not None and not self.changes_option(length):
                (phase.open_horizon,) = self.archive.counts([horizon])

    @property
    def env_action_space(self) -> gym.Space:
        """It is wider than the task's if the policy's bounds were inferred from demonstrations."""
        with self.archive.interpreting():
            saved = self.state.get("env_action_space")
            return self.task.action_space if saved is None else space_from_json(saved)

    @property
    def origin(self) -> dict[str, str]:
        """The entries of run.toml's [origin] that only the run's first trainer could know."""
        return {name: str(x) for name, x in self.state["origin"].items() if name in ("dataset", "start_from")}

    @property
    def latest_row(self) -> dict[str, float]:
        return {str(name): float(x) for name, x in self.state.get("latest_row", {}).items()}

    @property
    def names_dataset(self) -> bool:
        return bool(named_dataset_of(self.archive))

    @property
    def had_env(self) -> bool:
        return self.num_envs > 0

    @property
    def lacks_eval_env(self) -> bool:
        """A file must never choose what is imported, so an id that names a module is not restored either."""
        saved = self.state["options"]["eval_env"]
        return "eval_env" not in self.given and saved is not None and (saved == PYTHON_OBJECT or names_code(saved))

    def changes_option(self, name: str) -> bool:
        return self.given.get(name) is not None and self.given[name] != self.state["options"][name]

    def is_scored_alike(self, best_by: int | None) -> bool:
        """Whether its best score so far can be compared with the scores to come.

        `best_by` is the fingerprint of the validation episodes, if they choose the best policy from now on.
        """
        if best_by is not None or self.state.get("best_by") is not None:
            return self.state.get("best_by") == best_by
        before = self.state["options"]["eval_env"]
        has_other_env = "eval_env" in self.given and recorded_env(self.given["eval_env"]) != before
        now = recorded_eval_setup(*self._eval_setup().values())
        has_other_setup = not are_alike(now, {name: self.state["options"][name] for name in now})
        return not (has_other_env or has_other_setup or self.changes_option("eval_episodes"))

    def is_of_another_task(self, engine: Engine) -> bool:
        descriptions = self.state["env_description"], engine.env_description
        return self.had_env and are_other_tasks((self.task, engine.task), descriptions)


def _if_present(device: str) -> str:
    """A checkpoint opens on any machine."""
    try:
        resolve_device(device)
    except DeviceError:
        return "auto"
    return device


def with_saved_defaults(algorithm: Any, task: Task, saved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What is not given stays as the run had it. Gives the algorithm, and those defaults.

    A run that had no environment has none for its number of environments yet, so nothing is filled in for it.
    """
    if not saved["options"]["num_envs"]:
        return algorithm, {}
    unrecorded = declared(algorithm, "unrecorded_defaults")(task.spec(), bool(saved["ranks"][0]["dataset"]))
    defaults = {name: saved["defaults"].get(name, value) for name, value in unrecorded.items()}
    return fill_defaults(algorithm, defaults), defaults
