import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from noisytorch.fitting.fit import fit_noise
from noisytorch.noise.laws.gaussian import KINDS, Noise
from tests.fitting.fit_bench import PAPER, covers, fit_quietly, levels, measure

pytestmark = pytest.mark.filterwarnings("error")

MIXES = [
    Noise(**{kind: getattr(PAPER, kind) for kind in kinds})
    for count in range(1, 5)
    for kinds in itertools.combinations(KINDS, count)
]


@pytest.mark.parametrize(
    ("scale", "bench"),
    [
        (1, {}),
        (1, {"repeats": 10, "before": 0.1}),
        (1, {"repeats": 100, "after": 0.1}),
        (1, {"repeats": 30, "neurons": 200, "levels": [0.5]}),
        (1, {"neurons": 1}),
        (5, {"repeats": 50, "neurons": 64}),
    ],
)
def test_all_four_intervals_cover_in_nine_trials_of_ten(scale, bench):
    noises = [noise.scaled(scale) for noise in 4 * MIXES]
    trials = [(measure(noise, seed=i, **bench), noise) for i, noise in enumerate(noises)]
    fits = [(fit_quietly(samples), samples, noise) for samples, noise in trials]
    assert np.mean([fit is None for fit, _, _ in fits]) <= 0.1
    fits = [(fit or fit_quietly(samples, dark=0), noise) for fit, samples, noise in fits]
    assert np.mean([covers(fit, noise) for fit, noise in fits]) >= 0.9
    assert sum(bool(fit.misfits) for fit, _ in fits) <= 1


@pytest.mark.parametrize("mismatch", [{}, {"before": 0.2}, {"after": 0.2}])
def test_intervals_exclude_a_five_percent_error_whatever_the_mismatch(mismatch):
    fit = fit_noise(measure(PAPER, repeats=6000, **mismatch))
    assert covers(fit, PAPER)
    for kind, (low, high) in fit.intervals.items():
        assert 0.95 * getattr(PAPER, kind) < low < getattr(fit.noise, kind) < high
        assert high < 1.05 * getattr(PAPER, kind)


@pytest.mark.parametrize("dark", [-0.05, 0.02, 0.3, 100])
def test_a_dark_level_is_no_signal(dark):
    samples = measure(PAPER, repeats=1000)
    intervals = fit_noise(samples + dark).intervals
    for kind, (low, high) in fit_noise(samples).intervals.items():
        assert 0.95 * low < intervals[kind][0] < 1.005 * low
        assert 0.995 * high < intervals[kind][1] < 1.05 * high


def test_a_lowest_level_above_zero_is_no_dark_level():
    samples = measure(PAPER, repeats=1000, levels=[0.2, 0.5, 0.8, 1])
    known = fit_noise(samples, dark=0, shot=False)
    assert known.intervals["additive"] == pytest.approx((0.014, 0.014), rel=0.05)
    fit = fit_noise(samples)
    assert covers(fit, PAPER)
    assert covers(fit, known.noise)


def test_the_error_of_estimated_offsets_is_no_signal():
    noise = Noise(multiplicative=0.045, correlated_additive=0.014)
    fit = fit_noise(measure(noise, repeats=20, neurons=1000, after=0.05))
    assert fit.intervals["correlated_multiplicative"][0] == 0


def test_absent_kinds_are_bounded_near_zero():
    fit = fit_noise(measure(Noise(multiplicative=0.045), repeats=1000))
    for kind, bound in zip(KINDS, (5e-4, 0.046, 5e-4, 5e-3), strict=True):
        assert fit.intervals[kind][1] < bound


def test_mismatch_alone_is_no_noise():
    with pytest.warns(UserWarning, match="identical"):
        fit = fit_noise(measure(Noise(), before=0.2))
    assert fit.noise == Noise()
    assert max(high for _, high in fit.intervals.values()) < 1e-12


def test_one_neuron_gives_only_the_sums():
    with pytest.warns(UserWarning, match="several neurons"):
        fit = fit_noise(measure(PAPER, repeats=4000, neurons=1))
    assert fit.confounded == (KINDS[::2], KINDS[1::2])
    assert all(low == 0 for low, _ in fit.intervals.values())
    assert levels(fit.noise) == pytest.approx([0.014 * 2**0.5, 0.045 * 2**0.5, 0, 0], rel=0.04)


