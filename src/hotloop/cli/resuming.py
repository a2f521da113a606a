"""What a run's folder says of it, and which changes the run can carry on with."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hotloop.cli.algorithms import algorithm_class, algorithm_name, built, is_own
from hotloop.cli.config import Config, checked, merged, naming, read_config, saved_settings
from hotloop.cli.options import READING, VALIDATION, Options, flag
from hotloop.cli.trust import code_named_in, require_trusted
from hotloop.contract import declared
from hotloop.envs.setups import are_alike
from hotloop.errors import CheckpointError, SettingError
from hotloop.io.archive import MANIFEST, Archive
from hotloop.io.descriptions import Task, algorithm_from_json, as_saved, recorded_name
from hotloop.io.metrics import METRICS_FILE
from hotloop.io.own_settings import as_plain, is_plain, values_of
from hotloop.io.paths import real_path
from hotloop.io.run_folder import CHECKPOINT, CONFIG, OWN_CODE
from hotloop.io.toml_files import Table, read_toml
from hotloop.reports.grid import SWEEP_FILE
from hotloop.settings import Checked, fill_defaults
from hotloop.training.named_dataset import names_one_path
from hotloop.training.options import LOCAL_OPTIONS
from hotloop.training.resuming import with_saved_defaults

_SETUP = ("env_kwargs", "wrappers")
_FIXED = ("env", *_SETUP, "seed", "start_from", "image_layout", "dataset", *READING, *VALIDATION)
PATHS = ("dataset", "validation", "start_from")
_CHOSEN_AT_THE_START = ("env", "steps", "pretrain_updates", "num_envs")  # where None means "as it was"


def holds_run(folder: Path) -> bool:
    try:
        return any((folder / name).exists() for name in (CONFIG, Path(CHECKPOINT, MANIFEST), METRICS_FILE))
    except OSError as error:
        raise CheckpointError(f"Cannot look into {folder}: {error.strerror}. Choose another folder.") from None


def seed_folders(folder: Path) -> dict[int, Path]:
    """The runs that --seeds has begun in `folder`, or the policies that have been exported from such."""
    runs = (file.parent for name in (METRICS_FILE, MANIFEST) for file in folder.glob(f"seed-*/{name}"))
    return dict(sorted((int(seed), run) for run in runs if (seed := run.name.removeprefix("seed-")).isdecimal()))


def holds_sweep(folder: Path) -> bool:
    return os.path.isfile(folder / SWEEP_FILE)  # noqa: PTH113 (it never raises)


def trusted_algorithm(folder: Path, trusted: Collection[str]) -> str | None:
    """The name of the run's algorithm, for a command that has none. The user's own must be among the `trusted`."""
    archive = _checkpoint_in(folder)
    table = _table_of(archive) if archive else {}
    if (folder / CONFIG).is_file():
        table |= read_toml(folder / CONFIG)
    return trusted_name(folder, table["algorithm"], code_named_in(table), trusted) if "algorithm" in table else None


def trusted_name(folder: Path, recorded: Any, all_code: list[str], trusted: Collection[str]) -> str:
    """An error lists `all_code` that the record names, so that one more try is enough."""
    try:
        name = algorithm_name(recorded)
    except SettingError:
        raise SettingError(
            f"{folder} is of the algorithm {recorded!r:.80}, and does not say where that is. "
            "Begin the command with its class, as module:Class."
        ) from None
    if is_own(name) and name not in trusted:
        require_trusted(folder, all_code, trusted)
    return name


class Saved:
    """`config` is the run as last started: its run.toml, or failing that, what its checkpoint knows.

    `algorithm` is the command's, and nothing else is imported.
    """

    def __init__(self, folder: Path, algorithm: str | None = None) -> None:
        self.folder, self.archive = folder, _checkpoint_in(folder)
        algorithm = algorithm or trusted_algorithm(folder, ())
        self._checkpointed = _config_of(self.archive, algorithm) if self.archive and algorithm else {}
        written = read_config(folder / CONFIG, algorithm) if (folder / CONFIG).is_file() else {}
        self.config = merged(self._checkpointed, written)

    def overridden_by(self, wanted: Config, trusted: Collection[str]) -> Config:
        wanted = {key: value for key, value in wanted.items() if value is not None or key not in _CHOSEN_AT_THE_START}
        config = merged(self.config, wanted)
        require_trusted(self.folder, code_named_in(config), [*trusted, *code_named_in(wanted)])
        return config

    def require_continuable(self, options: Options) -> None:
        if "algorithm" not in self.config:
            return
        if bool(options.seeds) != bool(self.config.get("seeds")):
            self._refuse("seeds", self.config.get("seeds"), options.seeds)
        saved = vars(Options()) | self.config | self._checkpointed
        for name in _FIXED:
            before, now = saved[name], getattr(options, name)
            is_new = saved["env"] is None and name in ("env", *_SETUP)  # a pretrained run may be given an environment
            is_same = are_alike(before, now) if name in _SETUP else before == now
            same_file = name in PATHS and before and now and real_path(before) == real_path(now)
            has_moved = name == "dataset" and now and self.archive and names_one_path(self.archive)  # its hash tells
            if not (is_same or is_new or same_file or has_moved):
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
        task, settings = Task.from_json(manifest["task"]), self._checkpointed["settings"]
        was_code = [name for name, value in settings.items() if value == OWN_CODE]
        saved = built(type(algorithm), {name: value for name, value in settings.items() if name not in was_code})
        spec, state = task.spec(), manifest["trainer"]
        pair = [with_saved_defaults(as_saved(x, manifest["algorithm"]), task, state)[0] for x in (saved, algorithm)]
        for_one = declared(pair[0], "defaults_for")(spec, 1, bool(state["ranks"][0]["dataset"]))
        before, now = (values_of(declared(fill_defaults(x, for_one), "resolved")(spec)) for x in pair)
        # Any other value comes with the user's class.
        givable = [name for name, value in now.items() if is_plain(value) or isinstance(value, Checked)]
        return {
            name: now[name] for name in givable if name in was_code or as_plain(before[name]) != as_plain(now[name])
        }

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


def _checkpoint_in(folder: Path) -> Archive | None:
    return Archive(folder / CHECKPOINT) if (folder / CHECKPOINT / MANIFEST).exists() else None


def _table_of(archive: Archive) -> Table:
    """The checkpoint as a config file would have it, without the settings."""
    if "trainer" not in archive.manifest:
        raise CheckpointError(f"{archive.folder} holds only a policy, which cannot be trained on. Use hotloop eval.")
    with archive.interpreting():
        options, known = dict(archive.manifest["trainer"]["options"]), vars(Options())
        table = {name: value for name, value in options.items() if name in known and name not in LOCAL_OPTIONS}
        table |= {name: x for name, x in archive.manifest["trainer"]["origin"].items() if name == "start_from"}
        table |= {"algorithm": recorded_name(archive.manifest["algorithm"]), "steps": options["total_steps"]}
        return table | {"env": archive.manifest["task"]["env_id"]}


def _config_of(archive: Archive, algorithm: str) -> Config:
    table = _table_of(archive)
    with archive.interpreting(), naming(archive.folder):
        saved = archive.manifest["algorithm"]
        if saved["built_in"]:
            algorithm_from_json(saved | {"objects": []})  # refuses one of a newer hotloop
        config = checked(table | {"settings": dict.fromkeys(saved["objects"], OWN_CODE)}, algorithm)
        return config | {"settings": saved_settings(saved, algorithm_class(algorithm)) | config["settings"]}
