"""Complex signals and weights against their closed forms."""

import math

import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.statistics import SIGMAS, assert_mean, assert_std

FIELD = torch.tensor([0.6 + 0.8j, -2j])
RUNS = 100_000


def parts(z):
    return torch.view_as_real(z.detach())


def emitted(noise):
    return nt.NeuronNoise(noise)(FIELD.expand(RUNS, 2))


@pytest.mark.parametrize("kind", ["additive", "correlated_additive"])
def test_additive_noise_is_circular(kind):
    error = emitted(nt.Noise(**{kind: 0.3})) - FIELD
    assert_std(parts(error), 0.3 / 2**0.5)
    assert_mean(parts(error**2), 0.0)
    assert_mean(parts(error[:, 0] * error[:, 1].conj())[:, 0], 0.09 * (kind != "additive"))


def test_multiplicative_noise_acts_on_the_amplitude():
    ratio = emitted(nt.Noise(multiplicative=0.1)) / FIELD
    assert_std(ratio.real, 0.1)
    assert ratio.imag.abs().max() < 1e-6


def test_phase_noise_shrinks_the_mean_field_and_keeps_the_power():
    out = emitted(nt.PhaseNoise(0.6, correlated=0.8))
    assert_mean(parts(out), parts(FIELD * math.exp(-0.5)))
    assert torch.allclose(out.abs(), FIELD.abs().expand_as(out))
    assert_std((emitted(nt.PhaseNoise(0.1, 0.2)) / FIELD).angle().diff(), 0.1 * 2**0.5)


def test_phase_noise_needs_a_field():
    with pytest.raises(TypeError, match="needs a complex signal"):
        nt.add_noise(nn.Linear(2, 2), nt.PhaseNoise(0.1))(torch.ones(2))
    with pytest.raises(ValueError, match="at least 0"):
        nt.PhaseNoise(-0.1)


def test_pilots_undo_a_shared_phase_and_converters_round_both_parts():
    site = nt.NeuronNoise(nt.PhaseNoise(0, correlated=1.0))
    site.redundancy = nt.Redundancy(pilots=1, pilot_level=1.0)
    assert torch.allclose(site(FIELD), FIELD, atol=1e-5)
    site = nt.NeuronNoise(nt.Noise())
    site.range = nt.Range(1.0, bits=2)
    assert torch.equal(site(FIELD), torch.tensor([1 + 1j, -1j]))


class Mesh(nn.Module):
    """A layer, a Fourier lens, a phase mask as a bare matrix and, if wanted, detection."""

    def __init__(self, detects=False):
        super().__init__()
        self.first, self.detects = nn.Linear(3, 4, dtype=torch.complex64), detects
        self.second = nn.Parameter(torch.randn(4, 2, dtype=torch.complex64))

    def forward(self, x):
        z = torch.fft.fft(self.first(x), norm="ortho") @ self.second
        return z.abs() ** 2 if self.detects else z


def inputs(count=2):
    return torch.randn(count, 3, dtype=torch.complex64)


@pytest.mark.parametrize("method", ["exact", "gradient", "sampled", "measure"])
def test_the_std_of_a_linear_network(method):
    model, x = nt.add_noise(Mesh(), nt.Noise(additive=0.1)), inputs()
    if method == "measure":
        report = nt.measure_snr(model, x.numpy().astype(complex), repeats=8000)
    else:
        report = nt.predict_snr(model, x, method=method, rtol=0.007)
    truth = 0.1 * (1 + model.second.detach().abs().square().sum(0)).sqrt()
    assert ((report.std - truth).abs() <= SIGMAS * report.std_error + 1e-5).all()
    assert (report.bias.abs() <= SIGMAS * report.mean_error + 1e-5).all()
    assert report.mean.is_complex()
    assert torch.allclose(report.snr, report.mean.abs() / report.std)
    assert "|mean|" in str(report)
    assert nt.noise_penalty(model, x, probes=8).item() == pytest.approx(
        truth.square().mean().item(), 1e-4
    )


