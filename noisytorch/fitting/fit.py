"""Fit noise to repeated measurements of a device."""

import math
import warnings
from typing import Any

import numpy as np
import torch

from noisytorch._checks import check_flag, check_level, check_number
from noisytorch.fitting.dark import TOO_FEW, Shot, refusal, settle_dark
from noisytorch.fitting.gains import find_gains
from noisytorch.fitting.intervals import Intervals
from noisytorch.fitting.misfits import Comparison, curves, heavy_tails, wrong_laws
from noisytorch.fitting.mismatch import plausible_fits
from noisytorch.fitting.result import NoiseFit
from noisytorch.fitting.rounding import are_photons, rounding_steps
from noisytorch.fitting.selection import confounded, pruned, with_one_time
from noisytorch.fitting.terms import NAMES, SHOT, Array
from noisytorch.fitting.variances import Variances
from noisytorch.noise.laws.mismatch import Mismatch

MIN_REPEATS = 10
# In full scales. Gains and offsets may take a mean output somewhat past one.
_LARGEST_MEAN = 2
_NEEDS_DARK = (
    "The variance grows with the signal as that of shot noise does, and shot noise is confounded "
    "with the dark level. Pass the reading of no signal as dark."
)


def fit_noise(
    samples: Any,
    *,
    full_scale: float | None = None,
    dark: float | None = None,
    confidence: float = 0.95,
    shot: bool = True,
) -> NoiseFit:
    """Fit shot noise and the four kinds of `Noise` to repeated measurements of a layer of neurons.

    Each of the four kinds may have a white term, and a slow one with a correlation time of its
    own, counted in repeats. The result keeps only the terms that the data ask for.

    Only the scatter between repeats is noise: fixed differences in gain and offset between
    neurons are not, nor is a converter's rounding. The result has those differences too.

    It warns when the data cannot tell two kinds apart, and when they do not follow the noise
    model; the result holds the same notes.

    Args:
        samples: A tensor, array or nested list shaped (repeats, levels, neurons). `samples[r, l]`
            is one simultaneous reading of all neurons, with the inputs held at their l-th
            setting. It needs at least 10 repeats, in the order in which they were taken.
        full_scale: The device's largest output, in the units of `samples`. If given, the noise is
            relative to it. A mean output of over twice as much, less `dark`, is an error.
        dark: What the neurons read on average with no signal, in the units of `samples`. If left
            out, it is fitted, and the intervals allow for its uncertainty. That takes three or more
            levels, or neurons that carry different signals. Shot noise is fitted only if it is
            given.
        confidence: The chance that all intervals hold the truth at once.
        shot: False if the device is known to have no shot noise, which narrows the intervals.

    Returns:
        The terms with their confidence intervals, their sum as `law()`, and a `plot()`.

    Raises:
        ValueError: If `dark` is left out, the data cannot place it, and the noise depends on it.
    """
    if full_scale is not None and (full_scale := check_level("full_scale", full_scale)) == 0:
        raise ValueError(
            "full_scale must be above 0. Leave it out for noise in the samples' units."
        )
    if not 0 < (confidence := check_level("confidence", confidence)) < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, but is {confidence}.")
    samples = _checked(samples)
    if dark is not None:
        samples = samples - check_number("dark", dark)
    if full_scale and (largest := abs(samples.mean(0)).max()) > _LARGEST_MEAN * full_scale:
        raise ValueError(
            f"samples has mean outputs as large as {largest:.4g}, far beyond full_scale="
            f"{full_scale:g}. Give full_scale in the units of samples, and pass any large reading "
            "of no signal as dark."
        )
    unit = float(abs(samples).max()) or 1.0
    samples = samples / unit
    steps, options = rounding_steps(samples), (dark is not None, full_scale and full_scale / unit)
    fits, unfitted = plausible_fits(samples, steps, *options, check_flag("shot", shot))
    if are_photons(steps, fits[0].best[SHOT], within=3):  # Taking rounding out has biased it.
        as_counts = plausible_fits(samples, 0 * steps, *options, shot)[0]
        fits = as_counts if are_photons(steps, as_counts[0].best[SHOT], within=1.2) else fits
    chosen, dark_open, why_open = settle_dark(fits) if dark is None else (fits[0], False, None)
    best, variances = with_one_time(pruned(chosen)), chosen.variances

    comparison = Comparison(chosen.spectra, best)
    fitted = curves(comparison)
    wrong, tails = wrong_laws(comparison, fitted), heavy_tails(comparison)
    # A misfit can hide the dark level too, and is then the cause to name.
    if why_open == TOO_FEW or (why_open and not (wrong or tails or unfitted is Shot.SHOWN)):
        raise refusal(why_open)
    wrong = [_NEEDS_DARK] * (unfitted >= Shot.LIKELY) + wrong
    departures = (*wrong, *tails)

    scale, relative = unit / (full_scale or 1.0), full_scale is not None
    intervals = Intervals(fits, best, confidence, scale)
    of_kinds, pairs = intervals.of_kinds(), confounded(fits[0], intervals.miss)
    if dark is None and not comparison.kinds[1::2].any():
        # Noise that is the same at every level is additive, unless the dark level leaves that open.
        if dark_open:
            of_kinds = {kind: (0.0, high) for kind, (_, high) in of_kinds.items()}
            pairs |= {(kind, kind + 1) for kind in (0, 2) if comparison.kinds[kind]}
        else:
            pairs -= {(0, 1), (2, 3)}
    if dark is None and not np.ptp(variances.signal):
        # The only level may lie as close to the dark level as it likes.
        of_kinds |= {kind: (of_kinds[kind][0], math.inf) for kind in NAMES[1::2]}
    named = tuple((NAMES[first], NAMES[second]) for first, second in sorted(pairs))
    notes = (
        *_open_questions(variances, named),
        *(f"The noise model does not fit. {sentence}" for sentence in departures),
    )
    if notes:
        warnings.warn("\n".join(notes), stacklevel=2)

    mismatch = measured = None
    error = Variances(samples, steps).own_error if variances.corrected else variances.own_error
    if lines := find_gains(samples.mean(0), error, comparison.signal.mean(1)):
        mismatch = Mismatch(gain=lines.gain_std, offset=scale * lines.offset_std, relative=relative)
        measured = Mismatch.measured(lines.gains, scale * lines.offsets, relative=relative)
    return NoiseFit(
        terms=intervals.terms(),
        intervals=of_kinds | intervals.of_others(),
        confidence=confidence,
        confounded=named + (("shot", "dark"),) * bool(unfitted),
        misfits=departures,
        notes=notes,
        mismatch=mismatch,
        _relative=relative,
        _wrong=tuple(wrong),
        _measured=measured,
        _is_after=variances.corrected,
        _curves=fitted,
        _unit=unit,
    )


