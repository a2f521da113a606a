"""One run, as the flags, a config file and the run's own folder describe it together."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from hotloop.cli.algorithms import algorithm_class, built, is_own
from hotloop.cli.config import Config, merged
from hotloop.cli.options import PRETRAIN_UPDATES, READING, STEPS, STEPS_PER_ENV, VALIDATION, Options, flag, setup_of
from hotloop.cli.resuming import Saved, holds_run, holds_sweep
from hotloop.contract import Abilities, declared
from hotloop.data import OfflineDataset, load_dataset
from hotloop.envs.variants import Variant
from hotloop.errors import CheckpointError, SettingError
from hotloop.io.archive import Archive
from hotloop.io.layout import MANIFEST
from hotloop.io.own_settings import as_plain, default_of, fields_of, setting_types, values_of
from hotloop.io.run_folder import CHECKPOINT
from hotloop.nets.encoders import has_image
from hotloop.policies import Policy
from hotloop.policies.evaluation import require_playable
from hotloop.reports.grid import seed_folder
from hotloop.settings import Checked, fits, given, is_given, takes_code, without_code
from hotloop.training import Trainer
from hotloop.training.named_dataset import names_one_path
from hotloop.training.options import PYTHON_OBJECT
from hotloop.training.progress import say

Datasets: TypeAlias = tuple[OfflineDataset | None, OfflineDataset | None]  # to learn from, and to validate on

_FOR_THE_TRAINER = (
    *("seed", "run_dir", "log_every", "log_info", "eval_every", "eval_episodes", "tensorboard", "progress"),
    *("device", "capture", "compile", "precision", "deterministic", "image_layout"),
)


@dataclass(frozen=True)
class Recipe:
    options: Options
    name: str  # the algorithm's
    algorithm: Any
    checkpoint: Path | None = None  # to carry on from
    changes: Config | None = None  # to the settings that it has

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        options = Options(**{key: value for key, value in config.items() if key not in ("algorithm", "settings")})
        options.check()
        name = config["algorithm"]
        return cls(options, name, built(algorithm_class(name), config["settings"], options.preset))

    @classmethod
    def in_its_folder(cls, config: Config, trusted: Collection[str] = ()) -> "Recipe":
        """With what the run's folder says, if the run is resumed. Code that only it names must be `trusted`."""
        folder = config.get("run_dir")
        if folder is not None and holds_sweep(folder):
            raise CheckpointError(f"{folder} holds a sweep. Use hotloop sweep --resume, or choose another folder.")
        if folder is not None and not holds_run(folder) and (folder / MANIFEST).exists():
            raise CheckpointError(f"{folder} is one save, not a run's folder. Give --run-dir {folder.parent}.")
        if folder is None or not holds_run(folder):
            return cls.of(config)
        if not config.get("resume"):
            raise CheckpointError(f"{folder} holds a run. Add --resume to carry on with it, or choose another folder.")
        saved = Saved(folder, config["algorithm"])
        recipe = cls.of(saved.overridden_by(config, trusted))
        saved.require_continuable(recipe.options)
        checkpoint = folder / CHECKPOINT if saved.archive else None
        return replace(recipe, checkpoint=checkpoint, changes=saved.changed_settings(recipe.algorithm))

    def for_each_seed(self, trusted: Collection[str] = ()) -> list["Recipe"]:
        folder, seeds = self.options.run_dir, self.options.seeds
        if folder is None or seeds is None:
            return [self]
        shared = self.config() | {"resume": self.options.resume, "seeds": None}
        shared["start_from"] = self.options.start_from
        configs = (merged(shared, {"seed": seed, "run_dir": folder / seed_folder(seed)}) for seed in seeds)
        return [self.in_its_folder(config, trusted) for config in configs]

    def config(self) -> Config:
        """What repeats this run from any working directory, into a new folder."""
        unwanted = ["run_dir", "resume", "preset", "seed" if self.options.seeds else "seeds"]
        unwanted += [] if self.options.dataset else [*READING, *VALIDATION, "dataset"]
        unwanted += ["tensorboard"] * self.options.tensorboard  # the next machine may lack it
        options = {key: value for key, value in vars(self.options).items() if key not in unwanted}
        for name in ("dataset", "validation"):
            if options.get(name) and (path := Path(options[name])).exists():
                options[name] = str(path.absolute())
        if start := options.pop("start_from"):
            options["start_from"] = str(start if str(start) == PYTHON_OBJECT else start.absolute())
        return {"algorithm": self.name, **options, "settings": self._given_settings()}

    def _given_settings(self) -> dict[str, Any]:
        """Whatever a flag could not give is the class's own default."""
        hints, fields, settings = setting_types(algorithm_class(self.name)), fields_of(self.algorithm), {}
        for name, value in values_of(self.algorithm).items():
            is_givable = not takes_code(hints[name]) and fits(as_plain(value), without_code(hints[name]))
            if is_givable and (is_given(value) or value != default_of(fields[name])):
                settings[name] = vars(value) if isinstance(value, Checked) else as_plain(value)
        return settings

    def env(self) -> Variant | None:
        o = self.options
        return None if o.env is None else Variant(o.env, setup_of(o.env_kwargs, o.wrappers))

    def evaluation_env(self) -> Variant | None:
        o, own = self.options, self._eval_options()
        setup = setup_of(o.env_kwargs, o.wrappers)
        is_same_env = o.eval_env in (None, o.env)
        setup = setup if is_same_env else setup.for_another(o.eval_env)
        setup = setup.changed(own["eval_env_kwargs"], own["eval_wrappers"], is_same_env)
        return Variant(env, setup) if (env := o.eval_env or o.env) else None

    @property
    def is_evaluated_elsewhere(self) -> bool:
        return any(option is not None for option in self._eval_options().values())

    def _eval_options(self) -> dict[str, Any]:
        """The options for evaluation, in the form that the trainer takes."""
        o = self.options
        own = setup_of(o.eval_env_kwargs or {}, o.eval_wrappers or (), "eval_")
        return {
            "eval_env": o.eval_env,
            "eval_env_kwargs": None if o.eval_env_kwargs is None else own.kwargs,
            "eval_wrappers": None if o.eval_wrappers is None else own.wrappers,
        }

    def trainer(self, datasets: Datasets | None = None) -> Trainer:
        """`datasets` saves loading them again, if another recipe has the same."""
        for name in ("eval_env",) if self.checkpoint else ("eval_env", "dataset", "validation", "start_from"):
            if str(getattr(self.options, name)) == PYTHON_OBJECT:
                raise SettingError(
                    f"This run's {name} was {PYTHON_OBJECT}. Give {flag(name)}, or start it from Python."
                )
        env, (dataset, validation) = self.options.env, (None, None) if self.checkpoint else datasets or self.datasets()
        steps, updates = self._lengths(dataset)
        options = {name: getattr(self.options, name) for name in _FOR_THE_TRAINER}
        options |= {"total_steps": steps or None, "pretrain_updates": updates or None}
        options |= given(num_envs=self.options.num_envs)
        setup = setup_of(self.options.env_kwargs, self.options.wrappers)
        options |= {"env_kwargs": setup.kwargs, "wrappers": setup.wrappers, **self._eval_options()}
        # The first weights depend on the number of threads that make them, and must not on the machine's cores.
        usual_threads = torch.get_num_threads()
        torch.set_num_threads(self.options.threads or 1)
        if self.checkpoint:
            if self.options.dataset not in (None, PYTHON_OBJECT) and names_one_path(Archive(self.checkpoint)):
                options["dataset"] = self.options.dataset  # which may have moved
            options |= {"algorithm": self.algorithm} if is_own(self.name) else {}
            trainer = Trainer.load(self.checkpoint, env, changes=self.changes, **options)
            for name, value in (self.changes or {}).items() if trainer.ranks.index == 0 else ():
                say(f"Going on with {name} = {value!r}")
        else:
            options |= {"dataset": dataset, "validation": validation, "start_from": self.options.start_from}
            trainer = Trainer(env, self.algorithm, **options)
        resolved = {"steps": steps, "pretrain_updates": updates, "num_envs": trainer.engine.copies or None}
        trainer.extra_config = self.config() | resolved
        trainer.policy.algorithm_source = self.name if is_own(self.name) else None
        torch.set_num_threads(usual_threads)
        choose_threads(trainer.policy, self.options.threads)
        if self.is_evaluated_elsewhere and not self.options.eval_every:  # with eval_every, the trainer has checked it
            self._require_evaluation_env(trainer)
        return trainer

    def _require_evaluation_env(self, trainer: Trainer) -> None:
        """Check the evaluation environment before the run, so that it cannot fail only at the end."""
        with ExitStack() as on_failure:
            on_failure.callback(trainer.close)
            if (env := self.evaluation_env()) is None:
                raise SettingError("There is no environment to give those arguments or wrappers. Give --eval-env too.")
            require_playable(trainer.policy, env)
            on_failure.pop_all()

    def datasets(self) -> Datasets:
        o = self.options
        if o.dataset is None:
            self._require_no_need_of_a_dataset()
            return None, None
        reading = o.for_loading()
        dataset = load_dataset(o.dataset, self.env(), **reading)
        if o.validation_share is not None:
            validation, dataset = dataset.split(o.validation_share)
            return dataset, validation
        if o.validation or o.validation_subset:
            reading["subset"] = o.validation_subset
            return dataset, load_dataset(o.validation or o.dataset, self.env(), **reading)
        return dataset, None

    def _require_no_need_of_a_dataset(self) -> None:
        o = self.options
        if o.env is None:
            raise SettingError("There is nothing to learn from. Name an environment, give --dataset, or both.")
        idle = [name for name in (*READING, *VALIDATION) if getattr(o, name) != getattr(Options, name)]
        for name in idle + ["pretrain_updates"] * bool(o.pretrain_updates):
            raise SettingError(f"{flag(name)} applies to a dataset. Give --dataset too, or leave it out.")
        if not declared(self.algorithm, "abilities")(True).learns_online:
            raise SettingError(f"With these settings {type(self.algorithm).__name__} only imitates. Give --dataset.")

    def _abilities(self, dataset: OfflineDataset | None) -> Abilities:
        """An algorithm that declares no use for a dataset can take one only if its agent pretrains."""
        abilities = declared(self.algorithm, "abilities")(dataset is None or dataset.has_rewards)
        return abilities if abilities.takes_dataset or dataset is None else abilities._replace(pretrains=True)

    def _lengths(self, dataset: OfflineDataset | None) -> tuple[int, int]:
        o = self.options
        abilities = self._abilities(dataset)
        imitates = not abilities.learns_online
        usual_steps = 0 if o.env is None or imitates else max(STEPS, STEPS_PER_ENV * (o.num_envs or 1))
        steps = usual_steps if o.steps is None else o.steps
        is_asked = declared(self.algorithm, "pretrains_unasked") or not steps
        pretrains = dataset is not None and abilities.pretrains and is_asked
        usual_updates = PRETRAIN_UPDATES if pretrains else 0
        updates = usual_updates if o.pretrain_updates is None else o.pretrain_updates
        if steps and o.env is None:
            raise SettingError("--steps needs an environment. Name one, or leave --steps out to only pretrain.")
        if steps and imitates:
            raise SettingError("Without rewards or critics a run can only imitate its dataset. Leave --steps out.")
        if not steps and not updates:
            raise SettingError("There is nothing to do. Raise --steps, or --pretrain-updates with a --dataset.")
        if not updates and not self.checkpoint and any(getattr(o, name) for name in VALIDATION):
            raise SettingError("Validation measures pretraining, and this run has none. Raise --pretrain-updates.")
        return steps, updates


def choose_threads(policy: Policy, threads: int | None) -> None:
    # A small network gains nothing from a second thread, and crawls if that thread's core is busy.
    if threads or not has_image(policy.task.spec().observation_space):
        torch.set_num_threads(threads or 1)
