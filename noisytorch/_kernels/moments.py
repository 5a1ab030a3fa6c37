"""Sums of powers in one read of the samples. `snr.moments` has the plain form."""

import numpy as np
from numpy import float64

from noisytorch._kernels.jit import kernel

SPAN = 256  # Outputs whose sums stay in the first-level cache while the samples go by.


@kernel
def add_powers(
    start: int, stop: int, sums: np.ndarray, origin: np.ndarray, samples: np.ndarray
) -> None:
    """Add the first four powers of `samples - origin`, for the spans `start` to `stop`.

    `samples` is shaped (outer, count, inner), `origin` (outer, inner), and `sums` is four of those.
    """
    count, inner = samples.shape[1:]
    spans, own = -(-inner // SPAN), np.empty((4, SPAN))
    first, second, third, fourth = own[0], own[1], own[2], own[3]
    for item in range(start, stop):
        outer, left = item // spans, item % spans * SPAN
        centre = origin[outer, left : left + SPAN]
        own[:, : len(centre)] = 0
        for sample in range(count):
            values = samples[outer, sample, left : left + SPAN]
            for i in range(len(centre)):
                value = float64(values[i])
                distance = 0.0 if value == centre[i] else value - centre[i]
                square = distance * distance
                first[i] += distance
                second[i] += square
                third[i] += square * distance
                fourth[i] += square * square
        for power in range(4):
            for i in range(len(centre)):
                sums[power, outer, left + i] += own[power, i]
