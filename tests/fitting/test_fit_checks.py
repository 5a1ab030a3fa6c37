import numpy as np
import pytest
from scipy.signal import lfilter

from noisytorch.fitting.fit import fit_noise
from noisytorch.noise.laws.gaussian import Noise
from tests.fitting.fit_bench import LEVELS, PAPER, measure

SIGNAL = LEVELS[:, None]
SHAPE = (400, len(LEVELS), 16)

DEPARTURES = {
    "shot noise": (lambda n: SIGNAL + (0.005 + 0.05 * SIGNAL**0.5) * n, "another way"),
    "shot noise in one neuron": (
        lambda n: SIGNAL + (0.005 + 0.05 * SIGNAL**0.5) * n[..., :1],
        "another way",
    ),
    "clipping": (lambda n: (SIGNAL + 0.02 * n).clip(0, 1), "another way"),
    "drift": (
        lambda n: SIGNAL + 0.02 * n + np.linspace(0, 0.05, len(n))[:, None, None],
        "Successive repeats",
    ),
    "ringing": (
        lambda n: SIGNAL + lfilter([0.02], [1, -0.9, 0.5], n, axis=0),
        "Successive repeats",
    ),
    "hum": (
        lambda n: SIGNAL + 0.02 * n + 0.01 * np.sin(np.arange(len(n)))[:, None, None],
        "Successive repeats",
    ),
    "outliers": (lambda n: SIGNAL + 0.02 * n * np.where(abs(n) > 3, 3, 1), "kurtosis"),
    "a loud neuron": (lambda n: SIGNAL + 0.02 * n * np.r_[3, np.ones(15)], "louder"),
    "a dead neuron": (lambda n: (SIGNAL + 0.02 * n) * np.r_[np.ones(15), 0], "neuron 15"),
    "crosstalk": (lambda n: SIGNAL + 0.02 * (n + 0.5 * np.roll(n, 1, 2)), "only some others"),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_a_departure_from_the_model_is_named(name):
    make, message = DEPARTURES[name]
    with pytest.warns(UserWarning, match="does not fit"):
        fit = fit_noise(make(np.random.default_rng(0).normal(size=SHAPE)))
    assert any(message in sentence for sentence in fit.misfits)
    assert message in str(fit)
    law = fit.law(force=True)
    if name == "outliers":  # They leave the variance right.
        assert fit.law() == law
    else:
        with pytest.raises(ValueError, match=f"{message}.*force=True"):
            fit.law()


def test_a_departure_too_small_to_matter_is_not():
    noise = measure(Noise(additive=0.02), repeats=5000) - SIGNAL
    uneven = np.linspace(0.97, 1.03, 16) * (1 + 0.02 * np.cos(9 * SIGNAL))
    assert fit_noise(SIGNAL + noise * uneven).notes == ()


def test_loud_correlated_gain_is_not_taken_for_heavy_tails():
    assert fit_noise(measure(PAPER.scaled(8), repeats=2000)).notes == ()
