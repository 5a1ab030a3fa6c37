"""Sampling's faster forms give what torch's own operations give, and keep the batch whole."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

import noisytorch as nt
from noisytorch._compat import tree_leaves
from noisytorch._launcher.cpu import Kernels
from noisytorch.devices.tiles import call
from noisytorch.snr import sampler
from noisytorch.snr.fast_steps import FastSteps
from tests.models import ALL_FOUR, Calls, mlp
from tests.statistics import assert_std

PASSES = 3


def assert_same(function, batch, gradient=False):
    batch.requires_grad_(gradient)
    with torch.set_grad_enabled(gradient):
        each = zip(*(tree_leaves(function(one)) for one in batch), strict=True)
        expected = [torch.stack(parts) for parts in each]
        with FastSteps():
            found = tree_leaves(torch.func.vmap(function)(batch))
    torch.testing.assert_close(found, expected)
    if gradient:
        slopes = (torch.autograd.grad(out[0].square().sum(), batch) for out in (found, expected))
        torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_layers(kind, gradient):
    for options in ({}, {"batch_first": True, "bidirectional": True, "num_layers": 2}):
        assert_same(layer := kind(2, 3, **options), torch.randn(PASSES, 4, 5, 2), gradient)
        assert_same(layer, torch.randn(PASSES, 4, 2), gradient)

    def packed(rows):
        out, final = layer(PackedSequence(rows, torch.tensor([3, 2, 1])))
        return out.data, final

    assert_same(packed, torch.randn(PASSES, 6, 2), gradient)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_cells(bias, gradient):
    cells = [kind(16, 20, bias) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)]
    for cell in (*cells, nn.RNNCell(16, 20, bias, "relu")):
        assert_same(lambda x, c=cell: c(x, c(x)), torch.randn(PASSES, 400, 16), gradient)


def test_products_and_tanh():
    weight, bias = torch.randn(17, 33) / 6, torch.randn(17)
    forms = (
        lambda x: F.linear(x, weight, bias),
        lambda x: x @ weight.T,
        lambda x: weight @ x if x.ndim == 1 else weight @ x.mT,
        lambda x: (x * torch.tensor([1e-20, torch.inf, 1.0] * 11)).tanh(),
    )
    for form in forms:
        assert_same(form, torch.randn(501, 33))
        assert_same(form, torch.randn(33, 200, PASSES).permute(2, 1, 0))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, nn.LSTM, nn.GRU])
def test_no_operation_runs_once_for_each_pass(kind, monkeypatch):
    def run(model, x):
        calls.append(x)
        signal = model.site(x)
        if isinstance(model.layer, nn.RNNBase):
            return model.layer(signal)[0]
        return tree_leaves(model.layer(signal, model.layer(signal)))[0]

    calls, model = [], Calls(run, site=nt.NeuronNoise(ALL_FOUR), layer=kind(2, 3))
    monkeypatch.setattr(sampler, "without_vmap_warnings", contextlib.nullcontext)
    with warnings.catch_warnings():  # `vmap` warns if it loops, and an error ends the batching.
        warnings.filterwarnings("error", "There is a performance drop")
        nt.measure_snr(model, torch.randn(2, 2), repeats=200)
    assert len(calls) < 10


def test_passes_on_one_chip_share_one_fused_read(monkeypatch):
    x, reads, read = torch.randn(2, 4), [], call.read_fused
    model = nt.deploy(mlp(), nt.Crossbar(input_bits=8, output_bits=8, read_noise=0.05), [x])
    monkeypatch.setattr(call, "read_fused", lambda *a: reads.append(1) or read(*a))
    report = nt.measure_snr(model, x, repeats=10_000)
    assert len(reads) == 2
    report = nt.measure_snr(model, x, repeats=200_000)
    assert_std(model.eval()(x.expand(20_000, 2, 4)), report.std)


def test_sites_take_whole_batches_of_passes(monkeypatch):
    x, calls, run = torch.randn(2, 4), [], Kernels.noise
    model = nt.add_noise(mlp(), nt.Noise(additive=0.1))
    monkeypatch.setattr(Kernels, "noise", lambda *a: calls.append(a[1]) or run(*a))
    assert nt.measure_snr(model, x, repeats=300).std.all()
    assert sum(len(signal) == 300 for signal in calls) >= 2


def test_read_noise_by_steps_agrees_with_a_batch_of_sequences():
    layer = nt.add_weight_noise(nn.GRU(2, 3, bidirectional=True), nt.WeightNoise(read=0.2)).eval()
    x = torch.randn(4, 1, 2)
    report = nt.measure_snr(layer, x, repeats=200_000)
    assert_std(layer(x.expand(4, 40_000, 2))[0].transpose(0, 1), report.std[:, 0])
