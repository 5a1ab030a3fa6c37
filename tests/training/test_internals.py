"""The callback on a release of Lightning whose private names have moved."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from packaging.requirements import Requirement

from noisytorch.training import NoiseAwareTraining
from tests.training.lightning_models import hardware, loader, outcome, trainer

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BOTH = ["_evaluation_loop", "run"]
RESUMING = [
    "increment_progress_to_evaluation_end",
    "on_run_start",
    "epoch_loop",
    "batch_progress",
    "restarting",
    "is_resuming",
]
REPEATING = [
    "setup_data",
    "reset",
    "inference_mode",
    "_combined_loader",
    "_max_batches",
    "_results",
]
LOGGING = ["_logger_connector", "should_update_logs"]


@pytest.fixture
def take_away(monkeypatch):
    """Hide names from noisytorch. Lightning itself still finds them, as it would after a rename."""

    def hide(*names):
        def look_up(self, name):
            if name in names and sys._getframe(1).f_globals["__name__"].startswith("noisytorch"):
                raise AttributeError(name, name=name)
            return object.__getattribute__(self, name)

        one = trainer()
        loops = (one.fit_loop, one.fit_loop.epoch_loop, one.validate_loop)
        for owner in (one, one._logger_connector, *loops):
            monkeypatch.setattr(type(owner), "__getattribute__", look_up)

    return hide


def fit(*callbacks, validates=True, path=None, **options):
    module, fitter = hardware(), trainer(*callbacks, max_epochs=2, **options)
    # With generators of their own, opening the loaders takes no seed from the noise's stream.
    data = [loader(count, generator=torch.Generator()) for count in (16, 8)]
    fitter.fit(module, data[0], data[1] if validates else None, ckpt_path=path)
    return module, fitter


@pytest.mark.parametrize("name", BOTH + RESUMING + REPEATING + LOGGING)
def test_without_any_one_name_only_what_needs_it_is_lost(name, take_away, tmp_path):
    expected = outcome(fit(NoiseAwareTraining(), validates=False)[0])
    take_away(name)
    saver, logger = ModelCheckpoint(tmp_path), CSVLogger(tmp_path)
    module, fitter = fit(NoiseAwareTraining(), saver, logger=logger, log_every_n_steps=1)
    assert outcome(module) == expected
    rows = np.genfromtxt(f"{logger.log_dir}/metrics.csv", delimiter=",", names=True)
    assert np.nansum(rows["noise_scale"]) == 3.5
    callbacks = list(fitter.callbacks)
    for judge in (fitter.validate, fitter.test):
        (metrics,) = judge(module, loader(8), ckpt_path=saver.best_model_path, verbose=False)
        assert metrics["loss"] > 0
        assert ("loss_noisy" in metrics) == (name not in BOTH + REPEATING)
        assert fitter.callbacks == callbacks

    if name in BOTH + RESUMING:
        with pytest.raises(RuntimeError, match=f"Resuming.*`{name}`.*pip install"):
            fit(NoiseAwareTraining(), path=saver.best_model_path)
    else:
        resumed = fit(NoiseAwareTraining(), path=saver.best_model_path)[0]
        assert outcome(resumed) == expected


def test_error_bars_that_cannot_be_had_warn_by_default_and_raise_if_relied_on(take_away):
    take_away(*BOTH, *RESUMING, *REPEATING, *LOGGING)
    with pytest.warns(UserWarning, match="_noisy.*only the module's own metrics"):
        assert set(fit(NoiseAwareTraining())[1].callback_metrics) == {"loss"}
    for callbacks in (
        [NoiseAwareTraining(draws=4)],
        [NoiseAwareTraining(), EarlyStopping("loss_noisy")],
    ):
        with pytest.raises(RuntimeError, match=r"_noisy.*`_evaluation_loop`.*pip install"):
            fit(*callbacks)


def test_an_evaluation_loop_with_other_arguments_counts_as_moved():
    fitter = trainer(NoiseAwareTraining(draws=2))
    base = type(fitter.validate_loop)
    fitter.validate_loop.__class__ = type("Later", (base,), {"__init__": lambda self, owner: None})
    with pytest.raises(RuntimeError, match="arguments of the evaluation loop"):
        fitter.validate(hardware(), loader(8))


def test_the_pin_has_two_exclusions_and_no_cap():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (pin,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "lightning")
    releases = ["2.5.6", "2.6.0", "2.6.1", "2.6.2", "2.6.3", "2.6.4", "2.6.7", "2.7.0", "3.0.0"]
    assert set(releases) - set(pin.specifier.filter(releases)) == {"2.5.6", "2.6.2", "2.6.3"}
