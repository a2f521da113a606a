"""What becomes of each of the trainer's options when a saved run is loaded. Every option must have an entry here."""

import os
from enum import Enum, auto
from typing import Any

from hotloop.envs.literals import PYTHON_OBJECT as PYTHON_OBJECT
from hotloop.envs.setups import EnvKwargs, Setup, Wrappers


class OnLoading(Enum):
    RESTORED = auto()  # from the manifest, unless a new value is given, which then takes effect
    FOUND_AGAIN = auto()  # likewise, but from the checkpoint's tensors or from where it lies
    ASKED_FOR = auto()  # an id or a plain value is restored; code must be given again before it is needed
    LEFT_OUT = auto()  # a function of the program that ran, on which the run's results do not depend
    MISSED = auto()  # one on which they may depend, so loading warns unless it is given again
    REFUSED = auto()  # it says how a run begins


ON_LOADING = {
    "env_kwargs": OnLoading.ASKED_FOR,
    "wrappers": OnLoading.ASKED_FOR,
    "num_envs": OnLoading.RESTORED,
    "total_steps": OnLoading.RESTORED,
    "dataset": OnLoading.FOUND_AGAIN,
    "pretrain_updates": OnLoading.RESTORED,
    "validation": OnLoading.FOUND_AGAIN,
    "start_from": OnLoading.REFUSED,
    "device": OnLoading.RESTORED,
    "seed": OnLoading.RESTORED,
    "run_dir": OnLoading.FOUND_AGAIN,
    "log_every": OnLoading.RESTORED,
    "on_log": OnLoading.LEFT_OUT,
    "log_info": OnLoading.RESTORED,
    "on_rollout": OnLoading.MISSED,
    "checkpoint_every": OnLoading.RESTORED,
    "eval_every": OnLoading.RESTORED,
    "eval_episodes": OnLoading.RESTORED,
    "eval_env": OnLoading.ASKED_FOR,
    "eval_env_kwargs": OnLoading.ASKED_FOR,
    "eval_wrappers": OnLoading.ASKED_FOR,
    "tensorboard": OnLoading.RESTORED,
    "capture": OnLoading.RESTORED,
    "compile": OnLoading.RESTORED,
    "precision": OnLoading.RESTORED,
    "deterministic": OnLoading.RESTORED,
    "progress": OnLoading.RESTORED,
    "image_layout": OnLoading.RESTORED,
}
# An earlier checkpoint lacks these. They have the values that its run had.
LATER_OPTIONS = {"log_info": (), "eval_env_kwargs": None, "eval_wrappers": None}
# These say where a run takes place and how it is watched. Ranks may differ in them, and run.toml leaves them out.
LOCAL_OPTIONS = ("device", "tensorboard", "progress")


def options_that_are(*kinds: OnLoading) -> list[str]:
    return [name for name, kind in ON_LOADING.items() if kind in kinds]


def recorded_env(env: object) -> str | None:
    return os.fspath(env) if isinstance(env, str | os.PathLike) else None if env is None else PYTHON_OBJECT


def recorded_eval_setup(kwargs: EnvKwargs | None, wrappers: Wrappers | None) -> dict[str, Any]:
    """None means the same as in training."""
    setup = Setup.of(kwargs, wrappers, "eval_")
    return {
        "eval_env_kwargs": None if kwargs is None else setup.recorded_kwargs(),
        "eval_wrappers": None if wrappers is None else setup.recorded_wrappers(),
    }
