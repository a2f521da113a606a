"""What the trainer and an agent may assume about each other. Everything here is in training units."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import gymnasium as gym
import torch
from torch import Tensor

from hotloop.errors import FieldError, SettingError
from hotloop.module import Module
from hotloop.settings import Checked, fill_defaults
from hotloop.system.ranks import ALONE, Ranks
from hotloop.trees import Tree

__all__ = ["Agent", "Algorithm", "Clock", "Controller", "Decision", "Offline", "Run", "Spec", "Step"]

Metrics: TypeAlias = dict[str, Tensor]
Work: TypeAlias = Callable[[], Metrics | None]
GoalFunction: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # from achieved and desired goals, to [rows]
Method = TypeVar("Method", bound=Callable[..., Any])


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


class GoalTask(NamedTuple):
    """A goal-conditioned environment's own functions, where it has them, and a few real steps to check them on."""

    compute_reward: GoalFunction | None
    compute_terminated: GoalFunction | None
    on_host: bool  # whether those read their tensors on the host, and so cannot be captured
    achieved: Tensor  # after each step
    desired: Tensor  # before it
    reward: Tensor
    terminated: Tensor


@dataclass(frozen=True)
class Run:
    device: torch.device
    num_envs: int  # in this process; 0 if there is only a dataset
    seed: int
    dataset: Offline | None = None
    ranks: Ranks = ALONE
    goals: GoalTask | None = None  # for an algorithm that declares `relabels_goals`, if there is an environment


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
    valid: Tensor  # False on an autoreset's filler row, and on a dropped step, which is also truncated
    next_legal: Tensor | None
    extras: Tree  # whatever `act` kept


