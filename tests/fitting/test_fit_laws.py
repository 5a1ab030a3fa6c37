"""What a fit finds besides the four levels: a correlation time, gains and offsets."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import noisytorch as nt

LEVELS = np.linspace(0, 1, 5)[:, None]


def coloured(rng, time, *shape):
    keep = np.exp(-1 / time)
    return lfilter(
        [(1 - keep**2) ** 0.5], [1, -keep], rng.normal(size=(shape[0] + 500, *shape[1:])), 0
    )[500:]


def readings(rng, time, repeats=600, neurons=8):
    own, gain = (coloured(rng, time, repeats, 5, width) for width in (neurons, 1))
    return LEVELS * (1 + 0.03 * gain) + 0.02 * own


@pytest.mark.filterwarnings("ignore:The noise model")
@pytest.mark.parametrize("time", [1.5, 20])
def test_the_intervals_cover_the_correlation_time_and_the_levels(time):
    rng, truth = np.random.default_rng(0), {"additive": 0.02, "correlation_time": time}
    fits = [nt.fit_noise(readings(rng, time, 1000), dark=0) for _ in range(20)]
    assert sum(bool(fit.misfits) for fit in fits) <= 1
    for name, value in (truth | {"correlated_multiplicative": 0.03}).items():
        assert sum(f.intervals[name][0] <= value <= f.intervals[name][1] for f in fits) >= 18
        assert np.mean([getattr(f.noise, name) for f in fits]) == pytest.approx(value, rel=0.03)
    assert "correlation_time" in str(fits[0])


def test_one_time_for_all_kinds_is_one_noise():
    fit = nt.fit_noise(readings(np.random.default_rng(0), 8, 2000), dark=0)
    assert fit.law() == fit.mismatch + fit.noise
    assert {term.correlation_time for term in fit.terms} == {fit.noise.correlation_time}


@pytest.mark.parametrize("is_after", [False, True])
def test_a_fit_carries_gains_and_offsets_into_a_model(is_after):
    rng = np.random.default_rng(0)
    gains, offsets = 1 + 0.2 * rng.normal(size=60), 0.05 * rng.normal(size=60)
    gains, offsets = gains / gains.mean(), offsets - offsets.mean()
    noise = 0.02 * rng.normal(size=(400, 5, 60))
    samples = LEVELS * gains + offsets + noise * (gains if is_after else 1)
    fit = nt.fit_noise(samples, dark=0, full_scale=2.0)
    assert fit.mismatch.gain == pytest.approx(gains.std(ddof=1), rel=0.02)
    assert 2 * fit.mismatch.offset == pytest.approx(offsets.std(ddof=1), rel=0.02)
    assert fit.law() == (fit.noise + fit.mismatch if is_after else fit.mismatch + fit.noise)
    site = nt.NeuronNoise(fit.law("one"))
    site.range = nt.Range(2.0)
    report = nt.predict_snr(site, torch.tensor(LEVELS).expand(5, 60), method="exact")
    assert np.allclose(report.mean, LEVELS * gains + offsets, atol=5e-3)
    assert np.allclose(report.std, 0.02 * (gains if is_after else 1), rtol=0.03)


def test_neurons_with_different_signals_show_no_gains():
    rng = np.random.default_rng(0)
    fit = nt.fit_noise(LEVELS + rng.random((5, 20)) + 0.02 * rng.normal(size=(100, 5, 20)), dark=0)
    assert fit.mismatch is None
    assert fit.law() == fit.noise
    with pytest.raises(ValueError, match="same signal"):
        fit.law("one")
