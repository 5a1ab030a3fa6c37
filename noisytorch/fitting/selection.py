"""Choose the terms that the data ask for.

Slow terms enter one at a time, wherever they lower the deviance most. Then all terms that the fit
can do without leave, the weakest first.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from noisytorch.fitting.likelihood import Likelihood, normalised
from noisytorch.fitting.spectra import Spectra
from noisytorch.fitting.terms import (
    DARK,
    NAMES,
    OF_KIND,
    SHOT,
    SIZE,
    SLOW,
    TIMES,
    WHITE,
    Array,
    time_of,
)
from noisytorch.fitting.variances import Variances

# In deviance: the gain for which a slow term is tried, and those for which terms are kept. Chance
# alone gives a term as much about once in 300 fits. A slow one has the choice of all times.
_ENTRY = 8
_KEPT_IF_WHITE = 7
_KEPT_IF_SLOW = 13
_CHANCE = 1e-3  # That noise with one time is taken for noise with several.


def fit_terms(variances: Variances, dark_limits: Sequence[float], shot: bool) -> Likelihood:
    """Fit all white terms, and every slow one of which the data show a hint."""
    white = [term for term in WHITE if shot or term != SHOT]
    whole, bands = Spectra(variances, False), Spectra(variances, True)
    # The dark level has no slope until there is multiplicative noise.
    start = Likelihood(whole, np.zeros(SIZE), white, (0, 0)).best
    plain = Likelihood(whole, start, white, dark_limits)
    fit = Likelihood(bands, plain.best, white, dark_limits)
    while better := _with_one_more(fit):
        fit = better
    if not (found := [slow for slow in SLOW if fit.best[slow]]):
        return plain
    # The memory may belong to another kind, so each may take that of the one most like it.
    start, likeness = fit.best.copy(), fit.likeness()[:, [SLOW.index(slow) for slow in found]]
    for kind, slow in enumerate(SLOW):
        if slow not in found:
            start[time_of(slow)] = start[time_of(found[likeness[kind].argmax()])]
    return Likelihood(bands, start, [*white, *SLOW, *map(time_of, found)], dark_limits)


def _with_one_more(fit: Likelihood) -> Likelihood | None:
    """Return a clearly better fit, in which a slow term is new or has moved to another time."""
    gains = _promised_gains(fit).round(3)  # Of kinds that look alike, the first wins.
    for kind in np.argsort(-gains.max(1), kind="stable"):
        if gains[kind].max() > _ENTRY:
            start, free = fit.best.copy(), {*fit.free, SLOW[kind], TIMES[kind]}
            start[TIMES[kind]] = fit.spectra.bands.log_times[gains[kind].argmax()]
            trial = Likelihood(fit.spectra, start, free, fit.dark_limits)
            if trial.deviance < fit.deviance - _ENTRY:
                return trial
    return None


def _promised_gains(fit: Likelihood) -> Array:
    """Return the score statistic of one more slow term, for each kind and each time of the grid."""
    spectra, bands = fit.spectra, fit.spectra.bands
    expected, design = spectra.expected(fit.best), spectra.design(fit.best[DARK])[:, : len(SLOW)]
    weights, shapes = fit.weights(expected), bands.slow(bands.log_times)
    present = spectra.slopes(fit.best, [index for index in fit.free if fit.best[index]])

    def products(values: Array, power: int = 1) -> Array:
        in_rows = (weights * values).reshape(*values.shape[:-1], len(design), len(bands.counts))
        return design.T**power @ in_rows @ shapes.T**power

    scale, correlation = normalised(present * weights @ present.T)
    overlap = products(present / scale[:, None])
    inverse = np.linalg.pinv(correlation, 1e-9, hermitian=True)
    whole = products(np.ones_like(expected), 2)
    new = whole - np.einsum("ikt,ij,jkt->kt", overlap, inverse, overlap)
    score = products(spectra.observed - expected).clip(0)
    return score**2 / np.maximum(new, 1e-4 * whole + 1e-300)


def without(fit: Likelihood, terms: Iterable[int]) -> Likelihood:
    """Return the best fit in which some terms are zero."""
    start, terms = fit.best.copy(), list(terms)
    start[terms] = 0
    return Likelihood(fit.spectra, start, set(fit.free) - set(terms), fit.dark_limits)


def _is_asked_for(fit: Likelihood, term: int, rise: float) -> bool:
    """Say whether a rise in deviance without a term is beyond chance."""
    return fit.proves(term, rise, _KEPT_IF_SLOW if term in SLOW else _KEPT_IF_WHITE)


def pruned(fit: Likelihood) -> Likelihood:
    """Return the fit with only the terms that the data ask for. Of equal ones, the first stays.

    The dark level is held. It could move to make up for a missing term, and bias all others.
    """
    fit = Likelihood(fit.spectra, fit.best, set(fit.free) - {DARK}, 2 * [fit.best[DARK]])
    rises = {term: fit.rise({(term,): 0}) for term in fit.free if term < TIMES[0]}
    doubtful = [term for term, rise in rises.items() if not _is_asked_for(fit, term, rise)]
    kept = fit
    for term in sorted(doubtful, key=lambda term: (round(rises[term]), -term)):
        trial = without(kept, [term])
        if not _is_asked_for(fit, term, trial.deviance - kept.deviance):
            kept = trial
    return kept


def with_one_time(fit: Likelihood) -> Array:
    """Return the parameters, with one time for all but shot noise if that explains the data."""
    from scipy.special import chdtri

    times = [time_of(slow) for slow in SLOW if fit.best[slow]]
    white = [term for term in WHITE[:SHOT] if fit.best[term]]
    if not times or not (freedom := len(times) - 1 + len(white)):
        return fit.best
    slow = without(fit, white)
    weights = [1 / (slow.variance((time,)) or 1) for time in times]
    mean = float(np.average(slow.best[times], weights=weights))
    tied, deviance = slow.minimise(slow.best, {(time,): mean for time in times})
    return tied if deviance < fit.deviance + chdtri(freedom, _CHANCE) else fit.best


def confounded(fit: Likelihood, miss: float) -> set[tuple[int, int]]:
    """Return the kinds that look the same, or of which either may be zero but not both."""
    sums = {kind: free_terms(fit, kind) for kind in range(len(NAMES)) if kind in fit.free}
    thresholds = {kind: fit.threshold(terms, miss) for kind, terms in sums.items()}
    optional = [kind for kind in sums if fit.rise({sums[kind]: 0}) <= thresholds[kind]]
    either = {
        (i, j)
        for i, j in itertools.combinations(optional, 2)
        if fit.rise({sums[i]: 0, sums[j]: 0}) > 2 * max(thresholds[i], thresholds[j])
    }
    likeness = fit.likeness()
    return either | {pair for pair in itertools.combinations(sums, 2) if likeness[pair] > 1 - 1e-7}


def free_terms(fit: Likelihood, kind: int) -> tuple[int, ...]:
    """Return the terms of a kind that a fit may vary."""
    return tuple(term for term in OF_KIND[kind] if term in fit.free)
