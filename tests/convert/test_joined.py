"""Where the weights of several layers are joined, each keeps its own noise, or its exclusion."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import noisytorch as nt
from tests.models import Calls
from tests.statistics import assert_std

X = torch.tensor([[0.5, -1.0, 2.0, 0.25]])
MANY = X.repeat(40_000, 1)
ADDITIVE = nt.Noise(additive=0.1)

# Each is x @ a.T beside x @ b.T.
BESIDE = {
    "linear": lambda x, a, b: F.linear(x, torch.cat([a, b]), torch.zeros(6)),
    "transposed": lambda x, a, b: x @ torch.vstack([a, b]).T,
    "of transposes": lambda x, a, b: torch.addmm(torch.zeros(1), x, torch.cat([a.T, b.T], dim=1)),
    "cast": lambda x, a, b: (x.double() @ torch.concat([a, b], -2).double().t()).float(),
    "masked": lambda x, a, b: x @ (torch.cat([a, b]) * torch.ones(6, 4)).T,
    "nested": lambda x, a, b: x @ torch.cat([torch.cat([a[:1], a[1:]]), b]).T,
    "stacked": lambda x, a, b: torch.einsum("bi,koi->bko", x, torch.stack([a, b])).flatten(1),
    "batched": lambda x, a, b: (x @ torch.stack([a, b]).mT).transpose(0, 1).flatten(1),
    "summed": lambda x, a, b: (x[:, None] * torch.cat([a, b])).sum(-1),
    "convolution": lambda x, a, b: F.conv1d(x[..., None], torch.cat([a, b]).unsqueeze(-1))[..., 0],
}
# Each is x @ a.T + x @ b.T.
ADDED = {
    "linear": lambda x, a, b: F.linear(x.repeat(1, 2), torch.hstack([a, b]), torch.zeros(3)),
    "stacked": lambda x, a, b: torch.einsum("bi,koi->bo", x, torch.stack([a, b])),
    "convolution": lambda x, a, b: F.conv1d(
        x.repeat(1, 2)[..., None], torch.cat([a[..., None], b[..., None]], 1)
    )[..., 0],
}


def joining(way):
    layers = {name: nn.Linear(4, 3, bias=False) for name in "ab"}
    return Calls(lambda m, x: way(x, m.a.weight, m.b.weight), **layers).eval()


@pytest.mark.parametrize("way", BESIDE.values(), ids=BESIDE)
def test_layers_side_by_side(way):
    model = nt.set_noise(nt.add_noise(joining(way), ADDITIVE), ADDITIVE.scaled(2), "b")
    assert_std(model(MANY), [0.1] * 3 + [0.2] * 3)
    assert nt.audit(model, X).ok
    nt.add_weight_noise(nt.remove_noise(model), nt.WeightNoise(programming=0.2), exclude="a")
    torch.testing.assert_close(model(X), torch.cat([X @ model.a.weight.T, model.b(X)], 1))
    assert nt.audit(model, X).clean_weights == ["a.weight"]


@pytest.mark.parametrize("way", ADDED.values(), ids=ADDED)
def test_layers_whose_results_add(way):
    model = nt.set_noise(nt.add_noise(joining(way), ADDITIVE), ADDITIVE.scaled(2), "b")
    assert_std(model(MANY), 0.05**0.5)
    nt.add_weight_noise(nt.remove_noise(model), nt.WeightNoise(programming=0.2), exclude="b")
    torch.testing.assert_close(model(X), model.a(X) + X @ model.b.weight.T)


def filled(x, a, b):
    both = torch.zeros(6, 4)
    both[:3], both[3:] = a, b
    return x @ both.T


@pytest.mark.parametrize(
    "way",
    [
        lambda x, a, b: x.repeat(1, 2) @ torch.block_diag(a, b).T,
        lambda x, a, b: x @ torch.cat([a, b]).view(4, 6),
        lambda x, a, b: x @ torch.cat([a, b])[2:].T,
        filled,
    ],
)
def test_parts_that_cannot_be_told_apart_raise(way):
    with pytest.raises(RuntimeError, match=r"'a' and matrix 'b' went into a joined"):
        nt.add_noise(joining(way), ADDITIVE)(X)
    with pytest.raises(RuntimeError, match="joined"):
        nt.add_noise(joining(way), ADDITIVE, exclude="a")(X)


@pytest.mark.parametrize("exclude", [None, "cls.predictions.decoder", "cls.predictions.dense"])
def test_the_head_of_mobilebert(exclude):
    sizes = {"hidden_size": 16, "embedding_size": 8, "intra_bottleneck_size": 8}
    config = hf.MobileBertConfig(vocab_size=30, num_hidden_layers=1, intermediate_size=8, **sizes)
    plain, ids = hf.MobileBertForMaskedLM(config).eval(), torch.randint(30, (4, 8))
    found = nt.audit(nt.add_noise(copy.deepcopy(plain), ADDITIVE, exclude=exclude), ids)
    assert (found.unused_sites, found.clean_weights) == ([], [f"{exclude}.weight"] * bool(exclude))
    model = nt.deploy(copy.deepcopy(plain), nt.Crossbar(weight_bits=3), ids, exclude=exclude)
    stored = nt.stored_weights(model)
    for name in ("cls.predictions.decoder", "cls.predictions.dense"):
        assert (f"{name}.weight" in stored) == (name != exclude)
    expected = torch.func.functional_call(plain, stored, ids, tie_weights=False).logits
    torch.testing.assert_close(model(ids).logits, expected)


def test_a_join_compiles_as_one_graph():
    model = nt.set_noise(
        nt.add_noise(joining(BESIDE["transposed"]), ADDITIVE), ADDITIVE.scaled(2), "b"
    )
    torch.compiler.reset()
    assert_std(torch.compile(model, fullgraph=True, backend="eager")(MANY), [0.1] * 3 + [0.2] * 3)
