"""The learner, for a user who owns the loop."""

import functools
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import gymnasium as gym
import torch

from hotloop import settings as check
from hotloop.contract import Algorithm
from hotloop.data import OfflineDataset
from hotloop.errors import RankError, SettingError, warn
from hotloop.graphs.cuda import on_own_stream
from hotloop.io.paths import PathLike
from hotloop.optim import frozen_copy
from hotloop.policies import Policy
from hotloop.system.devices import DeviceLike, resolve_device
from hotloop.training.background import Background
from hotloop.training.explorer import Explorer
from hotloop.training.fed import FedTrainer, YourLoop
from hotloop.training.options import ON_LOADING
from hotloop.training.reported import StepChecker, Transition, checked_flag
from hotloop.training.resuming import SavedRun
from hotloop.trees import Tree

MAX_BACKLOG = 500
_OLDEST_WEIGHTS = 0.05  # seconds for which a background that is catching up may leave `act` without new ones
_NEEDS_AN_ENVIRONMENT = (
    *("env_kwargs", "wrappers", "num_envs"),
    *("eval_every", "eval_episodes", "eval_env", "eval_env_kwargs", "eval_wrappers"),
)


class Learner:
    """Learns from the steps of a loop that you write, such as a robot's: call `act` and `add` in turn.

    In a `with` block, it is closed at the end, which saves it if it has a `run_dir`.

    Args:
        observation_space: The Gymnasium space of the observations that `act` and `add` are given.
        action_space: The Gymnasium space of the actions that `act` gives and `add` is given.
        algorithm: The settings of an off-policy algorithm, such as `hl.SAC()`.
        total_steps: The length that schedules follow. With None, they run as for 50,000 steps and stop half way, so a
            falling learning rate never reaches 0.
        dataset: Recorded steps to `pretrain` on, or to mix into the batches.
        start_from: A policy, or the folder of a policy, a checkpoint or a run, whose weights it begins with.
        masked: Whether `act` and `add` are told which actions are legal.
        background: Whether to learn in a thread of its own, so that `add` returns at once.
        max_backlog: How many steps may wait for that thread. Beyond them, `add` waits too.
        device: Such as `"cpu"` or `"cuda:1"`. `"auto"` takes a CUDA GPU if there is one, and otherwise the CPU.
        run_dir: The folder for its settings, log and checkpoint. None writes no files.
        **options: Any of `seed`, `log_every`, `on_log`, `checkpoint_every`, `pretrain_updates`, `validation`,
            `tensorboard`, `capture`, `compile`, `precision`, `deterministic`, `progress` and `image_layout`, which mean
            what they do for `hl.Trainer`.

    Attributes:
        agent: What the algorithm has built: a torch module that holds the networks, optimisers and stored steps.
    """

    _explorer: Explorer
    _background: Background | None
    _snapshot: Policy | None = None  # what `policy` gives, with a background
    _is_closed = _warned_of_backlog = False

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        algorithm: Algorithm,
        *,
        total_steps: int | None = None,
        dataset: OfflineDataset | None = None,
        start_from: Policy | PathLike | None = None,
        masked: bool = False,
        background: bool = False,
        max_backlog: int = MAX_BACKLOG,
        device: DeviceLike = "auto",
        run_dir: PathLike | None = None,
        **options: Any,
    ) -> None:
        _require_options(background, max_backlog, options)
        check.require_flag(masked=masked)
        env = YourLoop(observation_space, action_space, masked, resolve_device(device))
        options |= {"total_steps": total_steps, "dataset": dataset, "start_from": start_from, "run_dir": run_dir}
        self._set_up(FedTrainer(env, algorithm, device=device, **options), background, max_backlog)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        algorithm: Algorithm | None = None,
        changes: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Continue a saved run, a learner's or a trainer's.

        Args:
            path: A checkpoint, or the folder of a run that has one.
            algorithm: The run's settings. They are needed if the algorithm is your own. None rebuilds the saved ones.
            changes: Settings of the algorithm to replace, such as `{"lr": 1e-4}`, or to give back if they were code.
            **options: Any keyword of the constructor but `start_from`, such as `background` or `run_dir`. Each defaults
                to the saved run's, except `on_log`.
        """
        saved = SavedRun(path, options)
        with saved.archive.interpreting():
            background = options.pop("background", saved.state["options"].get("background", False))
            max_backlog = options.pop("max_backlog", saved.state["options"].get("max_backlog", MAX_BACKLOG))
            options.setdefault("compile", saved.state["options"]["compile"])
        _require_options(background, max_backlog, options)
        task, masked = saved.task, options.pop("masked", saved.task.masked)
        env = YourLoop(task.observation_space, saved.env_action_space, masked, resolve_device(saved.device))
        options |= {"env_kwargs": {}, "wrappers": (), "eval_every": None, "eval_env": None}
        options = {"on_rollout": None, "log_info": ()} | options  # a trainer's, which a learner has no use for
        trainer = FedTrainer.load(path, env, algorithm=algorithm, changes=changes, **options)
        learner = cls.__new__(cls)
        learner._set_up(trainer, background, max_backlog)
        return learner

    @property
    def steps(self) -> int:
        """Steps that have been added, those of the backlog included."""
        return self._steps

    @property
    def updates(self) -> int:
        """Gradient updates so far, those of pretraining included."""
        return self._trainer.updates

    @property
    def backlog(self) -> int:
        """Steps that the background thread has yet to learn from. It is 0 without that thread."""
        return self._background.backlog if self._background else 0

    @property
    def policy(self) -> Policy:
        """The greedy `Policy`.

        With `background=True`, it takes the newest weights each time that you read this attribute, and keeps them until
        the next time.
        """
        if self._background is None or self._background.is_current:  # as it is in on_log, between two updates
            return self._trainer.policy
        with self._explorer.newest() as newest, on_own_stream(self.device, urgent=True), torch.inference_mode(False):
            if self._snapshot is None:
                self._snapshot = self._trainer.policy.with_options()
                self._snapshot.controller = frozen_copy(newest.controller)
            self._snapshot.controller.load_state_dict(newest.controller.state_dict())
        return self._snapshot

    def act(self, obs: Any, legal: Any = None) -> Any:
        """Choose an action, with the algorithm's exploration. Nothing is stored until `add`.

        Args:
            obs: One observation. If it is not the last `next_obs`, it begins an episode.
            legal: For a learner that is `masked`, a flag for each action, which is set if that action is allowed.

        Returns:
            An action within the action space, as `env.step` takes it.
        """
        self._require_open()
        self._raise_failure()
        with self._ahead_of_learning():
            return self._explorer.propose(obs, legal)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        next_legal: Any = None,
        takeover: bool | None = None,
    ) -> None:
        """Store a step, and make the updates that are due. A step that is refused changes nothing.

        Args:
            obs: Where the step began. If it is not the last `next_obs`, the running episode counts as truncated.
            action: What was really executed, whoever chose it. No `act` need have come first.
            reward: The step's reward, as one finite number.
            next_obs: Where the step led, also at an episode's end.
            terminated: Whether the task ended there, so that no more reward can follow.
            truncated: Whether the episode was cut off there, as by a time limit.
            next_legal: For a learner that is `masked`, the flags for `next_obs`. An episode's last step needs none.
            takeover: Whether someone else chose the action, which ends a pending chunk. None takes that to be so
                unless it is what `act` gave. Pass False for an action that was only smoothed or limited.
        """
        self._require_open()
        with self._ahead_of_learning():
            step = self._checker.transition(obs, action, reward, next_obs, terminated, truncated, next_legal)
            takeover = None if takeover is None else checked_flag(takeover, "takeover")
            closes_episode = self.agent.judges_episodes and (step.ends or self._explorer.is_a_break(step.obs))
            carry, takeover = self._explorer.commit(step, takeover)
        if self._background is None:
            self._learn_now(step, carry, takeover)
        else:
            self._learn_later(self._background, step, carry, takeover)
            if closes_episode:
                self.wait()

    def pretrain(self, updates: int | None = None) -> dict[str, float]:
        """Learn from the dataset alone. This must come before the first `add`.

        Args:
            updates: How many more updates to make. None goes on to `pretrain_updates`.

        Returns:
            The last row of the log.
        """
        self._require_open()
        self.wait()
        try:
            return self._trainer.pretrain(updates)
        finally:
            self._trainer.begin()
            self._publish()

    def wait(self) -> None:
        """Return once the background thread has learned from every step, and `act` has the new weights."""
        if self._background is not None:
            self._background.wait()
            self._background.raise_failure()

    def save(self, path: PathLike) -> None:
        """Wait for the backlog, and then write a checkpoint: all that `Learner.load` needs to continue.

        Args:
            path: The folder to write. An earlier save there is replaced in one step.
        """
        if self._background is not None:
            self._background.wait()
        self._trainer.save(path)
        self._raise_failure()

    def close(self) -> None:
        """Wait for the backlog, log a last row, and save into `run_dir`. Ctrl-C drops the rest of the backlog."""
        if self._background is not None and self._background.is_current:
            raise SettingError("on_log runs in the background, which cannot close itself. Call close() in your loop.")
        if self._is_closed:
            return
        self._is_closed = True
        with ExitStack() as at_the_end:
            at_the_end.callback(self._raise_failure)
            at_the_end.callback(self._finish)
            if self._background is not None:
                self._background.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @torch.inference_mode(False)
    def _set_up(self, trainer: FedTrainer, background: bool, max_backlog: int) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(trainer.close)
            _require_suitable(trainer)
            self._trainer, self._steps = trainer, trainer.steps
            self._checker = StepChecker(trainer.engine.task, trainer.env.action_space)
            self.agent, self.algorithm, self.device = trainer.agent, trainer.algorithm, trainer.device
            self._max_backlog = max_backlog
            trainer.prepare({"background": background, "max_backlog": max_backlog})
            with trainer.engine.network_rng.as_global():  # which keeps these graphs off torch's own generator
                self._explorer = Explorer(trainer, self._checker, copies=background)
            trainer.begin()
            self._background = Background() if background else None
            self._publish()
            on_failure.pop_all()

    @contextmanager
    def _ahead_of_learning(self) -> Iterator[None]:
        if self._background is None:
            yield
        else:
            with self._background.right_of_way, on_own_stream(self.device, urgent=True):
                yield

    def _learn_now(self, step: Transition, carry: Tree, takeover: bool) -> None:
        """Ctrl-C waits for the step's end, where the run can be saved."""
        trainer = self._trainer
        try:
            with trainer.signals.caught(saves=False), trainer.engine.network_rng.as_global():
                trainer.feed(step, carry, takeover, {})
        finally:
            self._steps = trainer.steps
            trainer.signals.leave()

    def _learn_later(self, background: Background, step: Transition, carry: Tree, takeover: bool) -> None:
        background.submit(functools.partial(self._learn_in_background, step, carry, takeover))
        self._steps += 1
        is_behind = background.backlog > self._max_backlog
        background.wait(self._max_backlog)
        background.raise_failure()
        if is_behind and not self._warned_of_backlog:
            self._warned_of_backlog = True
            warn(
                f"Learning is {self._max_backlog:,} steps behind, so add now waits for it. To keep your loop's pace, "
                "lower updates_per_step, call wait() between episodes, or raise max_backlog."
            )

    def _learn_in_background(self, step: Transition, carry: Tree, takeover: bool) -> None:
        """Torch's global generator is left where it is, since the user's thread may be drawing from it."""
        try:
            with on_own_stream(self.device):
                self._trainer.feed(step, carry, takeover, {"backlog": max(0, self.backlog - 1)})
        finally:
            if step.ends or self.backlog <= 1 or time.monotonic() > self._published_at + _OLDEST_WEIGHTS:
                self._publish()

    def _publish(self) -> None:
        if self._background is not None:
            self._explorer.publish()
        self._published_at = time.monotonic()

    def _finish(self) -> None:
        with self._trainer.signals.put_off():
            if self._background is not None:
                self._background.stop()
            self._publish()
            self._steps = self._trainer.steps
            self._explorer.release_graphs()
            self._trainer.finish()

    def _raise_failure(self) -> None:
        if self._background is not None:
            self._background.raise_failure()

    def _require_open(self) -> None:
        if self._is_closed:
            raise SettingError("This learner is closed. Play learner.policy, or save it and go on with Learner.load.")


