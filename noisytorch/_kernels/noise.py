"""The fused pass of `Noise`, with its stages. `sources.site.response` has its plain torch form.

`levels` holds the stds of a neuron's additive and multiplicative noise, of its layer's offset and
gain, and of the pilots' multiplicative and additive noise; then one over the pilots' level, the
least gain that they report, the full scale, and the converter's step and origin.
"""

import numpy as np
from numpy import float32, uint64

from noisytorch._kernels.jit import Real, inline, kernel
from noisytorch._kernels.memory import vector_at
from noisytorch._kernels.random import fill_normals

BLOCK = 2048  # Elements that are worked on together, and stay in the first-level cache.
LEVELS = 11


@inline
def _row_terms(levels: np.ndarray, draws: np.ndarray, at: np.uint64) -> tuple[Real, Real, Real]:
    """Return the gain, the additive std and the offset from a row's four draws."""
    gain, offset = 1 + levels[3] * draws[at], levels[2] * draws[at + uint64(1)]
    if levels[6] == 0:
        return gain, levels[0], offset
    measured = gain * (1 + levels[4] * draws[at + uint64(2)])
    measured += (levels[5] * draws[at + uint64(3)] + offset) * levels[6]
    correction = 1 / max(measured, levels[7])
    return gain * correction, levels[0] * correction, offset * correction


@inline
def _clip(value: Real, limit: Real) -> Real:
    return limit if value > limit else -limit if value < -limit else value


@inline
def _respond(values: np.ndarray, draws: np.ndarray, row: range, terms: tuple[Real, ...]) -> None:
    gain, additive, offset, spread, limit = terms
    if spread == 0:
        for i in row:
            values[i] = _clip(values[i], limit) * gain + (additive * draws[i] + offset)
    elif additive == 0:
        for i in row:
            values[i] = _clip(values[i], limit) * (gain + spread * draws[i]) + offset
    else:
        ratio = spread / additive  # Squares of the levels themselves may underflow in SI units.
        for i in row:
            value = _clip(values[i], limit)
            std = additive * np.sqrt(float32(1) + (ratio * value) * (ratio * value))
            values[i] = value * gain + (std * draws[i] + offset)


@inline
def _pull_back(
    grad: np.ndarray, signal: np.ndarray, draws: np.ndarray, row: range, terms: tuple[Real, ...]
) -> None:
    gain, additive, _, spread, limit = terms
    if additive == 0 or spread == 0:
        for i in row:
            slope = gain + spread * draws[i]
            grad[i] = float32(0) if abs(signal[i]) > limit else grad[i] * slope
    else:
        ratio = spread / additive
        for i in row:
            z = ratio * signal[i]
            slope = gain + spread * draws[i] * z / np.sqrt(float32(1) + z * z)
            grad[i] = float32(0) if abs(signal[i]) > limit else grad[i] * slope


@kernel
def noise_span(
    out: np.ndarray,
    signal: np.ndarray,
    grad: np.ndarray,
    first: int,
    width: int,
    levels: np.ndarray,
    key: int,
) -> None:
    """Write the noisy `signal` into `out` or, if `grad` is not empty, the gradient for it.

    The vectors hold elements `first` onward of an array whose rows have `width` neurons, and
    `first` is a multiple of 4. Element e takes normal e of stream 0, and row r takes normals 4 r
    to 4 r + 3 of stream 1, so a result depends on neither blocks nor threads. In the forward
    pass, `out` may be `signal` itself.
    """
    real = out.dtype.type
    limit, step, origin = real(levels[8]), real(levels[9]), real(levels[10])
    backward = len(grad) > 0
    source = grad if backward else signal
    local = levels[1] != 0 or (levels[0] != 0 and not backward)
    shared = levels[2] != 0 or levels[3] != 0 or levels[6] != 0
    if not shared:  # Rows are then alike, and one long row vectorises best.
        width = first + len(out)
    size = min(BLOCK, (len(out) + 63) // 64 * 64)
    draws, row_draws = np.zeros(size, float32), np.zeros(4 * (size // width + 2), float32)
    for start in range(0, len(out), BLOCK):
        count = min(BLOCK, len(out) - start)
        values, signals, sources = out[start:], signal[start:], source[start:]
        if out.ctypes.data != source.ctypes.data:
            for i in range(count):
                values[i] = sources[i]
        first_row, column = divmod(first + start, width)
        rows = (column + count - 1) // width + 1
        if local:
            fill_normals(draws[: (count + 63) // 64 * 64], key, 0, first + start)
        if shared:
            fill_normals(row_draws[: 4 * rows], key, 1, 4 * first_row)
        for r in range(rows):
            # Unsigned indices, rather than slices, keep a narrow row cheap.
            left = r * width - column
            row = range(uint64(max(left, 0)), uint64(min(left + width, count)))
            gain, additive, offset = _row_terms(levels, row_draws, uint64(4 * r))
            terms = real(gain), real(additive), real(offset), real(gain * levels[1]), limit
            if backward:
                _pull_back(values, signals, draws, row, terms)
            else:
                _respond(values, draws, row, terms)
        if step != 0 and not backward:
            for i in range(count):
                values[i] = np.rint((_clip(values[i], limit) - origin) / step) * step + origin


@kernel
def noise_pass(
    start: int,
    stop: int,
    out: int,
    signal: int,
    grad: int,
    count: int,
    width: int,
    levels: int,
    key: int,
    like: np.ndarray,
) -> None:
    """Run `noise_span` on blocks `start` to `stop` of `count` elements of the dtype of `like`.

    `out`, `signal`, `grad` and `levels` are addresses, and `grad` is 0 in the forward pass.
    """
    a, b = start * BLOCK, min(stop * BLOCK, count)
    noise_span(
        vector_at(out, count, like.dtype)[a:b],
        vector_at(signal, count, like.dtype)[a:b],
        vector_at(grad, count if grad else 0, like.dtype)[a:b],
        a,
        width,
        vector_at(levels, LEVELS, np.float64),
        key,
    )


@kernel
def range_slope(
    grad: int, out: int, pulled: int, signal: int, count: int, like: np.ndarray
) -> float:
    """Return the sum of grad * out - pulled * signal, for the addresses of vectors like `like`.

    That is the gradient for the logarithm of k, of k site(signal / k).
    """
    grads, outs = vector_at(grad, count, like.dtype), vector_at(out, count, like.dtype)
    pulls, signals = vector_at(pulled, count, like.dtype), vector_at(signal, count, like.dtype)
    total = like.dtype.type(0)
    for i in range(count):
        total += grads[i] * outs[i] - pulls[i] * signals[i]
    return total
