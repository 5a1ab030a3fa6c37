"""What `CellTable.fit` makes of a bench's readings."""

import json
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.devices.test_other_cells import held
from tests.statistics import assert_mean, assert_std

AGES = (1, 100, 1e4)
CORRELATIONS = np.array([[1, 0.6, 0.5], [0.6, 1, 0.2], [0.5, 0.2, 1]])  # No chain gives these.


def noisy(aim, std=0.02):
    return aim + std * np.random.default_rng(0).standard_normal(len(aim))


def errors_by_age(cells, ages):
    layer = nn.Linear(60_000, 1, bias=False)
    layer.weight.data.uniform_(0.3, 1)[0, 0] = 1
    nt.add_weight_noise(layer, cells)
    found = [nt.stored_weights(nt.age(layer, age))["weight"] - layer.weight for age in ages]
    return torch.cat(found).detach()


@pytest.fixture(scope="module")
def bench():
    """Errors with heavy tails, whose size belongs to the cell, with the rows in no order."""
    generator, count = np.random.default_rng(0), 40_000
    errors = generator.multivariate_normal(np.zeros(3), CORRELATIONS, count)
    errors *= 0.02 * generator.exponential(size=(count, 1)) ** 0.5
    aim = generator.uniform(0.25, 1, (count, 1)).repeat(3, 1)
    columns = {"aim": aim, "read": aim + errors, "seconds": np.tile(AGES, (count, 1))}
    table = pd.DataFrame({name: column.ravel() for name, column in columns.items()})
    return table.assign(cell=[f"cell {at // 3}" for at in table.index]).sample(
        frac=0.9, random_state=0
    )


def test_cell_ids_give_the_correlations_between_ages(bench):
    cells = nt.CellTable.fit(
        bench.aim, bench.read, bench.seconds, full_scale=1, cell_ids=bench.cell
    )
    errors = errors_by_age(cells, [*AGES, 1000])
    np.testing.assert_allclose(errors[:3].corrcoef(), CORRELATIONS, atol=0.025)
    assert_std(errors.T, 0.02)  # Also between two ages that are hardly correlated.
    without = nt.CellTable.fit(bench.aim, bench.read, bench.seconds, full_scale=1)
    assert errors_by_age(without, AGES).corrcoef().min() > 0.98


def test_ages_that_share_no_cells_go_by_one_that_does(bench):
    early = bench.aim.mul(1e6).astype(int) % 2 == 0
    some = bench[(bench.seconds == 100) | ((bench.seconds == 1) == early)]
    cells = nt.CellTable.fit(some.aim, some.read, some.seconds, full_scale=1, cell_ids=some.cell)
    assert errors_by_age(cells, AGES).corrcoef()[0, 2].item() == pytest.approx(0.12, abs=0.03)
    with pytest.raises(ValueError, match="fewer than 20 cells that link"):
        nt.CellTable.fit(some.aim, some.read, some.seconds, full_scale=1, cell_ids=some.index)


def test_every_setting_is_stored(bench):
    few, more = bench[bench.aim * 1e6 % 10 < 1], {"drift_compensation": True, "span_siemens": 4e-5}
    cells = nt.CellTable.fit(
        few.aim, few.read, few.seconds, full_scale=1, cell_ids=few.cell, **more
    )
    crossbar = nt.Crossbar.standard(cells=cells)
    assert crossbar.wires.conductance == 4e-5
    layer = nt.age(nt.deploy(nn.Linear(6, 4), crossbar, torch.ones(6)), 500)
    before, config = nt.stored_weights(layer), json.loads(json.dumps(nt.noise_config(layer)))
    after = nt.stored_weights(nt.load_noise_config(nt.remove_noise(layer), config))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize(("compensates", "gain"), [(False, 0.45), (True, 1)])
def test_a_table_can_compensate_its_drift(compensates, gain):
    aim, seconds = np.linspace(0, 1, 8000), np.tile([1, 86_400], 4000)
    read = abs(noisy(aim, 0.005)) * np.where(seconds > 1, 0.45, 1)
    cells = nt.CellTable.fit(aim, read, seconds, full_scale=1, drift_compensation=compensates)
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(32, 64)
    expected = gain * layer(x)
    nt.age(nt.deploy(layer, nt.Crossbar(cells), x), 86_400)
    assert (layer(x) - expected).norm() < 0.03 * layer.weight.norm() * 32**0.5


@pytest.mark.parametrize("weight", [0.1, 0.5, 1])
def test_drift_across_a_stretch_of_levels_is_no_spread(weight):
    aim = np.linspace(0.1, 1, 300)  # So few readings make one stretch.
    found = held(nt.CellTable.fit(aim, noisy(aim / 2, 0.01), full_scale=1), weight)
    assert found.mean().item() == pytest.approx(weight / 2, abs=0.005)
    assert found.std().item() == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("lowest", [-1, 0])
@pytest.mark.parametrize("weight", [0, 0.01, -0.5])
def test_signed_readings_keep_their_error_at_zero(weight, lowest):
    aim = np.linspace(lowest, 1, 9).repeat(40_000)
    found = held(nt.CellTable.fit(aim, noisy(aim), full_scale=1), weight, count=20_000)
    assert_std(found, 0.02)
    assert_mean(found, weight)


def test_the_two_signs_may_differ():
    aim = np.linspace(-1, 1, 9).repeat(40_000)
    cells = nt.CellTable.fit(aim, noisy(aim) * np.where(aim < 0, 0.8, 1) + 0.05, full_scale=1)
    assert_mean(held(cells, -0.5, count=10_000), -0.35)
    assert_mean(held(cells, 0.5, count=10_000), 0.55)


@pytest.mark.parametrize(
    "age", [60, np.float32(60), torch.tensor(60), timedelta(minutes=1), np.timedelta64(1, "m")]
)
def test_one_age_serves_all_readings(age):
    aim = np.linspace(0, 1, 100)
    expected = nt.CellTable.fit(aim, noisy(aim), [60] * 100, full_scale=1)
    assert nt.CellTable.fit(aim, noisy(aim), age, full_scale=1) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: 1e6 / g, "typically .* times programmed.*ohms"),
        (lambda g: 1e3 / g, "does not rise with programmed.*ohms"),
        (lambda g: g * 1e-6, "typically 1e-06 times"),
        (lambda g: g / 40, "typically 0.025 times"),
        (lambda g: -g, "does not rise"),
        (lambda g: 0 * g + 20, "does not rise"),
    ],
)
def test_readings_in_another_unit_are_refused(change, message):
    aim = np.linspace(4, 40, 500)
    with pytest.raises(ValueError, match=message):
        nt.CellTable.fit(aim, change(noisy(aim)), full_scale=40)


@pytest.mark.parametrize("levels", [[0.5], [0, 1], [0.25, 0.75], [0, 0.1, 1], [0.1, 0.2, 0.3, 0.4]])
def test_too_few_levels_are_refused(levels):
    aim = np.repeat(levels, 200)
    with pytest.raises(ValueError, match="cannot tell what cells hold"):
        nt.CellTable.fit(aim, noisy(aim), full_scale=1)
