"""Find the ways in which measurements depart from the fitted noise model.

No real device follows a model exactly, so a departure counts only if it is both too large to be
chance and large enough to matter.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from noisytorch.fitting.spectra import Spectra
from noisytorch.fitting.terms import DARK, SHOT, SLOW, TIMES, Array, power, totals
from noisytorch.fitting.variances import in_time

_FALSE_ALARM = 1e-3
_SIGMAS = 5
_VARIANCE_TOLERANCE = 1.1
_CORRELATION_TOLERANCE = 0.1
_KURTOSIS_TOLERANCE = 0.5
# In steps. With less noise than this, rounding no longer adds a twelfth of a squared step.
_LEAST_DITHER = 0.5
_COARSE_SHARE = 0.25
_SIGNAL_BINS = 8
_MOST_PAIRS = 256
_FEWEST_TIMES = 10  # The record must be this many correlation times long, or it may be a trend.
_MEND = "remove the trend or the tone, record for longer or space the repeats out."


@dataclass(frozen=True, eq=False)
class Curve:
    """Measured and fitted variances against the signal, with one entry for each group of channels.

    `margin` is the variance by which they may differ because the signal is itself measured.
    """

    name: str
    level: Array
    signal: Array
    observed: Array
    expected: Array
    margin: Array
    freedom: Array


class Comparison:
    """Measurements beside a fit.

    Attributes:
        signal: The mean outputs less the dark level, (levels, neurons).
        kinds: The variance of each kind, white and slow together.
        power: What the fit expects in each band, (levels, channels, bands).
        expected: The variance that it expects, (levels, channels).
        freedom: The degrees of freedom of that variance, which memory lowers.
    """

    def __init__(self, spectra: Spectra, parameters: Array) -> None:
        self.variances, self.bands, self.parameters = spectra.variances, spectra.bands, parameters
        self.signal, self.kinds = self.variances.less_dark(parameters[DARK]), totals(parameters)
        self.power, counts = spectra.expected_power(parameters), self.bands.counts
        self.expected = np.average(self.power, -1, counts)
        power = self.power + self.variances.floor
        self.freedom = self.variances.share * (power @ counts) ** 2 / (power**2 @ counts)

    @functools.cached_property
    def filter(self) -> Array:
        """The spectrum that `whitened` divides by. A level's neurons share one."""
        own, spectrum = slice(0, self.variances.neurons), self.power + self.variances.floor
        spectrum[:, own] = spectrum[:, own].mean(1, keepdims=True)
        return spectrum

    @functools.cached_property
    def whitened(self) -> Array:
        """The channels over the repeats, without their memory, (repeats, levels, channels)."""
        spectrum = np.moveaxis(self.filter, -1, 0)
        return in_time(self.variances.transform / np.sqrt(spectrum).repeat(self.bands.counts, 0))

    def own(self, kinds: Array) -> Array:
        """Return the variance of each neuron's own noise, (levels, neurons)."""
        return kinds[0] + kinds[1] * self.signal**2 + kinds[SHOT] * abs(self.signal)

    def parts(self) -> Iterator[tuple[slice, Array]]:
        """Yield the neurons' own channels and then the layer's, with the weight of each."""
        variances = self.variances
        weights = (variances.observed > 10 * variances.floor) * variances.share
        for part in (slice(0, variances.neurons), slice(variances.neurons, None)):
            if weights[:, part].sum() > 0.5:
                yield part, weights[:, part]


