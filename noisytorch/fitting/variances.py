"""Reduce repeated measurements to variances that are linear in those of the kinds of noise.

At one level, with mean outputs m, Eq. 4 of Semenova et al. and shot noise have the covariance

    diag(a + u m^2 + s |m|) + c 1 1' + g m m'

where (a, u, c, g, s) are the variances of the kinds in the order of `NAMES`. Correlated noise lies
in the plane of 1 and m. So each level is split into *channels*: what each neuron has outside that
plane, then the plane's two axes. The same holds at each frequency.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from noisytorch.fitting.terms import Array

# The chance that noise alone is taken for a real difference between means, or for memory.
_SIGNIFICANCE = 1e-4
_BLOCKS = 20  # Of repeats, which a jackknife leaves out in turn.


class Variances:
    """The channels of samples shaped (repeats, levels, neurons).

    `steps`, (levels, neurons), are those to which the samples were rounded. `corrected` says that
    offsets estimated from these same samples have been subtracted. A dark level of 1 adds
    `dark_pattern` to the neurons' means.

    Attributes:
        mean: The mean over repeats, (levels, neurons).
        total: The variance over repeats, (levels, neurons).
        level_error: The variance of each level's mean over repeats and neurons, (levels,).
        own_error: The variance of a neuron's mean about that of its level, (levels,).
        signal: The mean outputs, (levels, neurons), cleared of differences that are only noise.
        transform: The channels at each frequency, (repeats - 1, levels, channels). The first
            `neurons` channels are the neurons' own.
        observed: Their variances, (levels, channels).
        share: The degrees of freedom that one frequency gives to each of those.
        rounding: What rounding adds to them, by Sheppard's correction.
        floor: Added to both observed and expected variances before they are compared. Without it
            a silent channel, such as a zero level with no additive noise, has infinite weight.
        blocks: The first repeat of each block of the jackknife, and `block_sizes` their lengths.
    """

    def __init__(
        self, samples: Array, steps: Array, corrected: bool = False, dark_pattern: Array | float = 1
    ) -> None:
        from scipy.fft import dct

        self.steps, self._dark_pattern, self.corrected = steps, dark_pattern, corrected
        self.repeats, self.levels, self.neurons = samples.shape
        # Subtracting one repeat first leaves a constant output with residuals of exactly zero.
        residuals = samples - samples[0]
        shift = residuals.mean(0)
        residuals -= shift
        self.mean = samples[0] + shift
        self.total = _mean_square(residuals) * self.repeats / (self.repeats - 1)
        self.blocks = np.unique(np.arange(_BLOCKS) * self.repeats // _BLOCKS)
        self.block_sizes = np.diff(self.blocks, append=self.repeats)
        self._block_sums = np.add.reduceat(residuals, self.blocks)

        transform = dct(residuals, axis=0, norm="ortho", overwrite_x=True)[1:]
        common = transform.mean(2, keepdims=True)
        self.level_error = _error_of_mean(common, 1)
        self.own_error = _error_of_mean(transform - common, max(self.neurons - 1, 1))
        self._denoise = _denoiser(self)
        self.signal = self._denoise(self.mean)

        self._axes = np.linalg.qr(np.stack([np.ones_like(self.mean), self.mean], -1)).Q
        self._leverage = (self._axes**2).sum(-1)
        self._share = np.maximum(1 - self._leverage, 1e-9)
        self.transform = self._channels(transform)
        self.observed = _mean_square(self.transform)
        self.share = np.ones_like(self.observed)
        self.share[:, : self.neurons] = self._share
        self.rounding = self._independent(steps**2 / 12)

        own = (self.observed * self.share)[:, : self.neurons].mean()
        self.floor = max(1e-3 * own, 1e-6 * self.total.mean(), 1e-28)

    def less_dark(self, dark: float) -> Array:
        """Return `signal` with a dark level taken out."""
        return self.signal - dark * self._dark_pattern

    def design(self, dark: float, signal: Array | None = None) -> Array:
        """Return the variance that each kind gives to each channel, (levels, channels, kinds).

        Shot noise does not follow the dark level, since that would only mimic additive noise.
        """
        light = self.signal if signal is None else signal
        signal, ones = light - dark * self._dark_pattern, np.ones_like(light)
        additive, multiplicative, shot = self._independent(np.stack([ones, signal**2, abs(light)]))
        shared = self._channels(np.stack([ones, signal])) ** 2
        return np.stack([additive, multiplicative, *shared, shot], -1)

    def signals_without_blocks(self) -> Iterator[Array]:
        """Yield `signal` as it would be without each block of repeats in turn."""
        for total, size in zip(self._block_sums, self.block_sizes, strict=True):
            yield self._denoise(self.mean - total / (self.repeats - size))

    def _channels(self, values: Array) -> Array:
        """Map (count, levels, neurons) to (count, levels, channels)."""
        by_level = values.swapaxes(0, 1)
        along = by_level @ self._axes
        own = (by_level - along @ self._axes.mT) / np.sqrt(self._share)[:, None]
        return np.concatenate([own, along], -1).swapaxes(0, 1)

    def _independent(self, variances: Array) -> Array:
        """Return the channels' variances, for independent neurons with these variances."""
        along = self._axes.mT @ (variances[..., None] * self._axes)
        own = variances * (1 - 2 * self._leverage) + (self._axes @ along * self._axes).sum(-1)
        return np.concatenate([own.clip(0) / self._share, along.diagonal(0, -2, -1)], -1)