def test_the_std_under_phase_noise():
    report = nt.predict_snr(nt.NeuronNoise(nt.PhaseNoise(0.5)), FIELD, rtol=0.01)
    truth = FIELD.abs() * (1 - math.exp(-0.25)) ** 0.5
    assert ((report.std - truth).abs() <= SIGMAS * report.std_error).all()


def test_detection_is_an_ordinary_operation():
    noise = nt.Noise(additive=0.05, multiplicative=0.05) + nt.PhaseNoise(0.1)
    model, x = nt.add_noise(Mesh(detects=True), noise), inputs(1)
    nt.add_weight_noise(model, nt.WeightNoise(read=0.02))
    report = nt.predict_snr(model, x, method="gradient", rtol=0.01)
    std = model(x.expand(RUNS, 3)).detach().std(0)
    assert ((report.std - std).abs() <= SIGMAS * (report.std_error + 0.003 * std)).all()
    assert report.budget["second"].get("phase", 0) < 1e-3  # A detector cannot see it.
    assert report.budget["first"]["phase"] > 0.05


def test_weight_errors_are_circular():
    layer = nn.Linear(300, 300, bias=False, dtype=torch.complex64)
    nt.add_weight_noise(layer, nt.WeightNoise(programming=0.1, read=0.2)).eval()
    peak, held = layer.weight.abs().max().item(), nt.stored_weights(layer)["weight"]
    assert_std(parts(held - layer.weight).flatten(0, 1), 0.1 * peak / 2**0.5)
    x = torch.randn(300, dtype=torch.complex64)
    error = layer(x.expand(300, 300)) - held @ x
    assert_std(parts(error).flatten(0, 1), 0.2 * peak * x.norm() / 2**0.5)


def test_blame_and_prediction_agree_over_chips():
    model, x = nt.add_noise(Mesh(), nt.PhaseNoise(0.05)), inputs(64)
    nt.add_weight_noise(model, nt.WeightNoise(programming=0.03))
    report, found = nt.predict_snr(model, x, rtol=0.03), nt.blame(model, x)
    assert found.total == pytest.approx(report.std.square().mean().item(), rel=0.2)
    for layer, kinds in report.budget.items():
        assert {k: found.shares[layer][k] for k in kinds} == pytest.approx(kinds, abs=0.08)
    assert nt.noise_penalty(model, x, probes=256).item() == pytest.approx(found.total, rel=0.2)


def test_what_cannot_be_complex_says_so():
    with pytest.raises(TypeError, match="complex"):
        nt.plan_mitigation(nt.add_noise(Mesh(), nt.Noise(additive=0.1)), inputs(), extra_neurons=1)
    with pytest.raises(TypeError, match="complex"):
        nt.deploy(Mesh(), nt.Crossbar(nt.PCM()), [inputs()])
    for loss, message in (("kl", "real logits"), (lambda a, b: (a - b) ** 2, "must be real")):
        with pytest.raises(TypeError, match=message):
            nt.blame(nt.add_noise(Mesh(), nt.Noise(additive=0.1)), inputs(), loss=loss)


class Mask(nn.Module):
    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.rand(2, 3))

    def forward(self, field):
        return field * torch.exp(1j * self.phase)


@pytest.mark.filterwarnings("ignore:This call had no noise")
def test_a_model_of_masks_alone_does_not_pass_for_noisy():
    model, x = nt.add_weight_noise(Mask(), nt.WeightNoise(programming=0.1)), inputs()
    assert not nt.audit(model, x).ok
    with pytest.raises(ValueError, match="None of the model's noise ran"):
        nt.evaluate(model, lambda m: m(x).real.sum())
    assert nt.audit(nt.add_noise(nn.Sequential(Mask()), nt.PhaseNoise(0.1), after="0"), x).ok
