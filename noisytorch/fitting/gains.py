"""Read each neuron's fixed gain and offset off its mean outputs."""

from typing import NamedTuple

import numpy as np

from noisytorch.fitting.terms import Array

_FEWEST_LEVELS = 3  # A line passes through any two.
_UNEXPLAINED = 0.1  # Of the variance between neurons, beyond twice what noise gives.
_CHANCE = 2e-3  # That noise alone is taken for a spread of the gains, or of the offsets.


class Gains(NamedTuple):
    """Those of each neuron, and their stds without the part that is the error of measuring."""

    gains: Array
    offsets: Array
    gain_std: float
    offset_std: float


def find_gains(mean: Array, error: Array, signal: Array) -> Gains | None:
    """Fit a line to each neuron, or return None if the neurons did not all get the same signal.

    `mean` is shaped (levels, neurons), and `error` is its variance at each level. `signal` is the
    mean of each level, counted from the dark level.
    """
    from scipy.special import chdtri

    levels, neurons = mean.shape
    if levels < _FEWEST_LEVELS or neurons < 2 or signal.var() <= 100 * error.mean() / neurons:
        return None
    design = np.stack([signal, np.ones(levels)], 1)
    inverse, apart = np.linalg.pinv(design), mean - mean.mean(1, keepdims=True)
    lines = inverse @ apart
    left = np.square(apart - design @ lines).mean() * levels / (levels - 2)
    if left > 2 * error.mean() + _UNEXPLAINED * np.square(apart).mean() or (lines[0] < -0.9).any():
        return None
    spread, of_noise = lines.var(1, ddof=1), inverse**2 @ error
    is_real = spread * (neurons - 1) > of_noise * chdtri(neurons - 1, _CHANCE)
    spreads = np.sqrt(np.where(is_real, spread - of_noise, 0))
    return Gains(1 + lines[0], lines[1], *spreads.tolist())
