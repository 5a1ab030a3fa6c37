"""A new stage of a tile is one class, and every analysis then sees it."""

import json
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.models import seeded
from tests.statistics import SIGMAS, assert_std


@dataclass(frozen=True)
class SupplySag(nt.TileStage):
    """The supply falls with the mean input, and hums."""

    depth: float
    hum: float

    def apply(self, signal, draw):
        load = draw.tile.inputs.abs().mean(-1, keepdim=True)
        return signal * (1 - self.depth * load) + self.hum * load * draw("hum")

    def energy(self, prices):
        return 2e-12


@dataclass(frozen=True)
class Jitter(nt.TileStage):
    level: float
    acts_on = "inputs"

    def apply(self, signal, draw):
        return signal + self.level * draw("jitter")

    def energy(self, prices):
        return 5e-12


WEIGHT = torch.tensor([[2.0, -1.0, 0.5, 0.0], [0.25, 0.5, -0.5, 0.5]])
X = torch.tensor([[4.0, -2.0, 1.0, 1.0]])  # Scaled by its peak, its mean magnitude is 0.5.
IDEAL, SCALES = X @ WEIGHT.T, 4 * WEIGHT.abs().amax(1)
SAG, HUM, JITTER = 0.2 * 0.5 * IDEAL, 0.1 * 0.5 * SCALES, 0.03 * 4 * WEIGHT.norm(dim=1)


def layer(*stages, **design):
    model = nn.Linear(4, 2, bias=False).eval()
    model.weight.data.copy_(WEIGHT)
    return nt.deploy(model, nt.Crossbar(stages=stages, **design), X)


def test_a_pass_and_its_scale():
    torch.testing.assert_close(layer(SupplySag(0.2, 0))(X), IDEAL - SAG)
    for stage, std in (SupplySag(0.2, 0.1), HUM), (Jitter(0.03), JITTER):
        assert_std((model := layer(stage))(X.repeat(40_000, 1)), std)
        with nt.scaled_noise(model, 2):
            assert_std(model(X.repeat(40_000, 1)), 2 * std)


def test_blame_names_it():
    report = nt.blame(layer(SupplySag(0.2, 0.1)), X.repeat(20_000, 1))
    parts = {"supply sag": SAG.square().mean().item(), "hum": HUM.square().mean().item()}
    assert report.total == pytest.approx(sum(parts.values()), rel=0.02)
    shares = {cause: part / report.total for cause, part in parts.items()}
    assert report.by_cause == pytest.approx(shares, abs=0.02)
    report = nt.blame(layer(Jitter(0.03), noise=nt.Noise(additive=0.03)), X.repeat(20_000, 1))
    share = JITTER.square().sum() / (JITTER.square().sum() + (0.03 * SCALES).square().sum())
    assert report.by_cause["jitter"] == pytest.approx(share.item(), abs=0.02)


@pytest.mark.parametrize(
    ("stage", "kind", "mean", "std"),
    [(SupplySag(0.2, 0.1), "hum", IDEAL - SAG, HUM), (Jitter(0.03), "jitter", IDEAL, JITTER)],
)
def test_predictions_and_the_penalty(stage, kind, mean, std):
    report = nt.predict_snr(model := layer(stage), X, rtol=0.005)
    assert ((report.std - std).abs() <= SIGMAS * report.std_error).all()
    assert ((report.mean - mean).abs() <= SIGMAS * report.mean_error + 1e-5).all()
    assert report.budget == {"": {kind: pytest.approx(1)}}
    torch.testing.assert_close(nt.noise_penalty(model, X, probes=2), std.square().mean())


def test_cost_prices_each_value_that_passes():
    more = nt.cost(layer(SupplySag(0.2, 0.1), Jitter(0.03)), X).energy - nt.cost(layer(), X).energy
    assert more == pytest.approx(2 * 2e-12 + 4 * 5e-12, abs=1e-16)


def test_a_config_stores_it():
    model = layer(SupplySag(0.2, 0.1), Jitter(0.03))
    with nt.scaled_noise(model, 2):
        twin = nt.load_noise_config(layer(), json.loads(json.dumps(nt.noise_config(model))))
        assert torch.equal(seeded(twin, X), seeded(model, X))


def test_what_is_no_stage_is_refused():
    with pytest.raises(TypeError, match="must be a TileStage"):
        nt.Crossbar(stages=[nt.Noise(additive=0.1)])
    with pytest.raises(ValueError, match="acts_on must be"):
        nt.Crossbar(stages=type("Lost", (Jitter,), {"acts_on": "rows"})(0.1))
