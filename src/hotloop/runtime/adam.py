"""Adam over one flat tensor, with clipping and the skip of non-finite steps inside its one kernel."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hotloop.errors import DeviceError, NonFiniteError, SettingError
from hotloop.runtime.faults import Fault
from hotloop.runtime.ranks import current_ranks
from hotloop.runtime.settings import given, require_number, require_positive
from hotloop.runtime.shortcuts import takes_shortcuts
from hotloop.runtime.state import Resident

# The fused CUDA kernel gives each 65,536 values of a tensor one block, and takes 36 tensors in a launch.
# Pieces spread a small network over that many blocks.
_CUDA_PIECES = 36
_ALIGNMENT = 16


class Adam(Resident):
    """A capturable Adam. Move the network to its device first: the parameters become views of one tensor.

    `lr` is a tensor, so `optimizer.lr.fill_(x)` also reaches a captured step. A step whose gradient is
    not finite changes nothing, and `check()` reports it. In a trainer on several ranks, it averages their gradients.
    """

    lr: Tensor
    steps: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__()
        require_number(0, lr=lr)
        require_number(0, 1 - 1e-9, beta1=betas[0], beta2=betas[1])
        require_positive(eps=eps, **given(max_grad_norm=max_grad_norm))
        self.betas, self.eps, self.max_grad_norm, self.ranks = betas, eps, max_grad_norm, current_ranks()
        # Odd sizes go last, so that the matrices stay aligned for the fast product kernels.
        trained = dict.fromkeys(p for p in parameters if p.requires_grad)
        self.trained = sorted(trained, key=lambda p: p.numel() % _ALIGNMENT != 0)
        if {(p.dtype, p.device) for p in trained} != {(torch.float32, p.device) for p in self.trained[:1]}:
            raise SettingError("Adam needs float32 parameters that are all on one device.")
        if not trained:
            raise SettingError("Adam was given no parameter that requires a gradient.")

        self._channels_last = [_is_channels_last(p) for p in self.trained]
        weights = self._flatten(p.detach() for p in self.trained)
        for p, part in zip(self.trained, weights.split([p.numel() for p in self.trained]), strict=True):
            p.data = part.as_strided(p.shape, p.stride()) if _is_channels_last(p) else part.view(p.shape)
        self._gradient = torch.zeros_like(weights)
        self.register_buffer("mean", torch.zeros_like(weights))
        self.register_buffer("square", torch.zeros_like(weights))
        self.register_buffer("steps", weights.new_zeros(()))
        self.register_buffer("lr", weights.new_full((), lr))
        self.skipped = Fault(
            NonFiniteError,
            "{count} update(s) had a NaN or infinite gradient and were skipped, so the weights are intact. "
            "Look for NaN observations or huge rewards, or lower lr.",
            weights.device,
        )
        pieces = 1 if takes_shortcuts(weights.device) else _CUDA_PIECES
        rounds = math.ceil(len(weights) / (pieces * _ALIGNMENT))
        flats = (weights, self._gradient, self.mean, self.square)
        self._pieces = [list(flat.split(rounds * _ALIGNMENT)) for flat in flats]

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step down `loss`, leaving `.grad` alone. Returns the gradient's norm before clipping."""
        return self._descend(torch.autograd.grad(loss, self.trained, materialize_grads=True))

    def step(self) -> Tensor:
        """Take one step with the gradients that `backward()` left. A missing gradient counts as zero."""
        return self._descend(torch.zeros_like(p) if p.grad is None else p.grad.detach() for p in self.trained)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.trained:
            parameter.grad = None

    def check(self) -> None:
        """Raise `NonFiniteError` if a step was skipped since the last check."""
        self.skipped.check()

    def _flatten(self, tensors: Iterable[Tensor], out: Tensor | None = None) -> Tensor:
        """One tensor per parameter, end to end, each in the order of its parameter's memory."""
        pairs = zip(self._channels_last, tensors, strict=True)
        return torch.cat([(x.movedim(1, 3) if moved else x).flatten() for moved, x in pairs], out=out)

    def _descend(self, gradients: Iterable[Tensor]) -> Tensor:
        if self.trained[0].data_ptr() != self._pieces[0][0].data_ptr():
            raise DeviceError(
                "The parameters were moved, or given to another optimiser, after this Adam was built. Build it last."
            )
        flat = self.ranks.mean_(self._flatten(gradients, out=self._gradient))
        norm = flat.dot(flat).sqrt_() if takes_shortcuts(flat.device) else torch.linalg.vector_norm(flat)
        is_finite = norm < math.inf  # False for NaN too, in one launch
        failed = ~is_finite
        self.steps.add_(is_finite)
        self.skipped.count.add_(failed)
        divisor = None if self.max_grad_norm is None else (norm / self.max_grad_norm).clamp_(min=1.0)
        weights, gradient, mean, square = self._pieces
        torch._fused_adam_(
            weights,
            gradient,
            mean,
            square,
            [],
            [self.steps] * len(weights),
            lr=self.lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
            found_inf=failed.float(),
        )
        return norm


def _is_channels_last(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
