"""Standard normals from a counter, so that any stretch of a stream can be made, and made again.

The bits are Philox4x32-7, which passes BigCrush (Salmon et al., "Parallel random numbers: as easy
as 1, 2, 3"). Box-Muller uses polynomials, since a call to libm would stop the loop vectorising.
"""

import math

import numpy as np
from numpy import float32, int32, uint32, uint64

from noisytorch._kernels.functions import split_log
from noisytorch._kernels.jit import Real, inline, kernel
from noisytorch._kernels.memory import vector_at


@inline
def philox(counter: int, stream: int, key: int) -> tuple[np.uint64, np.uint64]:
    """Return four 32-bit words, packed in two integers, for three 64-bit integers."""
    # Each word sits in the low half of 64 bits, which spares the vector unit any repacking.
    half, low = uint64(32), uint64(0xFFFFFFFF)
    a, b, c, d = uint64(counter), uint64(counter) >> half, uint64(stream), uint64(stream) >> half
    low_key, high_key = uint64(key), uint64(key) >> half
    for _ in range(7):
        p, q = (a & low) * uint64(0xD2511F53), (c & low) * uint64(0xCD9E8D57)
        a, b, c, d = (q >> half) ^ b ^ low_key, q, (p >> half) ^ d ^ high_key, p
        low_key, high_key = low_key + uint64(0x9E3779B9), high_key + uint64(0xBB67AE85)
    return (a & low) | (b << half), (c & low) | (d << half)


@inline
def _radius(word: np.uint32) -> Real:
    """Return sqrt(-2 ln u) for the uniform u = (word + 1/2) / 2^32. The largest is 6.76."""
    exponent, rest = split_log(float32(word) + float32(0.5))
    square = float32(int32(32 - exponent)) * float32(2 * math.log(2)) - float32(2) * rest
    return np.sqrt(max(abs(square), float32(1e-20)))  # A draw of 0 would stand for no noise.


@inline
def box_muller(first: np.uint32, second: np.uint32) -> tuple[Real, Real]:
    """Return two independent float32 normals for two 32-bit words."""
    # The upper bits give an angle in a half turn, and the lowest bit picks the half.
    x = float32(int32(second)) * float32(math.pi / 2**32)
    w = x * x
    sine = float32(1 / 362880) - w * float32(1 / 39916800)
    sine = float32(1 / 120) - w * (float32(1 / 5040) - w * sine)
    sine = x * (float32(1) - w * (float32(1 / 6) - w * sine))
    cosine = float32(1 / 720) - w * (float32(1 / 40320) - w * float32(1 / 3628800))
    cosine = float32(1) - w * (float32(1 / 2) - w * (float32(1 / 24) - w * cosine))
    radius = _radius(first)
    radius = -radius if second & uint32(1) else radius
    return radius * cosine, radius * sine


@kernel
def fill_normals(out: np.ndarray, key: int, stream: int, first: int) -> None:
    """Write normals number `first`, `first + 1`, ... of one stream into `out`.

    `out` is a contiguous float32 vector. Its length and `first` are multiples of 4; lengths
    that are multiples of 64 run fastest. `key` and `stream` are any int64 values, and each pair
    of them gives an independent sequence.
    """
    # Two short loops overlap their iterations better than one long one.
    bits, start = out.view(uint64), first // 4
    for i in range(len(out) // 4):
        bits[2 * i], bits[2 * i + 1] = philox(start + i, stream, key)
    for i in range(len(out) // 2):
        words = float32(out[2 * i]).view(uint32), float32(out[2 * i + 1]).view(uint32)
        out[2 * i], out[2 * i + 1] = box_muller(words[0], words[1])


@kernel
def fill_span(start: int, stop: int, address: int, count: int, key: int, stream: int) -> None:
    """Fill groups `start` to `stop` of four normals each, in a vector of `count` at `address`."""
    out, whole = vector_at(address, count, float32), min(stop, count // 4)
    fill_normals(out[4 * start : 4 * whole], key, stream, 4 * start)
    if whole < stop:
        last = np.empty(4, float32)
        fill_normals(last, key, stream, 4 * whole)
        for i in range(count - 4 * whole):
            out[4 * whole + i] = last[i]


@kernel
def remember(
    start: int,
    stop: int,
    out: int,
    white: int,
    steps: int,
    inner: int,
    factors: tuple[float, float, float],
) -> None:
    """Add a share of x[t] = keep x[t - 1] + spread white[t] to lines shaped (steps, inner)."""
    values = vector_at(out, (stop, steps, inner), float32)
    draws, state = vector_at(white, (stop, steps, inner), float32), np.zeros(inner, float32)
    keep, later, share = factors
    for line in range(start, stop):
        for t in range(steps):
            loss, spread = float32(1 - keep if t else 1), float32(share * (later if t else 1))
            total, new = values[line, t], draws[line, t]
            for i in range(inner):
                state[i] = (state[i] - loss * state[i]) + spread * new[i]
                total[i] += state[i]
