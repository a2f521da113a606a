"""All that describes a run besides its algorithm's settings. Each field is a flag, and a key of a config file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from tyro.conf import Positional, arg

from hotloop.data.request import EpisodeEnds
from hotloop.envs.literals import PYTHON_OBJECT, from_record
from hotloop.envs.setups import Setup
from hotloop.errors import SettingError
from hotloop.nets.precision import Precision
from hotloop.replay.on_disk import Streaming
from hotloop.settings import Count, Fraction, Range, WholeNumber, declarations, require_valid
from hotloop.spaces import ImageLayout

STEPS, STEPS_PER_ENV, PRETRAIN_UPDATES = 100_000, 1_000, 10_000

Arguments: TypeAlias = Annotated[dict, "a table of the environment's arguments, such as { g = 3.7 }"]
WrapperNames: TypeAlias = Annotated[tuple[str, ...], 'a list of wrappers, such as ["TimeLimit(max_episode_steps=100)"]']


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options of `load_dataset`."""

    obs_keys: tuple[str, ...] | None = None
    """The parts of the dataset's Dict observation to read. NAME=KEY renames one, and KEY[:2] cuts a vector."""
    subset: str | None = None
    """One of a robomimic file's masks, such as train. For LeRobot, a split, a task, or episodes such as 0:10,12."""
    time_limit: Count | None = None
    """The step at which the dataset's episodes were cut, where the file does not say."""
    episode_ends: EpisodeEnds = "auto"
    """How to take an end that could be a termination or a time-out."""
    split_at_terminals: bool | None = None
    """Whether D4RL's terminals end an episode. AntMaze's do not."""
    shifted: bool | None = None
    """Whether the dataset's observations (LIBERO's) or rewards (old d3rlpy's) are a row off their actions."""
    clip_actions: bool = False
    """Clip the dataset's actions to their space."""
    max_bytes: Count | None = None
    """The limit on the dataset's unpacked size."""
    memory: Count = Streaming().memory
    """The bytes of the dataset's images that a run may hold. More are streamed from disk."""
    refresh: Count = Streaming().refresh
    """How many steps of a streamed dataset are read for each update."""

    def for_loading(self) -> dict[str, Any]:
        """Keys that are given the same name are joined."""
        options = {name: getattr(self, name) for name in READING}
        if any("=" in entry for entry in self.obs_keys or ()):
            options["obs_keys"] = renamed = dict[str, list[str]]()
            for name, _, key in (entry.partition("=") for entry in self.obs_keys or ()):
                renamed.setdefault(name.strip(), []).append(key.strip() or name)
        return options


READING = tuple(each.name for each in fields(Reading))
VALIDATION = ("validation", "validation_share", "validation_subset")


