"""What the trainer and an agent may assume about each other. Everything here is in training units."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import gymnasium as gym
import torch
from torch import Tensor

from hotloop.errors import SettingError
from hotloop.module import Module
from hotloop.trees import Tree

__all__ = ["Agent", "Algorithm", "Clock", "Controller", "Decision", "Offline", "Run", "Spec", "Step"]

Metrics: TypeAlias = dict[str, Tensor]
Work: TypeAlias = Callable[[], Metrics | None]


@dataclass(frozen=True)
class Spec:
    """One environment's spaces, after `hotloop.spaces` has converted them."""

    observation_space: gym.Space
    action_space: gym.Space
    masked: bool = False  # whether the environment says which actions are legal
    has_rewards: bool = True  # False for demonstrations without them


class Offline(NamedTuple):
    """A dataset as slots, on the CPU. A transition's successor observation is in the next slot.

    So each unbroken run of transitions is followed by one slot that is not `live`, and holds only an observation.
    """

    obs: Tree
    action: Tree
    reward: Tensor | None  # float32; None for demonstrations without rewards
    live: Tensor  # bool
    terminal: Tensor  # bool: nothing is bootstrapped after this transition, though its trajectory may go on


@dataclass(frozen=True)
class Run:
    device: torch.device
    num_envs: int  # in this process; 0 if there is only a dataset
    seed: int
    dataset: Offline | None = None


class Clock(NamedTuple):
    """Environment steps, summed over this process's parallel environments."""

    previous: int  # before the latest batch of steps
    steps: int
    total: int  # the length that schedules follow


class Decision(NamedTuple):
    action: Tree
    carry: Tree = None
    extras: Tree = None


class Step(NamedTuple):
    """One step of every environment. The tensors are reused afterwards, so copy what you keep."""

    obs: Tree
    action: Tree
    reward: Tensor
    next_obs: Tree  # the true successor, also at the end of an episode
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # False on an autoreset's filler row
    next_legal: Tensor | None
    extras: Tree  # whatever `act` kept


class Controller(Module, ABC):
    """The part of an agent that acts. Its methods change nothing but the generator."""

    actor_keys: tuple[str, ...] | None = None  # the keys of a Dict observation that `act` reads, if not all
    plan_steps: int = 1  # above 1, `act` plans that many steps at once, and the two methods on plans are needed

    def initial_carry(self, n: int) -> Tree:
        """What `act` passes from one step to the next, for `n` environments."""
        return None

    @abstractmethod
    def act(
        self,
        obs: Tree,
        carry: Tree,
        first: Tensor,
        generator: torch.Generator,
        explore: bool,
        legal: Tensor | None = None,
    ) -> Decision:
        """Choose actions. Rows where `first` is set begin an episode, and must ignore their carry."""

    @abstractmethod
    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        """The expected discounted return of each row, in the environment's reward units."""

    def needs_plan(self, carry: Tree, first: Tensor) -> Tensor:
        """Which rows have no planned step left."""
        raise NotImplementedError

    def follow_plan(self, carry: Tree) -> Decision:
        """What `act` decides when no row needs a plan, without the cost of planning."""
        raise NotImplementedError

    def with_options(self, search: Any = None, execute: int | None = None, reward: Any = None) -> "Controller":
        """A controller on the same weights that decides differently, for `Policy.with_options`."""
        raise SettingError("search, execute and reward apply only to a flow policy, such as FMQ's. Leave them out.")


class Agent(Module, ABC):
    """A controller with its memory and optimiser. All that changes is in `state_dict()`."""

    controller: Controller
    off_policy: bool = False  # True lets updates run while a simulator steps, and so miss its newest transition
    round_steps: int = 1  # batches of steps during which nothing is due or annealed, so that they can be one graph

    @abstractmethod
    def observe(self, step: Step) -> None:
        """Remember a step. This is captured."""

    @abstractmethod
    def due(self, clock: Clock) -> Iterable[Work]:
        """The bound methods to run now, as a pure function of the clock. Each is captured once.

        A method that returns metrics counts as one update; housekeeping returns None.
        """

    @abstractmethod
    def interrupt(self) -> None:
        """Treat every running episode as truncated at its last step: the environments are restarting."""

    def anneal(self, clock: Clock) -> None:
        """Write the scheduled values into their tensors."""

    def due_offline(self, clock: Clock) -> Iterable[Work]:
        """The same as `due` for one update of pretraining. This clock counts those updates."""
        return ()

    def anneal_offline(self, clock: Clock) -> None:
        """The same as `anneal`, before each update of pretraining."""

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """More figures for a row of the log. This runs on the host, and may read tensors."""
        return {}


class Algorithm(Protocol):
    """Settings that build an agent.

    Three members are optional: `default_num_envs`; `resolved(spec)`, which gives a copy with the settings that
    depend on the spaces filled in; and `defaults_for(spec, num_envs, has_dataset)`, which gives a dict of the
    defaults that follow the number of environments. A checkpoint records the settings with both filled in.
    """

    def controller(self, spec: Spec) -> Controller:
        """All that a saved policy needs, on the CPU."""

    def build(self, spec: Spec, run: Run) -> Agent:
        """The whole agent, on `run.device`."""
