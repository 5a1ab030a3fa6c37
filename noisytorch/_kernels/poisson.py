"""Poisson counts from standard normals. `noise.laws.counting.plain_counted` is the plain form."""

import numpy as np
from numpy import float32

from noisytorch._kernels.functions import exp
from noisytorch._kernels.jit import inline, kernel
from noisytorch._kernels.memory import peak, vector_at

BLOCK = 256  # A dim block sums as many terms as its largest count needs.


@inline
def _above(normal: np.float32) -> np.float32:
    """Return the chance of a larger normal: Eq. 26.2.17 of Abramowitz and Stegun."""
    t = float32(1) / (float32(1) + float32(0.2316419) * abs(normal))
    series = float32(1.781477937) + t * (float32(-1.821255978) + t * float32(1.330274429))
    series = t * (float32(0.319381530) + t * (float32(-0.356563782) + t * series))
    tail = series * float32(0.3989422804) * exp(float32(-0.5) * normal * normal)
    return tail if normal > 0 else float32(1) - tail


@inline
def _count_dim(
    counts: np.ndarray, means: np.ndarray, normals: np.ndarray, room: np.ndarray
) -> None:
    """Take terms off P(N > k) for as long as it exceeds the chance of a larger normal."""
    terms, margins, most = room[0, : len(means)], room[1, : len(means)], room[2, : len(means)]
    for i in range(len(means)):
        mean, normal = means[i], float32(normals[i])
        terms[i] = exp(-mean)
        series = mean * (float32(1) - mean * (float32(1 / 2) - mean * float32(1 / 6)))
        margins[i] = (series if mean < 0.03 else float32(1) - terms[i]) - _above(normal)
        high = max(normal, float32(0))  # Bernstein's bound stops a margin that rounding has left.
        most[i] = (mean + high * (np.sqrt(mean) + high / float32(3)) + float32(1)) * (mean > 0)
        counts[i] = 0
    for k in range(1, int(min(peak(most), 64)) + 1):
        number, share = float32(k), float32(1 / k)
        for i in range(len(means)):
            counts[i] += float32((margins[i] > 0) & (number <= most[i]))
            terms[i] = max(terms[i] * means[i] * share, float32(1e-25))  # Denormals are slow.
            margins[i] -= terms[i]


@kernel
def count_photons(
    start: int,
    stop: int,
    out: int,
    signal: int,
    normals: int,
    count: int,
    photons: float,
    bright: float,
    like: np.ndarray,
) -> None:
    """Work on blocks `start` to `stop` of the vectors at three addresses."""
    real = like.dtype.type
    scale, least = real(photons), real(bright)
    room = np.zeros((5, BLOCK), float32)
    for first in range(start * BLOCK, min(stop * BLOCK, count), BLOCK):
        span = slice(first, min(first + BLOCK, count))
        values = vector_at(signal, count, like.dtype)[span]
        draws = vector_at(normals, count, like.dtype)[span]
        results = vector_at(out, count, like.dtype)[span]
        means, counts = room[3, : len(values)], room[4, : len(values)]
        for i in range(len(values)):
            mean = abs(values[i]) * scale
            means[i] = mean if mean < least else 0
        if peak(means) > 0:
            _count_dim(counts, means, draws, room)
        for i in range(len(values)):
            mean, w = abs(values[i]) * scale, draws[i]
            root, square = np.sqrt(mean), w * w
            late = square * (real(7 / 810) + square * real(1 / 270)) - real(8 / 405)
            late = (late - root * w * (real(1 / 36) + square * real(1 / 72))) / mean
            found = np.floor(mean + (root * w + real(1 / 3) + square * real(1 / 6) + late))
            found = real(0) if found < 0 else found
            found = (real(counts[i]) if means[i] > 0 else real(0)) if mean < least else found
            results[i] = values[i] if w == 0 else np.copysign(found / scale, values[i])
