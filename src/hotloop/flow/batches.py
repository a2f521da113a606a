"""What a flow map learns from: diagonal batches for its velocity field, and ESD batches for its jumps.

ESD is Eulerian self-distillation (Boffi, Albergo and Vanden-Eijnden, 2025): the map learns its long jumps from its own
short ones. The Lagrangian and progressive teachers of that paper use the same batches.
"""

from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from hotloop.errors import FieldError, SettingError
from hotloop.flow.actor import Flow, derivative
from hotloop.settings import require_number

Teacher: TypeAlias = Literal["eulerian", "lagrangian", "progressive"]
Normalization: TypeAlias = Literal["row", "batch", "none"]


class DiagonalBatch(NamedTuple):
    """`flow(obs, x, r, t)` should give `target`. Times are [rows, 1], and r is t."""

    obs: Any
    x: Tensor
    r: Tensor
    t: Tensor
    target: Tensor


class ESDBatch(NamedTuple):
    """`x` is the point at the start time r, on a straight path with this `velocity`."""

    obs: Any
    x: Tensor
    r: Tensor
    t: Tensor
    velocity: Tensor
    split: Tensor  # where between r and t the progressive teacher stops


def diagonal_batch(obs: Any, action: Tensor, *, generator: torch.Generator | None = None) -> DiagonalBatch:
    """Conditional flow matching: for each row of `action`, a uniform time on the line from fresh noise."""
    noise, t = _noise_and_uniforms(obs, action, 1, generator)
    return DiagonalBatch(obs, noise.lerp(action, t), t, t, action - noise)


def esd_batch(
    obs: Any, action: Tensor, progress: float | Tensor, *, generator: torch.Generator | None = None
) -> ESDBatch:
    """Pairs of times for self-distillation. They coincide at `progress` 0, and are a sorted uniform pair at 1."""
    if not isinstance(progress, Tensor):
        require_number(0, 1, progress=progress)
    noise, uniforms = _noise_and_uniforms(obs, action, 3, generator)
    first, second, split = uniforms.split(1, 1)
    middle, half = (first + second) / 2, (first - second).abs() * (progress / 2)
    r, t = (middle - half).clamp_(min=0), (middle + half).clamp_(max=1)
    return ESDBatch(obs, noise.lerp(action, r), r, t, action - noise, split)


def curriculum(update: int, warmup: int, anneal_end: int) -> float:
    """`esd_batch`'s progress: 0 until the update `warmup`, and 1 from `anneal_end`."""
    return min(max((update - warmup) / max(anneal_end - warmup, 1), 0.0), 1.0)


def diagonal_loss(flow: Flow, batch: DiagonalBatch, valid: Tensor | None = None) -> Tensor:
    """The flow-matching loss (Lipman et al., 2023), a scalar.

    Args:
        flow: Gives the velocity [rows, size] from `(obs, x, r, t)`.
        batch: From `diagonal_batch`.
        valid: bool [rows, chunk]: which steps of each action chunk count.
    """
    return masked_mse(flow(batch.obs, batch.x, batch.r, batch.t) - batch.target, valid)


def distillation_loss(
    flow: Flow, batch: ESDBatch, teacher: Teacher = "eulerian", valid: Tensor | None = None
) -> Tensor:
    """The self-distillation loss (Boffi et al., 2025), a scalar.

    Args:
        flow: Gives the average velocity [rows, size] from `(obs, x, r, t)`.
        batch: From `esd_batch`.
        teacher: Which identity of a true flow map the jumps are fitted to.
        valid: bool [rows, chunk]: which steps of each action chunk count.
    """
    student, target = student_and_teacher(flow, batch, teacher)
    return masked_mse(student - target, valid)


def student_and_teacher(flow: Flow, batch: ESDBatch, teacher: Teacher) -> tuple[Tensor, Tensor]:
    """Two velocities that agree for a true flow map. Only the first has a gradient."""
    obs, x, r, t, velocity, split = batch
    if teacher == "eulerian":
        u, change = derivative(flow, obs, x, r, t, velocity)
        return u, velocity.addcmul(t - r, change.detach())
    if teacher == "lagrangian":
        u, change = derivative(flow, obs, x, r, t, None)
        with torch.no_grad():
            target = flow(obs, x.addcmul(t - r, u), t, t)
        return u.addcmul(t - r, change), target
    if teacher == "progressive":
        with torch.no_grad():
            stop = r.lerp(t, split)
            first = flow(obs, x, r, stop)
            target = flow(obs, x.addcmul(stop - r, first), stop, t).lerp(first, split)
        return flow(obs, x, r, t), target
    raise SettingError(f"teacher must be one of {get_args(Teacher)}, not {teacher!r}.")


def trust_region_shift(
    gradient: Tensor, q: Tensor, radius: float, caution: float, normalize: Normalization = "row"
) -> Tensor:
    """A step up each row's gradient (Ziakas et al.), shorter where the critics' q [critics, rows] disagree most."""
    if normalize != "none":
        lengths = gradient.norm(dim=1, keepdim=True)
        gradient = gradient / ((lengths if normalize == "row" else lengths.mean()) + 1e-8)
    if not caution:
        return radius * gradient
    disagreement = q.std(0, correction=0)
    return gradient * (radius / (1 + caution * disagreement / (disagreement.mean() + 1e-8)))[:, None]


def starts_of_jumps(action: Tensor, from_noise: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A time [rows, 1] and its point on the line from fresh noise to `action`. The share `from_noise` of them is 0."""
    noise, r = _noise_and_uniforms(None, action, 1, generator)
    if from_noise:
        r = ((r - from_noise) / (1 - from_noise)).clamp(min=0)
    return r, noise.lerp(action, r)


def bounded_shift(gradient: Tensor, action: Tensor, radius: Tensor) -> Tensor:
    """A step up each row's gradient, of `radius` at most, and shorter where the gradient is below the batch's mean.

    Where the action hardly matters the gradient is mostly noise, and a full step would add that to the policy.
    """
    gradient = torch.where((action.abs() >= 1) & (gradient * action > 0), 0, gradient)  # past a bound is no way up
    lengths = gradient.norm(dim=1, keepdim=True)
    return gradient * (radius / (lengths.maximum(lengths.mean()) + 1e-8))


def masked_mse(error: Tensor, valid: Tensor | None) -> Tensor:
    if valid is not None and valid.shape[1] > 1:
        error = torch.where(valid[:, :, None], error.unflatten(1, (valid.shape[1], -1)), 0)
    elif valid is not None:
        error = torch.where(valid, error, 0)
    return error.square().mean()


def _noise_and_uniforms(
    obs: Any, action: Tensor, count: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    if not isinstance(action, Tensor) or action.dim() != 2 or not action.is_floating_point():
        got = f"{action.dtype} {tuple(action.shape)}" if isinstance(action, Tensor) else type(action).__name__
        raise FieldError(f"action must be a tensor of floats, [rows, size], not {got}.")
    if isinstance(obs, Tensor) and len(obs) != len(action):
        raise FieldError(f"There are {len(obs)} observations and {len(action)} actions. Give one of each per row.")
    like: dict[str, Any] = {"dtype": action.dtype, "device": action.device, "generator": generator}
    return torch.randn(action.shape, **like), torch.rand(len(action), count, **like)
