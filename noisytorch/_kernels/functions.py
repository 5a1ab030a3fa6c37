"""float32 functions as polynomials, since a call to libm would stop a loop vectorising."""

import math

import numpy as np
from numpy import float32, int32

from noisytorch._kernels.jit import Real, inline


@inline
def split_log(value: Real) -> tuple[np.int32, np.float32]:
    """Return the whole number e and ln m, where a positive value is 2^e m and m is near 1."""
    bits = float32(value).view(int32)
    # With m in [sqrt(1/2), sqrt(2)), ln m = 2 atanh(z).
    exponent = int32(int32(bits - int32(0x3F3504F3)) >> int32(23))
    m = int32(bits - int32(exponent << int32(23))).view(float32)
    z = (m - float32(1)) / (m + float32(1))
    w = z * z
    series = float32(1) + w * (float32(1 / 3) + w * (float32(1 / 5) + w * float32(1 / 7)))
    return exponent, float32(2) * z * series


@inline
def log(value: Real) -> Real:
    """Return the natural logarithm of a positive value."""
    exponent, rest = split_log(value)
    return float32(exponent) * float32(math.log(2)) + rest


@inline
def exp(value: Real) -> Real:
    """Return e to a power, which is first brought between -80 and 80."""
    value = min(max(value, float32(-80)), float32(80))
    whole = np.rint(value * float32(1 / math.log(2)))
    x = value - whole * float32(math.log(2))
    series = float32(1 / 24) + x * (float32(1 / 120) + x * float32(1 / 720))
    series = float32(1) + x * (
        float32(1) + x * (float32(1 / 2) + x * (float32(1 / 6) + x * series))
    )
    return series * int32(int32(int32(whole) + int32(127)) << int32(23)).view(float32)