def in_time(transform: Array) -> Array:
    """Return the series of repeats, with a mean of zero, that has these frequencies."""
    from scipy.fft import idct

    return idct(np.concatenate([0 * transform[:1], transform]), axis=0, norm="ortho")


def _mean_square(values: Array) -> Array:
    return np.einsum("rlc,rlc->lc", values, values) / len(values)


def _error_of_mean(transform: Array, series: int) -> Array:
    """Return the variance of a mean over repeats at each level, from so many independent series.

    It is the power at a frequency of zero, which the lowest ones show if the noise has memory.
    """
    from scipy.special import chdtri

    lowest = max(3, round(math.sqrt(len(transform)) / 3))
    slow, whole = (_mean_square(part).mean(1) for part in (transform[:lowest], transform))
    has_memory = slow * lowest * series > whole * chdtri(lowest * series, _SIGNIFICANCE)
    return np.where(has_memory, slow, whole) / (len(transform) + 1)


def _denoiser(variances: Variances) -> Callable[[Array], Array]:
    """Return a map that removes from mean outputs the differences that noise alone explains.

    Left in, they would pass for distinct signals with equal noise, and so for proof that the
    noise is additive. A level that may be dark counts as dark, or it would carry shot noise.
    """
    from scipy.special import fdtri

    repeats, levels, neurons = variances.repeats, variances.levels, variances.neurons
    mean, level_error, error = variances.mean, variances.level_error, variances.own_error

    def is_real(spread: Array, error: Array, count: int) -> Array:
        critical = fdtri(count, count * (repeats - 1), 1 - _SIGNIFICANCE) if count else np.inf
        return spread / critical > error

    level = mean.mean(1)
    has_signal = is_real((level**2).mean(), level_error.mean(), levels)
    is_lit = is_real(level**2, level_error, 1)
    levels_differ = is_real(
        abs(level).var() * levels, level_error.mean() * (levels - 1), levels - 1
    )
    if variances.corrected:
        # An estimated offset carries the error of every level into each of them.
        error = np.maximum(error, error.mean())
    spread = mean.var(1)
    neurons_differ = is_real(spread, error, neurons - 1)
    real_share = 1 - np.divide(error, spread, out=np.ones(levels), where=neurons_differ)

    def denoise(values: Array) -> Array:
        centre = values.mean(1, keepdims=True)
        differences = real_share[:, None] * (values - centre)
        if levels_differ:
            return centre * is_lit[:, None] + differences
        return np.sign(centre) * abs(centre).mean() * has_signal + differences

    return denoise
