"""Published cells and tiles, against the errors that aihwkit and CrossSim give."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import noisytorch as nt
from experiments.devices import published
from experiments.devices.peers import DAY, uniform
from tests.models import seeded
from tests.statistics import assert_mean, assert_std


@pytest.mark.parametrize("devices", published.HERMES)
def test_the_cells_of_hermes_are_those_of_aihwkit(devices):
    np.testing.assert_allclose(published.hermes(devices), published.HERMES[devices], rtol=0.02)


def test_a_product_on_hermes_is_as_precise_as_on_the_chip():
    """The paper finds one device close to weights of 3 bits, and two between 3 bits and 4."""
    one, two, three_bits, four_bits = published.hermes_product()
    assert one == pytest.approx(three_bits, rel=0.1)
    assert four_bits < two < 0.8 * three_bits


@pytest.mark.parametrize("cells", published.RERAM, ids=["2%", "0.2%"])
def test_reram_with_an_offset_is_that_of_aihwkit(cells):
    np.testing.assert_allclose(published.reram(cells), published.RERAM[cells], rtol=0.04)


@pytest.mark.parametrize("signs", published.SONOS)
def test_sonos_is_that_of_crosssim(signs):
    np.testing.assert_allclose(published.sonos(signs), published.SONOS[signs], rtol=0.04)


@pytest.mark.parametrize(("current", "shift"), [(100, 4.1), (800, -15.2), (1600, -40.7)])
def test_sonos_at_one_level_after_five_days(current, shift):
    """The shifts are those of CrossSim's polynomial, in nanoamperes."""
    weight = torch.full((200, 101), current / 1600)
    weight[:, 0] = 1
    layer = published.on_tiles(weight, nt.Crossbar(nt.SONOS()))
    first, later = (1600 * published.held(layer, age)[:, 1:].flatten() for age in (0, 5 * DAY))
    assert_mean(first, current)
    assert_std(first, 19.887 * (1 - np.exp(-current / 176.31)))
    assert later.mean().item() == pytest.approx(current + shift, abs=1.5)
    assert_std(later, 34.579 * (1 - np.exp(-(current + shift) / 207.34)))
    assert_mean((later - first) * (first - current), 0)  # A cell keeps its programming error.


def test_sram_is_exact_while_its_converters_count_single_cells():
    weight, x = torch.randint(-7, 8, (5, 127)).float(), torch.randint(-15, 16, (9, 127)).float()
    weight[:, 0], x[:, 0] = 7, 15
    layer = published.on_tiles(weight, nt.Crossbar.sram(5, 4, output_range=127), x)
    torch.testing.assert_close(layer(x), x @ weight.T, rtol=0, atol=1e-3)
    assert nt.cost(layer, x).analog_macs == 4 * 3 * 9 * weight.numel()
    assert nt.Crossbar.sram().slice_bits == nt.Crossbar.sram().input_slice_bits == [1] * 7


@pytest.mark.parametrize(
    "crossbar",
    [nt.Crossbar.hermes(2), nt.Crossbar.sram(), nt.Crossbar(nt.SONOS(drift_compensation=True))],
    ids=["hermes", "sram", "sonos"],
)
def test_a_config_stores_it(crossbar):
    layer, x = nt.age(published.on_tiles(uniform(4, 9), crossbar), DAY), uniform(3, 9)
    twin = nn.Linear(9, 4, bias=False).requires_grad_(False).eval()
    twin.load_state_dict(layer.state_dict())
    nt.load_noise_config(twin, json.loads(json.dumps(nt.noise_config(layer))))
    assert torch.equal(seeded(twin, x), seeded(layer, x))


def test_what_was_never_measured_is_refused():
    with pytest.raises(ValueError, match="devices must be at most 2"):
        nt.Crossbar.hermes(4)
    with pytest.raises(ValueError, match="full_current must be from 1 to 1,750 nanoamperes"):
        nt.SONOS(full_current=1.6e-6)
    with pytest.raises(ValueError, match="measured for 5 days"):
        nt.age(published.on_tiles(uniform(2, 3), nt.Crossbar(nt.SONOS())), 6 * DAY)
