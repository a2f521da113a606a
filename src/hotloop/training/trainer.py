"""The trainer, as its user sees it. It never asks which algorithm it runs."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch

from hotloop import settings as check
from hotloop.contract import Algorithm
from hotloop.data import OfflineDataset
from hotloop.envs import EnvLike
from hotloop.envs.make import as_recipe, can_rebuild
from hotloop.envs.setups import EnvKwargs, Setup, Wrappers
from hotloop.errors import CheckpointError, EnvError, RankError, SettingError, Warnings, warn
from hotloop.graphs import heartbeat
from hotloop.graphs.capture import Capture
from hotloop.io.archive import write_archive
from hotloop.io.paths import PathLike
from hotloop.io.run_folder import BEST, CHECKPOINT, RunFolder, new_folder_beside
from hotloop.nets.precision import Precision
from hotloop.policies import Evaluation, Policy, evaluate
from hotloop.policies.evaluation import MAX_EPISODE_STEPS
from hotloop.spaces import ImageLayout
from hotloop.spaces.structure import space_to_json
from hotloop.system.devices import DeviceLike, require_float32, resolve_device
from hotloop.system.ranks import join_ranks
from hotloop.training.best import Best
from hotloop.training.checkpoint import engine_state, restore_engine
from hotloop.training.describing import opening_lines, run_config
from hotloop.training.engine import Engine
from hotloop.training.env_identity import describe_factory, describe_origin
from hotloop.training.evaluator import Evaluator
from hotloop.training.loop import ASKED, Loop, Turns, without_pause
from hotloop.training.meters import add_totals
from hotloop.training.mode import Mode
from hotloop.training.options import LOCAL_OPTIONS, PYTHON_OBJECT, OnLoading, options_that_are
from hotloop.training.own_figures import joined_with_own, own_totals, split_own
from hotloop.training.phase import Phase
from hotloop.training.progress import ProgressBar, say
from hotloop.training.requirements import (
    require_parts,
    require_pretrainable,
    require_trainable,
    warn_if_nothing_is_learned,
)
from hotloop.training.resuming import SavedRun
from hotloop.training.starting import SavedWeights
from hotloop.training.validation import Validation, require_held_out


@check.suggesting_names
class Trainer:
    """Trains one agent, on an environment, a dataset or both.

    Call `train`, after `pretrain` if there is a dataset to learn from first. In a `with` block, it closes its
    environments at the end. Steps are counted over all environments and ranks. During pretraining, `log_every`,
    `checkpoint_every` and `eval_every` count updates instead of steps.

    Args:
        env: A Gymnasium id, a function that makes an environment, or an environment that is built already: a single,
            vector or tensor one. None trains on the dataset alone.
        algorithm: The settings of a learning method, such as `hl.PPO()` or `hl.DQN(n_step=3)`.
        env_kwargs: Keyword arguments with which an id or a function makes each environment.
        wrappers: What to wrap each environment in, from the inside out. Each is a class, a function of the environment,
            or text such as `"TimeLimit(max_episode_steps=100)"`.
        num_envs: How many environments an id or a function makes, in each rank. None is 8 for PPO, and otherwise 1.
        total_steps: The length of the run, which schedules such as a falling learning rate follow. With None, the
            schedules end with the first call of `train`, and each later call stretches them.
        dataset: Recorded steps to learn from. BC, DQN, FMQ and MPC can pretrain on them. DQN, FMQ, MPC and SAC mix
            them into their batches during `train`.
        pretrain_updates: The length of pretraining, in updates. None is open-ended, as for `total_steps`.
        validation: Held-out episodes, on which each row of pretraining measures a `validation_loss`. BC and FMQ take
            them.
        start_from: A policy, or the folder of a policy, a checkpoint or a run, whose weights and normalisers this run
            begins with. Everything else starts afresh.
        device: Such as `"cpu"` or `"cuda:1"`. `"auto"` takes a CUDA GPU if there is one, and otherwise the CPU.
        seed: Decides the first weights, the environments' seeds and every random draw. Torch's global generators are
            left as they were.
        run_dir: The folder for the run's settings, log, checkpoint and best policy. With one, the run saves itself if a
            signal or an error ends it. None writes no files.
        log_every: Steps between two rows of the log. None is a hundredth of the run, but at least 1,000 steps, or 100
            updates of pretraining.
        on_log: Is called with each row of the log, a flat dict of floats. Of several ranks, only the first calls it.
        log_info: Keys of the environment's `info` whose means are logged, as `info/KEY` over all steps and as
            `final_info/KEY` over episodes' last steps.
        on_rollout: Is called with the trainer after each of PPO's rollouts and its updates. With any other algorithm,
            it follows each step of all the environments. Every rank calls it.
        checkpoint_every: Steps between two saves into `run_dir`. None makes no periodic saves. The end of a run saves
            nothing by itself, so call `save` there.
        eval_every: Steps between two evaluations, which log `eval_return` and keep the best policy. None makes none.
        eval_episodes: How many episodes each of those evaluations plays.
        eval_env: The environment to evaluate in, in any form that `env` takes. None is a second one like training's.
        eval_env_kwargs: Arguments that differ for evaluation. None keeps training's, and `{}` drops them all.
        eval_wrappers: The wrappers for evaluation, in the place of training's. None keeps training's.
        tensorboard: Whether to write TensorBoard's files into `run_dir`. None does so if TensorBoard is installed.
        capture: Whether to run acting and learning as CUDA graphs. A CPU has no graphs, but checks that the code would
            fit one. False runs plain torch, without that check.
        compile: Whether to compile acting and learning into fewer kernels, which makes the start slower.
        precision: `"float32"`, `"tf32"` for quicker and coarser matrix products on a GPU, or `"bfloat16"` for the
            built-in networks' layers. Weights stay in float32.
        deterministic: Whether to use only those kernels on a GPU that repeat bit for bit, which can be slower.
        progress: Whether to show a progress bar. Outside a terminal or a notebook, it prints a line every ten seconds
            instead.
        image_layout: `"channels_first"` or `"channels_last"` says how the environment lays out its images. `"auto"`
            tells from their shape.

    Attributes:
        agent: What the algorithm has built: a torch module that holds the networks, optimisers and stored steps.
        policy: The greedy `Policy` on the agent's own weights, so it changes as training goes on.
        env: The training environments, as one `TensorEnv`. It is None for a run on a dataset alone.
        device: The `torch.device` that the run uses.
        algorithm: The run's settings.
        on_log: The function that is called with each row, or None. It may be replaced at any time.
        on_rollout: The function that is called after each rollout, or None. It may be replaced between two calls of
            `train`.
    """

    _saved: SavedRun | None = None  # while `load` builds it

    @torch.inference_mode(False)  # which also switches gradients on, whatever the caller has set
    def __init__(
        self,
        env: EnvLike | None,
        algorithm: Algorithm,
        *,
        env_kwargs: EnvKwargs | None = None,
        wrappers: Wrappers = (),
        num_envs: int | None = None,
        total_steps: int | None = None,
        dataset: OfflineDataset | None = None,
        pretrain_updates: int | None = None,
        validation: OfflineDataset | None = None,
        start_from: Policy | PathLike | None = None,
        device: DeviceLike = "auto",
        seed: int = 0,
        run_dir: PathLike | None = None,
        log_every: int | None = None,
        on_log: Callable[[dict[str, float]], object] | None = None,
        log_info: Sequence[str] = (),
        on_rollout: Callable[["Trainer"], object] | None = None,
        checkpoint_every: int | None = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        eval_env: EnvLike | None = None,
        eval_env_kwargs: EnvKwargs | None = None,
        eval_wrappers: Wrappers | None = None,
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
        check.require_valid("log_info", log_info, check.InfoKeys)
        for name, hook in check.given(on_log=on_log, on_rollout=on_rollout).items():
            check.require_valid(name, hook, Callable[..., object])
        require_parts(env, algorithm, dataset)
        require_held_out(validation, dataset)
        if checkpoint_every and run_dir is None:
            raise SettingError("checkpoint_every saves into the run's folder. Give run_dir too.")
        require_float32()
        (env, num_envs), (eval_env, _) = as_recipe(env, num_envs), as_recipe(eval_env, None)
        self.device, self.seed = resolve_device(device), int(seed)
        self.log_every, self.checkpoint_every, self.eval_every = log_every, checkpoint_every, eval_every
        self.eval_episodes, self.on_log, self.ranks = eval_episodes, on_log, join_ranks(self.device)
        self.log_info, self.on_rollout = tuple(log_info), on_rollout
        self.progress = progress and self.ranks.index == 0
        self.extra_config: dict[str, Any] = {}  # more entries for the run's run.toml
        self._evaluator = Evaluator(env, eval_env, eval_env_kwargs, eval_wrappers, is_periodic=bool(eval_every))
        self._folder, self._closed = None if run_dir is None else RunFolder(run_dir, tensorboard), False
        self._offline, self._online = Phase("updates", pretrain_updates), Phase("steps", total_steps)
        self._is_in_on_log, self._warnings, self._row = False, Warnings(), dict[str, float]()
        own_device = str(self.device) if self.ranks.count == 1 else self.device.type
        self._as_given: dict[str, Any] = {
            "device": "auto" if device == "auto" else own_device,
            "tensorboard": tensorboard,
        }

        weights = None if start_from is None else SavedWeights(start_from, self._folder.path if self._folder else None)
        algorithm, saved = weights.fitted(algorithm) if weights else algorithm, self._saved or weights
        mode = Mode(self.device, capture, compile, precision, deterministic)
        self.engine = Engine(
            env,
            Setup.of(env_kwargs, wrappers),
            num_envs,
            dataset,
            algorithm,
            image_layout,
            self.seed,
            self.ranks,
            mode,
            saved.task if saved else None,
            resumes=self._saved is not None,
            log_info=self.log_info,
        )
        self.agent, self.env, self._loop = self.engine.agent, self.engine.env, Loop(self.engine)
        filled_in = self.engine.updater.algorithm
        self.algorithm = filled_in if self.engine.num_envs > check.FEW_ENVS else algorithm
        self.policy = Policy(self.agent.controller, filled_in, self.engine.task, self.device, capture)
        self._best = Best(self.policy)
        self._origin = describe_origin(env, self.engine.task.setup, self.engine.env_description, dataset)
        self._origin |= {} if on_rollout is None else {"on_rollout": describe_factory(on_rollout)}
        self._origin |= {} if weights is None else {"start_from": weights.name}
        with ExitStack() as on_failure:
            if env is not None and can_rebuild(env):
                on_failure.callback(self.close)
            if weights is not None:
                weights.load_into(self.agent, filled_in)
            self._evaluator.check(self.policy)
            self._validation = None if validation is None else Validation.of(validation, self.engine)
            if self._folder and self.engine.named_dataset and self.ranks.index == 0:
                self.engine.named_dataset.to_json()  # now, since a save after a signal has no time to hash it
            shared = {name: x for name, x in self._options().items() if name not in (*LOCAL_OPTIONS, "eval_env")}
            self.ranks.require_same(self.policy.to_json() | shared | {"dataset": dataset is not None})
            on_failure.pop_all()
        if self.progress:
            say("\n".join(opening_lines(self.engine, dataset)))

    @property
    def steps(self) -> int:
        """Environment steps so far, over all environments and ranks."""
        return self._online.done

    @property
    def updates(self) -> int:
        """Gradient updates so far, those of pretraining included."""
        return self.engine.updater.updates

    @property
    def pretrained(self) -> int:
        """How many of the `updates` were made by `pretrain`."""
        return self._offline.done

    @property
    def total_steps(self) -> int | None:
        """The length of the run. If none was given, it is the steps asked for so far, and None before the first."""
        return self._online.total

    @property
    def pretrain_updates(self) -> int | None:
        """The length of pretraining. If none was given, it is the updates asked for so far, and None before any."""
        return self._offline.total

    @property
    def metrics(self) -> dict[str, float]:
        """The latest row of the log. Before the first, it is empty."""
        return dict(self._row)

    def best_policy(self) -> Policy:
        """A copy of the best policy so far.

        That is the one with the highest `eval_return`, or without `eval_every`, the one with the lowest
        `validation_loss`. It raises `SettingError` if none has been scored.
        """
        if (best := self._best.copy(self._folder)) is None:
            raise SettingError(
                "No policy has been scored here yet. Train with eval_every, or pretrain with validation. "
                "Of several ranks, only the first has the best policy."
            )
        return best

    def pretrain(self, updates: int | None = None) -> dict[str, float]:
        """Learn from the dataset alone. This must come before the first step in an environment.

        Args:
            updates: How many more updates to make. None goes on to `pretrain_updates`.

        Returns:
            The last row of the log.
        """
        require_pretrainable(self.engine, self._offline, self._online, updates)
        return self._run(self._offline, updates)

    def train(self, steps: int | None = None) -> dict[str, float]:
        """Step the environments, and learn from them.

        Steps come in batches of `num_envs`, so a call may overshoot by a few. The next call makes up for that.

        Args:
            steps: How many more steps to take, summed over all environments. None goes on to `total_steps`.

        Returns:
            The last row of the log.
        """
        require_trainable(self.engine, self._closed)
        return self._run(self._online, steps)

    def stop(self) -> None:
        """Make `train` or `pretrain` return after its current step, from where the run can be saved and continued.

        It is safe in `on_log`, in `on_rollout` and in a signal handler. If neither method is running, it ends the next
        call.
        """
        self._loop.stop()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training environment, as a curriculum does.

        The call passes through wrappers and into worker processes. Of several ranks, each must make it, as they do in
        `on_rollout`.

        Args:
            name: The method, which may not be `reset`, `step` or `close`. An attribute that is no method is read.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            Each environment's result. A batched simulator is called once, and so gives one.
        """
        if self.env is None or self._closed:
            raise EnvError("This trainer has no open environment to call. Build or load one that has.")
        if name in ("reset", "step", "close"):
            raise EnvError(f"The trainer does each {name} itself. Have your method change what the next one does.")
        if self._is_in_on_log and self.ranks.count > 1:
            raise RankError("on_log runs only on the first rank, so this would miss the others. Use on_rollout.")
        return self.engine.call(name, args, kwargs)

    def log(self, figures: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Put numbers of your own into the next row of the log.

        A name that is given several times before that row shows its mean. A NaN or an infinity counts as not given.

        Args:
            figures: Numbers by name, for names that cannot be keywords, such as `{"curriculum/level": 3}`.
            **named: Numbers as keywords, such as `wind=0.5`.
        """
        add_totals(self.engine.updater.totals, own_totals({**(figures or {}), **named}))

    def evaluate(
        self,
        episodes: int = 10,
        *,
        seed: int = 0,
        env: EnvLike | None = None,
        policy: Policy | None = None,
        max_steps: int = MAX_EPISODE_STEPS,
        env_kwargs: EnvKwargs | None = None,
        wrappers: Wrappers | None = None,
    ) -> Evaluation:
        """Play whole episodes in a second environment, which leaves training's state and random numbers alone.

        If the trainer was given an environment object and no `eval_env`, or cannot make a second, it plays in the one
        that it trains in. The running episodes then count as truncated.

        Args:
            episodes: How many episodes to play.
            seed: Episode `i` is reset with `seed + i`.
            env: The environment to play in, as for `hl.evaluate`. None is the trainer's `eval_env`, or else one like
                training's, with `eval_env_kwargs` and `eval_wrappers`.
            policy: The policy to play. None is the trainer's own.
            max_steps: An episode that lasts longer is cut there, with a warning.
            env_kwargs: Arguments of the environment to change. None changes none, and `{}` drops them all.
            wrappers: The wrappers to use in the place of the usual ones. None keeps those.
        """
        policy, own = policy or self.policy, None if self._closed else self.env
        options = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
        if env is not None:
            return evaluate(policy, env, env_kwargs=env_kwargs, wrappers=wrappers, **options)
        return self._evaluator.play(policy, self.engine.task, own, env_kwargs, wrappers, **options)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint: all that `Trainer.load` needs to continue the run. Of several ranks, each must call it.

        Args:
            path: The folder to write. An earlier save there is replaced in one step, so a crash leaves one of the two
                whole.
        """
        if self._is_in_on_log and self.ranks.count > 1:
            raise RankError(
                "save needs every rank, and on_log runs only on the first. Use checkpoint_every, or call "
                "trainer.stop() there and save after train(). trainer.policy.save() works on one rank."
            )
        with self._loop.signals.put_off():
            own, groups = engine_state(self.engine, env_is_open=not self._closed)
            held_out, more = self._validation.state() if self._validation and not self.ranks.index else (None, {})
            state = {
                "options": self._options(),
                "defaults": self.engine.updater.defaults,
                "offline": self._offline.counters(),
                "online": self._online.counters(),
                "open_horizons": [self._offline.open_horizon, self._online.open_horizon],
                "updates": self.updates,
                "rows": self.engine.num_envs,
                "best": self._best.score,
                "best_by": self._best_by,
                "validation": held_out,
                "device": self.device.type,
                "env_description": self.engine.env_description,
                "env_action_space": None if self.env is None else space_to_json(self.env.action_space),
                "origin": self._origin,
                "on_rollout": self.on_rollout and PYTHON_OBJECT,
                "latest_row": {name: x for name, x in self._row.items() if math.isfinite(x)},
                "folder": self._folder and self._folder.state_for(path),
                "ranks": self.ranks.gather(own),
            }
            write_archive(
                path, self.policy.to_json() | {"trainer": state}, groups | more | self._best.groups(), self.ranks
            )

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        algorithm: Algorithm | None = None,
        changes: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Continue a saved run.

        A checkpoint holds no code, so whatever was a Python object must be given again. An error names it.

        Args:
            path: A checkpoint, or the folder of a run that has one.
            env: The environment, as for the constructor. None makes it from the saved id, which is not possible for a
                function, an object, a `.cfg` file or an id that names a module.
            algorithm: The run's settings. They are needed if the algorithm is your own. None rebuilds the saved ones.
            changes: Settings of the algorithm to replace, such as `{"lr": 1e-4}`. This is also the way to give back a
                setting that was code, such as an `encoder` or a schedule.
            **options: Any keyword of the constructor but `start_from`, such as `total_steps`, `device` or `run_dir`.
                Each defaults to the saved run's, except `on_log` and `on_rollout`. `dataset` also takes the new path of
                a large dataset that has moved.
        """
        saved = SavedRun(path, options)
        algorithm, env = saved.algorithm(algorithm, {} if changes is None else changes), saved.env(env)
        settings = saved.options(env, join_ranks(resolve_device(saved.device)))
        trainer = cls.__new__(cls)
        trainer._saved = saved
        cls.__init__(trainer, env, algorithm, **settings)
        with ExitStack() as on_failure, saved.archive.interpreting():
            if env is not None and can_rebuild(env):
                on_failure.callback(trainer.close)
            trainer._restore(saved)
            on_failure.pop_all()
        trainer._saved = None
        return trainer

    def close(self) -> None:
        """Close the environments, free the graphs and unlock the folder. The run can still be saved and evaluated."""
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
    def _best_by(self) -> int | None:
        """The fingerprint of the validation episodes, if it is they that choose the best policy."""
        return self._validation.fingerprint if self._validation and not self.eval_every else None

    @torch.inference_mode(False)
    def _run(self, phase: Phase, count: int | None) -> dict[str, float]:
        row_before = self._row
        self._loop.leave(without_pause(self._turns(phase, count)))
        return self._counters() if self._row is row_before else self._row

    def _turns(self, phase: Phase, count: int | None) -> Turns[int]:
        """Only the first rank writes, evaluates and calls `on_log`. Whatever ends the run early, it is saved first."""
        require_float32()
        loop, folder, start, end = self._loop, self._folder, phase.done, phase.plan(count)
        self.ranks.require_same({phase.unit: end})
        intervals = self.log_every or phase.log_interval, self.eval_every, self.checkpoint_every
        self._timed_from = time.perf_counter(), phase.done
        with ExitStack() as at_the_end:
            bar = at_the_end.enter_context(loop.running(phase, end, folder is not None, self.progress))
            if phase.is_online:
                warn_if_nothing_is_learned(self.engine, self._offline, phase, end, self._warnings)
            if folder and self.ranks.index == 0:
                at_the_end.callback(folder.flush)
                folder.open(self._config(), self.pretrained + self.steps)
                if self.eval_every or (self._validation and not phase.is_online):
                    folder.claim(BEST)
            on_pause = functools.partial(self._on_pause, phase, bar)
            on_round = functools.partial(self.on_rollout, self) if self.on_rollout and phase.is_online else None
            reason = yield from loop.advance(phase, end, [x for x in intervals if x], bar, on_pause, on_round)
            if reason <= ASKED and phase.done > phase.logged:
                self._log(phase, bar)
                with heartbeat.resting():  # the others wait here for the first rank's `on_log`
                    reason = self.ranks.largest(loop.reason_to_stop)
            if reason > ASKED and folder and (phase.done > start or loop.is_signal(reason)):
                self._save_on_the_way_out(folder)
        if reason <= ASKED and loop.signals.received and folder and self.ranks.count == 1:
            self._checkpoint(folder)  # for a signal in the very last moment
        return reason

    def _on_pause(self, phase: Phase, bar: ProgressBar, since: int) -> None:
        """Saving comes last, so that a resumed run repeats no row."""
        evaluating = phase.passed(self.eval_every, since)
        if evaluating or phase.passed(self.log_every or phase.log_interval, since):
            self._log(phase, bar, evaluating)
        if self._folder and phase.passed(self.checkpoint_every, since):
            try:
                self._checkpoint(self._folder)
                self._warnings.discard(CHECKPOINT)
            except CheckpointError as error:
                self._warnings.once(CHECKPOINT, f"{error} Training goes on.")

    @heartbeat.resting()
    def _log(self, phase: Phase, bar: ProgressBar, evaluating: bool = False) -> None:
        (then, done_then), leads = self._timed_from, self.ranks.index == 0
        means, own = split_own(self.engine.means(with_episodes=phase is self._online))
        row = self._counters() | means
        row[f"{phase.unit}_per_second"] = (phase.done - done_then) / (time.perf_counter() - then)
        phase.logged = phase.done
        self.engine.compare_ranks()
        with self._loop.errors_deferred():
            row |= self.agent.report(row)
            if self._validation and leads and not phase.is_online:
                row["validation_loss"] = self._validation.loss()
                if not self.eval_every:
                    self._keep_if_best(-row["validation_loss"])
            if evaluating and leads:
                row |= self._evaluate_and_keep_the_best()
        row = joined_with_own(row, own, self._warnings)
        if self._folder and leads:
            self._folder.write(row)
        with self._loop.errors_deferred():
            self.engine.check()
            if phase.is_online and (row["episodes"] or phase.done >= (phase.total or 0)):
                self.engine.warn_of_absent_info()
            if self.on_log is not None and leads:
                self._call_on_log(self.on_log, dict(row))
        bar.latest |= row
        self._timed_from, self._row = (time.perf_counter(), phase.done), row

    def _call_on_log(self, on_log: Callable[[dict[str, float]], object], row: dict[str, float]) -> None:
        self._is_in_on_log = True
        try:
            on_log(row)
        finally:
            self._is_in_on_log = False

    def _counters(self) -> dict[str, float]:
        pretrained = {"pretrained": float(self.pretrained)} if self.pretrained else {}
        return {"steps": float(self.steps), "updates": float(self.updates)} | pretrained

    def _evaluate_and_keep_the_best(self) -> dict[str, float]:
        score = self.evaluate(self.eval_episodes)
        self._keep_if_best(score.mean_return)
        rates = check.given(eval_success_rate=score.success_rate, eval_success_once_rate=score.success_once_rate)
        return {"eval_return": score.mean_return} | rates

    def _keep_if_best(self, score: float) -> None:
        try:
            self._best.offer(score, self._folder)
        except CheckpointError as error:
            self._warnings.once(BEST, f"{error} Training goes on, and {BEST}/ keeps an earlier policy for now.")

    @heartbeat.resting()
    def _checkpoint(self, folder: RunFolder) -> None:
        problem = None
        try:
            if self.ranks.index == 0:
                folder.claim(CHECKPOINT)
        except CheckpointError as error:
            problem = str(error)
        if problem := self.ranks.gather(problem)[0]:
            raise CheckpointError(problem)
        self.save(folder.path / CHECKPOINT)

    def _save_on_the_way_out(self, folder: RunFolder) -> None:
        try:
            self._checkpoint(folder)
        except Exception as error:  # it must not hide the error that ended the run
            if not self._loop.note(f"The run could not be saved either: {error}"):
                raise

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments that a checkpoint keeps."""
        mode, setup = self.engine.mode, self.engine.task.setup
        elsewhere = self._as_given | {
            "env_kwargs": setup.recorded_kwargs(),
            "wrappers": setup.recorded_wrappers(),
            "num_envs": self.engine.copies or None,
            "image_layout": self.engine.task.image_layout,
            **self._evaluator.recorded_options(),
            "capture": mode.graph_type is not None,
            "compile": bool(mode.compiled),
            "precision": mode.precision,
            "deterministic": mode.deterministic,
        }
        names = options_that_are(OnLoading.RESTORED, OnLoading.ASKED_FOR)
        return {name: elsewhere[name] if name in elsewhere else getattr(self, name) for name in names}

    def _config(self) -> dict[str, Any]:
        is_validated = self._validation is not None
        return run_config(self.engine, self.policy, self._options(), self._origin, is_validated, self.extra_config)

    def _restore(self, saved: SavedRun) -> None:
        saved.restore_phases(self._offline, self._online)
        self._origin, self._row = saved.origin | self._origin, saved.latest_row
        self._evaluator.asks_for_env, folder = saved.lacks_eval_env, self._folder
        if "validation" not in saved.given:
            self._validation = Validation.saved_in(saved.archive, self.engine)
        if not saved.is_of_another_task(self.engine):
            has_its_best = folder is None or folder.continue_from(saved.archive)
            if has_its_best and saved.is_scored_alike(self._best_by):
                self._best.restore(saved.archive, folder)
            elif folder is not None:
                folder.own.discard(BEST)  # so it is set aside
        elif folder is not None and "run_dir" not in saved.given:
            path = self.ranks.gather(str(new_folder_beside(folder.path)))[0]
            self._folder = RunFolder(path, self._as_given["tensorboard"])
            warn(f"This is another task than the run's, so {folder.path} stays as it is. The run goes on in {path}.")
        restore_engine(self.engine, saved)
        self.engine.updater.defaults |= saved.defaults
