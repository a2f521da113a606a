"""The contract that every environment meets, in the environment's own units."""

import copy
import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from hotloop.errors import EnvError, warn
from hotloop.spaces.structure import category_counts, space_tree
from hotloop.spaces.values import checked_arrays
from hotloop.trees import Tree, tree_items, tree_map


class Outcome(NamedTuple):
    """One step of every environment, as [num_envs, ...]. The next step may overwrite these tensors."""

    obs: Tree  # what to act on next: after an episode's end, the first observation of the next
    next_obs: Tree  # the true successor: at an episode's end, its final observation
    reward: Tensor  # float32
    terminated: Tensor  # bool
    truncated: Tensor  # bool
    valid: Tensor  # bool: False on a filler row, which only resets its environment, and has reward 0
    success: Tensor | None = None  # bool: whether the task is achieved at this step
    legal: Tensor | None = None  # bool [num_envs, actions], for `obs`
    next_legal: Tensor | None = None  # for `next_obs`


class TensorEnv(ABC):
    """A batch of environments that reset themselves, and that speak in tensors on `device`.

    A simulator on the device defines `reset` and `step`. One on the host can also split the step into
    `send` and `collect`, so that its caller is free in between.
    """

    num_envs: int
    observation_space: gym.Space  # of one environment
    action_space: gym.Space
    device: torch.device
    reports_success: bool = False
    reuses_outcome: bool = False  # True promises the same tensors from every step, which saves copying them
    capturable: bool = False  # True promises that `step` keeps to the rules of a CUDA graph, and can be compiled
    overlaps: bool = False  # True where `send` starts the simulators in other processes or threads, and returns
    info: Mapping[str, Any] = MappingProxyType({})  # for `log_info`: the latest step's tensors, [num_envs] or scalar
    agents_per_copy: int = 1  # above 1, that many consecutive rows are the agents of one simulator
    is_evaluated: bool = False  # set from before the `reset` of an evaluation until its end
    _lacks_finals = False

    @abstractmethod
    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        """Start every episode, environment i from `seed + i`. Returns observations and legal actions."""

    @abstractmethod
    def step(self, action: Tree) -> Outcome: ...

    def send(self, action: Tree) -> None:
        self._sent = action

    def collect(self) -> Outcome:
        return self.step(self._sent)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every simulator, between two steps. A batched simulator is called once, and so gives one
        result. An attribute that is no method is read instead.
        """
        return [call_outermost(self.call_targets(), name, args, kwargs)]

    def call_targets(self) -> list[Any]:
        """Where `call` looks for a batched simulator's method. An adapter lists what it wraps, from the outside in."""
        return [self]

    def state_dict(self) -> dict[str, Any] | None:
        """All that the running episodes depend on, as tensors, arrays and JSON values; or None if unknown."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Continue from `state_dict()`, whose tensors arrive on the CPU, after a `reset`. Says whether it worked."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release the simulators. Calling it twice is harmless."""

    def warn_of_no_final_observation(self, simulator: str) -> None:
        """For an adapter that repeats an episode's last observation as its `next_obs`. Only the first call warns."""
        if not self._lacks_finals:
            self._lacks_finals = True
            warn(
                f"{simulator} gives no final observation, so the one before it stands in. At a time limit, values "
                "then bootstrap from a state that is one step early; terminations are unaffected. "
                "If the simulator has a setting for final observations, or another autoreset mode, use that."
            )


def copies_in(env: TensorEnv) -> int:
    """How many simulators there are, which is what a user gives as `num_envs`."""
    return env.num_envs // env.agents_per_copy


def call_outermost(layers: Iterable[Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`TensorEnv.call` for one simulator, on the first of its `layers` that has the name."""
    for layer in (layers := list(layers)):
        if hasattr(layer, name):
            member = getattr(layer, name)
            if not callable(member) and (args or kwargs):
                raise EnvError(f"The environment's {name} is no method. To change it, give the environment a method.")
            return member(*args, **kwargs) if callable(member) else member
    raise no_such_method(name, [known for layer in layers for known in dir(layer)])


def no_such_method(name: str, known: Iterable[str] = ()) -> EnvError:
    nearest = difflib.get_close_matches(name, [each for each in known if not each.startswith("_")], 1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else "Define it in the environment, or in a wrapper."
    return EnvError(f"The environment has no method {name!r}. {remedy}")


def check_start(env: TensorEnv, start: Any, values: bool = True) -> tuple[Tree, Tensor | None]:
    """Refuse what `env.reset` returned unless it meets the contract."""
    if not isinstance(start, tuple) or len(start) != 2 or not isinstance(start[1], Tensor | None):
        raise EnvError("A TensorEnv's reset must return (observations, legal actions or None).")
    checked_arrays(space_tree(env.observation_space, "observation_space"), start[0], True, "first observation", values)
    for path, leaf in tree_items({"obs": start[0], "legal": start[1]}):
        if (
            not isinstance(leaf, Tensor)
            or len(leaf) != env.num_envs
            or leaf.device.type != torch.device(env.device).type
        ):
            raise EnvError(f"A TensorEnv's {path} must be a tensor on {env.device} with {env.num_envs} rows.")
    return start


def rows_without_legal_action(masks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A flag for each row of `masks`, which holds side by side the flags of choices among `counts` actions."""
    return np.logical_not(np.logical_or.reduceat(masks, np.cumsum(counts) - counts, axis=1).all(1))


def random_actions(env: TensorEnv, seed: int) -> Callable[[Tensor | None], Tree]:
    """A function from the legal actions to a random one for each environment."""
    space: Any = copy.deepcopy(env.action_space)
    space.seed(seed)

    def draw(mask: np.ndarray | None) -> Any:
        if mask is None or isinstance(space, Discrete):
            return space.sample(mask)
        parts = np.split(mask, np.cumsum(category_counts(space))[:-1])
        return space.start + np.reshape([space.np_random.choice(np.flatnonzero(x)) for x in parts], space.shape)

    def choose(legal: Tensor | None) -> Tree:
        masks: Any = [None] * env.num_envs if legal is None else legal.cpu().numpy().astype(np.int8)
        return tree_map(lambda *parts: torch.from_numpy(np.stack(parts)).to(env.device), *map(draw, masks))

    return choose


def restart_rows(ended: Tensor, fresh: Tree, running: Tree) -> Tree:
    """The rows of `fresh` where an episode has ended, and those of `running` elsewhere."""
    return tree_map(lambda new, old: torch.where(ended.view(-1, *[1] * (old.ndim - 1)), new, old), fresh, running)
