"""Summaries of a few noisy runs."""

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 10_000


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """Along the last axis, without the lowest and the highest quarter, each rounded down to whole scores."""
    ordered = np.sort(np.asarray(scores, dtype=float))
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(scores: ArrayLike) -> tuple[float, float]:
    """The 95% percentile interval of the interquartile mean, with one score for each run."""
    scores = np.sort(np.asarray(scores, dtype=float))
    resampled = np.random.default_rng(0).choice(scores, (RESAMPLES, len(scores)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(low), float(high)
