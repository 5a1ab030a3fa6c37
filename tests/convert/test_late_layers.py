"""Layers that come into a model after its noise."""

import copy

import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.architectures import Products, build
from tests.models import Calls, mlp, seeded, tiny_pretrained
from tests.statistics import assert_std

ADDITIVE = nt.Noise(additive=0.1)
ZEROS = torch.zeros(40_000, 4)


def silent_then(model):
    return nt.set_noise(nt.add_noise(model, ADDITIVE), nt.Noise(), "0")


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_replaced_layer_has_the_noise_of_the_old_one(clone, compiled):
    model = clone(nt.set_noise(silent_then(mlp()), ADDITIVE.scaled(2), "2"))
    model(ZEROS)
    model._modules["2"] = nn.Linear(8, 5)
    assert_std(
        (torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(ZEROS), 0.2
    )


def test_a_new_layer_has_the_models_noise_even_within_a_block():
    model = nt.set_noise(nt.add_noise(mlp(4, 4), ADDITIVE), ADDITIVE.scaled(3))
    with nt.noiseless(model):
        model.append(nn.Linear(4, 2))
        assert torch.equal(model(ZEROS), model(ZEROS))
    assert_std(model[1](ZEROS), 0.3)


def test_a_new_matrix_gets_noise():
    model = Calls(lambda m, x: x @ getattr(m, "late", x[:4]), fc=nn.Linear(1, 1))
    nt.add_noise(model, ADDITIVE)(ZEROS)
    model.late = nn.Parameter(torch.eye(4))
    assert_std(model(ZEROS), 0.1)


def test_what_was_left_clean_stays_clean():
    model = nt.add_noise(mlp(4, 4, 4, 4), ADDITIVE, exclude="2")
    nt.remove_noise(model[4])
    model[2] = nn.Sequential(nn.Linear(4, 4))
    assert list(nt.noise_sites(model)) == ["0"]


def test_a_new_layer_can_be_given_other_noise():
    model = nt.add_noise(mlp(4, 4), ADDITIVE).append(nn.Linear(4, 2))
    assert_std(nt.add_noise(model, ADDITIVE.scaled(2), after="1")[1](ZEROS), 0.2)


def test_a_new_layer_of_a_calibrated_model_asks_for_calibration():
    model, x = nt.add_noise(mlp(4, 4), ADDITIVE), torch.randn(9, 4)
    nt.calibrate(model, x, input_bits=5, output_bits=3).append(nn.Linear(4, 2))
    with pytest.raises(RuntimeError, match="never ran during calibrate"):
        model(x)
    assert nt.calibrate(model, x)(torch.randn(99, 4)).unique().numel() <= 7
    assert str(model).count("bits=5") == 2


@pytest.mark.parametrize("cells", [False, True])
def test_a_resized_head_is_noisy(cells):
    model, inputs = tiny_pretrained("gpt2")
    nt.add_weight_noise(model, nt.WeightNoise(stuck=1)) if cells else nt.add_noise(model, ADDITIVE)
    model(**inputs)
    model.resize_token_embeddings(60, mean_resizing=False)
    found = Products(model, inputs)
    assert len(found.stored) == 9
    assert not (found.nonzero if cells else found.clean)


def test_rows_that_are_drawn_from_the_old_ones_get_no_noise():
    plain, inputs = tiny_pretrained("gpt2")
    model = nt.add_noise(copy.deepcopy(plain), ADDITIVE)
    rows = [seeded(each.resize_token_embeddings, 60).weight for each in (plain, model)]
    assert torch.equal(*rows)
    assert nt.audit(model, inputs).ok


def test_adapters_are_noisy_when_only_a_part_of_the_model_is_called():
    import peft

    model, inputs = build("t5")
    nt.add_noise(model, ADDITIVE)(**inputs)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q"]))
    query = adapted.get_encoder().block[0].layer[0].SelfAttention.q
    assert_std(query(torch.zeros(40_000, 16)), 0.1 * 2**0.5)  # Its `lora_B` starts at zero.
