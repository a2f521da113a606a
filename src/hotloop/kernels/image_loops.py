"""The two loops of `convnet.py` that torch runs one value at a time, in Numba."""

import numpy as np
from numpy import float32

from hotloop.kernels.cpu import Array, compiled

_WHOLLY_SATURATED = -17.5  # below this, exp(x) - 1 is -1 in float32


@compiled
def interleave_and_scale(frames: Array, out: Array, channels: tuple[int, ...]) -> None:
    """The top left of uint8 `frames` [n, channel, y, x] into `out` [n, y, x * channel], in 0..1.

    A tuple's length is part of its type, so with `channels` the compiler knows their count, and uses vectors.
    """
    count, row = len(channels), np.empty(out.shape[2], np.uint8)
    for n in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(len(row) // count):
                for channel in range(count):
                    row[x * count + channel] = frames[n, channel, y, x]
            for i in range(len(row)):
                out[n, y, i] = float32(row[i]) / float32(255)


@compiled(fastmath={"contract"})
def elu_in_place(values: Array) -> None:
    """exp(x / 16) - 1 from its series, then doubled four times. The relative error is under 4e-7."""
    for i in range(len(values)):
        x = values[i]
        z = max(x, float32(_WHOLLY_SATURATED)) / float32(16)
        series = float32(1 / 24) + z * (float32(1 / 120) + z * (float32(1 / 720) + z * float32(1 / 5040)))
        below = z * (float32(1) + z * (float32(1 / 2) + z * (float32(1 / 6) + z * series)))
        for _ in range(4):
            below *= below + float32(2)  # exp(2z) - 1 from exp(z) - 1, with no cancellation near 0
        values[i] = below if x < 0 else x
