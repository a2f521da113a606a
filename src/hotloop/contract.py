"""What the trainer and an agent may assume about each other.

Everything here is in training units: tensors on the device, with bounded actions from -1 to 1 and images channel-first.
"""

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
    """The task as an agent sees it, in training units.

    Args:
        observation_space: The space of one environment's observations. Images are channel-first.
        action_space: The space of one environment's actions. A bounded Box runs from -1 to 1, and categories count from
            0.
        masked: Whether the environment says which actions are legal.
        has_rewards: False if the run's dataset holds demonstrations without rewards.
    """

    observation_space: gym.Space
    action_space: gym.Space
    masked: bool = False
    has_rewards: bool = True


class Offline(NamedTuple):
    """A dataset as an agent is given it: tensors on the CPU, with one entry for each slot.

    A transition's next observation is in the following slot. So each unbroken sequence of transitions is followed by
    one slot that is not `live`, and holds only an observation.

    Args:
        obs: The observations, `[slots, ...]`, nested as their space is.
        action: The actions, `[slots, ...]`, in training units.
        reward: The rewards, float32 `[slots]`, or None for demonstrations without them.
        live: Whether each slot begins a transition, bool `[slots]`.
        terminal: Whether nothing is bootstrapped after the transition, bool `[slots]`. The trajectory may still go on.
    """

    obs: Tree
    action: Tree
    reward: Tensor | None
    live: Tensor
    terminal: Tensor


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
    """What an algorithm is told about the run for which it builds an agent.

    Args:
        device: The device that the agent's tensors must be on.
        num_envs: The number of environments in this process, or 0 if there is only a dataset.
        seed: The seed for the agent's own random numbers. It differs between the processes of a distributed run.
        dataset: The run's dataset, or None if it has none.
        ranks: The processes that train this agent together, with operations such as `all_reduce` across them.
        goals: The environment's own goal functions, for hindsight relabelling. It is None unless the algorithm relabels
            goals and there is an environment.
    """

    device: torch.device
    num_envs: int
    seed: int
    dataset: Offline | None = None
    ranks: Ranks = ALONE
    goals: GoalTask | None = None


class Clock(NamedTuple):
    """The counters from which an agent works out what is due.

    They count environment steps, summed over this process's environments. In pretraining they count updates.

    Args:
        previous: The count before the latest batch of steps.
        steps: The count after that batch.
        total: The planned length of the run, which schedules follow. `steps` can pass it.
    """

    previous: int
    steps: int
    total: int


class Decision(NamedTuple):
    """What a controller's `act` returns.

    Args:
        action: The actions, `[rows, ...]`, nested as their space is.
        carry: What the controller remembers until its next step, or None if it remembers nothing.
        extras: Any tensors `[rows, ...]` that the agent needs for learning. They come back as `Step.extras`.
    """

    action: Tree
    carry: Tree = None
    extras: Tree = None


class Step(NamedTuple):
    """One step of every environment. Each tensor has `num_envs` rows, and is reused afterwards, so copy what you keep.

    Args:
        obs: The observations that the actions were chosen from.
        action: The actions that were taken, in training units.
        reward: The rewards, float32 `[num_envs]`.
        next_obs: The observations that the actions led to. At an episode's end this is its final observation.
        terminated: Whether the task itself ended, so that nothing is to be bootstrapped, bool `[num_envs]`.
        truncated: Whether the episode was cut short, as by a time limit, bool `[num_envs]`.
        valid: Whether the row is a real transition, bool `[num_envs]`. It is False if the environment spent the step on
            a reset, or if the step was dropped, in which case it is also truncated.
        next_legal: Which actions are legal in `next_obs`, bool `[num_envs, actions]`, or None without masks.
        extras: The `extras` of the `Decision` that chose these actions.
    """

    obs: Tree
    action: Tree
    reward: Tensor
    next_obs: Tree
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    next_legal: Tensor | None
    extras: Tree


