"""A cell sees every matrix as (..., outputs, inputs), and each weight keeps its draws."""

import json
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

import noisytorch as nt
from tests.models import Calls


@dataclass(frozen=True)
class Crosstalk(nt.CellModel):
    """Each output picks up a tenth of the one before it."""

    def apply(self, weight, age, draw):
        assert weight.is_contiguous()
        return weight + 0.1 * weight.roll(1, -2)


@dataclass(frozen=True)
class PairedCrosstalk(nt.CellModel):
    def conductances(self, weight, age, draw):
        return Crosstalk().apply(weight, age, draw) + 2, torch.full_like(weight, 2)


def loose(function, *shape):
    return lambda: Calls(lambda m, x: function(x, m.weight), weight=nn.Parameter(torch.ones(shape)))


# Each has 5 outputs, along dimension 1 of its result.
LAYERS = {
    "linear": (lambda: nn.Linear(4, 5, False), (3, 4)),
    "conv1d of gpt2": (lambda: Conv1D(5, 4), (3, 4)),
    "convolution": (lambda: nn.Conv2d(4, 5, 2, bias=False), (3, 4, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 5, 2, bias=False), (3, 4, 3)),
    "inputs first": (loose(torch.matmul, 4, 5), (3, 4)),
    "turned": (loose(lambda x, w: x @ w.t().contiguous(), 5, 5), (3, 5)),
    "weight first": (loose(lambda x, w: (w @ x.T).T, 5, 4), (3, 4)),
    "expert": (loose(lambda x, w: x @ w[1], 2, 4, 5), (3, 4)),
    "heads": (loose(lambda x, w: torch.einsum("bhi,hio->boh", x, w), 2, 4, 5), (3, 2, 4)),
    "functional": (loose(F.conv_transpose1d, 4, 5, 2), (3, 4, 3)),
}


@pytest.mark.parametrize("place", ["array", "compiled", "tiles", "pairs"])
@pytest.mark.parametrize("name", LAYERS)
def test_crosstalk_couples_neighbouring_outputs(name, place):
    make, shape = LAYERS[name]
    layer, twin, x = make().eval(), make(), torch.randn(shape)
    layer.weight.data.normal_().sign_()  # Every column then has the same scale.
    twin.load_state_dict(layer.state_dict())
    clean = layer(x)
    if place in ("array", "compiled"):
        nt.add_weight_noise(layer, Crosstalk())
    else:
        nt.deploy(layer, nt.Crossbar(Crosstalk() if place == "tiles" else PairedCrosstalk()), x)
    if place == "compiled":
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(layer(x), clean + 0.1 * clean.roll(1, 1))
    nt.load_noise_config(twin, json.loads(json.dumps(nt.noise_config(layer))))
    torch.testing.assert_close(nt.stored_weights(twin), nt.stored_weights(layer))


def test_the_parts_of_a_complex_weight_are_two_arrays():
    layer, x = nn.Linear(4, 5, False, dtype=torch.cfloat), torch.randn(3, 4, dtype=torch.cfloat)
    clean = layer(x)
    torch.testing.assert_close(
        nt.add_weight_noise(layer, Crosstalk())(x), clean + clean.roll(1, 1) / 10
    )


@pytest.mark.parametrize("is_on_tiles", [False, True])
@pytest.mark.parametrize("name", ["linear", "transposed", "inputs first"])
def test_a_weight_has_the_same_draws_in_any_layout(name, is_on_tiles):
    """Our own cells skip the turning, and tests/test_stored.py holds them to the release."""

    class Own(nt.CellModel):
        def apply(self, weight, age, draw):
            return weight + 0.1 * draw("programming")

    make, shape = LAYERS[name]
    layer, x, found = make().eval(), torch.randn(shape), []
    for cells in (Own(), nt.WeightNoise(0.1)):
        torch.manual_seed(1)
        nt.remove_noise(layer)
        if is_on_tiles:
            nt.deploy(layer, nt.Crossbar(cells, rows=3, columns=3), x)
        else:
            nt.add_weight_noise(layer, cells)
        found.append(layer(x))
    torch.testing.assert_close(*found)
