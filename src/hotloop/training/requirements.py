"""What a trainer must have before it is built, pretrained or trained."""

import math

from hotloop.contract import Algorithm
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike
from hotloop.errors import EnvError, SettingError, Warnings
from hotloop.training.engine import Engine
from hotloop.training.phase import Phase
from hotloop.training.shards import SavedShard


def require_parts(env: EnvLike | None, algorithm: Algorithm, dataset: object) -> None:
    if isinstance(algorithm, type):
        raise SettingError(f"algorithm must be settings, not a class. Add parentheses: {algorithm.__name__}().")
    if not hasattr(algorithm, "build"):
        raise SettingError(f"algorithm must be settings such as hl.DQN(), not {algorithm!r}.")
    if not isinstance(dataset, OfflineDataset | SavedShard | None):
        raise SettingError(f"dataset must be an OfflineDataset, not {dataset!r}. Read a file with hl.load_dataset.")
    if env is None and dataset is None:
        raise SettingError("There is nothing to learn from. Give an environment, a dataset, or both.")


def require_pretrainable(engine: Engine, offline: Phase, online: Phase, updates: int | None) -> None:
    if engine.shard_size is None:
        raise SettingError("There is nothing to pretrain on. Give the trainer dataset=hl.load_dataset(path).")
    if not engine.updater.abilities.pretrains:
        raise SettingError(f"{_name(engine)} does not pretrain: it draws on the dataset as it trains. Call train().")
    if online.done and (updates or offline.done < (offline.total or 0)):
        raise SettingError("Pretraining comes before the first environment step. Build a new trainer for it.")


def require_trainable(engine: Engine, is_closed: bool) -> None:
    if engine.env is None:
        raise SettingError("This trainer has only a dataset. Use pretrain(), or give it an environment.")
    if not engine.updater.abilities.learns_online:
        raise SettingError(
            f"Without rewards or critics, {_name(engine)} only imitates. Call pretrain() instead. "
            "To learn online, build a flow policy's trainer with critics=2, and give a trained one as start_from=."
        )
    if is_closed:
        raise EnvError("This trainer is closed. Save it, and go on with Trainer.load.")


def warn_if_nothing_is_learned(engine: Engine, offline: Phase, online: Phase, end: int, warnings: Warnings) -> None:
    """Only for a call that reaches the run's end, since any other may be one of many short ones."""
    count, has_learned = engine.ranks.count, engine.updater.updates > offline.done
    is_the_whole_run = online.done < end >= (online.total or 0)
    if has_learned or not is_the_whole_run or "no update" in warnings:
        return
    if not engine.will_learn(online.done // count, math.ceil(end / count)):
        warnings.once(
            "no update",
            f"These {end:,} steps will make no update: with {engine.num_envs:,} environment(s), "
            f"{_name(engine)} needs more before its first. Train for longer, or use fewer environments. "
            "If more calls of train() follow, give their whole length as total_steps.",
        )


def _name(engine: Engine) -> str:
    return type(engine.updater.algorithm).__name__