class Controller(Module, ABC):
    """The part of an agent that acts. Its methods change nothing but the generator."""

    actor_keys: tuple[str, ...] | None = None  # the keys of a Dict observation that `act` reads, if not all
    exported_history: int = 1  # above 1, `act_from_noise` reads [rows, that many observations, ...]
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

    def action_values(
        self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None, action: Tree = None
    ) -> Tensor:
        """For `Policy.q_values`, in the environment's reward units: [rows, actions], or with `action`, [rows]."""
        raise SettingError("This policy has no Q-function, as DQN, SAC and FMQ have. Use value(obs).")

    def action_probabilities(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tree:
        """For `Policy.probabilities`: those of each part of the action when it explores, [rows, ...]."""
        raise SettingError(
            "This policy gives no probabilities, as PPO, DQN and BC do for discrete actions. "
            "To see how it varies, draw actions from with_options(deterministic=False)."
        )

    def needs_plan(self, carry: Tree, first: Tensor) -> Tensor:
        """Which rows have no planned step left."""
        raise NotImplementedError

    def follow_plan(self, carry: Tree, obs: Tree = None) -> Decision:
        """What `act` decides when no row needs a plan, without the cost of planning. A history takes in `obs`."""
        raise NotImplementedError

    def whole_plan(self, carry: Tree) -> Tensor:
        """Every action of the latest plan, [rows, steps, size], for `Policy.plan`."""
        raise SettingError("This policy chooses one action at a time, and so has no plan. Use act().")

    def with_options(self, search: Any = None, execute: int | None = None, reward: Any = None) -> "Controller":
        """A controller on the same weights that decides differently, for `Policy.with_options`."""
        raise SettingError("search, execute and reward apply only to a flow policy. Leave them out.")

    def way_of_acting(self) -> Hashable:
        """A policy calls this before it acts, outside any graph, so it may read tensors. Each result has its graphs."""
        return None

    def state_from(self, saved: "Controller") -> dict[str, Tensor]:
        """The state with which a new run starts from `saved`, which may differ in the algorithm's `optional_parts`."""
        return saved.state_dict()

    def ways_to_score(self) -> dict[str, dict[str, Any]]:
        """The arguments of `with_options` for each way of acting whose score the command line prints, by name."""
        return {"": {}}

    def export_noise(self, deterministic: bool) -> tuple[int, ...] | None:
        """The shape of a row of the noise that an exported policy takes, or None if it takes none.

        A controller that cannot be exported as it is set up raises `SettingError` here, with the way out.
        """
        if not deterministic:
            raise SettingError("Only the greedy policy can be exported. Use policy.with_options(deterministic=True).")
        return None

    def act_from_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        """The actions [rows, steps, size] that an exported policy gives, if it takes noise."""
        raise NotImplementedError


class Agent(Module, ABC):
    """A controller with its memory and optimiser. All that changes is in `state_dict()`."""

    controller: Controller
    off_policy: bool = False  # True lets updates run while a simulator steps, and so miss its newest transition
    judges_episodes: bool = False  # True if it must have seen an episode's end before it acts in the next
    round_steps: int = 1  # batches of steps during which nothing is due or annealed, so that they can be one graph
    progress_figures: ClassVar[Mapping[str, str]] = {}  # metrics for the progress bar, each with its format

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

    def validation_loss(self, store: Any, slots: Tensor, generator: torch.Generator) -> Tensor:
        """The loss [rows] on held-out windows. Only an agent that defines it can be given `validation=`.

        It runs uncaptured, in `eval()` mode and without gradients, and must change nothing.

        Args:
            store: A `FrozenStore` in training units. Read it with `store.window(slots, before=, after=)` and `take`.
            slots: [rows]: the slot of each window's own step.
            generator: For any noise. It gives the same numbers in each validation.
        """
        raise NotImplementedError

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """More figures for a row of the log. This runs on the host, and may read tensors."""
        return {}

    def add_networks(self, spec: Spec) -> None:
        """For a subclass of a built-in agent: assign more modules to `self`, which its optimiser then trains too."""

    def shape_reward(self, step: Step) -> Tensor:
        """For a subclass of a built-in agent: the rewards [num_envs] to learn from. The log keeps the true ones."""
        return step.reward

    def reward_to_learn(self, step: Step, clip: float | None = None) -> Tensor:
        reward = checked_result(self.shape_reward(step), step.reward.shape, "shape_reward").float()
        return reward if clip is None else reward.clamp(-clip, clip)


def checked_result(result: Any, shape: tuple[int, ...], method: str) -> Tensor:
    """Of a method that a subclass may replace. A wrong shape would broadcast, or fail far from its cause."""
    if not isinstance(result, Tensor) or result.shape != shape:
        found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise FieldError(
            f"{method} must give a tensor of the shape {list(shape)}, one value for each row, not {found}."
        )
    return result


def on_host(method: Method) -> Method:
    """Mark a method that `due` yields as one that runs as it is: it is neither captured nor compiled."""
    vars(method)["runs_on_host"] = True
    return method


def runs_on_host(work: Work) -> bool:
    return getattr(work, "runs_on_host", False)


class Algorithm(Protocol):
    """Settings that build an agent. Any member of `Settings` may be added."""

    def controller(self, spec: Spec) -> Controller:
        """All that a saved policy needs, on the CPU."""

    def build(self, spec: Spec, run: Run) -> Agent:
        """The whole agent, on `run.device`."""


class Abilities(NamedTuple):
    learns_online: bool = True
    takes_dataset: bool = False
    pretrains: bool = False  # on that dataset alone
    relabels_goals: bool = False


class Settings(Checked):
    """The base of the built-in algorithms, which holds the optional members of any algorithm with their defaults."""

    default_num_envs: ClassVar[int] = 1
    pretrains_unasked: ClassVar[bool] = True  # whether the command line pretrains before steps, if given no length
    learning_only: ClassVar[tuple[str, ...]] = ("lr",)  # settings that may hold code, but that a policy does not need
    only_at_start: ClassVar[tuple[str, ...]] = ()  # settings whose change could do nothing for a run that is resumed
    inputs_of_weights: ClassVar[tuple[str, ...]] = ()  # settings that say what the weights read, and so cannot change
    units_of_weights: ClassVar[tuple[str, ...]] = ()  # settings that come with saved weights, unless they are given
    restarts_parts: ClassVar[Mapping[str, str]] = {}  # a new value of each leaves out the saved weights with a prefix
    presets: ClassVar[tuple[str, ...]] = ()  # class methods that give other defaults, for the command line
    optional_parts: ClassVar[tuple[str, ...]] = ()  # settings that add or drop networks when a run starts from weights
    settings_of_older_files: ClassVar[Mapping[str, Any]] = {}  # saved with the weights; a file that lacks one had this

    def for_trained_weights(self) -> Any:
        """A copy with the defaults of a run that starts from saved weights."""
        return self

    def abilities(self, has_rewards: bool) -> Abilities:
        """`has_rewards` is False for demonstrations without them."""
        return Abilities()

    def resolved(self, spec: Spec) -> Any:
        """A copy with the defaults that depend on the spaces filled in."""
        return self

    def defaults_for(self, spec: Spec, num_envs: int, has_dataset: bool) -> dict[str, Any]:
        """The defaults that depend on the run too. A checkpoint keeps them."""
        return {}

    def unrecorded_defaults(self, spec: Spec, has_dataset: bool) -> dict[str, Any]:
        """Those of `defaults_for` that a run had, if its checkpoint is from before they were kept."""
        return declared(self, "defaults_for")(spec, 1, has_dataset)

    def frames_seen(self) -> int:
        """How many observations the networks read at once."""
        return 1

    @classmethod
    def upgraded(cls, settings: dict[str, Any], version: int, has_dataset: bool) -> dict[str, Any]:
        """The settings in a file of an earlier format `version`, as today's would hold them."""
        return settings


def declared(algorithm: Any, member: str) -> Any:
    """An algorithm's own version of a member of `Settings`, or else the default, bound to that algorithm."""
    if hasattr(algorithm, member):
        return getattr(algorithm, member)
    default = getattr(Settings, member)
    return functools.partial(default, algorithm) if callable(default) else default


def settings_for_run(algorithm: Any, spec: Spec, run: Run) -> Any:
    """The algorithm with every default filled in."""
    defaults = declared(algorithm, "defaults_for")(spec, run.num_envs, run.dataset is not None)
    return declared(fill_defaults(algorithm, defaults), "resolved")(spec)
