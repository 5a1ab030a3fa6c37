"""Refuse data that leave the dark level, the reading of no signal, too open.

Without shot noise, the variance is a parabola in the mean output. Its curvature is the
multiplicative noise, its vertex lies at the dark level, and its height there is the additive noise.
Shot noise moves the vertex, and so cannot be told from a dark level.
"""

import enum

import numpy as np

from noisytorch.fitting.likelihood import Likelihood, Sum
from noisytorch.fitting.selection import free_terms, without
from noisytorch.fitting.terms import DARK, GAINS, SHOT, Array, totals
from noisytorch.fitting.variances import Variances

# In spans of the readings: how far outside them the dark level may lie if no full scale is given,
# and how close two signals must be to count as one.
_REACH = 5
_SAME = 0.02
# In deviance: the loss up to which the data allow a value, the gain that proves multiplicative
# noise, and the gain that shows shot noise.
_ALLOWED = 4
_PROVEN = 12
_SHOWS_SHOT = 16
# The ratio of stds by which the dark levels that the data allow may disagree about the noise.
_TOLERANCE = 2
TOO_FEW = "two levels never can"


def dark_limits(variances: Variances, full_scale: float | None) -> Array:
    """Return the lowest and highest dark level to consider. They enclose the readings and zero."""
    reach, level = full_scale or _REACH * np.ptp(variances.signal), variances.mean.mean(1)
    return np.array([min(0, level.min() - reach), max(0, level.max() + reach)])


class Shot(enum.IntEnum):
    """What readings without a known dark level say of shot noise."""

    ABSENT = 0
    POSSIBLE = 1  # It explains them as well as a dark level below all readings does.
    LIKELY = 2  # It even does so without multiplicative noise.
    SHOWN = 3  # No dark level can stand in for it.


def shot_evidence(fit: Likelihood) -> Shot:
    """Weigh a fit whose signals are counted from the quietest level."""
    if SHOT not in fit.free:
        return Shot.ABSENT
    if fit.proves(SHOT, no_shot := fit.rise({(SHOT,): 0}), _SHOWS_SHOT):
        return Shot.SHOWN
    at_quietest: dict[Sum, float] = {(DARK,): 0}
    with_shot = fit.rise(at_quietest)
    is_needed = fit.rise(at_quietest | {(SHOT,): 0}) > with_shot + _PROVEN
    if not is_needed or with_shot > no_shot + _PROVEN:
        return Shot.ABSENT
    alone = fit.rise(at_quietest | {free_terms(fit, 1): 0})
    return Shot.LIKELY if alone <= no_shot + _ALLOWED else Shot.POSSIBLE


def settle_dark(fits: list[Likelihood]) -> tuple[Likelihood, bool, str | None]:
    """Return the fit to report, and whether the dark level is open in any of the fits.

    If the noise depends on an open dark level, the third result says why it is open.
    """
    too_few = any(_two_signals(fit.variances.signal) for fit in fits)
    is_open = too_few or any(map(_is_open, fits))
    if not is_open:
        return fits[0], False, None
    # Noise that is the same at every level has no vertex to find, and needs none.
    if (additive := without(fits[0], GAINS)).deviance <= fits[0].deviance + _PROVEN:
        return additive, True, None
    return fits[0], True, TOO_FEW if too_few else "the noise is too flat or too uncertain"


def refusal(cause: str) -> ValueError:
    """Return the error for an open dark level on which the noise depends."""
    return ValueError(
        f"These readings cannot place the dark level, the reading of no signal: {cause}. The "
        "split into additive, multiplicative and shot noise depends on it. Pass it as dark (dark=0 "
        "if the readings have no offset), or measure more levels, from no signal to the full "
        "scale, with enough repeats."
    )


def _two_signals(signal: Array) -> bool:
    """Say whether the signals take at most two values, through which many parabolas pass.

    That no variance is negative then still bounds the vertex, perhaps closely, but no value within
    those bounds is better than another.
    """
    gaps = np.minimum(signal - signal.min(), signal.max() - signal)
    return bool(gaps.max() <= _SAME * np.ptp(signal))


def _is_open(fit: Likelihood) -> bool:
    """Say whether the dark levels that the data allow disagree about the largest signal's noise."""

    def rise_without(*kinds: int) -> float:
        return fit.rise({free_terms(fit, kind): 0 for kind in kinds})

    # Noise that hardly differs between the levels may be all additive, or all multiplicative.
    if rise_without(1, 3) <= _PROVEN and rise_without(0, 2) <= _ALLOWED:
        return True
    # With two levels only the small differences between neurons speak, and chance can mimic them.
    ends = fit.interval((DARK,), _ALLOWED if fit.variances.levels > 2 else _PROVEN)
    rivals = [fit.best, *(fit.minimise(fit.best, {(DARK,): dark})[0] for dark in ends)]
    square = abs(fit.variances.less_dark(fit.best[DARK])).max() ** 2
    noise = [totals(rival) @ [1, square, 1, square, 0] + fit.variances.floor for rival in rivals]
    return bool(max(noise) > _TOLERANCE**2 * min(noise))
