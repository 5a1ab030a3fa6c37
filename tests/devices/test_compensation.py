"""Drift compensation is what the tile's own reads find, for any cell."""

import contextlib
import math
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from torch import nn

import noisytorch as nt
from experiments.devices import agreement
from noisytorch.devices.tiles import compensation
from tests.own_physics import Speckle
from tests.statistics import assert_mean, assert_std

YEAR = 31_557_600


@dataclass(frozen=True)
class Fading(nt.CellModel):
    """It holds half of its weight at any age above 0."""

    hum: float = 0.0
    drift_compensation: bool = True

    def apply(self, weight, age, draw):
        held = weight * (0.5 if age else 1)
        return held + self.hum * draw("hum", per="read") if self.hum else held


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False).requires_grad_(False).eval()
    layer.weight.copy_(weight)
    return layer


def aged(weight, crossbar, seconds=YEAR):
    x = 2 * torch.rand(64, weight.shape[1]) - 1
    return nt.age(nt.deploy(layer_of(weight), crossbar, x), seconds)


def gain(layer):
    held = nt.stored_weights(layer)["weight"]
    return ((held * layer.weight).sum() / layer.weight.square().sum()).item()


def test_heavy_tailed_weights_lose_the_gain_that_they_do_in_aihwkit():
    assert agreement.gains(chips=2) == pytest.approx(agreement.AIHWKIT_GAINS, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "variance"),
    [
        ({"noise": nt.Noise(additive=0.5)}, lambda w: 0.25),
        ({"noise": nt.Noise(correlated_additive=0.5)}, lambda w: 0.25),
        ({"noise": Speckle(0.8)}, lambda w: 0.64 * w),
        ({"read_noise": 0.8}, lambda w: 0.64 * w),
        ({"cells": Fading(0.5)}, lambda w: 0.25),
    ],
)
def test_noise_hides_some_of_the_drift(settings, variance):
    def folded_mean(w):
        std = variance(w) ** 0.5
        tail = std * (2 / math.pi) ** 0.5 * math.exp(-(w**2) / (2 * std**2))
        return tail + w * math.erf(w / (std * 2**0.5))

    crossbar = nt.Crossbar(**{"cells": Fading(), "rows": 1000, "columns": 2, **settings})
    held = nt.stored_weights(aged(torch.ones(200, 1000), crossbar))["weight"]
    assert_mean(held[::2, 0], 0.5 * folded_mean(1) / folded_mean(0.5))


def test_each_chip_and_age_has_its_own_reading():
    crossbar = nt.Crossbar(Fading(), rows=4, columns=4, noise=nt.Noise(additive=0.04))
    layer = aged(torch.ones(600, 600), crossbar)
    first, later, again = (
        nt.stored_weights(nt.age(layer, seconds))["weight"][::4, ::4].flatten()
        for seconds in (1, 2, 1)
    )
    assert_std(first, 0.04 / 4 * 5**0.5)
    assert_std(later - first, 0.04 / 4 * 8**0.5)  # The reference is read only once.
    assert torch.equal(again, first)
    assert gain(nt.age(layer, 0)) == 1


@pytest.mark.parametrize("is_positive", [False, True])
@pytest.mark.parametrize("bits", [4, 5, 6])
def test_a_converter_too_coarse_for_one_cell_still_finds_the_drift(bits, is_positive):
    weight = torch.randn(256, 512)
    crossbar = nt.Crossbar(Fading(), output_bits=bits, output_range=10)
    layer = aged(weight.abs() if is_positive else weight, crossbar)
    assert gain(layer) == pytest.approx(1, abs=0.1)


def test_a_tile_that_reads_nothing_is_left_alone():
    assert (
        gain(aged(torch.ones(3, 1), nt.Crossbar(Fading(), output_bits=4, output_range=10))) == 0.5
    )


@pytest.mark.parametrize("is_on_tiles", [False, True])
@pytest.mark.parametrize("scale", [1, 0.5])
@pytest.mark.parametrize("compensates", [False, True])
def test_any_cell_may_have_it(compensates, scale, is_on_tiles):
    cells, weight = Fading(drift_compensation=compensates), torch.randn(6, 9)
    layer = aged(weight, nt.Crossbar(cells))
    if not is_on_tiles:
        nt.age(nt.add_weight_noise(nt.remove_noise(layer), cells), YEAR)
    with nt.scaled_noise(layer, scale):
        torch.testing.assert_close(layer(torch.eye(9)).T, weight * (compensates or 1 - scale / 2))


@pytest.mark.parametrize(
    "changes",
    [{}, {"output_bits": 5}, {"output_bits": None}, {"read_noise": 0}, {"noise": None}],
    ids=str,
)
def test_the_kernel_is_the_plain_form(changes):
    layer = aged(torch.randn(131, 150), nt.Crossbar.standard(rows=75, columns=67, **changes))
    found = []
    plain = mock.patch.object(compensation, "kernels_for", return_value=None)
    for form in (contextlib.nullcontext(), plain):
        with form:
            twin = nt.load_noise_config(layer_of(layer.weight), nt.noise_config(layer))
            found.append(nt.stored_weights(twin)["weight"])
    torch.testing.assert_close(*found, atol=0, rtol=2e-4)


def test_blame_counts_what_it_misses_as_drift():
    crossbar = nt.Crossbar(Fading(), noise=nt.Noise(additive=0.3), input_scaling="fixed")
    layer, x = aged(torch.randn(64, 256), crossbar), 2 * torch.rand(256, 256) - 1
    report, lost = nt.blame(layer, x), (1 - gain(layer)) ** 2 * (x @ layer.weight.T).square().mean()
    assert report.by_cause["drift"] * report.total == pytest.approx(lost.item(), rel=0.05)
    with pytest.raises(TypeError, match="drift_compensation must be True or False"):
        replace(crossbar, cells=Fading(drift_compensation="no"))
