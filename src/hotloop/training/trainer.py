"""The trainer, as its user sees it. It never asks which algorithm it runs."""

import functools
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from hotloop import settings as check
from hotloop.contract import Algorithm
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike
from hotloop.envs.make import can_rebuild
from hotloop.errors import CheckpointError, EnvError, RankError, SettingError, warn
from hotloop.graphs import heartbeat
from hotloop.graphs.capture import Capture
from hotloop.io.archive import Archive, PathLike, write_archive
from hotloop.io.descriptions import Task, algorithm_from_json
from hotloop.io.run_folder import BEST, CHECKPOINT, OWN_CODE, RunFolder, versions
from hotloop.nets.precision import Precision
from hotloop.policies import Evaluation, Policy, evaluate
from hotloop.spaces import ImageLayout
from hotloop.system.devices import DeviceLike, describe_device, resolve_device
from hotloop.system.ranks import join_ranks
from hotloop.training.checkpoint import engine_state, restore_engine, with_saved_defaults
from hotloop.training.engine import Engine
from hotloop.training.loop import ASKED, Loop
from hotloop.training.mode import Mode
from hotloop.training.phase import Phase
from hotloop.training.progress import ProgressBar, say
from hotloop.training.shards import SavedShard
from hotloop.training.signals import leave_for

_KEPT_OPTIONS = (
    *("total_steps", "pretrain_updates", "num_envs", "seed", "image_layout", "precision", "deterministic"),
    *("log_every", "checkpoint_every", "eval_every", "eval_episodes"),
)


