"""What every simulator on the host shares: one staging buffer, and one copy to the device per step."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import Tensor

from hotloop.envs.base import Outcome, TensorEnv, rows_without_legal_action
from hotloop.envs.border import BAD_ACTION
from hotloop.envs.endings import Endings
from hotloop.errors import EnvError, NonFiniteError, SpaceError, warn
from hotloop.spaces.structure import category_counts, example_of, flat_mask, space_tree, storage_dtype
from hotloop.trees import Tree, tree_leaves, tree_map

EVERY_ROW = slice(None)
_ALIGNMENT = 64

MASK_IN_OBSERVATION = (
    "The observation's 'action_mask' is only an input. To rule actions out, put it into info['action_mask']."
)
_NEARLY_A_MASK = {"action_masks", "legal_actions", "legal_moves", "valid_actions"}


class HostEnv(TensorEnv):
    """Subclasses write each step into `host`, an `Outcome` of NumPy arrays."""

    _looked_for_stray_masks = False

    reuses_outcome = True

    def __init__(
        self, num_envs: int, observation_space: gym.Space, action_space: gym.Space, device: torch.device
    ) -> None:
        space_tree(observation_space, "observation_space")
        space_tree(action_space, "action_space")
        self.num_envs, self.device = num_envs, device
        self.observation_space, self.action_space = observation_space, action_space
        self.masked = False
        obs, flag = example_of(observation_space), torch.zeros((), dtype=torch.bool)
        maskable = isinstance(action_space, Discrete | MultiDiscrete)
        self._counts = category_counts(action_space) if maskable else np.zeros(0, int)
        legal = flag.new_zeros(int(self._counts.sum()))
        example = Outcome(obs, obs, torch.zeros((), dtype=torch.float32), flag, flag, flag, flag, legal, legal)

        size = sum(_padded(x.nbytes * num_envs) for x in tree_leaves(example))
        self._staged = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._uploaded = self._staged.to(device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self.host: Any = tree_map(Tensor.numpy, _carve(self._staged, example, num_envs))
        self._outcome: Outcome = _carve(self._uploaded, example, num_envs)
        self._unmasked = self._outcome._replace(legal=None, next_legal=None)
        # The observations and the reward lie side by side, so if they are all floats, they can be checked as one array.
        parts = tree_leaves(space_tree(observation_space))
        is_all_floats = all(isinstance(part, Box) and storage_dtype(part) == torch.float32 for part in parts)
        end = sum(_padded(x.nbytes * num_envs) for x in tree_leaves(example[:3]))
        self.floats = self._staged[:end].view(torch.float32).numpy() if is_all_floats else None
        self.host.valid[:] = True
        self.endings = Endings(num_envs)

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """Write `host.obs`, and `host.legal` after setting `masked`."""

    @abstractmethod
    def _send(self, action: Tree) -> None: ...

    @abstractmethod
    def _collect(self) -> None: ...

    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        self._await_upload()
        self.endings.restart()
        self._reset(seed)
        outcome = self.upload()
        return outcome.obs, outcome.legal

    def step(self, action: Tree) -> Outcome:
        self.send(action)
        return self.collect()

    def send(self, action: Tree) -> None:
        self._send(self.download(action))

    def collect(self) -> Outcome:
        self._finish()
        return self.upload()

    def filler(self) -> Outcome:
        """A step that never happened, for a rank whose simulator has failed and which must keep up with the others."""
        self._await_upload()
        host = self.host
        host.reward[:], host.terminated[:], host.truncated[:], host.valid[:], host.legal[:] = 0, 0, 1, 0, 1
        self.endings.restart()
        return self.upload()

    def download(self, action: Tree) -> Tree:
        return tree_map(_finite_copy, action)

    def simulate(self, action: Tree) -> None:
        """The part of a step between `download` and `upload`, for a caller that times them apart."""
        self._send(action)
        self._finish()

    def _finish(self) -> None:
        self._await_upload()
        self.host.valid.fill(True)
        self._collect()
        self.endings.update(self.host.terminated, self.host.truncated, self.host.success)

    def infos_of_step(self) -> list[tuple[Any, np.ndarray]]:
        """The latest step's infos, as dicts of columns or lists of dicts, each with the rows that it speaks of."""
        return []

    def simulator_method(self, name: str) -> Callable[..., Any] | None:
        """A method of one of the simulators, to be called in this process. None if there is none within reach."""
        return None

    def _await_upload(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()

    def upload(self) -> Outcome:
        if self.masked:
            stuck = rows_without_legal_action(self.host.legal, self._counts)
            if stuck.any():
                raise EnvError(
                    f"Environment {stuck.argmax()} has no legal action in a running episode. "
                    "End the episode there, or make one action legal."
                )
        if self._uploaded is not self._staged:
            self._uploaded.copy_(self._staged, non_blocking=True)
            if self._copied is not None:
                self._copied.record(torch.cuda.current_stream(self.device))
        return self._outcome if self.masked else self._unmasked

    def _offers_mask(self, info: Mapping[str, Any]) -> bool:
        if "action_mask" in info and not len(self._counts):
            raise SpaceError(f"info['action_mask'] needs Discrete or MultiDiscrete actions, not {self.action_space}.")
        if "action_mask" not in info and len(self._counts) and not self._looked_for_stray_masks:
            self._looked_for_stray_masks = True
            for key in sorted(info.keys() & _NEARLY_A_MASK):
                warn(f"info[{key!r}] rules no action out. Give a flag for each action as info['action_mask'].")
            if isinstance(self.observation_space, Dict) and "action_mask" in self.observation_space.spaces:
                warn(MASK_IN_OBSERVATION)
        return "action_mask" in info

    def _can_use_mask_method(self) -> bool:
        if not len(self._counts):
            warn(f"action_masks() is not used: masks need Discrete or MultiDiscrete actions, not {self.action_space}.")
        return bool(len(self._counts))

    def _checked_mask(self, mask: Any, final: bool = False) -> np.ndarray:
        """One environment's mask. An episode's final observation need not have one."""
        width = self.host.legal.shape[1]
        if mask is None and final:
            return np.ones(width, dtype=bool)
        if mask is None or len(row := flat_mask(mask)) != width:
            parts = f" ({' + '.join(map(str, self._counts))}, for the action's parts)" * (len(self._counts) > 1)
            given = "None" if mask is None else f"{len(row)}"
            raise EnvError(f"The action_mask must hold {width} flags{parts} on every step, but holds {given}.")
        return row


def require_distinct(envs: Sequence[Any]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise EnvError("The factory returned the same environment twice. Make a new one on each call.")


def _finite_copy(action: Tensor) -> np.ndarray:
    array = action.numpy(force=True).copy()
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise NonFiniteError(BAD_ACTION)
    return array


def _padded(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _carve(buffer: Tensor, example: Tree, rows: int) -> Tree:
    """Typed views of consecutive parts of a byte buffer."""
    parts = iter(buffer.split([_padded(x.nbytes * rows) for x in tree_leaves(example)]))
    return tree_map(lambda x: next(parts)[: x.nbytes * rows].view(x.dtype).view(rows, *x.shape), example)