@dataclass(frozen=True, kw_only=True)
class _Sources:
    dataset: str | None = None
    """A file, a Minari, LeRobot or zarr folder, or a local Minari id to learn from first."""
    pretrain_updates: WholeNumber | None = None
    """Updates on the dataset before the first step: 10000 if the algorithm pretrains, but 0 before DQN's steps."""
    validation: str | None = None
    """A second dataset. Its loss is logged while pretraining, and chooses the best policy without --eval-every."""
    validation_share: Fraction | None = None
    """Hold this share of the dataset's episodes out for validation, in the place of a second dataset."""
    validation_subset: str | None = None
    """Validate on one of a robomimic file's masks, such as valid. The file is --validation, or else --dataset."""


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Reading, _Sources):
    """For learning from recorded episodes."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    env: Positional[str | None] = None
    """An id, as CartPole-v1, a Doom .cfg file, module:Id, module:factory or module:Class. None needs a dataset."""
    steps: WholeNumber | None = None
    """Environment steps to train for: 100000 or 1000 for each environment, whichever is more. 0 only pretrains."""
    preset: str | None = None
    """Other defaults for the settings: imitation or published for fmq, flash for sac, and rsl-rl for ppo."""
    num_envs: Count | None = None
    """Parallel environments in each process. None takes the algorithm's own number."""
    start_from: Path | None = None
    """A saved policy, checkpoint or run whose weights this new run begins with."""
    seed: WholeNumber = 0
    """Seeds the weights, the environments and every draw."""
    seeds: tuple[int, ...] | None = None
    """Run each of these seeds, in turn or on CUDA side by side, and end with a table."""
    run_dir: Path | None = None
    """Where the record, the metrics and the checkpoint go. None makes a new folder under runs/."""
    resume: bool = False
    """Carry on with the run in --run-dir, or start it if it has no checkpoint. Settings may change."""
    log_every: Count | None = None
    """Steps between rows of the log. None gives about 100 rows."""
    log_info: Annotated[tuple[str, ...], arg(metavar="[KEY ...]", help_behavior_hint=""), "a list of keys"] = ()
    """Keys of the environment's info, whose means go into the log as info/KEY and final_info/KEY."""
    checkpoint_every: WholeNumber | None = None
    """Steps or updates between checkpoints: a tenth of each phase. 0 saves only at its end."""
    eval_every: Count | None = None
    """Steps or updates between evaluations, which keep the best policy."""
    eval_episodes: Count = 10
    """Episodes in each of those evaluations."""
    episodes: WholeNumber = 10
    """Episodes to evaluate at the end."""
    tensorboard: bool = find_spec("tensorboard") is not None
    """Write TensorBoard files. On by default wherever it is installed."""
    progress: bool = True
    """Show a bar in a terminal, or a line every ten seconds elsewhere."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: Annotated[int, Range(1, 4096)] | None = None
    """Torch's CPU threads. None is one, unless there are images."""
    capture: bool = True
    """On a GPU, run each step as a CUDA graph."""
    compile: bool = False
    """Fuse each step with torch's compiler."""
    precision: Precision = "float32"
    """What the networks compute in."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit on a GPU. It matters with images, attention or --compile."""
    image_layout: ImageLayout = "auto"
    """Where an image's channels are, if its shape does not tell."""


@dataclass(frozen=True, kw_only=True)
class Options(DatasetOptions, RunOptions):
    """Arguments and wrappers are here as a record holds them. For evaluation, None means the same as in training."""

    env_kwargs: Arguments = field(default_factory=dict)
    wrappers: WrapperNames = ()
    eval_env: str | None = None
    eval_env_kwargs: Arguments | None = None
    eval_wrappers: WrapperNames | None = None

    def check(self) -> None:
        for name, hint in declarations(Options).items():
            require_valid(name, getattr(self, name), hint)
        if self.seeds is not None and (len(set(self.seeds)) < max(2, len(self.seeds)) or min(self.seeds) < 0):
            raise SettingError(f"seeds must list two or more different seeds, as in --seeds 0 1 2, not {self.seeds}.")
        if self.validation_share is not None and (self.validation or self.validation_subset):
            raise SettingError("--validation-share and another source of validation episodes are given. Leave one out.")
        if self.validation_subset and not self.validation and self.subset in (None, self.validation_subset):
            raise SettingError("The run would also learn from --validation-subset. Give another mask as --subset.")
        if self.resume and self.run_dir is None:
            raise SettingError("--resume needs the run's folder. Give it as --run-dir FOLDER.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def label_of_setting(name: str) -> str:
    """What flags and --vary call it. A user's own algorithm may give a setting the name of an option."""
    return f"settings.{name}" if name.removeprefix("no_") in _TAKEN else name


def setup_of(kwargs: dict[str, Any], wrappers: Sequence[str], prefix: str = "") -> Setup:
    """From a record whose code the user has named. `prefix` begins the names of the two options."""
    for name, values in {f"{prefix}env_kwargs": kwargs.values(), f"{prefix}wrappers": wrappers}.items():
        if PYTHON_OBJECT in values:
            raise SettingError(f"This run's {name} held {PYTHON_OBJECT}. Give {flag(name)}, or use it from Python.")
    return Setup.of(from_record(kwargs), wrappers, prefix)


# By options, and by the flags of the commands themselves.
_TAKEN = {*declarations(Options), "algorithm", "config", "trust", "vary", "jobs", "seconds", "help"}
