"""A policy as one ONNX file, from the environment's observations to the environment's actions."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.contract import Controller
from hotloop.errors import CheckpointError, SettingError
from hotloop.io.descriptions import Task
from hotloop.spaces.structure import category_counts, example_of
from hotloop.system.extras import import_extra
from hotloop.trees import Tree, tree_items, tree_leaves, tree_map

OPSET = 20
_ROWS = 3  # of the example: tracing takes a size of 0 or 1 for a fixed one


def export_onnx(controller: Controller, task: Task, deterministic: bool, path: Path) -> None:
    noise_shape = controller.export_noise(deterministic)
    import_extra("onnxscript", "onnx", "Exporting to ONNX")
    graph = _Graph(controller, task, noise_shape)
    with _quietly(), torch.enable_grad():
        names, examples = zip(*tree_items(graph.inputs), strict=True)
        outputs = [name for name, _ in tree_items(graph.decide(**graph.inputs))]
        try:
            program: Any = torch.onnx.export(
                _traced(graph, examples), input_names=names, output_names=outputs, opset_version=OPSET, verbose=False
            )
        except RuntimeError as error:
            raise SettingError(
                f"This policy cannot be exported: {str(error).strip().splitlines()[0]} Keep your own encoder, reward "
                "or controller to operations that ONNX has, with no branching on a tensor's values or batch size."
            ) from error
    _write(_tidied(program.model_proto), path)


def _traced(graph: nn.Module, examples: tuple[Tensor, ...]) -> Any:
    any_batch = (({0: torch.export.Dim("batch")},) * len(examples),)
    try:
        return torch.export.export(graph, (examples,), dynamic_shapes=any_batch)
    except RuntimeError:
        # Python makes an int of `len(tensor)`, which fixes the batch's size. The strict tracer reads the code instead.
        return torch.export.export(graph, (examples,), dynamic_shapes=any_batch, strict=True)


class _Graph(nn.Module):
    """`Policy.decide` on the CPU, with its memory and its noise as inputs."""

    def __init__(self, controller: Controller, task: Task, noise_shape: tuple[int, ...] | None) -> None:
        super().__init__()
        # Without gradients, layers choose a kernel by the batch's size, which would fix that size.
        self.controller = copy.deepcopy(controller).cpu().requires_grad_()
        self.observations, self.actions = task.codecs(torch.device("cpu"))
        obs = tree_map(lambda x: torch.stack([x] * _ROWS), example_of(task.observation_space))
        if (history := controller.exported_history) > 1:
            obs = tree_map(lambda x: torch.stack([x] * history, 1), obs)
        keys = controller.actor_keys
        self.inputs: dict[str, Tree] = {"obs": obs if keys is None else {key: obs[key] for key in keys}}
        if task.masked:
            self.inputs["legal"] = torch.ones(_ROWS, category_counts(task.action_space).sum(), dtype=torch.bool)
        if noise_shape is not None:
            self.inputs["noise"] = torch.zeros(_ROWS, *noise_shape)
        elif (carry := self.controller.initial_carry(_ROWS)) is not None:
            self.inputs |= {"carry": carry, "first": torch.ones(_ROWS, dtype=torch.bool)}

    def forward(self, leaves: tuple[Tensor, ...]) -> list[Tensor]:
        remaining = iter(leaves)
        return tree_leaves(self.decide(**tree_map(lambda _: next(remaining), self.inputs)))

    def decide(self, obs: Tree, legal: Any = None, carry: Tree = None, first: Any = None, noise: Any = None) -> Tree:
        if (history := self.controller.exported_history) > 1:
            frames = self.observations.encode(tree_map(lambda x: x.flatten(0, 1), obs))
            obs = tree_map(lambda x: x.unflatten(0, (-1, history)), frames)
        else:
            obs = self.observations.encode(obs)
        if noise is not None:
            chunks = self.controller.act_from_noise(obs, noise)
            return {"action": self.actions.decode(chunks.flatten(0, 1)).unflatten(0, chunks.shape[:2])}
        if first is None:
            first = torch.ones(tree_leaves(obs)[0].shape[0], dtype=torch.bool)
        no_generator: Any = None
        action, carry, _ = self.controller.act(obs, carry, first, no_generator, False, legal)
        return {"action": self.actions.decode(action), "next_carry": carry}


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