def curves(fit: Comparison) -> list[Curve]:
    """Return the curves of the layer's mean and, given several neurons, of their differences."""
    variances, signal, expected = fit.variances, fit.signal, fit.expected
    neurons = variances.neurons
    level = np.broadcast_to(np.arange(variances.levels)[:, None], variances.observed.shape)
    error = _SIGMAS * np.sqrt(variances.level_error + variances.own_error)[:, None]
    margin = variances.floor + error * (fit.kinds[1] * (2 * abs(signal) + error) + fit.kinds[SHOT])

    def by_channel(values: Array) -> Array:
        axes = variances.observed.shape[1] - neurons
        return np.concatenate([values, values.mean(1, keepdims=True).repeat(axes, 1)], 1)

    signal, margin = by_channel(signal), by_channel(margin)
    bins = np.digitize(signal, np.linspace(signal.min(), signal.max(), _SIGNAL_BINS + 1)[1:-1])

    def pooled(name: str, channels: slice, divisor: int) -> Curve:
        keys = (level * _SIGNAL_BINS + bins)[:, channels].ravel()
        groups = np.unique(keys, return_inverse=True)[1]
        weights = fit.freedom[:, channels].ravel()
        freedom = np.bincount(groups, weights)
        kept = freedom > 1

        def mean(values: Array) -> Array:
            return np.bincount(groups, weights * values[:, channels].ravel())[kept] / freedom[kept]

        return Curve(
            name=name,
            level=mean(level).round().astype(int),
            signal=mean(signal),
            observed=mean(variances.observed) / divisor,
            expected=mean(expected) / divisor,
            margin=mean(margin) / divisor,
            freedom=freedom[kept],
        )

    result = [pooled("the mean over neurons", slice(neurons, neurons + 1), neurons)]
    if neurons > 1:
        own = slice(0, neurons) if neurons > 2 else slice(-1, None)
        result.append(pooled("a neuron's own noise", own, 1))
    return result


def wrong_laws(fit: Comparison, fitted: list[Curve]) -> list[str]:
    """Return one sentence for each way in which the fit's variance or memory is wrong."""
    found = [*map(_wrong_size, fitted), _drift(fit) or _memory(fit)]
    found += [check(fit) for check in (_coarse, _dead, _unequal_or_partly_shared)]
    return [sentence for sentence in found if sentence]


def _wrong_size(curve: Curve) -> str | None:
    from scipy.special import chdtr, chdtrc

    freedom, observed, expected = curve.freedom, curve.observed, curve.expected.clip(1e-200)
    too_loud = chdtrc(freedom, freedom * observed / (expected + curve.margin) / _VARIANCE_TOLERANCE)
    too_quiet = chdtr(freedom, freedom * (observed + curve.margin) / expected * _VARIANCE_TOLERANCE)
    chance = np.minimum(too_loud, too_quiet)
    worst = chance.argmin()
    if chance[worst] * len(chance) > _FALSE_ALARM:
        return None
    ratio = (observed[worst] / expected[worst]) ** 0.5
    return (
        f"At level {curve.level[worst]}, the std of {curve.name} is {ratio:.3g} times the fitted "
        "one. The noise depends on the signal in another way, as with clipping or a wrong or "
        "missing `dark`; fit a narrower range of levels."
    )


def _drift(fit: Comparison) -> str | None:
    """Find a slow term that matters, and that the record is too short to tell from a trend."""
    times = np.exp(fit.parameters[TIMES])
    drifting = fit.parameters[SLOW] * (times * _FEWEST_TIMES > fit.variances.repeats)
    variance = fit.variances.design(fit.parameters[DARK])[..., : len(SLOW)] @ drifting
    shares = variance / (fit.expected + fit.variances.floor)
    if all(
        np.average(shares[:, part], weights=w) <= _CORRELATION_TOLERANCE for part, w in fit.parts()
    ):
        return None
    return (
        f"Successive repeats stay alike for over a tenth of the record. The device drifts; {_MEND}"
    )


