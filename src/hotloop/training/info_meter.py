"""The figures of an environment's `info` that the user has asked for, summed between two rows of the log."""

import difflib
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.envs import Outcome, TensorEnv
from hotloop.envs.endings import as_figure
from hotloop.envs.host import HostEnv
from hotloop.envs.infos import entries_under, names_in
from hotloop.errors import Warnings
from hotloop.training.meters import Totals, add_totals

MOST_FIGURES = 1000  # a dict that is keyed by an episode's number would otherwise fill the log


class InfoMeter:
    """`info/NAME` is a figure's mean over all steps, and `final_info/NAME` its mean over episodes' last steps."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = tuple(dict.fromkeys(keys))
        # For each figure: its sum and count, the same at episodes' ends, and how often it was no finite number.
        self._sums: dict[str, Any] = {}
        self._unseen, self._offered = set(self.keys), set[str]()
        self._warnings = Warnings()

    def add_step_of(self, env: HostEnv) -> None:
        for info, rows in env.infos_of_step():
            for name, values, given in self._entries(info, rows):
                if given.any() and self._has_room_for(name):
                    figures = _as_array(values, len(rows))
                    good = given & np.isfinite(figures)
                    final = good & env.endings.over
                    sums = figures[good].sum(), good.sum(), figures[final].sum(), final.sum(), (given & ~good).sum()
                    self._sums[name] = self._sums.get(name, 0.0) + np.array(sums)

    def add_outcome(self, env: TensorEnv, outcome: Outcome) -> None:
        """For a simulator on the device. This reads no value, and can be captured."""
        for name, values, given in self._entries(env.info, outcome.valid):
            # A graph would repeat a Python number for ever.
            if isinstance(values, Real | np.bool_) and not env.capturable:
                values = torch.full((), float(values), device=given.device)
            if not isinstance(values, Tensor) or values.numel() not in (1, len(given)):
                self._warn_of_no_number(name, "a tensor with one value for each environment, or one for all")
            elif self._has_room_for(name):
                figures = values.detach().to(given.device, torch.float64).reshape(-1)
                good = given & figures.isfinite()
                final = good & (outcome.terminated | outcome.truncated) & (values.dim() > 0)
                terms = torch.where(good, figures, 0), good, torch.where(final, figures, 0), final, given & ~good
                if name not in self._sums:
                    with torch.inference_mode(False):  # it is cleared outside that mode
                        self._sums[name] = torch.zeros(len(terms), dtype=torch.float64, device=given.device)
                self._sums[name].add_(torch.stack([term.double() for term in terms]).sum(1))

    def drain(self, totals: Totals) -> None:
        for name, sums in self._sums.items():
            total, count, final_total, final_count, bad = sums.tolist()
            add_totals(totals, {f"info/{name}": [total, count], f"final_info/{name}": [final_total, final_count]})
            sums[:] = 0
            if bad:
                self._warn_of_no_number(name, "one finite number")

    def warn_of_absent_keys(self) -> None:
        """Once a key has had its chance, since one may come only at the end of an episode."""
        for key in sorted(self._unseen):
            offered = sorted(self._offered)
            nearest = difflib.get_close_matches(key, offered, 1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has had {', '.join(offered[:20]) or 'no key'}."
            self._warnings.once(key, f"log_info names {key!r}, which has not been in a step's info so far. {hint}")

    def _entries(self, info: Any, rows: Any) -> list[tuple[str, Any, Any]]:
        found = {key: list(entries_under(info, key, rows)) for key in self.keys}
        if self._unseen:
            self._unseen -= {key for key, entries in found.items() if entries}
            self._offered.update(names_in(info) if len(self._offered) < MOST_FIGURES else ())
        return list({entry[0]: entry for entries in found.values() for entry in entries}.values())

    def _has_room_for(self, name: str) -> bool:
        if name in self._sums or len(self._sums) < MOST_FIGURES:
            return True
        self._warnings.once(
            MOST_FIGURES,
            f"log_info stands for more than {MOST_FIGURES:,} figures, so {name!r} and any later ones are left out. "
            "Name the entries that you want, not the whole dict.",
        )
        return False

    def _warn_of_no_number(self, name: str, wanted: str) -> None:
        self._warnings.once(
            (name, "no number"),
            f"info[{name!r}] is not always a number, and such values are left out of the log. Make it {wanted}.",
        )


def _as_array(values: Any, count: int) -> np.ndarray:
    """A float for each environment, which is NaN where its value is not one number."""
    if isinstance(values, np.ndarray) and values.shape == (count,) and values.dtype.kind in "biuf":
        return values.astype(float)
    has_one_for_each = isinstance(values, list) or getattr(values, "shape", ())[:1] == (count,)
    return np.array([as_figure(x) for x in values]) if has_one_for_each else np.full(count, as_figure(values))
