"""Decide whether the neurons' fixed gains and offsets act before their noise or after it.

Before the noise they only change the signal. After it, as in a camera's pixels, they must be
undone for Eq. 4 to hold. Each way to undo them is fitted, and the data choose. Each also gets
its own dark level, unless that is known.
"""

from collections.abc import Iterator

import numpy as np

from noisytorch.fitting.dark import Shot, dark_limits, shot_evidence
from noisytorch.fitting.likelihood import Likelihood
from noisytorch.fitting.selection import fit_terms, without
from noisytorch.fitting.terms import SHOT, Array
from noisytorch.fitting.variances import Variances

# In deviance: the loss up to which a fit stays plausible. Undoing the gains changes the channels,
# which by itself moves the deviance by several units.
_PLAUSIBLE = 4
_PLAUSIBLE_WITHOUT_GAINS = 10


def plausible_fits(
    samples: Array, steps: Array, dark_known: bool, full_scale: float | None, shot: bool
) -> tuple[list[Likelihood], Shot]:
    """Return the preferred fit, then any others that the data do not rule out.

    With them comes the evidence of shot noise that the fits lack for want of a dark level.
    """
    plain, limits = Variances(samples, steps), np.zeros(2)
    if not dark_known and np.ptp(plain.signal):
        # Counted from the quietest level, the fit is the same whatever offset the readings share.
        quietest = plain.mean[plain.total.mean(1).argmin()].mean()
        samples, limits = samples - quietest, dark_limits(plain, full_scale) - quietest
        plain = Variances(samples, steps)
    fits = [fit_terms(variances, tuple(limits), shot) for variances in _candidates(samples, plain)]
    evidence = Shot.ABSENT if dark_known else shot_evidence(min(fits, key=_deviance))
    if not dark_known:
        fits = [without(fit, [SHOT]) for fit in fits]

    losses = list(map(_deviance, fits))
    preferred = int(np.argmin([loss + _PLAUSIBLE * bool(at) for at, loss in enumerate(losses)]))
    slack = [_PLAUSIBLE, _PLAUSIBLE, _PLAUSIBLE_WITHOUT_GAINS]
    others = [
        fit
        for at, fit in enumerate(fits)
        if at != preferred and losses[at] <= min(losses) + slack[at]
    ]
    return [fits[preferred], *others], evidence


def _deviance(fit: Likelihood) -> float:
    """Return that of each neuron's loudness, which does not depend on a fit's rows and bands."""
    spectra, variances = fit.spectra, fit.variances
    ratios = (spectra.power + variances.floor) / (
        spectra.expected_power(fit.best) + variances.floor
    )
    ratio = np.average(ratios, -1, spectra.bands.counts)
    return float((variances.repeats - 1) * (variances.share * (ratio - 1 - np.log(ratio))).sum())


def _candidates(samples: Array, variances: Variances) -> Iterator[Variances]:
    """Yield the channels as they are, then with the offsets undone, then with the gains too."""
    yield variances
    level, error = variances.mean.mean(1), np.sqrt(variances.level_error.max()) + 1e-12
    neurons_differ = np.ptp(variances.signal, axis=1).any()
    if not neurons_differ or level.std() <= 10 * error:
        return
    gain, offset = np.polyfit(level, variances.mean, 1)
    yield Variances(samples - offset, variances.steps, corrected=True, dark_pattern=gain)
    if gain.min() > 0.1:
        yield Variances((samples - offset) / gain, variances.steps / gain, corrected=True)
