"""The errors that belong to a tile's converters and drivers, against their closed forms."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.devices.test_compensation import Fading, aged, layer_of
from tests.statistics import assert_mean, assert_std


@dataclass(frozen=True)
class Reference(nt.TileStage):
    """A tile's reference voltage is off, by the same factor for all of its columns."""

    spread: float

    def apply(self, signal, draw):
        return signal * (1 + self.spread * draw("reference", per="chip", shared=True))


def wire(outputs, **design):
    """A layer with one input, whose outputs are its converters' own."""
    crossbar = nt.Crossbar(input_scaling="fixed", **design)
    return nt.deploy(layer_of(torch.ones(outputs, 1)), crossbar, torch.ones(1, 1))


def gains_and_offsets(layer):
    offsets, ones = layer(torch.tensor([[0.0], [1.0]]))
    return ones - offsets, offsets


@pytest.mark.parametrize("copies", [1, 4])
def test_each_converter_has_its_own_gain_and_offset(copies):
    law = nt.Mismatch(gain=0.05, offset=0.01, relative=True)
    layer = wire(20_000, noise=law, output_range=4, copies=copies)
    gains, offsets = gains_and_offsets(layer)
    assert_mean(gains, 1)
    assert_std(gains, 0.05 / copies**0.5)
    assert_std(offsets, 0.04 / copies**0.5)
    assert_mean((gains - 1) * offsets, 0)
    assert_mean(offsets[:512] * offsets[500:1012], 0)  # The next tile has others.
    torch.testing.assert_close(layer(torch.tensor([-0.5])), offsets - gains / 2)


def test_they_belong_to_the_chip():
    layer, x = nt.program(wire(8, noise=nt.Mismatch(gain=0.1))), torch.ones(1)
    first = layer(x)
    assert torch.equal(nt.age(layer, 1000)(x), first)
    with nt.scaled_noise(layer, 2):
        torch.testing.assert_close(layer(x) - 1, 2 * (first - 1))
    assert (nt.program(layer)(x) != first).all()


def test_two_laws_of_one_kind_are_independent():
    twice = nt.Mismatch(offset=0.03) + nt.Mismatch(offset=0.04)
    assert_std(wire(20_000, noise=twice)(torch.zeros(1)), 0.05)


@pytest.mark.parametrize(("together", "first"), [(3, [0, 0, 0, 3, 3, 3, 6]), (100, [0] * 7)])
def test_columns_share_a_converter_but_not_its_fresh_noise(together, first):
    law = nt.Mismatch(gain=0.1, offset=0.1) + nt.INL(0.1)
    design = {"columns": 7, "columns_per_adc": together, "output_range": 3}
    out = wire(14, noise=law, **design)(torch.tensor([0.7])).view(2, 7)
    assert torch.equal(out, out[:, first])
    assert len(out.unique()) == 2 * len(set(first))
    assert len(wire(14, noise=nt.Noise(additive=0.1), **design)(torch.ones(1)).unique()) == 14


def test_a_shared_draw_of_a_stage_belongs_to_its_tile():
    out = wire(40_000, columns=2, stages=Reference(0.1))(torch.ones(1))
    assert torch.equal(out[::2], out[1::2])
    assert_std(out[::2], 0.1)


@pytest.mark.parametrize("is_on_tiles", [False, True])
def test_the_curves_of_inl(is_on_tiles):
    x = torch.linspace(-1, 1, 101)[:, None]
    if is_on_tiles:
        errors = wire(15_000, noise=nt.INL(0.01), output_range=1)(x) - x
    else:
        model = nt.add_noise(layer_of(torch.full((15_000, 1), 3.0)), nt.INL(0.01))
        errors = nt.calibrate(model, x)(x) / 3 - x
    assert errors[[0, -1]].abs().max() < 1e-6
    assert_mean(errors[:-1].square().mean(0), 1e-4)
    assert_std(errors[50], 0.01 * (15 / 16) ** 0.5)
    assert errors.diff(n=2, dim=0).abs().max() < 0.02 * errors.abs().max()


def test_inl_needs_a_range_and_a_real_signal():
    assert nt.Crossbar(noise=nt.INL(0.01)).calibrates_outputs
    with pytest.raises(ValueError, match="std must be"):
        nt.INL(-1)
    site = nt.NeuronNoise(nt.INL(0.01))
    site.range = nt.Range(1.0)
    with pytest.raises(TypeError, match="complex"):
        site(torch.ones(3, dtype=torch.complex64))


@pytest.mark.parametrize(
    ("law", "variance"),
    [
        (nt.Noise(additive=0.1), lambda w, u: 0.01 * w.square().sum(1)),
        (nt.Noise(multiplicative=0.1), lambda w, u: 0.01 * w.square() @ u.square()),
        (nt.Noise(correlated_additive=0.1), lambda w, u: 0.01 * w.sum(1).square()),
    ],
)
@pytest.mark.parametrize("signs", ["pair", "offset"])
def test_input_noise_has_its_closed_form(law, variance, signs):
    weight, x = torch.randn(3, 12), torch.randn(12)
    layer = nt.deploy(layer_of(weight), nt.Crossbar(rows=6, input_noise=law, signs=signs), x)
    expected = 0
    for w, u in zip(weight.chunk(2, 1), x.chunk(2), strict=True):
        # The digital side knows nothing of the noise, so the offset passes it on too.
        w = w + w.abs().amax(1, keepdim=True) * (signs == "offset")
        expected += variance(w, u / u.abs().max()) * u.abs().max() ** 2
    assert_std(found := layer(x.expand(15_000, 12)), expected.sqrt())
    assert_mean(found, weight @ x)


