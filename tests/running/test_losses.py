"""The default loss suits the head, and leaves padding out. The oracles are torch's own losses."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn import functional as F

import noisytorch as nt
from noisytorch.running.divergence import divergences
from noisytorch.task.blaming import blame
from tests.models import Calls, mlp, tiny_pretrained

TILES = nt.Crossbar(weight_bits=3)  # Its errors are the same in every pass.
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
IDS = torch.randint(1, 50, (4, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) < torch.tensor([12, 7, 3, 5])[:, None]).long()
REAL, TEXT = MASK.bool(), {"input_ids": IDS, "attention_mask": MASK}


@pytest.fixture(autouse=True)
def _hasty(monkeypatch):
    monkeypatch.setattr(blame, "_PRECISION", blame._PRECISION._replace(effort=0))


def bert(kind, **options):
    config = hf.BertConfig(vocab_size=50, initializer_range=0.5, **SIZES, **options)
    return getattr(hf, f"Bert{kind}")(config).eval()


def kl(noisy, clean):
    return kl_divergence(*(Categorical(logits=x.double()) for x in (clean, noisy))).mean()


def binary_kl(noisy, clean):
    return kl_divergence(*(Bernoulli(logits=x.double()) for x in (clean, noisy))).mean()


def check(clean, inputs, name, oracle, pick, **options):
    """`blame` must give the oracle's loss on what `pick` takes from the results, and explain it."""
    model = nt.deploy(copy.deepcopy(clean.eval()), TILES, inputs)
    report = nt.blame(model, inputs, **options)
    with torch.no_grad():
        results = [m(**inputs) if isinstance(inputs, dict) else m(*inputs) for m in (model, clean)]
    assert report.loss == name
    assert report.total == pytest.approx(float(oracle(*map(pick, results))), rel=1e-3)
    assert abs(report.unexplained) < 0.25
    return model


@pytest.mark.parametrize(
    ("problem", "labels", "name", "oracle"),
    [
        (None, 3, "kl", kl),
        (None, 12, "kl", kl),  # As many classes as tokens.
        (None, 1, "mse", F.mse_loss),
        ("regression", 3, "mse", F.mse_loss),
        ("multi_label_classification", 3, "binary_kl", binary_kl),
        ("multi_label_classification", 1, "binary_kl", binary_kl),
    ],
)
def test_a_classifier_goes_by_its_config(problem, labels, name, oracle):
    clean = bert("ForSequenceClassification", num_labels=labels, problem_type=problem)
    model = check(clean, TEXT, name, oracle, lambda o: o.logits)
    nt.precondition(model, TEXT)
    assert nt.training.adapt(model, [TEXT, TEXT], steps=1).loss == name


def test_probabilities_are_not_taken_for_logits():
    def chances(result):
        return result.logits.softmax(-1)

    check(bert("ForSequenceClassification"), TEXT, "mse", F.mse_loss, chances, output=chances)


@pytest.mark.parametrize("kind", ["ForTokenClassification", "ForMaskedLM"])
def test_tokens_count_by_the_mask_or_else_by_their_labels(kind):
    labels = (IDS % 2).masked_fill(~REAL, -100)
    for inputs in (TEXT, (IDS, MASK), {"input_ids": IDS, "labels": labels}):
        check(bert(kind), inputs, "kl", kl, lambda o: o.logits[REAL])
    check(bert(kind), TEXT | {"labels": 0 * labels - 100}, "kl", kl, lambda o: o.logits[REAL])


def test_both_ends_of_an_answer_count_among_the_real_tokens():
    def ends(result):
        return torch.stack([result.start_logits, result.end_logits]).masked_fill(~REAL, -1e9)

    clean = bert("ForQuestionAnswering")
    known = dict.fromkeys(["start_positions", "end_positions"], torch.zeros(4).long())
    check(clean, TEXT | known, "kl", kl, ends)
    check(clean, TEXT, "kl", kl, lambda o: ends(o)[1], output=lambda o: o.end_logits)
    check(clean, TEXT, "mse", F.mse_loss, lambda o: ends(o)[:, REAL], loss="mse")
    model = check(clean, TEXT, "kl", kl, ends, loss=kl)
    with pytest.raises(ValueError, match="return_dict=True"):
        nt.blame(model, TEXT | {"return_dict": False})


