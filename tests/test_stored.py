"""What users stored with an earlier release opens whole, with the same chip."""

import json
from pathlib import Path

import pytest
import torch

import noisytorch as nt
from tests.models import seeded
from tests.stored_models import EveryLayer, X
from tests.training.lightning_models import Regressor, loader, plain_net, trainer

DATA = Path(__file__).parent / "data"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def read(name):
    return json.loads((DATA / name).read_text())


def tensors(table):
    return {name: torch.tensor(value) for name, value in table.items()}


@pytest.mark.parametrize("cells", ["pcm", "gaussian"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_an_aged_chip_gives_its_stored_outputs(cells, saved_again):
    stored, model = read("aged-chips-1.json")[cells], EveryLayer().eval()
    model.load_state_dict(tensors(stored["weights"]))
    nt.load_noise_config(model, stored["config"])
    if saved_again:
        nt.load_noise_config(model, json.loads(json.dumps(nt.noise_config(model))))
    torch.testing.assert_close(seeded(model, X), torch.tensor(stored["with seed 1"]))
    nt.set_noise(model, nt.Noise())
    torch.testing.assert_close(model(X), torch.tensor(stored["chip alone"]))


def stored_with_format_2(case):
    stored, model = read("aged-chips-2.json"), EveryLayer().eval()
    model.load_state_dict(tensors(stored["weights"]))
    return nt.load_noise_config(model, stored["cases"][case]["config"]), stored["cases"][case]


@pytest.mark.parametrize("case", ["pcm", "reram", "table", "mapped", "sites"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_hardware_of_format_2_gives_its_stored_outputs(case, saved_again):
    model, stored = stored_with_format_2(case)
    if saved_again:
        nt.load_noise_config(model, json.loads(json.dumps(nt.noise_config(model))))
    with torch.no_grad():
        torch.testing.assert_close(seeded(model, X), torch.tensor(stored["with seed 1"]))


def test_a_compensated_tile_of_format_2_keeps_its_draws():
    """Only the tile's one factor differs, since 0.2.0 did not measure the drift through a read."""
    model, stored = stored_with_format_2("standard")
    ratios = nt.stored_weights(model)["transposed.weight"] / torch.tensor(stored["matrix"])
    torch.testing.assert_close(ratios, ratios.mean().expand_as(ratios))
    assert ratios.mean() == pytest.approx(1, abs=0.05)


def test_a_checkpoint_of_the_callback_holds_its_chip():
    checkpoint = torch.load(DATA / "callback-1.ckpt", weights_only=True)
    module = Regressor(plain_net()).eval()
    module.load_state_dict(checkpoint["state_dict"])
    nt.set_noise(nt.load_noise_config(module, checkpoint["noise_config"]), nt.Noise())
    expected = torch.tensor(read("callback-1.json")["chip alone"])
    torch.testing.assert_close(module.net(loader(8).dataset.tensors[1]), expected)


@pytest.mark.parametrize("name", ["callback-sites-2", "callback-tiles-2"])
def test_a_checkpoint_of_format_2_holds_its_hardware(name):
    checkpoint = torch.load(DATA / f"{name}.ckpt", weights_only=True)
    module = Regressor(plain_net()).eval()
    module.load_state_dict(checkpoint["state_dict"])
    nt.load_noise_config(module, checkpoint["noise_config"])
    expected = torch.tensor(read(f"{name}.json")["with seed 1"])
    torch.testing.assert_close(seeded(module.net, loader(8).dataset.tensors[1]), expected)


@pytest.mark.parametrize("name", ["callback-1", "callback-sites-2", "callback-tiles-2"])
def test_a_checkpoint_of_the_callback_resumes_to_the_same_weights(name):
    module = Regressor(plain_net())
    fitter = trainer(nt.training.NoiseAwareTraining(draws=2), max_epochs=2)
    fitter.fit(module, loader(shuffle=True), loader(8), ckpt_path=DATA / f"{name}.ckpt")
    expected = tensors(read(f"{name}.json")["final weights"])
    torch.testing.assert_close(dict(module.state_dict()), expected, rtol=1e-4, atol=1e-4)