@check.suggesting_names
class Trainer:
    """Trains `algorithm` on `env`: a Gymnasium id, a factory, or a single, vector or tensor environment.

    With a `dataset`, `pretrain` comes first, and `env` may be None. docs/training.md explains each argument.
    """

    def __init__(
        self,
        env: EnvLike | None,
        algorithm: Algorithm,
        *,
        num_envs: int | None = None,
        total_steps: int | None = None,
        dataset: OfflineDataset | None = None,
        pretrain_updates: int | None = None,
        device: DeviceLike = "auto",
        seed: int = 0,
        run_dir: PathLike | None = None,
        log_every: int | None = None,
        on_log: Callable[[dict[str, float]], object] | None = None,
        checkpoint_every: int | None = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        eval_env: EnvLike | None = None,
        tensorboard: bool | None = None,
        capture: Capture = True,
        compile: bool = False,
        precision: Precision = "float32",
        deterministic: bool = False,
        progress: bool = True,
        image_layout: ImageLayout = "auto",
    ) -> None:
        intervals = {"log_every": log_every, "checkpoint_every": checkpoint_every, "eval_every": eval_every}
        check.require_count(0, seed=seed)
        check.require_count(1, **check.given(total_steps=total_steps, pretrain_updates=pretrain_updates, **intervals))
        check.require_count(1, eval_episodes=eval_episodes)
        check.require_valid("precision", precision, Precision)
        check.require_flag(deterministic=deterministic)
        _require_parts(env, algorithm, dataset)
        if checkpoint_every and run_dir is None:
            raise SettingError("checkpoint_every saves into the run's folder. Give run_dir too.")
        self.device, self.seed = resolve_device(device), int(seed)
        self.log_every, self.checkpoint_every, self.eval_every = log_every, checkpoint_every, eval_every
        self.eval_episodes, self.on_log, self.ranks = eval_episodes, on_log, join_ranks(self.device)
        self.progress = progress and self.ranks.index == 0
        self.extra_config: dict[str, Any] = {}  # more entries for the run's run.toml
        self._source, self._eval_env = env, eval_env
        if eval_every:
            self._second_env(None)
        self._folder, self._closed = None if run_dir is None else RunFolder(run_dir, tensorboard), False
        self._offline, self._online = Phase("updates", pretrain_updates), Phase("steps", total_steps)
        self._best = -math.inf  # of the periodic evaluations

        mode = Mode(self.device, capture, compile, precision, deterministic)
        self.engine = Engine(env, num_envs, dataset, algorithm, image_layout, self.seed, self.ranks, mode)
        self.agent, self.env, self._loop = self.engine.agent, self.engine.env, Loop(self.engine)
        filled_in = self.engine.learner.algorithm
        self.algorithm = filled_in if self.engine.num_envs > check.FEW_ENVS else algorithm
        self.policy = Policy(self.agent.controller, filled_in, self.engine.task, self.device, capture)
        self.ranks.require_same(self.policy.to_json() | self._options() | {"dataset": dataset is not None})
        if self.progress:
            envs = f"{self.engine.num_envs * self.ranks.count} x {self.engine.task.env_id or 'your environment'}"
            where = describe_device(self.device) + f" in each of {self.ranks.count} ranks" * (self.ranks.count > 1)
            say(f"{type(algorithm).__name__} on {envs if self.env else 'a dataset'}, using {where}")

    @property
    def steps(self) -> int:
        """Environment steps so far, over all environments and ranks."""
        return self._online.done

    @property
    def updates(self) -> int:
        """Gradient updates so far, those of pretraining included."""
        return self.engine.learner.updates

    @property
    def pretrained(self) -> int:
        return self._offline.done

    @property
    def total_steps(self) -> int | None:
        return self._online.total

    @property
    def pretrain_updates(self) -> int | None:
        return self._offline.total

    def pretrain(self, updates: int | None = None) -> dict[str, float]:
        """Run `updates` more updates on the dataset, or up to `pretrain_updates`. Returns the last row of the log."""
        if self.engine.shard_size is None:
            raise SettingError("There is nothing to pretrain on. Give the trainer dataset=hl.load_dataset(path).")
        if not self.engine.learner.abilities.pretrains:
            raise SettingError(f"{self._name} does not pretrain: it draws on the dataset as it trains. Call train().")
        if self.steps and (updates or self.pretrained < (self.pretrain_updates or 0)):
            raise SettingError("Pretraining comes before the first environment step. Build a new trainer for it.")
        return self._run(self._offline, updates)

    def train(self, steps: int | None = None) -> dict[str, float]:
        """Run `steps` more environment steps, or up to `total_steps`. Returns the last row of the log.

        Steps come in batches of `num_envs`, so a call may overshoot by a few; the next makes up for it.
        """
        if self.env is None:
            raise SettingError("This trainer has only a dataset. Use pretrain(), or give it an environment.")
        if not self.engine.learner.abilities.learns_online:
            raise SettingError(f"Without rewards or critics, {self._name} only imitates. Call pretrain() instead.")
        if self._closed:
            raise EnvError("This trainer is closed. Save it, and go on with Trainer.load.")
        if self.engine.mid_step:
            self.engine.restart_episodes(self.steps)
        row = self._run(self._online, steps)
        is_over = self.total_steps is not None and self.steps >= self.total_steps
        if is_over and self.updates == self.pretrained and self.engine.num_envs > check.FEW_ENVS:
            warn(
                f"The run's {self.steps:,} steps made no update: {self.engine.num_envs:,} environments need more "
                "before the first. Train for about 1,000 steps of each environment, or use fewer."
            )
        return row

    def stop(self) -> None:
        """End the running or the next call where it can be saved. Safe in `on_log` and in a signal handler."""
        self._loop.stop()

    def evaluate(
        self, episodes: int = 10, *, seed: int = 0, env: EnvLike | None = None, policy: Policy | None = None
    ) -> Evaluation:
        """Play whole episodes in a second environment, which leaves training's state and random numbers alone."""
        return evaluate(policy or self.policy, self._second_env(env), episodes, seed=seed)

    def save(self, path: PathLike) -> None:
        """Write all that `load` needs into the folder `path`, atomically. On several ranks, all must call it."""
        own, groups = engine_state(self.engine, env_is_open=not self._closed)
        if self._folder and Path(path).resolve().parent == self._folder.path:
            self._folder.own.add(Path(path).name)
        state = {
            "options": self._options(),
            "defaults": self.engine.learner.defaults,
            "offline": self._offline.counters(),
            "online": self._online.counters(),
            "updates": self.updates,
            "best": self._best,
            "device": self.device.type,
            "folder": self._folder and self._folder.metrics.position(path) | {"own": sorted(self._folder.own)},
            "ranks": self.ranks.gather(own),
        }
        write_archive(path, self.policy.to_json() | {"trainer": state}, groups, self.ranks)

    @classmethod
    def load(
        cls, path: PathLike, env: EnvLike | None = None, *, algorithm: Algorithm | None = None, **options: Any
    ) -> Self:
        """Continue a saved run. `options` are the constructor's, and default to the saved run's.

        What was a Python object, such as a factory or an encoder, is passed again. `algorithm` may change
        settings but not shapes. The dataset is part of the checkpoint.
        """
        archive, ranks = Archive(path), join_ranks(resolve_device(options.get("device", "auto")))
        if "trainer" not in archive.manifest:
            raise CheckpointError(f"{path} holds only a policy, which cannot be trained on. Use hl.load_policy.")
        with archive.interpreting():
            saved, task = archive.manifest["trainer"], Task.from_json(archive.manifest["task"])
            if len(saved["ranks"]) != ranks.count:
                raise RankError(
                    f"{path} was saved by {len(saved['ranks'])} rank(s), each with its own replay and environments, "
                    f"and cannot be resumed by {ranks.count}. Start that many; hl.load_policy opens it anywhere."
                )
            algorithm = algorithm or algorithm_from_json(archive.manifest["algorithm"])
            kept = saved["options"]
            settings: dict[str, Any] = {name: kept[name] for name in _KEPT_OPTIONS}
            settings |= {"run_dir": _run_dir(archive)} | options
            if sizes := saved["ranks"][ranks.index]["dataset"]:
                settings.setdefault("dataset", SavedShard(*task[:2], task.has_rewards, *archive.counts(sizes)))
            algorithm, defaults = with_saved_defaults(algorithm, task, saved)
            env = task.saved_env() if env is None and saved["options"]["num_envs"] else env
        if settings["run_dir"] is None:
            settings["checkpoint_every"] = options.get("checkpoint_every")
        trainer = cls(env, algorithm, **settings)
        with ExitStack() as on_failure, archive.interpreting():
            if env is not None and can_rebuild(env):
                on_failure.callback(trainer.close)
            task.require_same_spaces(*trainer.engine.task[:2])
            trainer._restore(archive)
            trainer.engine.learner.defaults |= defaults
            on_failure.pop_all()
        return trainer

    def close(self) -> None:
        """Close the environments, and let go of the graphs and the folder. The run can still be saved and evaluated."""
        self._closed = True
        self.engine.close()
        self.policy.graphs.clear()
        if self._folder:
            self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _name(self) -> str:
        return type(self.algorithm).__name__

    def _run(self, phase: Phase, count: int | None) -> dict[str, float]:
        """Only the first rank writes, evaluates and calls `on_log`."""
        folder, (end, total) = self._folder, phase.plan(count)
        self.ranks.require_same({phase.unit: end})
        intervals = self.log_every or phase.log_interval, self.eval_every, self.checkpoint_every
        self._timed_from, self._row = (time.perf_counter(), phase.done), self._counters()
        with ExitStack() as at_the_end:
            bar = at_the_end.enter_context(self._loop.running(phase, end, folder is not None, self.progress))
            if folder and self.ranks.index == 0:
                at_the_end.callback(folder.flush)
                folder.open(self._config(), self.pretrained + self.steps)
                if self.eval_every:
                    folder.claim(BEST)
            on_pause = functools.partial(self._on_pause, phase, bar)
            stop = self._loop.advance(phase, end, total, [every for every in intervals if every], bar, on_pause)
            if stop > ASKED and folder:
                self._checkpoint(folder)
            elif phase.done > phase.logged:
                self._log(phase, bar)
        leave_for(stop)
        return self._row

    def _on_pause(self, phase: Phase, bar: ProgressBar, since: int) -> None:
        """Saving comes last, so that a resumed run repeats no row."""
        evaluating = phase.passed(self.eval_every, since)
        if evaluating or phase.passed(self.log_every or phase.log_interval, since):
            self._log(phase, bar, evaluating)
        if self._folder and phase.passed(self.checkpoint_every, since):
            try:
                self._checkpoint(self._folder)
            except CheckpointError as error:
                warn(f"{error} Training goes on.")

    @heartbeat.resting()
    def _log(self, phase: Phase, bar: ProgressBar, evaluating: bool = False) -> None:
        (then, done_then), leads = self._timed_from, self.ranks.index == 0
        row = self._counters() | self.engine.means(with_episodes=phase is self._online)
        row[f"{phase.unit}_per_second"] = (phase.done - done_then) / (time.perf_counter() - then)
        row |= self.agent.report(row)
        phase.logged = phase.done
        if evaluating and leads:
            row |= self._evaluate_and_keep_the_best()
        if self._folder and leads:
            self._folder.write(row)
        self.engine.check()
        if self.on_log is not None and leads:
            self.on_log(dict(row))
        bar.latest |= row
        self._timed_from, self._row = (time.perf_counter(), phase.done), row

    def _counters(self) -> dict[str, float]:
        pretrained = {"pretrained": float(self.pretrained)} if self.pretrained else {}
        return {"steps": float(self.steps), "updates": float(self.updates)} | pretrained

    def _evaluate_and_keep_the_best(self) -> dict[str, float]:
        score = self.evaluate(self.eval_episodes)
        if score.mean_return > self._best:
            self._best = score.mean_return
            if self._folder:
                self.policy.save(self._folder.claim(BEST))
        success = {} if score.success_rate is None else {"eval_success_rate": score.success_rate}
        return {"eval_return": score.mean_return} | success

    @heartbeat.resting()
    def _checkpoint(self, folder: RunFolder) -> None:
        self.save(folder.claim(CHECKPOINT) if self.ranks.index == 0 else folder.path / CHECKPOINT)

    def _second_env(self, env: EnvLike | None) -> EnvLike:
        env = next((given for given in (env, self._eval_env, self._source) if given is not None), None)
        if env is None:
            raise EnvError("This trainer has no environment to evaluate in. Pass one as env=, or as eval_env=.")
        if env is getattr(self, "env", None) or (env is self._source and not can_rebuild(env)):
            raise EnvError("Evaluating would disturb the training environment. Pass a second as env= or eval_env=.")
        return env

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments that a checkpoint keeps."""
        fixed = {
            "num_envs": self.engine.num_envs or None,
            "image_layout": self.engine.task.image_layout,
            "precision": self.engine.mode.precision,
            "deterministic": self.engine.mode.deterministic,
        }
        return {name: fixed[name] if name in fixed else getattr(self, name) for name in _KEPT_OPTIONS}

    def _config(self) -> dict[str, Any]:
        options, algorithm = self._options(), self.policy.to_json()["algorithm"]
        return {
            "algorithm": algorithm["name"].lower(),
            "env": self.engine.task.env_id,
            "steps": options.pop("total_steps"),
            **options,
            "compile": self.engine.mode.compiled,
            **self.extra_config,
            "settings": algorithm["settings"] | dict.fromkeys(algorithm["objects"], OWN_CODE),
            "machine": {"device": describe_device(self.device), "ranks": self.ranks.count, **versions()},
        }

    def _restore(self, archive: Archive) -> None:
        saved = archive.manifest["trainer"]
        for phase, counters in ((self._offline, saved["offline"]), (self._online, saved["online"])):
            phase.done, phase.asked, phase.logged = archive.counts(counters.values())
        self._best = float(saved["best"])
        if self._folder and saved["folder"] and self._folder.metrics.continue_from(saved["folder"]):
            self._folder.own = set(saved["folder"]["own"])
        restore_engine(self.engine, archive)


def _require_parts(env: EnvLike | None, algorithm: Algorithm, dataset: object) -> None:
    if isinstance(algorithm, type) or not hasattr(algorithm, "build"):
        raise SettingError(f"algorithm must be settings such as hl.DQN(), not {algorithm!r}.")
    if not isinstance(dataset, OfflineDataset | SavedShard | None):
        raise SettingError(f"dataset must be an OfflineDataset, not {dataset!r}. Read a file with hl.load_dataset.")
    if env is None and dataset is None:
        raise SettingError("There is nothing to learn from. Give an environment, a dataset, or both.")


def _run_dir(archive: Archive) -> str | None:
    """The saved run's folder, if it still lies where it did, seen from the checkpoint."""
    saved = archive.manifest["trainer"]["folder"]
    path = saved and os.path.normpath(archive.folder.resolve() / saved["run_dir"])
    return path if path and RunFolder(path, False).metrics.continue_from(saved) else None