@pytest.mark.parametrize("classes", [3, 4])  # The logits are 4 pixels wide.
def test_segmentation_has_its_classes_in_the_channels(classes):
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    config = hf.SegformerConfig(
        num_encoder_blocks=1, decoder_hidden_size=8, num_labels=classes, **sizes
    )
    clean, inputs = hf.SegformerForSemanticSegmentation(config), (torch.randn(2, 3, 16, 16),)
    check(clean, inputs, "kl", kl, lambda o: o.logits.movedim(1, -1))
    check(clean, inputs, "mse", F.mse_loss, lambda o: o[0][:, 0], output=lambda o: o.logits[:, 0])


@pytest.mark.parametrize(
    ("build", "shape", "dim"),
    [
        (lambda: nn.Conv2d(2, 3, 1), (2, 2, 4, 5), 1),
        (lambda: nn.Conv1d(2, 3, 1), (2, 2, 5), 1),
        (lambda: nn.Linear(4, 3), (2, 3, 4), -1),
        (lambda: nn.Linear(4, 3), (2, 3, 5, 4), -1),
        (lambda: Calls(lambda m, x: m.f(x).mT, f=nn.Linear(4, 3)), (2, 5, 4), 1),
        (lambda: Calls(lambda m, x: m.f(x).movedim(1, -1), f=nn.Conv2d(2, 3, 1)), (2, 2, 4, 5), -1),
    ],
)
def test_a_bare_tensor_gets_mse_and_on_request_kl_over_its_classes(build, shape, dim):
    clean, inputs = build(), (torch.randn(shape),)
    check(clean, inputs, "mse", F.mse_loss, lambda y: y)
    check(clean, inputs, "kl", kl, lambda y: y.movedim(dim, -1), loss="kl")
    check(clean, inputs, "binary_kl", binary_kl, lambda y: y, loss="binary_kl")


def test_a_training_loss_is_not_the_output():
    config = hf.PatchTSTConfig(context_length=8, d_model=8, num_hidden_layers=1, loss="mse")
    inputs = {"past_values": torch.randn(3, 8, 1), "future_values": torch.randn(3, 24, 1)}
    check(hf.PatchTSTForPrediction(config), inputs, "mse", F.mse_loss, lambda o: o[1])


def returning(wrap):
    return Calls(lambda m, x: wrap(m.f(x)), f=mlp()), (torch.randn(6, 4),)


def test_tuples_dicts_and_objects():
    check(*returning(lambda y: (y, y.sum())), "mse", F.mse_loss, lambda o: o[0])
    check(*returning(lambda y: {"logits": y, "aux_logits": -y}), "kl", kl, lambda o: o["logits"])
    check(*returning(lambda y: SimpleNamespace(logits=y)), "kl", kl, lambda o: o.logits)


def detector():
    config = hf.YolosConfig(image_size=[8, 8], patch_size=4, num_detection_tokens=2, **SIZES)
    return hf.YolosForObjectDetection(config), (torch.randn(2, 3, 8, 8),)


def discriminator():
    return hf.ElectraForPreTraining(hf.ElectraConfig(vocab_size=50, **SIZES)), TEXT


def head_first():
    layers = {"head": nn.Conv2d(4, 3, 1), "body": nn.Conv2d(2, 4, 1)}
    return Calls(lambda m, x: {"logits": m.head(m.body(x))}, **layers), torch.randn(2, 2, 5, 5)


@pytest.mark.parametrize(
    ("build", "message", "mend"),
    [
        (detector, "several heads", {"output": lambda o: o["pred_boxes"]}),
        (lambda: (bert("ForPreTraining"), TEXT), "several heads", {"output": lambda o: o[0]}),
        (discriminator, "what the logits", {"loss": "binary_kl"}),
        (lambda: returning(lambda y: (y.sum(), y)), "training loss", {"output": lambda o: o[1]}),
        (
            head_first,
            "which dimension",
            {"output": lambda o: o["logits"].flatten(2).mT, "loss": "kl"},
        ),
    ],
)
def test_a_head_that_cannot_be_told_is_refused_with_the_mend(build, message, mend):
    model, inputs = build()
    nt.deploy(model, TILES, inputs)
    for call in (nt.blame, nt.precondition):
        with pytest.raises(ValueError, match=message):
            call(model, inputs)
    nt.deploy(nt.precondition(model, inputs, **mend), TILES, inputs)  # It takes no loss.
    assert nt.blame(model, inputs, **mend).total > 0


