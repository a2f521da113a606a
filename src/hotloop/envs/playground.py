"""MuJoCo Playground. One JAX call steps and resets the whole batch, and DLPack shares its arrays with torch."""

import functools
import importlib
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from hotloop.envs.base import Outcome, TensorEnv
from hotloop.envs.origin import is_a
from hotloop.errors import EnvError
from hotloop.trees import Tree, tree_map


def is_playground(env: object) -> bool:
    return is_a(env, "mujoco_playground", "MjxEnv")


class PlaygroundAdapter(TensorEnv):
    def __init__(self, env: Any, num_envs: int) -> None:
        if is_a(env, "mujoco_playground", "BraxAutoResetWrapper"):
            raise EnvError(
                "Playground's training wrapper overwrites final observations. "
                "Pass the environment as registry.load gives it, and set num_envs."
            )
        self._batch, self.num_envs = _batch_of(env), num_envs
        self.device = torch.from_dlpack(self._batch.put(np.zeros(1))).device
        shapes = self._batch.reset.eval_shape(np.zeros(num_envs, np.uint32))[0].obs
        boxes = tree_map(lambda x: Box(-np.inf, np.inf, x.shape[1:], x.dtype), shapes)
        self.observation_space = Dict(boxes) if isinstance(boxes, dict) else boxes
        self.action_space = Box(-1, 1, (env.action_size,))
        self._always = torch.ones(num_envs, dtype=torch.bool, device=self.device)

    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        seeds = (int(seed) + np.arange(self.num_envs)).astype(np.uint32)
        self._carry = self._batch.reset(self._batch.put(seeds))
        return tree_map(torch.from_dlpack, self._carry[0].obs), None

    def step(self, action: Tree) -> Outcome:
        # JAX assumes that its inputs never change, and the caller reuses this tensor.
        self._carry, ending = self._batch.step(self._carry, self._batch.jax.dlpack.from_dlpack(action.clone()))
        obs, final, reward, terminated, truncated = tree_map(torch.from_dlpack, (self._carry[0].obs, *ending))
        return Outcome(obs, final, reward, terminated, truncated, self._always)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise EnvError(
            "JAX has compiled this task's step, so a call could not change it. Keep such values in its state."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": [np.array(x) for x in self._batch.jax.tree.leaves(self._carry)]}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        jax, saved = self._batch.jax, state.get("arrays", ())
        own, structure = jax.tree.flatten(self._carry)
        if [x.shape for x in own] != [x.shape for x in saved]:
            return False
        self._carry = jax.tree.unflatten(structure, map(self._batch.put, saved))
        return True


class _Batch:
    """Compiled functions of a carry, which holds each environment's state, its age and the key for its next start."""

    def __init__(self, env: Any) -> None:
        self.env, self.jax = env, importlib.import_module("jax")
        config = env.unwrapped._config
        self.time_limit, self.repeats = config.get("episode_length", np.inf), config.get("action_repeat", 1)
        self.reset = self.jax.jit(lambda seeds: self._start(self.jax.vmap(self.jax.random.PRNGKey)(seeds)))
        self.step = self.jax.jit(self._step)

    def put(self, array: np.ndarray) -> Any:
        """Pinned to JAX's default device, as actions are. A mix of pinned and free arrays would compile twice."""
        return self.jax.device_put(array, self.jax.numpy.zeros(()).device)

    def _start(self, keys: Any) -> Tree:
        jax = self.jax
        pairs = jax.vmap(jax.random.split)(keys)
        return self._strongly_typed(
            (jax.vmap(self.env.reset)(pairs[:, 0]), jax.numpy.zeros(len(keys), "int32"), pairs[:, 1])
        )

    def _step(self, carry: Tree, action: Any) -> tuple[Tree, Tree]:
        jax, (state, age, keys) = self.jax, carry

        def once(state: Any, _: None) -> tuple[Any, Tree]:
            state = jax.vmap(self.env.step)(state, action)
            return state, (state.reward, state.done)

        state, (rewards, dones) = jax.lax.scan(once, state, length=self.repeats)
        age += self.repeats
        terminated, truncated = dones.any(0), age >= self.time_limit
        ended, running = terminated | truncated, self._strongly_typed((state, age, keys))
        carry = jax.lax.cond(
            ended.any(), lambda: jax.vmap(self._either)(ended, self._start(keys), running), lambda: running
        )
        return carry, (state.obs, rewards.sum(0).astype("float32"), terminated, truncated)

    def _either(self, ended: Any, fresh: Tree, running: Tree) -> Tree:
        """One environment's carry. MJX chooses among its own data, some of which the whole batch shares."""

        def choose(new: Any, old: Any) -> Any:
            return old.where(ended, new) if old is running[0].data else self.jax.numpy.where(ended, new, old)

        return self.jax.tree.map(choose, fresh, running, is_leaf=lambda part: part is fresh[0].data)

    def _strongly_typed(self, tree: Tree) -> Tree:
        """Without JAX's weak types, a change in which would compile the step again."""
        return self.jax.tree.map(lambda x: self.jax.numpy.asarray(x, self.jax.numpy.result_type(x)), tree)


# Every evaluation builds an adapter, and compiling can take a minute.
_batch_of = functools.lru_cache(maxsize=4)(_Batch)
