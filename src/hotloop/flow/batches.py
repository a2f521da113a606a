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
    """A batch for flow matching, on which `flow(obs, x, r, t)` should give `target`.

    It is called diagonal because the two times are equal.

    Args:
        obs: The observations, as they were given.
        x: The points at time `t` on the line from noise to the action, `[rows, size]`.
        r: The start times, `[rows, 1]`, which equal `t`.
        t: Uniform random times, `[rows, 1]`.
        target: The velocity along that line, which is the action less the noise, `[rows, size]`.
    """

    obs: Any
    x: Tensor
    r: Tensor
    t: Tensor
    target: Tensor


class ESDBatch(NamedTuple):
    """A batch of jumps for Eulerian self-distillation (ESD), or for either of the other two teachers.

    Args:
        obs: The observations, as they were given.
        x: The points at time `r` on the line from noise to the action, `[rows, size]`.
        r: The times at which the jumps start, `[rows, 1]`.
        t: The times at which the jumps end, `[rows, 1]`.
        velocity: The velocity along that line, which is the action less the noise, `[rows, size]`.
        split: The share of the way from `r` to `t` at which the progressive teacher stops, `[rows, 1]`.
    """

    obs: Any
    x: Tensor
    r: Tensor
    t: Tensor
    velocity: Tensor
    split: Tensor


def diagonal_batch(obs: Any, action: Tensor, *, generator: torch.Generator | None = None) -> DiagonalBatch:
    """Make a batch for conditional flow matching, with fresh noise and a uniform time for each row.

    Args:
        obs: The observations, one for each row, in any form that the flow takes.
        action: The actions to imitate, as floats `[rows, size]` from -1 to 1.
        generator: The source of the random numbers. None uses torch's global generator.
    """
    noise, t = _noise_and_uniforms(obs, action, 1, generator)
    return DiagonalBatch(obs, noise.lerp(action, t), t, t, action - noise)


def esd_batch(
    obs: Any, action: Tensor, progress: float | Tensor, *, generator: torch.Generator | None = None
) -> ESDBatch:
    """Make a batch for self-distillation, with fresh noise and a pair of times for each row.

    Args:
        obs: The observations, one for each row, in any form that the flow takes.
        action: The actions to imitate, as floats `[rows, size]` from -1 to 1.
        progress: How long the jumps are, from 0 to 1. At 0 the two times coincide, and at 1 they are a sorted pair of
            uniform draws. `curriculum` gives a schedule for it.
        generator: The source of the random numbers. None uses torch's global generator.
    """
    if not isinstance(progress, Tensor):
        require_number(0, 1, progress=progress)
    noise, uniforms = _noise_and_uniforms(obs, action, 3, generator)
    first, second, split = uniforms.split(1, 1)
    middle, half = (first + second) / 2, (first - second).abs() * (progress / 2)
    r, t = (middle - half).clamp_(min=0), (middle + half).clamp_(max=1)
    return ESDBatch(obs, noise.lerp(action, r), r, t, action - noise, split)


def curriculum(update: int, warmup: int, anneal_end: int) -> float:
    """Give the `progress` for `esd_batch`, which rises linearly from 0 to 1.

    Args:
        update: The number of the current update.
        warmup: The update until which the result is 0.
        anneal_end: The update from which the result is 1.
    """
    return min(max((update - warmup) / max(anneal_end - warmup, 1), 0.0), 1.0)


def diagonal_loss(flow: Flow, batch: DiagonalBatch, valid: Tensor | None = None) -> Tensor:
    """The flow-matching loss (Lipman et al., 2023): a scalar mean squared error.

    Args:
        flow: A function or module that gives the average velocity `[rows, size]` from `(obs, x, r, t)`.
        batch: What `diagonal_batch` gave.
        valid: Which steps of each action chunk count, bool `[rows, chunk]`. The others add 0 to the mean. None counts
            all.
    """
    return masked_mse(flow(batch.obs, batch.x, batch.r, batch.t) - batch.target, valid)


def distillation_loss(
    flow: Flow, batch: ESDBatch, teacher: Teacher = "eulerian", valid: Tensor | None = None
) -> Tensor:
    """The self-distillation loss (Boffi et al., 2025), which makes the jumps agree with the velocity: a scalar.

    Args:
        flow: A function or module that gives the average velocity `[rows, size]` from `(obs, x, r, t)`.
        batch: What `esd_batch` gave.
        teacher: Which identity of a true flow map the jumps are fitted to: `"eulerian"`, `"lagrangian"` or
            `"progressive"`.
        valid: Which steps of each action chunk count, bool `[rows, chunk]`. The others add 0 to the mean. None counts
            all.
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
    gradient = torch.where((action.abs() >= 1) & (gradient * action > 0), 0, gradient)  # it cannot pass a bound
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
