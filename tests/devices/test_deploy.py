"""`deploy` on whole models, and every other call on a deployed one."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import noisytorch as nt
from tests import architectures
from tests.convert.test_products import WAYS, holding
from tests.models import Calls, mlp, tiny_pretrained
from tests.own_physics import Leaky, Speckle
from tests.statistics import assert_std

FIXED_ERRORS = nt.Crossbar(nt.PCM(), rows=5, columns=3, wires=nt.Wires(50, 50, 25e-6))
NOISY = nt.Crossbar(nt.WeightNoise(0.03), rows=4, noise=nt.Noise(additive=0.03), read_noise=0.03)
LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 6, (3, 2), 2, (2, 1), (2, 1)), (2, 4, 9, 8)),
    "grouped": (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect", groups=2), (4, 9)),
    "depthwise": (lambda: nn.Conv2d(3, 3, 3, padding="same", groups=3), (2, 3, 5, 5)),
    "pointwise": (lambda: nn.Conv3d(2, 3, 1), (2, 2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 4, 3)),
    "lstm": (lambda: nn.LSTM(3, 6, 2, bidirectional=True, proj_size=4), (5, 2, 3)),
    "gru": (lambda: nn.GRU(3, 6, batch_first=True), (2, 5, 3)),
    "cell": (lambda: nn.RNNCell(3, 6), (2, 3)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), (2, 5, 8)),
    "groups by einsum": (
        lambda: Calls(
            lambda m, x: torch.einsum("bhi,iho->hbo", x, m.w), w=nn.Parameter(torch.randn(6, 2, 4))
        ),
        (3, 2, 6),
    ),
    "slices": (
        lambda: Calls(
            lambda m, x: x @ m.w[:, :3] + x @ m.w[:, 3:], w=nn.Parameter(torch.randn(6, 6))
        ),
        (3, 6),
    ),
}


def first(result):
    return result[0] if isinstance(result, tuple) else getattr(result, "logits", result)


def assert_applies_its_stored_weights(model, inputs, names=None):
    """With no noise between reads, the chip is the clean model with other weights."""
    twin, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    clean = first(model(**inputs))
    for crossbar in (nt.Crossbar(rows=5, columns=3), FIXED_ERRORS):
        nt.deploy(model, crossbar, inputs)
        stored = nt.stored_weights(model)
        expected = first(torch.func.functional_call(twin, stored, (), inputs, tie_weights=False))
        assert torch.allclose(expected, clean, atol=1e-4) == (crossbar.cells is None)
        for with_gradient in (False, True):
            with torch.set_grad_enabled(with_gradient):
                torch.testing.assert_close(first(model(**inputs)), expected, atol=1e-4, rtol=1e-3)
    assert nt.audit(model, inputs).ok
    with nt.noiseless(model):
        torch.testing.assert_close(first(model(**inputs)), clean)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(first(nt.remove_noise(model)(**inputs)), clean)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_applies_its_stored_weights(name):
    make, shape = LAYERS[name]
    model = Calls(lambda m, x: m.layer(x), layer=make()).eval()
    assert_applies_its_stored_weights(model, {"x": torch.randn(shape)})


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_experts_apply_their_stored_weights(experts):
    model, inputs = architectures.build("mixtral")
    model.set_experts_implementation(experts)
    assert_applies_its_stored_weights(model, inputs)


@pytest.mark.parametrize("name", ["gpt2", "mamba", "t5"])
def test_architectures_apply_their_stored_weights(name):
    model, inputs = architectures.build(name)
    assert_applies_its_stored_weights(model, inputs)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_product_is_on_tiles_however_it_is_written(way):
    model, x = holding(way).eval(), torch.tensor([[0.5, -1.0, 2.0, 0.25]]).repeat(15_000, 1)
    clean, scales = model(x)[0], model.phase_mask.detach().abs().amax(1)
    nt.deploy(model, nt.Crossbar(noise=nt.Noise(additive=0.1)), x[:2])
    assert_std(found := model(x), 0.1 * 2 * scales)
    torch.testing.assert_close(found.mean(0), clean, atol=0.02, rtol=0)


def test_a_convolution_is_its_unfolded_matrix():
    convolution, matrix, x = (
        nn.Conv2d(3, 4, 3).eval(),
        nn.Linear(27, 4).eval(),
        torch.randn(2, 3, 6, 6),
    )
    matrix.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    crossbar, rows = nt.Crossbar(rows=10, input_bits=3, output_bits=4), F.unfold(x, 3).mT
    found = nt.deploy(convolution, crossbar, x)(x).flatten(2)
    torch.testing.assert_close(found, nt.deploy(matrix, crossbar, rows)(rows).mT)


def test_an_expert_that_calibration_missed_takes_the_ranges_of_its_kin():
    model = Calls(lambda m, x, k: x @ m.w[k], w=nn.Parameter(torch.randn(3, 4, 2))).eval()
    x = torch.randn(9, 4)
    nt.deploy(model, nt.Crossbar(input_scaling="fixed", input_bits=12), {"x": x, "k": 0})
    torch.testing.assert_close(model(x, 2), x @ model.w[2], atol=0.01, rtol=0)


def test_a_layer_that_calibration_missed_says_so():
    model = Calls(lambda m, x: m.used(x), used=nn.Linear(4, 2), spare=nn.Linear(4, 2))
    nt.deploy(model, nt.Crossbar.standard(), torch.randn(4))
    with pytest.raises(RuntimeError, match="never ran during deploy"):
        model.spare(torch.randn(4))


def tiled(model):
    return [name for name, m in model.named_modules() if "Crossbar" in m.extra_repr()]


def test_a_second_call_replaces_the_design_and_keeps_the_rest():
    model, x = nt.add_noise(mlp(4, 8, 8, 2), nt.Noise(additive=0.01), after="0"), torch.randn(32, 4)
    nt.add_weight_noise(model, nt.PCM())
    nt.age(nt.deploy(model, nt.Crossbar.standard(), x, exclude="4"), 100)
    nt.deploy(nt.precondition(model, x), NOISY, x)
    config = nt.noise_config(model)
    assert tiled(model) == ["0", "2"]
    assert list(nt.noise_sites(model)) == ["0"]
    assert config["chips"][0]["age"] == 0
    assert any(m["mapping"] for s in config["sources"] for m in s.get("matrices", ()))
    kept = nt.stored_weights(model)["0.weight"]
    nt.deploy(model, nt.Crossbar(), x, layers="2")
    assert torch.equal(nt.stored_weights(model)["0.weight"], kept)
    torch.testing.assert_close(nt.stored_weights(model)["2.weight"], model[2].weight)
    assert tiled(nt.deploy(model, NOISY, x, exclude="0")) == ["2"]
    assert tiled(nt.deploy(nt.remove_noise(model), NOISY, x)) == ["0", "2", "4"]


def test_layers_takes_back_an_exclusion_that_it_names():
    model, x = mlp(4, 8, 8, 2), torch.randn(32, 4)
    nt.deploy(model, NOISY, x, exclude=["2", "4"])
    assert tiled(nt.deploy(model, NOISY, x, layers=nn.Linear)) == ["0"]
    assert tiled(nt.deploy(model, NOISY, x, layers=["0", "2"])) == ["0", "2"]
    assert tiled(nt.deploy(model, NOISY, x)) == ["0", "2"]
    with pytest.raises(ValueError, match="layers='2' would stay digital"):
        nt.deploy(model, NOISY, x, layers=["0", "2"], exclude="2")


@pytest.mark.parametrize("named", ["1", "1.w"])
def test_layers_takes_back_a_matrix_of_no_known_layer(named):
    head = Calls(lambda m, x: x @ m.w, w=nn.Parameter(torch.eye(4)))
    model, x = nn.Sequential(nn.Linear(4, 4), head), torch.randn(32, 4)
    nt.deploy(model, NOISY, x, exclude="1.w")
    assert "1.w" in nt.stored_weights(nt.deploy(model, NOISY, x, layers=["0", named]))
    nt.deploy(model, NOISY, x, exclude="1")
    with pytest.raises(ValueError, match="an earlier call excluded its module"):
        nt.deploy(model, NOISY, x, layers=["0", "1.w"])


def test_a_second_design_is_as_if_it_were_the_first():
    model, x = mlp(4, 8, 2).eval(), torch.randn(32, 4)
    found = []
    for each in (nt.age(nt.deploy(copy.deepcopy(model), FIXED_ERRORS, x), 9), model):
        torch.manual_seed(1)
        found.append(nt.deploy(each, nt.Crossbar.standard(), x)(x))
    assert torch.equal(*found)


@pytest.mark.parametrize("was_deployed", [False, True])
@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batches"),
        (torch.zeros(0, 4), {}, "saw a signal"),
        (torch.zeros(3, 4), {}, "all zero at 0"),
        (torch.full((3, 4), torch.nan), {}, "NaN or infinite"),
        (torch.zeros(3, 5), {}, "take 4 inputs"),
        (torch.ones(3, 4), {"layers": "fc"}, "matches no module"),
        (torch.ones(3, 4), {"exclude": "*"}, "No selected module"),
    ],
)
def test_a_failed_call_leaves_the_model_as_it_was(batches, options, message, was_deployed):
    model, x = mlp(4, 8, 2).eval(), torch.randn(5, 4)
    model = nt.deploy(model, FIXED_ERRORS, x) if was_deployed else model
    before = model(x), repr(model), nt.noise_config(model), type(model)
    with pytest.raises((ValueError, RuntimeError), match=message):
        nt.deploy(model, nt.Crossbar.standard(), batches, **options)
    assert torch.equal(model(x), before[0])
    assert (repr(model), nt.noise_config(model), type(model)) == before[1:]


def test_a_config_gives_the_same_chip():
    (model, inputs), cells = tiny_pretrained("gpt2"), Leaky(0.02)
    twin = copy.deepcopy(model)
    crossbar = nt.Crossbar.standard(cells=cells, rows=16, output_range=None, noise=Speckle(0.01))
    nt.age(nt.precondition(nt.deploy(model, crossbar, inputs, exclude="lm_head"), inputs), 60)
    nt.load_noise_config(twin, json.loads(json.dumps(nt.noise_config(model))))
    found = []
    for each in (model, twin, copy.deepcopy(model)):
        torch.manual_seed(0)
        found.append(each(**inputs).logits)
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])
    assert "lm_head" not in tiled(nt.deploy(twin, NOISY, inputs))


def test_training_draws_a_chip_for_each_step_and_learns():
    model, x = mlp(4, 16, 1), torch.randn(256, 4)
    nt.deploy(model, nt.Crossbar(nt.PCM(), input_bits=8, output_bits=8, output_range=10), x)
    assert not torch.equal(model(x), model(x))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x[:, :1] * x[:, 1:2])).backward()
        optimizer.step()
    assert loss < 0.15
    assert torch.equal(model.eval()(x), model(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_same_noise(reentrant):
    model, x = mlp(4, 8, 2), torch.randn(5, 4, requires_grad=True)
    nt.precondition(nt.deploy(model, NOISY, x), x)
    found = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        model.zero_grad()
        (out := run(x)).sum().backward()
        found.append((out, model[0].weight.grad))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("chips", ["one", "many"])
@pytest.mark.parametrize("method", ["gradient", "sampled"])
def test_both_snr_functions_agree_with_a_plain_loop(chips, method):
    model, x = mlp(6, 5, 2).eval().requires_grad_(False), torch.randn(6)
    nt.deploy(model, NOISY, x)
    loop = (nt.program(model, hold=False)(x) for _ in range(14_000))
    samples = torch.stack(list(loop)) if chips == "many" else model(x.expand(14_000, 6))
    report = nt.predict_snr(model, x, chips=chips, method=method, rtol=0.005)
    assert_std(samples, report.std)
    assert_std(samples, nt.measure_snr(model, x, repeats=40_000, chips=chips).std)
    assert {"additive", "read noise", *["programming"] * (chips == "many")} == set(
        report.budget["2"]
    )
    if chips == "many":
        penalty = nt.noise_penalty(model, x, probes=2)
        assert penalty.item() == pytest.approx(samples.var(0).mean().item(), rel=0.15)


def test_the_standard_tile_has_a_budget_and_scales():
    model, x = mlp(6, 16, 2).eval(), torch.randn(4, 6)
    nt.deploy(model, nt.Crossbar.standard(output_bits=5), x)
    report = nt.predict_snr(model, x)
    assert max(report.budget["2"], key=report.budget["2"].get) == "output rounding"
    with nt.scaled_noise(model, 0):
        assert torch.equal(model(x), model(x))


def test_other_precisions_and_the_compiler():
    model, x = mlp(4, 8, 2).eval(), torch.randn(5, 4)
    expected = nt.deploy(model, FIXED_ERRORS, x)(x)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), expected)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), expected.bfloat16(), atol=0.02, rtol=0.02)
    with torch.inference_mode():
        torch.testing.assert_close(nt.age(model, 0)(x), expected)
    torch.testing.assert_close(model.double()(x.double()), expected.double(), atol=1e-5, rtol=1e-4)


def test_tiles_follow_edits_of_the_weights():
    layer, x = nn.Linear(4, 3, bias=False).eval().requires_grad_(False), torch.randn(5, 4)
    before = nt.deploy(layer, FIXED_ERRORS, x)(x)
    layer.weight.data.mul_(2)
    torch.testing.assert_close(layer(x), 2 * before)


def test_stored_weights_of_a_boundless_array():
    model, inputs = tiny_pretrained("gpt2")
    twin = copy.deepcopy(model)
    stored = nt.stored_weights(nt.add_weight_noise(model, nt.PCM(), exclude="lm_head"))
    expected = torch.func.functional_call(twin, stored, (), dict(inputs)).logits
    torch.testing.assert_close(model(**inputs).logits, expected)
