"""Optimisers that can be captured. The parameters become views of one flat tensor, which few kernels then update."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from hotloop import interrupts
from hotloop.errors import DeviceError, NonFiniteError, SettingError
from hotloop.graphs.faults import Fault
from hotloop.graphs.state import DeviceModule
from hotloop.kernels.adam import ALIGNMENT, AdamGroup, AdamRule, count_step, gradient_norm
from hotloop.kernels.fused import adam_step
from hotloop.optim.schedules import Scheduled, value_at
from hotloop.settings import Schedule, given, require_number, require_positive, unknown_name
from hotloop.system.ranks import SharedByRanks

# Parameters, (name, parameter) pairs, or groups of either: {"params": ..., "lr": ..., "weight_decay": ...}.
Parameters: TypeAlias = Iterable[nn.Parameter | tuple[str, nn.Parameter] | Mapping[str, Any]]
Rate: TypeAlias = tuple[Tensor | None, float]  # a group's rate is their product; None leaves the group as it is


class Group(NamedTuple):
    """One group's part of each flat tensor."""

    weights: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor
    own_lr: Tensor | None  # None follows the optimiser's `lr`
    rate_ratio: float  # the group's rate divided by the optimiser's
    weight_decay: float
    members: frozenset[Tensor]  # its parameters


