"""Fit parameters to `Spectra`, with profile-likelihood intervals.

Each observed power is taken as a scaled chi-square, which is Whittle's likelihood. A profile
interval is skewed as a variance is, stops at zero, and spans the whole range that two confounded
kinds can share. It is for a *sum*: one parameter, or the two terms of one kind together.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from noisytorch.fitting.spectra import Spectra
from noisytorch.fitting.terms import DARK, SIZE, SLOW, TIMES, WHITE, Array, time_of

Sum = tuple[int, ...]
# In deviance: the loss up to which a second minimum may matter to an interval.
_RIVAL = 12


class Likelihood:
    """The best values of the `free` parameters, and how well they are known.

    The others stay as in `start`. The dark level is free within `dark_limits`, if those differ.

    Attributes:
        best: All parameters. No variance is negative.
        deviance: Twice the negative log-likelihood at `best`, less that of a perfect fit.
    """

    def __init__(
        self, spectra: Spectra, start: Array, free: Iterable[int], dark_limits: Sequence[float]
    ) -> None:
        self.spectra, self.variances, self.dark_limits = spectra, spectra.variances, dark_limits
        self._low, self._high = np.zeros(SIZE), np.full(SIZE, math.inf)
        self._low[TIMES], self._high[TIMES] = spectra.bands.log_times[[0, -1]]
        self._low[DARK], self._high[DARK] = dark_limits
        self._span = float(np.ptp(self.variances.signal))
        # Damping leaves a time or the dark level where it is if the data say nothing about it.
        self._damping = np.zeros(SIZE)
        self._damping[TIMES], self._damping[DARK] = 0.3, 0.01 / (self._span or 1) ** 2
        self.free = sorted({*free, DARK} if dark_limits[0] < dark_limits[1] else free)
        self.best, self.deviance = self.minimise(start, {})

    def minimise(self, start: Array, fixed: Mapping[Sum, float]) -> tuple[Array, float]:
        """Return the parameters with the least deviance while some sums are fixed, and that."""
        current, tied = start.copy(), None
        held: set[int] = set()
        for members, value in fixed.items():
            total = current[list(members)].sum()
            shares = current[list(members)] / total if total else np.eye(len(members))[0]
            current[list(members)] = value * shares
            if len(members) > 1 and value:
                tied = members
            else:
                held.update(members)
        free = [index for index in self.free if index not in held]
        deviance, expected = self._deviance(current)
        for _ in range(100 if free else 0):
            trial = self._step(current, expected, free, tied)
            for _ in range(12):
                new = self._deviance(trial)
                if (gain := deviance - new[0]) > -1e-6:
                    current, (deviance, expected) = trial, new
                    break
                trial = (trial + current) / 2
            if gain < 1e-2:
                break
        return current, deviance

    def rise(self, fixed: Mapping[Sum, float]) -> float:
        """Return by how much the deviance rises when some sums are fixed."""
        if all(self.best[list(members)].sum() == value for members, value in fixed.items()):
            return 0.0
        least = min(self.minimise(start, fixed)[1] for start in (self.best, *self._rivals))
        return max(0.0, least - self.deviance)

    @functools.cached_property
    def _rivals(self) -> list[Array]:
        """A distant dark level can fit about as well as a near one, with worse ones in between."""
        limits = self.dark_limits if DARK in self.free else ()
        ends = (self.minimise(self.best, {(DARK,): limit}) for limit in limits)
        return [end for end, deviance in ends if deviance < self.deviance + _RIVAL]

    def interval(self, members: Sum, threshold: float) -> tuple[float, float]:
        """Return the range of a sum over which the deviance rises by `threshold`."""
        first, best = members[0], self.best[list(members)].sum()
        low, high = self._low[first], self._high[first]
        step = self._span if first == DARK else math.sqrt(threshold * self.variance(members))
        if not step:  # It changes nothing in these data.
            return low, high
        # The deviance grows only as a logarithm far above the best value.
        moves = 1.2 * step * 3.0 ** np.arange(40)
        ends = ((best + sign * moves).clip(low, high) for sign in (-1, 1))
        below, above = (self._end(members, threshold, [best, *trials], step) for trials in ends)
        return low if below is None else below, high if above is None else above

    def _end(
        self, members: Sum, threshold: float, trials: list[float], step: float
    ) -> float | None:
        """Search outwards along `trials` for a rise of `threshold`."""
        from scipy.optimize import brentq

        @functools.cache
        def excess(value: float) -> float:
            return math.sqrt(self.rise({members: value})) - math.sqrt(threshold)

        for inner, outer in itertools.pairwise(trials):
            if excess(outer) > 0:
                return brentq(excess, inner, outer, xtol=2e-2 * min(step, abs(outer - inner)))
        return None

    def weights(self, expected: Array) -> Array:
        """Return the inverse variance of each observed power."""
        return self.spectra.freedom / (2 * (expected + self.variances.floor) ** 2)

    @functools.cached_property
    def _linear(self) -> tuple[Array, Array]:
        """The covariance of all but the dark level, and the map from residuals to their errors."""
        free = self._moving(self.best, [index for index in self.free if index != DARK])
        slopes = np.zeros((SIZE, len(self.spectra.observed)))
        slopes[free] = self.spectra.slopes(self.best, free)
        weighted = slopes * self.weights(self.spectra.expected(self.best))
        scale, correlation = normalised(weighted @ slopes.T)
        covariance = np.linalg.pinv(correlation, 1e-7, hermitian=True) / np.outer(scale, scale)
        covariance *= np.outer(slopes.any(1), slopes.any(1))
        return covariance, covariance @ weighted

    def variance(self, members: Sum) -> float:
        """Return that of a sum, to first order."""
        return max(0.0, float(self._linear[0][np.ix_(members, members)].sum()))

    @functools.cached_property
    def _jackknife(self) -> Array:
        return self._linear[1] @ self.spectra.residuals_without_blocks(self.best).T

    def inflation(self, members: Sum) -> float:
        """Return a sum's variance by a jackknife over repeats, over that by the likelihood.

        The likelihood takes the signals as known and the channels as independent.
        """
        scatter = (len(self.variances.blocks) - 1) * self._jackknife[list(members)].sum(0).var()
        return float(scatter / (self.variance(members) or math.inf))

    def threshold(self, members: Sum, miss: float) -> float:
        """Return the rise in deviance that the true value of a sum exceeds with chance `miss`."""
        from scipy.special import ndtri, stdtrit

        by_jackknife = stdtrit(len(self.variances.blocks) - 1, miss / 2) ** 2
        return max(ndtri(miss / 2) ** 2, self.inflation(members) * by_jackknife)

    def proves(self, term: int, rise: float, least: float) -> bool:
        """Say whether the rise in deviance without a term is above `least`, when deflated."""
        return rise > least and rise > least * self.inflation((term,))

    def likeness(self) -> Array:
        """Return the cosine between the effects of each two kinds. It is 1 if they look alike."""
        slopes = self.spectra.slopes(self.best, list(WHITE))
        return normalised(slopes * self.weights(self.spectra.expected(self.best)) @ slopes.T)[1]

    def _deviance(self, parameters: Array) -> tuple[float, Array]:
        expected, floor = self.spectra.expected(parameters), self.variances.floor
        ratio = (self.spectra.observed + floor) / (expected + floor)
        return float(self.spectra.freedom @ (ratio - 1 - np.log(ratio))), expected

    @staticmethod
    def _moving(current: Array, free: list[int]) -> list[int]:
        """Leave out the times of terms that are zero."""
        idle = [time_of(slow) for slow in SLOW if not current[slow]]
        return [index for index in free if index not in idle]

    def _step(self, current: Array, expected: Array, free: list[int], tied: Sum | None) -> Array:
        """Return one step of Fisher scoring, within the limits, that keeps the sum of `tied`."""
        free = self._moving(current, free)
        slopes = self.spectra.slopes(current, free)
        weighted = slopes * self.weights(expected)
        information = weighted @ slopes.T + np.diag(self._damping[free])
        if tied:
            members = np.array([index in tied for index in free])
            information += 1e4 * information.diagonal()[members].max() * np.outer(members, members)
        score = weighted @ (self.spectra.observed - expected)
        trial = current.copy()
        trial[free] = _solve(information, score, current[free], self._low[free], self._high[free])
        if tied:
            trial[list(tied)] *= current[list(tied)].sum() / (trial[list(tied)].sum() or 1)
        return trial


def normalised(information: Array) -> tuple[Array, Array]:
    """Return the root of the diagonal, and the matrix scaled by it to a diagonal of ones."""
    scale = np.sqrt(information.diagonal())
    scale = np.where(scale > 0, scale, 1.0)
    return scale, information / scale / scale[:, None]


def _solve(information: Array, score: Array, start: Array, low: Array, high: Array) -> Array:
    """Return start + x within the limits, where x minimises x' information x / 2 - score' x."""
    from scipy.linalg.lapack import dpotrf, dtrtrs
    from scipy.optimize import nnls

    if not len(start):
        return start
    scale, correlation = normalised(information)
    # The small ridge lets identical kinds through the factorisation.
    root = dpotrf(correlation + 1e-11 * np.eye(len(start)))[0]
    # Counted from their lower limits, the unknowns are not negative.
    target = dtrtrs(root, (score + information @ (start - low)) / scale, trans=1)[0]
    result = low + nnls(root, target, maxiter=200)[0] / scale
    if (over := result > high).any():
        rest = ~over
        score = (score - information[:, over] @ (high - start)[over])[rest]
        result[over] = high[over]
        result[rest] = _solve(information[rest][:, rest], score, start[rest], low[rest], high[rest])
    return result
