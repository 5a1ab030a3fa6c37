import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import noisytorch as nt
from noisytorch.devices.chips import cell_arrays
from tests.models import Calls, mlp, seeded, tiny_pretrained
from tests.statistics import SIGMAS, assert_mean, assert_std

PROGRAMMING = nt.WeightNoise(programming=0.1)


def held_matrix(layer):
    return layer(torch.eye(layer.in_features, dtype=layer.weight.dtype)).T.detach()


def test_programming_errors_and_stuck_cells_have_their_levels():
    layer = nn.Linear(300, 300, bias=False).eval()
    before = layer.weight.detach().clone()
    chip = held_matrix(nt.add_weight_noise(layer, nt.WeightNoise(programming=0.1, stuck=0.3)))
    assert_mean((chip == 0).flatten(), 0.3)
    assert_mean((chip - before)[chip != 0], 0)
    assert_std((chip - before)[chip != 0], 0.1 * before.abs().max())
    assert list(layer.state_dict()) == ["weight"]
    assert torch.equal(layer.weight, before)
    with nt.noiseless(layer):
        assert torch.equal(held_matrix(layer), before)
    assert torch.equal(held_matrix(nt.remove_noise(layer)), before)
    assert not layer._forward_pre_hooks


@given(
    st.integers(0, 70), st.integers(1, 70), st.sampled_from([0, 0.1]), st.sampled_from([0, 0.3, 1])
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_the_kernel_equals_the_plain_form(rows, columns, programming, stuck):
    layer = seeded(nn.Linear, columns, rows)
    (array,) = cell_arrays(nt.add_weight_noise(layer, nt.WeightNoise(programming, 0.1, stuck)))
    plain = array.stored(layer.weight, "weight", array.chip.draws(0)._replace(streams=None))
    fused = array.stored(layer.weight, "weight")
    torch.testing.assert_close(*((m.weight, m.reads[0].spread) for m in (fused, plain)))


class Masked(nn.Linear):
    def forward(self, x):
        return torch.tanh(x @ (self.weight * torch.tensor([1.0, 1, 1])).T)


def first(out):
    return out[0] if isinstance(out, tuple) else out


LAYERS = {
    "linear": (lambda: nn.Linear(3, 2), [(3,)]),
    "own forward": (lambda: Masked(3, 2), [(3,)]),
    "activation": (lambda: nt.NoisyLinear(3, 2, noise=nt.Noise(), activation=F.silu), [(3,)]),
    "conv": (lambda: nn.Conv1d(2, 4, 3, 3, 1, groups=2, padding_mode="reflect"), [(2, 2)]),
    "transposed": (lambda: nn.ConvTranspose2d(2, 2, 2, 2), [(2, 1, 1)]),
    "gpt2": (lambda: tiny_pretrained("gpt2")[0].transformer.h[0].attn.c_proj, [(8,)]),
    "gru cell": (lambda: nn.GRUCell(2, 2), [(2,), (2,)]),
    "rnn cell": (lambda: nn.RNNCell(2, 2, bias=False), [(2,), (2,)]),
    "our cell": (lambda: nt.NoisyRNNCell(2, 2, noise=nt.Noise()), [(2,), (2,)]),
    "attention": (lambda: nn.MultiheadAttention(2, 1, batch_first=True), [(1, 2)] * 3),
}


@pytest.mark.parametrize(("build", "shapes"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("kind", ["read", "programming"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_errors_equal_a_new_matrix_for_every_sample(build, shapes, kind):
    """Read noise over a batch, and programming error over chips, against literal draws."""
    layer, inputs, count = build().eval(), [torch.rand(shape) + 1 for shape in shapes], 60_000
    matrices = {n: w.detach() for n, w in layer.named_parameters() if w.ndim > 1}
    drawn = {n: w + 0.2 * w.abs().max() * torch.randn(count, *w.shape) for n, w in matrices.items()}

    def both(out):  # The sum over a sample shows the correlation between its outputs.
        return torch.cat([first(out).flatten(), first(out).sum()[None]])

    one = tuple(x[None] for x in inputs)
    with torch.no_grad():
        if isinstance(layer, nn.GRUCell | nn.RNNCell) and not isinstance(layer, nt.NoisyRNNCell):
            expected = torch.vmap(both)(literal_cell(layer, drawn, *inputs))
        else:
            layer.train()  # Torch's fused attention has no batching rule.
            expected = torch.vmap(lambda w: both(torch.func.functional_call(layer, w, one)))(drawn)
        nt.add_weight_noise(layer, nt.WeightNoise(**{kind: 0.2}))
        if kind == "read":
            batch = [x.expand(count, *x.shape).contiguous() for x in inputs]
            std = torch.vmap(both)(first(layer(*batch))).std(0)
        else:
            std = nt.measure_snr(layer, one, repeats=count, output=both).std
    # Both sides scatter alike, so shrink their difference to the error of one.
    assert_std(expected, expected.std(0) + (std - expected.std(0)) / 2**0.5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv1d(4, 6, 1),
        lambda: nn.Conv1d(4, 6, 3, padding=1, groups=2),
        lambda: nn.ConvTranspose1d(4, 6, 3, 2, groups=2),
    ],
)
def test_each_position_of_a_convolution_is_one_read(build):
    layer, x = build(), torch.rand(4, 5) + 0.5
    jacobian = torch.func.jacrev(lambda w: torch.func.functional_call(layer, {"weight": w}, x))
    std = 0.1 * layer.weight.abs().max() * jacobian(layer.weight).flatten(2).norm(dim=2).detach()
    samples = nt.add_weight_noise(layer, nt.WeightNoise(read=0.1))(x.expand(50_000, 4, 5))
    assert_std(samples, std)
    assert_std(samples.sum(-1), std.norm(dim=-1))


def literal_cell(cell, drawn, x, h):
    a, b = drawn["weight_ih"] @ x, drawn["weight_hh"] @ h
    if isinstance(cell, nn.RNNCell):
        return (a + b).tanh()
    a, b = a + cell.bias_ih, b + cell.bias_hh
    reset, keep = (a + b)[:, :4].sigmoid().chunk(2, 1)
    return (1 - keep) * (a[:, 4:] + reset * b[:, 4:]).tanh() + keep * h


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), (5, 2, 3)),
        (lambda: nn.GRU(3, 4), (5, 2, 3)),
        (lambda: nn.LSTMCell(3, 3), (3,)),
        (lambda: nn.Conv2d(2, 2, 2), (2, 3, 3)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (2, 3, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_chip_acts_as_the_plain_model_with_other_weights(build, shape):
    model, x = build().eval(), torch.randn(shape)
    plain = copy.deepcopy(model)
    nt.add_weight_noise(model, nt.WeightNoise(programming=0.1, read=1e-9))
    layers = [m for m in plain.modules() if nt.WEIGHT_LAYERS("", m)]
    for layer, array in zip(layers, [c for c in cell_arrays(model) if not c.dormant], strict=True):
        for name, weight in layer.named_parameters(recurse=False):
            if weight.ndim > 1:
                stored = array.stored(weight, name).weight
                assert not torch.equal(stored, weight)
                weight.data.copy_(stored)
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x))


def test_lazy_and_parametrized_layers_get_errors():
    for layer in (
        nn.LazyLinear(200, bias=False),
        parametrizations.weight_norm(nn.Linear(200, 200, False)),
    ):
        errors = nt.add_weight_noise(layer, PROGRAMMING)(torch.eye(200)).T - layer.weight
        assert_std(errors.flatten(), 0.1 * layer.weight.detach().abs().max())


def test_tied_layers_share_their_cells_and_a_tied_embedding_stays_clean():
    model = nn.ModuleList([nn.Embedding(3, 3), *(nn.Linear(3, 3, bias=False) for _ in range(3))])
    model[1].weight = model[2].weight = model[0].weight
    model[3].load_state_dict(model[1].state_dict())
    nt.add_weight_noise(model, PROGRAMMING)
    assert torch.equal(model[0](torch.arange(3)), model[1].weight)
    assert torch.equal(held_matrix(model[1]), held_matrix(model[2]))
    assert not torch.equal(held_matrix(model[1]), held_matrix(model[3]))
    assert model[1].weight is model[0].weight


def test_when_a_chip_is_kept_and_when_it_is_drawn():
    model, x = nt.add_weight_noise(mlp(), PROGRAMMING), torch.ones(4)
    assert not torch.equal(model(x), last := model(x))
    assert torch.equal(model.eval()(x), last)
    assert not torch.equal(held := nt.program(model)(x), last)
    model.train()(x).sum().backward()
    assert torch.equal(model(x), held)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), held)
    nt.program(model, hold=False)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(seeded(model, x), seeded(copy.deepcopy(model), x))


