"""The trainer steps environments, counts, logs and saves. It never asks which algorithm it runs."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from hotloop.contract import Algorithm, Clock, Run, Work
from hotloop.envs import EnvLike, make_env
from hotloop.envs.base import check_start
from hotloop.envs.make import can_rebuild
from hotloop.errors import CheckpointError, EnvError, SettingError, warn
from hotloop.runtime import Captured, derive_seed
from hotloop.runtime.devices import DeviceLike, describe_device, resolve_device
from hotloop.runtime.faults import check_faults
from hotloop.runtime.seeds import seeded
from hotloop.runtime.settings import given, require_count
from hotloop.spaces import ImageLayout
from hotloop.training.archive import Archive, PathLike, write_archive
from hotloop.training.collector import Collector
from hotloop.training.evaluation import Evaluation, evaluate
from hotloop.training.interrupts import ctrl_c_deferred
from hotloop.training.metrics import Meter, MetricsFile
from hotloop.training.policy import Policy
from hotloop.training.progress import ProgressBar, say
from hotloop.training.records import Task, algorithm_from_record, pack, unpack

_LOGS_PER_RUN = 100
_SHORTEST_LOG_INTERVAL = 1000


class Trainer:
    """Trains `algorithm` on `env`: a Gymnasium id, a factory, or a single, vector or tensor environment.

    Schedules follow `total_steps`. `on_log` gets a flat dict of floats every `log_every` steps, which
    also goes to `run_dir`/metrics.jsonl. `capture=False` runs without CUDA graphs and their guard.
    """

    def __init__(
        self,
        env: EnvLike,
        algorithm: Algorithm,
        *,
        num_envs: int | None = None,
        total_steps: int | None = None,
        device: DeviceLike = "auto",
        seed: int = 0,
        run_dir: PathLike | None = None,
        log_every: int | None = None,
        on_log: Callable[[dict[str, float]], object] | None = None,
        capture: bool | type[Captured] = True,
        progress: bool = True,
        image_layout: ImageLayout = "auto",
    ) -> None:
        require_count(0, seed=seed)
        require_count(1, **given(total_steps=total_steps, log_every=log_every))
        if isinstance(algorithm, type) or not hasattr(algorithm, "build"):
            raise SettingError(f"algorithm must be settings such as hl.DQN(), not {algorithm!r}.")
        self.algorithm, self.device, self.seed = algorithm, resolve_device(device), int(seed)
        self.total_steps, self.log_every, self.on_log, self.progress = total_steps, log_every, on_log, progress
        self.steps = self.updates = 0
        self._graph = capture if isinstance(capture, type) else Captured if capture else None
        self._file = None if run_dir is None else MetricsFile(run_dir)
        self._work: dict[Work, tuple[Meter, Callable[[], None]]] = {}
        self._totals: dict[str, list[float]] = {}
        self._asked = self._logged = 0  # in steps
        self._stopping = self._mid_step = self._closed = self._warned_of_end = False

        if num_envs is None and can_rebuild(env):
            num_envs = getattr(algorithm, "default_num_envs", 1)
        self._source, self.env = env, make_env(env, num_envs, self.device)
        with ExitStack() as on_failure:
            if can_rebuild(env):
                on_failure.callback(self.env.close)
            start = check_start(self.env, self.env.reset(derive_seed(seed, "env", 0)))
            env_id = os.fspath(env) if isinstance(env, str | os.PathLike) else None
            task = Task(self.env.observation_space, self.env.action_space, start[1] is not None, image_layout, env_id)
            with seeded(derive_seed(seed, "weights")):
                self.agent = algorithm.build(task.spec(), Run(self.device, self.env.num_envs, self.seed)).eval()
            self.collector = Collector(
                self.env, self.agent, task, start, derive_seed(seed, "act"), self.device, self._capture
            )
            self.policy = Policy(self.agent.controller, algorithm, task, self.device)
            on_failure.pop_all()
        if progress:
            name = env_id or "your environment"
            say(f"{type(algorithm).__name__} on {self.env.num_envs} x {name}, using {describe_device(self.device)}")

    def train(self, steps: int | None = None) -> dict[str, float]:
        """Run `steps` more environment steps, or up to `total_steps`. Returns the last row of the log.

        Steps come in batches of `num_envs`, so a call may overshoot by a few; the next makes up for it.
        """
        end, total = self._plan(steps)
        interval = self.log_every or max(total // _LOGS_PER_RUN, _SHORTEST_LOG_INTERVAL)
        if self._file:
            self._file.prepare()
        if self._mid_step:
            self._restart_episodes()
        self.agent.anneal(Clock(self.steps, self.steps, total))
        self._timed_from = time.perf_counter(), self.steps
        row = None
        try:
            with ctrl_c_deferred(self.stop), ProgressBar(self.steps, end, self.progress) as bar:
                while self.steps < end and not self._stopping:
                    self._step(total)
                    if self.steps // interval > self._logged // interval:
                        bar.latest |= (row := self._log())
                    bar.advance_to(self.steps)
                if self.steps > self._logged:
                    bar.latest |= (row := self._log())
        finally:
            self._asked, self._stopping = min(self._asked, self.steps), False
        return row or {"steps": float(self.steps), "updates": float(self.updates)}

    def stop(self) -> None:
        """End the running or the next `train` where it can be saved. Safe in `on_log` and in a signal handler."""
        self._stopping = True

    def evaluate(
        self, episodes: int = 10, *, seed: int = 0, env: EnvLike | None = None, policy: Policy | None = None
    ) -> Evaluation:
        """Play whole episodes in a second environment, which leaves training's state and random numbers alone."""
        env = self._source if env is None else env
        if env is self.env or (env is self._source and not can_rebuild(env)):
            raise EnvError("Evaluating would disturb the training environment. Pass a second one as env=.")
        return evaluate(policy or self.policy, env, episodes, seed=seed)

    def save(self, path: PathLike) -> None:
        """Write all that `load` needs into the folder `path`, atomically."""
        for meter, _ in self._work.values():
            meter.drain(self._totals)
        env_tensors: dict[str, Any] = {}
        state = {
            **{name: getattr(self, name) for name in ("steps", "updates", "total_steps", "seed", "log_every")},
            **{name: getattr(self, f"_{name}") for name in ("asked", "logged", "totals")},
            "num_envs": self.env.num_envs,
            "device": self.device.type,
            "metrics": self._file and self._file.record(path),
            "env": None if self._mid_step or self._closed else pack(self.env.state_dict(), env_tensors),
        }
        groups = {"policy": self.agent.controller.state_dict(), "rank0": self._shard(), "env0": env_tensors}
        write_archive(path, self.policy.record() | {"trainer": state}, groups)

    @classmethod
    def load(
        cls, path: PathLike, env: EnvLike | None = None, *, algorithm: Algorithm | None = None, **options: Any
    ) -> Self:
        """Continue a saved run. `options` are the constructor's, and default to the saved run's.

        What was a Python object, such as a factory or an encoder, is passed again. `algorithm` may change
        settings but not shapes.
        """
        archive = Archive(path)
        if "trainer" not in archive.record:
            raise CheckpointError(f"{path} holds only a policy, which cannot be trained on. Use hl.load_policy.")
        saved, task = archive.record["trainer"], Task.from_record(archive.record["task"])
        algorithm = algorithm or algorithm_from_record(archive.record["algorithm"])
        settings = {name: saved[name] for name in ("num_envs", "total_steps", "seed", "log_every")}
        settings |= {"image_layout": task.image_layout, **options}
        trainer = cls(task.saved_env() if env is None else env, algorithm, **settings)
        with ExitStack() as on_failure:
            if can_rebuild(trainer._source):
                on_failure.callback(trainer.close)
            task.require_same_spaces(trainer.env.observation_space, trainer.env.action_space)
            trainer._restore(archive, find_run_dir="run_dir" not in options)
            on_failure.pop_all()
        return trainer

    def close(self) -> None:
        """Close the environments. The run can still be saved and evaluated."""
        self._closed = True
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _plan(self, steps: int | None) -> tuple[int, int]:
        """The step at which this call ends, and the length that schedules follow."""
        if self._closed:
            raise EnvError("This trainer is closed. Save it, and go on with Trainer.load.")
        if steps is not None:
            require_count(0, steps=steps)
            self.total_steps = self.total_steps or steps or None
        if self.total_steps is None:
            raise SettingError("The run has no length. Call train(steps), or give the trainer total_steps.")
        end = max(self._asked, self.total_steps) if steps is None else self._asked + steps
        if end > max(self.total_steps, self._asked) and not self._warned_of_end:
            self._warned_of_end = True
            warn(
                f"Training goes past total_steps ({self.total_steps:,}), where schedules hold their last value and a "
                "decaying learning rate is 0. Give the whole length as total_steps, to Trainer or to Trainer.load."
            )
        self._asked = end
        return end, self.total_steps

    def _step(self, total: int) -> None:
        self._mid_step = True
        self.collector.step()
        clock = Clock(self.steps, self.steps + self.env.num_envs, total)
        self.steps, self._mid_step = clock.steps, False
        self.agent.anneal(clock)
        for work in self.agent.due(clock):
            if work not in self._work:
                self._work[work] = (meter := Meter(work)), self._capture(meter)
            meter, run = self._work[work]
            run()
            meter.calls += 1
            self.updates += bool(meter.names)

    def _capture(self, fn: Callable[..., Any], fixed_inputs: bool = False) -> Callable[..., Any]:
        return fn if self._graph is None else self._graph(fn, fixed_inputs=fixed_inputs, borrow_outputs=True)

    def _log(self) -> dict[str, float]:
        for meter, _ in self._work.values():
            meter.drain(self._totals)
        row = {"steps": float(self.steps), "updates": float(self.updates)}
        row |= self.collector.tally.drain(self.env.reports_success)
        row |= {name: total / count for name, (total, count) in self._totals.items()}
        then, steps_then = self._timed_from
        row["steps_per_second"] = (self.steps - steps_then) / (time.perf_counter() - then)
        self._totals, self._logged = {}, self.steps
        row |= self.agent.report(row)
        if self._file:
            self._file.write(row)
        check_faults(self.agent, self.collector)
        if self.on_log is not None:
            self.on_log(dict(row))
        self._timed_from = time.perf_counter(), self.steps
        return row

    def _restart_episodes(self) -> None:
        self.collector.restart(derive_seed(self.seed, "env", self.steps))
        self._mid_step = False

    def _shard(self) -> dict[str, Any]:
        """This process's tensors, less the controller's, which the policy's group holds."""
        state = self.agent.state_dict(prefix="agent.") | self.collector.state_dict(prefix="collector.")
        return {name: value for name, value in state.items() if not name.startswith("agent.controller.")}

    def _restore(self, archive: Archive, find_run_dir: bool) -> None:
        saved = archive.record["trainer"]
        policy = archive.read("policy", into=self.agent.controller.state_dict())
        state = archive.read("rank0", into=self._shard()) | {f"agent.controller.{k}": v for k, v in policy.items()}
        for prefix, module in (("agent.", self.agent), ("collector.", self.collector)):
            module.load_state_dict({k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)})
        self.steps, self.updates = saved["steps"], saved["updates"]
        self._asked, self._logged, self._totals = min(saved["asked"], self.steps), saved["logged"], saved["totals"]

        if metrics := saved["metrics"]:
            file = MetricsFile(Path(archive.folder, metrics["run_dir"])) if find_run_dir else self._file
            if file and file.continue_from(metrics):
                self._file = file
        gaps = []
        if saved["device"] != self.device.type:
            gaps.append(
                f"Random state does not carry from {saved['device']} to {self.device.type}, so it was reseeded."
            )
        env_state = unpack(saved["env"], archive.read("env0"))
        if env_state is None or not self.env.load_state_dict(env_state):
            self._restart_episodes()
            gaps.append(
                "The environments' state could not be saved, so their episodes restart. Nothing is learned across "
                "the gap. For an exact resume, give the environment state_dict() and load_state_dict()."
            )
        if gaps:
            warn(" ".join(["This run will not repeat the unbroken one exactly.", *gaps]))
