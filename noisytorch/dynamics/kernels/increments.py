"""The noise of each step: its integral over the step, divided by sigma sqrt(step).

White noise makes that a standard normal. Coloured noise is integrated exactly, so a short
correlation time needs no short step.
"""

import math
from typing import NamedTuple

import numpy as np

from noisytorch._kernels.jit import inline, kernel
from noisytorch._kernels.random import fill_normals

ALIGNMENT = 4
"""A stretch of noise starts at a step that is a multiple of this."""


class Grid(NamedTuple):
    """Equal steps within each interval between two output times."""

    ends: np.ndarray  # (intervals,) steps taken by the end of each
    sizes: np.ndarray  # (intervals,) float64


class NoiseStream(NamedTuple):
    """All that fixes a run's noise."""

    key: int
    lanes: int  # paths in a tile; each tile has its own stream
    correlation_time: np.ndarray  # (elements,) float64
    colour: np.ndarray  # (paths, elements) unit-variance noise now, or (0, elements) if white


@inline
def interval_of(ends: np.ndarray, step: int) -> int:
    """Return the interval in which `step` lies."""
    low, high = 0, len(ends) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ends[middle] > step else (middle + 1, high)
    return low


@kernel
def draw(
    out: np.ndarray, source: NoiseStream, grid: Grid, tile: int, live: int, first: int, last: int
) -> None:
    """Fill `out` as (steps, elements, live paths), and move `source.colour` on to step `last`.

    `out` needs room for 63 more values than that.
    """
    size = len(source.correlation_time)
    count = ((last - first) * size * live + 63) // 64 * 64
    fill_normals(out[:count], source.key, 2 * tile, first * size * live)
    if len(source.colour) == 0:
        return
    fresh = np.empty(count, np.float32)
    fill_normals(fresh, source.key, 2 * tile + 1, first * size * live)
    colour = source.colour[tile * source.lanes :]
    for i in range(size):
        interval, step_size = interval_of(grid.ends, first), 0.0
        keep = renew = ends = bridge = 0.0
        for step in range(first, last):
            interval += step == grid.ends[interval]
            if grid.sizes[interval] != step_size:
                step_size = grid.sizes[interval]
                x = step_size / source.correlation_time[i]
                keep, renew = math.exp(-x), math.sqrt(-math.expm1(-2 * x))
                # Given its two ends, the integral of an Ornstein-Uhlenbeck process is Gaussian.
                ends = math.tanh(x / 2) / math.sqrt(2 * x)
                bridge = math.sqrt(abs(1 - 2 * math.tanh(x / 2) / x))
            for lane in range(live):
                at = np.uint64(((step - first) * size + i) * live + lane)
                before = colour[lane, i]
                colour[lane, i] = after = keep * before + renew * fresh[at]
                out[at] = ends * (before + after) + bridge * out[at]
