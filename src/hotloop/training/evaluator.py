"""Where a trainer evaluates."""

from contextlib import ExitStack

from hotloop.envs import EnvLike, TensorEnv
from hotloop.envs.make import can_rebuild, is_device_task
from hotloop.envs.sharing import borrowed
from hotloop.errors import EnvError, warn
from hotloop.policies import Evaluation, Policy, evaluate
from hotloop.training.options import PYTHON_OBJECT, recorded_env
from hotloop.training.resuming import ASK_FOR_EVAL_ENV


class Evaluator:
    """`source` is what the trainer's own environments were made from."""

    def __init__(self, source: EnvLike | None, eval_env: EnvLike | None, is_periodic: bool) -> None:
        self.source, self.eval_env = source, eval_env
        self.asks_for_env = False  # for a loaded run, whose eval_env has not been given again
        self._has_one_instance = source is not None and not can_rebuild(source)
        if is_periodic and eval_env is None:
            self._require_source()
            if self._has_one_instance:
                raise EnvError(
                    "Evaluating would disturb the training environment, by cutting its episodes each time. Pass a "
                    "second as eval_env=, or the same one if there can be no other."
                )

    @property
    def recorded_env(self) -> str | None:
        return PYTHON_OBJECT if self.asks_for_env else recorded_env(self.eval_env)

    def play(
        self, policy: Policy, env: EnvLike | None, own: TensorEnv | None, episodes: int, *, seed: int, max_steps: int
    ) -> Evaluation:
        """In `env`, or else `eval_env`, or else a second of the trainer's environments, or else its `own`."""
        with ExitStack() as second:
            if env is None and self.asks_for_env:
                raise EnvError(ASK_FOR_EVAL_ENV)
            if env is None:
                env = self._like_training(policy, own, second) if self.eval_env is None else self.eval_env
            return evaluate(policy, env, episodes, seed=seed, max_steps=max_steps)

    def _like_training(self, policy: Policy, own: TensorEnv | None, second: ExitStack) -> EnvLike:
        source = self._require_source()
        if own is None and self._has_one_instance and not can_rebuild(source):
            raise EnvError("The trainer has closed its only environment. Pass another as env=.")
        if own is None or is_device_task(source):
            return source
        if not self._has_one_instance:
            try:
                return second.enter_context(borrowed(policy.task.recipe(source), None, policy.device))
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