def test_input_noise_comes_after_the_converter():
    layer = wire(1, input_bits=2, input_noise=nt.Noise(additive=0.01))
    assert_std(found := layer(torch.full((15_000, 1), 0.7)), 0.01)
    assert_mean(found, 1)


def test_each_row_of_each_tile_has_its_own_driver():
    crossbar = nt.Crossbar(columns=2, rows=100, input_noise=nt.Mismatch(gain=0.1))
    gains = nt.deploy(layer_of(torch.ones(400, 100)), crossbar, torch.ones(100))(torch.eye(100))
    assert torch.equal(gains[:, ::2], gains[:, 1::2])
    assert_std(gains[:, ::2].flatten(), 0.1)
    assert len(gains.unique()) > 19_000


def test_drift_is_measured_through_the_chip_s_converters():
    """A gain cancels between the two readings, and an offset does not."""
    design = {"columns": 1, "input_scaling": "fixed", "noise": nt.Mismatch(gain=0.1, offset=0.1)}
    layer = aged(torch.ones(50, 1), nt.Crossbar(Fading(), **design), 0)
    offsets = layer(torch.zeros(1))
    size = nt.noise_config(layer)["sources"][0]["matrices"][0]["input_ranges"][0]
    gains = (layer(torch.tensor([size])) - offsets) / size
    factors = (gains + offsets / size) / (gains / 2 + offsets / size)
    torch.testing.assert_close(nt.stored_weights(nt.age(layer, 1))["weight"][:, 0], factors / 2)


def test_drift_is_measured_through_the_chip_s_drivers():
    class TopFades(Fading):
        def apply(self, weight, age, draw):
            return weight.clamp(max=0.5 if age else 1)

    weight = torch.tensor([1.0, 0.5, 0.5]).repeat(50, 1)
    crossbar = nt.Crossbar(TopFades(), columns=1, input_noise=nt.Mismatch(gain=0.1))
    layer = aged(weight, crossbar, 0)
    first, held = layer(torch.eye(3)).T, nt.stored_weights(nt.age(layer, 1))["weight"]
    torch.testing.assert_close(held[:, 0], 0.5 / (1 - first[:, 0] / 2 / first.sum(1)))


def test_a_draw_that_the_chip_lacks_is_refused():
    class Sly(nt.NoiseLaw):
        def apply(self, signal, draw):
            return signal + draw("sly", per="chip") if draw.on_tile else signal

    with pytest.raises(RuntimeError, match="in every call of apply"):
        wire(2, noise=Sly())(torch.ones(1))


def test_blame_names_each_error_apart():
    noise = nt.Mismatch(gain=0.02, offset=0.01) + nt.INL(0.01) + nt.Noise(additive=0.015)
    design = {"output_range": 2, "input_noise": nt.Noise(additive=0.02), "columns": 10}
    x = torch.linspace(-1, 1, 64)[:, None]
    report, u = nt.blame(wire(1000, noise=noise, **design), x), x / 2
    parts = {
        "gain mismatch": 0.02**2 * x.square().mean().item(),
        "offset mismatch": 0.01**2,
        "INL": 0.02**2 * ((1 - u**2) ** 2 * (15 + 105 * u**2) / 16).mean().item(),
        "additive": 0.015**2,
        "input additive": 0.02**2,
    }
    assert report.total == pytest.approx(sum(parts.values()), rel=0.03)
    found = {cause: share * report.total for cause, share in report.by_cause.items()}
    assert found == pytest.approx(parts, rel=0.08)


def test_predictions_and_the_penalty_count_them_over_many_chips():
    noise = nt.Mismatch(gain=0.08, offset=0.03)
    layer = wire(3, noise=noise, input_noise=nt.Mismatch(offset=0.05), columns_per_adc=2)
    x, std = torch.tensor([[0.5]]), 0.005**0.5
    report = nt.predict_snr(layer, x, rtol=0.005)
    torch.testing.assert_close(report.std, torch.full((1, 3), std), rtol=0.02, atol=0)
    shares = {"gain mismatch": 0.32, "offset mismatch": 0.18, "input offset mismatch": 0.5}
    assert report.budget[""] == pytest.approx(shares, abs=0.02)
    sampled = nt.measure_snr(layer, x, repeats=20_000)
    torch.testing.assert_close(sampled.std, report.std, rtol=0.03, atol=0)
    assert nt.noise_penalty(layer, x, probes=3).item() == pytest.approx(std**2)
    one = nt.predict_snr(nt.program(layer), x)
    torch.testing.assert_close(one.mean, layer(x))
    assert not one.std.any()
    assert nt.noise_penalty(layer.requires_grad_(), x) == 0


def test_a_training_step_has_its_own_converters_and_their_gradient():
    layer = nt.deploy(
        nn.Linear(1, 5, bias=False), nt.Crossbar(noise=nt.Mismatch(gain=0.1)), x := torch.ones(1)
    )
    gains = []
    for _ in range(2):
        layer.zero_grad()
        (out := layer(x)).sum().backward()
        gains.append(out.detach() / layer.weight.detach()[:, 0])
        torch.testing.assert_close(layer.weight.grad[:, 0], gains[-1])
    assert (gains[0] != gains[1]).all()
