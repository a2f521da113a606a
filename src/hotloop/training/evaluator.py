"""Where a trainer evaluates."""

from contextlib import ExitStack
from typing import Any

from hotloop.envs import EnvLike, TensorEnv
from hotloop.envs.make import can_rebuild
from hotloop.envs.setups import EnvKwargs, Setup, Wrappers
from hotloop.envs.sharing import borrowed
from hotloop.envs.variants import is_on_the_device, with_setup
from hotloop.errors import EnvError, warn
from hotloop.io.descriptions import Task
from hotloop.policies import Evaluation, Policy, evaluate
from hotloop.policies.evaluation import require_playable
from hotloop.training.options import PYTHON_OBJECT, recorded_env, recorded_eval_setup
from hotloop.training.resuming import ASK_FOR_EVAL_ENV


class Evaluator:
    """`source` is what the trainer's own environments were made from. The next three are the trainer's options."""

    def __init__(
        self,
        source: EnvLike | None,
        eval_env: EnvLike | None,
        eval_env_kwargs: EnvKwargs | None,
        eval_wrappers: Wrappers | None,
        is_periodic: bool,
    ) -> None:
        self.source, self.eval_env, self._is_periodic = source, eval_env, is_periodic
        own = Setup.of(eval_env_kwargs, eval_wrappers, "eval_")
        self._kwargs = None if eval_env_kwargs is None else own.kwargs
        self._wrappers = None if eval_wrappers is None else own.wrappers
        self.asks_for_env = False  # for a loaded run, whose eval_env has not been given again
        self._has_one_instance = source is not None and not can_rebuild(source)
        if is_periodic and eval_env is None:
            self._require_source()
            if self._has_one_instance:
                raise EnvError(
                    "Evaluating would disturb the training environment, by cutting its episodes each time. Pass a "
                    "second as eval_env=, or the same one if there can be no other."
                )

    def recorded_options(self) -> dict[str, Any]:
        env = PYTHON_OBJECT if self.asks_for_env else recorded_env(self.eval_env)
        return {"eval_env": env} | recorded_eval_setup(self._kwargs, self._wrappers)

    def check(self, policy: Policy) -> None:
        """Find a fault in the evaluation's own environment now, and not in the middle of the run.

        The user's own object or factory may be a robot, which is left alone unless there is something to add to it.
        """
        if self._is_periodic and self._differs:
            env, setup = self._chosen(policy.task)
            recipe = with_setup(policy.task.meaning_of(env), setup, "eval_")
            if setup or isinstance(env, str):
                require_playable(policy, recipe)

    def play(
        self,
        policy: Policy,
        task: Task,
        own: TensorEnv | None,
        env_kwargs: EnvKwargs | None,
        wrappers: Wrappers | None,
        **options: Any,
    ) -> Evaluation:
        """In `eval_env`, or else a second of the trainer's environments, or else its `own`.

        `task` is the trainer's, whose setup counts even for another run's policy. `options` are for `evaluate`.
        """
        if self.asks_for_env:
            raise EnvError(ASK_FOR_EVAL_ENV)
        with ExitStack() as second:
            if self._differs or env_kwargs is not None or wrappers is not None:
                env, setup = self._chosen(task)
                env = with_setup(policy.task.meaning_of(env), setup.changed(env_kwargs, wrappers, True), "eval_")
            else:
                env = self._like_training(policy, task.setup, own, second)
            return evaluate(policy, env, env_kwargs={}, wrappers=(), **options)  # it has all that it is to have

    @property
    def _differs(self) -> bool:
        return any(option is not None for option in (self.eval_env, self._kwargs, self._wrappers))

    def _chosen(self, task: Task) -> tuple[EnvLike, Setup]:
        env = self._require_source() if self.eval_env is None else self.eval_env
        return env, task.setup_for(env, self._kwargs, self._wrappers, "eval_")

    def _like_training(self, policy: Policy, setup: Setup, own: TensorEnv | None, second: ExitStack) -> EnvLike:
        source = with_setup(policy.task.meaning_of(self._require_source()), setup)
        if own is None and not can_rebuild(source):
            raise EnvError("The trainer has closed its only environment. Pass another as env=.")
        if own is None or is_on_the_device(source):
            return source
        if not self._has_one_instance:
            try:
                return second.enter_context(borrowed(source, None, policy.device))
            except Exception as error:  # it has been built before, so it is a second instance that fails
                self._has_one_instance = True
                warn(
                    f"A second environment cannot be made ({error!r:.200}), so evaluation uses the one that training "
                    "does, and cuts its running episodes. To avoid that, pass another as eval_env=."
                )
        return own

    def _require_source(self) -> EnvLike:
        if self.source is None:
            raise EnvError("This trainer has no environment to evaluate in. Pass one as env=, or as eval_env=.")
        return self.source