def _open_questions(variances: Variances, confounded: tuple[tuple[str, str], ...]) -> list[str]:
    notes = []
    if not variances.total.any():
        notes.append(
            "All repeats are identical. Any noise is smaller than the samples' resolution; "
            "measure with finer steps."
        )
    if not variances.signal.any():
        notes.append(
            "Every mean output is zero, so these data say nothing about multiplicative noise. "
            "Measure at levels up to the full scale too."
        )
    mends: dict[str, list[str]] = {}
    for first, second in confounded:
        if first.startswith("correlated") != second.startswith("correlated"):
            mend = "Read several neurons at once"
        elif second == "shot":
            mend = "Pass shot=False if there is none, or measure at more levels from zero upwards"
        else:
            mend = "Measure at levels from zero to the full scale"
        mends.setdefault(mend, []).append(f"{first} from {second}")
    notes += [
        f"These data cannot tell {', or '.join(pairs)}. {mend}, with enough repeats."
        for mend, pairs in mends.items()
    ]
    return notes


def _checked(samples: Any) -> Array:
    if isinstance(samples, torch.Tensor):
        samples = samples.detach().cpu().to(torch.promote_types(samples.dtype, torch.float64))
    if np.ma.is_masked(samples):
        raise ValueError("samples has masked values. Drop the repeats or neurons that hold them.")
    try:
        samples = np.asarray(samples)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            "samples must be one array shaped (repeats, levels, neurons), with the same number "
            f"of readings everywhere: {error}"
        ) from error
    if samples.dtype.kind not in "iuf":
        raise TypeError(f"samples must hold real numbers, but its type is {samples.dtype}.")
    if samples.ndim != 3 or 0 in samples.shape[1:]:
        raise ValueError(
            f"samples must be shaped (repeats, levels, neurons), but is {samples.shape}. Pass "
            "samples[:, None, :] for one level, and samples[:, :, None] for one neuron."
        )
    if len(samples) < MIN_REPEATS:
        raise ValueError(
            f"samples has {len(samples)} repeats in its shape {samples.shape}, and a fit needs at "
            f"least {MIN_REPEATS}. The order is (repeats, levels, neurons)."
        )
    finite = np.isfinite(samples)
    if not finite.all():
        first = ", ".join(map(str, np.unravel_index(finite.argmin(), samples.shape)))
        raise ValueError(
            f"samples holds NaN or infinity, first at [{first}]. Drop the repeats or neurons that "
            "hold such readings."
        )
    return samples.astype(np.float64, copy=False)
