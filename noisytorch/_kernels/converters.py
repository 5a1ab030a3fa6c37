"""The parts of a read of tiles that only some designs have: input slices and converters' curves.

Their plain forms are `devices.tiles.slices.sliced`, and the laws that are `is_fixed_curve`.
"""

import numpy as np
from numpy import float32, uint64

from noisytorch._kernels.jit import Real, inline, kernel


@kernel
def _digits(out: np.ndarray, rounded: np.ndarray, top: Real, place: Real, base: Real) -> None:
    """Powers of two keep this exact, and floats let NaN through where integers would not."""
    for i in range(len(out)):
        left = np.floor(np.rint(abs(rounded[i]) * top) / place)
        digit = (left - np.floor(left / base) * base) / (base - float32(1))
        out[i] = -digit if rounded[i] < 0 else digit


@kernel
def slice_inputs(out: np.ndarray, rounded: np.ndarray, widths: np.ndarray) -> None:
    """Give each rounded vector one row of `out` for each of its slices."""
    top = float32(2 ** widths.sum() - 1)
    for r in range(len(rounded)):
        place = float32(1)
        for at in range(len(widths)):
            base = float32(2 ** widths[at])
            _digits(out[r * len(widths) + at], rounded[r], top, place, base)
            place *= base


@inline
def _place(value: Real, reciprocal: Real) -> Real:
    return min(max(value * reciprocal, float32(-1)), float32(1))


@kernel
def bend(values: np.ndarray, slopes: np.ndarray, curve: np.ndarray, limit: Real) -> None:
    """Take whole rows of sums v to gain v + offset + (1 - u^2) (bow + twist u), in place.

    Here u is v over the limit, from -1 to 1. `curve` has those four terms for each column. Unless
    `slopes` is empty, it is multiplied by the curve's slope.
    """
    gain, offset, bow, twist = curve[0], curve[1], curve[2], curve[3]
    columns, reciprocal, one = uint64(len(gain)), float32(1) / limit, float32(1)
    for row in range(len(values) // len(gain)):
        first = uint64(row) * columns
        for i in range(columns if len(slopes) else uint64(0)):
            u = _place(values[first + i], reciprocal)
            inner = twist[i] * (one - u * u) - float32(2) * u * (bow[i] + twist[i] * u)
            slopes[first + i] *= gain[i] + (inner * reciprocal if abs(u) < one else float32(0))
        for i in range(columns):
            value = values[first + i]
            u = _place(value, reciprocal)
            error = (one - u * u) * (bow[i] + twist[i] * u)
            values[first + i] = gain[i] * value + (offset[i] + error)
