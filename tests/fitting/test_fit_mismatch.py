import numpy as np
import pytest

from noisytorch.fitting.fit import fit_noise
from noisytorch.noise.laws.gaussian import KINDS, Noise
from tests.fitting.fit_bench import FAINT, covers, levels, measure

pytestmark = pytest.mark.filterwarnings("error")

NO_DARK_READING = np.linspace(0.2, 1, 5)


@pytest.mark.parametrize("mismatch", [{}, {"before": 0.1}, {"after": 0.1}])
@pytest.mark.parametrize("dark", [-0.3, 0.3])
def test_a_dark_level_is_found_without_a_reading_of_it(dark, mismatch):
    fit = fit_noise(measure(FAINT, repeats=4000, levels=NO_DARK_READING, **mismatch) + dark)
    assert covers(fit, FAINT)
    assert levels(fit.noise) == pytest.approx(levels(FAINT), rel=0.1)


def test_neurons_with_different_signals_place_the_dark_level_from_two_levels():
    fit = fit_noise(measure(FAINT, repeats=2000, levels=[0, 1], before=0.1) + 0.3)
    assert levels(fit.noise) == pytest.approx(levels(FAINT), rel=0.04)


def test_a_dark_level_too_small_to_prove_is_in_the_intervals():
    trials = (measure(FAINT, levels=NO_DARK_READING, seed=seed) + 0.08 for seed in range(10))
    assert sum(covers(fit_noise(samples), FAINT) for samples in trials) >= 9


@pytest.mark.parametrize("mismatch", [{}, {"before": 0.05}, {"after": 0.05}])
@pytest.mark.parametrize(("settings", "dark"), [([0, 1], 0), (np.linspace(0.1, 1, 5), None)])
def test_no_dark_level_costs_no_warning_and_little_precision(settings, dark, mismatch):
    samples = measure(FAINT, repeats=2000, levels=settings, **mismatch)
    fit = fit_noise(samples, dark=dark, shot=len(settings) > 2)
    assert covers(fit, FAINT)
    assert levels(fit.noise) == pytest.approx(levels(FAINT), rel=0.045)
    for kind in KINDS:
        assert fit.intervals[kind] == pytest.approx(2 * [getattr(FAINT, kind)], rel=0.12)


@pytest.mark.parametrize("dark", [-0.3, 0, 0.3])
def test_a_dark_level_does_not_matter_to_additive_noise(dark):
    fit = fit_noise(measure(Noise(additive=0.01)) + dark, full_scale=1)
    assert fit.intervals["additive"] == pytest.approx((0.01, 0.01), rel=0.05)
    assert fit.noise.multiplicative == 0


@pytest.mark.parametrize("dark", [-0.3, 1000])
def test_a_known_dark_level_is_taken_out(dark):
    samples = measure(FAINT, repeats=2000, levels=[0.3, 1]) + dark
    fit = fit_noise(samples, full_scale=1, dark=dark, shot=False)
    assert covers(fit, FAINT)
    assert fit.intervals["multiplicative"] == pytest.approx((0.03, 0.03), rel=0.03)
