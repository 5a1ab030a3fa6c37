"""The digital side path of a read of tiles. Its plain form is in `devices.tiles.mapping`.

Vectors lie one after another in a flat array. `amounts` is shaped (vectors, groups, rank).
"""

import numpy as np
from numpy import float32, uint64

from noisytorch._kernels.jit import Real, inline, kernel


@inline
def _dot(first: np.ndarray, at: int, second: np.ndarray, start: int, count: int) -> Real:
    total = float32(0)
    for i in range(uint64(count)):
        total += first[uint64(at) + i] * second[uint64(start) + i]
    return total


@inline
def _add_multiple(
    out: np.ndarray, at: int, values: np.ndarray, start: int, count: int, factor: Real
) -> None:
    for i in range(uint64(count)):
        out[uint64(at) + i] += factor * values[uint64(start) + i]


@kernel
def take_out(
    out: np.ndarray,
    amounts: np.ndarray,
    signal: np.ndarray,
    centre: np.ndarray,
    factor: np.ndarray,
    directions: np.ndarray,
) -> None:
    """Balance the vectors, note their amounts of the directions, and write what remains."""
    (count, groups, rank), length = amounts.shape, len(centre)
    inputs = length // groups
    for r in range(count):
        first = uint64(r * length)
        for i in range(uint64(length)):
            out[first + i] = (signal[first + i] - centre[i]) * factor[i]
        for group in range(groups):
            at, start = r * length + group * inputs, group * rank * inputs
            for k in range(rank):
                amounts[r, group, k] = _dot(out, at, directions, start + k * inputs, inputs)
            for k in range(rank):
                _add_multiple(
                    out, at, directions, start + k * inputs, inputs, -amounts[r, group, k]
                )


@kernel
def add_products(
    out: np.ndarray, amounts: np.ndarray, group: int, weights: np.ndarray, outputs: int, used: int
) -> None:
    """Add a group's side path to `used` of each vector's outputs. `weights` starts with theirs."""
    count, groups, rank = amounts.shape
    for r in range(count):
        for k in range(rank):
            _add_multiple(
                out, r * groups * outputs, weights, k * outputs, used, amounts[r, group, k]
            )