def _require_options(background: bool, max_backlog: int, options: Mapping[str, Any]) -> None:
    check.require_flag(background=background)
    check.require_count(0, max_backlog=max_backlog)
    if background and options.get("compile"):
        raise SettingError(
            "Torch's compiler changes settings of the whole process while it works, which could break act. "
            "Use compile=False, or background=False."
        )
    for name in options.keys() & _NEEDS_AN_ENVIRONMENT:
        raise SettingError(
            f"A learner follows one loop and has no environment of its own, so it takes no {name}. "
            "Leave that out, and score it with hl.evaluate(learner.policy, env)."
        )
    if options.get("on_rollout") is not None:
        warn("A learner never calls on_rollout, since the loop is yours. Leave it out, and call it after add.")
    known = [*ON_LOADING, "masked", "background", "max_backlog"]
    for name in options.keys() - known:
        raise check.unknown_name(name, known, "Learner")


def _require_suitable(trainer: FedTrainer) -> None:
    name = type(trainer.algorithm).__name__
    if not trainer.engine.updater.abilities.learns_online:
        raise SettingError(
            f"This {name} only imitates, and would learn nothing from your steps. Pretrain it with hl.Trainer and "
            "play trainer.policy. To improve on that, give it as start_from= to a learner whose algorithm learns from "
            "rewards: the same settings and critics=2, such as hl.FMQ.imitation(critics=2)."
        )
    if not trainer.agent.off_policy:
        raise SettingError(
            f"{name} learns only from its own newest actions, and a learner stores whatever was executed. Use an "
            "off-policy algorithm such as hl.SAC or hl.DQN, or wrap your loop in a gymnasium.Env for hl.Trainer. "
            "An agent of your own that can learn from any actions says so with off_policy = True."
        )
    if trainer.ranks.count > 1:
        raise RankError("A learner follows one loop in one process. Start it without torchrun.")
