"""Predictions for mitigated sites, converters and weight noise."""

import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.models import ALL_FOUR, Calls, mlp
from tests.snr.checks import assert_agrees, assert_budget, flat

MILD = ALL_FOUR.scaled(0.3)
X = torch.linspace(-2, 2, 8).view(2, 4)


def kinds(report):
    return {kind for (_, kind), share in flat(report.budget).items() if share}


@pytest.mark.parametrize(
    ("redundancy", "method"),
    [
        (nt.Redundancy(copies=4), "exact"),
        (nt.Redundancy(copies=2, ghosts=3), "exact"),
        (nt.Redundancy(pilots=4, pilot_level=1.0), "gradient"),
        (nt.Redundancy(copies=3, ghosts=2, pilots=4, pilot_level=-1.0), "gradient"),
    ],
)
def test_mitigated_sites(redundancy, method):
    model = nt.add_noise(mlp(activation=nn.Identity), MILD)
    for site in nt.noise_sites(model).values():
        site.redundancy = redundancy
    report = nt.predict_snr(model, X, method=method, rtol=0.005)
    assert_agrees(report, model, X)
    assert ("correlated_additive" in kinds(report)) == (not redundancy.ghosts)
    if redundancy.pilots:
        assert report.budget["2"]["correlated_multiplicative"] < 0.01
        with pytest.raises(ValueError, match="meets pilots"):
            nt.predict_snr(model, X, method="exact")


def test_clipping_is_a_curve():
    model = nt.calibrate(nt.add_noise(mlp(activation=nn.Identity), ALL_FOUR), X / 2)
    assert_agrees(nt.predict_snr(model, X, method="gradient", rtol=0.005), model, X)
    with pytest.raises(ValueError, match="meets clipping"):
        nt.predict_snr(model, X, method="exact")


def test_converters_are_sampled_and_appear_in_the_budget():
    model = nt.calibrate(nt.add_noise(mlp(), MILD), 2 * X, input_bits=4, output_bits=6)
    report = nt.predict_snr(model, X, rtol=0.008)
    assert report.method == "sampled"
    assert_agrees(report, model, X)
    assert report.budget["2:input"]["rounding"] > 0.01
    assert "0:input" not in report.budget  # It rounds a constant, which is bias and no noise.


@pytest.mark.parametrize("output", [None, torch.detach])
def test_a_busy_converter_adds_a_twelfth_of_its_squared_step(output):
    site = nt.NeuronNoise(nt.Noise(additive=0.2))
    site.range = nt.Range(4.5, 5)
    report = nt.predict_snr(site, torch.linspace(-1, 1, 50), output=output)
    assert_budget(report, {("", "additive"): 0.2**2, ("", "rounding"): 0.3**2 / 12}, 0.01)


def test_noise_that_a_converter_removes_gets_no_share():
    first, second = nt.NeuronNoise(nt.Noise(additive=0.1)), nt.NeuronNoise(nt.Noise(additive=0.05))
    first.range = nt.Range(1.0, 1)
    report = nt.predict_snr(nn.Sequential(first, second), torch.ones(1000))
    assert 3 * report.budget_error < 0.04
    assert_budget(report, {("1", "additive"): 1}, 0.04)


def test_the_budget_of_weight_noise():
    layer = nt.add_weight_noise(nn.Linear(4, 3), nt.WeightNoise(0.1, read=0.15, stuck=0.1))
    weight, power = layer.weight.detach(), X.square().sum() * 3
    programming, read = (power * (level * weight.abs().max()) ** 2 for level in (0.1, 0.15))
    variances = {
        ("", "programming"): programming * (0.9**2 + 0.09 / 2),
        ("", "stuck"): 0.09 * (X**2 @ weight.T**2).sum() + programming * 0.09 / 2,
        ("", "read"): read,
    }
    report = nt.predict_snr(layer, X)
    assert (report.method, report.chips) == ("sampled", "many")
    assert report.std.square().sum().item() == pytest.approx(
        float(sum(variances.values())), rel=0.08
    )
    assert_budget(report, variances, 0.035)


def tied():
    a, b = nn.Linear(4, 4), nn.Linear(4, 4)
    b.weight = a.weight
    return Calls(lambda m, x: m.a(x) + m.b(m.a(x).tanh()), a=a, b=b)


@pytest.mark.parametrize("chips", ["one", "many"])
@pytest.mark.parametrize(
    ("build", "x"),
    [(tied, X), (lambda: nn.GRU(4, 2), X), (lambda: nn.Conv1d(2, 2, 3), X)],
    ids=["tied", "gru", "conv"],
)
def test_gradients_follow_weight_noise(build, x, chips):
    model = nt.add_weight_noise(build(), nt.WeightNoise(programming=0.1, read=0.05))
    report = nt.predict_snr(model, x, method="gradient", rtol=0.005, chips=chips)
    assert_agrees(report, model, x, repeats=20_000, chips=chips)
    assert kinds(report) == ({"read"} if chips == "one" else {"read", "programming"})
    assert {"one": "one chip", "many": "over many chips"}[chips] in str(report)


def test_aged_phase_change_memory():
    model = nt.age(nt.add_weight_noise(mlp(), nt.PCM(drift_compensation=True)), 1e6)
    report = nt.predict_snr(model, X, method="gradient", rtol=0.005)
    assert_agrees(report, model, X, repeats=20_000)
    assert kinds(report) == {"programming", "drift", "read"}
    held = nt.predict_snr(model, X, chips="one")
    assert (held.chips, held.budget) == ("one", {})
    assert not held.std.any()
    torch.testing.assert_close(held.mean, model(X))


def test_one_chip_of_a_linear_model_is_exact():
    model = nt.add_noise(mlp(activation=nn.Identity), MILD)
    nt.program(nt.add_weight_noise(model, nt.WeightNoise(programming=0.3, stuck=0.2)))
    report = nt.predict_snr(model, X)
    assert report.method == "exact"
    assert_agrees(report, model, X)


@pytest.mark.parametrize("method", ["exact", "gradient", "sampled"])
def test_the_budget_of_a_wrapper(method):
    model = nn.Sequential(*(nt.NeuronNoise(nt.Noise(additive=1.0)) for _ in range(2)))
    report = nt.predict_snr(nt.InputDuplication(model, 4), [0.0], method=method)
    nt.mitigate(model, "1", copies=100)
    assert_budget(report, {("0", "additive"): 0.25, ("1", "additive"): 1})