@pytest.mark.parametrize(
    ("output", "pick"),
    [
        (None, lambda y: y[REAL]),
        (lambda o: o[0][:, :-1], lambda y: y[:, :-1][REAL[:, :-1]]),
        (lambda o: o[0][:, 4:], lambda y: y[:, 4:][REAL[:, 4:]]),
        (lambda o: o[0].view(-1, 8), lambda y: y[REAL]),
        (lambda o: o[0].transpose(0, 1), lambda y: y[REAL]),
        (lambda o: o[0].mT, lambda y: y[REAL]),
        (lambda o: o[0][:, 1:, 0], lambda y: y[:, 1:, 0][REAL[:, 1:]]),
        (lambda o: o[0][:, -1], lambda y: y[:, -1]),
        (lambda o: o[0].mean(1), lambda y: y.mean(1)),
    ],
)
def test_padding_is_followed_through_output(output, pick):
    check(bert("Model"), (IDS, MASK), "mse", F.mse_loss, lambda o: pick(o[0]), output=output)


def test_batches_with_and_without_padding_count_by_their_tokens():
    model = nt.deploy(bert("Model"), TILES, TEXT)
    apart = [(IDS[:1], MASK[:1]), (IDS[1:], MASK[1:])]
    found = [nt.blame(model, b, output=lambda o: o[0][:, 4:]).total for b in (TEXT, apart)]
    assert found[0] == pytest.approx(found[1], rel=1e-3)


def test_a_mask_that_only_a_module_inside_sees():
    inputs, inner = (IDS * MASK,), bert("Model")
    whole = Calls(lambda m, ids: m.bert(ids, ids != 0)[0], bert=inner)
    check(whole, inputs, "mse", F.mse_loss, lambda y: y[REAL])
    cut = Calls(lambda m, ids: m.bert(ids, ids != 0)[0][:, 1:], bert=inner)
    check(cut, inputs, "mse", F.mse_loss, lambda y: y[REAL[:, 1:]])


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_masks_of_torchs_own_transformer(batch_first):
    def turn(values):
        return values if batch_first else values.transpose(0, 1)

    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)
    clean = Calls(lambda m, x, pad: m.f(x, src_key_padding_mask=pad), f=layer)
    check(clean, (turn(torch.randn(4, 12, 8)), ~REAL), "mse", F.mse_loss, lambda y: turn(y)[REAL])


def test_a_decoder_does_not_go_by_the_encoders_mask():
    inner, own = tiny_pretrained("t5")[0], MASK.flip(0)
    clean = Calls(lambda m, **inputs: m.t5(**inputs).logits, t5=inner)
    inputs = TEXT | {"decoder_input_ids": IDS}
    check(clean, inputs, "kl", kl, lambda y: y, loss="kl")
    check(inner, inputs | {"decoder_attention_mask": own}, "kl", kl, lambda o: o.logits[own == 1])


@given(st.integers(-5, 2), st.floats(-20, 20), st.booleans())
def test_a_divergence_of_any_size_is_right_in_float32(exponent, shift, rules_out):
    generator = torch.Generator().manual_seed(0)
    clean, errors = torch.randn(2, 3, 5000, generator=generator)
    clean[:, :9] = -torch.inf if rules_out else -200
    noisy = clean + 10.0**exponent * errors + (shift if exponent > -4 else 0)
    own, right = (x.double().log_softmax(-1)[:, 9:] for x in (noisy, clean))
    expected = (right.exp() * (right - own)).sum(-1)
    assert divergences(noisy, clean).tolist() == pytest.approx(expected.tolist(), rel=2e-3, abs=0)


def test_a_tiny_divergence_over_a_large_vocabulary():
    model = nt.add_noise(nn.Linear(4, 2**16), nt.Noise(additive=1e-4))
    found = nt.blame(model, torch.randn(20, 4), loss="kl").total
    assert found == pytest.approx(1e-4**2 / 2, rel=0.01)
