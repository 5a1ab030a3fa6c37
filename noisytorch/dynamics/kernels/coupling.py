"""The product J tanh(y), at a cost in proportion to the nonzero couplings.

A tile of state is a flat array indexed by `element * lanes + lane`. A wide tile holds 16 or 32
paths, one in each lane. A narrow tile holds one path, and its vectors run over elements.
"""

from typing import NamedTuple

import numpy as np

from noisytorch._kernels.jit import inline, kernel
from noisytorch._kernels.vector import LANES, load, store, zeros

WIDE_ROWS = 8
"""Rows in a block of a wide tile: enough independent sums to hide the latency of a multiply-add."""


class Blocks(NamedTuple):
    """A matrix cut into bands of rows. Each band lists only the columns that it uses."""

    starts: np.ndarray  # (bands + 1,) into `columns`
    columns: np.ndarray
    values: np.ndarray  # one value for each row of the band, for each entry of `columns`


@kernel
def compress(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a dense matrix as compressed sparse rows: (starts, columns, values)."""
    starts = np.zeros(len(matrix) + 1, np.int64)
    for i in range(len(matrix)):
        count = 0
        for j in range(len(matrix)):
            count += matrix[i, j] != 0
        starts[i + 1] = starts[i] + count
    columns, values = np.empty(starts[-1], np.int64), np.empty(starts[-1], matrix.dtype)
    k = 0
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            if matrix[i, j] != 0:
                columns[k], values[k] = j, matrix[i, j]
                k += 1
    return starts, columns, values


@kernel
def pack(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, height: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Turn compressed sparse rows into the fields of `Blocks`, with bands of `height` rows."""
    size = len(starts) - 1
    bands = np.zeros((size + height - 1) // height + 1, np.int64)
    used, places = np.empty(len(columns), np.uint32), np.empty(len(columns), np.int64)
    newest = np.zeros(size, np.int64)  # One past each column's latest place in `used`.
    count = 0
    for i in range(size):
        for k in range(starts[i], starts[i + 1]):
            if newest[columns[k]] <= bands[i // height]:
                used[count] = columns[k]
                count += 1
                newest[columns[k]] = count
            places[k] = (newest[columns[k]] - 1) * height + i % height
        bands[i // height + 1] = count
    packed = np.zeros(count * height, values.dtype)
    for k in range(len(values)):
        packed[places[k]] = values[k]
    return bands, used[:count], packed


@kernel
def pulls(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, outputs: np.ndarray
) -> np.ndarray:
    """The sum, sum of squares and largest of |J_ij| outputs_j over j != i: (3, elements)."""
    out = np.zeros((3, len(outputs)))
    for i in range(len(outputs)):
        total = squares = largest = 0.0
        for k in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            pull = abs(values[k]) * (columns[k] != i) * outputs[np.uint64(columns[k])]
            total, squares, largest = total + pull, squares + pull * pull, max(largest, pull)
        out[0, i], out[1, i], out[2, i] = total, squares, largest
    return out


@kernel
def loop_gain(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, gains: np.ndarray, power: int
) -> float:
    """Estimate the spectral radius of the matrix (J_ij gains_j)^power, with a zero diagonal.

    The power is 1 or 2. The result is 0 for a feed-forward network of up to 12 layers.
    """
    size = len(starts) - 1
    vector, image = np.empty(size), np.empty(size)
    for i in range(size):
        vector[i] = 0.5 + (i * 0.6180339887) % 1
    gain = 1.0
    for iteration in range(12):
        norm = 0.0
        for i in range(size):
            vector[i] *= gains[i] * gains[i] if power == 2 else gains[i]
        for i in range(size):
            total = 0.0
            for k in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                value = float(values[k]) * (columns[k] != i)
                total += (value * value if power == 2 else value) * vector[np.uint64(columns[k])]
            image[i] = total
            norm += total * total
        if norm == 0:
            return 0.0
        for i in range(size):
            vector[i] = image[i] / np.sqrt(norm)
        if iteration >= 6:
            gain *= norm ** (1 / 12)
    return gain


@inline
def multiply(
    out: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    tile: np.ndarray,
    lanes: int,
) -> None:
    """Write the product of `Blocks` and a tile into `out`, which is padded to whole bands."""
    for band in range(len(starts) - 1):
        entries = range(np.uint64(starts[band]), np.uint64(starts[band + 1]))
        if lanes == 1:
            a = b = c = d = zeros(out)
            for k in entries:  # Four sums in turn, so that none waits for the last.
                a, b, c, d = b, c, d, a + load(values, np.int64(k) * LANES) * tile[columns[k]]
            store(out, band * LANES, a + b + c + d)
            continue
        for lane in range(0, lanes, LANES):
            a = b = c = d = e = f = g = h = zeros(out)
            for k in entries:
                source = load(tile, np.int64(columns[k]) * lanes + lane)
                at = k * np.uint64(WIDE_ROWS)
                a = a + source * values[at]
                b = b + source * values[at + np.uint64(1)]
                c = c + source * values[at + np.uint64(2)]
                d = d + source * values[at + np.uint64(3)]
                e = e + source * values[at + np.uint64(4)]
                f = f + source * values[at + np.uint64(5)]
                g = g + source * values[at + np.uint64(6)]
                h = h + source * values[at + np.uint64(7)]
            row = band * WIDE_ROWS * lanes + lane
            store(out, row, a)
            store(out, row + lanes, b)
            store(out, row + 2 * lanes, c)
            store(out, row + 3 * lanes, d)
            store(out, row + 4 * lanes, e)
            store(out, row + 5 * lanes, f)
            store(out, row + 6 * lanes, g)
            store(out, row + 7 * lanes, h)
