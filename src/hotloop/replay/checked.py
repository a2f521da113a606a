"""What the two replays for a user's own loop share: beta's schedule, and the checks of what the user hands in."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotloop.errors import EmptyReplayError, FieldError, SlotError
from hotloop.graphs.faults import Fault, check_faults
from hotloop.graphs.guard import inside_graph
from hotloop.graphs.state import DeviceModule
from hotloop.replay.fields import as_tensor
from hotloop.settings import require_count, require_number
from hotloop.system.seeds import Rng


class CheckedReplay(DeviceModule, ABC):
    current_beta: Tensor
    beta_clock: Tensor
    former_names: ClassVar = {name: f"sampler.{name}" for name in ("leaves", "sums", "largest")}

    def __init__(
        self, beta_start: float, beta_max: float, beta_steps: int, device: torch.device, seed: int | None
    ) -> None:
        super().__init__()
        require_number(0, 1, beta_start=beta_start)
        require_number(beta_start, 1, beta_max=beta_max)
        require_count(1, beta_steps=beta_steps)
        self.beta_start, self.beta_max, self.beta_steps, self.device = beta_start, beta_max, beta_steps, device
        self.rng = Rng(seed, device)
        self.generator = self.rng.generator
        self.register_buffer("current_beta", torch.full((), float(beta_start), dtype=torch.float32, device=device))
        self.register_buffer("beta_clock", torch.zeros((), dtype=torch.int64, device=device))
        self.bad_index = Fault(
            SlotError, "{count} index(es) named no stored row, and were skipped. Pass a sample's own.", device
        )
        self._has_rows = False
        self.register_load_state_dict_post_hook(_forget_rows)

    @abstractmethod
    def __len__(self) -> int:
        """How many rows can be sampled. This reads the device."""

    @abstractmethod
    def _holds(self, indices: Tensor) -> Tensor:
        """Which of these slots hold a row."""

    def can_sample(self, batch_size: int) -> bool:
        """Whether the replay holds at least a batch of rows. This waits for the device.

        It is only advice: sampling is with replacement, so it works as soon as there is one row.

        Args:
            batch_size: The number of rows that you mean to sample.
        """
        return len(self) >= batch_size

    @property
    def beta(self) -> float:
        """The current exponent of the importance weights. Reading it waits for the device."""
        return float(self.current_beta)

    def step(self) -> None:
        """Anneal beta by one step. It goes linearly from `beta_start` to `beta_max` in `beta_steps` calls."""
        progress = (self.beta_clock.add_(1) / self.beta_steps).clamp_(max=1)
        self.current_beta.copy_(progress.mul_(self.beta_max - self.beta_start).add_(self.beta_start))

    def check(self) -> None:
        """Raise an error if anything has been skipped since the last check, such as a NaN TD error or a bad index.

        Inside a CUDA graph nothing can raise, so a captured loop should call this now and then. It waits for the
        device.
        """
        check_faults(self)

    def _require_rows(self, batch_size: int) -> None:
        if type(batch_size) is not int or batch_size < 1:
            require_count(1, batch_size=batch_size)
        if not self._has_rows and not inside_graph():
            if len(self) == 0:
                raise EmptyReplayError("The replay is empty. Add rows before sampling; can_sample() says when.")
            self._has_rows = True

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


def _forget_rows(replay: CheckedReplay, keys: Any) -> None:
    replay._has_rows = False
