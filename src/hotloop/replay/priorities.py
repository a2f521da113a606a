"""What both replays share: the sum tree, proportional sampling, importance weights and beta."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from hotloop.errors import EmptyReplayError, FieldError, NonFiniteError, SlotError
from hotloop.kernels import kernels_for
from hotloop.kernels.layout import Overwritten, SumTree
from hotloop.replay.fields import as_tensor
from hotloop.runtime.faults import Fault, check_faults
from hotloop.runtime.guard import inside_graph
from hotloop.runtime.seeds import Rng
from hotloop.runtime.settings import require_count, require_number
from hotloop.runtime.state import Resident


class Priorities(Resident, ABC):
    """A slot is drawn in proportion to its leaf, (|TD error| + epsilon) ** alpha."""

    current_beta: Tensor
    beta_clock: Tensor

    def __init__(
        self,
        slots: int,
        alpha: float,
        beta_start: float,
        beta_max: float,
        beta_steps: int,
        epsilon: float,
        device: torch.device,
        seed: int | None,
    ) -> None:
        super().__init__()
        require_number(0, alpha=alpha, epsilon=epsilon)
        require_number(0, 1, beta_start=beta_start)
        require_number(beta_start, 1, beta_max=beta_max)
        require_count(1, beta_steps=beta_steps)
        self.alpha, self.epsilon, self.device = alpha, epsilon, device
        self.beta_start, self.beta_max, self.beta_steps = beta_start, beta_max, beta_steps
        self.kernels = kernels_for(device)
        self.rng = Rng(seed, device)
        self.generator = self.rng.generator
        self.tree = SumTree.zeros(slots, device)
        for name in ("leaves", "sums", "largest"):
            self.register_buffer(name, getattr(self.tree, name))
        self.register_buffer("current_beta", torch.full((), float(beta_start), dtype=torch.float32, device=device))
        self.register_buffer("beta_clock", torch.zeros((), dtype=torch.int64, device=device))
        self.shaping = torch.tensor([epsilon, alpha], dtype=torch.float64, device=device)
        self.nothing_stale = Overwritten(slots)
        self.bad_priority = Fault(
            NonFiniteError,
            "{count} TD error(s) were NaN or infinite. Those rows keep their old priorities, and the rest "
            "were updated. Look for NaN observations or rewards, or a loss that has diverged.",
            device,
        )
        self.bad_index = Fault(
            SlotError, "{count} index(es) named no stored row, and were skipped. Pass a sample's own.", device
        )
        self.empty_draw = Fault(
            EmptyReplayError,
            "The replay was sampled while no row had a priority above 0. Add rows first, or use epsilon > 0.",
            device,
        )
        self._has_rows = False

    @abstractmethod
    def __len__(self) -> int:
        """How many rows can be sampled. This reads the device."""

    @abstractmethod
    def _holds(self, indices: Tensor) -> Tensor:
        """Which of these slots hold a row."""

    def can_sample(self, batch_size: int) -> bool:
        """Advice only: sampling is with replacement, so one row is enough."""
        return len(self) >= batch_size

    @property
    def beta(self) -> float:
        return float(self.current_beta)

    def step(self) -> None:
        """Move beta one step towards `beta_max`."""
        progress = (self.beta_clock.add_(1) / self.beta_steps).clamp_(max=1)
        self.current_beta.copy_(progress.mul_(self.beta_max - self.beta_start).add_(self.beta_start))

    def check(self) -> None:
        """Raise what was skipped and counted on the device. Only a captured loop needs to call this."""
        check_faults(self)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._has_rows = False
        super()._load_from_state_dict(*args, **kwargs)

    def _require_rows(self, batch_size: int) -> None:
        if type(batch_size) is not int or batch_size < 1:
            require_count(1, batch_size=batch_size)
        if not self._has_rows and not inside_graph():
            if len(self) == 0:
                raise EmptyReplayError("The replay is empty. Add rows before sampling; can_sample() says when.")
            self._has_rows = True

    def _draw(self, rows: int) -> tuple[Tensor, Tensor]:
        uniforms = torch.rand(rows, dtype=torch.float64, device=self.device, generator=self.generator)
        return self.kernels.draw(self.tree, uniforms, self.current_beta, self.empty_draw.count)

    def _write_errors(self, indices: Tensor, td_errors: Tensor, stale: Overwritten) -> None:
        if indices.numel():
            self.kernels.write(self.tree, indices, td_errors, self.shaping, stale, self.bad_priority.count)

    def _checked_errors(self, td_errors: Any, indices: Tensor) -> Tensor:
        errors = as_tensor(td_errors, "td_errors")
        if errors.shape != indices.shape:
            if errors.shape != (*indices.shape, 1):
                raise FieldError(
                    f"td_errors has shape {tuple(errors.shape)}. Give one for each of {len(indices)} rows."
                )
            errors = errors[:, 0]
        if errors.dtype is not torch.float32 or errors.device != self.device:
            errors = errors.to(self.device, torch.float32)
        return errors.contiguous()

    def _checked_indices(self, values: Any) -> Tensor:
        """A user's own indices. Outside a graph a bad one is refused; inside, it is skipped and counted."""
        indices = as_tensor(values, "indices")
        if indices.dim() != 1 or (len(indices) and (indices.is_floating_point() or indices.dtype == torch.bool)):
            raise FieldError(f"indices must be a row of whole numbers, not {indices.dtype} {tuple(indices.shape)}.")
        indices = indices.to(self.device, torch.int64).contiguous()
        held = self._holds(indices)
        if inside_graph():
            self.bad_index.count.add_((~held).sum())
            return torch.where(held, indices, -1)
        if not held.all():
            raise SlotError(
                f"Index {int(indices[~held][0])} is out of range: it names none of the {len(self):,} stored rows. "
                "Pass the sample itself, or its indices."
            )
        return indices