def _memory(fit: Comparison) -> str | None:
    """Compare the measured autocorrelation with the fit's, at lags up to a tenth of the record."""
    variances, repeats = fit.variances, fit.variances.repeats
    slow = [power(time, repeats) for time in np.exp(fit.parameters[TIMES])]
    design = variances.design(fit.parameters[DARK])[..., : len(SLOW)] * fit.parameters[SLOW]
    for part, weights in fit.parts():
        total = fit.expected[:, part] + variances.floor
        scale = weights / weights.sum() / (variances.observed[:, part] + variances.floor)
        measured = np.einsum("flc,flc,lc->f", *2 * [variances.transform[..., part]], scale)
        shares = np.einsum("lck,lc->k", design[:, part], weights / weights.sum() / total)
        fitted = shares @ slow
        fitted += 1 - fitted.mean()  # The rest is white.
        gaps = np.fft.irfft(np.r_[0, measured - fitted, 0])[1 : repeats // _FEWEST_TIMES + 1]
        error = math.sqrt(2 * np.mean(fitted**2) / (repeats * weights.sum()))
        if (gap := abs(gaps).max()) > _CORRELATION_TOLERANCE + _SIGMAS * error:
            return (
                f"Successive repeats have a correlation that is {gap:.2f} off the fitted one, at a "
                f"lag of {abs(gaps).argmax() + 1}. The device rings, hums or drifts; {_MEND}"
            )
    return None


def heavy_tails(fit: Comparison) -> list[str]:
    """Return a sentence if the noise is far from normal, which leaves its variance right."""
    variances, white = fit.variances, fit.whitened**2
    kurtoses = np.square(white).mean(0) / np.square(white.mean(0)).clip(1e-200)
    # Neither a count of few photons is quite normal, nor noise that a shared gain scales.
    light = abs(fit.signal).mean(1, keepdims=True)
    of_counts = fit.kinds[SHOT] ** 3 * light / fit.filter[..., -1] ** 2
    allowed = 3 + 12 * fit.kinds[3] + _KURTOSIS_TOLERANCE + of_counts
    for part, weights in fit.parts():
        kurtosis, most = (np.average(x[:, part], weights=weights) for x in (kurtoses, allowed))
        if kurtosis > most + _SIGMAS * (24 / (variances.repeats * weights.sum())) ** 0.5:
            return [
                f"The noise has a kurtosis of {kurtosis:.1f}, where a normal has 3. Look for "
                "outliers, bursts or a converter whose steps are larger than the noise."
            ]
    return []


def _coarse(fit: Comparison) -> str | None:
    coarse = fit.own(fit.kinds) + fit.variances.floor < (_LEAST_DITHER * fit.variances.steps) ** 2
    levels = np.flatnonzero(coarse.mean(1) > _COARSE_SHARE)
    if not len(levels):
        return None
    return (
        f"At level {levels[0]}, the readings are rounded to steps of over twice a neuron's own "
        "noise, too coarse to tell rounding from noise. Measure with finer steps."
    )


def _dead(fit: Comparison) -> str | None:
    dead = np.flatnonzero(~fit.variances.total.any(0))
    if not len(dead) or fit.kinds[0] + fit.kinds[2] <= fit.variances.floor:
        return None
    return (
        f"{len(dead)} of the neurons never vary, the first being neuron {dead[0]}. "
        "Drop dead or saturated neurons."
    )


def _unequal_or_partly_shared(fit: Comparison) -> str | None:
    """Test that the neurons' own noise, scaled to the fit, points in no preferred direction."""
    variances, neurons = fit.variances, fit.variances.neurons
    pairs = min(variances.repeats // 2, _MOST_PAIRS)
    passed = fit.bands.counts / fit.filter[:, 0] / (variances.repeats - 1)
    kinds, gain = (fit.bands.spectra(fit.parameters) @ passed.T)[..., None], passed.sum(1)
    own = fit.own(kinds) + gain[:, None] * variances.steps**2 / 12
    signal_error = 100 * kinds[1, :, 0] * (variances.level_error + variances.own_error)
    resolved = np.maximum(gain * variances.floor, signal_error)
    levels = np.flatnonzero(own.mean(1) > resolved)
    if neurons < 4 or not len(levels):
        return None
    alignments = []
    for level in levels:
        scale = (own[level] + resolved[level] / 10) ** -0.5
        # Differences of disjoint pairs are independent, as residuals about one mean are not.
        residuals = fit.whitened[: 2 * pairs, level, :neurons]
        white = (residuals[::2] - residuals[1::2]) * scale * variances.share[level, :neurons] ** 0.5
        axes = np.linalg.qr(np.stack([scale, scale * variances.mean[level]], 1)).Q
        white -= white @ axes @ axes.T
        white /= np.linalg.norm(white, axis=1, keepdims=True).clip(1e-200)
        cosines = (white @ white.T)[np.triu_indices(pairs, 1)]
        alignments.append((neurons - 2) * np.mean(cosines**2))
    alignment = np.mean(alignments)
    error = 2 / (pairs * (pairs - 1) * len(levels)) ** 0.5
    if alignment <= _VARIANCE_TOLERANCE + _SIGMAS * error:
        return None
    return (
        f"The neurons' own noise acts like that of {1 / alignment:.0%} as many equal, independent "
        "neurons. Some are louder than the rest, or share noise with only some others; fit each "
        "such group alone."
    )
