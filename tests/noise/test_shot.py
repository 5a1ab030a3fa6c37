"""Photon counts against the Poisson and Skellam distributions, and in every analysis."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import noisytorch as nt
from noisytorch.noise.laws.counting import counted, plain_counted
from tests.statistics import SIGMAS, assert_mean, assert_std


def assert_distribution(counts, law):
    values, seen = np.unique(counts.round().cpu().numpy(), return_counts=True)
    expected = len(counts) * law.pmf(values)
    assert (abs(seen - expected) <= 5 * np.sqrt(expected) + 3).all()
    assert expected.sum() > 0.9995 * len(counts)


@pytest.mark.parametrize("mean", [1e-3, 0.1, 1, 4, 9.9, 10.1, 30, 1000])
def test_counts_are_poisson(mean, device):
    out = nt.NeuronNoise(nt.ShotNoise(mean / 0.5))(torch.full((10**6,), 0.5, device=device))
    counts = out * mean / 0.5
    assert torch.allclose(counts, counts.round(), atol=1e-3)
    assert_distribution(counts, stats.poisson(mean))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_million_photons_and_a_signed_signal(dtype):
    signal = torch.tensor([1.0, -0.25], dtype=dtype)
    out = nt.NeuronNoise(nt.ShotNoise(1e6))(signal.expand(10**5, 2))
    assert_mean(out, signal)
    assert_std(out, (signal.abs() / 1e6).sqrt())


@given(st.floats(-6, 7), st.integers(0, 1000))
def test_the_kernel_and_the_plain_form_give_the_quantile(power, seed):
    torch.manual_seed(seed)
    signal, normals = torch.randn(2, 1000, dtype=torch.float64)
    exact = stats.poisson.ppf(stats.norm.cdf(normals), signal.abs() * 10**power)
    for form in (counted, plain_counted):
        missed = (form(signal, normals, 10**power) * 10**power * signal.sign()).numpy() - exact
        assert abs(missed).max() < 1.001
        assert (abs(missed) > 0.5).sum() <= 4


def test_darkness_and_broken_signals_pass():
    out = nt.NeuronNoise(nt.ShotNoise(3))(torch.tensor([0.0, math.nan, 1.0]))
    assert out[0] == 0
    assert out[1].isnan()
    assert nt.NeuronNoise(nt.ShotNoise(3))(torch.empty(0, 4)).shape == (0, 4)


def test_the_gradient_gives_the_slopes_of_the_mean_and_of_the_variance():
    signal = torch.tensor([2.0, -3.0, 0.0]).repeat(10**6, 1).requires_grad_()
    out = nt.NeuronNoise(nt.ShotNoise(1))(signal)
    assert_mean(torch.autograd.grad(out.sum(), signal, retain_graph=True)[0], 1.0)
    square = torch.autograd.grad(out.square().sum(), signal)[0]
    assert_mean(square, 2 * signal[0].detach() + signal[0].sign().detach())


def photonic_layer(photons, **settings):
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -1.0, 0.5, -0.25]])
    x = torch.tensor([[1.0, 0.5, -0.5, -1.0]])  # The rails carry 1.25 and 0.75.
    return nt.deploy(layer, nt.Crossbar(noise=nt.ShotNoise(photons), **settings), [x]), x


def test_a_tile_counts_the_light_on_both_rails():
    layer, x = photonic_layer(2)
    assert_distribution(2 * layer(x.expand(200_000, 4)).detach()[:, 0], stats.skellam(2.5, 1.5))
    assert nt.noise_penalty(layer, x).item() == pytest.approx(2 / 2)


def test_cost_counts_the_photons():
    layer, x = photonic_layer(50, copies=3)
    found = nt.cost(layer, x.expand(7, 4), nt.Prices(photon=1.0))
    assert found.photons == pytest.approx(7 * 3 * 50 * 2)
    assert found.energy == pytest.approx(found.photons)
    site = nt.NeuronNoise(nt.ShotNoise(10))
    assert nt.cost(site, x).photons == pytest.approx(30)


def test_scaling_changes_the_photons():
    assert nt.ShotNoise(100).scaled(2) == nt.ShotNoise(25)
    site, x = nt.NeuronNoise(nt.ShotNoise(1)), torch.rand(5)
    with nt.scaled_noise(site, 0):
        assert torch.equal(site(x), x)


def test_prediction_blame_and_penalty_agree_with_the_closed_form():
    model = nn.Sequential(nt.NeuronNoise(nt.ShotNoise(1) + nt.Noise(additive=0.5)))
    x = torch.full((200, 3), 0.75)
    report = nt.predict_snr(model, x[:1], rtol=0.005)
    assert ((report.std - 1).abs() <= SIGMAS * report.std_error).all()
    assert report.budget["0"]["shot"] == pytest.approx(0.75, abs=0.02)
    found = nt.blame(model, x)
    assert found.shares["0"] == pytest.approx({"shot": 0.75, "additive": 0.25}, abs=0.03)
    assert nt.noise_penalty(model, x[:1], probes=3).item() == pytest.approx(1)


def test_the_planner_shares_the_light_as_the_closed_form_does():
    """With the loss a / p + b / q and the light c p + d q, p / q is sqrt(a d / (b c))."""
    model = nn.Sequential(nn.Linear(64, 16, bias=False), nn.Linear(16, 4, bias=False))
    x = torch.rand(512, 64)
    nt.deploy(model, nt.Crossbar(noise=nt.ShotNoise(100)), [x])
    shares, before = nt.blame(model, x).shares, nt.cost(model, x)
    ratios = [shares[name]["shot"] / before.layers[name].photons for name in "01"]
    plan = nt.plan_mitigation(model, x, extra_light=0)
    light = [plan.tiles[name].after.light for name in "01"]
    assert light[0] / light[1] == pytest.approx((ratios[0] / ratios[1]) ** 0.5, rel=0.35)
    after = plan.apply(copy.deepcopy(model))
    assert nt.cost(after, x).photons <= 1.01 * before.photons
    assert nt.blame(after, x).total < 0.9 * nt.blame(model, x).total
    assert "photons" in str(plan)
    plan.plot()
    dear = nt.Prices(photon=1e-15)
    cheapest = nt.plan_mitigation(model, x, max_loss=4 * plan.present_loss, prices=dear)
    assert cheapest.extra_light < -0.5


@pytest.mark.parametrize("photons", [-1, 0, math.nan])
def test_photons_must_be_positive(photons):
    with pytest.raises(ValueError, match="photons must be above 0"):
        nt.ShotNoise(photons)


def test_a_field_must_be_detected_first():
    with pytest.raises(TypeError, match="after the detection"):
        nt.NeuronNoise(nt.ShotNoise(1))(torch.ones(2, dtype=torch.complex64))


def test_relative_photons_are_those_at_the_full_scale():
    site = nt.NeuronNoise(nt.ShotNoise(400, relative=True))
    x = torch.full((200, 100), 2.0)
    with pytest.raises(RuntimeError, match="calibrate"):
        site(x)
    site.range = nt.Range(8.0)
    assert_std(site(x).flatten(), (2 * 8 / 400) ** 0.5)
    assert nt.predict_snr(site, x[:1]).std.mean() == pytest.approx(0.2, rel=0.02)
    assert nt.cost(site, x).photons == pytest.approx(100 * x.numel())
    tiles = nt.Crossbar(noise=nt.ShotNoise(400, relative=True))
    with pytest.raises(ValueError, match="for each MAC"):
        nt.deploy(nn.Linear(100, 4), tiles, x)(x)
