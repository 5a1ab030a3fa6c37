"""How well `fit_noise` does on random optical benches: `python -m benchmarks.benches [count]`.

A bench is simulated in NumPy, with none of the library's own noise. It has each of the nine terms
with a chance of 40%.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

import noisytorch as nt

LEVELS = np.linspace(0, 1, 6)
NEURONS, REPEATS, DARK = 16, 2000, 0.1
# The lowest and the highest std of each kind. That of shot noise is 1 / sqrt(photons).
STDS = {
    "multiplicative": (0.01, 0.05),
    "correlated_multiplicative": (0.01, 0.05),
    "shot": (10_000**-0.5, 100**-0.5),
    "additive": (0.003, 0.02),
    "correlated_additive": (0.003, 0.02),
}
TIMES = (1, 20)
LAGS = np.arange(61)


class Term(NamedTuple):
    kind: str
    level: float
    correlation_time: float = 0.0


def random_terms(rng):
    """Return at least one term. Levels and times are uniform in their logarithms."""

    def within(ends):
        return float(np.exp(rng.uniform(*np.log(ends))))

    terms = [
        Term(kind, within(ends), within(TIMES) if is_slow else 0.0)
        for kind, ends in STDS.items()
        for is_slow in ([False] if kind == "shot" else [False, True])
        if rng.random() < 0.4
    ]
    return terms or random_terms(rng)


def readings(terms, rng, repeats=REPEATS, neurons=NEURONS):
    """Pass light through the terms, in their order, and return (repeats, levels, neurons)."""
    light = np.broadcast_to(LEVELS[:, None], (repeats, len(LEVELS), neurons))
    for kind, level, time in terms:
        if kind == "shot":
            light = rng.poisson(light / level**2) * level**2
            continue
        draws = rng.normal(size=(repeats, len(LEVELS), 1 if "correlated" in kind else neurons))
        if time:
            keep = np.exp(-1 / time)
            draws[1:] *= (1 - keep**2) ** 0.5
            draws = lfilter([1], [1, -keep], draws, 0)
        light = light * (1 + level * draws) if "multiplicative" in kind else light + level * draws
    return light


def autocovariance(terms):
    """Return that of one neuron and of the layer's mean, shaped (2, levels, lags)."""
    signal, own, shared, gains = LEVELS[:, None], 0.0, 0.0, np.ones((2, len(LAGS)))
    for term in terms:
        time = term.correlation_time
        part = term.level**2 * (np.exp(-LAGS / time) if time else LAGS == 0)
        if "multiplicative" in term.kind:
            gains[int("correlated" in term.kind)] *= 1 + part
        elif "correlated" in term.kind:
            shared = shared + part
        else:
            own = own + part * (signal if term.kind == "shot" else 1)
    own, shared = own + signal**2 * (gains[0] - 1) * gains[1], shared + signal**2 * (gains[1] - 1)
    return np.stack([shared + own, shared + own / NEURONS])


class Outcome(NamedTuple):
    """How one fit compares with the truth. The errors are the worst of all levels and lags."""

    held: list[bool]  # For each interval of a kind or of a true term.
    terms: int
    absent: int
    missed: int
    has_misfit: bool
    std_error: float
    correlation_error: float
    error_of_readings: float  # That of the std of the readings themselves, with no fit.


def trial(seed):
    rng = np.random.default_rng(seed)
    terms = random_terms(rng)
    samples = readings(terms, rng) + DARK
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fit = nt.fit_noise(samples, dark=DARK)
    true, found = ({(t.kind, t.correlation_time > 0): t for t in ts} for ts in (terms, fit.terms))
    checks = [
        (fit.intervals[kind], np.linalg.norm([t.level for t in terms if t.kind == kind]))
        for kind in STDS.keys() - {"shot"}
    ]
    for key in true.keys() & found.keys():
        checks.append((found[key].interval, true[key].level))
        if key[1]:
            checks.append((found[key].time_interval, true[key].correlation_time))
    right, fitted = autocovariance(terms) + 1e-20, autocovariance(fit.terms) + 1e-20
    return Outcome(
        [low <= value <= high for (low, high), value in checks],
        len(true),
        len(found.keys() - true.keys()),
        len(true.keys() - found.keys()),
        bool(fit.misfits),
        abs(np.sqrt(fitted[0, :, 0] / right[0, :, 0]) - 1).max(),
        abs(fitted / fitted[..., :1] - right / right[..., :1]).max(),
        abs(np.sqrt((samples.var(0, ddof=1).mean(1) + 1e-20) / right[0, :, 0]) - 1).max(),
    )


def main(count=200):
    held, terms, absent, missed, misfits, stds, correlations, raw = zip(
        *map(trial, range(int(count))), strict=True
    )
    rows = {
        "Intervals that hold the truth": np.concatenate(held).mean(),
        "Benches on which all of them do": np.mean(list(map(all, held))),
        "Benches on which an absent term is reported": np.mean(np.array(absent) > 0),
        "True terms that are too faint to be found": sum(missed) / sum(terms),
        "Benches with a misfit": np.mean(misfits),
        "Benches with every level's std within 5%": np.mean(np.array(stds) <= 0.05),
        "The same for the std of the readings themselves": np.mean(np.array(raw) <= 0.05),
        "Benches with every autocorrelation within 0.05": np.mean(np.array(correlations) <= 0.05),
    }
    for name, share in rows.items():
        print(f"| {name} | {share:.1%} |")
    print(f"Errors of the std: median {np.median(stds):.1%}, worst {max(stds):.1%}")
    print(
        f"Of the correlation: median {np.median(correlations):.3f}, worst {max(correlations):.3f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
