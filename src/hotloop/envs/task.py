"""Tasks that live on the device. A subclass is its start states, its physics and its observation."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.envs.base import Outcome, TensorEnv, restart_rows
from hotloop.errors import EnvError
from hotloop.settings import given, require_count
from hotloop.system.devices import DeviceLike, resolve_device
from hotloop.system.seeds import Rng, derive_seed
from hotloop.trees import Tree, tree_copy, tree_leaves, tree_map


class DeviceTask(TensorEnv):
    """The base of an environment that is written in torch operations, and steps all its copies at once on the device.

    A subclass sets `observation_space` and `action_space`, and defines `start`, `advance` and perhaps `observe`. This
    class does the time limit, the resets, the seeding and the saving.

    The state is a tensor, or a dict or a tuple of tensors, with one row for each environment. The three methods are
    captured in a CUDA graph, so they must keep their shapes fixed, and must not bring a tensor's value into Python, as
    `.item()` or an `if` on a tensor does.

    Args:
        num_envs: How many copies are stepped at once.
        device: Where the task runs. `"auto"` takes a GPU if there is one, and otherwise the CPU.

    Attributes:
        start_noise: How many random numbers `start` needs for one environment.
        time_limit: The number of steps after which an episode is truncated. None sets no limit.
        generator: The source of any further noise, as in `torch.rand(..., generator=self.generator)`. It is seeded by
            `reset` and saved in checkpoints.
    """

    capturable = True
    start_noise: int = 1
    time_limit: int | None = None

    def __init__(self, num_envs: int = 1, *, device: DeviceLike = "auto") -> None:
        require_count(1, num_envs=num_envs, **given(time_limit=self.time_limit))
        require_count(0, start_noise=self.start_noise)
        self.num_envs, self.device = num_envs, resolve_device(device)
        self._rng = Rng(0, self.device)
        self.generator = self._rng.generator
        self.state: Tree = None
        self.elapsed = torch.zeros(num_envs, dtype=torch.int32, device=self.device)
        self._always = torch.ones(num_envs, dtype=torch.bool, device=self.device)

    @abstractmethod
    def start(self, noise: Tensor) -> Tree:
        """Give a start state for every environment. This runs on every step, and the rows that have ended are used.

        Args:
            noise: float32 `[num_envs, start_noise]`, uniform between 0 and 1.
        """

    @abstractmethod
    def advance(self, state: Tree, action: Tree) -> tuple[Tree, Tensor, Tensor]:
        """Take one step in every environment.

        Args:
            state: A copy of the current state, in the form that `start` gives. It may be changed in place.
            action: `[num_envs, ...]` in the units of `action_space`, nested as that is.

        Returns:
            The next state, in the shapes and dtypes of `state`; the float32 reward, `[num_envs]`; and a bool
                `[num_envs]` that says which episodes have terminated.
        """

    def observe(self, state: Tree) -> Tree:
        """Give what the agent sees, as `[num_envs, ...]` in the form of `observation_space`. By default it is the
        state.

        Args:
            state: The state of every environment, in the form that `start` gives.
        """
        return state

    @torch.inference_mode(False)
    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        # Row i is item seed + i of one long stream, so a start does not depend on num_envs or on the device.
        stream = np.random.Generator(np.random.PCG64(0).advance(int(seed) * self.start_noise))
        noise = torch.from_numpy(stream.random((self.num_envs, self.start_noise)))
        self.generator.manual_seed(derive_seed(int(seed), "task"))
        state = self.start(noise.to(self.device, torch.float32))
        if self.state is None:
            if not all(isinstance(x, Tensor) and x.shape[:1] == (self.num_envs,) for x in tree_leaves(state)):
                raise EnvError(f"{type(self).__name__}.start must return tensors of {self.num_envs} rows.")
            self.state = tree_map(torch.empty_like, state)
        tree_copy(self.state, state)
        self.elapsed.zero_()
        return self.observe(self.state), None

    def step(self, action: Tree) -> Outcome:
        if self.state is None:
            raise EnvError(f"{type(self).__name__} has no episodes yet. Call reset(seed) first.")
        # A copy, or a part that `advance` passes through would be restarted inside the final observation too.
        moved, reward, terminated = self.advance(tree_map(torch.clone, self.state), action)
        self._check_advance(moved, reward, terminated)
        self.elapsed += 1
        truncated = ~self._always if self.time_limit is None else self.elapsed >= self.time_limit
        ended = terminated | truncated
        noise = torch.rand(self.num_envs, self.start_noise, generator=self.generator, device=self.device)
        tree_copy(self.state, restart_rows(ended, self.start(noise), moved))
        self.elapsed.masked_fill_(ended, 0)
        return Outcome(self.observe(self.state), self.observe(moved), reward, terminated, truncated, self._always)

    def _check_advance(self, *results: Tree) -> None:
        """Broadcasting would hide a wrong shape."""
        rows = (self.num_envs,)
        expected = (_layout(self.state), (rows, torch.float32), (rows, torch.bool))
        for name, result, layout in zip(("state", "reward", "terminated"), results, expected, strict=True):
            if _layout(result) != layout:
                raise EnvError(f"{type(self).__name__}.advance must return {name} as {layout}, not {_layout(result)}.")

    def state_dict(self) -> dict[str, Any]:
        tensors = [x.clone() for x in tree_leaves((self.elapsed, self.state))]
        return {"tensors": tensors, "generator": self._rng.get_extra_state()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        own, saved = tree_leaves((self.elapsed, self.state)), list(state.get("tensors", ()))
        if _layout(own) != _layout(saved):
            return False
        tree_copy(own, saved)
        self._rng.set_extra_state(state["generator"])
        return True


def _layout(tree: Tree) -> Tree:
    return tree_map(lambda x: (tuple(x.shape), x.dtype) if isinstance(x, Tensor) else type(x), tree)