@pytest.mark.parametrize("inputs", [[0.5], [0.5, 0.5, 0.5], [-0.5, 0.5], [0.5, 0.52]])
def test_one_level_cannot_tell_additive_from_multiplicative(inputs):
    with pytest.warns(UserWarning, match="cannot tell additive from multiplicative"):
        fit = fit_noise(measure(PAPER, levels=inputs))
    assert fit.confounded == (KINDS[:2], KINDS[2:])
    assert covers(fit, PAPER)


def test_one_level_is_enough_when_neurons_carry_different_signals():
    fit = fit_noise(measure(PAPER, repeats=2000, levels=[np.linspace(-1, 1, 16)]))
    assert levels(fit.noise) == pytest.approx(levels(PAPER), rel=0.06)


def test_zero_signal_leaves_multiplicative_noise_unbounded():
    with pytest.warns(UserWarning, match="nothing about multiplicative"):
        fit = fit_noise(measure(PAPER, levels=[0.0]))
    assert fit.intervals["multiplicative"] == (0, math.inf)
    assert covers(fit, PAPER)


@settings(max_examples=12)
@given(exponent=st.integers(-15, 15), sign=st.sampled_from([-1, 1]))
def test_units_do_not_matter(exponent, sign):
    samples, unit = measure(PAPER), 10.0**exponent
    plain, scaled = fit_noise(samples), fit_noise(sign * unit * samples, full_scale=2 * unit)
    assert scaled.noise.relative
    assert not plain.noise.relative
    for kind, factor in zip(KINDS, (0.5, 1, 0.5, 1), strict=True):
        assert getattr(scaled.noise, kind) == pytest.approx(factor * getattr(plain.noise, kind))
        assert scaled.intervals[kind] == pytest.approx(factor * np.array(plain.intervals[kind]))


def test_less_confidence_gives_narrower_intervals():
    wide, narrow = (fit_noise(measure(PAPER), confidence=c).intervals for c in (0.99, 0.5))
    assert all(wide[k][0] < narrow[k][0] < narrow[k][1] < wide[k][1] for k in KINDS)


def test_any_container_and_dtype_gives_the_same_fit(device):
    counts = (150 * measure(PAPER) + 20).round()
    expected, original = fit_noise(counts), counts.copy()
    tensor = torch.tensor(counts, device=device, requires_grad=True)
    for samples in (counts.tolist(), counts.astype(np.uint8), tensor, tensor.bfloat16()):
        assert fit_noise(samples) == expected
    assert (counts == original).all()


def with_reading(value):
    samples = measure(PAPER)
    samples[3, 1, 2] = value
    return samples


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (with_reading(math.nan), {}, r"NaN or infinity, first at \[3, 1, 2\]"),
        (with_reading(math.inf), {}, "NaN or infinity"),
        (np.ma.masked_invalid(with_reading(math.nan)), {}, "masked"),
        (np.ones((20, 3)), {}, r"shaped \(repeats, levels, neurons\), but is \(20, 3\)"),
        (np.ones((20, 0, 3)), {}, "shaped"),
        ([[[1.0]], [[1.0, 2.0]]], {}, "same number of readings"),
        (np.ones((9, 3, 3)), {}, "9 repeats .* at least 10"),
        (torch.ones(20, 3, 3, dtype=torch.complex64), {}, "real numbers"),
        ("bench.csv", {}, "real numbers"),
        (np.ones((20, 3, 3)), {"full_scale": 0}, "full_scale"),
        (np.ones((20, 3, 3)), {"full_scale": -1}, "full_scale"),
        (1000 * measure(PAPER), {"full_scale": 1.0}, "far beyond full_scale=1"),
        (-1000 + measure(PAPER), {"full_scale": 1.0}, "far beyond full_scale=1"),
        (np.ones((20, 3, 3)), {"dark": math.nan}, "dark must be finite"),
        (np.ones((20, 3, 3)), {"dark": [0, 1, 2]}, "dark must be a single number"),
        (np.ones((20, 3, 3)), {"confidence": 95}, "between 0 and 1"),
        (np.ones((20, 3, 3)), {"shot": 500}, "shot must be"),
    ],
)
def test_bad_input(samples, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_noise(samples, **options)


def test_the_table_and_the_plot_show_the_fit():
    import matplotlib.pyplot as plt

    fit = fit_noise(measure(PAPER, repeats=2000))
    assert f"{fit.noise.additive:.4g}" in str(fit).splitlines()[1]
    figure = fit.plot()
    signal, std = figure.axes[1].lines[0].get_data()
    assert std == pytest.approx(np.hypot(0.014, 0.045 * signal), rel=0.03)
    plt.close(figure)
