"""A freak sample sets no range of the tiles, and all that is large for a reason does."""

import copy

import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.models import Calls, mlp

pytestmark = pytest.mark.filterwarnings("error:.*glitches")
FIXED = nt.Crossbar(input_bits=8, output_bits=8, input_scaling="fixed")


def error(clean, batches, x, precondition=False):
    model = nt.deploy(copy.deepcopy(clean), FIXED, batches)
    model = nt.precondition(model, batches) if precondition else model
    return ((model(x) - clean(x)).norm() / clean(x).norm()).item()


@pytest.mark.parametrize("precondition", [False, True])
@pytest.mark.parametrize("size", [256, 1])
def test_one_glitch_costs_nothing_and_is_named(size, precondition):
    clean, x = mlp(8, 32, 3, activation=nn.ReLU), torch.randn(256, 8)
    broken = torch.cat([1000 * x[:1], x[1:]])
    with pytest.warns(UserWarning, match="1 of 256 samples"):
        found = error(clean, list(broken.split(size)), x[1:], precondition)
    assert found == pytest.approx(error(clean, x, x[1:], precondition), rel=0.2)
    assert torch.equal(broken[0], 1000 * x[0])


def test_a_glitch_late_in_a_stream_that_is_too_long_to_keep(monkeypatch):
    monkeypatch.setattr("noisytorch.devices.ranges.glitches._MOST_VALUES", 500)
    clean, x = nn.Conv1d(2, 4, 3), torch.randn(61, 2, 20)
    with pytest.warns(UserWarning, match="1 of 61 samples"):
        assert error(clean, iter([*x[:60].split(3), 1e4 * x[60:]]), x[:60]) < 0.02


def test_events_and_a_feature_that_is_always_large_stay_in_range():
    x = torch.randn(256, 100)
    x[:12] *= 1000
    x[:, 7] *= 1000
    assert error(nn.Linear(100, 4), x, x[:12]) < 0.02


@pytest.mark.parametrize("count", [1, 32])
@pytest.mark.parametrize("layout", ["tokens", "batch first", "steps first"])
def test_a_huge_first_token_stays_in_range(layout, count):
    sizes = torch.ones(128, 1).index_fill(0, torch.tensor(0), 1000)
    head, x = nn.Linear(8, 4), sizes * torch.randn(count, 128, 8)
    if layout == "tokens":
        clean = Calls(lambda m, x: m.head(m.words(x) * sizes), words=nn.Embedding(9, 8), head=head)
        x = torch.randint(9, (count, 128))
    elif layout == "batch first":
        clean = head
    else:
        clean, x = Calls(lambda m, x: m.head(x), head=head, batch_first=False), x.transpose(0, 1)
    assert error(clean, x, x) < 0.15  # Clipping it would give 1.