def test_a_step_has_one_chip_even_if_it_calls_only_parts_of_the_model():
    model = Calls(lambda m, x: (m.fc(x), m.fc(x)), fc=nn.Linear(2, 2))
    nt.add_weight_noise(model, PROGRAMMING)
    assert torch.equal(*model(torch.ones(2)))
    step = model.fc(torch.ones(2))
    assert torch.equal(model.fc(torch.ones(2)), step)
    step.sum().backward()
    assert not torch.equal(model.fc(torch.ones(2)), step)


@pytest.mark.parametrize("how", ["compiled", "frozen"])
def test_an_optimiser_step_ends_a_chip_where_no_backward_pass_shows(how):
    part = copy.deepcopy(nt.add_weight_noise(nn.ModuleList([nn.Linear(2, 2)]), PROGRAMMING))[0]
    part.weight.requires_grad_(how != "frozen")
    optimizer, outputs = torch.optim.SGD([part.bias], 0.0), []
    run = torch.compile(part, fullgraph=True, backend="aot_eager") if how == "compiled" else part
    for _ in range(3):
        outputs.append(run(torch.ones(2)).sum())
        outputs[-1].backward()
        optimizer.step()
    assert torch.stack(outputs).unique().numel() == 3


def test_a_compiled_model_ages_without_recompiling():
    model, x = nt.age(nt.add_weight_noise(mlp().eval(), nt.PCM()), 1), torch.ones(4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(nt.age(model, 1e6)(x), compiled(x))
    assert nt.noise_config(compiled)["sources"] == nt.noise_config(model)["sources"]


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(3, 2, bias=False)
        self.down, self.up = nn.Parameter(torch.ones(3, 1)), nn.Parameter(torch.ones(1, 2))

    def forward(self, x):
        return ((2 * self.weight) @ x.T).T + x @ self.down @ self.up


def test_every_matrix_of_a_subclass_is_on_the_chip_and_its_input_is_not():
    x = torch.randn(2, 3)
    assert not nt.add_weight_noise(Adapted(), nt.WeightNoise(stuck=1))(x).any()
    layer = nt.program(nt.add_weight_noise(Adapted(), PROGRAMMING))
    torch.testing.assert_close(layer(x), x @ layer(torch.eye(3)))


def test_weight_noise_leaves_the_state_of_a_parametrization_alone():
    layer = parametrizations.spectral_norm(nn.Conv1d(30, 30, 2))
    nn.init.normal_(layer.parametrizations.weight.original)
    twin = nt.add_weight_noise(copy.deepcopy(layer), PROGRAMMING)
    layer(torch.ones(30, 2)), twin(torch.ones(30, 2))
    torch.testing.assert_close(twin.state_dict(), layer.state_dict(), rtol=0, atol=0)


def test_read_noise_has_second_derivatives_at_a_zero_input():
    layer = nt.add_weight_noise(nn.Linear(2, 2), nt.WeightNoise(read=0.1))
    x = torch.zeros(2, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].isfinite().all()


def test_the_gradient_reaches_the_clean_weights():
    layer = nt.program(nt.add_weight_noise(nn.Linear(3, 2, bias=False), nt.PCM()))
    with torch.inference_mode():
        held_matrix(layer)
    x = torch.randn(3, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.expand(2, 3))
    torch.testing.assert_close(x.grad, held_matrix(layer).sum(0))


def fused_adam(layer):
    layer(torch.ones(5)).sum().backward()
    torch.optim.Adam(layer.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "edit",
    [
        fused_adam,
        lambda layer: layer.weight.data[2, 4].add_(1e-4),
        lambda layer: layer.weight.data.neg_(),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
        lambda layer: layer.load_state_dict({"weight": torch.randn(5, 5)}),
        lambda layer: layer.double(),
    ],
)
def test_a_chip_follows_the_weights(edit):
    layer = nt.program(nt.add_weight_noise(nn.Linear(5, 5, bias=False), PROGRAMMING))

    def errors():
        return ((held_matrix(layer) - layer.weight) / layer.weight.abs().max()).float()

    before = errors()
    edit(layer)
    torch.testing.assert_close(errors(), before, atol=1e-6, rtol=0)


@pytest.mark.parametrize("cells", [nt.WeightNoise(0.1, 0.1, 0.1), nt.PCM(drift_compensation=True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_zero_weights_zero_inputs_and_empty_batches_stay_finite(cells, dtype, device):
    model = nn.Sequential(nn.Conv1d(2, 2, 1, bias=False), nn.Linear(3, 3)).to(device, dtype)
    nn.init.zeros_(model[0].weight)
    nt.age(nt.add_weight_noise(model, cells), 100)
    for batch in (0, 2):
        y = model(torch.ones(batch, 2, 3, dtype=dtype, device=device))
        assert torch.equal(y, model[1].bias.expand(batch, 2, 3))
    y.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_report_says_whether_it_is_of_one_chip_or_many():
    layer, x = nn.Linear(4, 2), torch.ones(4)
    unit = 2 * layer.weight.detach().abs().max()
    nt.add_weight_noise(layer, nt.WeightNoise(programming=0.04, read=0.03))
    many = nt.measure_snr(layer, x, repeats=20_000)
    config = nt.noise_config(nt.program(layer))
    one = nt.measure_snr(layer, x, repeats=20_000)
    forced = nt.measure_snr(layer, x, repeats=20_000, chips="many")
    for report, chips, level in (many, "many", 0.05), (one, "one", 0.03), (forced, "many", 0.05):
        assert report.chips == chips
        assert f"{chips} chip" in str(report)
        assert ((report.std - level * unit).abs() < SIGMAS * report.std_error).all()
    assert (one.bias.abs() > SIGMAS * one.mean_error).any()
    assert nt.noise_config(layer) == config


def test_bad_requests_are_named():
    model = nt.add_weight_noise(mlp(), nt.PCM())
    opaque = type(
        "Opaque", (nn.Linear,), {"forward": lambda self, x: (self.weight - x).norm(dim=1)}
    )
    for request, message in [
        (lambda: nt.age(model, -1), "seconds must be finite and at least 0"),
        (lambda: nt.age(model, math.nan), "seconds must be finite"),
        (lambda: nt.program(mlp()), "no weight noise"),
        (lambda: nt.add_weight_noise(model, PROGRAMMING), "noise already"),
        (lambda: nt.add_weight_noise(mlp(), 0.1), "must be WeightNoise"),
        (lambda: nt.WeightNoise(stuck=2), "from 0 to 1"),
        (lambda: nt.add_weight_noise(opaque(2, 2), PROGRAMMING)(torch.ones(2)), "cannot follow"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            request()