class Controller(Module, ABC):
    """The part of an agent that chooses actions, and all that a saved policy holds.

    Its methods change nothing but the state of the generator that they are given. Whatever it must remember from one
    step to the next is its carry, which the caller keeps.
    """

    actor_keys: tuple[str, ...] | None = None  # the keys of a Dict observation that `act` reads, if not all
    exported_history: int = 1  # above 1, `act_from_noise` reads [rows, that many observations, ...]
    plan_steps: int = 1  # above 1, `act` plans that many steps at once, and the two methods on plans are needed

    def initial_carry(self, n: int) -> Tree:
        """Make the carry: what `act` passes from one step to the next, such as a recurrent state.

        Args:
            n: The number of environments.

        Returns:
            Tensors with `n` rows on the controller's device, in any nesting. By default it is None.
        """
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
        """Choose an action for each row.

        Args:
            obs: A batch of observations, `[rows, ...]`, nested as their space is.
            carry: What the previous `act` returned as its carry, or else what `initial_carry` gave.
            first: Which rows begin an episode, bool `[rows]`. Those rows must ignore their carry.
            generator: The source of every random number.
            explore: True when collecting experience or drawing actions, and False for the greedy action.
            legal: Which actions are legal, bool `[rows, actions]`, or None if all are.
        """

    @abstractmethod
    def value(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tensor:
        """Estimate the discounted return from each observation.

        Args:
            obs: A batch of observations, `[rows, ...]`, nested as their space is.
            carry: What the previous `act` returned as its carry, or else what `initial_carry` gave.
            first: Which rows begin an episode, bool `[rows]`. Those rows must ignore their carry.
            legal: Which actions are legal, bool `[rows, actions]`, or None if all are.

        Returns:
            The values `[rows]`, in the environment's reward units.
        """

    def action_values(
        self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None, action: Tree = None
    ) -> Tensor:
        """Estimate the discounted return after each action, for `Policy.q_values`. By default it raises an error.

        Args:
            obs: A batch of observations, `[rows, ...]`, nested as their space is.
            carry: What the previous `act` returned as its carry, or else what `initial_carry` gave.
            first: Which rows begin an episode, bool `[rows]`. Those rows must ignore their carry.
            legal: Which actions are legal, bool `[rows, actions]`, or None if all are.
            action: One action for each row, in training units. None asks for every discrete action.

        Returns:
            Q-values in the environment's reward units: `[rows, actions]`, or `[rows]` if `action` is given.
        """
        raise SettingError("This policy has no Q-function, as DQN, SAC and FMQ have. Use value(obs).")

    def action_probabilities(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None = None) -> Tree:
        """Give each action's probability when exploring, for `Policy.probabilities`. By default it raises an error.

        Args:
            obs: A batch of observations, `[rows, ...]`, nested as their space is.
            carry: What the previous `act` returned as its carry, or else what `initial_carry` gave.
            first: Which rows begin an episode, bool `[rows]`. Those rows must ignore their carry.
            legal: Which actions are legal, bool `[rows, actions]`, or None if all are.

        Returns:
            Probabilities `[rows, ...]` for each part of the action, nested as its space is.
        """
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
    """A controller together with all that it needs to learn, such as a replay and optimisers.

    It is a torch module. Everything that changes during a run must be in its `state_dict()`, since that is what a
    checkpoint saves.

    Attributes:
        controller: The part that chooses actions. A subclass must assign it.
        off_policy: True lets updates run while a simulator steps, so that they miss its newest transition.
        round_steps: How many consecutive batches of steps can be launched as one graph, because nothing is due or
            annealed between them. For PPO it is the rollout's length.
    """

    controller: Controller
    off_policy: bool = False
    judges_episodes: bool = False  # True if it must have seen an episode's end before it acts in the next
    round_steps: int = 1
    progress_figures: ClassVar[Mapping[str, str]] = {}  # metrics for the progress bar, each with its format

    @abstractmethod
    def observe(self, step: Step) -> None:
        """Store a step. This method is captured in a CUDA graph, so it must not read tensors on the host.

        Args:
            step: The latest step of every environment.
        """

    @abstractmethod
    def due(self, clock: Clock) -> Iterable[Work]:
        """Say which work is to run now. The answer must depend on the clock alone, so that a run can be resumed.

        Args:
            clock: The run's counters, after the latest batch of steps.

        Returns:
            Bound methods without arguments, in order, as a generator, a list or any other iterable. Each method is
            captured once. One that returns metrics, a dict of float32 scalars, counts as an update, and housekeeping
            returns None. A list is read ahead, so a captured or compiled run can repeat a method that stands in it
            several times in a row without returning to Python.
        """

    @abstractmethod
    def interrupt(self) -> None:
        """Treat every running episode as truncated at its last step: the environments are restarting."""

    def anneal(self, clock: Clock) -> None:
        """Write scheduled values, such as the learning rate, into their tensors. It runs on the host, before `due`.

        Args:
            clock: The run's counters, after the latest batch of steps.
        """

    def due_offline(self, clock: Clock) -> Iterable[Work]:
        """Say which work makes up one update of pretraining. An agent that defines this can be given a dataset.

        Args:
            clock: The counters of pretraining, which count updates. `clock.previous` is this update's number.

        Returns:
            Bound methods without arguments, in order, as for `due`.
        """
        return ()

    def anneal_offline(self, clock: Clock) -> None:
        """Write scheduled values into their tensors before each update of pretraining.

        Args:
            clock: The counters of pretraining, which count updates. `clock.previous` is this update's number.
        """

    def validation_loss(self, store: Any, slots: Tensor, generator: torch.Generator) -> Tensor:
        """Compute the loss on held-out data. Only an agent that defines this can be given `validation=`.

        It runs uncaptured, in `eval()` mode and without gradients, and must change nothing.

        Args:
            store: The held-out dataset, in training units. Read it with `store.take` and `store.window`.
            slots: The positions in `store` of the steps to score, int64 `[rows]`.
            generator: The source of any noise. It gives the same numbers in each validation.

        Returns:
            The loss of each step, `[rows]`.
        """
        raise NotImplementedError

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """Add figures to a row of the log. This runs on the host, and may read tensors.

        Args:
            metrics: The row so far. It includes the means, since the previous row, of the metrics of the updates.

        Returns:
            The figures to add to the row. One with the name of a metric replaces that metric.
        """
        return {}

    def add_networks(self, spec: Spec) -> None:
        """In a subclass of a built-in agent, assign more modules to `self`. They are then trained and saved too.

        Args:
            spec: The observation and action spaces of one environment, in training units.
        """

    def shape_reward(self, step: Step) -> Tensor:
        """In a subclass of a built-in agent, change the rewards that it learns from. The log keeps the true ones.

        Args:
            step: The latest step of every environment.

        Returns:
            The rewards to store, `[num_envs]`.
        """
        return step.reward

    def reward_to_learn(self, step: Step, clip: float | None = None) -> Tensor:
        reward = checked_result(self.shape_reward(step), step.reward.shape, "shape_reward").float()
        return reward if clip is None else reward.clamp(-clip, clip)


def checked_result(result: Any, shape: tuple[int, ...], method: str) -> Tensor:
    """Check what a subclass's method returned. A wrong shape would broadcast, or fail far from its cause."""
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
    """The settings of a learning method, which can build its controller and its agent.

    Any object with these two methods will do. If it is a dataclass, its fields are recorded with the run, and become
    flags on the command line.
    """

    def controller(self, spec: Spec) -> Controller:
        """Make an untrained controller on the CPU. Loading a saved policy needs only this.

        Args:
            spec: The observation and action spaces of one environment, in training units.
        """

    def build(self, spec: Spec, run: Run) -> Agent:
        """Make the whole agent, on `run.device`. The trainer calls this once.

        Args:
            spec: The observation and action spaces of one environment, in training units.
            run: The device, the number of environments, the seed and the dataset of this run.
        """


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

    def controller(self, spec: Spec) -> Controller:
        """Make an untrained controller on the CPU. Loading a saved policy needs only this.

        Args:
            spec: The observation and action spaces of one environment, in training units.
        """
        raise NotImplementedError

    def build(self, spec: Spec, run: Run) -> Agent:
        """Make the whole agent, on `run.device`. The trainer calls this once.

        Args:
            spec: The observation and action spaces of one environment, in training units.
            run: The device, the number of environments, the seed and the dataset of this run.
        """
        raise NotImplementedError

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
        """The settings in a file of an earlier format `version`, as the current format would hold them."""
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
