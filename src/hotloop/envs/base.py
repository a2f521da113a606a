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
    """The result of one step of a `TensorEnv`. The next step may overwrite these tensors.

    Args:
        obs: What to act on next, `[num_envs, ...]`. Where an episode has ended, it is the first observation of the next
            one.
        next_obs: What the action led to. It equals `obs`, except where an episode has ended: there it is the final
            observation.
        reward: The reward of this step, float32 `[num_envs]`.
        terminated: bool `[num_envs]`: the task has ended, so no more reward can follow.
        truncated: bool `[num_envs]`: the episode was cut short, as by a time limit.
        valid: bool `[num_envs]`: False on a row that is no real transition, as when its environment spent the step on a
            reset. Such a row has the reward 0, and nothing is learned from it.
        success: bool `[num_envs]`: the task is achieved at this step. None if the environment has no such notion.
        legal: bool `[num_envs, actions]`: which actions are allowed at `obs`. None allows them all.
        next_legal: Which actions are allowed at `next_obs`, in the form of `legal`.
    """

    obs: Tree
    next_obs: Tree
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    success: Tensor | None = None
    legal: Tensor | None = None
    next_legal: Tensor | None = None


class TensorEnv(ABC):
    """A batch of environments that reset themselves, and that take and give tensors in their own units.

    A subclass sets the first four attributes, and defines `reset` and `step`. A simulator that works in other processes
    or threads can also split the step into `send` and `collect`, so that an off-policy agent learns while it waits.

    Attributes:
        num_envs: How many environments there are, which is the length of every tensor.
        observation_space: The observation space of one environment.
        action_space: The action space of one environment.
        device: Where all the tensors are.
        reports_success: Set it if the outcomes have a `success`, so that the log and evaluation give success rates.
        reuses_outcome: True promises that every step returns the same tensors, filled anew, which saves copying them.
        capturable: True promises that `step` can be captured in a CUDA graph and compiled. It must then change its
            state in place, keep its shapes fixed, never bring a tensor's value into Python, and use a generator of its
            own.
        overlaps: True says that `send` starts the step in other processes or threads, and returns at once.
        info: The latest step's figures for the trainer's `log_info`: a dict of tensors, each `[num_envs]` or a scalar.
    """

    num_envs: int
    observation_space: gym.Space
    action_space: gym.Space
    device: torch.device
    reports_success: bool = False
    reuses_outcome: bool = False
    capturable: bool = False
    overlaps: bool = False
    info: Mapping[str, Any] = MappingProxyType({})
    agents_per_copy: int = 1  # above 1, that many consecutive rows are the agents of one simulator
    is_evaluated: bool = False  # set from before the `reset` of an evaluation until its end
    _lacks_finals = False

    @abstractmethod
    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        """Start a new episode in every environment.

        Args:
            seed: Environment i starts from `seed + i`.

        Returns:
            The first observations, `[num_envs, ...]`, and the legal actions as a bool `[num_envs, actions]`, or None if
                every action is always allowed.
        """

    @abstractmethod
    def step(self, action: Tree) -> Outcome:
        """Take one step in every environment, and start a new episode wherever one ends.

        Args:
            action: `[num_envs, ...]` in the units of `action_space`, nested as that is. The caller may overwrite it
                afterwards.
        """

    def send(self, action: Tree) -> None:
        """Begin a step, which `collect` finishes. By default it only keeps the action for `collect`.

        Args:
            action: `[num_envs, ...]` in the units of `action_space`, as for `step`.
        """
        self._sent = action

    def collect(self) -> Outcome:
        """Wait for the step that `send` began, and return its outcome. By default it calls `step`."""
        return self.step(self._sent)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every simulator, or read an attribute, between two steps.

        Args:
            name: The method or attribute. The outermost wrapper that has it is used.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            One result for each simulator. A batched simulator is called once, and so gives a list of one.
        """
        return [call_outermost(self.call_targets(), name, args, kwargs)]

    def call_targets(self) -> list[Any]:
        """Where `call` looks for a batched simulator's method. An adapter lists what it wraps, from the outside in."""
        return [self]

    def state_dict(self) -> dict[str, Any] | None:
        """Give all that the running episodes depend on, so that a checkpoint can resume in the middle of them.

        Returns:
            A dict of tensors, arrays and JSON values. None, the default, makes a resumed run start new episodes.
        """
        return None

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Continue the episodes that `state_dict` described. It is called after a `reset`.

        Args:
            state: What `state_dict` returned, with its tensors on the CPU.

        Returns:
            Whether it worked. If not, the run starts new episodes.
        """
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
