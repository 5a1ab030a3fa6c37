"""Shot noise, and slow noise beside white noise."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import noisytorch as nt
from benchmarks.benches import LEVELS, Term, autocovariance, readings, trial

pytestmark = pytest.mark.filterwarnings("error")

DETECTOR = [Term("shot", 500**-0.5), Term("additive", 0.005)]
LASER = [Term("correlated_multiplicative", 0.03, 20), Term("additive", 0.005)]
EVERYTHING = [
    Term("multiplicative", 0.03, 3),
    Term("correlated_multiplicative", 0.02),
    Term("correlated_multiplicative", 0.03, 10),
    Term("shot", 0.04),
    Term("additive", 0.01),
    Term("additive", 0.01, 6),
    Term("correlated_additive", 0.01, 2),
]


def measure(terms, seed=0, **sizes):
    return readings(terms, np.random.default_rng(seed), **sizes)


def kinds(terms):
    return {(term.kind, term.correlation_time > 0) for term in terms}


def test_random_benches_give_their_terms():
    outcomes = [trial(seed) for seed in range(1000, 1020)]
    assert sum(all(outcome.held) for outcome in outcomes) >= 18
    assert sum(bool(outcome.absent) for outcome in outcomes) <= 1
    assert sum(outcome.missed for outcome in outcomes) <= 2
    assert not any(outcome.has_misfit for outcome in outcomes)
    assert sum(o.std_error <= 0.05 and o.correlation_error <= 0.05 for o in outcomes) >= 19


@pytest.mark.parametrize(
    ("terms", "full_scale"), [(DETECTOR, None), (LASER, None), (EVERYTHING, 4000)]
)
def test_the_law_gives_the_std_and_the_memory_of_the_bench(terms, full_scale):
    fit = nt.fit_noise(4000 * measure(terms, repeats=8000) + 200, dark=200, full_scale=full_scale)
    assert kinds(fit.terms) == kinds(terms)
    torch.manual_seed(0)
    site, unit = nt.NeuronNoise(fit.law(), time_dim=0), 3.0 if full_scale else 4000
    site.range = nt.Range(unit) if full_scale else None
    levels = slice(0, 5)  # A range clips the last.
    light = unit * torch.tensor(LEVELS[levels], dtype=torch.float32)[:, None]
    errors = (site(light.expand(11, 5000, 5, 16)) - light) / unit
    expected = autocovariance(terms)[:, levels]
    # The fit and the sample each have a standard error of up to 1.6% and 0.01.
    for series, right in zip((errors, errors.mean(-1, keepdim=True)), expected, strict=True):
        found = np.stack([(series[k:] * series[: 11 - k]).mean((0, 1, 3)) for k in (0, 1, 10)], 1)
        assert found[:, 0] ** 0.5 == pytest.approx(right[:, 0] ** 0.5, rel=0.04)
        assert found / found[:, :1] == pytest.approx(right[:, [0, 1, 10]] / right[:, :1], abs=0.04)


def test_the_photons_have_an_interval_that_excludes_a_five_percent_error():
    fit = nt.fit_noise(measure(DETECTOR), dark=0)
    low, high = fit.intervals["photons"]
    assert 475 < low < min(500, fit.photons) < max(500, fit.photons) < high < 525
    assert f"{fit.photons:.4g}" in str(fit)


@pytest.mark.parametrize(("terms", "lacking"), [(DETECTOR, "shot noise"), (LASER, "memory")])
def test_the_plain_noise_says_what_it_lacks(terms, lacking):
    fit = nt.fit_noise(measure(terms), dark=0)
    with pytest.warns(UserWarning, match=f"lacks the fit's {lacking}.*law"):
        noise = fit.noise
    assert noise.additive == pytest.approx(0.005, rel=0.02)
    assert not noise.correlation_time


@pytest.mark.parametrize("terms", [DETECTOR, [Term("shot", 0.014), Term("additive", 0.02)]])
def test_shot_noise_needs_the_dark_level(terms):
    with pytest.warns(UserWarning, match="confounded with the dark level"):
        fit = nt.fit_noise(measure(terms))
    assert ("shot", "dark") in fit.confounded
    assert fit.photons is None
    with pytest.raises(ValueError, match="as dark"):
        fit.law()


def test_a_dark_level_below_all_readings_may_be_shot_noise():
    terms = [Term("multiplicative", 0.02), Term("additive", 0.02)]
    assert nt.fit_noise(measure(terms)).confounded == ()
    fit = nt.fit_noise(measure([Term("shot", 0.014), *terms]))
    assert fit.confounded == (("shot", "dark"),)
    assert "Pass dark" in str(fit)


def test_two_levels_cannot_tell_shot_noise_from_multiplicative():
    with pytest.warns(UserWarning, match="multiplicative from shot. Pass shot=False"):
        fit = nt.fit_noise(measure(DETECTOR)[:, [0, -1]], dark=0)
    assert fit.intervals["multiplicative"][0] == 0


@settings(max_examples=4)
@given(photons=st.sampled_from([1, 3, 30, 1000]), seed=st.integers(0, 99))
def test_whole_counts_are_not_rounded_readings(photons, seed):
    counts = (photons * measure([Term("shot", photons**-0.5)], seed)).round().astype(int)
    fit = nt.fit_noise(counts, dark=0)
    assert kinds(fit.terms) == {("shot", False)}
    assert fit.photons == pytest.approx(1, rel=0.02)


def test_a_camera_with_uneven_pixels_shows_its_light_and_its_laser():
    rng, terms = np.random.default_rng(0), [LASER[0], *DETECTOR]
    gain, offset = 1 + 0.05 * rng.normal(size=100), 0.02 * rng.normal(size=100)
    samples = measure(terms, neurons=100) * gain / gain.mean() + offset - offset.mean()
    fit = nt.fit_noise((1000 * samples).round(), dark=0, full_scale=1000)
    assert kinds(fit.terms) == kinds(terms)
    assert fit.photons == pytest.approx(500, rel=0.02)
    assert fit.mismatch.gain == pytest.approx(gain.std(), rel=0.03)


def test_one_detector_cannot_say_whether_its_slow_noise_is_shared():
    with pytest.warns(UserWarning, match="several neurons"):
        fit = nt.fit_noise(measure(LASER, neurons=1), dark=0)
    for kind in ("multiplicative", "correlated_multiplicative"):
        assert fit.intervals[kind][0] == 0 < 0.03 < fit.intervals[kind][1] < 0.036


def test_levels_that_take_turns_share_their_slow_noise():
    """Each level then repeats what the others tell of the laser, which narrows no interval."""
    held = 0
    for seed in range(10):
        laser = measure(LASER[:1], seed, neurons=1)[:, -1:]
        fit = nt.fit_noise(
            laser * LEVELS[:, None] + measure(LASER[1:], seed) - LEVELS[:, None], dark=0
        )
        low, high = fit.intervals["correlated_multiplicative"]
        held += low < 0.03 < high
    assert held >= 9
