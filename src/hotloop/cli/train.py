"""`hotloop train`."""

import gc
import itertools
import os
import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from hotloop.cli.algorithms import algorithm_class, short_name
from hotloop.cli.config import Config, merged, read_config
from hotloop.cli.flags import EnvironmentFlags, option_of, words_of
from hotloop.cli.options import DatasetOptions, RunOptions, flag, label_of_setting
from hotloop.cli.recipe import Recipe
from hotloop.cli.resuming import holds_run
from hotloop.cli.scores import print_scores
from hotloop.cli.shared_cards import QUEUES, Run, cards_for, share_cards
from hotloop.cli.trust import Trust, code_named_in, command_line
from hotloop.errors import CheckpointError, HotloopError, SettingError, warn
from hotloop.io.archive import MANIFEST, Archive
from hotloop.io.own_settings import default_of, fields_of
from hotloop.io.run_folder import CHECKPOINT, CONFIG, write_config
from hotloop.policies import Policy
from hotloop.reports.results import record_failure, record_scores
from hotloop.settings import DefaultCount
from hotloop.system.devices import resolve_device
from hotloop.system.ranks import Ranks, join_ranks
from hotloop.training import Trainer
from hotloop.training.loop import Turns, without_pause
from hotloop.training.progress import say
from hotloop.training.turns import failure_of, pretraining, training

Settings = TypeVar("Settings")

CHECKPOINTS_PER_PHASE = 10


@dataclass(frozen=True, kw_only=True)
class Train(RunOptions, Generic[Settings]):
    """Train an agent, save it and evaluate it. A signal, such as Ctrl-C, or an error stops early and still saves."""

    config: Path | None = None
    """A TOML file of options and [settings], such as a run's own run.toml. Flags override it."""
    trust: Trust = ()
    environment: EnvironmentFlags
    dataset: DatasetOptions
    settings: Settings

    def flags(self, typed: set[str]) -> Config:
        """The algorithm, the environment, and the flags that were `typed`."""
        values = {field.name: getattr(self, field.name) for field in fields(RunOptions)}
        values |= vars(self.environment) | vars(self.dataset)
        options = {name: option_of(name, value) for name, value in values.items() if name in typed}
        algorithm, settings = type(self.settings).__name__, dict[str, Any]()
        for name, value in vars(self.settings).items():
            if (label := label_of_setting(name)) in typed:
                settings[name] = value
            elif name in typed:
                warn(
                    f"{flag(name)} is an option of the run. It does not reach {algorithm}, whose own is {flag(label)}."
                )
        if not (self.resume or self.config):
            _require_one_way_to_split(settings, algorithm)
        flags = {"algorithm": algorithm, **options, "settings": settings}
        return flags if self.env is None else flags | {"env": self.env}

    def wanted(self, typed: set[str]) -> Config:
        """The config file, overridden by the flags."""
        flags = self.flags(typed)
        return merged(read_config(self.config, flags["algorithm"]) if self.config else {}, flags)

    def run(self, typed: set[str]) -> int:
        return train(self.wanted(typed), words_of(self.trust))


def _require_one_way_to_split(settings: dict[str, Any], algorithm: str) -> None:
    """Refuse both --minibatches and --minibatch-size, for an algorithm that has inherited that pair.

    The agent lets the default size pass, since that is how a record or a resumed run says that the size is unused.
    """
    if settings.get("minibatches") and "minibatch_size" in settings:
        default = default_of(fields_of(algorithm_class(algorithm))["minibatch_size"])
        if isinstance(default, DefaultCount):
            raise SettingError("--minibatches and --minibatch-size each say how a rollout is split. Give only one.")


def train(config: Config, trusted: Collection[str] = ()) -> int:
    """All that the command does once its arguments are read. Each run of a sweep is one call of this."""
    recipe = Recipe.in_its_folder(config, trusted)
    if recipe.options.seeds:
        os.environ.setdefault(*QUEUES)
    ranks = join_ranks(resolve_device(recipe.options.device))
    policies, failures = dict[int, Policy](), dict[int, Exception]()
    name = f"{short_name(recipe.name)}-{Path(recipe.options.env or recipe.options.dataset or '').name}"
    with run_dir_or_a_new_one(recipe.options.run_dir, name, ranks) as folder, _naming_the_setup(recipe):
        recipe = replace(recipe, options=replace(recipe.options, run_dir=folder))
        seeds = recipe.for_each_seed(trusted)
        runs = [_run(each, recipe, policies) for each in seeds]
        if len(runs) > 1 and ranks.count == 1 and (cards := cards_for(recipe.options.device)):
            failures = share_cards(runs, cards, recipe.options.progress)
        else:
            for run in runs:
                if policies:
                    gc.collect()  # or the last seed's replay would crowd out this one's
                without_pause(run)
    if ranks.index == 0:
        _evaluate_and_record(recipe, [each for place, each in enumerate(seeds) if place not in failures], policies)
    if failures:
        for error in (error for error in failures.values() if not isinstance(error, HotloopError)):
            traceback.print_exception(error)
        raise failure_of(failures, [f"seed {each.options.seed}" for each in seeds])
    return 0


