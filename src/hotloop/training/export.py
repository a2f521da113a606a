"""A policy as one ONNX file, from the environment's observations to the environment's actions."""

import builtins
import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotloop.agents.fmq import FMQController
from hotloop.agents.mpc import MPCController
from hotloop.errors import CheckpointError, SettingError
from hotloop.flow.particles import Particles, Reward
from hotloop.flow.search import BestOfN, Search
from hotloop.runtime.extras import import_extra
from hotloop.spaces.structure import category_counts, example_of
from hotloop.training.archive import PathLike
from hotloop.training.policy import Policy
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

OPSET = 20
_ROWS = 3  # of the example: tracing takes a size of 0 or 1 for a fixed one


def export_onnx(policy: Policy, path: PathLike) -> None:
    _require_exportable(policy)
    import_extra("onnxscript", "onnx", "Exporting to ONNX")
    graph = _Graph(policy)
    with _quietly(), torch.enable_grad():
        names, examples = zip(*tree_items(graph.inputs), strict=True)
        outputs = [name for name, _ in tree_items(graph.decide(**graph.inputs))]
        batch = torch.export.Dim("batch")
        try:
            traced = torch.export.export(graph, (examples,), dynamic_shapes=(({0: batch},) * len(examples),))
            program: Any = torch.onnx.export(
                traced, input_names=names, output_names=outputs, opset_version=OPSET, verbose=False
            )
        except RuntimeError as error:
            raise SettingError(
                f"This policy cannot be exported: {str(error).strip().splitlines()[0]} Keep your own encoder, reward "
                "or controller to operations that ONNX has, with no branching on a tensor's values or batch size."
            ) from error
    _write(_tidied(program.model_proto), Path(path))


def _require_exportable(policy: Policy) -> None:
    controller = policy.controller
    if isinstance(controller, MPCController):
        raise SettingError(
            "MPC has no policy network to export: it plans anew, with random draws, at every step. Ship it with "
            "policy.save, or imitate it with hl.record and FMQ and export that."
        )
    if isinstance(controller, FMQController):
        if type(controller.search) is not BestOfN:
            raise SettingError(
                f"{type(controller.search).__name__} cannot be exported: it takes gradients or random draws as it "
                "goes. Export policy.with_options(search=hl.flow.BestOfN(n)), where n = 1 is the one-step policy."
            )
    elif not policy.deterministic:
        raise SettingError("Only the greedy policy can be exported. Use policy.with_options(deterministic=True).")


class _Graph(nn.Module):
    """`Policy.decide` on the CPU, with its memory and its noise as inputs."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        # Without gradients, layers choose a kernel by the batch's size, which would fix that size.
        self.controller: Any = copy.deepcopy(policy.controller).cpu().requires_grad_()
        controller, task = self.controller, policy.task
        self.observations, self.actions = task.codecs(torch.device("cpu"))
        obs = tree_map(lambda x: torch.stack([x] * _ROWS), example_of(task.observation_space))
        keys = controller.actor_keys
        self.inputs: dict[str, Tree] = {"obs": obs if keys is None else {key: obs[key] for key in keys}}
        if task.masked:
            self.inputs["legal"] = torch.ones(_ROWS, category_counts(task.action_space).sum(), dtype=torch.bool)
        if isinstance(controller, FMQController):
            self.inputs["noise"] = torch.zeros(_ROWS, self.controller.search.n, controller.actor.flow.action_dim)
        elif (carry := controller.initial_carry(_ROWS)) is not None:
            self.inputs |= {"carry": carry, "first": torch.ones(_ROWS, dtype=torch.bool)}

    def forward(self, leaves: tuple[Tensor, ...]) -> list[Tensor]:
        remaining = iter(leaves)
        with _symbolic_len(), _AnyBatch():
            return tree_leaves(self.decide(**tree_map(lambda _: next(remaining), self.inputs)))

    def decide(self, obs: Tree, legal: Any = None, carry: Tree = None, first: Any = None, noise: Any = None) -> Tree:
        controller, obs = self.controller, self.observations.encode(obs)
        if noise is not None:
            chunks = controller.with_options(search=_FromNoise(controller.search, noise)).plan(obs, None)
            steps = self.actions.decode(chunks.reshape(-1, *self.actions.space.shape or ()))
            return {"action": steps.unflatten(0, (len(chunks), controller.settings.chunk))}
        if first is None:
            first = torch.ones(len(tree_leaves(obs)[0]), dtype=torch.bool)
        action, carry, _ = controller.act(obs, carry, first, None, False, legal)
        return {"action": self.actions.decode(action), "next_carry": carry}


@dataclass(frozen=True)
class _FromNoise(Search):
    """A search that starts from `noise` instead of a draw, and that leaves gradients on."""

    search: Search
    noise: Tensor

    def __call__(self, actor: Any, reward: Reward, obs: Tree, *, reward_obs: Tree = None, **_: Any) -> Tensor:
        particles = Particles(actor, reward, obs, reward_obs, actor.action_dim, None, True)
        vars(particles)["noise"] = lambda count: self.noise
        return self.choose(particles)[:, 0]

    def choose(self, particles: Particles) -> Tensor:
        return self.search.choose(particles)


def _symbolic_len() -> Any:
    """Python makes an int of whatever `len(tensor)` gives, which would fix the batch at the example's size."""
    plain = len
    return mock.patch.object(builtins, "len", lambda x: x.shape[0] if isinstance(x, Tensor) else plain(x))


class _AnyBatch(TorchFunctionMode):
    """Two more operations that would fix the batch's size, in forms that do not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match args:
            case [x, torch.SymInt() as rows] if func is Tensor.split and not kwargs.get("dim") and len(x) == rows:
                return (x,)
            case [x, indices, dim] if func is Tensor.take_along_dim:
                shape = [-1 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]
                return x.gather(dim, indices.expand(shape))
        return func(*args, **kwargs)


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch's exporter reports on its own internals, and on packages that nobody asked for."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _tidied(model: Any) -> Any:
    """With a name for the batch axis, and without the stack traces, which hold this machine's paths."""
    graph = model.graph
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    values = [*graph.input, *graph.output, *graph.value_info]
    for axis in (axis for value in values for axis in value.type.tensor_type.shape.dim):
        if axis.dim_param:
            axis.dim_param = axis.dim_param.replace(symbol, "batch")
    for part in (graph, *graph.node, *values):
        part.ClearField("metadata_props")
    return model


def _write(model: Any, path: Path) -> None:
    draft = path.parent / f".{path.name}.draft"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(model.SerializeToString())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None
