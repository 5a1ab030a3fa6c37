"""The analyses on a device that has no float64 give what they give on the CPU."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import noisytorch as nt
from noisytorch.devices.tiles import mapping
from noisytorch.noise import draws, philox
from tests.models import ALL_FOUR, mlp, seeded
from tests.other_device import CPU, DEVICE, OtherDevice
from tests.snr.checks import flat
from tests.statistics import SIGMAS

MILD = ALL_FOUR.scaled(0.3)


@pytest.fixture(autouse=True)
def _not_quite_meta(monkeypatch):
    """The stand-in has meta's name, but has values. It gets the CPU's draws, which are quick."""

    def normals(key, stream, size, device):
        return draws._normals(torch.as_tensor(key), stream, size, CPU).to(device)

    monkeypatch.setattr(draws, "_empty_normals", normals)
    monkeypatch.setattr(draws, "portable_normals", lambda k, s, n, d: normals(k, s, [n], d))
    monkeypatch.setattr(mapping, "_sylvester", mapping._sylvester.__wrapped__)


def on_both(run, build=mlp, shape=(64, 4)):
    """Return `run(model, x)` on the CPU, and on the stand-in."""
    model, x = seeded(build).eval(), seeded(torch.randn, shape)
    expected = seeded(run, seeded(build).eval(), x)
    with OtherDevice():
        return expected, seeded(run, model.to(DEVICE), x.to(DEVICE))


def with_sites(model, x):
    return nt.add_noise(model, MILD)


def with_converters(model, x):
    return nt.calibrate(nt.add_noise(model, MILD), x, input_bits=5, output_bits=5)


def with_cells(model, x):
    return nt.add_weight_noise(model, nt.WeightNoise(0.05, read=0.02, stuck=0.01))


def on_tiles(model, x):
    return nt.age(nt.deploy(model, nt.Crossbar.standard(), x), 3600)


def layer():
    return nn.Linear(4, 3)


def linear():
    return mlp(activation=nn.Identity)


@pytest.mark.parametrize(
    ("build", "prepare", "method"),
    [
        (linear, with_sites, "exact"),
        (mlp, with_sites, "gradient"),
        (mlp, with_sites, "sampled"),
        (lambda: nn.GRU(4, 3), with_sites, "sampled"),
        (mlp, with_converters, "sampled"),
        (layer, with_cells, "sampled"),
        (layer, on_tiles, "sampled"),
        (mlp, with_sites, "measure"),
    ],
)
def test_the_snr_functions(build, prepare, method):
    def run(model, x):
        prepare(model, x)
        if method == "measure":
            report = nt.measure_snr(model, x.cpu().numpy().astype(np.float64), repeats=30_000)
        else:
            report = nt.predict_snr(model, x, method=method, rtol=0.005)
        assert report.std.device == report.mean_error.device == x.device
        assert "SNR" in str(report)
        return report.std.to(CPU), report.std_error.to(CPU), report

    (std, error, report), (found, own_error, own) = on_both(run, build, (2, 4))
    assert ((found - std).abs() <= SIGMAS * error.hypot(own_error) + 1e-6).all()
    if method != "measure":
        tolerance = SIGMAS * (report.budget_error + own.budget_error) + 1e-6
        assert flat(own.budget) == pytest.approx(flat(report.budget), abs=tolerance)


def test_an_output_that_seldom_moves_or_never():
    def run(model, x):
        nt.add_noise(model, nt.Noise(additive=0.1))
        dead = nt.measure_snr(model, x, output=lambda y: (y - 9).relu())
        still = nt.predict_snr(model, x, output=torch.zeros_like)
        return float(dead.std.max()), float(still.std.max())

    assert on_both(run, shape=(2, 4)) == ((0, 0), (0, 0))


def test_a_chips_draws():
    with OtherDevice():
        found = philox.portable_normals(5, 1, 100, DEVICE).cpu()
    torch.testing.assert_close(found, draws._normals(torch.tensor(5), 1, [100], CPU))


@pytest.mark.parametrize("prepare", [with_sites, with_converters])
def test_a_plan_for_the_snr(prepare):
    plan, own = on_both(lambda m, x: nt.plan_mitigation(prepare(m, x), x, extra_neurons=1.0), layer)
    tolerance = SIGMAS / 2 * (plan.gain_error + own.gain_error) + 1e-4  # Each is two errors.
    assert own.predicted_gain == pytest.approx(plan.predicted_gain, abs=tolerance)
    assert own.predicted_gain > 1.05


@pytest.mark.parametrize("prepare", [with_converters, with_cells, on_tiles])
def test_blame(prepare):
    found, own = on_both(
        lambda m, x: nt.blame(prepare(m, x), x, loss="kl", chips="one"), layer, (512, 4)
    )
    assert own.total == pytest.approx(
        found.total, abs=SIGMAS * (found.total_error + own.total_error)
    )
    gaps = Counter(flat(own.shares))
    gaps.subtract(flat(found.shares))
    assert max(map(abs, gaps.values())) <= SIGMAS * (found.share_error + own.share_error)


def test_precondition_and_a_plan_for_a_loss():
    def run(model, x):
        nt.precondition(on_tiles(model, x), x, loss="kl")
        return nt.plan_mitigation(model, x, extra_cells=1.0, loss="kl", chips="one", rtol=0.2)

    plan, own = on_both(run, layer, (512, 4))
    tolerance = SIGMAS * (plan.loss_error + own.loss_error)
    assert own.predicted_loss == pytest.approx(plan.predicted_loss, abs=tolerance)
    assert own.predicted_loss < own.present_loss


@pytest.mark.parametrize("prepare", [with_converters, on_tiles])
def test_evaluate_and_the_tolerance(prepare):
    def run(model, x):
        clean = model(x).detach()

        def closeness(model):
            return 1 - (model(x) - clean).square().mean() / clean.square().mean()

        loss = 1 - nt.evaluate(prepare(model, x), closeness, chips=3).values.mean()
        return float(loss), nt.noise_tolerance(model, closeness, max_drop=0.2)

    expected, found = on_both(run, layer, (2000, 4))
    assert found == pytest.approx(expected, rel=0.1)


def test_every_call_takes_a_loader_on_the_cpu():
    def run(model, x):
        loader = DataLoader(TensorDataset(x.cpu().double(), torch.zeros(len(x))), 128)
        nt.precondition(nt.deploy(model, nt.Crossbar(weight_bits=4), loader), loader)
        report = nt.training.adapt(model, loader, steps=1, trainable="biases", learning_rate=1e-9)
        plan = nt.plan_mitigation(model, loader, extra_cells=0)
        found = nt.blame(model, loader).total, report.before, plan.present_loss
        nt.calibrate(nt.add_noise(model, MILD), loader)
        return *found, nt.cost(model, x.cpu()).energy, nt.noise_sites(model)[""].range.full_scale

    expected, found = on_both(run, layer, (256, 4))
    assert found == pytest.approx(expected, rel=1e-3)


def test_nested_inputs_are_moved_and_lengths_stay_on_the_cpu():
    class Packing(nn.GRU):
        def forward(self, batch, lengths, mask=None):
            seen.append([x.device for x in (batch["x"][0], lengths, mask)])

    seen, x, lengths = [], torch.ones(2, 3, 4), torch.tensor([3, 2])
    with OtherDevice():
        model, there = Packing(4, 4).to(DEVICE), x.to(DEVICE)
        nt.cost(model, ({"x": [x]}, lengths, x))
        nt.cost(model, {"batch": {"x": [there]}, "lengths": lengths, "mask": x})
    assert seen == [[DEVICE, CPU, DEVICE], [DEVICE, CPU, CPU]]
