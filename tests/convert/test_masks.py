"""A site at a mask takes the mask's pixels for its neurons."""

import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.models import Calls
from tests.statistics import assert_std

GLOBAL_PHASE = nt.PhaseNoise(0, correlated=0.5)


def parameter():
    return nn.Parameter(torch.rand(16, 16))


MASKS = {
    "parameter": lambda: Calls(lambda m, x: x * torch.exp(1j * m.phase), phase=parameter()),
    "buffer": lambda: Calls(lambda m, x: m.gain * x, gain=nn.Buffer(torch.rand(1, 16, 16))),
    "attribute": lambda: Calls(lambda m, x: x.clone().mul_(m.gain), gain=torch.rand(16, 16)),
    "flat": lambda: Calls(
        lambda m, x: x * (1j * m.phase.view(16, 16)).exp(), phase=nn.Parameter(torch.rand(256))
    ),
    "polar": lambda: Calls(
        lambda m, x: torch.polar(x.abs(), x.angle() + m.phase), phase=parameter()
    ),
    "lens": lambda: Calls(lambda m, x: torch.fft.fft2(x)),
}


def intensity(m, x):
    return torch.fft.fft2(m.mask(x), norm="ortho").abs().square()


@pytest.mark.parametrize("batch", [(), (3,), (16,), (2, 1)])
@pytest.mark.parametrize("build", MASKS.values(), ids=MASKS)
def test_a_global_phase_leaves_the_intensity_alone(build, batch):
    model = Calls(intensity, mask=build())
    field = torch.randn(*batch, 16, 16, dtype=torch.complex128)
    clean = model(field)
    nt.add_noise(model, GLOBAL_PHASE, after="mask")
    for _ in range(2):
        torch.testing.assert_close(model(field), clean)


def test_each_field_has_a_draw_and_each_pixel_a_gain():
    mask = Calls(lambda m, x: x * m.gain, gain=nn.Buffer(torch.ones(4, 4)))
    model = nt.add_noise(nn.Sequential(mask), nt.Noise(correlated_additive=0.1), after="0")
    assert_std(model(torch.zeros(40_000, 4, 4)).mean((1, 2)), 0.1)
    gains = nt.set_noise(model, nt.Mismatch(gain=0.1)).eval()(torch.ones(2, 4, 4))
    assert gains[0].unique().numel() == 16
    assert torch.equal(gains[0], gains[1])


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_site_that_runs_before_any_mask_asks_for_neuron_dims(batch):
    model = Calls(intensity, mask=MASKS["parameter"]())
    field = torch.randn(*batch, 16, 16, dtype=torch.complex128)
    clean = model(field)
    nt.add_noise(model, GLOBAL_PHASE, before="mask")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"neuron_dims=\(-2, -1\)"):
            model(field)
    nt.add_noise(nt.remove_noise(model), GLOBAL_PHASE, before="mask", neuron_dims=(-2, -1))
    torch.testing.assert_close(model(field), clean)
    nt.add_noise(nt.remove_noise(model), nt.PhaseNoise(0.1), before="mask")(field)
    torch.testing.assert_close(nt.set_noise(model, GLOBAL_PHASE)(field), clean)


def test_a_table_of_positions_leaves_each_token_its_own_draw():
    def forward(m, ids):
        return m.act(m.embedding(ids) + m.position)

    members = {"embedding": nn.Embedding(2, 16), "position": parameter(), "act": nn.Identity()}
    model, ids = Calls(forward, **members).double(), torch.zeros(3, 16, dtype=torch.long)
    clean = model(ids)
    nt.add_noise(model, nt.Noise(correlated_additive=1), after="act")
    assert (model(ids) - clean).round(decimals=7).unique().numel() == 3 * 16
