"""What a run's folder says of it, and which changes the run can carry on with."""

import os
from pathlib import Path
from typing import Any

from hotloop.cli.config import Config, checked, merged, read_config
from hotloop.cli.options import READING, VALIDATION, Options, flag
from hotloop.errors import CheckpointError, SettingError
from hotloop.io.archive import MANIFEST, Archive
from hotloop.io.descriptions import Task, algorithm_from_json, names_code
from hotloop.io.metrics import METRICS_FILE
from hotloop.io.paths import real_path
from hotloop.io.run_folder import CHECKPOINT, CONFIG
from hotloop.reports.grid import SWEEP_FILE
from hotloop.settings import fill_defaults
from hotloop.training.named_dataset import names_one_path
from hotloop.training.options import LOCAL_OPTIONS
from hotloop.training.resuming import with_saved_defaults

_FIXED = ("env", "seed", "start_from", "image_layout", "dataset", *READING, *VALIDATION)
PATHS = ("dataset", "validation", "start_from")
_CHOSEN_AT_THE_START = ("env", "steps", "pretrain_updates", "num_envs")  # where None means "as it was"


def holds_run(folder: Path) -> bool:
    try:
        return any((folder / name).exists() for name in (CONFIG, Path(CHECKPOINT, MANIFEST), METRICS_FILE))
    except OSError as error:
        raise CheckpointError(f"Cannot look into {folder}: {error.strerror}. Choose another folder.") from None


def seed_folders(folder: Path) -> dict[int, Path]:
    """The runs that --seeds has begun in `folder`."""
    runs = (file.parent for file in folder.glob(f"seed-*/{METRICS_FILE}"))
    return dict(sorted((int(seed), run) for run in runs if (seed := run.name.removeprefix("seed-")).isdecimal()))


def require_no_code(folder: Path, name: str, value: Any) -> None:
    """For an option that the user has not given. They choose a config file, but the one in `folder` is merely found."""
    if name in ("env", "eval_env") and value and names_code(value):
        raise CheckpointError(
            f"The run in {folder} used the environment {value!r}, which would load code or a scenario "
            "that a file has chosen. If you trust it, name it in the command."
        )


def holds_sweep(folder: Path) -> bool:
    return os.path.isfile(folder / SWEEP_FILE)  # noqa: PTH113 (it never raises)


class Saved:
    """`config` is the run as last started: its run.toml, or failing that, what its checkpoint knows."""

    def __init__(self, folder: Path, algorithm: str | None = None) -> None:
        self.folder = folder
        self.archive = Archive(folder / CHECKPOINT) if (folder / CHECKPOINT / MANIFEST).exists() else None
        self._checkpointed = _config_of(self.archive, algorithm) if self.archive else {}
        algorithm = self._checkpointed.get("algorithm", algorithm)
        written = read_config(folder / CONFIG, algorithm) if (folder / CONFIG).is_file() else {}
        self.config = merged(self._checkpointed, written)

    def overridden_by(self, wanted: Config) -> Config:
        wanted = {key: value for key, value in wanted.items() if value is not None or key not in _CHOSEN_AT_THE_START}
        config = merged(self.config, wanted)
        for name in config.keys() - wanted.keys():
            require_no_code(self.folder, name, config[name])
        return config

    def require_continuable(self, options: Options) -> None:
        if "algorithm" not in self.config:
            return
        if bool(options.seeds) != bool(self.config.get("seeds")):
            self._refuse("seeds", self.config.get("seeds"), options.seeds)
        for name in _FIXED:
            before = self._checkpointed.get(name, self.config.get(name, getattr(Options, name)))
            now = getattr(options, name)
            is_new = before is None and name in _CHOSEN_AT_THE_START  # a pretrained run may be given an environment
            same_file = name in PATHS and before and now and real_path(before) == real_path(now)
            has_moved = name == "dataset" and now and self.archive and names_one_path(self.archive)  # its hash tells
            if before != now and not (is_new or same_file or has_moved):
                self._refuse(name, before, now)
        if self.archive:
            with self.archive.interpreting():
                self._require_room(self.archive.manifest["trainer"], options)

    def changed_settings(self, algorithm: Any) -> dict[str, Any]:
        """Those of `algorithm` that the checkpoint does not have."""
        if self.archive is None:
            return {}
        with self.archive.interpreting():
            return self._changed_settings(self.archive.manifest, algorithm)

    def _changed_settings(self, manifest: dict[str, Any], algorithm: Any) -> dict[str, Any]:
        task = Task.from_json(manifest["task"])
        spec, (algorithm, _) = task.spec(), with_saved_defaults(algorithm, task, manifest["trainer"])
        saved, _ = with_saved_defaults(algorithm_from_json(manifest["algorithm"]), task, manifest["trainer"])
        for_one = saved.defaults_for(spec, 1, bool(manifest["trainer"]["ranks"][0]["dataset"]))
        before, now = (vars(fill_defaults(settings, for_one).resolved(spec)) for settings in (saved, algorithm))
        return {name: now[name] for name in before if before[name] != now[name]}

    def _require_room(self, state: dict[str, Any], options: Options) -> None:
        """Either phase may be made longer or shorter, until it is past that point."""
        steps, updates = state["online"]["done"], state["offline"]["done"]
        for name, past in (("steps", steps), ("pretrain_updates", float("inf") if steps else updates)):
            before, now = self._checkpointed[name] or 0, getattr(options, name) or 0
            if now != before and now < past:
                self._refuse(name, before, now, f", and has done {updates:,} updates offline and {steps:,} steps")

    def _refuse(self, name: str, before: Any, now: Any, progress: str = "") -> None:
        raise SettingError(
            f"The run in {self.folder} has {name} = {before!r}{progress}, so it cannot carry on with {now!r}. "
            f"Leave {'the environment' if name == 'env' else flag(name)} as it was, or choose another --run-dir, "
            "with --start-from to keep the weights."
        )


def _config_of(archive: Archive, algorithm: str | None) -> Config:
    if "trainer" not in archive.manifest:
        raise CheckpointError(f"{archive.folder} holds only a policy, which cannot be trained on. Use hotloop eval.")
    with archive.interpreting():
        saved, options = archive.manifest["algorithm"], dict(archive.manifest["trainer"]["options"])
        algorithm_from_json(saved)  # refuses a run that needs the user's own code
        table = {name: value for name, value in options.items() if hasattr(Options, name) and name not in LOCAL_OPTIONS}
        table |= {name: x for name, x in archive.manifest["trainer"]["origin"].items() if name == "start_from"}
        table |= {"algorithm": saved["name"], "settings": saved["settings"], "steps": options["total_steps"]}
        try:
            return checked(table | {"env": archive.manifest["task"]["env_id"]}, algorithm)
        except SettingError as error:
            raise SettingError(f"{archive.folder}: {error}") from None
