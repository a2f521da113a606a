"""One run, as the flags, a config file and the run's own folder describe it together."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from hotloop.cli.config import ALGORITHMS, Config, merged
from hotloop.cli.options import PRETRAIN_UPDATES, READING, STEPS, STEPS_PER_ENV, VALIDATION, Options, flag
from hotloop.cli.resuming import Saved, holds_run, holds_sweep
from hotloop.data import OfflineDataset, load_dataset
from hotloop.errors import CheckpointError, SettingError
from hotloop.io.archive import Archive
from hotloop.io.layout import MANIFEST
from hotloop.io.run_folder import CHECKPOINT
from hotloop.nets.encoders import has_image
from hotloop.policies import Policy
from hotloop.settings import Checked, given, is_given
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
    algorithm: Any
    checkpoint: Path | None = None  # to carry on from
    changes: Config | None = None  # to the settings that it has

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        options = Options(**{key: value for key, value in config.items() if key not in ("algorithm", "settings")})
        options.check()
        kind = ALGORITHMS[config["algorithm"]]
        if options.preset not in (None, *kind.presets):
            remedy = f"Choose {' or '.join(kind.presets)}" if kind.presets else "Leave it out"
            raise SettingError(f"{kind.__name__} has no preset {options.preset!r}. {remedy}.")
        return cls(options, (getattr(kind, options.preset) if options.preset else kind)(**config["settings"]))

    @classmethod
    def in_its_folder(cls, config: Config) -> "Recipe":
        """With what the run's folder says, if the run is resumed."""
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
        recipe = cls.of(saved.overridden_by(config))
        saved.require_continuable(recipe.options)
        checkpoint = folder / CHECKPOINT if saved.archive else None
        return replace(recipe, checkpoint=checkpoint, changes=saved.changed_settings(recipe.algorithm))

    def for_each_seed(self) -> list["Recipe"]:
        folder, seeds = self.options.run_dir, self.options.seeds
        if folder is None or seeds is None:
            return [self]
        shared = self.config() | {"resume": self.options.resume, "seeds": None}
        shared["start_from"] = self.options.start_from
        return [self.in_its_folder(merged(shared, {"seed": n, "run_dir": folder / f"seed-{n}"})) for n in seeds]

    def config(self) -> Config:
        """What repeats this run from any working directory, into a new folder."""
        unwanted = ["run_dir", "resume", "preset", "seed" if self.options.seeds else "seeds"]
        unwanted += [] if self.options.dataset else [*READING, *VALIDATION, "dataset"]
        unwanted += ["tensorboard"] * self.options.tensorboard  # the next machine may lack it
        options, settings = (
            {key: value for key, value in vars(part).items() if key not in unwanted}
            for part in (self.options, self.algorithm)
        )
        settings = {
            name: value
            for name, value in settings.items()
            if is_given(value) or value != getattr(type(self.algorithm), name)
        }
        settings = {name: vars(x) if isinstance(x, Checked) else x for name, x in settings.items()}
        for name in ("dataset", "validation"):
            if options.get(name) and (path := Path(options[name])).exists():
                options[name] = str(path.absolute())
        if start := options.pop("start_from"):
            options["start_from"] = str(start if str(start) == PYTHON_OBJECT else start.absolute())
        return {"algorithm": type(self.algorithm).__name__.lower(), **options, "settings": settings}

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
        options |= given(eval_env=self.options.eval_env)
        # The first weights depend on the number of threads that make them, and must not on the machine's cores.
        usual_threads = torch.get_num_threads()
        torch.set_num_threads(self.options.threads or 1)
        if self.checkpoint:
            if self.options.dataset not in (None, PYTHON_OBJECT) and names_one_path(Archive(self.checkpoint)):
                options["dataset"] = self.options.dataset  # which may have moved
            trainer = Trainer.load(self.checkpoint, env, changes=self.changes, **options)
            for name, value in (self.changes or {}).items() if trainer.ranks.index == 0 else ():
                say(f"Going on with {name} = {value!r}")
        else:
            options |= {"dataset": dataset, "validation": validation, "start_from": self.options.start_from}
            trainer = Trainer(env, self.algorithm, **options)
        resolved = {"steps": steps, "pretrain_updates": updates, "num_envs": trainer.engine.copies or None}
        trainer.extra_config = self.config() | resolved
        torch.set_num_threads(usual_threads)
        choose_threads(trainer.policy, self.options.threads)
        return trainer

    def datasets(self) -> Datasets:
        o = self.options
        if o.dataset is None:
            self._require_no_need_of_a_dataset()
            return None, None
        reading = o.for_loading()
        dataset = load_dataset(o.dataset, o.env, **reading)
        if o.validation_share is not None:
            validation, dataset = dataset.split(o.validation_share)
            return dataset, validation
        if o.validation or o.validation_subset:
            reading["subset"] = o.validation_subset
            return dataset, load_dataset(o.validation or o.dataset, o.env, **reading)
        return dataset, None

    def _require_no_need_of_a_dataset(self) -> None:
        o = self.options
        if o.env is None:
            raise SettingError("There is nothing to learn from. Name an environment, give --dataset, or both.")
        idle = [name for name in (*READING, *VALIDATION) if getattr(o, name) != getattr(Options, name)]
        for name in idle + ["pretrain_updates"] * bool(o.pretrain_updates):
            raise SettingError(f"{flag(name)} applies to a dataset. Give --dataset too, or leave it out.")
        if not self.algorithm.abilities(True).learns_online:
            raise SettingError(f"With these settings {type(self.algorithm).__name__} only imitates. Give --dataset.")

    def _lengths(self, dataset: OfflineDataset | None) -> tuple[int, int]:
        o = self.options
        abilities = self.algorithm.abilities(dataset is None or dataset.has_rewards)
        imitates = not abilities.learns_online
        usual_steps = 0 if o.env is None or imitates else max(STEPS, STEPS_PER_ENV * (o.num_envs or 1))
        steps = usual_steps if o.steps is None else o.steps
        pretrains = dataset is not None and abilities.pretrains and (self.algorithm.pretrains_unasked or not steps)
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
