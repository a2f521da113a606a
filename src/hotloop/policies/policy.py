"""A trained controller that speaks the environment's units."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor

from hotloop.contract import Algorithm, Controller
from hotloop.envs.base import rows_without_legal_action
from hotloop.errors import CheckpointError, NonFiniteError, SpaceError, warn
from hotloop.flow.particles import Reward
from hotloop.flow.search import Search
from hotloop.graphs.capture import Capture, graph_type
from hotloop.graphs.guard import inside_graph
from hotloop.graphs.state import require_same_layout
from hotloop.io.archive import MANIFEST, Archive, PathLike, write_archive
from hotloop.io.descriptions import Task, algorithm_from_json, algorithm_to_json, as_saved
from hotloop.io.paths import user_path
from hotloop.module import upgraded_state
from hotloop.policies.acting import ActingGraphs
from hotloop.policies.export import export_onnx
from hotloop.policies.options import is_code, options_to_json, saved_options
from hotloop.settings import given
from hotloop.spaces.structure import category_counts, flat_mask, space_tree
from hotloop.spaces.values import checked_arrays
from hotloop.system.devices import DeviceLike, require_float32, resolve_device
from hotloop.system.ranks import is_other_rank
from hotloop.system.seeds import Rng, seeded
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map


class Policy:
    """Chooses actions with a trained agent. It takes and gives values in the environment's own units.

    Get one from `trainer.policy`, which follows the trainer's weights, or from `hl.load_policy`. There is seldom a
    reason to call the constructor. A policy is greedy by default, and may remember its episode, so call `reset()` when
    a new one begins.

    Args:
        controller: The part of an agent that acts. Its weights are shared, not copied.
        algorithm: The settings that built the controller, which are saved with it.
        task: The environment's spaces and the rules for converting them, such as another policy's `task`.
        device: Where the controller's tensors are.
        capture: Whether to act through CUDA graphs on a GPU.

    Attributes:
        observation_space: The Gymnasium space of the observations that it takes.
        action_space: The Gymnasium space of the actions that it gives.
        device: The `torch.device` that it computes on.
    """

    algorithm_source: str | None = None  # the `module:Class` that the command line has built a user's algorithm from

    def __init__(
        self, controller: Controller, algorithm: Algorithm, task: Task, device: torch.device, capture: Capture = True
    ) -> None:
        self.controller, self.algorithm, self.task, self.device = controller, algorithm, task, device
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.deterministic = True
        self._observations, self._actions = task.codecs(device)
        self._generator = Rng(0, device).generator
        self.graphs = ActingGraphs(graph_type(capture), device)
        self._spaces = space_tree(task.observation_space)
        keys = controller.actor_keys
        self._actor_spaces = self._spaces if keys is None else {key: self._spaces[key] for key in keys}
        self._controller_options: dict[str, Any] = {}
        self._warned_of_no_mask = False
        self.reset()

    def __copy__(self) -> Self:
        """Shares the weights. Without this, `copy.copy` would go through `__reduce__`."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = copy.copy(self)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds it anew, as from a file.

        Tensors go as bytes: a process pool would move them to shared memory, away from the trainer that updates them.
        """
        memory = dict(tree_items(self._carry, "carry")) | {"generator": self._generator.get_state()}
        options = self._options() | {"capture": self.graphs.graph_type or False}
        tensors = _as_bytes(self.controller.state_dict()), _as_bytes(memory)
        return _unpickled, (self.algorithm, self.task, self.device, options, *tensors)

    def reset(self) -> None:
        """Forget the episode so far: recurrent state, stacked frames and pending actions."""
        self._carry: Tree = None

    def with_options(
        self,
        *,
        deterministic: bool | None = None,
        search: Search | None = None,
        execute: int | None = None,
        reward: Reward | None = None,
        seed: int | None = None,
        capture: Capture | None = None,
    ) -> "Policy":
        """Another policy on the same weights, with a memory and random numbers of its own.

        An option that is None stays as this policy has it. Only a flow policy takes `search`, `execute` and `reward`.

        Args:
            deterministic: True acts greedily, and False explores as in training.
            search: How each decision is searched for, such as `hl.flow.BestOfN(32)`.
            execute: How many actions of each chunk are played before the next chunk is chosen.
            reward: A function `reward(obs, action)` that gives `[rows]`, by which the search ranks actions instead of
                by the critics. Both arguments are batches of tensors. The observations are as the agent sees them, and
                the actions are in the environment's units: `[rows, *action shape]`, or with chunks `[rows, steps,
                *action shape]`.
            seed: The seed of its random numbers, which begin again from it.
            capture: Whether to act through CUDA graphs on a GPU. A graph would freeze the Python values that your own
                `reward` or `search` reads, so if you give either, None means False.
        """
        other = copy.copy(self)
        other.deterministic = self.deterministic if deterministic is None else deterministic
        other._generator = Rng(self._generator.initial_seed() if seed is None else seed, self.device).generator
        if options := given(search=search, execute=execute, reward=reward):
            converted = given(reward=reward and self._in_training_units(reward))
            other.controller = self.controller.with_options(**options | converted)
            other._controller_options = self._controller_options | options
        if capture is None and any(map(is_code, options.values())):
            capture = False
        other.graphs = self.graphs.empty_copy() if capture is None else ActingGraphs(graph_type(capture), self.device)
        other.reset()
        other._way_of_acting()
        return other

    def act(self, obs: Any, legal: Any = None) -> Any:
        """The action for one observation, as `env.step` takes it.

        Args:
            obs: One observation, as the environment gives it.
            legal: A flag for each discrete action, which is set if it is allowed, as in `info["action_mask"]`. None
                allows them all.
        """
        action = self._checked_action(self._checked(self._actor_spaces, obs, batched=False), self._mask(legal, None))
        return tree_map(lambda x: x.cpu().numpy()[0], action)

    def act_batch(self, obs: Any, legal: Any = None, *, first: Any = None) -> Any:
        """The actions for a batch of observations, with one row for each environment.

        Args:
            obs: Observations `[rows, ...]`, as arrays or tensors. For a Dict space, it is a dict of those.
            legal: The flags `[rows, actions]` of the discrete actions that are allowed. None allows them all.
            first: Flags `[rows]` for the rows that begin an episode, whose memory is cleared. With None, every row goes
                on with its episode.

        Returns:
            Actions `[rows, ...]`: tensors on the policy's device if `obs` held tensors, and otherwise NumPy arrays.
        """
        batch = self._checked(self._actor_spaces, obs, batched=True)
        rows = len(tree_leaves(batch)[0])
        begins = None if first is None else torch.as_tensor(first, dtype=torch.bool, device=self.device)
        if begins is not None and begins.shape != (rows,):
            raise SpaceError(f"first has shape {tuple(begins.shape)}. Give one flag for each of {rows} rows.")
        action = self._checked_action(batch, self._mask(legal, rows), begins)
        return action if isinstance(tree_leaves(obs)[0], Tensor) else tree_map(lambda x: x.cpu().numpy(), action)

    def plan(self, obs: Any, earlier: Sequence[Any] = ()) -> Any:
        """A flow policy's whole chunk of actions for one observation.

        Whatever was left of an earlier chunk is dropped, and `act` goes on with the second action of this one.

        Args:
            obs: The present observation.
            earlier: For a policy with a `history`, the observations of the steps just before that it has not seen,
                oldest first.

        Returns:
            An array `[steps, *action shape]`, each row of which is an action as `env.step` takes it.
        """
        *missed, batch = (self._checked(self._actor_spaces, x, batched=False) for x in (*earlier, obs))
        with torch.no_grad():
            self.controller.whole_plan(self.controller.initial_carry(1))  # refuses a policy that has none
            for each in missed:
                self.decide(each)
            while self._carry is not None and not self.controller.needs_plan(*self._memory(1, None)).all():
                self._carry = self.controller.follow_plan(self._carry).carry
        self._checked_action(batch, None)
        chunk = self._actions.decode(self.controller.whole_plan(self._carry)[0])
        if not chunk.isfinite().all():
            self.reset()
            raise NonFiniteError(f"The policy's plan came out as NaN or infinite. {self._cause_of_nan()}")
        return chunk.cpu().numpy()

    @torch.no_grad()
    def value(self, obs: Any, legal: Any = None) -> float:
        """The discounted return expected from one observation, in the environment's reward units.

        The policy's memory of the episode is read, but not advanced.

        Args:
            obs: One observation, as the environment gives it.
            legal: A flag for each discrete action, as for `act`.
        """
        batch = self._observations.encode(self._checked(self._spaces, obs, batched=False))
        self._way_of_acting()
        return float(self.controller.value(batch, *self._memory(1, None), self._mask(legal, None)))

    @torch.no_grad()
    def q_values(self, obs: Any, legal: Any = None, *, action: Any = None) -> Any:
        """The discounted return expected after each action, in the environment's reward units.

        DQN, SAC and FMQ have these. The policy's memory of the episode is read, but not advanced.

        Args:
            obs: One observation, as the environment gives it.
            legal: A flag for each discrete action, as for `act`. An illegal action has the value minus infinity.
            action: The one action to give the value of, which continuous actions need. For a policy that plays chunks,
                it is a whole `plan`. None gives the value of every discrete action.

        Returns:
            An array `[actions]`, or one float if `action` is given.
        """
        batch = self._observations.encode(self._checked(self._spaces, obs, batched=False))
        self._way_of_acting()
        inputs = batch, *self._memory(1, None), self._mask(legal, None)
        if action is not None:
            is_chunk = self.controller.plan_steps > 1 and np.ndim(action) > len(self.action_space.shape or ())
            steps = checked_arrays(space_tree(self.action_space), action, is_chunk, "action")
            encoded = self._actions.encode(tree_map(lambda x: x.to(self.device), steps))
            return float(self.controller.action_values(*inputs, encoded))
        has_q_function = type(self.controller).action_values is not Controller.action_values
        if has_q_function and not isinstance(self.action_space, Discrete):
            raise SpaceError("Continuous actions cannot all be listed. Name one, as in q_values(obs, action=action).")
        return self.controller.action_values(*inputs)[0].cpu().numpy()

    @torch.no_grad()
    def probabilities(self, obs: Any, legal: Any = None) -> Any:
        """The probability of each discrete action when the policy explores.

        PPO, DQN and BC have these. The policy's memory of the episode is read, but not advanced.

        Args:
            obs: One observation, as the environment gives it.
            legal: A flag for each discrete action, as for `act`.

        Returns:
            An array `[actions]` for a Discrete space, and a tuple with such an array for each choice of a MultiDiscrete
            one. For a MultiBinary one, it is the probability that each flag is set.
        """
        batch = self._observations.encode(self._checked(self._actor_spaces, obs, batched=False))
        chances = self.controller.action_probabilities(batch, *self._memory(1, None), self._mask(legal, None))
        return tree_map(lambda x: x[0].cpu().numpy(), chances)

    @torch.no_grad()
    def decide(self, obs: Tree, legal: Tensor | None = None, first: Tensor | None = None) -> Tree:
        """`act_batch` without its checks, for tensors on the policy's device."""
        rows = len(tree_leaves(obs)[0])
        carry, first = self._memory(rows, first)
        self.graphs.keep_current(self.controller)
        has_plans = self.controller.plan_steps > 1 and not inside_graph()
        inputs = obs, carry, first, legal
        layout = tuple((path, x.shape, x.dtype) for path, x in tree_items(inputs))
        if has_plans and not self.controller.needs_plan(carry, first).any():
            action, self._carry = self.graphs.call(("follow_plan", layout), self.follow_plan, obs, carry)
        else:
            kind = self.deterministic, self.deterministic and self._way_of_acting(), layout
            action, self._carry = self.graphs.call(kind, self.choose, *inputs)
        return action

    def choose(self, obs: Tree, carry: Tree, first: Tensor, legal: Tensor | None) -> tuple[Tree, Tree]:
        """The actions and the next carry, for a caller that keeps the carry itself. This can be captured."""
        encoded, explore = self._observations.encode(obs), not self.deterministic
        action, carry, _ = self.controller.act(encoded, carry, first, self._generator, explore, legal)
        return self._actions.decode(action), carry

    def follow_plan(self, obs: Tree, carry: Tree) -> tuple[Tree, Tree]:
        """The same when no row needs a plan."""
        action, carry, _ = self.controller.follow_plan(carry, self._observations.encode(obs))
        return self._actions.decode(action), carry

    def save(self, path: PathLike) -> None:
        """Write the policy and its options, without the replay or the optimiser.

        Of several ranks, only the first writes. Your own `reward` or `search` is code and is not saved, so
        `hl.load_policy` asks for it again.

        Args:
            path: The folder to write. An earlier policy there is replaced, but a whole checkpoint is refused.
        """
        if is_other_rank():
            return
        if (user_path(path) / MANIFEST).exists() and "trainer" in Archive(path).manifest:
            raise CheckpointError(f"{path} holds a whole checkpoint, which this would destroy. Choose another folder.")
        write_archive(path, self.to_json(), {"policy": self.controller.state_dict()})

    def export_onnx(self, path: PathLike) -> None:
        """Write one ONNX file that acts as this policy does, for any batch size. It needs the `onnx` extra.

        The file takes `obs` and gives `action`, both in the environment's units. A policy with masks also takes
        `legal`, and a flow policy `noise`. One with a memory takes `carry` and `first`, and gives `next_carry`.

        Args:
            path: The file to write, such as `"policy.onnx"`.
        """
        if not is_other_rank():
            export_onnx(self.controller, self.task, self.deterministic, user_path(path))

    def to_json(self) -> dict[str, Any]:
        algorithm = algorithm_to_json(self.algorithm, self.task.spec(), self.algorithm_source)
        options, captured = options_to_json(self._options()), self.graphs.graph_type is not None
        return {"algorithm": algorithm, "task": self.task.to_json(), "capture": captured, "policy_options": options}

    def _way_of_acting(self) -> Hashable:
        return None if inside_graph() else self.controller.way_of_acting()

    def _options(self) -> dict[str, Any]:
        """The arguments of `with_options` that give this policy, but for `capture`."""
        own = {"deterministic": bool(self.deterministic), "seed": self._generator.initial_seed()}
        return own | self._controller_options

    def warn_if_mask_is_missing(self, legal: Tensor | None) -> None:
        if legal is None and self.task.masked and not self._warned_of_no_mask:
            self._warned_of_no_mask = True
            warn(
                "This policy was trained with a mask of legal actions, and without one it may choose an illegal "
                "action. Pass the mask as legal=, such as policy.act(obs, info['action_mask'])."
            )

    def _checked_action(self, obs: Tree, legal: Tensor | None, first: Tensor | None = None) -> Tree:
        self.warn_if_mask_is_missing(legal)
        carry = self._carry
        action = self.decide(obs, legal, first)
        for name, x in () if inside_graph() else tree_items(action, "action"):
            if x.is_floating_point() and not x.isfinite().all():
                self._carry = carry
                raise NonFiniteError(f"The policy's {name} came out as NaN or infinite. {self._cause_of_nan()}")
        return action

    def _cause_of_nan(self) -> str:
        for name, x in self.controller.state_dict().items():
            if x.isnan().any():
                return f"Its weights {name!r} hold a NaN: load an earlier save."
        return "Check the observation for values far beyond those of training, and any network of your own."

    def _in_training_units(self, reward: Reward) -> Reward:
        def converted(obs: Tree, chunks: Tensor) -> Tensor:
            steps = self._actions.decode(chunks.reshape(-1, *self._actions.space.shape or ()))
            return reward(obs, steps if len(steps) == len(chunks) else steps.unflatten(0, (len(chunks), -1)))

        return converted

    def _memory(self, rows: int, first: Tensor | None) -> tuple[Tree, Tensor]:
        if self._carry is None:
            return self.controller.initial_carry(rows), torch.ones(rows, dtype=torch.bool, device=self.device)
        if (remembered := len(tree_leaves(self._carry)[0])) != rows:
            raise SpaceError(f"The policy remembers {remembered} episode(s), but got {rows}. Call reset() first.")
        return self._carry, torch.zeros(rows, dtype=torch.bool, device=self.device) if first is None else first

    def _checked(self, spaces: Tree, obs: Any, batched: bool) -> Tree:
        return tree_map(lambda x: x.to(self.device), checked_arrays(spaces, obs, batched, values=not inside_graph()))

    def _mask(self, legal: Any, rows: int | None) -> Tensor | None:
        if legal is None:
            return None
        if not isinstance(self.action_space, Discrete | MultiDiscrete):
            raise SpaceError(f"legal needs Discrete or MultiDiscrete actions, not {self.action_space}.")
        legal = legal.cpu().numpy() if isinstance(legal, Tensor) else legal
        masks = np.stack([flat_mask(row) for row in ([legal] if rows is None else legal)])
        counts = category_counts(self.action_space)
        if masks.shape != (rows or 1, counts.sum()):
            raise SpaceError(
                f"legal has shape {masks.shape}. Give {counts.sum()} flags for each of {rows or 1} row(s)."
            )
        stuck = rows_without_legal_action(masks, counts)
        if stuck.any():
            raise SpaceError(f"Row {stuck.argmax()} has no legal action. Do not ask for an action there.")
        return torch.from_numpy(masks).to(self.device)


def new_policy(algorithm: Algorithm, task: Task, device: DeviceLike) -> Policy:
    """A policy whose weights are yet to be filled in."""
    require_float32()
    device = resolve_device(device)
    with seeded(0):
        return Policy(algorithm.controller(task.spec()).to(device).eval(), algorithm, task, device)


def load_policy(
    path: PathLike,
    *,
    algorithm: Algorithm | None = None,
    device: DeviceLike = "auto",
    capture: bool | None = None,
    search: Search | None = None,
    reward: Reward | None = None,
) -> Policy:
    """The policy that `Policy.save` or `Trainer.save` wrote, with its options. No replay is read.

    Args:
        path: The folder of a policy, a checkpoint or a run. Of a run it takes the checkpoint, or if there is none, the
            best policy.
        algorithm: The settings that it was trained with. They are needed if the algorithm is your own, or has networks
            of your own. None rebuilds the saved ones.
        device: Such as `"cpu"` or `"cuda:1"`. `"auto"` takes a CUDA GPU if there is one, and otherwise the CPU.
        capture: Whether to act through CUDA graphs on a GPU. None does so if the saved policy did, unless you give a
            `search` or a `reward` of your own that it did not have.
        search: A flow policy's search, as for `Policy.with_options`. None keeps the saved one. One of your own must be
            given again.
        reward: The function that a flow policy searches by, as for `Policy.with_options`. If the saved policy had one,
            it must be given again.
    """
    archive = Archive(path)
    with archive.interpreting():
        task = Task.from_json(archive.manifest["task"])
        saved = archive.manifest["algorithm"]
        algorithm = as_saved(algorithm, saved) if algorithm else algorithm_from_json(saved, for_policy=True)
        options = saved_options(archive.manifest, given(search=search, reward=reward, capture=capture))
    policy = new_policy(algorithm, task, device)
    with archive.interpreting():
        read_weights(archive, policy.controller)
        return policy.with_options(**options)


def read_weights(archive: Archive, controller: Controller) -> None:
    state = upgraded_state(controller, archive.read_state("policy", controller))
    require_same_layout(controller.state_dict(), {name: x.shape for name, x in state.items()})
    controller.load_state_dict(state)


def _as_bytes(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()}
    )


def _unpickled(
    algorithm: Algorithm, task: Task, device: torch.device, options: dict[str, Any], weights: bytes, memory: bytes
) -> Policy:
    policy, carry = new_policy(algorithm, task, device), safetensors.torch.load(memory)
    policy.controller.load_state_dict(safetensors.torch.load(weights))
    policy = policy.with_options(**options)
    policy._generator.set_state(carry.pop("generator"))
    if carry:
        blank = policy.controller.initial_carry(1)
        names = (name for name, _ in tree_items(blank, "carry"))
        policy._carry = tree_map(lambda _: carry[next(names)].to(device), blank)
    return policy
