"""mjlab's `ManagerBasedRlEnv`, as an object or by its task's id. Every tensor stays on the simulator's device."""

import difflib
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotloop.envs.base import Outcome, restart_rows
from hotloop.envs.ids import registered
from hotloop.envs.manager_based import ManagerBasedAdapter, own_random_numbers, replaced
from hotloop.envs.origin import is_a
from hotloop.errors import EnvError, SettingError
from hotloop.system.seeds import derive_seed
from hotloop.trees import Tree

MAX_WORLDS = 2**20  # that are built from an id


def is_mjlab(env: object) -> bool:
    return is_a(env, "mjlab", "ManagerBasedRlEnv") or is_a(env, "mjlab", "RslRlVecEnvWrapper")


def is_mjlab_id(name: object) -> bool:
    """`Mjlab-Task`, `module:Mjlab-Task`, or for a task whose id begins otherwise, `mjlab:Task`."""
    if not isinstance(name, str):
        return False
    module, _, task = name.rpartition(":")
    return module == "mjlab" or task.lower().startswith("mjlab-")


class MjlabAdapter(ManagerBasedAdapter):
    """Switches mjlab's own resets off for each step, which leaves the final observations, and then does them."""

    simulator_name = "mjlab before version 1.6"

    def __init__(self, env: Any) -> None:
        if is_a(env, "mjlab", "RslRlVecEnvWrapper"):
            raise EnvError("RslRlVecEnvWrapper hides final observations. Pass the ManagerBasedRlEnv that is inside it.")
        super().__init__(env)

    def advance(self, action: Tensor) -> Outcome:
        if not self._can_reset_some:
            return super().advance(action)
        with replaced(self.simulator.cfg, "auto_reset", False):
            outcome = self.step_simulator(action)
        ended = outcome.terminated | outcome.truncated
        rows = ended.nonzero()[:, 0]  # our one wait for the device: mjlab resets by a list of rows
        if len(rows) == 0:
            return outcome
        info, steps_log = dict(self.info), self.info.get("log", {})  # the reset begins another log
        with self._keeping_running_metrics(ended):
            fresh, extras = self.env.reset(env_ids=rows)
        self.info = info | {"log": steps_log | extras.get("log", {})}
        # The reset has observed every robot again, with new noise. Those that go on keep what the step showed.
        return outcome._replace(obs=restart_rows(ended, fresh, outcome.next_obs))

    @cached_property
    def _can_reset_some(self) -> bool:
        """Before version 1.6, a reset of some robots also moved the others' histories and delays on by a step."""
        return "env_ids" in inspect.signature(self.simulator.observation_manager.compute).parameters

    @contextmanager
    def _keeping_running_metrics(self, ended: Tensor) -> Iterator[None]:
        """A reset adds to every robot's command metrics, such as its error in velocity, as if it were a step."""
        commands = self.simulator.command_manager
        terms = [commands.get_term(name) for name in commands.active_terms]
        saved = [(term, name, x.clone()) for term in terms for name, x in term.metrics.items()]
        yield
        for term, name, before in saved:
            term.metrics[name].copy_(restart_rows(ended, term.metrics[name], before))


class MjlabTask(MjlabAdapter):
    """A task of mjlab's registry.

    mjlab draws the terrain, and each robot's masses and frictions, as it builds the simulator. So that waits until
    it is needed: a trainer begins with a `reset`, whose seed then decides these too. Anything else builds from seed 0.
    """

    _world_seed = 0

    def __init__(self, task_id: str, num_envs: int, device: torch.device) -> None:
        if num_envs > MAX_WORLDS:
            raise SettingError(f"num_envs is {num_envs:,}, and mjlab is given at most {MAX_WORLDS:,}. Use fewer.")
        self.num_envs, self.device, self._name = num_envs, device, task_id
        self._config = _config_of(task_id)
        self._config.scene.num_envs = num_envs
        self._config.seed = None  # or mjlab would seed the global generators with it

    @cached_property
    def env(self) -> Any:
        build = importlib.import_module("mjlab.envs").ManagerBasedRlEnv
        try:
            with (
                own_random_numbers(derive_seed(self._world_seed, "world"), self.device),
                torch.inference_mode(False),
                redirect_stdout(sys.stderr),  # its tables of terms must not mix with a command's results
            ):
                return build(self._config, device=str(self.device))
        except Exception as error:  # it is the task's own code
            raise EnvError(
                f"mjlab cannot build {self._name!r}: {error!r:.300}. If its configuration needs a change, such as a "
                "tracking task's motion file, build the ManagerBasedRlEnv yourself, and pass that."
            ) from error

    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        self._world_seed = int(seed)
        return super().reset(seed)

    def close(self) -> None:
        if "env" in vars(self):
            super().close()


def _config_of(task_id: str) -> Any:
    try:
        registry = importlib.import_module("mjlab.tasks.registry")
    except ImportError as error:
        raise EnvError(
            f"{task_id!r} needs mjlab, which cannot be imported ({error}). Run: pip install mjlab"
        ) from error
    name, known = registered(task_id), registry.list_tasks()
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(name, known, cutoff=0))
        raise EnvError(
            f"mjlab has no task {name!r}. The nearest ids are {nearest}. For a task of your own, 'module:Mjlab-Task' "
            "first imports the module that registers it."
        )
    return registry.load_env_cfg(name)