class Optimizer(DeviceModule, SharedByRanks):
    """The base class of optimisers that can be captured in a CUDA graph. A subclass defines `rule`.

    It clips the gradient, skips a step whose gradient is not finite, saves its state, and averages gradients over a
    trainer's ranks. The parameters become views of one flat tensor, so move the network to its device first.

    Args:
        parameters: The float32 parameters to train, all on one device: parameters, `(name, parameter)` pairs, or groups
            such as `{"params": ..., "lr": ..., "weight_decay": ...}`. Frozen parameters are left out.
        lr: The learning rate, or a function from a run's progress (0 to 1) to the rate, which a trainer then follows. A
            group's own rate keeps its ratio to this one. If this one is a function, a group's own number stays fixed.
        weight_decay: Decoupled weight decay: each step shrinks the weights by this times the learning rate (Loshchilov
            and Hutter, 2019).
        max_grad_norm: The limit on the Euclidean norm of the whole gradient. None does not clip.
        clip_each_group: Whether to apply that limit to each group's gradient separately.

    Attributes:
        lr: The learning rate, as a scalar tensor. Change it in place, as in `optimizer.lr.fill_(1e-4)`, so that the
            change also reaches a step that is captured in a CUDA graph.
    """

    lr: Tensor
    steps: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self,
        parameters: Parameters,
        lr: float | Schedule = 1e-3,
        *,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        clip_each_group: bool = False,
    ) -> None:
        super().__init__()
        _require_rates(lr, weight_decay)
        require_positive(**given(max_grad_norm=max_grad_norm))
        self.first_lr = value_at("lr", lr, 0) if callable(lr) else float(lr)
        self.max_grad_norm, self.clip_each_group = max_grad_norm, clip_each_group
        groups, names = _parameter_groups(parameters, lr, weight_decay)
        self.trained = [parameter for group in groups for parameter in group["params"]]
        if not self.trained:
            raise SettingError("The optimiser was given no parameter that requires a gradient.")
        if {(p.dtype, p.device) for p in self.trained} != {(torch.float32, self.trained[0].device)}:
            raise SettingError("The optimiser needs float32 parameters that are all on one device.")

        self._channels_last = [_is_channels_last(parameter) for parameter in self.trained]
        self._weights = self._flatten(parameter.detach() for parameter in self.trained)
        for parameter, view in zip(self.trained, self._views(self._weights), strict=True):
            parameter.data = view
        self._gradient = torch.zeros_like(self._weights)
        self.register_buffer("mean", torch.zeros_like(self._weights), persistent=False)
        self.register_buffer("square", torch.zeros_like(self._weights), persistent=False)
        self.register_buffer("steps", self._weights.new_zeros(()))
        self.register_buffer("lr", self._weights.new_full((), self.first_lr))
        self.skipped = Fault(
            NonFiniteError,
            "{count} update(s) had a NaN or infinite gradient and were skipped, so the weights are intact. "
            "Look for NaN observations or huge rewards, or lower lr.",
            self._weights.device,
        )
        sizes = [sum(parameter.numel() for parameter in group["params"]) for group in groups]
        parts = zip(*(x.split(sizes) for x in (self._weights, self._gradient, self.mean, self.square)), strict=True)
        self.schedules = nn.ModuleList([Scheduled("lr", lr, self.lr.device, into=self.lr)] if callable(lr) else [])
        self.groups = [
            Group._make((*part, *self._rate_of(group["lr"], lr), group["weight_decay"], frozenset(group["params"])))
            for part, group in zip(parts, groups, strict=True)
        ]
        self._names: list[str] = []
        self.name_parameters(names)

    def rule(self, gradient: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute one step of the optimiser for one group of parameters. Override this to write your own.

        Args:
            gradient: The group's gradient after clipping, flattened to `[weights]`.
            mean: A tensor of state, `[weights]`, such as a momentum. It starts at 0.
            square: A second tensor of state, `[weights]`, such as a running mean of squares. It starts at 0.

        Returns:
            The direction, and the next `mean` and `square`, each `[weights]`. The direction times the learning rate is
            subtracted from the weights.
        """
        raise NotImplementedError

    def minimize(self, loss: Tensor, shares: Sequence[float | Tensor] = (), *, unless: Tensor | None = None) -> Tensor:
        """Differentiate `loss` and take one step. This needs no `zero_grad` or `backward`, and leaves `.grad` alone.

        Args:
            loss: The scalar tensor to minimise.
            shares: A factor on the learning rate of each group, for this step only. A group whose factor is the number
                0 is left as it is. Empty means 1 for every group.
            unless: A bool scalar tensor. If it is true, nothing changes, not even the optimiser's state. This is how a
                CUDA graph, which cannot branch, stops early. None always takes the step.

        Returns:
            The gradient's norm before clipping, as a scalar tensor.
        """
        return self._descend(torch.autograd.grad(loss, self.trained, materialize_grads=True), shares, unless)

    def step(self) -> Tensor:
        """Take one step with the gradients that `backward()` left. A missing gradient counts as zero.

        Returns:
            The gradient's norm before clipping, as a scalar tensor.
        """
        return self._descend(torch.zeros_like(p) if p.grad is None else p.grad.detach() for p in self.trained)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the `.grad` of every trained parameter to None.

        Args:
            set_to_none: Accepted as in torch's optimisers, and ignored.
        """
        for parameter in self.trained:
            parameter.grad = None

    def check(self) -> None:
        """Raise `NonFiniteError` if a step was skipped since the last check."""
        self.skipped.check()

    def name_parameters(self, names: Mapping[Any, str]) -> None:
        """Save each parameter's moments under its name, so that their order does not matter.

        A parameter that has no name is known by its position.
        """
        for name in self._names:
            delattr(self, f"mean/{name}")
            delattr(self, f"square/{name}")
        self._names = [names.get(p, str(i)).replace(".", "/") for i, p in enumerate(self.trained)]
        if len(set(self._names)) < len(self._names):
            raise SettingError("Two of the optimiser's parameters have the same name. Give each network a prefix.")
        for moment in ("mean", "square"):
            for name, view in zip(self._names, self._views(getattr(self, moment)), strict=True):
                self.register_buffer(f"{moment}/{name}", view)

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Format 1 held each moment as one flat tensor, in the order of `trained`."""
        for moment in (prefix + "mean", prefix + "square"):
            if moment in state and state[moment].shape == self.mean.shape:
                views = self._views(state.pop(moment))
                state |= {f"{moment}/{name}": view for name, view in zip(self._names, views, strict=True)}

    def _rate_of(self, own: float | Schedule, lr: float | Schedule) -> tuple[Tensor | None, float]:
        """A group's `own_lr` and `rate_ratio`."""
        if own is lr:
            return None, 1.0
        if callable(own):
            self.schedules.append(schedule := Scheduled("A group's lr", own, self.lr.device))
            return torch.as_tensor(schedule.value), 1.0
        return (self.lr.new_full((), own), 1.0) if callable(lr) else (None, own / lr if lr else 1.0)

    def _descend(
        self, gradients: Iterable[Tensor], shares: Sequence[float | Tensor] = (), unless: Tensor | None = None
    ) -> Tensor:
        if self.trained[0].data_ptr() != self._weights.data_ptr():
            raise DeviceError(
                "The parameters were moved, or given to another optimiser, after this one was built. Build it last."
            )
        self.ranks.all_reduce_mean(self._flatten(gradients, out=self._gradient))
        rates = [_rate(self.lr, *pair) for pair in zip(self.groups, shares or [1.0] * len(self.groups), strict=True)]
        # The step writes to the flat tensor, so autograd would not know that a pending backward pass is out of date.
        torch.autograd.graph.increment_version(self.trained)
        with interrupts.held:
            return self._take_step(rates, unless)

    def _take_step(self, rates: list[Rate], unless: Tensor | None) -> Tensor:
        norm = gradient_norm(self._gradient)
        is_skipped = count_step(norm, self.steps, self.skipped.count, unless)
        for group, (lr, factor) in zip(self.groups, rates, strict=True):
            if lr is None:
                continue
            gradient = group.gradient
            if self.max_grad_norm is not None:
                own_norm = gradient_norm(gradient) if self.clip_each_group else norm
                gradient = gradient / (own_norm / self.max_grad_norm).clamp_(min=1.0)
            direction, mean, square = self.rule(gradient, group.mean, group.square)
            weights = group.weights - lr * factor * (direction + group.weight_decay * group.weights)
            for kept, new in ((group.weights, weights), (group.mean, mean), (group.square, square)):
                kept.copy_(torch.where(is_skipped, kept, new))
        return norm

    def _flatten(self, tensors: Iterable[Tensor], out: Tensor | None = None) -> Tensor:
        """One tensor per parameter, end to end, each in the order of its parameter's memory."""
        pairs = zip(self._channels_last, tensors, strict=True)
        return torch.cat([(x.movedim(1, 3) if moved else x).flatten() for moved, x in pairs], out=out)

    def _views(self, flat: Tensor) -> list[Tensor]:
        """The reverse of `_flatten`, without a copy."""
        parts = flat.split([parameter.numel() for parameter in self.trained])
        return [
            part.as_strided(parameter.shape, parameter.stride()) if moved else part.view(parameter.shape)
            for part, parameter, moved in zip(parts, self.trained, self._channels_last, strict=True)
        ]


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), or AdamW if `weight_decay` is given. Its step can be captured in a CUDA graph.

    A step whose gradient is not finite changes nothing, and `check()` reports it. The parameters become views of one
    flat tensor, so move the network to its device first.

    Args:
        parameters: The float32 parameters to train, all on one device: parameters, `(name, parameter)` pairs, or groups
            such as `{"params": ..., "lr": ..., "weight_decay": ...}`. Frozen parameters are left out.
        lr: The learning rate, or a function from a run's progress (0 to 1) to the rate, which a trainer then follows. A
            group's own rate keeps its ratio to this one. If this one is a function, a group's own number stays fixed.
        betas: The decay rates of the running mean of the gradient and of the running mean of its square.
        eps: Added to the square root of the second of those means, to avoid a division by zero.
        weight_decay: Decoupled weight decay: each step shrinks the weights by this times the learning rate (Loshchilov
            and Hutter, 2019).
        max_grad_norm: The limit on the Euclidean norm of the whole gradient. None does not clip.
        clip_each_group: Whether to apply that limit to each group's gradient separately.

    Attributes:
        lr: The learning rate, as a scalar tensor. Change it in place, as in `optimizer.lr.fill_(1e-4)`, so that the
            change also reaches a step that is captured in a CUDA graph.
    """

    def __init__(
        self,
        parameters: Parameters,
        lr: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        clip_each_group: bool = False,
    ) -> None:
        require_number(0, 1 - 1e-9, beta1=betas[0], beta2=betas[1])
        require_positive(eps=eps)
        super().__init__(
            parameters, lr, weight_decay=weight_decay, max_grad_norm=max_grad_norm, clip_each_group=clip_each_group
        )
        self.betas, self.eps = betas, eps

    def without_gradient(self) -> list[Tensor]:
        """The parameters whose gradient has been 0 in every step so far. This reads the device."""
        return [p for p, square in zip(self.trained, self._views(self.square), strict=True) if not square.any()]

    def _take_step(self, rates: list[Rate], unless: Tensor | None) -> Tensor:
        groups = [AdamGroup(*x[:4], *rate, x.weight_decay) for x, rate in zip(self.groups, rates, strict=True)]
        rule = AdamRule(*self.betas, self.eps, self.max_grad_norm or math.inf, self.clip_each_group)
        return adam_step(groups, rule, self.steps, self.skipped.count, unless)


def _rate(lr: Tensor, group: Group, share: float | Tensor) -> Rate:
    lr = lr if group.own_lr is None else group.own_lr
    if isinstance(share, Tensor):
        return (lr * share).float(), group.rate_ratio
    return lr if share else None, group.rate_ratio * share


def _require_rates(lr: object, weight_decay: object) -> None:
    require_number(0, weight_decay=weight_decay, **({} if callable(lr) else {"lr": lr}))


def _parameter_groups(
    parameters: Parameters, lr: float | Schedule, weight_decay: float
) -> tuple[list[dict[str, Any]], dict[Tensor, str]]:
    """The groups that have something to train, each with all three keys, and the names that were given."""
    items: list[Any] = list(parameters)
    defaults: dict[str, Any] = {"params": (), "lr": lr, "weight_decay": weight_decay}
    groups, names, seen = [], dict[Tensor, str](), set[Tensor]()
    for group in items if items and isinstance(items[0], Mapping) else [{"params": items}]:
        for key in group.keys() - defaults.keys():
            raise unknown_name(key, defaults, "A group of parameters")
        group = defaults | dict(group)
        _require_rates(group["lr"], group["weight_decay"])
        if group["lr"] and not callable(group["lr"]) and not lr:
            raise SettingError("A group's rate is kept as a ratio to the optimiser's lr, so that must be above 0.")
        members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        names |= {member[1]: member[0] for member in members if isinstance(member, tuple)}
        unnamed = (member[1] if isinstance(member, tuple) else member for member in members)
        trained = dict.fromkeys(parameter for parameter in unnamed if parameter.requires_grad)
        if not seen.isdisjoint(trained):
            raise SettingError("A parameter is in two of the optimiser's groups. Leave it in one.")
        seen.update(trained)
        if trained:  # odd sizes go last, so that the matrices stay aligned for the fast product kernels
            groups.append(group | {"params": sorted(trained, key=lambda p: p.numel() % ALIGNMENT != 0)})
    return groups, names


def _is_channels_last(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
