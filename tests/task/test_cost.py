from dataclasses import fields

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import noisytorch as nt
from tests.models import Calls, mlp, tiny_pretrained


def only(**prices):
    return nt.Prices(**{field.name: 0 for field in fields(nt.Prices)} | prices)


def test_the_counts_are_those_by_hand():
    model, x = mlp(20, 10, 3), torch.randn(7, 20)
    crossbar = nt.Crossbar(
        rows=8,
        columns=6,
        copies=2,
        weight_bits=5,
        slices=2,
        input_bits=4,
        output_bits=6,
        input_scaling="fixed",
    )
    found = nt.cost(nt.deploy(model, crossbar, x, exclude="2"), x)
    assert (found.tiles, found.cells, found.fill) == (3 * 2 * 4, 800, 200 / (6 * 48))
    assert found.conversions == 7 * 4 * (20 * 2 + 10 * 3)
    assert found.analog_macs == 7 * 800
    assert found.layers["2"].digital_ops == 2 * 7 * 30
    assert found.analog_share == pytest.approx(200 / 230)
    assert nt.cost(model, x, only(adc_per_bit=1, adc_thermal=1)).energy == 7 * 120 * (6 + 4**6)
    assert nt.cost(model, x, only(dac_per_bit=1)).energy == 7 * 160 * 4
    assert found.energy == pytest.approx(sum(work.energy for work in found.layers.values()))
    assert "rough" in str(found)


def test_second_reads_and_rotations_count():
    layer, x = nn.Linear(16, 2, bias=False), torch.ones(3, 16)
    nn.init.ones_(layer.weight)
    nt.deploy(layer, nt.Crossbar(output_range=5), x)
    assert nt.cost(layer, x).conversions == 3 * 3 * 18  # A sum of 16 is halved twice.
    x = torch.randn(50, 16)
    before = nt.cost(nt.deploy(layer, nt.Crossbar(), x), x).digital_ops
    assert nt.cost(nt.precondition(layer, x), x).digital_ops - before == 50 * 16 * (4 + 2)


@pytest.mark.parametrize("name", ["gpt2", "distilbert"])
def test_all_products_are_counted(name):
    model, inputs = tiny_pretrained(name)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    model.set_attn_implementation("sdpa")
    assert nt.cost(model, inputs).digital_ops == counter.get_total_flops()
    found = nt.cost(nt.deploy(model, nt.Crossbar(), inputs), inputs)
    assert 2 * found.macs == counter.get_total_flops()
    assert 0.5 < found.analog_share < 1


def test_recurrent_layers_and_sites():
    lstm, x = nn.LSTM(3, 5), torch.randn(4, 2, 3)
    assert nt.cost(lstm, x).digital_macs == 8 * 20 * 8
    nt.mitigate(nt.add_noise(lstm, nt.Noise(additive=0.1)), "", copies=3, ghosts=2)
    found = nt.cost(lstm, x, only(neuron=2))
    assert (found.analog_macs, found.neurons, found.energy) == (8 * 20 * 8, 8 * 17, 16 * 17)


def test_bad_prices_are_refused():
    with pytest.raises(ValueError, match="analog_mac must be finite"):
        nt.Prices(analog_mac=-1)
    with pytest.raises(TypeError, match="must be a Prices"):
        nt.cost(mlp(), torch.ones(4), {"analog_mac": 1})


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_signal_that_is_not_finite_is_refused(bad):
    x = torch.randn(8, 4)
    on_tiles = nt.deploy(mlp(), nt.Crossbar.standard(input_scaling="sample"), x)
    x[3, 1] = bad
    for model in (on_tiles, nt.add_noise(mlp(), nt.ShotNoise(10))):
        with pytest.raises(ValueError, match="NaN or infinite at 0"):
            nt.cost(model, x)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_the_precision_that_the_user_set_is_borne_and_kept(precision, monkeypatch):
    lstm, x, backends = nn.LSTM(3, 5), torch.randn(4, 2, 3), torch.backends
    monkeypatch.setattr(backends, "fp32_precision", precision)
    assert nt.cost(lstm, x).digital_macs == 8 * 20 * 8
    assert backends.fp32_precision == backends.mkldnn.fp32_precision == precision
    assert backends.mkldnn.enabled
    assert backends.cudnn.enabled


HARDWARE = {
    "sites": lambda model, x: nt.add_noise(model, nt.Noise(additive=0.1)),
    "cells": lambda model, x: nt.add_weight_noise(model, nt.WeightNoise(0.1, read=0.1)),
    "tiles": lambda model, x: nt.deploy(model, nt.Crossbar.standard(), x),
}


@pytest.mark.parametrize("prepare", HARDWARE.values(), ids=HARDWARE)
def test_a_product_is_analog_by_its_matrix_and_not_by_where_it_runs(prepare):
    def counted(model, x):
        found = nt.cost(prepare(model.eval(), x), x)
        return found.macs, found.digital_macs

    weights, attention = 512 * (4 * 32 * 32 + 2 * 32 * 64), 2 * 512 * 512 * 32
    encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    assert counted(encoder, torch.randn(1, 512, 32)) == (weights + attention, attention)
    parent = Calls(
        lambda m, x: (y := nn.functional.linear(x, m.fc.weight)) @ y.T, fc=nn.Linear(4, 6)
    )
    assert counted(parent, torch.randn(3, 4)) == (3 * 4 * 6 + 3 * 6 * 3, 3 * 6 * 3)
    upward = nn.ConvTranspose2d(32, 16, 2, 2)
    assert counted(upward, torch.randn(2, 32, 5, 5)) == (2 * 25 * 32 * 16 * 4, 0)
    lstm = nn.LSTM(3, 5, proj_size=2)
    assert counted(lstm, torch.randn(4, 1, 3)) == (4 * (20 * (3 + 2) + 5 * 2), 0)
