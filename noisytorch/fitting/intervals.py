"""Turn a fit's parameters into levels and times, each with its confidence interval."""

import functools
import math
from dataclasses import dataclass

from noisytorch.fitting.likelihood import Likelihood
from noisytorch.fitting.terms import NAMES, OF_KIND, SHOT, SLOW, Array, time_of
from noisytorch.noise.laws.gaussian import KINDS

Interval = tuple[float, float]


@dataclass(frozen=True)
class NoiseTerm:
    """One term of a `NoiseFit`.

    Attributes:
        kind: One of the four kinds of `Noise`, or "shot".
        level: Its std, in the units of `Noise`. For shot noise it is 1 / sqrt(photons).
        interval: The lowest and the highest level.
        correlation_time: In repeats. It is 0 for a white term.
        time_interval: The shortest and the longest correlation time.
    """

    kind: str
    level: float
    interval: Interval
    correlation_time: float = 0.0
    time_interval: Interval = (0.0, 0.0)


class Intervals:
    """Those that hold `best`, and all that any of some fits allows.

    The fits still have the terms that `best` has dropped, so the intervals allow for those.
    `scale` takes a signal to the units of the result.

    Attributes:
        miss: The chance with which each interval may miss the truth.
    """

    def __init__(
        self, fits: list[Likelihood], best: Array, confidence: float, scale: float
    ) -> None:
        self._fits, self._best = fits, best
        self._units = scale, 1.0, scale, 1.0, math.sqrt(scale)
        self._slow = [slow for slow in SLOW if best[slow]]
        # A slow term adds its time, and its kind's white and slow parts.
        self.miss = (1 - confidence) / (len(KINDS) + bool(best[SHOT]) + 3 * len(self._slow))
        self._range = functools.cache(self._find_range)

    def of_kinds(self) -> dict[str, Interval]:
        """Return those of the four levels of `Noise`."""
        return {name: self._levels(kind, OF_KIND[kind]) for kind, name in enumerate(KINDS)}

    def of_others(self) -> dict[str, Interval]:
        """Return those of any time that all four kinds share, and of any photons."""
        found, terms = {}, [term for term in self.terms() if term.kind in KINDS]
        if self._slow and len({term.correlation_time for term in terms}) == 1:
            times = (term.time_interval for term in terms)
            found["correlation_time"] = min(times, key=lambda ends: ends[1] - ends[0])
        if self._best[SHOT]:
            low, high = self._levels(SHOT, (SHOT,))
            found["photons"] = high**-2, low**-2 if low else math.inf
        return found

    def terms(self) -> tuple[NoiseTerm, ...]:
        """Return the terms that are not zero."""
        return tuple(
            self._term(kind, term)
            for kind, terms in enumerate(OF_KIND)
            for term in terms
            if self._best[term]
        )

    def _term(self, kind: int, term: int) -> NoiseTerm:
        found = NAMES[kind], self._units[kind] * math.sqrt(self._best[term])
        if term not in SLOW:
            return NoiseTerm(*found, self._levels(kind, (term,)))
        low, high = self._range((time_of(term),))
        shortest, longest = self._fits[0].spectra.bands.log_times[[0, -1]]
        times = (
            math.exp(low) if low > shortest else 0.0,
            math.exp(high) if high < longest else math.inf,
        )
        time = math.exp(self._best[time_of(term)])
        return NoiseTerm(*found, self._levels(kind, (term,)), time, times)

    def _levels(self, kind: int, members: tuple[int, ...]) -> Interval:
        members = tuple(term for term in members if any(term in fit.free for fit in self._fits))
        low, high = self._range(members)
        return self._units[kind] * math.sqrt(low), self._units[kind] * math.sqrt(high)

    def _find_range(self, members: tuple[int, ...]) -> Interval:
        ends = [float(self._best[list(members)].sum())]
        for fit in self._fits:
            if free := tuple(index for index in members if index in fit.free):
                ends += fit.interval(free, fit.threshold(free, self.miss))
        return min(ends), max(ends)
