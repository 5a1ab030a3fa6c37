"""The terms of a fit, and the power that they put into each band of frequencies.

Each kind of `Noise` has a *white* term, and a *slow* one with a correlation time of its own. Shot
noise is white. A fit's parameters are one vector: the variances of the white terms, those of the
slow terms, the logarithms of their times, and the dark level.

A frequency is a coefficient of the cosine transform over the repeats. These are nearly independent
whatever the memory, and leaving out the first one takes the mean away exactly.
"""

import functools
import math

import numpy as np

from noisytorch.noise.laws.gaussian import KINDS

Array = np.ndarray

NAMES = (*KINDS, "shot")
WHITE, SLOW, TIMES = range(5), range(5, 9), range(9, 13)
SHOT, DARK, SIZE = 4, 13, 14
# The terms of each kind, and those that grow with the signal.
OF_KIND = (*zip(WHITE, SLOW, strict=False), (SHOT,))
GAINS = (*OF_KIND[1], *OF_KIND[3])
SHORTEST = 0.4  # In repeats. A slow term with a shorter time would pass for a white one.
_WIDTH = 1.5  # The ratio of the frequencies at the two ends of a band.


def time_of(slow: int) -> int:
    """Return the place of a slow term's time among the parameters."""
    return TIMES[SLOW.index(slow)]


def totals(parameters: Array) -> Array:
    """Return the variance of each kind, white and slow together."""
    return parameters[WHITE] + np.append(parameters[SLOW], 0)


def power(time: float, repeats: int) -> Array:
    """Return the variance of each frequency, for the autocorrelation exp(-lag / time).

    It is the process's spectrum, less what the two ends of the record cut off.
    """
    number = np.arange(1, repeats)
    keep, cosine = math.exp(-1 / time), np.cos(np.pi * number / repeats)
    filtered = (1 - keep) ** 2 + 2 * keep * (1 - cosine)
    ends = (1 + cosine) * (1 - (-1.0) ** number * keep**repeats) * (1 - keep) ** 2
    return (1 - keep**2) / filtered - 2 * keep / repeats * ends / filtered**2


class Bands:
    """Runs of neighbouring frequencies. White noise needs only one, and memory needs many.

    Attributes:
        starts: The first frequency of each band.
        counts: The number of its frequencies.
        log_times: A grid of logarithms of correlation times, up to the record's length.
    """

    def __init__(self, repeats: int, has_memory: bool) -> None:
        from scipy.interpolate import CubicSpline

        count = math.ceil(math.log(repeats, _WIDTH)) if has_memory else 1
        self.repeats, self.has_memory = repeats, has_memory
        self.starts = np.unique(np.geomspace(1, repeats, count + 1)[:-1].astype(int)) - 1
        self.counts = np.diff(self.starts, append=repeats - 1)
        self.log_times = np.linspace(math.log(SHORTEST), math.log(repeats), 2 * count)
        if has_memory:
            grid = np.append(math.log(SHORTEST / 2), self.log_times)
            table = [self.means(power(math.exp(time), repeats)) for time in grid]
            self._log_power = CubicSpline(grid, np.log(table))

    def means(self, values: Array) -> Array:
        """Map (frequencies, ...) to the mean of each band, (..., bands)."""
        return np.moveaxis(np.add.reduceat(values, self.starts), 0, -1) / self.counts

    def slow(self, log_times: Array) -> Array:
        """Return the power of slow terms with a variance of 1, (..., bands)."""
        return np.exp(self._log_power(log_times))

    def spectra(self, parameters: Array) -> Array:
        """Map parameters (..., SIZE) to the power of each kind, (..., kinds, bands).

        The layer's gain multiplies each neuron's own, and their product is one more noise of the
        neuron's own. It forgets as fast as both together.
        """
        white = parameters[..., : len(WHITE), None]
        found = white.repeat(len(self.counts), -1)
        found[..., 1, :] *= 1 + white[..., 3, :]
        if self.has_memory:
            slow, times = parameters[..., SLOW, None], parameters[..., TIMES]
            of_product = -np.logaddexp(-times[..., 1:2], -times[..., 3:4])
            shapes = self.slow(np.concatenate([times, of_product], -1))
            found[..., : len(SLOW), :] += slow * shapes[..., :-1, :]
            found[..., 1, :] += white[..., 1, :] * slow[..., 3, :]
            found[..., 1, :] += slow[..., 1, :] * white[..., 3, :]
            found[..., 1, :] += slow[..., 1, :] * slow[..., 3, :] * shapes[..., -1, :]
        return found


bands_of = functools.lru_cache(maxsize=8)(Bands)
