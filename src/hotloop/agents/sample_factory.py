"""Reading a Doom policy that Sample Factory 2 trained."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch import Tensor

from hotloop.agents.ppo import PPO, PPOController
from hotloop.contract import Spec
from hotloop.errors import CheckpointError
from hotloop.nets.convnet import DOOM_FRAME
from hotloop.nets.normalizers import RunningMoments
from hotloop.system.seeds import seeded

# The settings that shape the network without showing in its weights, or that only one value of is supported.
_REQUIRED = {
    "encoder_conv_architecture": "convnet_simple",
    "encoder_conv_mlp_layers": [512],
    "decoder_mlp_layers": [],
    "nonlinearity": "elu",
    "actor_critic_share_weights": True,
    "obs_subtract_mean": 0,
    "obs_scale": 255,
    "res_h": DOOM_FRAME[1],
    "res_w": DOOM_FRAME[2],
}
_REQUIRED_IF_RECURRENT = {"rnn_type": "gru", "rnn_num_layers": 1}

# How many buttons each part of the action covers, which a checkpoint records only through the scenario's name.
_BUTTON_GROUPS = {
    "doom_basic": (3,),
    "doom_benchmark": (8,),
    "doom_deadly_corridor": (2, 2, 2, 1),
    "doom_defend_the_center": (2, 1),
    "doom_defend_the_center_flat_actions": (3,),
    "doom_defend_the_line": (2, 1),
    "doom_health_gathering": (4,),
    "doom_health_gathering_supreme": (4,),
    "doom_my_way_home": (2, 2),
    "doom_my_way_home_flat_actions": (4,),
    "doom_two_colors_easy": (2, 2),
    "doom_two_colors_hard": (2, 2),
}

_LOGITS = "action_parameterization.distribution_linear"
_LAYERS = {  # their layer, and how ours spells the name of its weight or bias
    **{f"encoder.basic_encoder.enc.conv_head.{2 * i}": f"encoder.parts.0.convs.{i}.{{}}" for i in range(3)},
    "encoder.basic_encoder.enc.mlp_layers.0": "encoder.parts.0.linear.{}",
    _LOGITS: "actor.{}0",
    "critic_linear": "critic.{}0",
}
_NAMES = {f"{theirs}.{kind}": ours.format(kind) for theirs, ours in _LAYERS.items() for kind in ("weight", "bias")}
_NAMES |= {f"core.core.{name}_l0": f"gru.{name}" for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")}
_PIXELS, _RETURNS = "obs_normalizer.running_mean_std.running_mean_std.obs.", "returns_normalizer."


def read_sample_factory(path: Path, button_groups: Sequence[int] | None) -> tuple[PPO, Spec, PPOController]:
    """Its network as a PPO controller on the CPU. The spaces are the same in the environment's units."""
    file, config = _locate(path)
    model = _read_model(file)
    recurrent = bool(config.get("use_rnn"))
    for name, needed in (_REQUIRED | (_REQUIRED_IF_RECURRENT if recurrent else {})).items():
        if config.get(name) != needed:
            raise _cannot(file, f"its {name} is {config.get(name)!r}, and only {needed!r} is supported")
    statistics = {p: {k: model.pop(k) for k in list(model) if k.startswith(p)} for p in (_PIXELS, _RETURNS)}
    if unknown := [name for name in model if name not in _NAMES]:
        raise _cannot(file, f"it has a part that hotloop's network lacks, {unknown[0]}")
    for prefix, setting in ((_PIXELS, "normalize_input"), (_RETURNS, "normalize_returns")):
        if len(statistics[prefix]) != (3 if config.get(setting) else 0):
            raise _cannot(file, f"its {prefix}* statistics do not match {setting} in its config")
    groups = button_groups or _BUTTON_GROUPS.get(config.get("env", ""))
    if not groups:
        raise _cannot(file, f"the actions of {config.get('env')!r} are not known. Describe them with button_groups=")

    parts = [Discrete(buttons + 1) for buttons in groups]
    spec = Spec(Box(0, 255, DOOM_FRAME, np.uint8), parts[0] if len(parts) == 1 else Tuple(parts))
    memory_size = config.get("rnn_size") if recurrent else None
    settings = PPO(
        hidden=(),
        recurrent=recurrent,
        memory_size=memory_size,
        normalize_pixels=bool(statistics[_PIXELS]),
        frame_stack=1,
    )
    with seeded(0):
        controller: Any = settings.controller(spec)
    try:
        controller.network.load_state_dict({_NAMES[name]: tensor for name, tensor in model.items()})
        for prefix, moments in ((_PIXELS, controller.normalizer.parts[0]), (_RETURNS, controller.returns)):
            if statistics[prefix]:
                _assign(moments, *(statistics[prefix][prefix + n] for n in ("running_mean", "running_var", "count")))
    except (RuntimeError, KeyError) as error:
        raise _cannot(file, f"its tensors do not fit its config and actions: {' '.join(str(error).split())}") from None
    if len(parts) == 1:  # their action k presses button k, where Gymnasium counts the buttons backwards
        for tensor in controller.network.actor.parameters():
            tensor.data[1:] = tensor.data[1:].flip(0)
    return settings, spec, controller


def _assign(moments: RunningMoments, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    shape, device = moments.mean.shape, moments.mean.device
    moments.assign(mean.reshape(shape).to(device), variance.reshape(shape).to(device), count.reshape(()).to(device))


def _locate(path: Path) -> tuple[Path, dict[str, Any]]:
    file = path if path.is_file() else max(path.glob("checkpoint_p0/checkpoint_*.pth"), default=None)
    if file is None:
        raise CheckpointError(f"{path} holds no checkpoint_p0/checkpoint_*.pth. Give an experiment's folder or a .pth.")
    places = [folder / name for folder in file.absolute().parents[:2] for name in ("config.json", "cfg.json")]
    try:
        return file, dict(json.loads(next(place for place in places if place.is_file()).read_bytes()))
    except (StopIteration, OSError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"{file} needs its experiment's config.json, which alone records the activation, and that is missing or "
            f"damaged ({error!r}). Put it beside the file, or one folder up."
        ) from None


class _Ignored:
    """Stands in for the NumPy number that is Sample Factory's best score, so that NumPy need not be trusted."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _read_model(file: Path) -> dict[str, Tensor]:
    names = "numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in names]):
            model = dict(torch.load(file, map_location="cpu", weights_only=True)["model"])
    except Exception as error:  # a damaged or foreign file can fail in any way
        raise CheckpointError(
            f"{file} is damaged, holds Python objects, or is not Sample Factory's ({type(error).__name__}). "
            "Nothing in it was run. Use another checkpoint."
        ) from None
    return {name.replace("encoder.encoders.obs.", "encoder.basic_encoder."): x for name, x in model.items()}


def _cannot(file: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"The policy in {file} cannot be reproduced: {reason}.")