def one_of_several(config: Config) -> Run:
    """What `train` does for one seed in a named folder, as a run that can share a GPU."""
    recipe, policies = Recipe.in_its_folder(config), dict[int, Policy]()
    with _naming_the_setup(recipe):
        yield from _run(recipe, recipe, policies)
    _evaluate_and_record(recipe, [recipe], policies)


def _run(recipe: Recipe, whole: Recipe, policies: dict[int, Policy]) -> Run:
    """One seed of the `whole` command. Its policy is added to the `policies`."""
    folder = whole.options.run_dir
    assert folder is not None
    with recipe.trainer() as trainer:
        if whole.options.seeds and trainer.ranks.index == 0:
            write_config(folder / CONFIG, whole.config())
        yield trainer
        yield from _learn(trainer, recipe, folder)
    policies[recipe.options.seed] = trainer.policy


def _evaluate_and_record(whole: Recipe, finished: list[Recipe], policies: dict[int, Policy]) -> None:
    in_order = {each.options.seed: policies[each.options.seed] for each in finished}
    scores = _final_scores(whole, in_order) if finished else {}
    for each in finished:
        assert each.options.run_dir is not None
        record_scores(each.options.run_dir, scores.get(each.options.seed, {}))


def _final_scores(recipe: Recipe, policies: dict[int, Policy]) -> dict[int, dict[str, float]]:
    if (env := recipe.evaluation_env()) is None or not recipe.options.episodes:
        return {}
    if recipe.is_evaluated_elsewhere:
        say(f"Evaluating in {env}")
    task = next(iter(policies.values())).task
    return print_scores(policies, replace(env, env=task.meaning_of(env.env)), recipe.options.episodes)


@contextmanager
def _naming_the_setup(recipe: Recipe) -> Iterator[None]:
    """An argument of the wrong kind may only fail at a step, in a traceback that does not show it."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, HotloopError) and (env := recipe.env()) and env.setup:
            error.add_note(f"The environment was {env}.")
        raise


@contextmanager
def run_dir_or_a_new_one(run_dir: Path | None, name: str, ranks: Ranks) -> Iterator[Path]:
    if run_dir is not None:
        yield run_dir
        return
    name = re.sub(r"[^\w.-]+", "-", name)
    folder = Path(ranks.gather(None if ranks.index else str(_new_folder(name)))[0])
    try:
        yield folder
    finally:
        with suppress(OSError):
            os.removedirs(folder)  # only if the run never began


def _new_folder(name: str) -> Path:
    """Made at once, so that jobs which start together get different ones."""
    for number in itertools.count(1):
        try:
            Path("runs", f"{name}-{number}").mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise CheckpointError(f"Cannot make a folder under runs: {error.strerror}. Give --run-dir.") from None
    return Path("runs", f"{name}-{number}")


def _learn(trainer: Trainer, recipe: Recipe, resumable: Path) -> Turns[None]:
    options = recipe.options
    assert options.run_dir is not None
    path, speaks = options.run_dir / CHECKPOINT, trainer.ranks.index == 0
    phases = (
        (None if trainer.steps else trainer.pretrain_updates, pretraining),
        (trainer.total_steps, training),
    )
    if speaks and trainer.steps + trainer.pretrained:
        say(f"Resuming after {_extent(trainer.pretrained, trainer.steps)}")
    try:
        for length, learn in phases:
            if length:
                every = options.checkpoint_every
                trainer.checkpoint_every = -(-length // CHECKPOINTS_PER_PHASE) if every is None else every or None
                yield from learn(trainer)
                trainer.save(path)
    except BaseException as error:  # the trainer has saved what it could
        # An error about the folder may mean that another run has it.
        has_failed = isinstance(error, Exception) and not isinstance(error, CheckpointError)
        if speaks and has_failed and holds_run(options.run_dir):
            record_failure(options.run_dir, f"{type(error).__name__}: {error}")
        if speaks:
            _say_what_is_saved(path)
        if speaks and (path / MANIFEST).exists():
            command = ["train", "--resume", "--run-dir", str(resumable)]
            say(f"To carry on: {command_line(command, code_named_in(recipe.config()))}")
        raise
    if speaks:
        _say_what_is_saved(path)


def _say_what_is_saved(path: Path) -> None:
    if (path / MANIFEST).exists():
        state = Archive(path).manifest["trainer"]
        say(f"Saved {_extent(state['offline']['done'], state['online']['done'])} to {path}")


def _extent(updates: int, steps: int) -> str:
    return f"{updates:,} updates of pretraining and " * bool(updates) + f"{steps:,} steps"
